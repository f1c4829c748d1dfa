"""Finds world coordinates that have lost their digits, in float32 or in print."""

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io.errors import option

FAR_M = 1e5  # From 131 km on, float32 has steps of 16 mm.
_SAMPLE = 4096


def _lost_precision(column: np.ndarray) -> str | None:
    """How these coordinates were coarsened, if they were."""
    values = np.unique(column[:: max(1, len(column) // _SAMPLE)].astype(np.float64))
    if len(values) < 2 or not FAR_M < np.median(np.abs(values)) <= np.abs(values).max() < 1e12:
        return None
    as_float32 = values.astype(np.float32)
    steps = np.abs(np.spacing(as_float32))
    was_float32 = (values == as_float32).all()
    # Printing moves a float32 a little, but a dozen true coordinates are never all that near to one.
    if len(values) >= 12 and values[-1] - values[0] > steps.max():
        was_float32 |= (np.abs(values - as_float32) <= 0.17 * steps).all()
        was_float32 |= (as_float32.astype(str).astype(np.float64) == values).all()
    if was_float32 and steps.max() > 0.01:
        return f"in steps of {steps.max():.2g} m, as float32 or a short print leaves it"
    if (np.abs(values * 10 - np.rint(values * 10)) < 1e-5).all():
        return "printed to 0.1 m or worse"
    return None


def check(positions: np.ndarray, where: str) -> None:
    """Refuses positions of shape (n, 3) that are far from the origin and too coarse to calibrate with."""
    for axis, column in zip("xyz", positions.T, strict=True):
        if loss := _lost_precision(column):
            raise Error(
                f"{where}: {axis} is near {column[0]:,.0f} m and {loss}. Export it again in float64 with "
                f"three or more decimals, or subtract an origin first; {option('allow_coarse')} takes it as "
                "it is."
            )
