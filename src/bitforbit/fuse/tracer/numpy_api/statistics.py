"""Running totals, the places of extremes, and statistics that weigh or skip values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements
from bitforbit.fuse.tracer.numpy_api.index_arrays import positions
from bitforbit.fuse.tracer.numpy_api.operands import (
    as_array,
    exactly_to,
    insist,
    new,
    output,
    rank_of,
    real_only,
    to_out,
    typed,
)
from bitforbit.fuse.tracer.numpy_api.products import conjugated
from bitforbit.fuse.tracer.numpy_api.shape import along, axes_of, axis_of


def accumulate(operation: str, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Traced:
    """Take a running total strictly in order, as NumPy does."""
    a = as_array(array) if operation == "add" else real_only(array)
    kind = getattr(np, operation).accumulate(np.zeros(0, a.dtype), dtype=dtype).dtype
    kind = np.result_type(a.dtype, output(out).dtype) if dtype is None and out is not None else kind
    node = typed(a, kind) if operation == "add" else real_only(a.astype(kind)).node
    return exactly_to(new(graph.scan(operation, node, axis_of(axis, a.ndim)), [a]), out, "unsafe")


def _cumulative(operation: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Traced:
    a = as_array(a).ravel() if axis is None else np.atleast_1d(as_array(a))
    return accumulate(operation, a, 0 if axis is None else axis, dtype, out)


def _with_initial(
    operation: str, x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: Any = False
) -> Any:
    if axis is None and rank_of(x) > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    totals = _cumulative(operation, x, axis, dtype)
    widths = [
        (int(bool(include_initial) and i == axis_of(axis or 0, totals.ndim)), 0) for i in range(totals.ndim)
    ]
    return np.pad(totals, widths, constant_values=int(operation == "multiply"))


implements(np.cumsum, np.ndarray.cumsum)(functools.partial(_cumulative, "add"))
implements(np.cumprod, np.ndarray.cumprod)(functools.partial(_cumulative, "multiply"))
implements(np.cumulative_sum)(functools.partial(_with_initial, "add"))
implements(np.cumulative_prod)(functools.partial(_with_initial, "multiply"))


def _place_of(
    extreme: Callable[..., Any], a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Traced:
    """Find the first extreme, or the first NaN."""
    a = real_only(a)
    line: Any = a.ravel() if axis is None else np.atleast_1d(a)
    at = axis_of(0 if axis is None else axis, line.ndim)
    is_extreme = (line == extreme(line, at, keepdims=True)) | (line != line)
    places = np.where(is_extreme, new(positions(line.shape, at)), line.shape[at]).min(at)
    shape = [1 if axis is None or i == at else size for i, size in enumerate(a.shape)]
    return exactly_to(
        new(graph.reshape(places.node, tuple(shape) if keepdims else places.shape), is_scalar=True), out
    )


implements(np.argmax, np.ndarray.argmax)(functools.partial(_place_of, np.max))
implements(np.argmin, np.ndarray.argmin)(functools.partial(_place_of, np.min))


def _nan_as(value: float, a: Any) -> Any:
    a = as_array(a)
    return np.where(np.isnan(a), a.dtype.type(value), a) if a.dtype.kind not in "biu" else a


def _replacing_nan(function: Callable[..., Any], value: float) -> Callable[..., Traced]:
    return lambda a, *args, **options: function(_nan_as(value, a), *args, **options)


def _nan_extreme(
    extreme: Callable[..., Any], worst: float, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    a = real_only(a)
    found = extreme(_nan_as(worst, a), axis, keepdims=keepdims)
    return (
        found
        if a.dtype.kind in "biu"
        else np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, found)[()]
    )


def _nan_place(
    place: Callable[..., Any], worst: float, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    insist((~np.isnan(as_array(a))).any(axis), ValueError("All-NaN slice encountered"))
    return place(_nan_as(worst, a), axis, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False) -> Traced:
    a = as_array(a)
    return np.mean(a, axis, dtype, out, keepdims, where=~np.isnan(a))


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    a = as_array(a)
    spread = np.var(a, axis, dtype, None, ddof, keepdims, where=~np.isnan(a))
    enough = (~np.isnan(a)).sum(axis, keepdims=keepdims) > ddof
    return spread if a.dtype.kind in "biu" else np.where(enough, spread, np.nan)[()]


implements(np.nanstd)(lambda *args, **options: np.sqrt(_nanvar(*args, **options)))
implements(np.nansum)(_replacing_nan(np.sum, 0))
implements(np.nanprod)(_replacing_nan(np.prod, 1))
implements(np.nancumsum)(_replacing_nan(np.cumsum, 0))
implements(np.nancumprod)(_replacing_nan(np.cumprod, 1))
implements(np.nanmax)(functools.partial(_nan_extreme, np.max, -math.inf))
implements(np.nanmin)(functools.partial(_nan_extreme, np.min, math.inf))
implements(np.nanargmax)(functools.partial(_nan_place, np.argmax, -math.inf))
implements(np.nanargmin)(functools.partial(_nan_place, np.argmin, math.inf))


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Traced:
    a = as_array(a)
    return to_out(a.max(axis, out, keepdims) - a.min(axis, keepdims=keepdims), out)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Traced:
    a = as_array(a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights, axes = as_array(weights), axes_of(axis, a.ndim)
    if weights.shape != a.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        if weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
        weights = weights.transpose([axes.index(i) for i in sorted(axes)])
        weights = weights.reshape([size if i in axes else 1 for i, size in enumerate(a.shape)])
    kind = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind in "biu"))
    total = weights.sum(axis, kind, keepdims=keepdims)
    insist(total != 0, ZeroDivisionError("Weights sum to zero, can't be normalized"))
    return np.multiply(a, weights, dtype=kind).sum(axis, keepdims=keepdims) / total


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Traced:
    y = as_array(y)
    axis = axis_of(axis, y.ndim)
    if x is not None:
        x = as_array(x)
        dx = np.diff(x)[(..., *[None] * (y.ndim - 1 - axis))] if x.ndim == 1 else np.diff(x, axis=axis)
    return (dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2.0).sum(axis)  # type: ignore[operator]


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None) -> Traced:
    given = [as_array(each) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in given) or (ddof is not None and ddof != int(ddof)):
        raise ValueError("np.cov takes at most two axes, and a whole number for ddof")
    kind = np.result_type(*(each.dtype for each in given), np.float64)
    rows = [np.atleast_2d(each).astype(kind, copy=False) for each in given]
    # NumPy transposes the first unless it has one axis, and the second unless it has one row.
    turned = [not rowvar and given[0].ndim != 1, not rowvar and len(rows[-1]) != 1]
    if not rows[0].shape[turned[0]]:
        return new(graph.full((0, 0), 0, np.float64))
    x: Any = np.concatenate([each.T if turn else each for each, turn in zip(rows, turned, strict=False)])
    x = x - x.mean(1, keepdims=True)
    freedom = x.shape[1] - (int(not bias) if ddof is None else int(ddof))
    return (x @ conjugated(x.T) * (1 / freedom if freedom > 0 else math.inf)).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Traced:
    c: Any = real_only(_cov(x, y, rowvar))
    if not c.ndim:
        return c / c
    spread = np.sqrt(np.diagonal(c))
    return np.clip(c / spread[:, None] / spread, -1, 1)
