"""What a rehearsal gives: a trace, and the check of its data that each replay must pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.lazy.compiler import Outline
from bitforbit.fuse.runtime.executor import Runner
from bitforbit.fuse.tracer.context import TraceState
from bitforbit.fuse.tracer.guard_code import MISS
from bitforbit.fuse.tracer.trace import Trace


@dataclasses.dataclass(frozen=True)
class Proof:
    trace: Trace
    outline: Outline | None
    # Gives one bool, and writes nothing. Unless it is true, the function must run for real.
    check: Trace | None

    def runner(self, make: Callable[[Trace], Runner]) -> Runner:
        """An index out of bounds is a miss, so that a real run raises the error."""
        run = make(self.trace)
        if self.check is None:
            return run
        check = run if self.check is self.trace else make(self.check)

        def checked(arrays: tuple, scalars: tuple) -> Any:
            if (results := check(arrays, scalars)) is MISS or not results[1].download(results[0][-1]):
                return MISS
            return results if check is run else run(arrays, scalars)

        return checked


def with_checks(made: Trace, outline: Outline, state: TraceState) -> Proof:
    """Add the bool that says whether all checks hold. A trace that has checks must be of one stage."""
    if not state.checks:
        return Proof(made, outline, None)
    ok = functools.reduce(functools.partial(graph.apply, "bitwise_and"), (ok for ok, _ in state.checks))
    buffer = state.add("a check", "result", Layout.dense(ops.BOOL, ()))

    def checking(stage: dict[int, Any], results: list[int]) -> Trace:
        whole = dataclasses.replace(made.graph, buffers=tuple(state.buffers), stages=({**stage, buffer: ok},))
        return dataclasses.replace(made, graph=whole, results=[*results, buffer])

    if any(argument.written for argument in state.inputs):
        return Proof(made, outline, checking({}, []))
    return Proof(both := checking(made.graph.stages[0], made.results), outline, both)
