"""A trajectory as constant-velocity segments for the kernels, and the test for a constant twist."""

import math
from dataclasses import dataclass

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import functions
from bitforbit.rig.backends import point_to_plane
from bitforbit.rig.backends.constants import SEGMENT, VIEW_BITS
from bitforbit.rig.geometry import se3
from bitforbit.rig.geometry.se3 import add, cross, dot, inverse, product, rotated, scaled, subtract
from bitforbit.rig.geometry.trajectory import Trajectory

_GAP_S, _GAP_SPACINGS = 0.5, 10
_JUMP_M_S, _JUMP_RAD_S = 1e4, 1e3
_WINDOW_S = 0.1
_STEADY_M_S = 0.01
_arctan2 = lanes.to_numpy(lanes.trace(functions.arctan2, y=np.float64, x=np.float64))
_interpolate = lanes.to_numpy(point_to_plane.interpolate)


@dataclass(frozen=True)
class Motion:
    """Times count from `epoch_s` and positions from `origin`, so that Unix times and UTM stay precise."""

    segments: np.ndarray  # (n, SEGMENT); a gap has a negative duration
    starts: np.ndarray  # their first column
    epoch_s: float
    origin: np.ndarray

    @property
    def span(self) -> tuple[float, float]:
        """The first and the last time covered, on the clouds' clock."""
        return self.epoch_s, self.epoch_s + float(self.segments[-1, 0] + max(0, self.segments[-1, 1]))

    @property
    def view_shift(self) -> int:
        return max(0, (len(self.starts) - 1).bit_length() - VIEW_BITS)

    def index(self, times: np.ndarray) -> np.ndarray:
        """Return the segment that holds each time, or the nearest. NaN gets the first, as in the kernels."""
        return np.searchsorted(self.starts, np.fmax(times, 0), "right") - 1

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return the segments at these times, as (SEGMENT, n)."""
        return self.segments[self.index(times)].T

    def poses(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (7, n) of position and attitude, and whether each time is covered."""
        *pose, covered = _interpolate(self.at(times), [times])
        return np.array(pose), covered > 0


def at_rest() -> Motion:
    segments = np.zeros((1, SEGMENT))
    segments[0, 5] = 1
    return Motion(segments, np.zeros(1), 0.0, np.zeros(3))


def _rotation_vector(first: se3.Parts, second: se3.Parts) -> list[np.ndarray]:
    """The rotation vector of the shorter way between attitudes, along the body's axes."""
    *axis, cosine = product(inverse(first), second)
    sine = np.sqrt(dot(axis, axis))
    (half,) = _arctan2(sine, abs(cosine))
    return scaled(axis, np.where(cosine < 0, -2.0, 2.0) * half / np.where(sine > 0, sine, 1))


def segment_trajectory(trajectory: Trajectory, first_s: float, last_s: float) -> Motion:
    """Cut out the part of a trajectory that covers these times. Its middle pose becomes the origin."""
    start = min(max(0, int(np.searchsorted(trajectory.times, first_s, "right")) - 1), len(trajectory) - 2)
    part = slice(start, max(start + 2, int(np.searchsorted(trajectory.times, last_s)) + 1))
    times, poses = trajectory.times[part], trajectory.poses[part]
    origin = poses[len(poses) // 2, :3, 3]
    attitudes, positions = se3.quaternions(poses[:, :3, :3]), (poses[:, :3, 3] - origin).T
    if (mount := trajectory.mount) is not None:
        positions = np.array(add(positions, rotated(attitudes, mount[:3, 3])))
        attitudes = np.array(product(attitudes, se3.quaternions(mount[:3, :3])))
    elapsed = times - times[0]
    durations = np.diff(elapsed)
    with np.errstate(all="ignore"):
        velocities = np.diff(positions) / durations
        rates = np.array(_rotation_vector(attitudes[:, :-1], attitudes[:, 1:])) / durations
        continuous = (abs(velocities) < _JUMP_M_S).all(0) & (abs(rates) < _JUMP_RAD_S).all(0)
    valid = continuous & (durations <= max(_GAP_S, _GAP_SPACINGS * median(np.diff(trajectory.times))))
    twists = np.where(valid, [*velocities, *rates], 0)
    columns = [elapsed[:-1], np.where(valid, durations, -1), *attitudes[:, :-1], *positions[:, :-1], *twists]
    return Motion(np.stack(columns, 1), elapsed[:-1].copy(), float(times[0]), origin)


def median(values: np.ndarray) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def _log_displacements(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (6, n) SE(3) logarithms between poses. Unlike chords, they are linear in a steady turn."""
    rotation = _rotation_vector(first[3:], second[3:])
    chord = rotated(inverse(first[3:]), subtract(second[:3], first[:3]))
    bend = cross(rotation, chord)
    translation = add(subtract(chord, scaled(bend, 0.5)), scaled(cross(rotation, bend), 1 / 12))
    return np.array([*translation, *rotation])


def mean_twist(motion: Motion, first_s: float, last_s: float, range_m: float) -> tuple[np.ndarray, bool]:
    """Return the body's mean twist between two times, and whether it is constant up to the poses' jitter.

    Under a constant twist, a clock offset moves every point exactly as another mount would.
    """
    ends = np.searchsorted(motion.starts, [first_s, last_s], "right")
    segments = motion.segments[max(0, ends[0] - 1) : max(1, ends[1])].T
    nodes, valid = np.concatenate([segments[6:9], segments[2:6]]), segments[1] > 0
    lever = np.array([1, 1, 1, range_m, range_m, range_m])[:, None]
    if valid.sum() < 3:
        return np.array([*rotated(inverse(segments[2:6, 0]), segments[9:12, 0]), *segments[12:15, 0]]), True
    spacing = median(segments[1][valid])
    every = max(1, min(round(_WINDOW_S / spacing), (len(valid) - 1) // 2))

    def twists(step: int) -> np.ndarray:
        poses = nodes[:, ::step]
        return lever * _log_displacements(poses[:, :-1], poses[:, 1:]) / np.diff(segments[0, ::step])

    windows = twists(every)
    mean = np.array([math.fsum(row) / len(row) for row in windows.tolist()])
    change = math.fsum(np.square(windows - mean[:, None]).ravel().tolist()) / windows.shape[1]
    jitter = 0.0
    if len(valid) > 16:
        # A third difference leaves little of a real motion and 35 times the variance of white noise, whose
        # median square is 0.455 of its mean.
        third_differences = np.square(np.diff(windows if every == 1 else twists(1), 3))
        jitter = math.fsum(map(median, third_differences)) / (35 * 0.455 * every * every)
    return mean / lever[:, 0], change <= 4 * jitter + _STEADY_M_S * _STEADY_M_S
