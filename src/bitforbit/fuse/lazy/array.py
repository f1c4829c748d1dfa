"""The arrays that the user's code holds while their values are still to be computed."""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core.arrays import NUMPY, Layout, Library
from bitforbit.fuse.lazy.rewriting import OUTSIDE, running


class Memory:
    """What arrays are views of. `array` is the real one, once there is one."""

    __slots__ = ("array", "captured", "constant", "holders", "label", "layout", "library", "storage")

    def __init__(self, layout: Layout, library: Library = NUMPY, constant: bool = False) -> None:
        self.layout, self.library = layout, library
        self.constant = constant  # It depends on no data, so NumPy may compute with it.
        self.array: Any = None
        self.holders: Callable[[], Any] = type(None)  # Gives None once no lazy array is a view of it.
        self.label, self.captured = "an array", True
        self.storage: Any = None  # Its place in the graph that is being built.


class _Holders:
    __slots__ = ("__weakref__",)


class Place(NamedTuple):
    """A view of memory. Unlike a lazy array, it does not keep the memory's value wanted."""

    memory: Memory
    layout: Layout
    offset: int = 0
    steps: tuple = ()


class Expression(NamedTuple):
    """A call whose result's shape depends on data, such as `x[mask]`. Its arguments may be expressions."""

    function: Any
    args: tuple
    kwargs: dict


class Lazy:
    """An array or a NumPy scalar. It has a `place`, or else an `expression`, or else just a known value.

    The hooks look through it, so `type` and `is` answer for the real array. Code without hooks seldom meets
    one, and then gets the real array's behaviour.
    """

    __slots__ = ("__weakref__", "expression", "holders", "is_scalar", "made", "place", "tape", "writable")

    def __init__(self, tape: Any, place: Any, holders: Any, writable: bool, is_scalar: bool) -> None:
        self.tape, self.place, self.holders = tape, place, holders
        self.writable, self.is_scalar = writable, is_scalar
        self.made: Any = None  # The real array or number that it stands for.
        self.expression: Expression | None = None

    @staticmethod
    def whole(tape: Any, memory: Memory, writable: bool = True, is_scalar: bool = False) -> "Lazy":
        holders = _Holders()
        memory.holders = weakref.ref(holders)
        return Lazy(tape, Place(memory, memory.layout), holders, writable, is_scalar)

    def real(self) -> Any:
        return self.tape.real(self)

    def __getattr__(self, name: str) -> Any:
        return _run().attribute(name, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return _run().foreign(np.asarray, (self, dtype), {"copy": copy})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _run().foreign(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        return _run().foreign(function, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _run().foreign(lambda array: array.__reduce_ex__(protocol), (self,), {})


def _run() -> Any:
    return running.get(OUTSIDE[0])


def _forward(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(*args: Any) -> Any:
        return _run().foreign(function, args[::-1] if reflected else args, {})

    setattr(Lazy, f"__{name}__", method)


ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
for _name in ARITHMETIC:
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
    _forward(f"i{_name}", getattr(operator, f"__i{_name}__"))
for _name in "lt le gt ge eq ne neg pos abs invert index getitem setitem contains".split():  # noqa: SIM905
    _forward(_name, getattr(operator, _name))
for _function in (bool, int, float, complex, len, iter, hash, repr, str, format, round, divmod, math.trunc):
    _forward(_function.__name__, _function)


class Method:
    """An array's method, bound to it."""

    __slots__ = ("array", "name")

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run().foreign(method_named(self.name), (self.array, *args), kwargs)


@functools.cache
def method_named(name: str) -> Callable[..., Any]:
    def method(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method
