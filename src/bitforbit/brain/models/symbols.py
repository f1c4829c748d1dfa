"""The values that a model's methods get while they are traced, which record the arithmetic on them."""

import functools
import linecache
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.errors import Error
from bitforbit.core.lanes import Expr, functions

_LIBRARIES = f"{Path(__file__).parents[2]}{os.sep}", f"{Path(np.__file__).parent}{os.sep}"
_MAX_PRODUCT = 8  # the largest whole exponent that becomes multiplications

Line = tuple[str, int]


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> Line:
    """The first of these frames that is not in this package or NumPy."""
    lines = ((frame.f_code.co_filename, number) for frame, number in frames)
    return next((line for line in lines if is_users(line[0])), ("", 0))


def quoted(line: Line) -> str:
    text = linecache.getline(*line).strip()
    return f"\n  {line[0]}, line {line[1]}{': ' if text else ''}{text}" if line[0] else ""


class Recorder:
    """One tracing of a model. Arithmetic on parameters alone is kept apart, in float64, for the host."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.parameters: dict[Expr, float | None] = {}  # with its value, if all cells share one
        self.constants: dict[Expr, tuple[Expr, Line]] = {}  # a host's expression, and the argument that it is
        self.literals: list[tuple[bytes, Line]] = []

    def parameter(self, value: float | None) -> "Symbol":
        self.parameters[expr := Expr("argument", np.dtype(np.float64))] = value
        return Symbol(self, expr, on_host=True)

    def variable(self) -> "Symbol":
        return Symbol(self, Expr("argument", self.dtype), on_host=False)

    def is_shared(self, expr: Expr) -> bool:
        """Whether an expression of parameters is the same for every cell."""
        return all(self.parameters.get(step, 0) is not None for step in lanes.steps_of([expr]))

    def evaluated(self, expr: Expr) -> Any:
        arguments = {f"p{i}": argument for i, argument in enumerate(self.parameters)}
        return lanes.to_numpy(program("evaluated", arguments, [expr]))(*self.parameters.values())[0]

    def lifted(self, value: Any, on_host: bool) -> Expr:
        """Any operand as an expression for the host or for kernels: a float, or a condition."""
        if not isinstance(value, Symbol):
            return self._literal(value, np.dtype(np.float64) if on_host else self.dtype)
        if value.recorder is not self:
            raise Error("It uses a value that it kept from an earlier call. Keep state in its variables.")
        if on_host or not value.on_host:
            return value.expr
        if value.expr not in self.constants:
            self.constants[value.expr] = Expr("argument", self.dtype), _here()
        argument = self.constants[value.expr][0]
        return argument.differs(0) if value.expr.dtype == bool else argument

    def _literal(self, value: Any, dtype: np.dtype) -> Expr:
        if isinstance(value, bool | np.bool_):
            return lanes.constant(value, bool)
        if not isinstance(value, int | float | np.integer | np.floating):
            raise Error(
                f"It computes with a {type(value).__name__}, where a number is needed. Values that differ "
                "between cells must be fields of the model."
            )
        self.literals.append((np.float64(value).tobytes(), _here()))
        return lanes.constant(float(value), dtype)


def _here() -> Line:
    return users_line(traceback.walk_stack(sys._getframe()))


def program(name: str, parameters: dict[str, Any], results: Iterable[Expr]) -> lanes.Program:
    """A program of expressions that already exist."""
    results = tuple(results)
    steps = tuple(step for step in lanes.steps_of(results) if step.op != "argument")
    return lanes.Program(name, parameters, steps, results)


def as_float(expr: Expr, dtype: Any) -> Expr:
    return lanes.where(expr, lanes.constant(1, dtype), 0) if expr.dtype == bool else expr


def _extreme(choose: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: lanes.where(a.differs(a), a, choose(a, b))  # As in NumPy, a NaN is never lost.


def _remainder(a: Expr, b: Expr) -> Expr:
    """With the divisor's sign, as Python's % has."""
    rest = lanes.fmod(a, b)
    return lanes.where((rest < 0) & (b > 0) | (rest > 0) & (b < 0), rest + b, rest)


_OF_FLOATS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(functions, name) for name in functions.__all__},
    **{name: getattr(lanes, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fmod")},
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "negative": operator.neg, "positive": lambda x: x, "absolute": abs, "fabs": abs,
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "equal": Expr.equals, "not_equal": Expr.differs,
    "maximum": _extreme(lanes.maximum), "minimum": _extreme(lanes.minimum),
    "square": lambda x: x * x, "reciprocal": lambda x: 1 / x, "expit": functions.sigmoid,
    "sign": lambda x: lanes.where(x > 0, 1, lanes.where(x < 0, -1, x)), "remainder": _remainder,
    "heaviside": lambda x, at_zero: lanes.where(x > 0, 1, lanes.where(x.equals(0), at_zero, 0)),
}  # fmt: skip
_OF_CONDITIONS: dict[str, Callable[..., Expr]] = {
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "logical_and": operator.and_, "logical_or": operator.or_, "logical_xor": operator.xor,
    "invert": operator.invert, "logical_not": operator.invert,
}  # fmt: skip


def _apply(name: str, *operands: Any) -> "Symbol":
    if (
        name == "power"
        and not isinstance(exponent := operands[1], Symbol)
        and exponent in range(1, _MAX_PRODUCT + 1)
    ):
        return functools.reduce(operator.mul, [operands[0]] * int(exponent))
    symbols = [operand for operand in operands if isinstance(operand, Symbol)]
    recorder, on_host = symbols[0].recorder, all(symbol.on_host for symbol in symbols)
    exprs = [recorder.lifted(operand, on_host) for operand in operands]
    conditions = exprs if name in _OF_CONDITIONS else exprs[:1] if name == "where" else []
    if any(condition.dtype != bool for condition in conditions):
        raise Error(
            "It uses a number as a condition. Put each comparison in brackets, as in (a > 0) & (b < 1)."
        )
    floats = [as_float(expr, np.float64 if on_host else recorder.dtype) for expr in exprs[len(conditions) :]]
    if name == "where":
        both_conditions = exprs[1].dtype == exprs[2].dtype == bool
        return Symbol(recorder, lanes.where(exprs[0], *(exprs[1:] if both_conditions else floats)), on_host)
    if name == "add" and exprs[0].dtype == exprs[1].dtype == bool:
        raise Error(
            "It adds two conditions, which NumPy and Python do differently. Use |, or multiply by 1.0."
        )
    if not (function := _OF_CONDITIONS.get(name) or _OF_FLOATS.get(name)):
        raise Error(f"np.{name} cannot be used in a model. Write it with arithmetic and np.where.")
    return Symbol(recorder, function(*conditions, *floats), on_host)


def _operators(name: str) -> tuple[Callable[..., "Symbol"], Callable[..., "Symbol"]]:
    return lambda *operands: _apply(name, *operands), lambda self, other: _apply(name, other, self)


class Symbol:
    """A state variable, an input, a parameter, or what has been computed from those."""

    def __init__(self, recorder: Recorder, expr: Expr, on_host: bool) -> None:
        self.recorder, self.expr, self.on_host = recorder, expr, on_host

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __gt__ = _operators("less")[0], _operators("greater")[0]
    __le__, __ge__ = _operators("less_equal")[0], _operators("greater_equal")[0]
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]  # type: ignore[assignment]
    __neg__, __pos__ = _operators("negative")[0], _operators("positive")[0]
    __abs__, __invert__ = _operators("absolute")[0], _operators("invert")[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Symbol":
        if method != "__call__" or options:
            raise Error(
                f"np.{ufunc.__name__} is given more than its operands. A model states one cell alone."
            )
        plain = (x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in operands)
        return _apply(ufunc.__name__, *plain)

    def __array_function__(self, function: Any, _: Any, operands: tuple[Any, ...], options: Any) -> "Symbol":
        if function is np.where and len(operands) == 3:
            return _apply("where", *operands)
        if function is np.clip and len(operands) <= 3 and options.keys() <= {"a_min", "a_max", "min", "max"}:
            x, (low, high) = operands[0], (*operands[1:], None, None)[:2]
            low, high = (
                options.get("a_min", options.get("min", low)),
                options.get("a_max", options.get("max", high)),
            )
            x = x if low is None else np.maximum(x, low)
            return x if high is None else np.minimum(x, high)
        if function is np.round and len(operands) == 1 and not options:
            return _apply("rint", *operands)
        raise Error(
            f"np.{function.__name__} cannot be used in a model, which states one cell alone. Write it with "
            "plain numbers, arithmetic and np.where."
        )

    @property
    def is_shared(self) -> bool:
        """Whether it is known now, and the same for every cell."""
        return self.on_host and self.recorder.is_shared(self.expr)

    def __bool__(self) -> bool:
        if self.is_shared:
            return bool(self.recorder.evaluated(self.expr))
        what = "a parameter that differs between cells" if self.on_host else "its state or input"
        raise Error(
            f"It branches on {what}. Write np.where(condition, a, b) for `if`, & and | for `and` and `or`, "
            "and np.maximum and np.minimum for max and min."
        )

    def __float__(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            "It turns a traced value into a plain number or an array. Use NumPy's element-wise functions, "
            "such as np.exp for math.exp. A field that counts loops must be a class attribute instead."
        )

    __int__ = __index__ = __round__ = __array__ = __float__
