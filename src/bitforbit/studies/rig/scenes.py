"""Synthetic scans of a synthetic world, with a planted mount and clock offset.

They are made with SciPy's rotations and share no code with the solver. Their last bits are not portable.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation, Slerp

from bitforbit.rig import Cloud, Trajectory

__all__ = ["Planted", "errors", "planted", "transform"]

_RANGE_M = 40.0
_CHUNK = 1 << 15
Motion = Callable[[np.ndarray], tuple[Rotation, np.ndarray]]


def transform(roll_pitch_yaw_deg: ArrayLike, translation_m: ArrayLike) -> np.ndarray:
    """Build a rigid transform from angles and a translation.

    Args:
        roll_pitch_yaw_deg: Rotations about the fixed x, y and z axes, in that order, in degrees.
        translation_m: x, y and z in metres.

    Returns:
        The 4 x 4 matrix.

    Examples:
        >>> from bitforbit.studies.rig import scenes
        >>> scenes.transform((0, 0, 90), (1, 2, 3))[:3, 3]
        array([1., 2., 3.])
    """
    out = np.eye(4)
    out[:3, :3] = Rotation.from_euler("xyz", roll_pitch_yaw_deg, degrees=True).as_matrix()
    out[:3, 3] = translation_m
    return out


def errors(found: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Measure how far one rigid transform is from another.

    Args:
        found: A 4 x 4 transform.
        truth: The 4 x 4 transform to compare it with.

    Returns:
        The angle between them in degrees, and the distance in metres.

    Examples:
        >>> from bitforbit.studies.rig import scenes
        >>> moved = scenes.transform((0, 0, 0), (0, 3, 4))
        >>> scenes.errors(moved, scenes.transform((0, 0, 0), (0, 0, 0)))
        (0.0, 5.0)
    """
    rotation = Rotation.from_matrix(found[:3, :3] @ truth[:3, :3].T)
    return float(np.degrees(rotation.magnitude())), float(np.linalg.norm(found[:3, 3] - truth[:3, 3]))


MOUNT = transform((3.0, 12.0, 35.0), (0.6, -0.4, -0.3))


@dataclass(frozen=True)
class Planted:
    """Two synthetic clouds, with the answer that a calibration should find.

    Attributes:
        source: The cloud of the sensor whose trajectory is known.
        target: The cloud of the sensor to calibrate.
        trajectory: The source's poses over time; None for a rig at rest.
        transform: The true T_source_target, 4 x 4.
        offset_s: The true clock offset: the seconds to add to the target's times.
    """

    source: Cloud
    target: Cloud
    trajectory: Trajectory | None
    transform: np.ndarray
    offset_s: float

    def guess(self, degrees: float = 2.0, metres: float = 0.1, seed: int = 0) -> np.ndarray:
        """Make a starting guess: the true transform, turned and moved in seeded directions.

        Args:
            degrees: The angle of the guess from the truth.
            metres: Its distance from the truth.
            seed: Chooses the axis and the direction.

        Returns:
            A 4 x 4 transform.
        """
        axis, direction = (v / np.linalg.norm(v) for v in np.random.default_rng(seed).normal(size=(2, 3)))
        out = self.transform.copy()
        out[:3, :3] = Rotation.from_rotvec(np.radians(degrees) * axis).as_matrix() @ out[:3, :3]
        out[:3, 3] += metres * direction
        return out


def weaving(t: np.ndarray) -> tuple[Rotation, np.ndarray]:
    """A small vehicle that swerves, sways and changes speed, at up to 4 m/s and 1.3 rad/s."""
    angles = [0.06 * np.sin(2.3 * t), 0.05 * np.sin(1.7 * t + 1), 0.3 * t + 0.8 * np.sin(1.25 * t)]
    position = [5 * np.sin(0.7 * t), 2.5 * np.sin(1.1 * t + 0.5), 0.1 * np.sin(1.9 * t)]
    return Rotation.from_euler("xyz", np.stack(angles, 1)), np.stack(position, 1)


def circling(t: np.ndarray) -> tuple[Rotation, np.ndarray]:
    """A constant twist: 2 m/s round a circle of 4 m."""
    position = np.stack([4 * np.sin(t / 2), -4 * np.cos(t / 2), 0 * t], 1)
    return Rotation.from_euler("z", t[:, None] / 2), position


def parked(t: np.ndarray) -> tuple[Rotation, np.ndarray]:
    return Rotation.identity(len(t)), np.zeros((len(t), 3))


def sampled(motion: Motion, duration_s: float = 10.0, hz: float = 100.0) -> Trajectory:
    times = np.arange(-hz / 2, (duration_s + 0.5) * hz + 1) / hz
    rotations, positions = motion(times)
    poses = np.tile(np.eye(4), (len(times), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations.as_matrix(), positions
    return Trajectory(times, poses)


def _followed(trajectory: Trajectory) -> Motion:
    slerp = Slerp(trajectory.times, Rotation.from_matrix(trajectory.poses[:, :3, :3]))
    positions = trajectory.poses[:, :3, 3].T
    return lambda t: (slerp(t), np.stack([np.interp(t, trajectory.times, axis) for axis in positions], 1))


def _boxes(world: str, path: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows of a centre, half sizes and a heading. The first is the ground."""
    middle, floor = path.mean(0), path[:, 2].min() - 1.8
    boxes = [[*middle[:2], floor - 1, 1e4, 1e4, 1, 0]]
    if world == "corridor":
        boxes += [[middle[0], middle[1] + side, floor, 1e4, 1, 4, 0] for side in (-2.7, 3.1)]
    if world == "yard":
        low, high = path[:, :2].min(0) - 16, path[:, :2].max(0) + 16
        for _ in range(int(np.prod(high - low) / 30)):
            centre, half = rng.uniform(low, high), rng.uniform((1, 1, 1.5), (4, 4, 8))
            apart = all(np.hypot(*(centre - box[:2])) > 5 for box in boxes[1:])
            if apart and 2.5 < np.hypot(*(path[:, :2] - centre).T).min() - np.hypot(*half[:2]) < 14:
                boxes.append([*centre, floor, *half, rng.uniform(0, np.pi)])
    return np.array(boxes)


def _ranges(origins: np.ndarray, rays: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    nearest = np.full(len(rays), np.inf)
    for box in boxes:
        rotation = Rotation.from_euler("z", box[6]).as_matrix().T
        start, direction, half = rotation @ (origins - box[:3]).T, rotation @ rays.T, box[3:6, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            first, second = (-half - start) / direction, (half - start) / direction
        enter, leave = np.minimum(first, second).max(0), np.maximum(first, second).min(0)
        nearest = np.where((enter > 0) & (enter < leave) & (enter < nearest), enter, nearest)
    return nearest


def planted(
    points: int = 200_000,
    seed: int = 0,
    *,
    trajectory: Trajectory | None = None,
    at_rest: bool = False,
    world: str = "yard",
    mount: np.ndarray = MOUNT,
    offset_s: float = 0.025,
    noise_m: float = 0.01,
    range_noise_m: float = 0.0,
    outliers: float = 0.0,
    rings: int = 0,
) -> Planted:
    """Scan a synthetic world with two LiDARs, whose mount and clock offset are known.

    Args:
        points: The number of points in each cloud.
        seed: Seeds the rays and the noise. The world is the same for every seed.
        trajectory: The source's poses. If left out, a small vehicle weaves for 10 s.
        at_rest: Whether the rig stands still. The clouds then have no times, and there is no offset.
        world: `"yard"`, which has buildings, `"corridor"` or a bare `"floor"`.
        mount: The true T_source_target, 4 x 4.
        offset_s: The true clock offset: the seconds to add to the target's times.
        noise_m: The standard deviation of the noise on each coordinate, in metres.
        range_noise_m: The standard deviation of further noise along each ray, in metres.
        outliers: The share of early returns, in both clouds.
        rings: The number of elevations from 30 degrees below the horizon to 15 above; 0 allows any.

    Returns:
        The clouds and the trajectory, with the planted answer.

    Examples:
        >>> from bitforbit.studies.rig import scenes
        >>> scene = scenes.planted(2000, seed=1)
        >>> len(scene.target), scene.offset_s
        (2000, 0.025)
    """
    rng, offset_s = np.random.default_rng(seed), 0.0 if at_rest else offset_s
    motion = parked if at_rest else weaving if trajectory is None else _followed(trajectory)
    trajectory = trajectory or sampled(motion)
    boxes = _boxes(world, trajectory.poses[:, :3, 3], np.random.default_rng(0))
    span = trajectory.times[0] + 0.5, trajectory.times[-1] - 0.5

    def shots(sensor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        times, around = rng.uniform(*span, _CHUNK), rng.uniform(0, 2 * np.pi, _CHUNK)
        up = np.radians(-30 + 45 * (rng.integers(0, rings, _CHUNK) / rings if rings else rng.random(_CHUNK)))
        rays = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], 1)
        rotations, positions = motion(times)
        origins = positions + rotations.apply(sensor[:3, 3])
        ranges = _ranges(origins, rotations.apply(rays @ sensor[:3, :3].T), boxes)
        hit = ranges < _RANGE_M
        ranges = (ranges * np.where(rng.random(_CHUNK) < outliers, rng.uniform(0.1, 1, _CHUNK), 1))[hit]
        ranges += rng.normal(0, range_noise_m, len(ranges)) if range_noise_m else 0
        xyz = rays[hit] * ranges[:, None] + rng.normal(0, noise_m, (len(ranges), 3))
        return xyz.astype(np.float32), times[hit]

    def scan(sensor: np.ndarray, late_s: float) -> Cloud:
        chunks, count = [], 0
        while count < points:
            chunks.append(shots(sensor))
            count += len(chunks[-1][1])
        xyz, times = (np.concatenate(arrays)[:points] for arrays in zip(*chunks, strict=True))
        order = np.argsort(times)
        return Cloud(xyz[order], None if at_rest else times[order] - late_s)

    source, target = scan(np.eye(4), 0.0), scan(mount, offset_s)
    return Planted(source, target, None if at_rest else trajectory, mount, offset_s)
