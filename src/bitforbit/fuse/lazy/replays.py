"""Replays the plain blocks of a call that is not plain as a whole, such as the body of a `while` on data.

On small arrays, hooks take far longer than kernels. So a block that has run often is rehearsed, and from then
on a real run computes what is pending, checks the block's guards and goes straight to its kernels.
"""

import operator
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from bitforbit.core import arrays
from bitforbit.core.errors import Error
from bitforbit.fuse.lazy import rehearsal
from bitforbit.fuse.lazy.array import Lazy
from bitforbit.fuse.lazy.blocks import Block
from bitforbit.fuse.lazy.compiler import Compiler
from bitforbit.fuse.lazy.graphing import Results
from bitforbit.fuse.lazy.moving import Indices
from bitforbit.fuse.lazy.reached import Guards, NotPlain
from bitforbit.fuse.lazy.run import callers_frame, current
from bitforbit.fuse.lazy.segments import Segments
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.guard_code import MISS

HOT = 4000  # The weight that a block runs with hooks in about the time that rehearsing and compiling it take.
FEWEST_OPERATIONS = 5  # Fewer take less time than a cut.
_MOST_WORK = 1 << 15  # Elements an operation. With more, fusing across blocks saves more than hooks cost.
_FIRST_CREDIT, _MOST_CREDIT, _MISS_COSTS = 40, 400, 8  # A replay earns one.


class _History:
    __slots__ = ("credit", "indices", "spent", "traces")

    def __init__(self) -> None:
        self.spent, self.credit, self.indices = 0, _FIRST_CREDIT, Indices()
        self.traces: list[tuple[Callable[..., Any], executor.Runner]] = []


def replayed(block: Block, operands: tuple, tape: Segments, compiler: Compiler) -> tuple | None:
    """Return the block's outputs, or else None, having changed nothing that the function can see."""
    if (history := compiler.blocks.get(block)) is None:
        if block.parent and (block.parent not in compiler.blocks or compiler.blocks[block.parent].credit > 0):
            return None
        history = compiler.blocks.setdefault(block, _History())
    history.spent += block.weight
    if history.credit <= 0 or history.spent < HOT:
        return None
    tape.place_expressions()
    tape.flush("a block is replayed")
    count = len(block.inputs)
    args = (
        types.FunctionType(block.code, callers_frame().f_globals, closure=operands[count:]),
        *operands[:count],
    )
    for call, runner in history.traces:
        if (outputs := call(args, {}, runner)) is not MISS:
            history.credit = min(history.credit + 1, _MOST_CREDIT)
            return outputs
    history.credit -= _MISS_COSTS
    if (made := _rehearsed(args, history.indices, compiler)) is None:
        history.credit = 0
        return None
    history.traces = [made, *history.traces[:7]]
    return None if (outputs := made[0](args, {}, made[1])) is MISS else outputs


def _rehearsed(args: tuple, indices: Indices, compiler: Compiler) -> tuple[Any, executor.Runner] | None:
    try:
        proof = rehearsal.rehearse(operator.call, args, {}, indices, kind=_Rehearsal)
        if isinstance(proof, str) or (outline := proof.outline) is None:
            return None
        if (count := outline.lines.total()) < FEWEST_OPERATIONS or outline.work > _MOST_WORK * count:
            return None
        place = executor.choose_device(proof.trace)
    except Error:  # If it is the function's, the hooks raise it at its line.
        return None
    run = proof.runner(lambda trace: compiler.runner(trace, outline))
    leaders = [i for i, each in enumerate(proof.trace.inputs) if (each.library, each.device) == place][:1]

    def where_the_run_is(given: tuple, scalars: tuple) -> Any:
        tape = current().tape
        for number in leaders if place[0] is not arrays.NUMPY else ():
            tape.lift(given[number])
        return run(given, scalars) if tape.place() == place else MISS

    return proof.trace.call, where_the_run_is


def _real(value: Any) -> Any:
    return value.real() if type(value) is Lazy and not value.is_scalar else value


def _as_array(scalar: Lazy) -> Any:
    real = scalar.real()
    return np.asarray(real) if isinstance(real, np.generic) else real


def _as_scalar(array: Any) -> Lazy:
    """A scalar from data stays lazy, so that its functions have the same bits with and without a replay."""
    tape = current().tape
    if type(array) is np.ndarray:
        return tape.known(array[()])
    whole = tape.lift(array)
    return Lazy(tape, whole.place, whole.holders, True, True)


class _Guards(Guards):
    """Also takes the lazy arrays of the real run."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.constants: Any = ()
        self._scalars: list[Lazy] = []  # Kept alive, since they are known by their ids.

    def wrap(self, value: Any, name: str, label: str, captured: bool) -> Any:
        guard = self.guard
        if type(value) is Lazy and value.is_scalar:
            guard.require(f"type({name}) is {guard.bind(Lazy)} and {name}.is_scalar")
            array, variable = _as_array(value), guard.let(f"{guard.bind(_as_array)}({name})")
            guard.require_type(variable, array)
            self._scalars.append(lazy := self._array(array, arrays.library_of(array), variable, label, True))  # type: ignore[arg-type]
            lazy.is_scalar, lazy.made, lazy.place.memory.array, self.names[id(lazy)] = True, None, None, name
            return lazy
        if type(value) is not Lazy and not arrays.library_of(value):
            return super().wrap(value, name, label, True)
        lazy = super().wrap(value := _real(value), guard.let(f"{guard.bind(_real)}({name})"), label, True)
        lazy.place.memory.constant = id(value) in self.constants
        return lazy


class _Results(Results):
    def _traced(self, value: Any) -> Traced | None:
        if type(value) is Lazy and self._tape.placed(value).place.memory.constant:
            raise NotPlain("it makes a constant, which a replay would turn into data")
        return super()._traced(value)

    def _scalar(self, array: str) -> str:
        return f"{self._bind(_as_scalar)}({array})"


class _Rehearsal(rehearsal.Rehearsal):
    """What it stores may be lazy, so the real run does the storing."""

    GUARDS, RESULTS = _Guards, _Results
    SET_ATTRIBUTE = staticmethod(lambda owner, name, value: current().write(owner, name, value))
    SET_ITEM = staticmethod(lambda owner, key, value: current().set_item(None, value, owner, key))
    APPEND = staticmethod(lambda owner, value: current().invoke(owner.append, (value,), {}))

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.guards.constants = current().tape.constants  # type: ignore[attr-defined]

    def created(self, instance: Any) -> NoReturn:
        self.give_up("it makes an object, whose lazy attributes the real run would not know of")
