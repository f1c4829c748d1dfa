"""The records that a calibration returns."""

import hashlib
import math
import os
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitforbit.rig.geometry import se3

# Here roll, pitch and yaw are small rotations about the source's axes, through the target's origin.
PARAMETERS = ("x", "y", "z", "roll", "pitch", "yaw", "offset")


class Deviations(NamedTuple):
    """One standard deviation of each parameter.

    It is infinite where the data leaves the parameter free, or the calibration did not converge. It covers
    noise, the disagreement between other ways of solving, and what the source's scans show of errors in the
    trajectory and its mount. The data cannot show errors of a sensor's own beams. A rig at rest gets 5 mm
    and 0.04 degrees for them, unless nearly all its planes agree.

    Attributes:
        x_m: Of the translation along the source's x axis, in metres.
        y_m: Along its y axis.
        z_m: Along its z axis.
        roll_deg: Of a small rotation about the source's x axis, in degrees.
        pitch_deg: About its y axis.
        yaw_deg: About its z axis.
        offset_s: Of the clock offset, in seconds; None for a rig at rest.
    """

    x_m: float
    y_m: float
    z_m: float
    roll_deg: float
    pitch_deg: float
    yaw_deg: float
    offset_s: float | None


@dataclass(frozen=True)
class Residuals:
    """How well a set of target points fits the source's planes.

    Attributes:
        points: The number of valid returns within the trajectory's time.
        matched: How many of those have a plane of the source nearby.
        inliers: How many lie within `Calibration.gate_m` of their plane.
        rms_m: The RMS distance of the inliers from their planes, in metres.
    """

    points: int
    matched: int
    inliers: int
    rms_m: float

    @property
    def inlier_share(self) -> float:
        """The inliers as a fraction of `points`."""
        return self.inliers / max(1, self.points)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The extrinsic transform and the clock offset between two LiDARs, as `calibrate` found them.

    Check `converged` and `unobservable` before you use it. Its seven parameters are x, y, z, roll, pitch, yaw
    and offset, in metres, radians and seconds. In `covariance` and `free_directions`, the angles are small
    rotations about the source's axes.

    Attributes:
        transform: The 4 x 4 T_source_target, which takes target points into the source's frame.
        offset_s: The seconds to add to the target's times, to put them on the source's clock.
        converged: Whether the result can be used.
        doubt: Why it did not converge, or None.
        unobservable: For each direction that the data leaves free, the name of the parameter that dominates
            it. Those directions stay at the guess.
        free_directions: A row of the seven parameters for each of those directions.
        deviations: One standard deviation of each parameter.
        covariance: The 7 x 7 covariance of the parameters, with the free directions held fixed.
        fitted: The residuals of all target points.
        held_out: The residuals of every fifth frame, measured before any step had used it.
        gate_m: The largest distance of an inlier from its plane, in metres.
        iterations: The number of passes over target points.
        initial: The 4 x 4 guess; the identity if there was none.
        voxel_m: The width of the smallest planes, in metres.
        source_points: The number of source points in the map.
        device: Where it ran, such as "cpu" or "cuda:0".
        device_description: The name of that processor or GPU.
        wall_s: The seconds that it took, with any compiling.
        initial_offset_s: The guess of the offset, in seconds.
        notes: Things to check, in words, even if it converged.
    """

    transform: np.ndarray
    offset_s: float
    converged: bool
    doubt: str | None
    unobservable: tuple[str, ...]
    free_directions: np.ndarray
    deviations: Deviations
    covariance: np.ndarray
    fitted: Residuals
    held_out: Residuals
    gate_m: float
    iterations: int
    initial: np.ndarray
    voxel_m: float
    source_points: int
    device: str
    device_description: str
    wall_s: float
    initial_offset_s: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def inlier_share(self) -> float:
        """The fraction of all target points that are inliers."""
        return self.fitted.inlier_share

    @property
    def undetermined(self) -> tuple[str, ...]:
        """Every parameter that has no finite deviation. A free direction can move several."""
        pairs = zip(PARAMETERS, self.deviations, strict=True)
        return tuple(name for name, sigma in pairs if sigma is not None and not math.isfinite(sigma))

    @property
    def translation_m(self) -> tuple[float, ...]:
        """The transform's x, y and z, in metres."""
        return tuple(self.transform[:3, 3].tolist())

    @property
    def quaternion_xyzw(self) -> tuple[float, ...]:
        """The transform's rotation as a unit quaternion x, y, z, w, with w >= 0."""
        return tuple(se3.quaternions(self.transform[:3, :3]).tolist())

    @property
    def roll_pitch_yaw_deg(self) -> tuple[float, ...]:
        """The transform's rotation in degrees, with R = Rz(yaw) Ry(pitch) Rx(roll) as in ROS and URDF."""
        return se3.roll_pitch_yaw_deg(self.transform[:3, :3])

    @property
    def digest(self) -> str:
        """A hash of the answer and its statistics. It is the same on every device and at any thread count."""
        counts = (self.offset_s, self.converged, *astuple(self.fitted), *astuple(self.held_out))
        parts = (self.transform, self.free_directions, self.covariance, np.array(counts))
        data = b"".join((part + 0.0).astype("<f8").tobytes() for part in parts)
        return hashlib.sha256(data).hexdigest()[:16]

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Path:
        """Write the calibration to a folder, as `rig.save` does.

        Args:
            path: The folder to make.
            overwrite: Whether to replace an earlier calibration there.
            **options: The other keywords of `rig.save`.

        Returns:
            The folder.

        Raises:
            Error: The folder holds something else or cannot be written, or a frame's name is unusable.
        """
        from bitforbit.rig.results import storage

        return storage.save(self, path, overwrite=overwrite, **options)

    def __repr__(self) -> str:
        translation = ", ".join(f"{value:.4f}" for value in self.translation_m)
        angles = ", ".join(f"{angle:.3f}" for angle in self.roll_pitch_yaw_deg)
        offset = "" if self.deviations.offset_s is None else f", offset {1e3 * self.offset_s:.3f} ms"
        free = f", unobservable: {' '.join(self.unobservable)}" if self.unobservable else ""
        status = "" if self.converged else ", NOT CONVERGED"
        pose = f"({translation}) m, ({angles}) deg"
        return f"<Calibration {pose}{offset}{free}{status}, {self.digest} on {self.device}>"


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Samples of a calibration's clouds, residuals and cost, as `diagnose` returns them.

    The points are in metres, in the trajectory's world, or in the source's frame for a rig at rest.

    Attributes:
        source: (m, 3) source points.
        before: (k, 3) target points, placed by the guess.
        after: (k, 3): the same points, placed by the result.
        residuals_before_m: (k,) signed distances from the planes at the guess; NaN where no plane is near.
        residuals_after_m: (k,): the same at the result.
        offsets_s: Clock offsets around the result, in seconds; empty for a rig at rest.
        costs: The mean robust cost at each of those offsets, from 0 to 1, with the transform held fixed.
    """

    source: np.ndarray
    before: np.ndarray
    after: np.ndarray
    residuals_before_m: np.ndarray
    residuals_after_m: np.ndarray
    offsets_s: np.ndarray
    costs: np.ndarray

    def __repr__(self) -> str:
        return f"<Diagnosis of {len(self.source):,} source and {len(self.after):,} target points>"
