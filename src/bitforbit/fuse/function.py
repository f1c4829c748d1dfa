"""A fused function: its cache of traces, and the dispatch among them."""

import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

from bitforbit.core import pool
from bitforbit.core.arrays import Layout
from bitforbit.core.errors import Error
from bitforbit.fuse.explain import Explanation, explain, explain_run
from bitforbit.fuse.lazy import exact, rehearsal
from bitforbit.fuse.lazy.compiler import Compiler
from bitforbit.fuse.lazy.moving import Indices
from bitforbit.fuse.lazy.probe import Probe
from bitforbit.fuse.lazy.proof import Proof
from bitforbit.fuse.lazy.real_run import RealRun
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer import trace as tracing
from bitforbit.fuse.tracer.guard_code import MISS

MAX_TRACES = 256
# A rehearsal costs far more than a real run, and pays only if it is replayed. Calls earn the credit for one.
_FIRST_CREDIT, _REPLAY_EARNS, _RUN_EARNS = 768, 4, 1
_PROOF_COSTS, _LONG_PROOF_COSTS, _FAILURE_COSTS = 64, 256, 512
_LONG = 10_000  # operations


class Fused:
    """A function that runs as fused kernels. Make one with `jit`, and call it as you would the function.

    It gives what the function gives, with the same effects, or raises `Error`. Its Python runs with lazy
    arrays, whose operations are compiled once and found again. Where a call proves to be plain array code,
    later calls check what it read and go straight to the kernels. It can be pickled and used as a method.

    Args:
        function: The NumPy function.
        name: Its name in explanations; its own if left out.
        guard_all: Whether it may be any Python. If not, it must read nothing but its arguments, and is traced
            once for each of their layouts.
        threads: The most CPU threads to use; all if left out.

    Raises:
        Error: `function` is not callable, or `threads` is not a positive integer.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        guard_all: bool = True,
        threads: int | None = None,
    ) -> None:
        if not callable(function):
            raise Error(
                f"{function!r:.80} is not a function. Give jit the function itself, without calling it."
            )
        pool.thread_count(threads)
        functools.update_wrapper(self, function, updated=())
        self._function, self._guard_all, self._threads = function, guard_all, threads
        self._name: str = name or getattr(function, "__name__", type(function).__name__)
        self._traces: list[tuple[Callable[..., Any], executor.Runner]] = []  # The last one used comes first.
        self._compiler, self._credit = Compiler(self._name, threads), _FIRST_CREDIT
        self._indices, self._takes_single_elements = Indices(), False
        self._labels: dict[int, list[str]] = {}  # The parameters' names, by the number of arguments.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the fused kernels, on the device where the arrays are.

        Args:
            *args: The function's arguments. Arrays may be NumPy's, CuPy's or PyTorch's.
            **kwargs: Its keyword arguments.

        Returns:
            What the function returns, with arrays of the arguments' library.

        Raises:
            Error: Something in the function cannot be fused. The message names the line.
        """
        traces = self._traces
        for entry in traces:
            if (result := entry[0](args, kwargs, entry[1])) is not MISS:
                if entry is not traces[0]:
                    self._traces = [entry, *(trace for trace in traces if trace is not entry)]
                self._credit += _REPLAY_EARNS
                return result
        if self._takes_single_elements and exact.is_exact((self._function, args, *kwargs.values()), set()):
            return self._function(*args, **kwargs)
        self._compiler.begin_call()
        if (self._credit > 0 or not self._guard_all) and (new := self._rehearsed(args, kwargs)):
            self._traces = [new, *self._traces[: MAX_TRACES - 1]]
            if (result := new[0](args, kwargs, new[1])) is not MISS:
                return result
        self._credit += _RUN_EARNS
        result = self._run(run := RealRun(self._compiler), args, kwargs)
        self._takes_single_elements = run.tape.took_single_elements()
        return result

    def _rehearsed(self, args: tuple, kwargs: dict) -> tuple[Callable[..., Any], executor.Runner] | None:
        # A long loop's graph is millions of objects, and the collector would go through them again and again.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            if isinstance(proof := self._proof(args, kwargs), str):
                self._credit -= _FAILURE_COSTS
                return None
            is_long = proof.outline is not None and proof.outline.lines.total() > _LONG
            self._credit -= _LONG_PROOF_COSTS if is_long else _PROOF_COSTS
            return proof.trace.call, proof.runner(lambda trace: self._compiler.runner(trace, proof.outline))
        finally:
            if was_collecting:
                gc.enable()

    def _proof(self, args: tuple, kwargs: dict, layouts: bool = False) -> Proof | str:
        if self._guard_all:
            return rehearsal.rehearse(
                self._function, args, kwargs, None if layouts else self._indices, layouts
            )
        return Proof(tracing.trace(self._function, args, kwargs, layouts), None, None)

    def _run(self, run: RealRun, args: tuple, kwargs: dict) -> Any:
        if not self._guard_all:
            raise Error(
                f"What {self._name} reads changed while it was traced. Pass such values as arguments."
            )
        if len(args) not in self._labels:
            self._labels[len(args)] = tracing.labels(self._function, len(args))
        return run.run(self._function, args, kwargs, self._labels[len(args)])

    def _inlined(self) -> Callable[..., Any] | None:
        """What another fused function calls in its place, so that the two fuse."""
        return self._function if self._guard_all else None

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the same call operation by operation in NumPy. It is slow, and has the kernels' bits.

        Args:
            *args: The function's arguments, on the CPU. It updates them in place as a call does.
            **kwargs: Its keyword arguments.

        Returns:
            What the function returns.

        Raises:
            Error: The function cannot be fused, or an array is on a GPU.
        """
        if not isinstance(proof := self._proof(args, kwargs), str):
            runner = proof.runner(lambda trace: functools.partial(executor.interpret, trace))
            if (result := proof.trace.call(args, kwargs, runner)) is not MISS:
                return result
        return self._run(RealRun(None), args, kwargs)

    def explain(self, /, *args: Any, device: str | None = None, **kwargs: Any) -> Explanation:
        """Show what a call would do.

        Plain array code is not run. Any other function is, and then its arrays, attributes, variables and
        containers are put back. What a library has done, such as drawing random numbers, stays done.

        Args:
            *args: The function's arguments. `Layout.dense(dtype, shape)` can replace an array that you would
                rather not allocate.
            device: "cpu" or "cuda", which needs no GPU; where the arguments are if left out.
            **kwargs: The function's keyword arguments.

        Returns:
            The kernels with their sources, the bytes that they move, the values that are not fused, and the
            cuts.

        Raises:
            Error: The function cannot be fused, the device is unknown, or a layout is given where values are
                needed.

        Examples:
            >>> from bitforbit import fuse
            >>> fast = fuse.jit(lambda x: x[1:] - x[:-1])
            >>> len(fast.explain(fuse.Layout.dense("float32", [1000]), device="cuda").kernels)
            1
        """
        if not isinstance(proof := self._proof(args, kwargs, True), str):
            return explain(self._name, proof.trace, device)
        if any(type(arg) is Layout for arg in (*args, *kwargs.values())):
            raise Error(
                f"{self._name} must be run to be explained, because {proof}. Pass arrays, not layouts."
            )
        self._run(probe := Probe(Compiler(self._name, self._threads)), args, kwargs)
        return explain_run(self._name, probe.segments, device, proof)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickle without the kernels, which come back from the cache."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self and self.__module__ != "__main__":
            return name
        rebuild = functools.partial(Fused, name=self._name, guard_all=self._guard_all, threads=self._threads)
        return rebuild, (self._function,)

    def __repr__(self) -> str:
        return f"<fused {self._name}>"


def jit(function: Callable[..., Any] | None = None, /, *, threads: int | None = None) -> Any:
    """Fuse a function of NumPy code into a few kernels. It also works as a decorator.

    Exact arithmetic keeps NumPy's bits, and every result is the same on the CPU and on CUDA.

    Args:
        function: The function. If left out, the result is a decorator.
        threads: The most CPU threads to use; all if left out.

    Returns:
        A `Fused`, to be called as the function is.

    Raises:
        Error: `function` is not callable, or `threads` is not a positive integer.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import fuse
        >>> @fuse.jit
        ... def smooth(x, rate):
        ...     x[1:-1] += rate * (x[2:] - 2 * x[1:-1] + x[:-2])
        >>> x = np.array([0.0, 0.0, 4.0, 0.0, 0.0])
        >>> smooth(x, 0.25)
        >>> x.tolist()
        [0.0, 1.0, 2.0, 1.0, 0.0]
    """
    return functools.partial(jit, threads=threads) if function is None else Fused(function, threads=threads)
