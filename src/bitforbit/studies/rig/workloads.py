"""What the study solves, and at which sizes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig import Cloud, Trajectory
from bitforbit.studies.rig import scenes

PUBLISHED, SMALL_GICP = "published design", "small_gicp"
OFFSET_S = 0.0237  # No step of the published search lands on it.
_COPY_SPACING_S, _COPY_SPACING_M = 20.0, 120.0

# T_top_side of the car's LiDARs, from coarse-to-fine GICP. There is no survey.
CAR_MOUNTS = {
    "left": scenes.transform((-4.22, 45.08, 91.85), (0.011, 0.572, -0.404)),
    "right": scenes.transform((-0.54, 45.83, -86.14), (-0.030, -0.561, -0.427)),
}
CAR_CREDIT = "PJLab-ADG/SensorsCalibration, Apache-2.0"


class Deviation(NamedTuple):
    """How far an answer is from the truth, or may be."""

    degrees: float
    metres: float
    seconds: float = 0.0

    def over(self, bound: "Deviation") -> float:
        """The greatest ratio to the bound, so at most 1 within it."""
        ratios = [error / limit for error, limit in zip(self, bound, strict=True) if limit]
        return float(np.nan_to_num(ratios, nan=np.inf).max())

    def __str__(self) -> str:
        clock = f", {1e3 * self.seconds:.2g} ms" if self.seconds else ""
        return f"{self.degrees:.2g} deg, {1e3 * self.metres:.3g} mm{clock}"


CAR_BOUND = Deviation(0.5, 0.05)
PLANTED_BOUND, _PLANTED_POINTS = Deviation(0.02, 0.002, 0.0002), 200_000


def planted_bound(points: int) -> Deviation:
    """Noise averages out less over fewer points."""
    return Deviation(*(limit * max(1, _PLANTED_POINTS / points) ** 0.5 for limit in PLANTED_BOUND))


def deviation(scene: scenes.Planted, transform: np.ndarray, offset_s: float = 0.0) -> Deviation:
    if not np.isfinite(transform).all():
        return Deviation(np.inf, np.inf)
    return Deviation(*scenes.errors(transform, scene.transform), abs(offset_s - scene.offset_s))


@dataclass(frozen=True)
class Sizes:
    audited_points: int  # of each cloud, here and below
    census_points: int
    timed_points: int
    timed_rounds: int
    pair_points: tuple[int, ...]
    pair_draws: int
    pair_rounds: int
    drive_points: int
    drive_copies: tuple[int, ...]
    every_case: int = 1  # of the corpus


FULL = Sizes(12_007, 48_000, 960_000, 3, (6_200, 50_000, 200_000), 4, 12, 250_000, (1, 4, 16, 40))
QUICK = Sizes(12_007, 48_000, 48_000, 2, (20_000,), 2, 8, 100_000, (1, 4), 7)


def moving(points: int, seed: int) -> scenes.Planted:
    return scenes.planted(points, seed, offset_s=OFFSET_S)


def longer(scene: scenes.Planted, copies: int) -> scenes.Planted:
    """The same drive again and again, each time in a yard further on, so the map grows with the points."""
    assert scene.trajectory is not None

    def later(times: np.ndarray | None) -> np.ndarray:
        return np.add.outer(_COPY_SPACING_S * np.arange(copies), np.asarray(times)).reshape(-1)

    poses = np.tile(scene.trajectory.poses, (copies, 1, 1, 1))
    poses[:, :, 0, 3] += _COPY_SPACING_M * np.arange(copies)[:, None]
    clouds = scene.source, scene.target
    source, target = (Cloud(np.tile(cloud.points, (copies, 1)), later(cloud.times)) for cloud in clouds)
    trajectory = Trajectory(later(scene.trajectory.times), poses.reshape(-1, 4, 4))
    return scenes.Planted(source, target, trajectory, scene.transform, scene.offset_s)


def car(folder: Path) -> dict[str, scenes.Planted]:
    """Each side's sweep against the top's, without the points that mark missing returns."""
    from bitforbit.rig import io

    def sweep(name: str) -> Cloud:
        if not (path := folder / f"{name}.pcd").is_file():
            raise Error(f"There is no {path}. Name the folder of the car's top.pcd, left.pcd and right.pcd.")
        points = io.load_cloud(path).points
        return Cloud(points[np.isfinite(points).all(1) & points.any(1)])

    top = sweep("top")
    return {side: scenes.Planted(top, sweep(side), None, mount, 0.0) for side, mount in CAR_MOUNTS.items()}
