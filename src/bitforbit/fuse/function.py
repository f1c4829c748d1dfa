"""A fused function: its cache of traces, and the dispatch among them."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from bitforbit.core import pool
from bitforbit.core.errors import Error
from bitforbit.fuse.explain import Explanation, explain
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer import context
from bitforbit.fuse.tracer import trace as tracing
from bitforbit.fuse.tracer.guard_code import MISS

MAX_TRACES = 256


class Fused:
    """A function that runs as fused kernels. Make one with `jit`, and call it as you would the function.

    The first call traces, plans and compiles. Later calls check what the trace relied on, and trace again if
    any of it has changed. It keeps its last 256 traces, and can be pickled and used as a method.

    Args:
        function: The NumPy function.
        name: Its name in explanations; its own if left out.
        guard_all: Whether its globals, closures and helpers are checked for changes. If not, only its
            arguments are.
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
        self._workspaces: list[executor.Workspace] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the fused kernels, on the device where the arrays are.

        Args:
            *args: The function's arguments. Arrays may be NumPy's, CuPy's or PyTorch's.
            **kwargs: Its keyword arguments.

        Returns:
            What the function returns, with arrays of the arguments' library.

        Raises:
            Error: The function cannot be traced. The message names the line, and no argument has changed.
        """
        traces = self._traces
        for entry in traces:
            if (result := entry[0](args, kwargs, entry[1])) is not MISS:
                if entry is not traces[0]:
                    self._traces = [entry, *(trace for trace in traces if trace is not entry)]
                return result
        if context.active.get() is not None:  # Inside another trace, it is fused with that one.
            return self._function(*args, **kwargs)
        trace = tracing.trace(self._function, args, kwargs, self._guard_all)
        runner = executor.runner(trace, self._threads, self._workspaces)
        self._traces = [(trace.call, runner), *self._traces[: MAX_TRACES - 1]]
        return self._check_hit(trace.call(args, kwargs, runner))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the same call operation by operation in NumPy. It is slow, and has the kernels' bits.

        Args:
            *args: The function's arguments, on the CPU. It updates them in place as a call does.
            **kwargs: Its keyword arguments.

        Returns:
            What the function returns.

        Raises:
            Error: The function cannot be traced, or an array is on a GPU.
        """
        trace = tracing.trace(self._function, args, kwargs, self._guard_all)
        return self._check_hit(trace.call(args, kwargs, functools.partial(executor.interpret, trace)))

    def explain(self, /, *args: Any, device: str | None = None, **kwargs: Any) -> Explanation:
        """Show what a call would do, without running it.

        Args:
            *args: The function's arguments. `Layout.dense(dtype, shape)` can replace an array that you would
                rather not allocate.
            device: "cpu" or "cuda", which needs no GPU; where the arguments are if left out.
            **kwargs: The function's keyword arguments.

        Returns:
            The kernels with their sources, the bytes that they move, and the values that are not fused.

        Raises:
            Error: The function cannot be traced, or the device is unknown.

        Examples:
            >>> from bitforbit import fuse
            >>> fast = fuse.jit(lambda x: x[1:] - x[:-1])
            >>> len(fast.explain(fuse.Layout.dense("float32", [1000]), device="cuda").kernels)
            1
        """
        trace = tracing.trace(self._function, args, kwargs, self._guard_all, True)
        return explain(self._name, trace, device)

    def _check_hit(self, result: Any) -> Any:
        if result is MISS:
            raise Error(
                f"What {self._name} reads changed while it was traced. Pass such values as arguments."
            )
        return result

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
