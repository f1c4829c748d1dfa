"""Sums and what is built on them. They are added in the fuser's fixed tree, not in eager's order."""

import math

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.reductions import reduce
from bitforbit.fuse.torchscript import promotion
from bitforbit.fuse.torchscript.ops.shape import axis_of, view
from bitforbit.fuse.torchscript.ops.unary import in_floats
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import BOOL, BYTE, LONG, do, is_float, node_as, numbered, rounded
from bitforbit.fuse.torchscript.tensors import Number, Tensor

Axes = list[int] | None


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    rank = len(x.shape)
    reduced = {axis_of(axis, rank or 1) for axis in axes} if axes else range(rank)
    return tuple(axis for axis in range(rank) if axis in reduced)


def _result(node: Node, axes: tuple[int, ...], keepdim: bool, dtype: np.dtype) -> Tensor:
    shape = tuple(size for axis, size in enumerate(node.shape) if keepdim or axis not in axes)
    return Tensor.of(promotion.convert(graph.reshape(node, shape), dtype), range(len(shape)))


def _mean(node: Node, axes: tuple[int, ...]) -> Node:
    return do("divide", reduce("add", node, axes), math.prod(node.shape[axis] for axis in axes))


def _extreme(operation: str, node: Node, axes: tuple[int, ...]) -> Node:
    if not all(node.shape[axis] for axis in axes):
        raise Error(f"an empty tensor has no {operation}. Check the sizes of the arguments.")
    return reduce(operation, node, axes)


@TENSOR("sum")
def total(x: Tensor, axes: Axes, keepdim: bool, dtype_id: int | None = None) -> Tensor:
    dtype = numbered(dtype_id) if dtype_id is not None else x.dtype if is_float(x.dtype) else LONG
    reduced = _axes(x, axes)
    return _result(reduce("add", promotion.widened(x, dtype), reduced), reduced, keepdim, dtype)


@TENSOR("sum")
def total_of_all(x: Tensor, dtype_id: int | None = None) -> Tensor:
    return total(x, None, False, dtype_id)


@TENSOR("mean")
def mean(x: Tensor, axes: Axes, keepdim: bool, dtype_id: int | None = None) -> Tensor:
    dtype = x.dtype if dtype_id is None else numbered(dtype_id)
    if not is_float(dtype):
        raise Error(f"PyTorch does not define this for {dtype}. Convert the tensor.")
    reduced = _axes(x, axes)
    return _result(_mean(promotion.widened(x, dtype), reduced), reduced, keepdim, dtype)


@TENSOR("mean")
def mean_of_all(x: Tensor, dtype_id: int | None = None) -> Tensor:
    return mean(x, None, False, dtype_id)


def _extremes(name: str, operation: str) -> None:
    @TENSOR(f"a{name}")
    def along(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
        reduced = _axes(x, axes)
        return _result(_extreme(operation, x.node, reduced), reduced, keepdim, x.dtype)

    @TENSOR(name)
    def of_all(x: Tensor) -> Tensor:
        return along(x)


def _quantifier(name: str, operation: str) -> None:
    @TENSOR(name)
    def lower(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        reduced = _axes(x, None if axis is None else [axis])
        return _result(
            reduce(operation, node_as(x, BOOL), reduced), reduced, keepdim, BYTE if x.dtype == BYTE else BOOL
        )


def _softmax(name: str) -> None:
    @TENSOR(name)
    def lower(x: Tensor, axis: int, dtype_id: int | None = None) -> Tensor:
        axes = _axes(x, [axis])

        def formula(x: Node) -> Node:
            if not x.size:
                return x
            shifted = do("subtract", x, reduce("maximum", x, axes))
            weights = do("exp", shifted)
            total_weight = reduce("add", weights, axes)
            if name == "softmax":
                return do("divide", weights, total_weight)
            return do("subtract", shifted, do("log", total_weight))

        return in_floats(formula, x if dtype_id is None else rounded(x.node, numbered(dtype_id)))


_extremes("max", "maximum")
_extremes("min", "minimum")
_quantifier("any", "maximum")
_quantifier("all", "minimum")
_softmax("softmax")
_softmax("log_softmax")


def _normalised(
    x: Tensor, centred: Node, variance: Node, epsilon: Number, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    dtype = centred.dtype
    node = do("multiply", centred, do("divide", 1, do("sqrt", do("add", variance, node_as(epsilon, dtype)))))
    for operation, term in ("multiply", weight), ("add", bias):
        if term:
            node = do(operation, node, node_as(term, dtype))
    return rounded(promotion.expanded(node, x.shape), x.dtype)


def _floats(x: Tensor) -> Node:
    if not is_float(x.dtype):
        raise Error(f"PyTorch does not define this for {x.dtype}. Convert the tensor.")
    return node_as(x, promotion.opmath(x.dtype))


@TENSOR("layer_norm")
def layer_norm(
    x: Tensor,
    sizes: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: Number,
    cudnn: bool = True,
) -> Tensor:
    if not sizes or x.shape[-len(sizes) :] != tuple(sizes):
        raise Error(f"shape {x.shape} does not end in {sizes}. Check the sizes of the arguments.")
    node, axes = _floats(x), tuple(range(len(x.shape)))[-len(sizes) :]
    centred = do("subtract", node, _mean(node, axes))
    return _normalised(x, centred, _mean(do("multiply", centred, centred), axes), epsilon, weight, bias)


@TENSOR("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: Number,
    epsilon: Number,
    cudnn: bool,
) -> Tensor:
    if training:
        raise Error("only inference is supported. Put the model in eval().")
    node, sizes = _floats(x), [-1] + [1] * (len(x.shape) - 2)
    centre, var = (node_as(view(stat, sizes), node.dtype) for stat in (running_mean, variance))
    scale, shift = (term and view(term, sizes) for term in (weight, bias))
    return _normalised(x, do("subtract", node, centre), var, epsilon, scale, shift)
