"""Where the source sensor was, and when."""

from dataclasses import dataclass

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import se3
from bitforbit.rig.geometry.cloud import seconds

MAX_POSES = 10_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """Poses that take the source's points into the world, at rising times in seconds.

    With `mount`, T_body_source, they are the poses of a body that carries the source.
    """

    times: np.ndarray  # (n,)
    poses: np.ndarray  # (n, 4, 4)
    mount: np.ndarray | None = None

    def __post_init__(self) -> None:
        times = seconds(self.times, "times")
        if times.ndim != 1 or not 2 <= len(times) <= MAX_POSES:
            raise Error(f"times has shape {times.shape}. Give 2 to {MAX_POSES:,} times, one for each pose.")
        poses = se3.rigid(self.poses, "poses", many=True)
        if len(poses) != len(times):
            raise Error(f"There are {len(times):,} times and {len(poses):,} poses. Give one time a pose.")
        if not np.isfinite(times).all():
            raise Error(f"times[{np.argmin(np.isfinite(times))}] is not finite. Leave that pose out.")
        if (late := np.diff(times) <= 0).any():
            at = int(np.argmax(late)) + 1
            raise Error(
                f"times[{at}] is {times[at]:.6f}, after {times[at - 1]:.6f}. Sort the poses by time, and "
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
