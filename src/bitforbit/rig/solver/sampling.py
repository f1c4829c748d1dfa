"""Which target points the early steps use, and which frames they leave alone."""

from dataclasses import dataclass

import numpy as np

from bitforbit.core.jit import kernel
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.backends.motion import median, steady_twist
from bitforbit.rig.backends.voxel_hash import hashed
from bitforbit.rig.geometry.cloud import Cloud, flat

_FRAME_S, _MIN_FRAMES, _RUNS, _HELD_EVERY = 0.1, 10, 100, 5
_ROUGH, _FINE, _HELD_OUT = 1024, 2048, 2048


@kernel
def spread(count: int, most: int) -> np.ndarray:
    """One number from each of `most` equal runs. A fixed stride could keep to one ring of a scanner."""
    chosen = np.arange(min(count, most), dtype=np.int32)
    for run in range(most if count > most else 0):
        first = run * count // most
        chosen[run] = first + hashed(run, (run + 1) * count // most - first)
    return chosen


@kernel
def _real(
    points: np.ndarray,
    times: np.ndarray,
    first_s: float,
    last_s: float,
    chosen: np.ndarray,
    ranges: np.ndarray,
) -> int:
    """Move the real returns among the chosen points to the front, and count them."""
    found = 0
    for point in chosen:
        x, y, z = (
            np.float64(points[3 * point]),
            np.float64(points[3 * point + 1]),
            np.float64(points[3 * point + 2]),
        )
        chosen[found], ranges[found] = point, np.sqrt(x * x + y * y + z * z)
        found += 0 < ranges[found] < np.inf and (len(times) == 0 or first_s <= times[point] <= last_s)
    return found


def returns(
    cloud: Cloud, most: int, span: tuple[float, float] = (-1e300, 1e300)
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `most` real returns from within a span of time, and their ranges."""
    tried, arrays = most, flat(cloud)
    while True:
        chosen = spread(len(cloud), tried)
        found = _real(*arrays, *span, chosen, ranges := np.empty(len(chosen)))
        if 2 * found >= most or tried >= len(cloud):
            kept = spread(found, most) if found > most else slice(found)
            return chosen[kept], ranges[kept]
        tried *= 8


@kernel
def _by_range(chosen: np.ndarray, ranges: np.ndarray, farthest_m: float, most: int) -> np.ndarray:
    """Up to `most` of the chosen points, each as likely as it is far.

    A scanner that looks down spends most of its points on a few metres of ground, which fix little.
    """
    if len(chosen) <= most:
        return chosen
    weights, total = np.empty(len(chosen), np.int64), 0
    for at in range(len(chosen)):
        weights[at] = 1 + 1024 * min(ranges[at] / farthest_m, 1.0)
        total += weights[at]
    kept, found, owed = np.empty(most + 1, np.int32), 0, 0
    for at in range(len(chosen)):
        kept[found], owed = chosen[at], owed + weights[at] * most
        due = owed >= total
        found, owed = found + due, owed - due * total
    return kept[:found]


@dataclass(frozen=True)
class Samples:
    rough: np.ndarray
    fine: np.ndarray
    held_out: np.ndarray
    twist: np.ndarray | None  # The source's, if it moves too steadily to show an offset.


def samples(problem: Problem) -> Samples:
    """Every fifth frame is held out. Without a second of times, a frame is a hundredth of the points."""
    target, motion = problem.target, problem.motion
    chosen, ranges = returns(target, _HELD_EVERY * _HELD_OUT, motion.span)
    if not len(chosen):
        return Samples(chosen, chosen, chosen, None)
    frames, twist, typical_m = np.arange(len(chosen)) * _RUNS // len(chosen), None, median(ranges)
    if target.times is not None:
        times = target.times[chosen] - motion.epoch_s
        twist = steady_twist(motion, times.min(), times.max(), typical_m)
        if np.ptp(times) >= _FRAME_S * _MIN_FRAMES:
            frames = np.unique(np.floor((times - times.min()) / _FRAME_S), return_inverse=True)[1]
    held = frames % _HELD_EVERY == _HELD_EVERY - 1
    used, held_out = (chosen[~held], ranges[~held], 4 * typical_m), chosen[held]
    rough, fine = _by_range(*used, _ROUGH), _by_range(*used, _FINE)
    return Samples(rough, fine, held_out[spread(len(held_out), _HELD_OUT)], twist)
