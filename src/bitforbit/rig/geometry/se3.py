"""Rotations and rigid transforms, in operations that round alike everywhere.

Vectors and quaternions (x, y, z, w) are sequences of components, which may be numbers, arrays or lanes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry.cloud import as_array

Parts = Sequence[Any] | np.ndarray
_TOLERANCE = 0.02  # Lets through a rotation that was typed with two decimals.


def dot(a: Parts, b: Parts) -> Any:
    total = a[0] * b[0]
    for at in range(1, len(a)):
        total = total + a[at] * b[at]
    return total


def cross(a: Parts, b: Parts) -> list[Any]:
    return [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]


def add(a: Parts, b: Parts) -> list[Any]:
    return [x + y for x, y in zip(a, b, strict=True)]


def subtract(a: Parts, b: Parts) -> list[Any]:
    return [x - y for x, y in zip(a, b, strict=True)]


def scaled(a: Parts, factor: Any) -> list[Any]:
    return [x * factor for x in a]


def unit(a: Parts) -> list[Any]:
    return scaled(a, 1 / np.sqrt(dot(a, a)))


def product(a: Parts, b: Parts) -> list[Any]:
    """Multiply quaternions. The result rotates by `b`, then by `a`."""
    (x, y, z, w), (i, j, k, r) = a, b
    return [
        w * i + x * r + (y * k - z * j),
        w * j + y * r + (z * i - x * k),
        w * k + z * r + (x * j - y * i),
        w * r - (x * i + y * j + z * k),
    ]


def inverse(q: Parts) -> list[Any]:
    return [-q[0], -q[1], -q[2], q[3]]


def rotated(q: Parts, point: Parts) -> list[Any]:
    """Rotate a point by a unit quaternion."""
    twice = scaled(cross(q, point), 2.0)
    return add(add(point, scaled(twice, q[3])), cross(q, twice))


def rows(q: Parts, translation: Parts) -> list[Any]:
    """Return the twelve entries of the 3 x 4 transform, row by row."""
    x, y, z, w = q
    return [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w), translation[0]),
        *(2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w), translation[1]),
        *(2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y), translation[2]),
    ]


def matrices(q: Parts, translation: Parts) -> np.ndarray:
    """Build (..., 4, 4) transforms from quaternions and translations."""
    out = np.empty((*np.shape(q[0]), 16))
    for at, value in enumerate([*rows(q, translation), 0, 0, 0, 1]):
        out[..., at] = value
    return out.reshape(*out.shape[:-1], 4, 4)


def _entries(m: np.ndarray) -> Any:
    """Split matrices into rows of components. A single matrix gives plain floats, which are faster."""
    return m.tolist() if m.ndim == 2 else [list(row) for row in np.moveaxis(m, (-2, -1), (0, 1))]


def quaternions(rotations: np.ndarray) -> np.ndarray:
    """Convert (..., 3, 3) matrices, which may be rounded, to the nearest (4, ...) quaternions with w >= 0."""
    (a, b, c), (d, e, f), (g, h, i) = _entries(rotations)
    outer = [  # 4 q q^T
        [1 + a - e - i, b + d, c + g, h - f],
        [b + d, 1 - a + e - i, f + h, c - g],
        [c + g, f + h, 1 - a - e + i, d - b],
        [h - f, c - g, d - b, 1 + a + e + i],
    ]
    first = list(np.choose(np.argmax([outer[k][k] for k in range(4)], axis=0), np.array(outer)))
    q = np.array(unit([dot(row, first) for row in outer]))
    return np.where(q[3] < 0, -q, q)


def roll_pitch_yaw_deg(r: np.ndarray) -> tuple[float, ...]:
    """Convert a rotation matrix to Euler angles, for display only: the last bits depend on libm."""
    horizontal = math.hypot(r[0, 0], r[1, 0])
    roll, yaw = math.atan2(r[2, 1], r[2, 2]), math.atan2(r[1, 0], r[0, 0])
    if horizontal < 1e-9:  # Gimbal lock: roll and yaw are about the same axis.
        roll, yaw = 0.0, math.atan2(-r[0, 1], r[1, 1])
    return tuple(math.degrees(angle) + 0.0 for angle in (roll, math.atan2(-r[2, 0], horizontal), yaw))


def rigid(value: Any, name: str, many: bool = False) -> np.ndarray:
    """Check that `value` is a rigid 4 x 4 transform, or with `many` (n, 4, 4). A 3 x 4 is completed."""
    array = as_array(value, name)
    if array.ndim != 2 + many or array.shape[-2:] not in ((3, 4), (4, 4)):
        raise Error(f"{name} has shape {array.shape}. Give an array of shape ({'n, ' * many}4, 4).")
    stack = array.reshape(-1, *array.shape[-2:])

    def fail_if(bad: Any, problem: str) -> None:
        if np.count_nonzero(bad):
            raise Error(f"{name}{f'[{np.argmax(bad)}]' if many else ''} {problem}.")

    fail_if(~np.isfinite(stack).all((1, 2)), "holds NaN or infinity. Give finite numbers")
    last = np.array([0.0, 0, 0, 1])
    fail_if(
        (abs(stack[:, 3:] - last) > 1e-6).any((1, 2)),
        "does not end in the row 0 0 0 1. Transpose it, if its translation is there",
    )
    x, y, z = _entries(array[..., :3, :3])
    with np.errstate(all="ignore"):
        errors = [dot(x, x) - 1, dot(y, y) - 1, dot(z, z) - 1, dot(x, y), dot(x, z), dot(y, z)]
    fail_if(~(np.abs(errors) <= _TOLERANCE).all(0), "scales or shears. Its top left 3 x 3 must be a rotation")
    fail_if(dot(cross(x, y), z) < 0, "is a reflection. Make both frames right-handed")
    if array.shape[-2] == 4:
        return array
    return np.concatenate([array, np.broadcast_to(last, (*array.shape[:-2], 1, 4))], -2)


def inverted(transform: np.ndarray) -> np.ndarray:
    out = np.eye(4)
    out[:3, :3] = transform[:3, :3].T
    out[:3, 3] = [0.0 - dot(row, list(transform[:3, 3])) for row in out[:3, :3].tolist()]
    return out
