"""The ready-made stimuli, as functions of direction and time.

Their edges are as blurred as a column is wide, so that motion is smooth at any speed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bitforbit.brain.graded.network import Retina
from bitforbit.core import lanes
from bitforbit.core.lanes import functions

_FRAMES_AT_ONCE = 256


@cache
def portable(name: str) -> Callable[[Any], np.ndarray]:
    """NumPy's own functions differ between machines in the last bit."""
    function = lanes.to_numpy(lanes.trace(lambda x: getattr(functions, name)(x), x=np.float64))
    return lambda x: function(np.asarray(x, np.float64))[0]


def _along(retina: Retina, direction_deg: float) -> np.ndarray:
    angle, (azimuth, elevation) = direction_deg * (np.pi / 180), retina.directions.T
    return azimuth * portable("cos")(angle) + elevation * portable("sin")(angle)


def _covered(depth_deg: np.ndarray, retina: Retina) -> np.ndarray:
    """The share of a column that a shape covers, if its centre lies so far inside the shape's edge."""
    return np.clip(depth_deg / retina.spacing_deg + 0.5, 0, 1)


def _distance(retina: Retina, centre_deg: tuple[float, float] | None) -> np.ndarray:
    azimuth, elevation = retina.offsets(centre_deg or (0, 0)).T
    return np.sqrt(azimuth * azimuth + elevation * elevation)


def _flash(retina: Retina, ms: np.ndarray, radius_deg: float | None = None, centre_deg: Any = None) -> Any:
    return 1.0 if radius_deg is None else _covered(radius_deg - _distance(retina, centre_deg), retina)


def _edge(
    retina: Retina, ms: np.ndarray, direction_deg: float, speed_deg_s: float, from_deg: float | None
) -> Any:
    along = _along(retina, direction_deg)
    start = along.min() - retina.spacing_deg / 2 if from_deg is None else from_deg
    return _covered(start + speed_deg_s * ms / 1000 - along, retina)


def _grating(
    retina: Retina, ms: np.ndarray, direction_deg: float, speed_deg_s: float, period_deg: float
) -> Any:
    # The sine of a difference, from the sines of its terms, which are far fewer.
    place, time = (
        x * (2 * np.pi / period_deg) for x in (_along(retina, direction_deg), speed_deg_s * ms / 1000)
    )
    sin, cos = portable("sin"), portable("cos")
    return sin(place) * cos(time) - cos(place) * sin(time)


def _looming(
    retina: Retina, ms: np.ndarray, centre_deg: Any, approach_ms: float, from_deg: float, to_deg: float
) -> Any:
    """At a steady speed, the cotangent of a disc's half angle is linear in time."""
    first, last = (1 / portable("tan")(size * (np.pi / 360)) for size in (from_deg, to_deg))
    radius = portable("arctan")(1 / (first + (last - first) * np.minimum(ms / approach_ms, 1))) * (
        180 / np.pi
    )
    return _covered(radius - _distance(retina, centre_deg), retina)


_SHAPES: dict[str, Callable[..., Any]] = {
    "flash": _flash,
    "edge": _edge,
    "grating": _grating,
    "looming": _looming,
}


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: str
    intensity: float
    settings: dict[str, Any]

    frames = fps = None

    @property
    def is_still(self) -> bool:
        return self.kind == "flash"

    def __str__(self) -> str:
        given = {"intensity": self.intensity} | {
            name: x for name, x in self.settings.items() if x is not None
        }
        shown = (f"{name}={x:g}" if isinstance(x, float) else f"{name}={x}" for name, x in given.items())
        return f"{self.kind}({', '.join(shown)})"

    def seen(self, retina: Retina, grey: float, count: int, fps: float) -> Iterator[np.ndarray]:
        for first in range(0, count, _FRAMES_AT_ONCE):
            ms = np.arange(first, min(first + _FRAMES_AT_ONCE, count))[:, None] * (1000 / fps)
            light = grey + (self.intensity - grey) * _SHAPES[self.kind](retina, ms, **self.settings)
            yield np.broadcast_to(light, (ms.size, len(retina.directions))).astype(np.float32)
