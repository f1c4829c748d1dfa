"""Functions of one tensor: the mathematical ones and the activations. A half type is rounded once, last."""

import math
import operator
from collections.abc import Callable

import ml_dtypes

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.torchscript.ops.arithmetic import clamp
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import BOOL, do, float_type, is_float, node_as, rounded, widened
from bitforbit.fuse.torchscript.tensors import Number, Operand, Tensor
from bitforbit.fuse.tracer.scalar import host

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def in_floats(formula: Callable[..., Node], x: Tensor, *others: Operand) -> Tensor:
    dtype = float_type(x)
    return rounded(formula(*(widened(operand, dtype) for operand in (x, *others))), dtype)


def _function(names: str, formula: Callable[[Node], Node] | str) -> None:
    @TENSOR(names)
    def lower(x: Tensor) -> Tensor:
        return in_floats(formula if callable(formula) else lambda x: do(formula, x), x)


def _exact(names: str, on_floats: Callable[[Node], Node], otherwise: Callable[[Node], Node]) -> None:
    @TENSOR(names)
    def lower(x: Tensor) -> Tensor:
        return Tensor.of((on_floats if is_float(x.dtype) else otherwise)(x.node))


def _undefined(x: Node) -> Node:
    raise Error(f"PyTorch does not define this for {x.dtype}. Convert the tensor.")


def _of(operation: str) -> Callable[[Node], Node]:
    return lambda x: _undefined(x) if x.dtype == BOOL and operation != "invert" else do(operation, x)


def _sign(x: Node) -> Node:
    """0 for NaN, unlike NumPy's."""
    if x.dtype == BOOL:
        return x
    return do("subtract", *(graph.cast(do(side, x, 0), x.dtype) for side in ("greater", "less")))


def _ramp(x: Node) -> Node:
    return do("minimum", do("maximum", do("add", x, 3), 0), 6)


def _softplus(x: Node) -> Node:
    return do("log1p", do("exp", x))


for _name in "sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh".split():  # noqa: SIM905
    _function(_name, _name)
for _name in "sin", "cos", "tan", "sinh", "cosh", "tanh":
    _function(f"a{_name} arc{_name}", f"arc{_name}")
for _name in "exp2", "erf", "erfc":
    _function(f"{_name} special_{_name}", _name)
_function("sigmoid special_expit", "sigmoid")
_function("reciprocal", lambda x: do("divide", 1, x))
_function("rsqrt", lambda x: do("divide", 1, do("sqrt", x)))
_function("frac", lambda x: do("subtract", x, do("trunc", x)))
_function("silu", lambda x: do("divide", x, do("add", 1, do("exp", do("negative", x)))))
_function("mish", lambda x: do("multiply", x, do("tanh", _softplus(x))))
_function("hardsigmoid", lambda x: do("divide", _ramp(x), 6))
_function("hardswish", lambda x: do("divide", do("multiply", x, _ramp(x)), 6))
_function(
    "log_sigmoid", lambda x: do("subtract", do("minimum", x, 0), _softplus(do("negative", do("absolute", x))))
)

_exact("neg negative", _of("negative"), _of("negative"))
_exact("abs absolute", _of("absolute"), _of("absolute"))
_exact("sign sgn", _sign, _sign)
_exact("bitwise_not", _undefined, _of("invert"))
for _names, _name in {"floor": "floor", "ceil": "ceil", "trunc fix": "trunc", "round": "rint"}.items():
    _exact(_names, _of(_name), lambda x: x)
for _name in "isnan", "isinf":
    _exact(_name, _of(_name), lambda x: graph.full(x.shape, False, BOOL))
_exact("isfinite", _of("isfinite"), lambda x: graph.full(x.shape, True, BOOL))


@TENSOR("logical_not")
def logical_not(x: Tensor) -> Tensor:
    return Tensor.of(do("invert", node_as(x, BOOL)))


@TENSOR("nan_to_num")
def nan_to_num(
    x: Tensor, nan: Number | None = None, up: Number | None = None, down: Number | None = None
) -> Tensor:
    if not is_float(x.dtype):
        return Tensor.of(x.node)
    largest, source = float(ml_dtypes.finfo(x.dtype).max), x.node
    node = do("where", do("isnan", source), node_as(0 if nan is None else nan, x.dtype), source)
    for sign, given in (1, up), (-1, down):
        value = node_as(sign * largest if given is None else given, x.dtype)
        node = do("where", do("equal", source, sign * math.inf), value, node)
    return Tensor.of(node)


@TENSOR("relu")
def relu(x: Tensor) -> Tensor:
    return clamp(x, 0)


@TENSOR("relu6")
def relu6(x: Tensor) -> Tensor:
    return clamp(x, 0, 6)


@TENSOR("hardtanh")
def hardtanh(x: Tensor, low: Number = -1, high: Number = 1) -> Tensor:
    return clamp(x, *(Tensor.of(node_as(bound, x.dtype)) for bound in (low, high)))


@TENSOR("leaky_relu")
def leaky_relu(x: Tensor, slope: Number = 0.01) -> Tensor:
    return in_floats(lambda x, slope: do("where", do("greater", x, 0), x, do("multiply", x, slope)), x, slope)


@TENSOR("threshold")
def threshold(x: Tensor, limit: Number, value: Number) -> Tensor:
    return threshold_backward(x, x, limit, value)


@TENSOR("threshold_backward")
def threshold_backward(gradient: Tensor, x: Tensor, limit: Number, value: Number = 0) -> Tensor:
    below = do("less_equal", widened(x, x.dtype), widened(limit, x.dtype))
    return Tensor.of(do("where", below, node_as(value, gradient.dtype), gradient.node))


@TENSOR("sigmoid_backward")
def sigmoid_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return in_floats(lambda g, y: do("multiply", do("multiply", g, do("subtract", 1, y)), y), gradient, y)


@TENSOR("tanh_backward")
def tanh_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return in_floats(lambda g, y: do("multiply", g, do("fma", do("negative", y), y, 1)), gradient, y)


@TENSOR("hardshrink")
def hardshrink(x: Tensor, limit: Number = 0.5) -> Tensor:
    small = do("less_equal", do("absolute", x.node), node_as(limit, x.dtype))
    return Tensor.of(do("where", small, 0, x.node))


@TENSOR("gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Error(f"there is no approximation {approximate!r:.40}. Choose 'none' or 'tanh'.")

    def formula(x: Node) -> Node:
        if approximate == "none":
            step = do("erf", do("multiply", x, math.sqrt(0.5)))
        else:
            cubic = do("add", x, do("multiply", 0.044715, do("multiply", do("multiply", x, x), x)))
            step = do("tanh", do("multiply", math.sqrt(2 / math.pi), cubic))
        return do("multiply", do("multiply", x, 0.5), do("add", 1, step))

    return in_floats(formula, x)


@TENSOR("softplus")
def softplus(x: Tensor, beta: Number = 1, limit: Number = 20) -> Tensor:
    def formula(x: Node, beta: Node, limit: Node) -> Node:
        scaled = do("multiply", x, beta)
        return do("where", do("greater", scaled, limit), x, do("divide", _softplus(scaled), beta))

    return in_floats(formula, x, beta, limit)


@TENSOR("elu")
def elu(x: Tensor, alpha: Number = 1, scale: Number = 1, rate: Number = 1) -> Tensor:
    def formula(x: Node, alpha: Node, scale: Node, rate: Node) -> Node:
        curve = do("multiply", do("expm1", do("multiply", x, rate)), do("multiply", alpha, scale))
        return do("where", do("less", x, 0), curve, do("multiply", x, scale))

    return in_floats(formula, x, alpha, scale, rate)


@TENSOR("selu")
def selu(x: Tensor) -> Tensor:
    return elu(x, _SELU_ALPHA, _SELU_SCALE)


@TENSOR("celu")
def celu(x: Tensor, alpha: Number = 1.0) -> Tensor:
    return elu(x, alpha, 1, host(operator.truediv, 1, alpha))


@TENSOR("dropout dropout_ feature_dropout alpha_dropout")
def dropout(x: Tensor, probability: Number, training: bool) -> Tensor:
    if training and probability != 0:
        raise Error("random numbers are needed, which no two devices draw alike. Put the model in eval().")
    return x
