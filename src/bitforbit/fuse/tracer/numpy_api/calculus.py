"""Differences, slopes, polynomials and convolutions."""

import operator
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements
from bitforbit.fuse.tracer.numpy_api.index_arrays import positions
from bitforbit.fuse.tracer.numpy_api.operands import as_array, new, rank_of
from bitforbit.fuse.tracer.numpy_api.products import conjugated
from bitforbit.fuse.tracer.numpy_api.shape import along, axes_of, axis_of, broadcast_to


@implements(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Traced:
    a, times = as_array(a), operator.index(n)
    axis = axis_of(axis, a.ndim)
    if times < 0:
        raise ValueError(f"order must be non-negative but got {times}")
    if times and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = (part for part in (prepend, a, append) if part is not None)
        a = np.concatenate([part if rank_of(part) else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(times):
        after, before = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = after != before if a.dtype == bool else after - before  # type: ignore[operator]
    return a


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    f = as_array(f)
    axes = axes_of(axis, f.ndim)
    spacings = varargs * len(axes) if len(varargs) == 1 and not rank_of(varargs[0]) else varargs
    if len(spacings) not in (0, len(axes)):
        raise TypeError("invalid number of arguments")
    if edge_order > 2 or any(f.shape[dim] <= edge_order for dim in axes):
        raise ValueError(
            "np.gradient needs an edge_order of 1 or 2, and more elements than that on each axis"
        )
    values: Any = f.astype(np.float64) if f.dtype.kind in "iu" else f
    slopes = []
    for dim, spacing in zip(axes, spacings or (1.0,) * len(axes), strict=True):
        slopes.append(slope := np.empty_like(values))
        line, out = np.moveaxis(values, dim, -1), np.moveaxis(slope, dim, -1)
        if rank_of(spacing):
            _uneven_slopes(line, as_array(spacing), edge_order, out)
        else:
            _even_slopes(line, spacing, edge_order, out)
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _weighed(f: Any, weights: tuple[Any, Any, Any], start: int) -> Any:
    return weights[0] * f[..., start] + weights[1] * f[..., start + 1] + weights[2] * f[..., start + 2]


def _even_slopes(f: Any, step: Any, edge_order: int, out: Any) -> None:
    out[..., 1:-1] = (f[..., 2:] - f[..., :-2]) / (2.0 * step)
    if edge_order == 1:
        out[..., 0], out[..., -1] = (f[..., 1] - f[..., 0]) / step, (f[..., -1] - f[..., -2]) / step
    else:
        out[..., 0] = _weighed(f, (-1.5 / step, 2.0 / step, -0.5 / step), 0)
        out[..., -1] = _weighed(f, (0.5 / step, -2.0 / step, 1.5 / step), -3)


def _uneven_slopes(f: Any, coordinates: Traced, edge_order: int, out: Any) -> None:
    if coordinates.shape != f.shape[-1:]:
        raise ValueError("distances must be a number, or one coordinate for each element along the axis")
    steps: Any = _diff(coordinates.astype(np.float64) if coordinates.dtype.kind in "iu" else coordinates)
    h, k = steps[:-1], steps[1:]
    out[..., 1:-1] = (
        -k / (h * (h + k)) * f[..., :-2] + (k - h) / (h * k) * f[..., 1:-1] + h / (k * (h + k)) * f[..., 2:]
    )
    if edge_order == 1:
        out[..., 0], out[..., -1] = (f[..., 1] - f[..., 0]) / steps[0], (f[..., -1] - f[..., -2]) / steps[-1]
    else:
        h, k = steps[0], steps[1]
        out[..., 0] = _weighed(f, (-(2.0 * h + k) / (h * (h + k)), (h + k) / (h * k), -h / (k * (h + k))), 0)
        h, k = steps[-2], steps[-1]
        out[..., -1] = _weighed(f, (k / (h * (h + k)), -(k + h) / (h * k), (2.0 * k + h) / (k * (h + k))), -3)
    even = np.empty_like(out)  # NumPy takes the even formula where it can, which rounds differently.
    _even_slopes(f, steps[0], edge_order, even)
    np.copyto(out, even, where=(steps == steps[0]).all())


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Traced:
    x = as_array(x)
    y: Any = np.zeros_like(x)
    for coefficient in as_array(p):
        y = y * x + coefficient
    return y


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Traced:
    a, v = sorted((np.atleast_1d(as_array(each)) for each in (a, v)), key=len, reverse=True)
    if a.ndim != 1 or v.ndim != 1 or not v.size or mode not in ("full", "same", "valid"):
        raise ValueError("np.convolve takes two arrays of one axis, and the mode 'full', 'same' or 'valid'")
    first = {"full": 0, "same": (len(v) - 1) // 2, "valid": len(v) - 1}[mode]
    shape = (len(a) + {"full": len(v) - 1, "same": 0, "valid": 1 - len(v)}[mode], len(v))
    place: Any = new(positions(shape, 0)) - new(positions(shape, 1)) + first  # type: ignore[operator]
    terms = new(graph.gather(a.node, [place.node])) * v
    return terms.sum(1, terms.dtype, where=(place >= 0) & (place < len(a)))


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Traced:
    a, v = as_array(a), conjugated(as_array(v))
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1].copy()
