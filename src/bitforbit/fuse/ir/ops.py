"""Every element-wise operation, written once in lanes. Names are NumPy's where it has one."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, functions, halves, where

BOOL = np.dtype(np.bool_)
INDEX = np.dtype(np.int64)
DTYPES = (*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split()), *halves.TYPES)  # noqa: SIM905


class Operation(NamedTuple):
    function: Callable[..., Expr]
    kinds: str  # Of operands: b, i, u or f.
    cost: int = 1  # Roughly, in additions.
    exact: bool = False  # Its result fits the operands' type, so a narrow type needs no rounding.
    predicate: bool = False


def kind_of(dtype: np.dtype) -> str:
    return "f" if dtype == halves.BFLOAT16 else dtype.kind


def part_type(dtype: np.dtype) -> np.dtype:
    """Return the type of a number's real part."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def lane_type(dtype: np.dtype) -> np.dtype:
    """Narrow types compute in 32 bits."""
    return dtype if dtype == BOOL or dtype.itemsize >= 4 else np.dtype(f"{kind_of(dtype)}4")


def stored_type(dtype: np.dtype) -> np.dtype:
    """Return the lane type that loads are widened to, and stores narrowed from."""
    return np.dtype(np.uint32) if dtype == BOOL or dtype in halves.TYPES else lane_type(dtype)


def from_memory(stored: Expr, dtype: np.dtype) -> Expr:
    if dtype == BOOL:
        return stored.differs(0)
    return halves.unpack(stored, dtype) if dtype in halves.TYPES else stored


def to_memory(value: Expr, dtype: np.dtype) -> Expr:
    return halves.pack(value, dtype) if dtype in halves.TYPES else value.astype(stored_type(dtype))


def result_type(name: str, operands: Sequence[np.dtype]) -> np.dtype:
    operation, values = TABLE[name], operands[1:] if name == "where" else operands
    if len(set(values)) != 1 or kind_of(values[0]) not in operation.kinds:
        raise TypeError(f"{name} is not defined for {' and '.join(map(str, values))}")
    return BOOL if operation.predicate else values[0]


def cost(name: str) -> int:
    return 1 if name == "cast" else TABLE[name].cost


def evaluate(name: str, dtype: np.dtype, operands: Sequence[Expr]) -> Expr:
    """Build an operation's expression. `dtype` is that of the result."""
    if name == "cast":
        return _cast(operands[0], dtype)
    operation = TABLE[name]
    result = operation.function(*operands)
    return result if operation.exact else _narrowed(result, dtype)


def _narrowed(value: Expr, dtype: np.dtype) -> Expr:
    if dtype in halves.TYPES:
        return halves.rounded(value, dtype)
    spare = 32 - 8 * dtype.itemsize
    return (value << spare) >> spare if spare > 0 and dtype != BOOL else value


def _cast(value: Expr, dtype: np.dtype) -> Expr:
    lane = lane_type(dtype)
    if dtype == BOOL:
        return value.differs(0)
    if value.dtype.kind != "f":
        return _narrowed(value.astype(lane), dtype)
    if lane.kind == "f":
        return halves.rounded(value, dtype) if dtype in halves.TYPES else value.astype(dtype)
    if dtype == lane:
        return lanes.saturate(value, dtype)
    integer, limits = lanes.saturate(value, np.int32), np.iinfo(dtype)
    return where(integer < limits.min, limits.min, where(integer > limits.max, limits.max, integer)).astype(
        lane
    )


def _by_kind(**choices: Callable[..., Expr]) -> Callable[..., Expr]:
    """Choose a function by the operands' kind. Each keyword lists the kinds that it serves."""
    table = {kind: function for kinds, function in choices.items() for kind in kinds}
    return lambda *operands: table[operands[0].dtype.kind](*operands)


def _compare(test: Callable[[Expr, Expr], Expr]) -> Operation:
    function = _by_kind(b=lambda a, b: test(a.astype(np.uint32), b.astype(np.uint32)), iuf=test)
    return Operation(function, "biuf", predicate=True)


def _extreme(wins: Callable[[Expr, Expr], Expr], logical: Callable[[Expr, Expr], Expr]) -> Operation:
    """NaN wins from either side, and a tie goes to the second."""
    function = _by_kind(
        b=logical,
        iu=lambda a, b: where(wins(a, b), a, b),
        f=lambda a, b: where(a.differs(a), a, where(wins(a, b), a, b)),
    )
    return Operation(function, "biuf", 2, exact=True)


def _ignoring_nan(wins: Callable[[Expr, Expr], Expr], logical: Callable[[Expr, Expr], Expr]) -> Operation:
    function = _by_kind(b=logical, iuf=lambda a, b: where(b.differs(b), a, where(wins(a, b), a, b)))
    return Operation(function, "biuf", 2, exact=True)


def _same(x: Expr) -> Expr:
    return x


def _never(x: Expr) -> Expr:
    return lanes.constant(False, BOOL)


def _sign(x: Expr) -> Expr:
    positive = where(x > 0, x.alike(1), where(x.equals(0), 0, x))
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


def _int_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    quotient = lanes.quotient(a, b)
    rest = _int_fmod(a, b)
    wrong_side = rest.differs(0) & ((rest < 0) ^ (b < 0))
    return where(wrong_side, quotient - 1, quotient), where(wrong_side, rest + b, rest)


def _int_fmod(a: Expr, b: Expr) -> Expr:
    return where(b.equals(0), 0, a - lanes.quotient(a, b) * b)


def _float_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's rule: the remainder has the divisor's sign, and the quotient is the whole number nearby."""
    rest, zero = lanes.fmod(a, b), a.alike(0)
    wrong_side = rest.differs(0) & ((rest < 0) ^ (b < 0))
    near = (a - rest) / b
    near = where(wrong_side, near - 1, near)
    below = lanes.floor(near)
    quotient = where(near.equals(0), lanes.copysign(zero, a / b), where(near - below > 0.5, below + 1, below))
    rest = where(rest.equals(0), lanes.copysign(zero, b), where(wrong_side, rest + b, rest))
    return where(b.equals(0), a / b, quotient), rest


def _int_power(base: Expr, exponent: Expr) -> Expr:
    result = base.alike(1)
    for bit in range(8 * base.dtype.itemsize):
        result = where(((exponent >> bit) & 1).differs(0), result * base, result)
        base = base * base
    return result


def _short_power(x: Expr, exponent: int) -> Expr:
    """Multiply with error compensation: as accurate as `power`, in a tenth of the operations."""
    high = x * x
    low = lanes.fma(x, x, -high)
    for _ in range(abs(exponent) - 2):
        product = high * x
        high, low = product, lanes.fma(low, x, lanes.fma(high, x, -product))
    plain = high if exponent > 0 else 1 / high
    corrected = (
        high + low if exponent > 0 else lanes.fma(plain, lanes.fma(-plain, high, 1) - plain * low, plain)
    )
    # Near the ends of the range the errors themselves are lost.
    limit = 2.0 ** (960 if x.dtype.itemsize == 8 else 96)
    extreme = (abs(high) > limit) | (abs(high) < 1 / limit) & x.differs(0)
    return lanes.rarely(extreme, where(x.equals(0), plain, corrected), functions.power, x, x.alike(exponent))


def _shift_overflows(length: Expr) -> Expr:
    return (length < 0) | (length >= 8 * length.dtype.itemsize)


def _right_shift(x: Expr, length: Expr) -> Expr:
    return where(_shift_overflows(length), (x >> 8 * x.dtype.itemsize - 1) >> 1, x >> length)


def _offset(index: Expr, last: Expr, stride: Expr) -> Expr:
    return where(index.view(np.uint64) < last.view(np.uint64), index, last) * stride


def _rounding(function: Callable[[Expr], Expr]) -> Operation:
    return Operation(_by_kind(biu=_same, f=function), "biuf", exact=True)


def _predicate(function: Callable[[Expr], Expr]) -> Operation:
    return Operation(_by_kind(biu=_never, f=function), "biuf", predicate=True)


_COSTS = {
    25: "exp exp2 expm1 hypot",
    40: "log log2 log10 log1p tanh sigmoid erf sinh cosh cbrt",
    60: "sin cos tan erfc arcsin arccos arctan arctan2 arcsinh arccosh arctanh logaddexp",
}
SHORT_POWERS = {exponent: f"power {exponent}" for exponent in (*range(-8, -1), *range(3, 9))}
_TRANSCENDENTAL = {name: units for units, names in _COSTS.items() for name in names.split()}

TABLE: dict[str, Operation] = {
    "add": Operation(_by_kind(b=operator.or_, iuf=operator.add), "biuf"),
    "subtract": Operation(operator.sub, "iuf"),
    "multiply": Operation(_by_kind(b=operator.and_, iuf=operator.mul), "biuf"),
    "divide": Operation(operator.truediv, "f", 8),
    "fma": Operation(lanes.fma, "f"),
    "sqrt": Operation(lanes.sqrt, "f", 10),
    "negative": Operation(operator.neg, "iuf"),
    "absolute": Operation(_by_kind(bu=_same, i=lambda x: where(x < 0, -x, x), f=abs), "biuf"),
    "sign": Operation(_sign, "iuf", 4, exact=True),
    "copysign": Operation(lanes.copysign, "f", exact=True),
    "signbit": Operation(lambda x: x.view(f"i{x.dtype.itemsize}") < 0, "f", predicate=True),
    "floor": _rounding(lanes.floor),
    "ceil": _rounding(lanes.ceil),
    "trunc": _rounding(lanes.trunc),
    "rint": _rounding(lanes.rint),
    "minimum": _extreme(operator.lt, operator.and_),
    "maximum": _extreme(operator.gt, operator.or_),
    "fmin": _ignoring_nan(operator.lt, operator.and_),
    "fmax": _ignoring_nan(operator.gt, operator.or_),
    "less": _compare(operator.lt),
    "less_equal": _compare(operator.le),
    "greater": _compare(operator.gt),
    "greater_equal": _compare(operator.ge),
    "equal": _compare(Expr.equals),
    "not_equal": _compare(Expr.differs),
    "isnan": _predicate(lambda x: x.differs(x)),
    "isinf": _predicate(lambda x: abs(x).equals(math.inf)),
    "isfinite": Operation(
        _by_kind(biu=lambda x: ~_never(x), f=lambda x: abs(x) < math.inf), "biuf", predicate=True
    ),
    "offset": Operation(_offset, "i", 3),  # Of an element in memory, from an index that may be out of range.
    "where": Operation(where, "biuf", exact=True),
    "bitwise_and": Operation(operator.and_, "biu", exact=True),
    "bitwise_or": Operation(operator.or_, "biu", exact=True),
    "bitwise_xor": Operation(operator.xor, "biu", exact=True),
    "invert": Operation(operator.invert, "biu"),
    "left_shift": Operation(lambda x, length: where(_shift_overflows(length), 0, x << length), "iu", 3),
    "right_shift": Operation(_right_shift, "iu", 4),
    "floor_divide": Operation(
        _by_kind(iu=lambda a, b: _int_divmod(a, b)[0], f=lambda a, b: _float_divmod(a, b)[0]), "iuf", 60
    ),
    "remainder": Operation(
        _by_kind(iu=lambda a, b: _int_divmod(a, b)[1], f=lambda a, b: _float_divmod(a, b)[1]), "iuf", 60
    ),
    "fmod": Operation(_by_kind(iu=_int_fmod, f=lanes.fmod), "iuf", 60),
    "power": Operation(_by_kind(iu=_int_power, f=functions.power), "iuf", 120),
    **{
        name: Operation(functools.partial(_short_power, exponent=exponent), "f", 8 + 3 * abs(exponent))
        for exponent, name in SHORT_POWERS.items()
    },
    **{name: Operation(getattr(functions, name), "f", units) for name, units in _TRANSCENDENTAL.items()},
}
