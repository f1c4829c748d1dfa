"""Flat patches that hold points of both clouds, and the gap between the two clouds in each.

A back end matches a target point to any plane of the source that reaches it. In clutter that pulls one
scanner's rings onto the other's, and the rim of one cloud onto the rim of the other, by up to a degree. A
patch has two parallel planes instead, one through each cloud's points. Their normal comes from the scatter
within each cloud, so the gap does not depend on where along a surface the two happen to have sampled it.
"""

from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.jit import kernel
from bitforbit.rig.backends import point_to_plane
from bitforbit.rig.backends.constants import HASH
from bitforbit.rig.geometry.se3 import cross, dot, subtract
from bitforbit.rig.solver.gauss_newton import Estimate
from bitforbit.rig.solver.sampling import cell_keys

WIDTHS_CELLS = (1, 2, 4, 8, 16)
UPPER = [(a, b) for a in range(3) for b in range(a, 3)]
_GRID_STEP = np.array([[0.819], [0.671], [0.550]])  # Its multiples spread evenly over a cube.
_INDEX_BITS = 20
_MIN_POINTS, _MIN_OWN_POINTS, _MIN_KEPT = 12, 3, 0.6
_TRIMS, _TRIM_DEVIATIONS = 3, 2.0
# Lengths are in widths of the patch, and variances in their squares.
_MIN_BAND, _MAX_GAP, _MIN_SPREAD, _MAX_FLATNESS, _MAX_LEVERAGE = 0.02, 0.2, 0.005, 0.1, 10.0
_EDGE_ON, _EDGE_ON_M = 0.04, 0.3  # A ring's plane passes through the scanner, which is near the origin.
_SHARED_VARIANCE = 0.1  # This share of a patch's thickness is shape, which more points do not average out.
_NOISE_CELLS = 0.02
_principal_axes = lanes.to_numpy(point_to_plane.principal_axes)


class Patches(NamedTuple):
    normals: np.ndarray  # (3, n)
    centres: np.ndarray  # (3, n)
    gaps_m: np.ndarray  # from the source's plane to the target's
    sigmas_m: np.ndarray


def principal_axes(scatter: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return voxels' normals and two smallest variances, from the `UPPER` of their scatter in widths."""
    *normal, smallest, second = _principal_axes([1e8 * each for each in scatter])  # It is scaled for quanta.
    return normal, 1e-8 * smallest, 1e-8 * second


def _shared_voxels(points: np.ndarray, sources: int, width_m: float, grid: int) -> list[np.ndarray]:
    """Return the points of the voxels that both clouds share, and each one's counts, the source's first."""
    keys = cell_keys(points + _GRID_STEP * (grid * width_m), width_m).astype(np.uint64)
    hashes = (keys * np.uint64(HASH) >> np.uint64(1 + _INDEX_BITS)).astype(np.int64)
    packed = np.sort(hashes << _INDEX_BITS | np.arange(len(keys)))  # No two are equal, so any sort will do.
    order, first = packed & (1 << _INDEX_BITS) - 1, np.flatnonzero(np.diff(packed >> _INDEX_BITS, prepend=-1))
    count, own = np.diff(first, append=len(order)), np.add.reduceat(order < sources, first, dtype=np.int64)
    shared = (count >= _MIN_POINTS) & (np.minimum(own, count - own) >= _MIN_OWN_POINTS)
    return [order[shared.repeat(count)], np.stack([own, count - own], 1)[shared]]


@kernel
def _add_moments(points: np.ndarray, counts: np.ndarray, slabs: np.ndarray, sums: np.ndarray) -> None:
    """Sum the moments of each run of points that lie in its slab: a centre, a normal and a half width."""
    first = 0
    for run in range(len(counts)):
        a, b, c, u, v, w, band = slabs[run]
        n = sx = sy = sz = xx = xy = xz = yy = yz = zz = 0.0
        for at in range(first, first + counts[run]):
            x, y, z = points[at, 0] - a, points[at, 1] - b, points[at, 2] - c
            if abs(u * x + v * y + w * z) <= band:
                n, sx, sy, sz = n + 1, sx + x, sy + y, sz + z
                xx, xy, xz, yy, yz, zz = (
                    xx + x * x,
                    xy + x * y,
                    xz + x * z,
                    yy + y * y,
                    yz + y * z,
                    zz + z * z,
                )
        for k, total in enumerate((n, sx, sy, sz, xx, xy, xz, yy, yz, zz)):
            sums[run, k] = total
        first += counts[run]


def _trimmed(points: np.ndarray, counts: np.ndarray, width_m: np.ndarray) -> tuple[np.ndarray, ...]:
    """Leave out each voxel's outliers. Return the two clouds' counts and means, and their pooled scatter."""
    runs, slabs = counts.ravel(), np.zeros((*counts.shape, 7))
    slabs[..., :3] = points[np.cumsum(runs) - runs].reshape(-1, 2, 3)
    for trim in range(_TRIMS + 1):
        _add_moments(points, runs, slabs.reshape(-1, 7), sums := np.empty((len(runs), 10)))
        kept, *moments = sums.reshape(-1, 2, 10).T.copy()
        mean, scale = [each / kept for each in moments[:3]], (kept[0] + kept[1]) * width_m * width_m
        within = [total - mean[a] * moments[b] for total, (a, b) in zip(moments[3:], UPPER, strict=True)]
        scatter = [(source + target) / scale for source, target in within]
        slabs[..., :3] += np.array(mean).T
        if trim < _TRIMS:
            normal, thickness, _ = principal_axes(scatter)
            band_m = np.maximum(_TRIM_DEVIATIONS * np.sqrt(thickness), _MIN_BAND) * width_m
            slabs[..., 3:] = np.array([*normal, band_m]).T[:, None]
    return kept, slabs[..., :3].transpose(1, 2, 0), np.array(scatter)


def _leverage(
    apart: np.ndarray, scatter: np.ndarray, thickness: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """How much more a gap's variance is if the clouds lie side by side, so that it rests on the normal.

    `apart` is the normal's cross product with the step between the clouds' means.
    """
    xx, xy, xz, yy, yz, zz = scatter
    form = dot(apart, [dot(row, apart) for row in ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz))])
    return 1 + form / (4 * spread * (xx + yy + zz - thickness - spread))


def find(source: np.ndarray, target: np.ndarray, at: Estimate, cell_m: float, grids: range) -> Patches:
    """Find the patches of every width in two (3, n) clouds, on each of some shifted grids."""
    points, widths_m = np.hstack([source, at.applied(target)]), [cell_m * each for each in WIDTHS_CELLS]
    layers = enumerate(widths_m * len(grids), len(widths_m) * grids.start)
    orders, sizes = zip(*(_shared_voxels(points, source.shape[1], w, k) for k, w in layers), strict=True)
    width_m, given = np.repeat(widths_m * len(grids), [len(each) for each in sizes]), np.vstack(sizes)
    with np.errstate(all="ignore"):
        counts, means, scatter = _trimmed(points.T.copy().take(np.concatenate(orders), 0), given, width_m)
        normal, thickness, spread = principal_axes(list(scatter))
        count, between = counts[0] + counts[1], means[1] - means[0]
        # The fuller cloud gives most of the normal, so the gap is measured nearer to the other.
        centres, gaps_m = (counts[0] * means[1] + counts[1] * means[0]) / count, dot(normal, between)
        leverage = _leverage(np.array(cross(normal, between / width_m)), scatter, thickness, spread)
        share, noise_m = 1 / counts[0] + 1 / counts[1] + _SHARED_VARIANCE, _NOISE_CELLS * cell_m
        variance = share * thickness * width_m * width_m * count / (count - 5) + noise_m * noise_m
        valid = (count >= np.maximum(_MIN_POINTS, _MIN_KEPT * given.sum(1))) & (spread > _MIN_SPREAD)
        valid &= (counts.min(0) >= _MIN_OWN_POINTS) & (thickness < _MAX_FLATNESS * spread)
        valid &= (leverage < _MAX_LEVERAGE) & (abs(gaps_m) < _MAX_GAP * width_m)
        for ray in (centres, subtract(centres, at.translation)):
            valid &= abs(dot(normal, ray)) > _EDGE_ON_M + _EDGE_ON * np.sqrt(dot(ray, ray))
    sigmas_m = np.sqrt(leverage[valid] * variance[valid])
    return Patches(np.array(normal)[:, valid], centres[:, valid], gaps_m[valid], sigmas_m)
