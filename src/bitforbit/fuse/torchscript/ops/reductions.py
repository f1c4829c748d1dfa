"""Sums and what is built on them. They are added in the fuser's fixed tree, not in eager's order."""

import math

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.reductions import reduce
from bitforbit.fuse.torchscript.ops.shape import axis_of, view
from bitforbit.fuse.torchscript.ops.unary import in_floats
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import (
    BOOL,
    BYTE,
    LONG,
    convert,
    do,
    is_float,
    node_as,
    numbered,
    rounded,
    stretched,
    widened,
    working,
)
from bitforbit.fuse.torchscript.tensors import Number, Tensor

Axes = list[int] | None


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    rank = len(x.shape)
    chosen = {axis_of(each, rank or 1) for each in axes} if axes else range(rank)
    return tuple(axis for axis in range(rank) if axis in chosen)


def _result(node: Node, axes: tuple[int, ...], keep: bool, dtype: np.dtype) -> Tensor:
    shape = tuple(size for axis, size in enumerate(node.shape) if keep or axis not in axes)
    return Tensor.of(convert(graph.reshape(node, shape), dtype), range(len(shape)))


def _mean(node: Node, axes: tuple[int, ...]) -> Node:
    return do("divide", reduce("add", node, axes), math.prod(node.shape[axis] for axis in axes))


def _extreme(operation: str, node: Node, axes: tuple[int, ...]) -> Node:
    if not all(node.shape[axis] for axis in axes):
        raise Error(f"an empty tensor has no {operation}. Check the sizes of the arguments.")
    return reduce(operation, node, axes)


@TENSOR("sum")
def total(x: Tensor, axes: Axes, keep: bool, number: int | None = None) -> Tensor:
    dtype = numbered(number) if number is not None else x.dtype if is_float(x.dtype) else LONG
    chosen = _axes(x, axes)
    return _result(reduce("add", widened(x, dtype), chosen), chosen, keep, dtype)


@TENSOR("sum")
def total_of_all(x: Tensor, number: int | None = None) -> Tensor:
    return total(x, None, False, number)


@TENSOR("mean")
def mean(x: Tensor, axes: Axes, keep: bool, number: int | None = None) -> Tensor:
    dtype = x.dtype if number is None else numbered(number)
    if not is_float(dtype):
        raise Error(f"PyTorch does not define this for {dtype}. Convert the tensor.")
    chosen = _axes(x, axes)
    return _result(_mean(widened(x, dtype), chosen), chosen, keep, dtype)


@TENSOR("mean")
def mean_of_all(x: Tensor, number: int | None = None) -> Tensor:
    return mean(x, None, False, number)


def _extremes(name: str, operation: str) -> None:
    @TENSOR(f"a{name}")
    def along(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
        chosen = _axes(x, axes)
        return _result(_extreme(operation, x.node, chosen), chosen, keep, x.dtype)

    @TENSOR(name)
    def of_all(x: Tensor) -> Tensor:
        return along(x)


def _quantifier(name: str, operation: str) -> None:
    @TENSOR(name)
    def lower(x: Tensor, axis: int | None = None, keep: bool = False) -> Tensor:
        chosen = _axes(x, None if axis is None else [axis])
        return _result(
            reduce(operation, node_as(x, BOOL), chosen), chosen, keep, BYTE if x.dtype == BYTE else BOOL
        )


def _softmax(name: str) -> None:
    @TENSOR(name)
    def lower(x: Tensor, axis: int, number: int | None = None) -> Tensor:
        axes = _axes(x, [axis])

        def formula(x: Node) -> Node:
            if not x.size:
                return x
            shifted = do("subtract", x, reduce("maximum", x, axes))
            weights = do("exp", shifted)
            whole = reduce("add", weights, axes)
            return (
                do("divide", weights, whole)
                if name == "softmax"
                else do("subtract", shifted, do("log", whole))
            )

        return in_floats(formula, x if number is None else rounded(x.node, numbered(number)))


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
    return rounded(stretched(node, x.shape), x.dtype)


def _floats(x: Tensor) -> Node:
    if not is_float(x.dtype):
        raise Error(f"PyTorch does not define this for {x.dtype}. Convert the tensor.")
    return node_as(x, working(x.dtype))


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
    centre: Tensor,
    variance: Tensor,
    training: bool,
    momentum: Number,
    epsilon: Number,
    cudnn: bool,
) -> Tensor:
    if training:
        raise Error("only inference is supported. Put the model in eval().")
    node, sizes = _floats(x), [-1] + [1] * (len(x.shape) - 2)
    middle, spread = (node_as(view(each, sizes), node.dtype) for each in (centre, variance))
    scale, shift = (each and view(each, sizes) for each in (weight, bias))
    return _normalised(x, do("subtract", node, middle), spread, epsilon, scale, shift)
