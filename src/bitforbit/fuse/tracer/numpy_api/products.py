"""Matrix products, and the contractions that come to them. Their sums have the order of `core.matmul`."""

import functools
import math
import operator
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import Axis, View
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements
from bitforbit.fuse.tracer.numpy_api.operands import (
    UnfusedError,
    as_array,
    dimensions,
    exactly_to,
    laid_out_by,
    new,
    output,
    rank_of,
    shape_of,
    typed,
)
from bitforbit.fuse.tracer.numpy_api.shape import axes_of, moveaxis

Labels = Sequence[Any]  # One for each axis.
_MAX_LABELS = 20  # Finding NumPy's layout takes twice as long with each.


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Traced:
    a, b = as_array(x1), as_array(x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not fit")
    kind = np.matmul.resolve_dtypes(
        (a.dtype, b.dtype, None), signature=(None, None, dtype and np.dtype(dtype))
    )[2]
    left = typed(a, kind) if a.ndim > 1 else graph.broadcast(typed(a, kind), (1, a.size))
    right = (
        typed(b, kind) if b.ndim > 1 else graph.view(typed(b, kind), View.of((b.size, 1), [Axis(0, 1, 0)]))
    )
    node = graph.product(left, right)
    shape = (*node.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    return exactly_to(laid_out_by(np.matmul, graph.reshape(node, shape), a, b), out)


@implements(np.dot, np.ndarray.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Traced:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        scaled: Any = a * b
        by_blas = scaled.ndim == 2 and scaled.dtype.char in "fdFD"
        return exactly_to(scaled.copy("C") if by_blas else scaled, out, "no")
    return exactly_to(
        new(_matmul(a, b).node, is_scalar=True) if b.ndim <= 2 else _tensordot(a, b, (-1, -2)), out, "no"
    )


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Traced:
    return _tensordot(a, b, (-1, -1))[()] if rank_of(a) and rank_of(b) else _dot(a, b)


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Traced:
    return _matmul(conjugated(as_array(a).ravel()), as_array(b).ravel())


def conjugated(array: Any) -> Any:
    return np.conjugate(array) if array.dtype.kind == "c" else array


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, out: Any = None, *, axis: Any = -1) -> Traced:
    a, b = (moveaxis(each, axis, -1) for each in (x1, x2))
    return exactly_to(_matmul(conjugated(a)[..., None, :], b[..., None])[..., 0, 0][()], out)


if hasattr(np, "matvec"):  # From NumPy 2.2.
    implements(np.matvec)(lambda a, x, /: _matmul(as_array(a)[..., :, :], as_array(x)[..., None])[..., 0])
    implements(np.vecmat)(
        lambda x, a, /: _matmul(conjugated(as_array(x))[..., None, :], as_array(a)[..., :, :])[..., 0, :]
    )


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b = as_array(a), as_array(b)
    if type(axes) not in (tuple, list):
        axes = tuple(range(-operator.index(axes), 0)), tuple(range(axes))
    first, second = (axes_of(shape_of(side), each.ndim) for side, each in zip(axes, (a, b), strict=True))
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError("shape-mismatch for sum")
    kind = np.result_type(a.dtype, b.dtype)
    left = [*(axis for axis in range(a.ndim) if axis not in first), *first]
    right = [first[second.index(axis)] if axis in second else a.ndim + axis for axis in range(b.ndim)]
    node = graph.view(typed(a, kind), View.permuting(a.shape, left))
    return new(_contracted(node, left, typed(b, kind), right, {*left, *right} - {*first})[0])


def _grouped(node: Node, labels: Labels, *groups: Labels) -> Node:
    """Order the axes by their labels, and join those of each group."""
    order = [labels.index(label) for group in groups for label in group]
    shape = tuple(math.prod(node.shape[labels.index(label)] for label in group) for group in groups)
    return graph.reshape(graph.view(node, View.permuting(node.shape, order)), shape)


def _contracted(a: Node, first: Labels, b: Node, second: Labels, kept: set) -> tuple[Node, list]:
    """Sum over the shared labels that are not kept, in the order of the first factor's axes."""
    batch = [[label] for label in first if label in second and label in kept]
    inner = [label for label in first if label in second and label not in kept]
    rows, columns = (
        [each for each in own if each not in other] for own, other in ((first, second), (second, first))
    )
    left, right = _grouped(a, first, *batch, rows, inner), _grouped(b, second, *batch, inner, columns)
    node = graph.product(left, right) if inner else (new(left) * new(right)).node  # type: ignore[operator]
    sizes = dict(zip([*first, *second], a.shape + b.shape, strict=True))
    labels = [*(label for (label,) in batch), *rows, *columns]
    return graph.reshape(node, tuple(sizes[label] for label in labels)), labels


@implements(np.einsum)
def _einsum(*operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Traced:
    arrays, inputs, wanted = _parsed(operands)
    typing = arrays if out is None or optimize else [*arrays, output(out)]  # A wider output widens the sums.
    kind = np.result_type(*(array.dtype for array in typing)) if dtype is None else np.dtype(dtype)
    sizes: dict[Any, int] = {}
    for array, labels in zip(arrays, inputs, strict=True):
        if not np.can_cast(array.dtype, kind):
            raise TypeError(
                f"Cannot cast an operand from {array.dtype} to {kind} according to the rule 'safe'"
            )
        for label, size in zip(labels, array.shape, strict=True):
            if size != array.shape[labels.index(label)] or len({size, sizes.get(label, 1)} - {1}) > 1:
                raise ValueError(f"operands could not be broadcast together along the subscript {label!r}")
            sizes[label] = size if size != 1 else sizes.get(label, 1)
    if len(arrays) == 1 and set(inputs[0]) == set(wanted) and out is None:
        return _labelled(arrays[0], inputs[0], wanted, sizes)[()]

    factors = []
    for number, (array, labels) in enumerate(zip(arrays, inputs, strict=True)):
        elsewhere = {*wanted, *(label for other in inputs[:number] + inputs[number + 1 :] for label in other)}
        needed = [label for label in dict.fromkeys(labels) if label in elsewhere]
        alone = [label for label in dict.fromkeys(labels) if label not in elsewhere]
        factor = _labelled(array, labels, needed + alone, sizes).astype(kind, copy=False)
        factor = factor.sum(tuple(range(len(needed), factor.ndim)), kind) if alone else factor
        factors.append((factor.node, needed))
    node, labels = factors.pop(0)
    while factors:  # The order depends on the subscripts alone, and so the bits ignore the batch's size.
        other, its = factors.pop(next((i for i, (_, each) in enumerate(factors) if {*each} & {*labels}), 0))
        kept = {*wanted, *(label for _, each in factors for label in each)}
        node, labels = _contracted(node, labels, other, its, kept)
    node = graph.view(node, View.permuting(node.shape, [labels.index(label) for label in wanted]))
    if optimize or len(sizes) > _MAX_LABELS:
        return exactly_to(new(node, is_scalar=True), out, "safe")
    return exactly_to(laid_out_by(functools.partial(np.einsum, operands[0]), node, *arrays), out, "safe")


def _labelled(array: Traced, labels: Labels, wanted: Labels, sizes: dict[Any, int]) -> Traced:
    """View an array with one axis for each wanted label: a diagonal, where a label is repeated."""
    axes = (
        Axis(0, 1, wanted.index(label)) if size != 1 else Axis(0)
        for label, size in zip(labels, array.shape, strict=True)
    )
    view = array.viewed(View.of([sizes[label] for label in wanted], axes))
    view.writable &= len(wanted) == len(labels)
    return view


def _parsed(operands: tuple) -> tuple[list[Traced], list[list], list]:
    """Return the arrays, their labels and the result's. Under an ellipsis, labels are negative numbers."""
    if not isinstance(operands[0], str):
        raise UnfusedError("with lists of axes")
    text, arrow, result = operands[0].replace(" ", "").partition("->")
    arrays, terms = [as_array(operand) for operand in operands[1:]], text.split(",")
    if len(terms) != len(arrays):
        raise ValueError(f"the subscripts are for {len(terms)} operands, and {len(arrays)} were given")
    inputs = [_labels(term, array.ndim) for term, array in zip(terms, arrays, strict=True)]
    counts = Counter(label for labels in inputs for label in labels)
    spanned = sum(type(label) is int for label in counts)
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in counts if type(label) is str and counts[label] == 1)
        )
    output = _labels(result, len(result.replace("...", "")) + spanned)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ValueError(f"the result's subscripts {result!r} repeat one, or name one that no operand has")
    return arrays, inputs, output


def _labels(term: str, rank: int) -> list:
    before, dots, after = term.partition("...")
    spanned = rank - len(before + after)
    if spanned < 0 or (spanned and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"the subscripts {term!r} do not fit an array of {rank} axes")
    return [*before, *range(-spanned, 0), *after]


@implements(np.kron)
def _kron(a: Any, b: Any) -> Traced:
    rank = max(rank_of(a), rank_of(b))
    first, second = ((1,) * (rank - rank_of(each)) + dimensions(each) for each in (a, b))
    left = as_array(a).reshape([size for each in first for size in (each, 1)])
    right = as_array(b).reshape([size for each in second for size in (1, each)])
    return (left * right).reshape(list(map(operator.mul, first, second)))[()]


@implements(np.cross)
def _cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Traced:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if a.shape[-1] == b.shape[-1] == 2:
        return (a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])[...]
    if not a.shape[-1] == b.shape[-1] == 3:
        raise ValueError("the vectors of a cross product must both have three components, or both two")
    parts = [a[..., i - 2] * b[..., i - 1] - a[..., i - 1] * b[..., i - 2] for i in range(3)]
    return moveaxis(np.stack(parts, -1), -1, axisc)


implements(np.linalg.cross)(lambda x1, x2, /, *, axis=-1: _cross(x1, x2, axis=axis))
