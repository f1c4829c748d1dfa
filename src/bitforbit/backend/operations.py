"""The operators that a model needs beyond the fuser's TorchScript table: products, lookups and norms."""

import math

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.reductions import reduce
from bitforbit.fuse.torchscript import promotion
from bitforbit.fuse.torchscript.ops import creation, shape, unary
from bitforbit.fuse.torchscript.ops.reductions import Axes, average
from bitforbit.fuse.torchscript.overloads import Table
from bitforbit.fuse.torchscript.promotion import LONG, do, is_float, node_as, numbered, opmath
from bitforbit.fuse.torchscript.tensors import Number, Tensor
from bitforbit.fuse.tracer import context

MODEL = Table()


def _wide(x: Tensor) -> Node:
    return node_as(x, opmath(x.dtype))


def _result(node: Node, dtype: np.dtype) -> Tensor:
    return Tensor.of(promotion.convert(node, dtype), range(len(node.shape)))


def _product(a: Tensor, b: Tensor) -> Node:
    """`a @ b`, not yet rounded to a half type."""
    if a.dtype != b.dtype:
        raise Error(f"it multiplies {a.dtype} by {b.dtype}. Convert one of them.")
    left = _wide(shape.unsqueeze(a, 0) if len(a.shape) == 1 else a)
    right = (shape.unsqueeze(b, 1) if len(b.shape) == 1 else b).node  # A half type is widened as it is read.
    if len(right.shape) == 2:
        rows = graph.reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
        return graph.reshape(graph.product(rows, right), (*a.shape[:-1], *b.shape[1:]))
    node = graph.product(left, right)
    return node if len(a.shape) > 1 else graph.reshape(node, (*node.shape[:-2], node.shape[-1]))


@MODEL("matmul mm bmm mv dot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _result(_product(a, b), a.dtype)


@MODEL("addmm baddbmm addmv")
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    node = _product(a, b)
    node = node if alpha == 1 else do("multiply", node, node_as(alpha, node.dtype))
    if beta != 0:  # A bias that is not used may hold NaN.
        term = _wide(bias) if beta == 1 else do("multiply", _wide(bias), node_as(beta, node.dtype))
        node = do("add", node, term)
    return _result(node, a.dtype)


@MODEL("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    columns = shape.reversed_axes(weight)
    return matmul(x, columns) if bias is None else addmm(bias, x, columns)


@MODEL("embedding")
def embedding(table: Tensor, ids: Tensor, padding: int, scale_gradient: bool, sparse: bool) -> Tensor:
    rows, width = table.shape
    index = node_as(ids, LONG)
    inside = do("bitwise_and", do("greater_equal", index, 0), do("less", index, rows))
    context.require(
        reduce("minimum", graph.reshape(inside, (inside.size,)), [0]),
        Error(
            f"An index is outside an embedding of {rows:,} rows. Check the token ids, and that the text is "
            "no longer than the model allows."
        ),
    )
    node = graph.gather(table.node, [graph.reshape(index, (*ids.shape, 1)), graph.iota(width)])
    return _result(node, table.dtype)


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    return tuple(sorted({shape.axis_of(axis, len(x.shape)) for axis in axes or range(len(x.shape))}))


def _reduced(node: Node, axes: tuple[int, ...], keepdim: bool, dtype: np.dtype) -> Tensor:
    sizes = (size for axis, size in enumerate(node.shape) if keepdim or axis not in axes)
    return _result(graph.reshape(node, tuple(sizes)), dtype)


@MODEL("sum")
def total(x: Tensor, axes: Axes, keepdim: bool, dtype_id: int | None) -> Tensor | None:
    """A product with ones. Unlike the fuser's tree, its order lets zeros be appended, as padding does."""
    dtype = x.dtype if dtype_id is None else numbered(dtype_id)
    if not is_float(dtype) or not x.shape:
        return None
    node, reduced = promotion.widened(x, dtype), _axes(x, axes)
    for axis in reversed(reduced):
        before, count, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
        terms = graph.reshape(node, (math.prod(before), count, math.prod(after)))
        node = graph.reshape(
            graph.product(graph.full((1, count), 1, node.dtype), terms), (*before, 1, *after)
        )
    return _reduced(node, reduced, keepdim, dtype)


@MODEL("sum")
def total_of_all(x: Tensor, dtype_id: int | None) -> Tensor | None:
    return total(x, None, False, dtype_id)


@MODEL("nansum")
def nansum(x: Tensor, axes: Axes, keepdim: bool, dtype_id: int | None) -> Tensor | None:
    return total(unary.nan_to_num(x, 0, math.inf, -math.inf), axes, keepdim, dtype_id)


@MODEL("cumsum")
def cumsum(x: Tensor, axis: int, dtype_id: int | None) -> Tensor:
    dtype = numbered(dtype_id) if dtype_id is not None else x.dtype if is_float(x.dtype) else LONG
    return _result(graph.scan("add", promotion.widened(x, dtype), shape.axis_of(axis, len(x.shape))), dtype)


@MODEL("rms_norm")
def rms_norm(x: Tensor, sizes: list[int], weight: Tensor | None, epsilon: Number | None) -> Tensor:
    node = _wide(x)
    squares = average(do("multiply", node, node), tuple(range(len(x.shape)))[-len(sizes) :])
    small = node_as(float(np.finfo(node.dtype).eps) if epsilon is None else epsilon, node.dtype)
    node = do("multiply", node, do("divide", 1, do("sqrt", do("add", squares, small))))
    return _result(node if weight is None else do("multiply", node, node_as(weight, node.dtype)), x.dtype)


def _spread(name: str) -> None:
    @MODEL(name)
    def lower(x: Tensor, axes: Axes, correction: Number | None, keepdim: bool) -> Tensor:
        node, reduced = _wide(x), _axes(x, axes)
        centred = do("subtract", node, average(node, reduced))
        count = math.prod(x.shape[axis] for axis in reduced) - (1 if correction is None else correction)  # type: ignore[operator]
        node = do("divide", reduce("add", do("multiply", centred, centred), reduced), max(count, 0))
        return _reduced(do("sqrt", node) if name == "std" else node, reduced, keepdim, x.dtype)


_spread("var")
_spread("std")


@MODEL("linalg_vector_norm")
def vector_norm(x: Tensor, order: Number, axes: Axes, keepdim: bool, dtype_id: int | None) -> Tensor:
    if order not in (1, 2):
        raise Error(f"a norm of order {order} is not supported. Write it with abs, pow and sum.")
    dtype = x.dtype if dtype_id is None else numbered(dtype_id)
    node, reduced = promotion.widened(x, dtype), _axes(x, axes)
    node = reduce("add", do("multiply", node, node) if order == 2 else do("absolute", node), reduced)
    return _reduced(do("sqrt", node) if order == 2 else node, reduced, keepdim, dtype)


@MODEL("glu")
def glu(x: Tensor, axis: int) -> Tensor:
    value, gate = map(_wide, shape.chunk(x, 2, axis))
    return _result(do("multiply", value, do("sigmoid", gate)), x.dtype)


@MODEL("_to_copy")
def to_copy(x: Tensor, dtype_id: int | None, *placement: object) -> Tensor:
    return creation.to_type(x, dtype_id, copy=True)
