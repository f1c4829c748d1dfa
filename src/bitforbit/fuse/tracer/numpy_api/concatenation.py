"""Functions that put shifted parts of arrays together."""

import operator
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import fail
from bitforbit.fuse.tracer.numpy_api.dispatch import implements, on_constants, on_values
from bitforbit.fuse.tracer.numpy_api.operands import (
    as_array,
    as_operand,
    common_type,
    copied,
    exactly_to,
    new,
    output,
    rank_of,
    shape_of,
    typed,
)
from bitforbit.fuse.tracer.numpy_api.shape import at_least, axis_of, broadcast_to, expand_dims
from bitforbit.fuse.tracer.scalar import is_number


@implements(np.concatenate)
def _concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Traced:
    parts = [as_array(array) if axis is not None else as_array(array).ravel() for array in arrays]
    if not parts or not parts[0].ndim:
        raise ValueError("need at least one array, of at least one dimension, to concatenate")
    axis = axis_of(0 if axis is None else axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"shapes {[part.shape for part in parts]} must match except along axis {axis}")
    given = [each if is_number(each) else part for each, part in zip(arrays, parts, strict=True)]
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    dtype = dtype if out is None else output(out).dtype  # Each part goes straight to its type.
    kind = common_type(*given) if dtype is None else np.dtype(dtype)
    if dtype is not None and not all(
        np.can_cast(each.dtype, kind, casting) for each in given if not is_number(each)
    ):
        raise TypeError(f"Cannot cast array data to {kind} according to the rule {casting!r}")
    node = graph.concatenate([typed(part, kind) for part in parts], axis)
    return exactly_to(
        Traced.of(node, Layout.dense(kind, node.shape, _shared_order(parts)).strides), out, casting
    )


def _shared_order(parts: list[Traced]) -> list[int]:
    """Return NumPy's axis order: an axis moves outward past another only if all arrays with both agree."""
    order: list[int] = []
    for axis in range(parts[0].ndim):
        position = len(order)
        for earlier in reversed(range(len(order))):
            other = order[earlier]
            both = [part for part in parts if 1 not in (part.shape[axis], part.shape[other])]
            if any(abs(part.strides[axis]) <= abs(part.strides[other]) for part in both):
                break
            position = earlier if both else position
        order.insert(position, axis)
    return order


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Traced:
    parts = [as_array(array) for array in arrays]
    if len({part.shape for part in parts}) != 1:
        raise ValueError("all input arrays must have the same shape")
    return _concatenate([expand_dims(part, axis) for part in parts], axis, out, dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any) -> Traced:
    return _concatenate([at_least(array, 2) for array in tup])


@implements(np.hstack)
def _hstack(tup: Any) -> Traced:
    return _concatenate([at_least(array, 1) for array in tup], int(rank_of(tup[0]) > 1))


@implements(np.column_stack)
def _column_stack(tup: Any) -> Traced:
    return _concatenate([array if rank_of(array) > 1 else at_least(array, 2).T for array in tup], 1)


@implements(np.dstack)
def _dstack(tup: Any) -> Traced:
    return _concatenate([array if rank_of(array) > 2 else at_least(array, 2)[..., None] for array in tup], 2)


@implements(type(np.r_).__getitem__)
def _join_items(joiner: Any, key: Any) -> Traced:
    """`np.r_` and `np.c_`. A Python number takes the arrays' type, and a slice is a range."""
    items = key if type(key) is tuple else (key,)
    if any(isinstance(item, str) for item in items):
        return on_constants("np.r_ with a directive", operator.getitem, joiner, key)
    items = tuple(
        on_constants("A range", operator.getitem, np.r_, item) if type(item) is slice else as_operand(item)
        for item in items
    )
    kind = common_type(*items)
    parts = [item if type(item) is Traced else new(typed(item, kind)) for item in items]
    if joiner is np.c_:
        parts = [part if part.ndim > 1 else at_least(part, 2).T for part in parts]
    return _concatenate([at_least(part, 1) for part in parts], joiner.axis, dtype=kind)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Traced:
    return _concatenate([as_array(arr), as_array(values)], axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Traced:
    a = as_array(a)
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    node = a.node
    for distance, rolled in np.broadcast(shape_of(shift), shape_of(axis)):
        dim = axis_of(rolled, a.ndim)
        if (size := a.shape[dim]) and (cut := -int(distance) % size):
            halves = [graph.part(node, dim, range(cut, size)), graph.part(node, dim, range(cut))]
            node = graph.concatenate(halves, dim)
    return copied(a, node)


def _pairs(given: Any, rank: int) -> list[tuple[Any, Any]]:
    """Expand any form that np.pad takes into a (before, after) pair for each axis."""
    rows = [given] if not rank_of(given) or not rank_of(given[0]) else list(given)
    rows = [list(row) if rank_of(row) else [row] for row in rows]
    if len(rows) not in (1, rank) or not {len(row) for row in rows} <= {1, 2}:
        raise ValueError(f"np.pad needs one value, one pair, or a pair for each of {rank} axes")
    return [(row[0], row[-1]) for row in rows] * (rank // len(rows))


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Traced:
    array = as_array(array)
    if mode not in ("constant", "empty", "edge", "wrap", "reflect", "symmetric"):
        return on_constants(f"np.pad in mode {mode!r}", np.pad, array, pad_width, mode)
    if mode != "constant" and (rank_of(constant_values) or constant_values != 0):
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {{'constant_values'}}")
    if type(pad_width) is dict:
        given = {axis_of(axis, array.ndim): _pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [given.get(axis, (0, 0)) for axis in range(array.ndim)]
    node, widths, fills = array.node, _pairs(pad_width, array.ndim), _pairs(constant_values, array.ndim)
    for axis, (pair, values) in enumerate(zip(widths, fills, strict=True)):
        before, after = shape_of(pair)
        if min(before, after) < 0:
            raise ValueError("index can't contain negative values")
        size = node.shape[axis]
        if mode in ("constant", "empty"):
            ends = [
                graph.broadcast(typed(as_array(v), node.dtype), _resized(node, axis, n))
                for v, n in zip(values, (before, after), strict=True)
            ]
            left, right = ends[:1], ends[1:]
        else:
            left = _padding(node, axis, range(-before, 0), mode)
            right = _padding(node, axis, range(size, size + after), mode)
        node = graph.concatenate([*left, node, *right], axis)
    return new(node, [array], "A")


def _resized(node: Node, axis: int, size: int) -> tuple[int, ...]:
    return (*node.shape[:axis], size, *node.shape[axis + 1 :])


def _padding(node: Node, axis: int, wanted: range, mode: str) -> list[Node]:
    """Return the values at indices outside the array, as a few slices of it."""
    size, parts, start = node.shape[axis], [], wanted.start
    if wanted and not size:
        fail(f"An empty axis cannot be padded in mode {mode!r}. Use mode 'constant'.")
    if wanted and (mode == "edge" or size == 1):
        edge = 0 if start < 0 else size - 1
        return [
            graph.broadcast(graph.part(node, axis, range(edge, edge + 1)), _resized(node, axis, len(wanted)))
        ]
    mirrored = {"reflect": range(size - 2, 0, -1), "symmetric": range(size - 1, -1, -1)}.get(mode, range(0))
    while start < wanted.stop:
        phase = start % (size + len(mirrored))
        run = (range(phase, size) if phase < size else mirrored[phase - size :])[: wanted.stop - start]
        parts.append(graph.part(node, axis, run))
        start += len(run)
    return parts


@implements(np.repeat, np.ndarray.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Traced:
    if rank_of(repeats):
        return on_values(np.repeat, a, repeats, axis)
    a = as_array(a).ravel() if axis is None else as_array(a)
    axis, times = axis_of(0 if axis is None else axis, a.ndim), operator.index(repeats)
    wide = broadcast_to(expand_dims(a, axis + 1), (*a.shape[: axis + 1], times, *a.shape[axis + 1 :]))
    return new(graph.reshape(wide.node, _resized(a.node, axis, a.shape[axis] * times)))


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Traced:
    a = at_least(A, len(counts := shape_of(reps)))
    if set(counts) <= {1}:
        return a.copy("K")
    pairs = list(zip((1,) * (a.ndim - len(counts)) + counts, a.shape, strict=True))
    wide = broadcast_to(
        expand_dims(a, tuple(range(0, 2 * a.ndim, 2))), [size for pair in pairs for size in pair]
    )
    return new(graph.reshape(wide.node, tuple(times * size for times, size in pairs)))
