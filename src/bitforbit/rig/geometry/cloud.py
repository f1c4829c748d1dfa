"""One sensor's points."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.core.errors import Error

MAX_POINTS = 1 << 30


def numbers(value: Any, name: str, keep: tuple[type, ...] = ()) -> np.ndarray:
    """A contiguous array of float64, or of its own type if that is one to `keep`."""
    try:
        array = np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name} cannot be read as an array ({error}). Give a NumPy array.") from None
    if array.dtype.kind not in "fiu":
        raise Error(f"{name} holds {array.dtype}. Give real numbers.")
    if np.ma.is_masked(value):
        array = np.where(value.mask, np.nan, array)
    return np.asarray(array, array.dtype if array.dtype in keep else np.float64, order="C")


def seconds(value: Any, name: str) -> np.ndarray:
    """Times as float64, unless they are plainly in another unit or have lost their digits."""
    given = numbers(value, name, (np.float16, np.float32))
    some = given.reshape(-1)[:: max(1, given.size // 1024)]
    largest = float(np.max(np.abs(some), initial=0, where=np.isfinite(some)))
    if largest > 1e11:
        raise Error(f"{name} reaches {largest:.3g}, which is no time in seconds. Convert it to seconds.")
    if given.dtype != np.float64 and np.spacing(given.dtype.type(largest)) > 1e-3:
        raise Error(f"{name} is {given.dtype}, too coarse for {largest:,.0f} s. Keep times in float64.")
    return given.astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class Cloud:
    """Points in their sensor's own frame, in metres, each with its time in seconds.

    Points that are not finite or lie at (0, 0, 0) are no returns, and are passed over. The arrays are
    not copied if they are contiguous already.
    """

    points: np.ndarray  # (n, 3), float32 or float64
    times: np.ndarray | None = None  # (n,)

    def __post_init__(self) -> None:
        points = numbers(self.points, "points", (np.float32,))
        if points.ndim < 2 or points.shape[-1] != 3:
            raise Error(f"points has shape {points.shape}. Give x, y and z in an array of shape (n, 3).")
        if points.size > 3 * MAX_POINTS:
            raise Error(f"A cloud holds at most {MAX_POINTS:,} points. Use fewer scans.")
        if self.times is not None:
            times = seconds(self.times, "times")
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


def flat(cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
    """Points and times (empty at rest), read-only: Numba would compile again for arrays that are not."""
    given = cloud.points, np.zeros(0) if cloud.times is None else cloud.times
    points, times = ((each if each.flags.aligned else each.copy()).reshape(-1) for each in given)
    points.flags.writeable = times.flags.writeable = False
    return points, times
