"""Chooses the target points for the coarse search, and the frames that are held out of it."""

from dataclasses import dataclass

import numpy as np

from bitforbit.core.jit import kernel
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.backends.motion import median, steady_twist
from bitforbit.rig.backends.voxel_hash import hash_below
from bitforbit.rig.geometry.cloud import Cloud, kernel_arrays

_FRAME_S, _MIN_FRAMES, _PSEUDO_FRAMES, _HOLD_OUT_EVERY = 0.1, 10, 100, 5
_COARSE, _FINE, _HELD_OUT = 1024, 2048, 2048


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
def _sample_by_range(indices: np.ndarray, ranges: np.ndarray, farthest_m: float, limit: int) -> np.ndarray:
    """Pick up to `limit` of the points, with a probability proportional to their range.

    A scanner that looks down spends most of its points on a few metres of ground, which constrain little.
    """
    if len(indices) <= limit:
        return indices
    weights, total = np.empty(len(indices), np.int64), 0
    for index in range(len(indices)):
        weights[index] = 1 + 1024 * min(ranges[index] / farthest_m, 1.0)
        total += weights[index]
    kept, count, accumulated = np.empty(limit + 1, np.int32), 0, 0
    for index in range(len(indices)):
        kept[count], accumulated = indices[index], accumulated + weights[index] * limit
        take = accumulated >= total
        count, accumulated = count + take, accumulated - take * total
    return kept[:count]


@dataclass(frozen=True)
class Samples:
    coarse: np.ndarray
    fine: np.ndarray
    held_out: np.ndarray
    twist: np.ndarray | None  # The source's velocity, if it is too constant to show an offset.


def sample_target(problem: Problem) -> Samples:
    """Sample the target, holding out every fifth frame.

    A frame is 0.1 s, or a hundredth of the points if they span less than a second.
    """
    target, motion = problem.target, problem.motion
    indices, ranges = sample_returns(target, _HOLD_OUT_EVERY * _HELD_OUT, motion.span)
    if not len(indices):
        return Samples(indices, indices, indices, None)
    frames, twist, typical_m = np.arange(len(indices)) * _PSEUDO_FRAMES // len(indices), None, median(ranges)
    if target.times is not None:
        times = target.times[indices] - motion.epoch_s
        twist = steady_twist(motion, times.min(), times.max(), typical_m)
        if np.ptp(times) >= _FRAME_S * _MIN_FRAMES:
            frames = np.unique(np.floor((times - times.min()) / _FRAME_S), return_inverse=True)[1]
    is_held_out = frames % _HOLD_OUT_EVERY == _HOLD_OUT_EVERY - 1
    used, held_out = (indices[~is_held_out], ranges[~is_held_out], 4 * typical_m), indices[is_held_out]
    coarse, fine = _sample_by_range(*used, _COARSE), _sample_by_range(*used, _FINE)
    return Samples(coarse, fine, held_out[stratified(len(held_out), _HELD_OUT)], twist)
