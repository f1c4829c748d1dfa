"""A synthetic room scanned in exactly rounded operations, so that its digests hold on any machine."""

from typing import Any

import numpy as np

from bitforbit.core.golden import uniform
from bitforbit.rig._calibrate import calibrate
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory

SIZE = np.array([[9.1], [6.3], [3.2]])
OFFSET_S = 0.015625


def _pose(x: Any, y: Any, z: Any, place: Any) -> np.ndarray:
    """(4, 4, ...), by Cayley's formula."""
    turn = [
        [1 + x * x - y * y - z * z, 2 * (x * y - z), 2 * (x * z + y)],
        [2 * (x * y + z), 1 - x * x + y * y - z * z, 2 * (y * z - x)],
        [2 * (x * z - y), 2 * (y * z + x), 1 - x * x - y * y + z * z],
    ]
    out = np.zeros((4, 4, *np.shape(x)))
    out[:3, :3], out[:3, 3], out[3, 3] = np.array(turn) / (1 + x * x + y * y + z * z), place, 1
    return out


def _into(pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    way = [points[axis] - pose[axis, 3] for axis in range(3)]
    return np.array([pose[0, at] * way[0] + pose[1, at] * way[1] + pose[2, at] * way[2] for at in range(3)])


MOUNT = _pose(0.03, -0.1, 0.2, [0.4, -0.2, 0.1])
NEAR, FAR = _pose(0.04, -0.09, 0.21, [0.45, -0.25, 0.05]), _pose(0.03, 0.25, 0.25, [0.2, 0.0, 0.0])


def scanned(
    count: int, moving: bool, faces: int = 6, dtype: Any = np.float32
) -> tuple[Cloud, Cloud, Trajectory | None]:
    """A source, a target and a trajectory. With four faces it is a corridor along x."""
    times = np.arange(-16, 145) / 32
    t = (times / 2 - 1) * moving
    place = [4.4 + 2 * t * t * t - t, 3.0 + t * t, 1.5 + 0.1 * t]
    poses, clouds = _pose(0.05 * t * t, 0.1 * t * t * t, t * t * t - 0.6 * t, place), []
    for sensor in (0, 1):
        draws = np.array([uniform(count, 8 * sensor + each) for each in range(7)])
        face, points = 5 - (draws[6] * faces).astype(int), draws[:3] * SIZE
        points[face // 2, np.arange(count)] = face % 2 * SIZE[face // 2, 0]
        nodes = 16 + np.arange(count) * 128 // count
        points = _into(poses[:, :, nodes], points + 0.03 * (draws[3:6] - 0.5))
        points = _into(MOUNT, points) if sensor else points
        clouds.append(Cloud(points.T.astype(dtype), times[nodes] - sensor * OFFSET_S))
    return clouds[0], clouds[1], Trajectory(times, poses.transpose(2, 0, 1)) if moving else None


def check(device: str) -> dict[str, bool]:
    """Whether a moving rig gets the reference's digest on this device."""
    return {"a moving rig": calibrate(*scanned(3_001, True), FAR, device).digest == "4675c5313eb869a0"}
