"""What a calibration gives."""

import hashlib
import os
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitforbit.rig.geometry import se3

# Roll, pitch and yaw are here small turns about the source's x, y and z axes, through the target's origin.
PARAMETERS = ("x", "y", "z", "roll", "pitch", "yaw", "offset")


class Deviations(NamedTuple):
    """One standard deviation of each parameter; infinite where the data leaves it free."""

    x_m: float
    y_m: float
    z_m: float
    roll_deg: float
    pitch_deg: float
    yaw_deg: float
    offset_s: float | None  # None for a rig at rest


@dataclass(frozen=True)
class Residuals:
    """The distances of some target points from their planes."""

    points: int  # real returns, within the trajectory's time
    matched: int  # those with a plane of the source nearby
    inliers: int  # those within `Calibration.gate_m` of it
    rms_m: float  # of the inliers

    @property
    def inlier_share(self) -> float:
        return self.inliers / max(1, self.points)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    transform: np.ndarray  # 4 x 4, T_source_target: takes target points into the source's frame
    offset_s: float  # add to the target's times
    converged: bool
    doubt: str | None  # why it is not `converged`
    unobservable: tuple[str, ...]  # for each free direction, the parameter that it mostly is
    free_directions: np.ndarray  # a row for each of those over PARAMETERS, in metres, radians and seconds
    deviations: Deviations
    covariance: np.ndarray  # 7 x 7 over PARAMETERS, with the free directions held
    fitted: Residuals  # all target points
    held_out: Residuals  # frames that no step had seen when they were measured
    gate_m: float
    iterations: int
    initial: np.ndarray  # the guess
    voxel_m: float
    source_points: int  # those in the map
    device: str
    device_description: str
    wall_s: float

    @property
    def inlier_share(self) -> float:
        return self.fitted.inlier_share

    @property
    def translation_m(self) -> tuple[float, ...]:
        return tuple(self.transform[:3, 3].tolist())

    @property
    def quaternion_xyzw(self) -> tuple[float, ...]:
        return tuple(se3.quaternions(self.transform[:3, :3]).tolist())

    @property
    def roll_pitch_yaw_deg(self) -> tuple[float, ...]:
        """R = Rz(yaw) Ry(pitch) Rx(roll), as ROS and URDF have it."""
        return se3.roll_pitch_yaw_deg(self.transform[:3, :3])

    @property
    def digest(self) -> str:
        """Of the answer and its statistics; the same on every device."""
        counts = (self.offset_s, self.converged, *astuple(self.fitted), *astuple(self.held_out))
        parts = (self.transform, self.free_directions, self.covariance, np.array(counts))
        data = b"".join((each + 0.0).astype("<f8").tobytes() for each in parts)
        return hashlib.sha256(data).hexdigest()[:16]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Path:
        """The `options` are those of `rig.save`."""
        from bitforbit.rig.results import storage

        return storage.save(self, path, overwrite=overwrite, **options)

    def __repr__(self) -> str:
        place = ", ".join(f"{each:.4f}" for each in self.translation_m)
        angles = ", ".join(f"{each:.3f}" for each in self.roll_pitch_yaw_deg)
        offset = "" if self.deviations.offset_s is None else f", offset {1e3 * self.offset_s:.3f} ms"
        free = f", unobservable: {' '.join(self.unobservable)}" if self.unobservable else ""
        doubt = "" if self.converged else ", NOT CONVERGED"
        return (
            f"<Calibration ({place}) m, ({angles}) deg{offset}{free}{doubt}, {self.digest} on {self.device}>"
        )


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Samples for plots. Clouds are in the trajectory's world, or else in the source's frame."""

    source: np.ndarray  # (m, 3)
    before: np.ndarray  # (k, 3), the target at the guess
    after: np.ndarray  # (k, 3), the same points at the result
    residuals_before_m: np.ndarray  # (k,), signed; NaN where no plane is near
    residuals_after_m: np.ndarray
    offsets_s: np.ndarray  # empty for a rig at rest
    costs: np.ndarray  # the mean robust cost at each of those, 0 to 1, with the mount held
