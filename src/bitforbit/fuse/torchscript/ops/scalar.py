"""Operations on numbers, strings and lists, which happen outside any kernel.

TorchScript's arithmetic is Python's, so arithmetic on a run-time number is recorded and compiles nothing.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse import reference
from bitforbit.fuse.ir import graph
from bitforbit.fuse.torchscript.lexer import MAX_ITEMS
from bitforbit.fuse.torchscript.overloads import Table
from bitforbit.fuse.torchscript.tensors import Number
from bitforbit.fuse.tracer.scalar import host

SCALAR = Table()


def _wrapping_int64(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapping(*numbers: Any) -> Any:
        try:
            result = function(*numbers)
        except ZeroDivisionError:
            raise Error("a number is divided by zero. Check the arguments.") from None
        return (result + 2**63) % 2**64 - 2**63 if type(result) is int else result

    return wrapping


def _portable(operation: str) -> Callable[..., float]:
    """Compute as kernels do: libm differs between machines, and Python raises where TorchScript gives NaN."""

    def function(*numbers: float) -> float:
        node = graph.apply(operation, *(graph.constant(number, np.float64) for number in numbers))
        return float(reference.evaluate([node], {}, {})[0])

    return function


def _divide(a: float, b: float) -> float:
    return float(a) / float(b) if b else a * math.copysign(math.inf, b)


def _to_int(function: Callable[[float], int]) -> Callable[[float], int]:
    def checked(number: float) -> int:
        if not abs(number) < 2**63:
            raise Error(f"{number} is no int of 64 bits. Check the arguments.")
        return function(number)

    return checked


def _alike(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(a, b) if type(a) is type(b) else float(function(a, b))


def _unary(names: str, function: Callable[[Any], Any]) -> None:
    @SCALAR(names)
    def lower(x: Number) -> Any:
        return host(function, x)


def _binary(names: str, function: Callable[[Any, Any], Any]) -> None:
    @SCALAR(names)
    def lower(x: Number, y: Number) -> Any:
        return host(function, x, y)


def _bitwise(name: str) -> None:
    @SCALAR(f"__{name}__")
    def lower(x: Number, y: Number) -> Any:
        if isinstance(x, float) or isinstance(y, float):
            raise Error("an operand is a float. Give ints or bools.")
        return host(getattr(operator, f"__{name}__"), x, y)


for _name in "add", "sub", "mul", "floordiv":
    _binary(_name, _wrapping_int64(getattr(operator, _name)))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _binary(_name, getattr(operator, _name))
for _name in "and", "or", "xor":
    _bitwise(_name)
for _name in "exp", "expm1", "log", "log1p", "log10", "sin", "cos", "tan", "tanh", "erf":
    _unary(_name, _portable(_name))
_binary("div", _divide)
_binary("remainder", _wrapping_int64(operator.mod))
_binary("pow", _portable("power"))
_binary("prim::min", _alike(min))
_binary("prim::max", _alike(max))
_unary("sqrt", lambda x: math.sqrt(x) if x >= 0 else math.nan)
_unary("neg", _wrapping_int64(operator.neg))
_unary("prim::abs", _wrapping_int64(abs))
_unary("fabs", math.fabs)
_unary("floor", _to_int(math.floor))
_unary("ceil", _to_int(math.ceil))
_unary("Int", _to_int(int))
_unary("Float", float)
_unary("Bool", bool)
_unary("__not__", operator.not_)


@SCALAR("__range_length")
def range_length(start: int, stop: int, step: int) -> int:
    return max(0, -((start - stop) // step))


@SCALAR("__derive_index")
def derive_index(index: int, start: int, step: int) -> int:
    return start + index * step


@SCALAR("prim::ListConstruct")
def make_list(*items: Any) -> list[Any]:
    return list(items)


@SCALAR("prim::TupleConstruct")
def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


@SCALAR("list")
def listed(items: list | tuple) -> list[Any]:
    return list(items)


@SCALAR("len")
def length(items: list) -> int:
    return len(items)


@SCALAR("__getitem__ prim::TupleIndex")
def item(items: list | tuple, index: int) -> Any:
    if not -len(items) <= index < len(items):
        raise Error(f"there is no index {index} among {len(items)}. Check the ranks of the arguments.")
    return items[index]


@SCALAR("slice")
def part(items: list, start: int | None = None, stop: int | None = None, step: int = 1) -> list[Any]:
    return items[start : stop : step or None]


@SCALAR("add")
def joined(one: list, other: list) -> list[Any]:
    return _check_length(one + other)


@SCALAR("append")
def append(items: list, last: Any) -> list[Any]:
    items.append(last)
    return _check_length(items)


def _check_length(items: list[Any]) -> list[Any]:
    if len(items) > MAX_ITEMS:
        raise Error(f"a list grows beyond {MAX_ITEMS:,} items. Split the graph.")
    return items


@SCALAR("eq")
def equal(one: str | list[int], other: str | list[int]) -> bool:
    return one == other


@SCALAR("ne")
def unequal(one: str | list[int], other: str | list[int]) -> bool:
    return one != other


@SCALAR("__is__")
def same(one: Any, other: Any) -> bool:
    return one is other


@SCALAR("__isnot__")
def distinct(one: Any, other: Any) -> bool:
    return one is not other


@SCALAR("prim::unchecked_cast prim::profile prim::profile_ivalue _unwrap_optional")
def unchanged(value: Any) -> Any:
    return value


@SCALAR("prim::Uninitialized warn")
def nothing(*ignored: Any) -> None:
    return None


@SCALAR("format")
def formatted(pattern: str, *values: Any) -> str:
    """Return the pattern unfilled, since it only ever becomes an error message."""
    return pattern


@SCALAR("prim::RaiseException")
def throw(message: str, kind: str | None = None) -> None:
    raise Error(f"the graph raises {message!r:.200}. Check the arguments.")
