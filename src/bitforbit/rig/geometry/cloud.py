"""A point cloud, and the checks on arrays that users give."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.core.errors import Error

MAX_POINTS = 1 << 30


def as_array(value: Any, name: str, keep: tuple[type, ...] = ()) -> np.ndarray:
    """Convert to a contiguous float64 array. A dtype listed in `keep` is kept."""
    try:
        array = np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name} cannot be read as an array ({error}). Give a NumPy array.") from None
    if array.dtype.kind not in "fiu":
        raise Error(f"{name} holds {array.dtype}. Give real numbers.")
    if np.ma.is_masked(value):
        array = np.where(value.mask, np.nan, array)
    return np.asarray(array, array.dtype if array.dtype in keep else np.float64, order="C")


def as_seconds(value: Any, name: str) -> np.ndarray:
    """Convert times to float64, rejecting those that are plainly in another unit or have lost precision."""
    times = as_array(value, name, (np.float16, np.float32))
    sample = times.reshape(-1)[:: max(1, times.size // 1024)]
    largest = float(np.max(np.abs(sample), initial=0, where=np.isfinite(sample)))
    if largest > 1e11:
        raise Error(f"{name} reaches {largest:.3g}, which is no time in seconds. Convert it to seconds.")
    if times.dtype != np.float64 and np.spacing(times.dtype.type(largest)) > 1e-3:
        raise Error(f"{name} is {times.dtype}, too coarse for {largest:,.0f} s. Keep times in float64.")
    return times.astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class Cloud:
    """One sensor's points, in its own frame, each with the time at which it was measured.

    Points that are not finite or lie at (0, 0, 0) are missing returns, and are ignored. Contiguous arrays are
    not copied. `len(cloud)` is the number of points.

    Args:
        points: (n, 3) in metres, float32 or float64.
        times: (n,) in seconds, or None for a rig at rest. Unix times must be float64.

    Raises:
        Error: A shape is wrong, or the times are not in seconds or too coarse.

    Examples:
        >>> from bitforbit import rig
        >>> rig.Cloud([[1.0, 0.0, 0.0], [0.0, 2.0, 0.0]], times=[0.0, 0.05])
        <Cloud of 2 points, with times>
    """

    points: np.ndarray
    times: np.ndarray | None = None

    def __post_init__(self) -> None:
        points = as_array(self.points, "points", (np.float32,))
        if points.ndim < 2 or points.shape[-1] != 3:
            raise Error(f"points has shape {points.shape}. Give x, y and z in an array of shape (n, 3).")
        if points.size > 3 * MAX_POINTS:
            raise Error(f"A cloud holds at most {MAX_POINTS:,} points. Use fewer scans.")
        if self.times is not None:
            times = as_seconds(self.times, "times")
            if times.shape not in (points.shape[:-1], (points.size // 3,)):
                raise Error(
                    f"times has shape {times.shape} and points {points.shape}. Give one time a point."
                )
            object.__setattr__(self, "times", times.reshape(-1))
        object.__setattr__(self, "points", points.reshape(-1, 3))

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        return f"<Cloud of {len(self):,} points, {'without' if self.times is None else 'with'} times>"


def kernel_arrays(cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
    """Return flat points and times (empty at rest), always read-only so that Numba compiles only once."""
    given = cloud.points, np.zeros(0) if cloud.times is None else cloud.times
    points, times = ((array if array.flags.aligned else array.copy()).reshape(-1) for array in given)
    points.flags.writeable = times.flags.writeable = False
    return points, times
