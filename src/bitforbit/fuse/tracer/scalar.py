"""Numbers while a function is traced. Arithmetic on them is recorded, and Python repeats it at each call."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, ops, source_lines
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.tracer.context import active, check_type, current

# How stand-ins answer NumPy's "ufunc" and "function" calls, and "get" and "set" items. `numpy_api` fills it.
HANDLERS: dict[str, Callable[..., Any]] = {}

_CARRIERS = {
    "f": np.dtype(np.float64),
    "i": np.dtype(np.int64),
    "u": np.dtype(np.uint64),
    "b": np.dtype(np.int64),
}


class Scalar:
    """It stands for `value`. Anything that needs the value itself pins it: another value is traced anew."""

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name  # `name` is its variable in the recipe.
        current().recipe.require_type(name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pinned(self) -> Any:
        session = current()
        session.recipe.require_equal(self.name, self.value)
        session.pinned[source_lines.line()] = None
        return self.value

    def __bool__(self) -> bool:
        """Only the outcome is pinned."""
        current().recipe.require(self.name if self.value else f"not {self.name}")
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(host(int, self).pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __format__(self, form: str) -> str:
        return format(self.pinned(), form)

    def __str__(self) -> str:
        return str(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned()) if active.get() else f"<traced {self.value!r}>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return HANDLERS["ufunc"](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        return HANDLERS["function"](function, *args, **kwargs)

    def __copy__(self) -> "Scalar":
        return self

    def __deepcopy__(self, memo: dict) -> "Scalar":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        if callable(found):
            return lambda *args, **kwargs: host(getattr(type(self.value), name), self, *args, **kwargs)
        return host(getattr, self, name) if name in ("real", "imag", "numerator", "T") else found


def is_number(value: object) -> bool:
    kind = type(value)
    return kind in (Scalar, bool, int, float) or issubclass(kind, (np.number, np.bool_, int, float))


def plain(value: Any) -> Any:
    """Today's value, to look at its type."""
    return value.value if type(value) is Scalar else value


def host(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of numbers now, and again at each later call."""
    result = function(*map(plain, args), **{key: plain(each) for key, each in kwargs.items()})
    if not any(type(each) is Scalar for each in (*args, *kwargs.values())):
        return result
    session = current()
    session.count()
    recipe = session.recipe

    def name(value: Any) -> str:
        return value.name if type(value) is Scalar else recipe.hold(value)

    options = ", ".join(f"{recipe.hold(key)}: {name(each)}" for key, each in kwargs.items())
    made = recipe.let(
        f"{recipe.hold(function)}({', '.join(map(name, args))}{f', **{{{options}}}' * bool(kwargs)})"
    )
    if type(result) is tuple and all(map(is_number, result)):
        return tuple(Scalar(each, recipe.let(f"{made}[{i}]")) for i, each in enumerate(result))
    if is_number(result):
        return Scalar(result, made)
    for each in (*args, *kwargs.values()):
        if type(each) is Scalar:
            each.pinned()
    return result


def node_of(number: Any, dtype: Any) -> Node:
    """A Python number goes straight to the type, and an integer must fit; a NumPy one is cast."""
    value, dtype = plain(number), np.dtype(dtype)
    own = value.dtype if isinstance(value, np.generic) else dtype
    check_type(own, "A number")
    if type(number) is not Scalar:
        return graph.cast(graph.constant(value, own), dtype)
    kind = ops.kind_of(own)
    if kind != "f" and not isinstance(value, np.generic):
        number = host(own.type, number)
    if type(number.value) is not (carried := float if kind == "f" else int):
        number = host(carried, number)
    return graph.cast(graph.cast(current().scalar(number.name, number, _CARRIERS[kind]), own), dtype)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if all(map(is_number, others)):
            return host(function, *others, self) if reflected else host(function, self, *others)
        if hasattr(type(others[0]), "__array_ufunc__"):  # An array, whose own operator comes back as a ufunc.
            return NotImplemented
        if function in (operator.eq, operator.ne) and (others[0] is None or type(others[0]) is str):
            return function is operator.ne
        return function(*others, self.pinned()) if reflected else function(self.pinned(), *others)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift divmod".split():  # noqa: SIM905
    _function = divmod if _name == "divmod" else getattr(operator, f"__{_name}__")
    setattr(Scalar, f"__{_name}__", _method(_function))
    setattr(Scalar, f"__r{_name}__", _method(_function, reflected=True))
for _name in "lt le gt ge eq ne neg pos abs invert".split():  # noqa: SIM905
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Scalar, f"__{_function.__name__}__", _method(_function))
