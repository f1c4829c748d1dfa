"""Where the source sensor was, and when."""

from dataclasses import dataclass

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import se3
from bitforbit.rig.geometry.cloud import as_seconds

MAX_POSES = 10_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """The poses of the source sensor over time.

    Points outside its time span are left out of a calibration. So are those in a gap between poses that is
    over 0.5 s and over ten times their usual spacing. `len(trajectory)` is the number of poses.

    Args:
        times: (n,) increasing times in seconds, on the source's clock.
        poses: (n, 4, 4) transforms that take the source's points into the world, in metres. UTM coordinates
            must be float64.
        mount: The 4 x 4 T_body_source, if the poses are those of a body that carries the source.

    Raises:
        Error: A pose is not rigid, or the times do not increase.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import rig
        >>> rig.Trajectory([0.0, 0.1], [np.eye(4), np.eye(4)])
        <Trajectory of 2 poses, 0.000 to 0.100 s>
    """

    times: np.ndarray
    poses: np.ndarray
    mount: np.ndarray | None = None

    def __post_init__(self) -> None:
        times = as_seconds(self.times, "times")
        if times.ndim != 1 or not 2 <= len(times) <= MAX_POSES:
            raise Error(f"times has shape {times.shape}. Give 2 to {MAX_POSES:,} times, one for each pose.")
        poses = se3.rigid(self.poses, "poses", many=True)
        if len(poses) != len(times):
            raise Error(f"There are {len(times):,} times and {len(poses):,} poses. Give one time a pose.")
        if not np.isfinite(times).all():
            raise Error(f"times[{np.argmin(np.isfinite(times))}] is not finite. Leave that pose out.")
        if (not_later := np.diff(times) <= 0).any():
            row = int(np.argmax(not_later)) + 1
            raise Error(
                f"times[{row}] is {times[row]:.6f}, after {times[row - 1]:.6f}. Sort the poses by time, and "
                "leave out those that repeat one."
            )
        object.__setattr__(self, "times", times)
        object.__setattr__(self, "poses", poses)
        if self.mount is not None:
            object.__setattr__(self, "mount", se3.rigid(self.mount, "mount"))

    def __len__(self) -> int:
        return len(self.times)

    def __repr__(self) -> str:
        return f"<Trajectory of {len(self):,} poses, {self.times[0]:.3f} to {self.times[-1]:.3f} s>"
