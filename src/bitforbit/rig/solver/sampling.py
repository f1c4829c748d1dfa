"""Chooses the points that the search and the checks use, and the frames that are held out of them."""

from dataclasses import dataclass

import numpy as np

from bitforbit.core.jit import kernel
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.backends.constants import AXIS_BITS, MIDDLE, REACH_CELLS
from bitforbit.rig.backends.motion import mean_twist, median
from bitforbit.rig.backends.voxel_hash import hash_below
from bitforbit.rig.geometry.cloud import Cloud, kernel_arrays
from bitforbit.rig.geometry.se3 import add, cross, dot, rotated
from bitforbit.rig.solver.gauss_newton import Estimate

SWEEP_S = 0.1
_MIN_FRAMES, _PSEUDO_FRAMES, _HOLD_OUT_EVERY = 10, 100, 5
_COARSE, _FINE, _HELD_OUT, _EVEN = 1024, 2048, 2048, 100_000
_TRIPLES = 64
STRIDES = 1, 1 << AXIS_BITS, 1 << 2 * AXIS_BITS
_MIN_OFFSET_SPAN_S = 1.0  # Over less, a trajectory's own errors outweigh the change in its velocity.
_STATIONARY_M = 0.05  # the most that a typical point moves during the recording


@kernel
def stratified(count: int, limit: int) -> np.ndarray:
    """Pick one index from each of `limit` equal strata. A fixed stride could stay on one scanner ring."""
    indices = np.arange(min(count, limit), dtype=np.int32)
    for stratum in range(limit if count > limit else 0):
        first = stratum * count // limit
        indices[stratum] = first + hash_below(stratum, (stratum + 1) * count // limit - first)
    return indices


@kernel
def _keep_returns(
    points: np.ndarray,
    times: np.ndarray,
    first_s: float,
    last_s: float,
    indices: np.ndarray,
    ranges: np.ndarray,
) -> int:
    """Move the valid returns to the front of `indices`, and return their number."""
    count = 0
    for point in indices:
        at = 3 * point
        x, y, z = np.float64(points[at]), np.float64(points[at + 1]), np.float64(points[at + 2])
        indices[count], ranges[count] = point, np.sqrt(x * x + y * y + z * z)
        count += 0 < ranges[count] < np.inf and (len(times) == 0 or first_s <= times[point] <= last_s)
    return count


def sample_returns(
    cloud: Cloud, limit: int, span: tuple[float, float] = (-1e300, 1e300)
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and ranges of up to `limit` valid returns within a span of time."""
    tried, arrays = limit, kernel_arrays(cloud)
    while True:
        indices = stratified(len(cloud), tried)
        count = _keep_returns(*arrays, *span, indices, ranges := np.empty(len(indices)))
        if 2 * count >= limit or tried >= len(cloud):
            kept = stratified(count, limit) if count > limit else slice(count)
            return indices[kept], ranges[kept]
        tried *= 8


@kernel
def _sample_by_weight(indices: np.ndarray, weights: np.ndarray, limit: int) -> np.ndarray:
    """Pick up to `limit` of the points, with a probability proportional to their whole-numbered weights."""
    if len(indices) <= limit:
        return indices
    kept, count, accumulated, total = np.empty(limit + 1, np.int32), 0, 0, 0
    for weight in weights:
        total += weight
    for index in range(len(indices)):
        kept[count], accumulated = indices[index], accumulated + weights[index] * limit
        take = accumulated >= total
        count, accumulated = count + take, accumulated - take * total
    return kept[:count]


def cell_keys(points: np.ndarray, cell_m: float) -> np.ndarray:
    """Number the cells that hold (3, n) points."""
    cells = np.floor(np.clip(points / cell_m, -REACH_CELLS, REACH_CELLS))
    return dot(cells.astype(np.int64) + MIDDLE, STRIDES)


def _neighbours(points: np.ndarray, cell_m: float) -> np.ndarray:
    """Count the points in each one's cell."""
    _, cell, counts = np.unique(cell_keys(points, cell_m), return_inverse=True, return_counts=True)
    return counts[cell]


def _on_largest_plane(points: np.ndarray, within_m: float) -> np.ndarray:
    """Find the ground, or whichever plane holds the most points, among planes through triples of them."""
    few = points[:, stratified(points.shape[1], 3 * _TRIPLES)]
    a, b, c = (few[:, np.arange(_TRIPLES) * 37 * (1 + k) % few.shape[1] - k, None] for k in range(3))
    normals = cross(b - a, c - a)
    lengths, offsets = np.sqrt(dot(normals, normals)), dot(normals, a)
    best = np.argmax((abs(dot(normals, few) - offsets) < within_m * lengths).sum(1))
    return abs(dot([part[best] for part in normals], points) - offsets[best]) < within_m * lengths[best]


def _weights(cloud: Cloud, indices: np.ndarray, ranges: np.ndarray, stationary: bool) -> np.ndarray:
    """Weigh points by what they add. A scanner spends most of them on near ground, which adds little."""
    if not stationary or len(indices) < 3:
        return (1 + 1024 * np.minimum(ranges / (4 * median(ranges)), 1.0)).astype(np.int64)
    points, cell_m = points_at(cloud, indices), min(0.5, float(np.sort(ranges)[3 * len(ranges) // 4]) / 16)
    weights = 1 + 4096 // np.maximum(_neighbours(points, cell_m), 2)
    return np.where(_on_largest_plane(points, 0.25 * cell_m), 1 + weights // 3, weights)


def spread_sample(cloud: Cloud, limit: int) -> np.ndarray:
    """Return the indices of up to `limit` valid returns of a sensor at rest, spread over what it saw."""
    indices, ranges = sample_returns(cloud, 5 * limit)
    return _sample_by_weight(indices, _weights(cloud, indices, ranges, True), limit)


def even_sample(cloud: Cloud, cell_m: float) -> np.ndarray:
    """Return the indices of the valid returns of a sensor at rest, thinned to about two a cell."""
    indices = sample_returns(cloud, _EVEN)[0]
    draws = np.arange(len(indices)) * 40503 % 65536  # The golden ratio spreads them evenly.
    return indices[draws * _neighbours(points_at(cloud, indices), cell_m) < 2 * 65536]


def points_at(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    """Return points as (3, n) float64."""
    return cloud.points.take(indices, 0).T.astype(np.float64, order="C")


def sample_points(cloud: Cloud, limit: int) -> np.ndarray:
    return points_at(cloud, sample_returns(cloud, limit)[0])


def in_world(problem: Problem, cloud: Cloud, indices: np.ndarray, estimate: Estimate) -> np.ndarray:
    """Return the (3, n) positions of a cloud's points, relative to the motion's origin."""
    in_source, motion = estimate.applied(points_at(cloud, indices)), problem.motion
    if cloud.times is None:
        return in_source
    pose, _ = motion.poses(cloud.times[indices] - motion.epoch_s + estimate.offset_s)
    return np.array(add(rotated(pose[3:], in_source), pose[:3]))


@dataclass(frozen=True)
class Samples:
    coarse: np.ndarray
    fine: np.ndarray
    held_out: np.ndarray
    twist: np.ndarray | None = None  # The source's velocity, if too constant or brief to show an offset.
    stationary: bool = True


def sample_target(problem: Problem) -> Samples:
    """Sample the target, holding out every fifth frame.

    A frame is 0.1 s, or a hundredth of the points if they span less than a second.
    """
    target, motion = problem.target, problem.motion
    indices, ranges = sample_returns(target, _HOLD_OUT_EVERY * _HELD_OUT, motion.span)
    if not len(indices):
        return Samples(indices, indices, indices)
    frames, twist, typical_m = np.arange(len(indices)) * _PSEUDO_FRAMES // len(indices), None, median(ranges)
    stationary = True
    if target.times is not None:
        times = target.times[indices] - motion.epoch_s
        mean, steady = mean_twist(motion, times.min(), times.max(), typical_m)
        twist = mean if steady or np.ptp(times) < _MIN_OFFSET_SPAN_S else None
        moved = mean * np.ptp(times) * np.repeat([1, typical_m], 3)
        stationary = steady and dot(moved, moved) < _STATIONARY_M * _STATIONARY_M
        if np.ptp(times) >= SWEEP_S * _MIN_FRAMES:
            frames = np.unique(np.floor((times - times.min()) / SWEEP_S), return_inverse=True)[1]
    is_held_out = frames % _HOLD_OUT_EVERY == _HOLD_OUT_EVERY - 1
    used, held_out = indices[~is_held_out], indices[is_held_out]
    weights = _weights(target, used, ranges[~is_held_out], stationary)
    coarse, fine = _sample_by_weight(used, weights, _COARSE), _sample_by_weight(used, weights, _FINE)
    return Samples(coarse, fine, held_out[stratified(len(held_out), _HELD_OUT)], twist, stationary)
