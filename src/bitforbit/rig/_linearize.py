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
from bitforbit.rig.geometry.cloud import as_array, as_seconds
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.solver.normal_equations import normal_equations


@dataclass(frozen=True, eq=False, repr=False)
class Linearization:
    """Point-to-plane residuals, their Jacobian and the normal equations.

    The seven columns are a translation (3, metres) and a rotation (3, radians) applied on the left of the
    transform, then the clock offset (seconds).

    Attributes:
        residuals: (n,) weighted distances r from the planes, in metres.
        jacobian: (n, 7), J.
        hessian: (7, 7), J^T J.
        gradient: (7,), J^T r.
        device: Where it was computed.
    """

    residuals: np.ndarray
    jacobian: np.ndarray
    hessian: np.ndarray
    gradient: np.ndarray
    device: str

    def __repr__(self) -> str:
        return f"<Linearization of {len(self.residuals):,} points on {self.device}>"


class Poses(NamedTuple):
    """Interpolated poses and their rates of change, in the form that `linearize` takes.

    Attributes:
        poses: (n, 7): a translation in metres, then a quaternion x, y, z, w.
        velocities: (n, 3) in metres a second, along the world's axes.
        rates: (n, 3) angular velocities in radians a second, along the sensor's axes.
    """

    poses: np.ndarray
    velocities: np.ndarray
    rates: np.ndarray


def interpolate(trajectory: Trajectory, times: Any) -> Poses:
    """Interpolate the source's poses: linearly in position, and by slerp in attitude.

    Args:
        trajectory: The poses to interpolate. Its mount, if it has one, is applied.
        times: (n,) times in seconds, on the trajectory's clock.

    Returns:
        The named tuple `(poses, velocities, rates)`: (n, 7) of translation and quaternion x, y, z, w; (n, 3)
        along the world's axes in m/s; and (n, 3) along the sensor's axes in rad/s.

    Raises:
        Error: A time lies outside the trajectory, or in a gap between its poses.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import rig
        >>> poses = np.stack([np.eye(4), np.eye(4)])
        >>> poses[1, 0, 3] = 2.0
        >>> rig.interpolate(rig.Trajectory([0.0, 0.5], poses), [0.125]).poses.tolist()
        [[0.5, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]]
    """
    times = as_seconds(times, "times").reshape(-1)
    with pool.default_float_mode():
        segmented = motion.segment_trajectory(trajectory, -np.inf, np.inf)
        poses, covered = segmented.poses(times - segmented.epoch_s)
    if not covered.all():
        raise Error(f"{trajectory} has no pose at {times[np.argmin(covered)]:.3f} s. Leave that time out.")
    poses[:3] += segmented.origin[:, None]
    segments = segmented.at(times - segmented.epoch_s)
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
    """Compute point-to-plane residuals, their Jacobian and the normal equations, for known matches.

    The residual of each point is `sqrt_weights * normals . (poses * transform * points - plane_points)`.

    Args:
        points: (n, 3) target points in their sensor's frame, in metres.
        plane_points: (n, 3): a point of each one's plane, in the world, in metres.
        normals: (n, 3): the planes' normals, in the world.
        poses: (n, 7): the source's pose at each point's time, as `interpolate` gives it.
        sqrt_weights: (n,) square roots of the weights.
        transform: The 4 x 4 T_source_target; the identity if left out.
        velocities: (n, 3) in m/s, as `interpolate` gives them; zero if left out.
        rates: (n, 3) in rad/s, likewise. Without both, the offset's column is zero.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference". All give the same bits.
        threads: The most CPU threads to use; all if left out.

    Returns:
        The residuals, the (n, 7) Jacobian, J^T J and J^T r.

    Raises:
        Error: An array has the wrong shape or is not finite, or a quaternion is not of unit length.

    Examples:
        >>> from bitforbit import rig
        >>> identity = [0, 0, 0, 0, 0, 0, 1]
        >>> above_floor = rig.linearize([[0, 0, 2]], [[0, 0, 0]], [[0, 0, 1]], [identity], [1])
        >>> above_floor.residuals.tolist()
        [2.0]
    """
    resolved, threads = devices.resolve(device), pool.thread_count(threads)
    extrinsic = np.eye(4) if transform is None else se3.rigid(transform, "transform")
    points = as_array(points, "points")
    zeros = np.zeros((*points.shape[:1], 3))
    arguments = {
        "points": (points, 3),
        "plane_points": (plane_points, 3),
        "normals": (normals, 3),
        "poses": (poses, 7),
        "sqrt_weights": (sqrt_weights,),
        "velocities": (zeros if velocities is None else velocities, 3),
        "rates": (zeros if rates is None else rates, 3),
    }
    columns = []
    for name, (value, *width) in arguments.items():
        columns.append(array := as_array(value, name))
        if array.shape != (shape := (*points.shape[:1], *width)) or not array.ndim:
            raise Error(
                f"{name} has shape {array.shape}. Give an array of shape {shape}, a row for each point."
            )
        if not np.isfinite(array).all():
            raise Error(f"{name} holds NaN or infinity. Leave those points out.")
    rows = np.column_stack(columns)
    quaternions = list(rows[:, 12:16].T)
    if (abs(se3.dot(quaternions, quaternions) - 1) > 0.01).any():
        raise Error("poses holds a quaternion that is not of unit length. Give x, y, z, then qx, qy, qz, qw.")
    with pool.default_float_mode():
        table, sums = backend(resolved).linearize(extrinsic[:3].ravel().copy(), rows, resolved, threads)
    return Linearization(table[:, RESIDUAL], table[:, :RESIDUAL], *normal_equations(sums), resolved.name)
