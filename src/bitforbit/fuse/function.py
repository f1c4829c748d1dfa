"""A fused function: the traces that it has made, and the choice among them."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from bitforbit.core import pool
from bitforbit.core.errors import Error
from bitforbit.fuse import explain as explaining
from bitforbit.fuse.explain import Explanation
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer import context
from bitforbit.fuse.tracer import trace as tracing
from bitforbit.fuse.tracer.guard_code import MISS

MAX_TRACES = 256


class Fused:
    """Call it as you would the function. Without `watch`, only its arguments are checked for changes."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        watch: bool = True,
        threads: int | None = None,
    ) -> None:
        if not callable(function):
            raise Error(
                f"{function!r:.80} is not a function. Give jit the function itself, without calling it."
            )
        pool.thread_count(threads)
        functools.update_wrapper(self, function, updated=())
        self._function, self._watch, self._threads = function, watch, threads
        self._name: str = name or getattr(function, "__name__", type(function).__name__)
        self._traces: list[tuple[Callable[..., Any], executor.Runner]] = []  # The last one used comes first.
        self._workspaces: list[executor.Workspace] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traces = self._traces
        for known in traces:
            if (result := known[0](args, kwargs, known[1])) is not MISS:
                if known is not traces[0]:
                    self._traces = [known, *(each for each in traces if each is not known)]
                return result
        if context.active.get() is not None:  # Inside another trace, it is fused with that one.
            return self._function(*args, **kwargs)
        trace = tracing.trace(self._function, args, kwargs, self._watch)
        runner = executor.runner(trace, self._threads, self._workspaces)
        self._traces = [(trace.call, runner), *self._traces[: MAX_TRACES - 1]]
        return self._fitting(trace.call(args, kwargs, runner))

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same call, operation by operation in NumPy: slow, and with the same bits."""
        trace = tracing.trace(self._function, args, kwargs, self._watch)
        return self._fitting(trace.call(args, kwargs, functools.partial(executor.interpret, trace)))

    def explain(self, /, *args: Any, device: str | None = None, **kwargs: Any) -> Explanation:
        """What this call would do. Nothing runs, so `device="cuda"` needs no GPU."""
        return explaining.explain(
            self._name, tracing.trace(self._function, args, kwargs, self._watch, True), device
        )

    def _fitting(self, result: Any) -> Any:
        if result is MISS:
            raise Error(
                f"What {self._name} reads changed while it was traced. Pass such values as arguments."
            )
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Its kernels stay behind, and come back from the cache."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self and self.__module__ != "__main__":
            return name
        return functools.partial(Fused, name=self._name, watch=self._watch, threads=self._threads), (
            self._function,
        )

    def __repr__(self) -> str:
        return f"<fused {self._name}>"


def jit(function: Callable[..., Any] | None = None, /, *, threads: int | None = None) -> Any:
    """Fuse a function of NumPy code. It also serves as a decorator, with or without `threads`."""
    return functools.partial(jit, threads=threads) if function is None else Fused(function, threads=threads)
