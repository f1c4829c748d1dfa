"""Typed expressions, and the programs that tracing a function of them gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL = np.dtype(np.bool_)
DTYPES = tuple(map(np.dtype, ("bool", "int32", "int64", "uint32", "uint64", "float32", "float64")))
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _lane_type(dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in DTYPES:
        raise TypeError(f"lanes have no type {np.dtype(dtype)}")
    return np.dtype(dtype)


def _operator(op: str, kinds: str, *, reflected: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        pair = (self.of_kind(op, kinds), self.alike(other))
        return Expr(op, BOOL if op in COMPARISONS else self.dtype, pair[::-1] if reflected else pair)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One value in every lane. Integers wrap; floats follow IEEE 754, subnormals included."""

    op: str
    dtype: np.dtype
    operands: tuple["Expr", ...] = ()
    value: Any = None  # A constant's value, an argument's name or a shift's length.

    __array_ufunc__ = None  # A NumPy scalar on the left defers to the reflected operators.

    __add__, __radd__ = _operator("add", "iuf"), _operator("add", "iuf", reflected=True)
    __sub__, __rsub__ = _operator("sub", "iuf"), _operator("sub", "iuf", reflected=True)
    __mul__, __rmul__ = _operator("mul", "iuf"), _operator("mul", "iuf", reflected=True)
    __truediv__, __rtruediv__ = _operator("div", "f"), _operator("div", "f", reflected=True)
    __and__, __or__, __xor__ = _operator("and", "biu"), _operator("or", "biu"), _operator("xor", "biu")
    __lt__, __le__ = _operator("lt", "iuf"), _operator("le", "iuf")
    __gt__, __ge__ = _operator("gt", "iuf"), _operator("ge", "iuf")
    equals, differs = _operator("eq", "iuf"), _operator("ne", "iuf")

    def __bool__(self) -> bool:
        raise TypeError("lanes cannot branch on a value; use lanes.where")

    def __invert__(self) -> "Expr":
        return self ^ ~np.zeros((), self.of_kind("not", "biu").dtype)

    def __abs__(self) -> "Expr":
        return Expr("abs", self.dtype, (self.of_kind("abs", "f"),))

    def __lshift__(self, bits: "int | Expr") -> "Expr":
        """A length that differs between lanes is taken modulo the width."""
        if isinstance(bits, Expr):
            length = self.alike(bits) & 8 * self.dtype.itemsize - 1
            return Expr("shl_each", self.dtype, (self.of_kind("shl", "iu"), length))
        return self._shift("shl", bits)

    def __rshift__(self, bits: int) -> "Expr":
        return self._shift("shr", bits)

    def _shift(self, op: str, bits: int) -> "Expr":
        if not 0 <= bits < 8 * self.dtype.itemsize:  # Targets disagree beyond the width.
            raise TypeError(f"cannot shift {self.dtype} by {bits} bits")
        return Expr(op, self.dtype, (self.of_kind(op, "iu"),), bits)

    def astype(self, dtype: Any) -> "Expr":
        """Convert the value, rounding to nearest or wrapping."""
        dtype = _lane_type(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL or (self.dtype.kind == "f" and dtype.kind != "f"):  # Targets disagree on overflow.
            raise TypeError(f"lanes do not convert {self.dtype} to {dtype}")
        return Expr("convert", dtype, (self,))

    def view(self, dtype: Any) -> "Expr":
        """Read the same bits as another type."""
        if _lane_type(dtype).itemsize != self.dtype.itemsize:
            raise TypeError(f"cannot view {self.dtype} as {np.dtype(dtype)}")
        return Expr("view", np.dtype(dtype), (self,))

    def of_kind(self, op: str, kinds: str) -> "Expr":
        if self.dtype.kind not in kinds:
            raise TypeError(f"{op} is not defined for {self.dtype}")
        return self

    def alike(self, other: Any) -> "Expr":
        """An operand of this type. A Python number takes the type; anything else must have it."""
        if not hasattr(other, "dtype"):
            if isinstance(other, float) and self.dtype.kind != "f":
                raise TypeError(f"{other} is not a {self.dtype}")
            other = self.dtype.type(other)
        if other.dtype != self.dtype:
            raise TypeError(f"cannot combine {self.dtype} with {other.dtype}; convert one with astype")
        return other if isinstance(other, Expr) else Expr("constant", self.dtype, value=other)


def where(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    model = chosen if isinstance(chosen, Expr) else otherwise
    operands = (condition.of_kind("where", "b"), model.alike(chosen), model.alike(otherwise))
    return Expr("where", model.dtype, operands)


def maximum(a: Expr, b: Any) -> Expr:
    """The larger; `b` if they are equal or either is NaN."""
    return where(a > b, a, b)


def sqrt(x: Expr) -> Expr:
    return Expr("sqrt", x.dtype, (x.of_kind("sqrt", "f"),))


def popcount(x: Expr) -> Expr:
    return Expr("popcount", x.dtype, (x.of_kind("popcount", "u"),))


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    parameters: dict[str, Expr | tuple[Expr, ...]]
    steps: tuple[Expr, ...]  # Each comes after its operands.
    results: tuple[Expr, ...]

    @property
    def arguments(self) -> list[Expr]:
        """The parameters, with groups laid flat."""
        groups = (each if isinstance(each, tuple) else (each,) for each in self.parameters.values())
        return [argument for group in groups for argument in group]

    def render(self, arguments: Sequence[Any], emit: Callable[..., Any]) -> list[Any]:
        """Walk the program: `emit(step, *operands)` gives a step's value in the target's own terms."""
        values = dict(zip(self.arguments, arguments, strict=True))
        for step in self.steps:
            values[step] = emit(step, *(values[operand] for operand in step.operands))
        return [values[result] for result in self.results]


def trace(function: Callable[..., Any], /, **types: Any) -> Program:
    """Record what a function does. A type is a dtype, or `(dtype, n)` for a group of n values."""
    parameters: dict[str, Expr | tuple[Expr, ...]] = {}
    for name, kind in types.items():
        if isinstance(kind, tuple):
            dtype = _lane_type(kind[0])
            parameters[name] = tuple(Expr("argument", dtype, value=f"{name}[{i}]") for i in range(kind[1]))
        else:
            parameters[name] = Expr("argument", _lane_type(kind), value=name)
    returned = function(**parameters)
    results = (returned,) if isinstance(returned, Expr) else tuple(returned)

    steps: dict[Expr, None] = {}
    pending = [(result, False) for result in reversed(results)]
    while pending:  # No recursion: a program may be deeper than Python's stack.
        node, expanded = pending.pop()
        if expanded:
            steps[node] = None
        elif node.op != "argument" and node not in steps:
            pending += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return Program(function.__name__.strip("_"), parameters, tuple(steps), results)
