"""Wrappers that count a function's calls, time and sizes, however it is called."""

import functools
import inspect
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from operator import index
from time import perf_counter
from types import FunctionType, MethodType
from typing import Any

Function = Callable[..., Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inside: set[Meter] = set()
        self.measuring = False


_thread = _Thread()


class Meter:
    """The totals for one label of a census."""

    def __init__(self, sizes: Mapping[str, Function]) -> None:
        self._sizes, self._lock = sizes, threading.RLock()  # A finaliser may call in while it is held.
        self.totals: dict[str, Any] = {"calls": 0, "seconds": 0.0} | dict.fromkeys(sizes, 0)
        self.failures: dict[str, str] = {}
        self.open = False

    def add(self, quantity: str, amount: float) -> None:
        with self._lock:
            if self.open and quantity not in self.failures:
                self.totals[quantity] += amount

    def count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.add("calls", 1)
        for quantity, size in self._sizes.items():
            _thread.measuring = True
            try:
                self.add(quantity, index(size(*args, **kwargs)))
            except Exception as error:  # The watched program must run as it would have without us.
                with self._lock:
                    self.failures.setdefault(quantity, f"{type(error).__name__}: {error}")
                    self.totals[quantity] = None
            finally:
                _thread.measuring = False


class Probe:
    """Reports one function's calls to each census that watches it."""

    def __init__(self) -> None:
        self.meters: tuple[Meter, ...] = ()

    def count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for meter in self.meters:
            if meter.open and not _thread.measuring:
                meter.count(args, kwargs)

    def timed(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        inside = _thread.inside
        outermost = () if _thread.measuring else [meter for meter in self.meters if meter not in inside]
        inside.update(outermost)
        start = perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds = perf_counter() - start
            inside.difference_update(outermost)
            for meter in outermost:
                meter.add("seconds", seconds)

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.count(args, kwargs)
        return self.timed(function, *args, **kwargs)


class _Steps:
    """A generator or a coroutine, timed while it runs and not while it is suspended."""

    def __init__(self, probe: Probe, steps: Any) -> None:
        self.send = functools.partial(probe.timed, steps.send)
        self.throw = functools.partial(probe.timed, steps.throw)
        self.close = functools.partial(probe.timed, steps.close)

    def __next__(self) -> Any:
        return self.send(None)

    def __iter__(self) -> Any:
        return self

    __await__ = __iter__


def _generator(probe: Probe, steps: Any) -> Generator[Any, Any, Any]:
    return (yield from _Steps(probe, steps))


async def _async_generator(probe: Probe, steps: Any) -> AsyncGenerator[Any, Any]:
    resumed = steps.asend(None)
    while True:
        try:
            item = await _Steps(probe, resumed)
        except StopAsyncIteration:
            return
        try:
            resumed = steps.asend((yield item))
        except GeneratorExit:
            await _Steps(probe, steps.aclose())
            raise
        except BaseException as error:
            resumed = steps.athrow(error)


class _Proxy:
    """Wraps a callable that has attributes, so that `np.add.reduce` and `jitted.lower` keep working."""

    def __init__(self, probe: Probe, original: Function, call: Function) -> None:
        vars(self).update(_probe=probe, __wrapped__=original, _call=call)
        # The class has these two, so `__getattr__` would never be asked for them.
        vars(self).update(__doc__=original.__doc__, __module__=getattr(original, "__module__", None))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds else self

    def __getitem__(self, key: Any) -> Any:
        """Triton and Numba launch as `kernel[grid](...)`."""
        item = self.__wrapped__[key]
        return wrapper(self._probe, item) if callable(item) else item

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if inspect.isfunction(self.__wrapped__):  # Functions are pickled by name, which now means this proxy.
            return self.__wrapped__.__qualname__
        return self.__wrapped__.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def wrapper(probe: Probe, original: Function, through: Function | None = None) -> Function:
    """Return a counting wrapper that looks like `original` and calls it, or calls `through` instead."""
    function = original if through is None else through

    def plain(*args: Any, **kwargs: Any) -> Any:
        return probe.call(function, *args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return _generator(probe, plain(*args, **kwargs))

    def async_generator(*args: Any, **kwargs: Any) -> Any:
        return _async_generator(probe, plain(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _Steps(probe, plain(*args, **kwargs))

    call: Function = plain
    if inspect.isgeneratorfunction(original):
        call = generator
    elif inspect.isasyncgenfunction(original):
        call = async_generator
    elif inspect.iscoroutinefunction(original):
        call = coroutine
    # A function's own attributes may be state, such as a counter, which a copy would lose.
    if type(original) is FunctionType and not vars(original):
        return functools.update_wrapper(call, original)
    return _Proxy(probe, original, call)
