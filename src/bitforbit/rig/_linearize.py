"""The solver's linearisation on its own, for points whose planes and poses are known."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.rig.backends import motion
from bitforbit.rig.backends.base import backend
from bitforbit.rig.backends.constants import RESIDUAL
from bitforbit.rig.geometry import se3
from bitforbit.rig.geometry.cloud import numbers, seconds
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.solver.normal_equations import normal_equations


@dataclass(frozen=True, eq=False, repr=False)
class Linearization:
    """Columns are a translation (3) and a rotation (3) on the left of the transform, then the offset."""

    residuals: np.ndarray  # (n,)
    jacobian: np.ndarray  # (n, 7)
    hessian: np.ndarray  # J^T J
    gradient: np.ndarray  # J^T r
    device: str

    def __repr__(self) -> str:
        return f"<Linearization of {len(self.residuals):,} points on {self.device}>"


class Poses(NamedTuple):
    poses: np.ndarray  # (n, 7): translation, then a quaternion x, y, z, w
    velocities: np.ndarray  # (n, 3), along the world's axes
    rates: np.ndarray  # (n, 3), along the sensor's


def interpolate(trajectory: Trajectory, times: Any) -> Poses:
    """The source's poses and their rates of change, linear in place and slerp in attitude."""
    times = seconds(times, "times").reshape(-1)
    with pool.default_float_mode():
        moves = motion.along(trajectory, -np.inf, np.inf)
        poses, covered = moves.poses(times - moves.epoch_s)
    if not covered.all():
        raise Error(f"{trajectory} has no pose at {times[np.argmin(covered)]:.3f} s. Leave that time out.")
    poses[:3] += moves.origin[:, None]
    segments = moves.at(times - moves.epoch_s)
    return Poses(poses.T.copy(), segments[9:12].T.copy(), segments[12:15].T.copy())


def linearize(
    points: Any,
    plane_points: Any,
    normals: Any,
    poses: Any,
    sqrt_weights: Any,
    transform: Any = None,
    *,
    velocities: Any = None,
    rates: Any = None,
    device: str = "auto",
    threads: int | None = None,
) -> Linearization:
    """Of `sqrt_weights * normals . (poses * transform * points - plane_points)`, a row for each point.

    `poses`, `velocities` and `rates` are as `interpolate` gives them. Without the last two the offset's
    column is zero.
    """
    where, threads = devices.resolve(device), pool.thread_count(threads)
    mount = np.eye(4) if transform is None else se3.rigid(transform, "transform")
    points = numbers(points, "points")
    still = np.zeros((*points.shape[:1], 3))
    given = {
        "points": (points, 3),
        "plane_points": (plane_points, 3),
        "normals": (normals, 3),
        "poses": (poses, 7),
        "sqrt_weights": (sqrt_weights,),
        "velocities": (still if velocities is None else velocities, 3),
        "rates": (still if rates is None else rates, 3),
    }
    columns = []
    for name, (value, *width) in given.items():
        columns.append(array := numbers(value, name))
        if array.shape != (shape := (*points.shape[:1], *width)) or not array.ndim:
            raise Error(
                f"{name} has shape {array.shape}. Give an array of shape {shape}, a row for each point."
            )
        if not np.isfinite(array).all():
            raise Error(f"{name} holds NaN or infinity. Leave those points out.")
    rows = np.column_stack(columns)
    turns = list(rows[:, 12:16].T)
    if (abs(se3.dot(turns, turns) - 1) > 0.01).any():
        raise Error("poses holds a quaternion that is not of unit length. Give x, y, z, then qx, qy, qz, qw.")
    with pool.default_float_mode():
        out, sums = backend(where).linearize(mount[:3].ravel().copy(), rows, where, threads)
    return Linearization(out[:, RESIDUAL], out[:, :RESIDUAL], *normal_equations(sums), where.name)
