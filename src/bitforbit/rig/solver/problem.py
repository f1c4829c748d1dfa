"""Checks the user's inputs, and turns them into a `Problem` for a back end."""

import os
from numbers import Real
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig import io
from bitforbit.rig.backends import motion
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.backends.constants import REACH_CELLS
from bitforbit.rig.geometry import se3
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io import clouds
from bitforbit.rig.io.options import CloudOptions
from bitforbit.rig.solver import sampling

CloudLike = Cloud | np.ndarray | str | os.PathLike
TrajectoryLike = Trajectory | str | os.PathLike

_MIN_POINTS = 100
_MARGIN_S = 2.0  # More than any offset that the search can find.
_MAX_RANGE_CELLS = 2000
_REACH_CELLS = REACH_CELLS - _MAX_RANGE_CELLS  # of the drive, from its middle
_WIDEST_CHOSEN_M = 0.5
_FAR_CLOCK_S = 0.3  # The search finds an offset of 0.2 s.


def choose_cell_m(source: Cloud) -> float:
    """Choose half the voxel: 0.5 m outdoors, and down to 0.125 m in a room that is scanned densely enough."""
    ranges = sampling.sample_returns(source, 1024)[1]
    range_m, voxel_m = float(np.sort(ranges)[3 * len(ranges) // 4]), _WIDEST_CHOSEN_M
    # The next voxel is half as wide. A scanner's points spread over about four steradians.
    while voxel_m > max(0.125, range_m / 16) and len(source) * voxel_m * voxel_m > 160 * range_m * range_m:
        voxel_m /= 2
    return voxel_m / 2


def initial_guess(initial: Any) -> np.ndarray:
    if isinstance(initial, str | os.PathLike):
        initial = io.load_transform(initial)
    return np.eye(4) if initial is None else se3.rigid(initial, "initial").copy()


def as_cloud(given: CloudLike, name: str, moving: bool) -> Cloud:
    if isinstance(given, str | os.PathLike):
        given = io.load_cloud(given) if moving else clouds.read_at_rest(given, CloudOptions())[0]
    cloud = given if isinstance(given, Cloud) else Cloud(given)
    if moving and cloud.times is None:
        raise Error(f"The {name} has no times. Give each point one, or no trajectory if the rig was at rest.")
    if len(ranges := sampling.sample_returns(_used(cloud, moving), 2 * _MIN_POINTS)[1]) < _MIN_POINTS:
        raise Error(
            f"The {name} has {len(ranges)} real returns among {len(cloud):,} points. Give at least "
            f"{_MIN_POINTS} that are finite, in time too, and not (0, 0, 0)."
        )
    return cloud


def _used(cloud: Cloud, moving: bool) -> Cloud:
    return cloud if moving else Cloud(cloud.points)


def as_trajectory(given: TrajectoryLike | None) -> Trajectory | None:
    if isinstance(given, str | os.PathLike):
        return io.load_trajectory(given)
    if not isinstance(given, Trajectory | None):
        raise Error(f"trajectory is {given!r:.60}. Give a path or rig.Trajectory(times, poses).")
    return given


def _check_range(cloud: Cloud, name: str, cell_m: float) -> None:
    range_m = motion.median(sampling.sample_returns(cloud, 2 * _MIN_POINTS)[1])
    if range_m > _MAX_RANGE_CELLS * cell_m:
        raise Error(
            f"The {name}'s points lie some {range_m:,.0f} m from their origin. Give them in metres and in "
            "the sensor's own frame, or raise voxel_m."
        )


def clock_remedy(
    source: tuple[float, float], target: tuple[float, float], offset_s: float = 0.0
) -> str | None:
    """Suggest an initial offset, if the target's span lies far from the source's at both of its ends."""
    starts_s, ends_s = source[0] - target[0], source[1] - target[1]
    if min(abs(starts_s), abs(ends_s)) < _FAR_CLOCK_S or starts_s * ends_s < 0:
        return None
    side = "before" if starts_s > 0 else "after"
    return (
        f"The target's times start {abs(starts_s):,.3f} s {side} the source's. If the two began to record "
        f"together, give --initial-offset-s {offset_s + starts_s:.3f} (initial_offset_s= in Python). PTP's "
        "clock runs 37 s ahead of UTC, and GPS's 18 s; a whole number of hours is a time zone."
    )


def span(cloud: Cloud) -> tuple[float, float]:
    assert cloud.times is not None
    return float(np.fmin.reduce(cloud.times)), float(np.fmax.reduce(cloud.times))


def _check_covered(spans: list[tuple[float, float]], trajectory: Trajectory, offset_s: float) -> None:
    for name, (first, last) in zip(("source", "target"), spans, strict=True):
        if last < trajectory.times[0] or first > trajectory.times[-1]:
            remedy = clock_remedy(spans[0], spans[1], offset_s) if name == "target" else None
            raise Error(
                f"The {name}'s times run from {first:.3f} to {last:.3f} s, and the trajectory's from "
                f"{trajectory.times[0]:.3f} to {trajectory.times[-1]:.3f} s. "
                + (remedy or "Put them on one clock, in seconds; whole hours between them are a time zone.")
            )


def make_problem(
    source: CloudLike,
    target: CloudLike,
    trajectory: TrajectoryLike | None,
    voxel_m: float | None,
    offset_s: float = 0.0,
) -> Problem:
    """`offset_s` is added to the target's times, so that the solver's offset counts from it."""
    if voxel_m is not None and (
        isinstance(voxel_m, bool) or not (isinstance(voxel_m, Real) and 0.05 <= voxel_m <= 10)
    ):
        raise Error(f"voxel_m is {voxel_m!r:.60}. Give 0.05 to 10 metres.")
    moving = (trajectory := as_trajectory(trajectory)) is not None
    source = _used(as_cloud(source, "source", moving), moving)
    target = _used(as_cloud(target, "target", moving), moving)
    cell_m = choose_cell_m(source) if voxel_m is None else float(voxel_m) / 2
    _check_range(source, "source", cell_m)
    _check_range(target, "target", max(cell_m, _WIDEST_CHOSEN_M / 2))
    if trajectory is None:
        return Problem(source, target, motion.at_rest(), cell_m)
    target = shifted(target, offset_s)
    spans = [span(source), span(target)]
    _check_covered(spans, trajectory, offset_s)
    firsts, lasts = zip(*spans, strict=True)
    segmented = motion.segment_trajectory(trajectory, min(firsts) - _MARGIN_S, max(lasts) + _MARGIN_S)
    far_m = abs(segmented.segments[:, 6:9]).max()
    while voxel_m is None and cell_m < _WIDEST_CHOSEN_M / 2 and far_m > _REACH_CELLS * cell_m:
        cell_m *= 2
    if far_m > (reach_m := _REACH_CELLS * cell_m):
        raise Error(
            f"The drive goes {far_m:,.0f} m from its middle, and the map reaches {reach_m:,.0f} m. Give the "
            "trajectory in metres, or use a shorter part of the drive."
        )
    return Problem(source, target, segmented, cell_m)


def shifted(cloud: Cloud, offset_s: float) -> Cloud:
    return Cloud(cloud.points, cloud.times + offset_s) if offset_s and cloud.times is not None else cloud
