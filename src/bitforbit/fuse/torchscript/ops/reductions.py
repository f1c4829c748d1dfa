"""Sums and what is built on them. They are added in the fuser's fixed tree, not in eager's order."""

import math

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.reductions import reduce
from bitforbit.fuse.torchscript import promotion
from bitforbit.fuse.torchscript.ops.shape import axis_of
from bitforbit.fuse.torchscript.ops.unary import in_floats
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import (
    BOOL,
    BYTE,
    FLOAT,
    LONG,
    do,
    is_float,
    node_as,
    numbered,
    rounded,
)
from bitforbit.fuse.torchscript.tensors import Tensor

Axes = list[int] | None


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    rank = len(x.shape)
    reduced = {axis_of(axis, rank or 1) for axis in axes} if axes else range(rank)
    return tuple(axis for axis in range(rank) if axis in reduced)


def _result(node: Node, axes: tuple[int, ...], keepdim: bool, dtype: np.dtype) -> Tensor:
    shape = tuple(size for axis, size in enumerate(node.shape) if keepdim or axis not in axes)
    return Tensor.of(promotion.convert(graph.reshape(node, shape), dtype), range(len(shape)))


def average(node: Node, axes: tuple[int, ...]) -> Node:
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
    return _result(average(promotion.widened(x, dtype), reduced), reduced, keepdim, dtype)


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

    @TENSOR(f"_{name}")
    def native(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
        return lower(rounded(x.node, FLOAT) if half_to_float else x, axis)


_extremes("max", "maximum")
_extremes("min", "minimum")
_quantifier("any", "maximum")
_quantifier("all", "minimum")
_softmax("softmax")
_softmax("log_softmax")
