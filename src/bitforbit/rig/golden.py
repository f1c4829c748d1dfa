"""A synthetic room scanned in exactly rounded operations, so that its digests hold on any machine."""

from typing import Any

import numpy as np

from bitforbit.core.golden import uniform
from bitforbit.rig._calibrate import calibrate
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory

SIZE = np.array([[9.1], [6.3], [3.2]])
OFFSET_S = 0.015625


def _pose(x: Any, y: Any, z: Any, translation: Any) -> np.ndarray:
    """Build (4, 4, ...) transforms from Cayley parameters, which need no trigonometry."""
    rotation = [
        [1 + x * x - y * y - z * z, 2 * (x * y - z), 2 * (x * z + y)],
        [2 * (x * y + z), 1 - x * x + y * y - z * z, 2 * (y * z - x)],
        [2 * (x * z - y), 2 * (y * z + x), 1 - x * x - y * y + z * z],
    ]
    out = np.zeros((4, 4, *np.shape(x)))
    out[:3, :3], out[:3, 3], out[3, 3] = np.array(rotation) / (1 + x * x + y * y + z * z), translation, 1
    return out


def _to_frame(pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    relative = [points[axis] - pose[axis, 3] for axis in range(3)]
    return np.array(
        [
            pose[0, column] * relative[0] + pose[1, column] * relative[1] + pose[2, column] * relative[2]
            for column in range(3)
        ]
    )


MOUNT = _pose(0.03, -0.1, 0.2, [0.4, -0.2, 0.1])
NEAR, FAR = _pose(0.04, -0.09, 0.21, [0.45, -0.25, 0.05]), _pose(0.03, 0.25, 0.25, [0.2, 0.0, 0.0])


def scanned(
    count: int, moving: bool, faces: int = 6, dtype: Any = np.float32
) -> tuple[Cloud, Cloud, Trajectory | None]:
    """Return a synthetic source, target and trajectory. With four faces the room is a corridor along x."""
    times = np.arange(-16, 145) / 32
    t = (times / 2 - 1) * moving
    translation = [4.4 + 2 * t * t * t - t, 3.0 + t * t, 1.5 + 0.1 * t]
    poses, clouds = _pose(0.05 * t * t, 0.1 * t * t * t, t * t * t - 0.6 * t, translation), []
    for sensor in (0, 1):
        draws = np.array([uniform(count, 8 * sensor + stream) for stream in range(7)])
        face, points = 5 - (draws[6] * faces).astype(int), draws[:3] * SIZE
        points[face // 2, np.arange(count)] = face % 2 * SIZE[face // 2, 0]
        nodes = 16 + np.arange(count) * 128 // count
        points = _to_frame(poses[:, :, nodes], points + 0.03 * (draws[3:6] - 0.5))
        points = _to_frame(MOUNT, points) if sensor else points
        clouds.append(Cloud(points.T.astype(dtype), times[nodes] - sensor * OFFSET_S))
    return clouds[0], clouds[1], Trajectory(times, poses.transpose(2, 0, 1)) if moving else None


def check(device: str) -> dict[str, bool]:
    """Whether a moving rig gets the reference's digest on this device."""
    return {"a moving rig": calibrate(*scanned(3_001, True), FAR, device).digest == "fa9f1eef11690e1f"}
