"""Rotations from the numbers that files give, to the same bits everywhere."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.errors import Error
from bitforbit.core.lanes import functions
from bitforbit.rig.geometry import se3

ANGLE_UNITS = ("deg", "rad")
ORDERS = ("xyzw", "wxyz")
ANGLE_UNIT_OF_WORD = {word: word[:3] for word in ("deg", "degree", "degrees", "rad", "radian", "radians")}
_LENGTH_TOLERANCE = 0.02


@cache
def _sine_and_cosine() -> Callable[..., tuple[np.ndarray, ...]]:
    return lanes.to_numpy(lanes.trace(lambda x: (functions.sin(x), functions.cos(x)), x=np.float64))


def from_euler(roll_pitch_yaw: np.ndarray, unit: str, positions: np.ndarray) -> np.ndarray:
    """Build (n, 4, 4) poses with R = Rz(yaw) Ry(pitch) Rx(roll), from two (n, 3) arrays."""
    s, c = _sine_and_cosine()(roll_pitch_yaw.T * (math.pi / 360 if unit == "deg" else 0.5))
    rotation = se3.product([0.0, s[1], 0.0, c[1]], [s[0], 0.0, 0.0, c[0]])
    return se3.matrices(se3.product([0.0, 0.0, s[2], c[2]], rotation), list(positions.T))


def check_lengths(q: np.ndarray, where: Callable[[int], str]) -> None:
    with np.errstate(all="ignore"):
        lengths = np.sqrt(se3.dot(list(q.T), list(q.T)))
    if (bad := ~(np.abs(lengths - 1) <= _LENGTH_TOLERANCE)).any():
        row = int(bad.argmax())
        raise Error(
            f"{where(row)}: the quaternion has length {lengths[row]:.4g}, not 1. Check which values are the "
            "quaternion's, or remove this pose."
        )


def from_quaternions(q: np.ndarray, order: str, positions: np.ndarray) -> np.ndarray:
    """Build (n, 4, 4) poses from (n, 4) quaternions and (n, 3) positions."""
    return se3.matrices(se3.unit([q[:, order.index(axis)] for axis in "xyzw"]), list(positions.T))


def evident_order(q: np.ndarray, positions: np.ndarray) -> tuple[str, str] | None:
    """Infer the quaternions' order from the motion, with the reason. In the wrong order, yaw becomes roll."""
    tilts = {"xyzw": q[:, 0] ** 2 + q[:, 1] ** 2, "wxyz": q[:, 1] ** 2 + q[:, 2] ** 2}
    ups = {order: 1 - 2 * tilt for order, tilt in tilts.items()}
    evidence = {}
    for order, other in (ORDERS, ORDERS[::-1]):
        if abs(q[0, order.index("w")]) > 1 - 1e-6 and np.abs(positions[0]).max() < 1e-2:
            evidence[order] = "the first pose is the identity in this order"
        # Level is within 25 degrees, upside down too; the other reading must swing well beyond that.
        if np.abs(ups[order]).min() > 0.9 and np.ptp(ups[order]) < 0.1 and np.ptp(ups[other]) > 0.4:
            evidence[order] = "in this order the sensor turns on the level, and in the other it rolls over"
    return next(iter(evidence.items())) if len(evidence) == 1 else None
