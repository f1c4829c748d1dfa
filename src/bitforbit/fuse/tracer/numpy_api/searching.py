"""Functions that find a place in a sorted table: searches, interpolation and histograms."""

import operator
from typing import Any

import numpy as np

from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.ops import INDEX
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements, on_values
from bitforbit.fuse.tracer.numpy_api.operands import UnfusedError, dimensions, insist, new, rank_of, real_only

_BLOCK = 65536  # NumPy's histogram adds up this many weights at a time.


def _at(table: Traced, index: Traced) -> Any:
    """Look up in one axis. An index that is out of range gives the last element."""
    return new(graph.gather(table.node, [index.node]))


def _precedes(a: Any, b: Any) -> Any:
    """NumPy sorts NaN last."""
    return (a < b) | ((b != b) & (a == a))


def _places(table: Any, values: Any, side: str) -> Any:
    """Search by halves. In a table that is out of order NumPy's answer is arbitrary, and ours is an error."""
    insist(~_precedes(table[1:], table[:-1]), ValueError("the table to search is not in increasing order"))
    low: Any = new(graph.full(values.shape, 0, INDEX))
    length = len(table)
    while length:
        half = max(length // 2, 1)
        probe = _at(table, low + (half - 1))
        below = _precedes(probe, values) if side == "left" else ~_precedes(values, probe)
        low, length = np.where(below, low + half, low), length - half
    return low


@implements(np.searchsorted, np.ndarray.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Traced:
    table, values = real_only(a), real_only(v)
    if side not in ("left", "right") or table.ndim != 1:
        raise ValueError("np.searchsorted takes a table of one axis, and the side 'left' or 'right'")
    kind = np.result_type(table.dtype, values.dtype)
    return new(_places(table.astype(kind), values.astype(kind), side).node, is_scalar=True)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: Any = False) -> Traced:
    edges: Any = real_only(bins)
    falling = edges[0] > edges[-1] if edges.size else False
    places: Any = _searchsorted(np.where(falling, edges[::-1], edges), x, "left" if right else "right")
    return np.where(falling, len(edges) - places, places)[()]


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (real_only(each).astype(np.float64) for each in (x, xp, fp))
    if xp.ndim != 1 or fp.shape != xp.shape or not xp.size:
        raise ValueError("xp and fp must have one axis and the same length, which is not zero")
    place = _places(xp, x, "right")
    (x0, x1), (f0, f1) = ((_at(table, place - 1), _at(table, place)) for table in (xp, fp))
    slope = (f1 - f0) / (x1 - x0)
    value, from_right = slope * (x - x0) + f0, slope * (x - x1) + f1
    value = np.where(np.isnan(value), np.where(np.isnan(from_right) & (f0 == f1), f0, from_right), value)
    value = np.where((x == x0) | (place == len(xp)), f0, value)
    value = np.where(x < xp[0], fp[0] if left is None else real_only(left), value)
    value = np.where(x > xp[-1], fp[-1] if right is None else real_only(right), value)
    return (np.where(np.isnan(x), x, value) if len(xp) > 1 else value)[()]


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Traced, Traced]:
    if weights is not None and dimensions(weights) != dimensions(a):
        raise ValueError("weights should have the same shape as a.")
    if isinstance(bins, str):
        raise UnfusedError("with a rule that chooses its bins")
    a = real_only(a).ravel()
    a = a.astype(np.uint8) if a.dtype == bool else a
    if rank_of(bins):
        edges: Any = real_only(bins)
        place: Any = _searchsorted(edges, a, "right") - 1  # type: ignore[operator]
    else:
        edges = _even_edges(a, operator.index(bins), range)
        place = _even_place(a.astype(edges.dtype), edges)
    count = len(edges) - 1
    # What lies outside goes to one more bin.
    place = np.where((a >= edges[0]) & (a <= edges[-1]), np.minimum(place, count - 1), count)
    totals = _totals(place, count + 1, None if weights is None else real_only(weights).ravel())[:-1]
    return totals / np.diff(edges).astype(np.float64) / totals.sum() if density else totals.copy(), edges


def _even_edges(a: Any, count: int, limits: Any) -> Any:
    if limits is not None or not a.size or count < 1:
        return on_values(np.histogram_bin_edges, np.zeros(0, a.dtype), count, limits)
    kind = a.dtype if a.dtype.kind == "f" else np.dtype(np.float64)
    low, high = a.min().astype(kind), a.max().astype(kind)
    low, high = np.where(low == high, low - 0.5, low), np.where(low == high, high + 0.5, high)
    edges = new(graph.iota(count + 1)).astype(kind) * ((high - low) / count) + low
    edges[-1] = high
    insist(
        edges[:-1] < edges[1:], ValueError(f"the data's range is not finite, or too small for {count} bins")
    )
    return edges


def _even_place(a: Any, edges: Any) -> Any:
    """Estimate the bin, and correct it by the edges."""
    count = len(edges) - 1
    place = np.clip(((a - edges[0]) / (edges[-1] - edges[0]) * count).astype(INDEX), 0, count - 1)
    place -= a < _at(edges, place)
    return place + (a >= _at(edges, place + 1))


def _totals(place: Traced, count: int, weights: Traced | None) -> Any:
    if weights is None or weights.dtype.kind != "f" or not place.size:
        values = graph.constant(1, INDEX) if weights is None else weights.node
        return new(graph.scatter(graph.full((count,), 0, values.dtype), [place.node], values, "add"))
    block = graph.apply("right_shift", graph.iota(place.size), graph.constant(_BLOCK.bit_length() - 1, INDEX))
    zeros = graph.full((ceil_div(place.size, _BLOCK), count), 0, np.float64)
    totals = graph.scatter(zeros, [block, place.node], graph.cast(weights.node, np.float64), "add")
    return new(graph.scan("add", graph.cast(totals, weights.dtype), 0))[-1]
