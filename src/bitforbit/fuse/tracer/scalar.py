"""Numbers while a function is traced. Arithmetic on them is recorded, and Python repeats it at each call."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, ops, source_lines
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.tracer.context import active, check_type, current

# How traced values answer NumPy's "ufunc" and "function" calls, and "get" and "set" items. `numpy_api` fills
# it.
HANDLERS: dict[str, Callable[..., Any]] = {}

_WIDE_TYPES = {"f": np.dtype("f8"), "i": np.dtype("i8"), "u": np.dtype("u8"), "b": np.dtype("i8")}


class Scalar:
    """A traced number. Whatever needs its value specializes the trace, so another value traces again."""

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name  # `name` is its variable in the guard function.
        current().guard.require_type(name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def specialize(self) -> Any:
        state = current()
        state.guard.require_equal(self.name, self.value)
        state.pinned[source_lines.line()] = None
        return self.value

    def __bool__(self) -> bool:
        """Guard the outcome of the branch only, not the value."""
        current().guard.require(self.name if self.value else f"not {self.name}")
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.specialize())

    def __int__(self) -> int:
        return int(host(int, self).specialize())

    def __float__(self) -> float:
        return float(self.specialize())

    def __hash__(self) -> int:
        return hash(self.specialize())

    def __format__(self, form: str) -> str:
        return format(self.specialize(), form)

    def __str__(self) -> str:
        return str(self.specialize())

    def __repr__(self) -> str:
        return repr(self.specialize()) if active.get() else f"<traced {self.value!r}>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.specialize(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return HANDLERS["ufunc"](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        return HANDLERS["function"](function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = getattr(self.value, name)
        if callable(attribute):
            return lambda *args, **kwargs: host(getattr(type(self.value), name), self, *args, **kwargs)
        return host(getattr, self, name) if name in ("real", "imag", "numerator", "T") else attribute


def is_number(value: object) -> bool:
    kind = type(value)
    return kind in (Scalar, bool, int, float) or issubclass(kind, (np.number, np.bool_, int, float, complex))


def plain(value: Any) -> Any:
    """Return the value at tracing time, without a guard. Use it only for its type."""
    return value.value if type(value) is Scalar else value


def host(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of numbers now, and again at each later call."""
    result = function(*map(plain, args), **{key: plain(arg) for key, arg in kwargs.items()})
    if not any(type(arg) is Scalar for arg in (*args, *kwargs.values())):
        return result
    state = current()
    state.count()
    guard = state.guard

    def name(value: Any) -> str:
        return value.name if type(value) is Scalar else guard.bind(value)

    options = ", ".join(f"{guard.bind(key)}: {name(arg)}" for key, arg in kwargs.items())
    variable = guard.let(
        f"{guard.bind(function)}({', '.join(map(name, args))}{f', **{{{options}}}' * bool(kwargs)})"
    )
    if type(result) is tuple and all(map(is_number, result)):
        return tuple(Scalar(item, guard.let(f"{variable}[{i}]")) for i, item in enumerate(result))
    if is_number(result):
        return Scalar(result, variable)
    for arg in (*args, *kwargs.values()):
        if type(arg) is Scalar:
            arg.specialize()
    return result


def node_of(number: Any, dtype: Any) -> Node:
    """Make a number's node. A Python number is converted, and an integer must fit; a NumPy one is cast."""
    value, dtype = plain(number), np.dtype(dtype)
    exact = value.dtype if isinstance(value, np.generic) else dtype
    check_type(exact, "A number")
    if type(number) is not Scalar:
        return graph.cast(graph.constant(value, exact), dtype)
    kind = ops.kind_of(exact)
    if kind == "c":
        parts = (node_of(half, ops.part_type(exact)) for half in (number.real, number.imag))
        return graph.cast(graph.join(*parts), dtype)
    if kind != "f" and not isinstance(value, np.generic):
        number = host(exact.type, number)
    if type(number.value) is not (carried := float if kind == "f" else int):
        number = host(carried, number)
    return graph.cast(graph.cast(current().scalar(number.name, number, _WIDE_TYPES[kind]), exact), dtype)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if all(map(is_number, others)):
            return host(function, *others, self) if reflected else host(function, self, *others)
        if hasattr(type(others[0]), "__array_ufunc__"):  # An array, whose own operator comes back as a ufunc.
            return NotImplemented
        if function in (operator.eq, operator.ne) and (others[0] is None or type(others[0]) is str):
            return function is operator.ne
        return function(*others, self.specialize()) if reflected else function(self.specialize(), *others)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift divmod".split():  # noqa: SIM905
    _function = divmod if _name == "divmod" else getattr(operator, f"__{_name}__")
    setattr(Scalar, f"__{_name}__", _method(_function))
    setattr(Scalar, f"__r{_name}__", _method(_function, reflected=True))
for _name in "lt le gt ge eq ne neg pos abs invert".split():  # noqa: SIM905
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Scalar, f"__{_function.__name__}__", _method(_function))
