"""Functions that give views, where NumPy's do."""

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.views import View
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements
from bitforbit.fuse.tracer.numpy_api.operands import (
    UnfusedError,
    as_array,
    dimensions,
    fit_to,
    new,
    rank_of,
    shape_of,
)


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(shape_of(axis), rank)


def axis_of(axis: Any, rank: int) -> int:
    return normalize_axis_index(operator.index(axis), rank)


def along(array: Traced, axis: int, item: Any) -> Traced:
    return array[(*[slice(None)] * axis, item)]


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Traced:
    a = as_array(a)
    order = list(range(a.ndim))[::-1] if axes is None else list(axes_of(axes, a.ndim))
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    return a.viewed(View.permuting(a.shape, order)) if a.ndim else a


@implements(np.ndarray.transpose)
def _transpose_method(a: Traced, *axes: Any) -> Traced:
    return _transpose(a, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes, np.ndarray.swapaxes)
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Traced:
    order = list(range(rank_of(a)))
    first, second = axis_of(axis1, len(order)), axis_of(axis2, len(order))
    order[first], order[second] = second, first
    return _transpose(a, order)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Traced:
    rank = rank_of(a)
    moved = dict(zip(axes_of(destination, rank), axes_of(source, rank), strict=True))
    others = (axis for axis in range(rank) if axis not in moved.values())
    return _transpose(a, [moved[axis] if axis in moved else next(others) for axis in range(rank)])


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any, order: str = "C", *, copy: Any = None) -> Traced:
    a, sizes = as_array(a), shape_of(shape)
    if copy:
        return _reshape(a.copy(order), sizes, order)
    if copy is not None:
        # This raises if a copy is needed.
        a.layout.ghost().reshape(sizes, order=order, copy=False)
    if order == "F" or (order == "A" and a.layout.ghost().flags.fnc):
        return _reshape(a.T, sizes[::-1]).T
    sizes = Layout.dense(a.dtype, a.shape).ghost().reshape(sizes).shape
    try:
        strides = np.reshape(a.layout.ghost(), sizes, copy=False).strides
    except ValueError:
        return new(graph.reshape(a.node, sizes))
    return (new(a.node) if a.is_scalar else a).reshaped(Layout(a.dtype, sizes, strides))


@implements(np.ndarray.reshape)
def _reshape_method(a: Traced, *shape: Any, order: str = "C", copy: Any = None) -> Traced:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@implements(np.ravel, np.ndarray.ravel)
def _ravel(a: Any, order: str = "C") -> Traced:
    a = _in_order(as_array(a), order)
    return _reshape(a if a.layout.ghost().flags.c_contiguous else a.copy(), -1)


@implements(np.ndarray.flatten)
def _flatten(a: Traced, order: str = "C") -> Traced:
    return _reshape(_in_order(a, order).copy(), -1)


def _in_order(a: Traced, order: str) -> Traced:
    """Transpose so that C order reads the elements in this one."""
    if order not in ("C", "F", "A", "K") or (order == "K" and 0 in a.strides):
        raise UnfusedError(f"in the order {order!r}")
    if order == "K":
        return _transpose(a, a.layout.order)
    return a.T if order == "F" or (order == "A" and a.layout.ghost().flags.fnc) else a


@implements(np.squeeze, np.ndarray.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Traced:
    a = as_array(a)
    dropped = [i for i in axes_of(axis, a.ndim) if axis is not None or a.shape[i] == 1]
    if any(a.shape[i] != 1 for i in dropped):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return a if not dropped else a[(*(0 if i in dropped else slice(None) for i in range(a.ndim)), ...)]


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Traced:
    rank = rank_of(a) + len(shape_of(axis))
    return as_array(a)[(*(None if i in axes_of(axis, rank) else slice(None) for i in range(rank)), ...)]


def at_least(a: Any, rank: int) -> Traced:
    array = as_array(a)
    return array if array.ndim >= max(rank, 1) else expand_dims(array, tuple(range(rank - array.ndim)))


implements(np.atleast_1d)(lambda a, /: at_least(a, 1))
implements(np.atleast_2d)(lambda a, /: at_least(a, 2))
implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x, /: _swapaxes(x, -1, -2))
implements(np.unstack)(lambda x, /, *, axis=0: tuple(moveaxis(x, axis, 0)))


@implements(np.real)
def _real(val: Any) -> Traced:
    array = as_array(val)
    return array.half("real") if array.dtype.kind == "c" else array


@implements(np.imag)
def _imag(val: Any) -> Traced:
    if (array := as_array(val)).dtype.kind == "c":
        return array.half("imag")
    zeros = new(graph.imag(array.node), is_scalar=array.is_scalar)
    zeros.writable = False
    return zeros


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Traced:
    flipped = axes_of(axis, rank_of(m))
    return as_array(m)[tuple(slice(None, None, -1 if i in flipped else 1) for i in range(rank_of(m)))]


implements(np.flipud)(lambda m: _flip(m, 0))
implements(np.fliplr)(lambda m: _flip(m, 1))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Traced:
    array, sizes = as_array(array), shape_of(shape)
    if array.ndim > len(sizes):
        raise ValueError("input operand has more dimensions than allowed by the axis remapping")
    fit_to(array.node, sizes)
    view = array.viewed(View.broadcasting(array.shape, sizes))
    view.writable = False
    return view


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Traced, ...]:
    shape = np.broadcast_shapes(*map(dimensions, args))
    return tuple(
        (new(a.node) if a.is_scalar else a) if a.shape == shape else broadcast_to(a, shape)
        for a in map(as_array, args)
    )


@implements(np.meshgrid)
def _meshgrid(*xi: Any, sparse: Any = False, indexing: str = "xy") -> tuple[Traced, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1 - i if indexing == "xy" and i < 2 <= len(xi) else i for i in range(len(xi))]
    lines = [
        _reshape(x, [-1 if i == axis else 1 for i in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(grid.copy() for grid in (lines if sparse else _broadcast_arrays(*lines)))


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    array = as_array(ary)
    axis = axis_of(axis, array.ndim)
    size, cuts = array.shape[axis], shape_of(indices_or_sections)
    if not rank_of(indices_or_sections):
        if cuts[0] <= 0 or size % cuts[0]:
            raise ValueError("array split does not result in an equal division")
        cuts = tuple(size // cuts[0] * part for part in range(1, cuts[0]))
    return [along(array, axis, slice(*ends)) for ends in itertools.pairwise([0, *cuts, size])]


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    if rank_of(indices_or_sections):
        return _split(ary, indices_or_sections, axis)
    if (count := operator.index(indices_or_sections)) <= 0:
        raise ValueError("number sections must be larger than 0.")
    each, longer = divmod(dimensions(ary)[axis], count)
    return _split(ary, [each * part + min(part, longer) for part in range(1, count)], axis)
