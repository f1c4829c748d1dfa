"""Typed element-wise expressions, and the straight-line programs that are traced from functions of them."""

import functools
import hashlib
from collections.abc import Callable, Container, Iterable, Sequence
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
    value: Any = None  # A constant's value, an argument's name, a shift's length or a slow path.

    __array_ufunc__ = None  # A NumPy scalar on the left defers to the reflected operators.

    __add__, __radd__ = _operator("add", "iuf"), _operator("add", "iuf", reflected=True)
    __sub__, __rsub__ = _operator("sub", "iuf"), _operator("sub", "iuf", reflected=True)
    __mul__, __rmul__ = _operator("mul", "iuf"), _operator("mul", "iuf", reflected=True)
    __truediv__, __rtruediv__ = _operator("div", "f"), _operator("div", "f", reflected=True)
    __and__, __rand__ = _operator("and", "biu"), _operator("and", "biu", reflected=True)
    __or__, __ror__ = _operator("or", "biu"), _operator("or", "biu", reflected=True)
    __xor__, __rxor__ = _operator("xor", "biu"), _operator("xor", "biu", reflected=True)
    __lt__, __le__ = _operator("lt", "iuf"), _operator("le", "iuf")
    __gt__, __ge__ = _operator("gt", "iuf"), _operator("ge", "iuf")
    equals, differs = _operator("eq", "iuf"), _operator("ne", "iuf")

    def __bool__(self) -> bool:
        raise TypeError("lanes cannot branch on a value; use lanes.where")

    def __invert__(self) -> "Expr":
        return self ^ ~np.zeros((), self.of_kind("not", "biu").dtype)

    def __neg__(self) -> "Expr":
        return Expr("neg", self.dtype, (self,)) if self.of_kind("neg", "iuf").dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Expr":
        return Expr("abs", self.dtype, (self.of_kind("abs", "f"),))

    def __lshift__(self, bits: "int | Expr") -> "Expr":
        return self._shift("shl", bits)

    def __rshift__(self, bits: "int | Expr") -> "Expr":
        return self._shift("shr", bits)

    def _shift(self, op: str, bits: "int | Expr") -> "Expr":
        """Build a shift. A shift count that is itself an `Expr` is taken modulo the type's width."""
        if isinstance(bits, Expr):
            length = self.of_kind(op, "iu").alike(bits) & 8 * self.dtype.itemsize - 1
            return Expr(f"{op}_each", self.dtype, (self, length))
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
        """Return the expression, or raise TypeError if its dtype's kind is not among `kinds`."""
        if self.dtype.kind not in kinds:
            raise TypeError(f"{op} is not defined for {self.dtype}")
        return self

    def alike(self, other: Any) -> "Expr":
        """Return `other` as an operand of this type. Python numbers are converted; others must match."""
        if not hasattr(other, "dtype"):
            if isinstance(other, float) and self.dtype.kind != "f":
                raise TypeError(f"{other} is not a {self.dtype}")
            other = self.dtype.type(other)
        if other.dtype != self.dtype:
            raise TypeError(f"cannot combine {self.dtype} with {other.dtype}; convert one with astype")
        return other if isinstance(other, Expr) else Expr("constant", self.dtype, value=other)


def constant(value: Any, dtype: Any) -> Expr:
    dtype = _lane_type(dtype)
    return Expr("constant", dtype, value=dtype.type(value))


def _first_expr(*operands: Any) -> Expr:
    """Return the first operand that is an `Expr`. Plain numbers take its type."""
    for operand in operands:
        if isinstance(operand, Expr):
            return operand
    raise TypeError("plain numbers have no lane type; make one a lanes.constant")


def _of_floats(op: str, *operands: Any) -> Expr:
    like = _first_expr(*operands).of_kind(op, "f")
    return Expr(op, like.dtype, tuple(map(like.alike, operands)))


def where(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    like = _first_expr(chosen, otherwise)
    operands = (condition.of_kind("where", "b"), like.alike(chosen), like.alike(otherwise))
    return Expr("where", like.dtype, operands)


def maximum(a: Expr, b: Any) -> Expr:
    """Return the larger, or `b` if they are equal or either is NaN."""
    return where(a > b, a, b)


def minimum(a: Expr, b: Any) -> Expr:
    """Return the smaller, or `b` if they are equal or either is NaN."""
    return where(a < b, a, b)


def sqrt(x: Expr) -> Expr:
    return _of_floats("sqrt", x)


def fma(a: Any, b: Any, c: Any) -> Expr:
    """a * b + c, rounded once."""
    return _of_floats("fma", a, b, c)


def floor(x: Expr) -> Expr:
    return _of_floats("floor", x)


def ceil(x: Expr) -> Expr:
    return _of_floats("ceil", x)


def trunc(x: Expr) -> Expr:
    return _of_floats("trunc", x)


def rint(x: Expr) -> Expr:
    """Round to the nearest integer, with ties to even."""
    return _of_floats("rint", x)


def copysign(size: Any, sign: Any) -> Expr:
    """Return `size` with the sign of `sign`. The sign of a computed NaN differs between targets."""
    return _of_floats("copysign", size, sign)


def fmod(a: Any, b: Any) -> Expr:
    """The exact remainder, with the sign of `a`."""
    return _of_floats("fmod", a, b)


def quotient(a: Any, b: Any) -> Expr:
    """Divide integers, rounding towards zero. Dividing by 0 gives 0, and dividing by -1 wraps."""
    like = _first_expr(a, b).of_kind("quotient", "iu")
    a, b = like.alike(a), like.alike(b)
    if b.op == "constant" and int(b.value) not in (0, -1):
        return Expr("quotient", a.dtype, (a, b))
    traps = b.equals(0) | b.equals(-1) if a.dtype.kind == "i" else b.equals(0)
    return where(traps, a * b, Expr("quotient", a.dtype, (a, where(traps, 1, b))))


def saturate(x: Expr, dtype: Any) -> Expr:
    """Convert a float to an integer type: truncated, clamped to the type's range, and 0 for NaN."""
    if _lane_type(dtype).kind not in "iu":
        raise TypeError(f"cannot saturate to {np.dtype(dtype)}")
    return Expr("saturate", np.dtype(dtype), (x.of_kind("saturate", "f"),))


def popcount(x: Expr) -> Expr:
    return Expr("popcount", x.dtype, (x.of_kind("popcount", "u"),))


def rarely(condition: Expr, usual: Expr, function: Callable[..., Expr], *arguments: Expr) -> Expr:
    """`where(condition, function(*arguments), usual)` as one step, whose call is skipped if no lane needs it.

    The function is traced once for each set of types, and may use no expression but its arguments.
    """
    program = _slow_path(function, tuple(argument.dtype for argument in arguments))
    usual.alike(program.results[0])
    return Expr("rarely", usual.dtype, (condition.of_kind("rarely", "b"), usual, *arguments), program)


@functools.cache
def _slow_path(function: Callable[..., Expr], dtypes: tuple[np.dtype, ...]) -> "Program":
    def slow_path(**arguments: Expr) -> Expr:
        return function(*arguments.values())

    program = trace(slow_path, **{f"a{i}_": dtype for i, dtype in enumerate(dtypes)})
    leaves = {step for step in steps_of(program.results) if not step.operands and step.op != "constant"}
    if leaves - set(program.arguments):
        raise TypeError("a slow path uses an expression that is not among its arguments")
    return program


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A traced function: its parameters, its steps in order of evaluation, and its results."""

    name: str
    parameters: dict[str, Expr | tuple[Expr, ...]]
    steps: tuple[Expr, ...]  # Each comes after its operands.
    results: tuple[Expr, ...]

    @property
    def arguments(self) -> list[Expr]:
        """The parameters, with groups flattened."""
        groups = (group if isinstance(group, tuple) else (group,) for group in self.parameters.values())
        return [argument for group in groups for argument in group]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the steps, which is the same in every process."""
        lines = [repr(argument.dtype) for argument in self.arguments]

        def record(step: Expr, *operands: int) -> int:
            value = step.value.tobytes() if step.op == "constant" else step.value
            lines.append(repr((step.op, step.dtype.str, operands, value)))
            return len(lines) - 1

        results = self.render(range(len(lines)), record)
        return hashlib.sha256(repr((lines, results)).encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"<Program {self.name} {self.digest}>"

    def render(self, arguments: Sequence[Any], emit: Callable[..., Any]) -> list[Any]:
        """Walk the program: `emit(step, *operands)` gives a step's value in the target's own terms."""
        values = dict(zip(self.arguments, arguments, strict=True))
        for step in self.steps:
            values[step] = emit(step, *(values[operand] for operand in step.operands))
        return [values[result] for result in self.results]


def steps_of(results: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """List the expressions that the results depend on, leaves included, each after its operands.

    Expressions in `known`, and what only they depend on, are left out.
    """
    steps: dict[Expr, None] = {}
    pending = [(result, False) for result in results][::-1]
    while pending:  # No recursion: a program may be deeper than Python's stack.
        node, expanded = pending.pop()
        if expanded:
            steps[node] = None
        elif node not in steps and node not in known:
            pending.append((node, True))
            pending += [(operand, False) for operand in reversed(node.operands) if operand not in steps]
    return list(steps)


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
    steps = tuple(step for step in steps_of(results) if step.op != "argument")
    return Program(function.__name__.strip("_"), parameters, steps, results)
