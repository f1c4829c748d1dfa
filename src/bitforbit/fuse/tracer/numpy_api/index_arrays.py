"""Indexing with arrays of integers, and the functions that come to the same."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.ops import INDEX
from bitforbit.fuse.ir.views import Axis, Shape, View
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import fail
from bitforbit.fuse.tracer.numpy_api.dispatch import implements
from bitforbit.fuse.tracer.numpy_api.operands import (
    as_array,
    as_operand,
    common_type,
    converted,
    dimensions,
    exactly_to,
    fit_to,
    insist,
    new,
    result_order,
    to_out,
    typed,
)
from bitforbit.fuse.tracer.numpy_api.shape import axis_of


class Picked(NamedTuple):
    """The elements of a view that an index picks."""

    view: Traced
    indices: list[Node]  # One for each axis of the view, and of the picked elements' shape.
    order: list[int]  # How NumPy lays their axes out.

    def read(self) -> Traced:
        node = graph.gather(self.view.node, self.indices)
        return Traced.of(node, Layout.dense(node.dtype, node.shape, self.order).strides, is_scalar=True)

    def write(self, values: Node, operation: str | None = None) -> None:
        values = fit_to(values, self.indices[0].shape)
        self.view.assign(graph.scatter(self.view.node, self.indices, values, operation))


def picked(array: Traced, items: tuple) -> Picked:
    """Resolve an index that holds an array. Beside one, an integer counts as an array too."""
    items = tuple(part for item in items for part in _as_indices(item))
    arrays = [number for number, item in enumerate(items) if type(item) in (Traced, _Masked)]
    view: Traced = array[
        (*(slice(None) if i in arrays else item for i, item in enumerate(items)), *_rest(items))
    ]
    spanned = view.ndim - sum(item is not ... for item in items)  # The axes that an ellipsis stands for.
    axes = [i + (spanned - 1) * any(item is ... for item in items[:i]) for i in arrays]
    given = [_checked_mask(items[i], view.shape[axis]) for i, axis in zip(arrays, axes, strict=True)]
    try:
        common = np.broadcast_shapes(*(index.shape for index in given))
    except ValueError:
        shapes = " ".join(str(index.shape) for index in given)
        raise IndexError(f"indexing arrays could not be broadcast together with shapes {shapes}") from None

    others = [axis for axis in range(view.ndim) if axis not in axes]
    start = axes[0] if arrays[-1] - arrays[0] < len(arrays) else 0
    lengths = [view.shape[axis] for axis in others]
    shape = (*lengths[:start], *common, *lengths[start:])
    places = {axis: place + len(common) * (place >= start) for place, axis in enumerate(others)}
    indices = {axis: positions(shape, place) for axis, place in places.items()}
    for axis, index in zip(axes, given, strict=True):
        node = within(index, view.shape[axis]).node if 0 not in common else index.node
        node = graph.broadcast(graph.cast(node, INDEX), common)
        indices[axis] = graph.view(node, View.of(shape, [Axis(0, 1, start + i) for i in range(len(common))]))
    # Where each index picks one element, they are laid out as a ufunc of the indices would be.
    alike = given if math.prod(lengths) == 1 else []
    order = [
        *(start + axis for axis in result_order(common, alike)),
        *(places[axis] for axis in view.layout.order if axis in places),
    ]
    return Picked(view, [indices[axis] for axis in range(view.ndim)], order)


def _rest(items: tuple) -> tuple:
    return () if any(item is ... for item in items) else (...,)


class _Masked(NamedTuple):
    """Where a mask is true along one of its axes, and that axis's length."""

    indices: Traced
    length: int


def _as_indices(item: Any) -> list[Any]:
    if item is None or item is ... or type(item) is slice:
        return [item]
    index = as_array(
        np.zeros(dimensions(item), INDEX) if type(item) in (list, tuple) and not as_array(item).size else item
    )
    if index.dtype.kind in "iu":
        return [index]
    if index.dtype != bool:
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if not index.ndim:
        fail("A single True or False cannot be an index here. Use np.where, or a branch.")
    return list(map(_Masked, map(as_array, np.nonzero(index.values())), index.shape))


def _checked_mask(item: Any, length: int) -> Traced:
    if type(item) is _Masked and item.length != length:
        raise IndexError(f"a boolean index of length {item.length} does not match an axis of length {length}")
    return item.indices if type(item) is _Masked else item


def positions(shape: Shape, axis: int) -> Node:
    """Return each element's index along an axis."""
    return graph.view(graph.iota(shape[axis]), View.of(shape, [Axis(0, 1, axis)]))


def within(index: Any, length: int) -> Traced:
    """Check indices, and count the negative ones from the end."""
    index = index.astype(INDEX, copy=False)
    insist(
        (index >= -length) & (index < length),
        IndexError(f"an index is out of bounds for an axis of size {length}"),
    )
    return np.where(index < 0, index + length, index)


def along_axis(array: Traced, index: Any, axis: int) -> Picked:
    """Pick as `np.take_along_axis` does, with int64 indices that are known to be in range."""
    shape = np.broadcast_shapes(index.shape, (*array.shape[:axis], 1, *array.shape[axis + 1 :]))
    indices = [
        graph.broadcast(index.node, shape) if i == axis else positions(shape, i) for i in range(array.ndim)
    ]
    return Picked(
        array, indices, result_order(shape, [index])
    )  # An axis of length one broadcasts, by the clamp.


def _integers(given: Any) -> Traced:
    indices = as_array(given)
    if type(given) is Traced and not np.can_cast(indices.dtype, INDEX, "same_kind"):
        raise TypeError(f"Cannot cast indices from {indices.dtype} to int64")
    return indices.astype(INDEX, copy=False)


def _wrapped(indices: Any, length: int, mode: str) -> Traced:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    if indices.size and not length:
        raise IndexError("cannot do a non-empty take from an empty axes.")
    return (
        indices
        if mode == "raise"
        else indices % length
        if mode == "wrap"
        else np.clip(indices, 0, length - 1)
    )


@implements(np.take, np.ndarray.take)
def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Traced:
    a = as_array(a).ravel() if axis is None else np.atleast_1d(as_array(a))
    axis = axis_of(0 if axis is None else axis, a.ndim)
    taken = picked(a, (*[slice(None)] * axis, _wrapped(_integers(indices), a.shape[axis], mode))).read()
    return exactly_to(new(taken.node, is_scalar=True), out)


def _picked_along(arr: Traced, indices: Any, axis: Any) -> Picked:
    indices, axis = as_array(indices), axis_of(axis, arr.ndim)
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return along_axis(arr, within(indices, arr.shape[axis]), axis)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Traced:
    arr = as_array(arr)
    return (
        _picked_along(arr.ravel(), indices, 0) if axis is None else _picked_along(arr, indices, axis)
    ).read()


@implements(np.put_along_axis)
def _put_along_axis(arr: Traced, indices: Any, values: Any, axis: Any) -> None:
    _picked_along(arr, indices, operator.index(axis)).write(converted(values, arr.dtype))


@implements(np.choose, np.ndarray.choose)
def _choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Traced:
    given = [as_operand(choice) for choice in choices]
    kind = common_type(*given)
    index: Any = _wrapped(_integers(as_array(a)), len(given), mode)
    insist((index >= 0) & (index < len(given)), ValueError("invalid entry in choice array"))
    node = typed(given[0], kind)
    for number, choice in enumerate(given):
        node = graph.apply("where", (index == number).node, typed(choice, kind), node)
    return to_out(new(node, is_scalar=True), out)


@implements(np.put, np.ndarray.put)
def _put(a: Traced, ind: Any, v: Any, mode: str = "raise") -> None:
    indices, values = _integers(ind).ravel(), new(converted(v, a.dtype)).ravel()
    if values.size:
        flat = a.flatten()
        flat[_wrapped(indices, a.size, mode)] = _cycled(values, indices.size)
        a[...] = flat.reshape(a.shape)


@implements(np.putmask)
def _putmask(a: Traced, /, mask: Any, values: Any) -> None:
    if type(values) is Traced and not np.can_cast(values.dtype, a.dtype):
        raise TypeError(
            f"Cannot cast array data from {values.dtype} to {a.dtype} according to the rule 'safe'"
        )
    chosen, flat = (
        as_array(mask).astype(bool).reshape(a.shape),
        new(converted(values, a.dtype)).ravel(),
    )
    if flat.size:
        a[...] = np.where(chosen, _cycled(flat, a.size).reshape(a.shape), a)


def _cycled(values: Any, count: int) -> Any:
    return np.tile(values, ceil_div(count, values.size))[:count]


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Traced:
    x, least = as_array(x), operator.index(minlength)
    weights = None if weights is None else as_array(weights).astype(np.float64, casting="safe")
    if x.ndim != 1 or least < 0 or (weights is not None and weights.shape != x.shape):
        raise ValueError("np.bincount takes one axis of integers, as many weights, and no negative length")
    indices, found = _integers(x), x.values()
    if found.min(initial=0) < 0:
        raise ValueError("'list' argument must have no negative elements")
    length = max(least, int(found.max()) + 1 if found.size else 0)
    values = graph.constant(1, INDEX) if weights is None or not x.size else weights.node
    return new(graph.scatter(graph.full((length,), 0, values.dtype), [indices.node], values, "add"))
