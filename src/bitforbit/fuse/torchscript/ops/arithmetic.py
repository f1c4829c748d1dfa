"""Arithmetic, comparisons and selections, in the order of operations of PyTorch's own kernels."""

import math
import operator

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import (
    BOOL,
    BYTE,
    HALVES,
    convert,
    do,
    exact_type,
    float_type,
    is_float,
    node_as,
    opmath,
    result_type,
    rounded,
    widened,
)
from bitforbit.fuse.torchscript.tensors import Number, Operand, Tensor
from bitforbit.fuse.tracer.scalar import Scalar, host


def _numeric(*operands: Operand) -> np.dtype:
    if (dtype := result_type(*operands)) == BOOL:
        raise Error("PyTorch does not define this for bool. Convert the tensor, or use a logical operation.")
    return dtype


def _add(x: Operand, y: Operand, alpha: Number, negated: bool) -> Tensor:
    dtype = _numeric(x, y) if negated else result_type(x, y)
    if is_float(exact_type(alpha)) and not is_float(dtype):
        raise Error(f"alpha is a float, but the tensors are {dtype}. Give an int.")
    a, b, scale = widened(x, dtype), widened(y, dtype), widened(alpha, dtype)
    if dtype == BOOL:
        return Tensor.of(do("bitwise_or", a, do("bitwise_and", b, scale)))
    unscaled = not isinstance(alpha, Scalar) and alpha == 1
    if is_float(dtype) and not unscaled:  # Eager's kernels contract this, on both devices.
        return rounded(do("fma", b, do("negative", scale) if negated else scale, a), dtype)
    return rounded(
        do("subtract" if negated else "add", a, b if unscaled else do("multiply", b, scale)), dtype
    )


@TENSOR("add")
def add(x: Operand, y: Operand, alpha: Number = 1) -> Tensor:
    return _add(x, y, alpha, False)


@TENSOR("sub subtract")
def sub(x: Operand, y: Operand, alpha: Number = 1) -> Tensor:
    return _add(x, y, alpha, True)


@TENSOR("rsub")
def rsub(x: Tensor, y: Operand, alpha: Number = 1) -> Tensor:
    return _add(y, x, alpha, True)


def _factor(y: Operand, dtype: np.dtype) -> Node:
    """Eager reads a second operand of one element as a number, without rounding it to a half."""
    if isinstance(y, Tensor) and dtype in HALVES and math.prod(y.shape) == 1:
        return node_as(y, opmath(dtype))
    return widened(y, dtype)


@TENSOR("mul multiply")
def mul(x: Operand, y: Operand) -> Tensor:
    dtype = result_type(x, y)
    return rounded(
        do("bitwise_and" if dtype == BOOL else "multiply", widened(x, dtype), _factor(y, dtype)), dtype
    )


@TENSOR("div divide true_divide")
def div(x: Operand, y: Operand, rounding: str | None = None) -> Tensor:
    if rounding not in (None, "floor", "trunc"):
        raise Error(f"there is no rounding mode {rounding!r:.40}. Choose 'floor', 'trunc' or None.")
    dtype = _numeric(x, y) if rounding else float_type(x, y)
    a, b = widened(x, dtype), _factor(y, dtype)
    if rounding == "floor":
        return rounded(do("floor_divide", a, b), dtype)
    if rounding and not is_float(dtype):
        return Tensor.of(do("floor_divide", do("subtract", a, do("fmod", a, b)), b))
    quotient = do("divide", a, b)
    if rounding and isinstance(y, Tensor) and math.prod(y.shape) != 1:
        quotient = convert(quotient, dtype)
    return rounded(do("trunc", quotient) if rounding else quotient, dtype)


@TENSOR("floor_divide")
def floor_divide(x: Operand, y: Operand) -> Tensor:
    return div(x, y, "floor")


@TENSOR("pow")
def power(x: Operand, y: Operand) -> Tensor:
    dtype = _numeric(x, y)
    base = node_as(x, dtype)
    if not isinstance(y, Tensor):
        if not is_float(dtype) and host(operator.lt, y, 0):
            raise Error("an integer is raised to a negative power. Convert it to a float first.")
        if special := _special_power(base, y):
            return rounded(special, dtype)
    exponent = node_as(y, dtype)
    if is_float(dtype) or dtype == BYTE or not isinstance(y, Tensor):
        return Tensor.of(do("power", base, exponent))
    # Only 1 and -1 have integer reciprocals.
    negative = do("less", exponent, 0)
    integer = do("power", base, do("where", negative, do("bitwise_and", exponent, 1), exponent))
    vanishes = do("bitwise_and", negative, do("not_equal", do("absolute", base), 1))
    return Tensor.of(do("where", vanishes, 0, integer))


def _special_power(x: Node, exponent: Number) -> Node | None:
    """The exponents for which eager never calls pow. One given at run time gets a kernel of its own."""
    if x.dtype == np.float16:  # But bfloat16 rounds after each product.
        x = graph.cast(x, opmath(x.dtype))
    if exponent == 2:
        return do("multiply", x, x)
    if exponent == 3:
        return do("multiply", do("multiply", x, x), x)
    if exponent == 1:
        return x
    if not is_float(x.dtype):
        return None
    if exponent == 0.5:
        return do("sqrt", x)
    if exponent == -0.5:
        return do("divide", 1, do("sqrt", graph.cast(x, opmath(x.dtype))))
    if exponent == -1:
        return do("divide", 1, x)
    return do("divide", 1, do("multiply", x, x)) if exponent == -2 else None


@TENSOR("square")
def square(x: Tensor) -> Tensor:
    return power(x, 2)


@TENSOR("addcmul")
def addcmul(x: Tensor, y: Tensor, z: Tensor, value: Number = 1) -> Tensor:
    dtype = _numeric(x, y, z)
    a, b, c, scale = (widened(term, dtype) for term in (x, y, z, value))
    return rounded(do("add", a, do("multiply", do("multiply", scale, b), c)), dtype)


@TENSOR("addcdiv")
def addcdiv(x: Tensor, y: Tensor, z: Tensor, value: Number = 1) -> Tensor:
    dtype = float_type(x, y, z)
    a, b, c, scale = (widened(term, dtype) for term in (x, y, z, value))
    return rounded(do("add", a, do("divide", do("multiply", scale, b), c)), dtype)


@TENSOR("lerp")
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Interpolate from the nearer end, so that weights of 0 and 1 are exact."""
    dtype = float_type(start, end)
    a, b, w = (widened(term, dtype) for term in (start, end, weight))
    near = do("less", do("absolute", w), 0.5)
    share = do("where", near, w, do("subtract", w, 1))
    return rounded(do("fma", share, do("subtract", b, a), do("where", near, a, b)), dtype)


@TENSOR("clamp clip")
def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    bounds = {name: bound for name, bound in (("maximum", low), ("minimum", high)) if bound is not None}
    if not bounds:
        raise Error("both bounds are None. Give at least one.")
    dtype = result_type(x, *bounds.values())
    node = node_as(x, dtype)
    for name, bound in bounds.items():
        node = do(name, node_as(bound, dtype), node)  # A zero at the bound keeps its sign.
    return Tensor.of(node)


@TENSOR("clamp_min")
def clamp_min(x: Tensor, low: Operand) -> Tensor:
    return clamp(x, low)


@TENSOR("clamp_max")
def clamp_max(x: Tensor, high: Operand) -> Tensor:
    return clamp(x, None, high)


@TENSOR("where")
def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    if condition.dtype not in (BOOL, BYTE):
        raise Error(f"the condition is {condition.dtype}. Give a bool tensor.")
    dtype = result_type(x, y)
    return Tensor.of(do("where", node_as(condition, BOOL), node_as(x, dtype), node_as(y, dtype)))


@TENSOR("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, Tensor.of(node_as(value, x.dtype)), x)


def _binary(names: str, operation: str, kinds: str = "bif") -> None:
    """`kinds` has the operands' categories that PyTorch allows: bool, integer, float."""

    @TENSOR(names)
    def lower(x: Operand, y: Operand) -> Tensor:
        dtype = float_type(x, y) if kinds == "f" else result_type(x, y)
        if ("f" if is_float(dtype) else "b" if dtype == BOOL else "i") not in kinds:
            raise Error(f"PyTorch does not define this for {dtype}. Convert the tensors.")
        return Tensor.of(do(operation, node_as(x, dtype), node_as(y, dtype)))


def _logical(name: str) -> None:
    @TENSOR(f"logical_{name}")
    def lower(x: Tensor, y: Tensor) -> Tensor:
        return Tensor.of(do(f"bitwise_{name}", node_as(x, BOOL), node_as(y, BOOL)))


_binary("eq", "equal")
_binary("ne not_equal", "not_equal")
_binary("lt less", "less")
_binary("le less_equal", "less_equal")
_binary("gt greater", "greater")
_binary("ge greater_equal", "greater_equal")
_binary("min minimum", "minimum")
_binary("max maximum", "maximum")
_binary("fmin", "fmin")
_binary("fmax", "fmax")
_binary("remainder", "remainder", "if")
_binary("fmod", "fmod", "if")
_binary("__lshift__ bitwise_left_shift", "left_shift", "i")
_binary("__rshift__ bitwise_right_shift", "right_shift", "i")
_binary("atan2 arctan2", "arctan2", "f")
_binary("hypot", "hypot", "f")
_binary("copysign", "copysign", "f")
for _name in "and", "or", "xor":
    _binary(f"__{_name}__ bitwise_{_name}", f"bitwise_{_name}", "bi")
    _logical(_name)
