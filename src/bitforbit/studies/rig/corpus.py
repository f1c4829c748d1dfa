"""Calibration cases with known answers, made from real public scans.

A *recording* is two real sweeps with a reference mount, or one sweep that is dealt to two sensors, whose
mount is then exact. Its cases crop the clouds, move both frames, and so the grids, and start from guesses
that are near, rough, wrong or missing.
"""

import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from bitforbit import rig
from bitforbit.studies.rig.scenes import Planted, transform
from bitforbit.studies.rig.workloads import CAR_MOUNTS, Deviation

_NEBULA, _OPENCALIB = "nebula/**/decoder_ground_truth/", "SensorsCalibration/"
_CAR, _CAMERA = f"{_OPENCALIB}lidar2lidar/auto_calib/data/", f"{_OPENCALIB}lidar2camera/"
_BOARDS = f"{_CAMERA}joint_calib/tool/LidarCircleDetect/data/2022-01-18-15-25-"
_MANUAL, _FACTORY = f"{_OPENCALIB}lidar2lidar/manual_calib/data/", f"{_OPENCALIB}factory_calib/data/pcds/"
CREDIT = "PJLab-ADG/SensorsCalibration and tier4/nebula (Apache-2.0), and koide3/small_gicp (MIT)"

# No real pair has a survey. Their mounts come from small_gicp, whose answers for the car's two mounts scatter
# by this much between its three scenes.
_BY_GICP, _EXACT = Deviation(0.12, 0.015), Deviation(0.0, 0.0)


class Recording(NamedTuple):
    name: str
    held_out: bool  # No threshold was chosen on its cases.
    source: str  # a pattern below the folder of the repositories
    target: str | None = None  # None deals the source's sweep to both sensors.
    mount: np.ndarray = np.eye(4)
    doubt: Deviation = _EXACT  # one standard deviation of that mount, along and about each axis


def _car(scene: str, side: str, held_out: bool, mount: np.ndarray) -> Recording:
    files = (f"{_CAR}{scene}/{sensor}*.pcd" for sensor in ("top", side))
    return Recording(f"car {scene} {side}", held_out, next(files), next(files), mount, _BY_GICP)


RECORDINGS = (
    _car("0001", "left", False, CAR_MOUNTS["left"]),
    _car("0001", "right", False, CAR_MOUNTS["right"]),
    _car("0002", "left", True, transform((-4.23, 45.18, 92.19), (-0.002, 0.571, -0.398))),
    _car("0002", "right", True, transform((-0.51, 45.82, -86.48), (-0.035, -0.534, -0.432))),
    _car("0003", "left", False, transform((-4.24, 45.16, 92.12), (0.003, 0.570, -0.400))),
    _car("0003", "right", False, transform((-0.59, 45.81, -86.40), (-0.050, -0.580, -0.433))),
    Recording(
        "Pandar64 and QT", False, f"{_MANUAL}p64.pcd", f"{_MANUAL}qt.pcd",
        transform((-27.47, 27.96, -55.09), (2.495, -0.113, -1.099)), _BY_GICP,
    ),
    Recording(
        "two places", True, "small_gicp/data/target.ply", "small_gicp/data/source.ply",
        transform((0.13, -0.10, -0.70), (0.489, 0.121, -0.025)), _BY_GICP,
    ),
    Recording("factory", False, f"{_FACTORY}1.pcd", f"{_FACTORY}20.pcd"),
    Recording("boards", True, f"{_BOARDS}03-449.pcd", f"{_BOARDS}04-349.pcd"),
    Recording("street 1", False, f"{_CAMERA}auto_calib_v2.0/data/ours/1/calib.pcd"),
    Recording("street 2", True, f"{_CAMERA}auto_calib_v2.0/data/ours/2/calib.pcd"),
    Recording("street 3", False, f"{_CAMERA}auto_calib_v2.0/data/ours/3/calib.pcd"),
    Recording("junction", False, f"{_CAMERA}manual_calib/data/0.pcd"),
    Recording("square", True, f"{_OPENCALIB}lidar2imu/auto_calib/data/top_center_lidar/*-468.pcd"),
    Recording("Pandar40P", False, f"{_NEBULA}40p/*.pcd"),
    Recording("Pandar64", True, f"{_NEBULA}64/*.pcd"),
    Recording("AT128", False, f"{_NEBULA}at128/*.pcd"),
    Recording("OT128", False, f"{_NEBULA}ot128/*.pcd"),
    Recording("QT128", True, f"{_NEBULA}qt128/*.pcd"),
    Recording("QT64", False, f"{_NEBULA}qt64/*.pcd"),
    Recording("XT16", True, f"{_NEBULA}xt16/*.pcd"),
    Recording("XT32", False, f"{_NEBULA}xt32/*.pcd"),
    Recording("XT32M", False, f"{_NEBULA}xt32m/*.pcd"),
    Recording("VLP-16", False, f"{_NEBULA}vlp16/*.pcd"),
    Recording("VLP-32", False, f"{_NEBULA}vlp32/*.pcd"),
    Recording("VLS-128", False, f"{_NEBULA}vls128/*.pcd"),
)  # fmt: skip

CROPS = ("whole", "half", "wedge", "band")
GUESSES = {"near": (2, 0.1), "rough": (20, 0.5), "far": (45, 1.0), "wrong": (135, 0.5), "none": None}


class Case(NamedTuple):
    name: str
    recording: Recording
    scene: Planted
    guess: np.ndarray | None


def files(folder: Path, recording: Recording) -> list[Path]:
    """The recording's files, or none if one is missing."""
    patterns = filter(None, (recording.source, recording.target))
    found = [min(folder.glob(pattern), default=None) for pattern in patterns]
    return [] if None in found else [path for path in found if path]


def _dealt(points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Deal a sweep at random, or by bands of elevation or azimuth, so that the sensors share no beam."""
    x, y, z = points.T
    ways = (
        rng.random(len(x)) * 2,
        np.degrees(np.arctan2(z, np.hypot(x, y))) / 1.3,
        np.degrees(np.arctan2(y, x)),
    )
    first = np.floor(ways[rng.integers(3)]) % 2 == 0
    return points[first], points[~first]


def _cropped(source: np.ndarray, target: np.ndarray, crop: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Crop clouds that are in one frame, about a direction in which the target has points."""
    ahead = target[rng.integers(len(target))]
    turns = [np.abs(np.angle((p[:, 0] + 1j * p[:, 1]) / complex(*ahead[:2]))) for p in (source, target)]
    if crop == "half":
        return [source, target[turns[1] < np.pi / 2]]
    if crop == "wedge":  # Each sensor also sees much that the other does not.
        return [source[turns[0] < np.pi / 3 + 0.5], target[turns[1] > 0.25]]
    if crop == "band":  # The upper part against the lower.
        low, high = np.quantile(target[:, 2], [0.5, 0.9])
        return [source[source[:, 2] > low], target[target[:, 2] < high]]
    return [source, target]


def _moved(points: np.ndarray, by: np.ndarray) -> np.ndarray:
    return points @ by[:3, :3].T + by[:3, 3]


def cases(recording: Recording, paths: list[Path], seed: int = 0) -> Iterator[Case]:
    """Yield a case for each crop and each kind of guess."""
    sweeps = [rig.load_cloud(path, times=False).points.astype(np.float64) for path in paths]
    for number, (crop, kind) in enumerate(itertools.product(CROPS, GUESSES)):
        rng = np.random.default_rng([seed, zlib.crc32(recording.name.encode()), number])
        pair = (sweeps[0], _moved(sweeps[1], recording.mount)) if recording.target else _dealt(sweeps[0], rng)
        frames = [transform((0, 0, rng.uniform(-180, 180)), rng.uniform(-0.15, 0.15, 3)), np.eye(4)]
        frames[1][:3, :3] = Rotation.from_quat(rng.normal(size=4)).as_matrix()
        frames[1][:3, 3] = rng.uniform(-0.15, 0.15, 3)
        frames[1] = frames[1] @ np.linalg.inv(recording.mount)
        clouds = zip(_cropped(pair[0], pair[1], crop, rng), frames, strict=True)
        source, target = (rig.Cloud(_moved(*each).astype(np.float32)) for each in clouds)
        scene = Planted(source, target, None, frames[0] @ np.linalg.inv(frames[1]), 0.0)
        guess = scene.guess(*off, int(rng.integers(2**31))) if (off := GUESSES[kind]) else None
        yield Case(f"{recording.name}, {crop}, {kind}", recording, scene, guess)
