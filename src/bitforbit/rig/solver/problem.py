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
from bitforbit.rig.solver import sampling

CloudLike = Cloud | np.ndarray | str | os.PathLike
TrajectoryLike = Trajectory | str | os.PathLike

_MIN_POINTS = 100
_MARGIN_S = 2.0  # More than any offset that the search can find.
_MAX_RANGE_CELLS = 2000


def initial_guess(initial: Any) -> np.ndarray:
    if isinstance(initial, str | os.PathLike):
        initial = io.load_transform(initial)
    return np.eye(4) if initial is None else se3.rigid(initial, "initial").copy()


def _as_cloud(given: CloudLike, name: str, moving: bool, cell_m: float) -> Cloud:
    if isinstance(given, str | os.PathLike):
        given = io.load_cloud(given) if moving else io.load_cloud(given, times=False)
    cloud = given if isinstance(given, Cloud) else Cloud(given)
    if moving and cloud.times is None:
        raise Error(f"The {name} has no times. Give each point one, or no trajectory if the rig was at rest.")
    cloud = cloud if moving else Cloud(cloud.points)
    if len(ranges := sampling.sample_returns(cloud, 2 * _MIN_POINTS)[1]) < _MIN_POINTS:
        raise Error(
            f"The {name} has {len(ranges)} real returns among {len(cloud):,} points. Give at least "
            f"{_MIN_POINTS} that are finite, in time too, and not (0, 0, 0)."
        )
    if (range_m := motion.median(ranges)) > _MAX_RANGE_CELLS * cell_m:
        raise Error(
            f"The {name}'s points lie some {range_m:,.0f} m from their origin. Give them in metres and in "
            "the sensor's own frame, or raise voxel_m."
        )
    return cloud


def _span(cloud: Cloud, name: str, trajectory: Trajectory) -> tuple[float, float]:
    assert cloud.times is not None
    first, last = float(np.fmin.reduce(cloud.times)), float(np.fmax.reduce(cloud.times))
    if last < trajectory.times[0] or first > trajectory.times[-1]:
        raise Error(
            f"The {name}'s times run from {first:.3f} to {last:.3f} s, and the trajectory's from "
            f"{trajectory.times[0]:.3f} to {trajectory.times[-1]:.3f} s. Put them on one clock, in seconds; "
            "a whole number of hours between them is a time zone."
        )
    return first, last


def make_problem(
    source: CloudLike, target: CloudLike, trajectory: TrajectoryLike | None, voxel_m: float
) -> Problem:
    if isinstance(voxel_m, bool) or not (isinstance(voxel_m, Real) and 0.05 <= voxel_m <= 10):
        raise Error(f"voxel_m is {voxel_m!r:.60}. Give 0.05 to 10 metres.")
    if isinstance(trajectory, str | os.PathLike):
        trajectory = io.load_trajectory(trajectory)
    if not isinstance(trajectory, Trajectory | None):
        raise Error(f"trajectory is {trajectory!r:.60}. Give a path or rig.Trajectory(times, poses).")
    cell_m, moving = float(voxel_m) / 2, trajectory is not None
    source = _as_cloud(source, "source", moving, cell_m)
    target = _as_cloud(target, "target", moving, cell_m)
    if trajectory is None:
        return Problem(source, target, motion.at_rest(), cell_m)
    firsts, lasts = zip(_span(source, "source", trajectory), _span(target, "target", trajectory), strict=True)
    segmented = motion.segment_trajectory(trajectory, min(firsts) - _MARGIN_S, max(lasts) + _MARGIN_S)
    far_m, reach_m = abs(segmented.segments[:, 6:9]).max(), (REACH_CELLS - _MAX_RANGE_CELLS) * cell_m
    if far_m > reach_m:
        raise Error(
            f"The drive goes {far_m:,.0f} m from its middle, and the map reaches {reach_m:,.0f} m. Give the "
            "trajectory in metres, or use a shorter part of the drive."
        )
    return Problem(source, target, segmented, cell_m)
