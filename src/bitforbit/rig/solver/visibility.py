"""What a sensor at rest saw: the space that its points occupy, and the space that its beams crossed.

This evidence does not come from the planes that the solver fits, so it can contradict them.
"""

import itertools

import numpy as np

from bitforbit.rig.geometry.se3 import dot
from bitforbit.rig.solver.sampling import STRIDES, cell_keys

_PIXELS = 96  # along a face of the cube map, about a degree each
_PYRAMID = 3  # Pixels are doubled twice, so that they span the gaps between the rings of a sparse scanner.
_MARGIN_CELLS, _MARGIN_SHARE = (
    1.5,
    0.03,
)  # A beam must pass a point by this much, and this share of its range.
_CORNERS = np.array([dot(corner, STRIDES) for corner in itertools.product((0, 1), repeat=3)])


def _pixels(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each of (3, n) points' pixel in a cube map, which needs no trigonometry, and its range."""
    x, y, z = points
    sizes = abs(points)
    along_z = sizes[2] > np.maximum(sizes[0], sizes[1])
    along_y = ~along_z & (sizes[1] > sizes[0])
    depth = np.where(along_z, z, np.where(along_y, y, x))
    per_metre = 0.499 * _PIXELS / (abs(depth) + 1e-9)
    row, column = (
        (across * per_metre + 0.5 * _PIXELS).astype(np.int64)
        for across in (np.where(along_z | along_y, x, y), np.where(along_z, y, z))
    )
    face = 4 * along_z + 2 * along_y + (depth < 0)
    return (face * _PIXELS + row) * _PIXELS + column, np.sqrt(dot(points, points))


def _empty_ranges(points: np.ndarray) -> np.ndarray:
    """Return, for each pixel, the range up to which it and the eight around it were all seen to be empty."""
    nearest = np.full(6 * _PIXELS * _PIXELS, np.inf)
    np.minimum.at(nearest, *_pixels(points))
    image, empty = nearest.reshape(6, _PIXELS, _PIXELS), np.zeros((6, _PIXELS, _PIXELS))
    for level in range(_PYRAMID):
        seen = np.where(image < np.inf, image, 0)  # A pixel without a return shows nothing.
        seen = np.minimum(np.minimum(seen[:, :-2], seen[:, 1:-1]), seen[:, 2:])
        seen = np.minimum(np.minimum(seen[:, :, :-2], seen[:, :, 1:-1]), seen[:, :, 2:])
        inner = empty[:, 1 << level : -1 << level, 1 << level : -1 << level]
        np.maximum(inner, seen.repeat(1 << level, 1).repeat(1 << level, 2), out=inner)
        image = np.minimum(image[:, ::2], image[:, 1::2])
        image = np.minimum(image[:, :, ::2], image[:, :, 1::2])
    return empty.ravel()


class Occupancy:
    """The cells that hold (3, n) points, ready to be asked about other points in their frame."""

    def __init__(self, points: np.ndarray, cell_m: float) -> None:
        self._cell_m, cells = cell_m, np.sort(cell_keys(points, cell_m))
        self._vertices = np.sort(np.add.outer(_CORNERS, cells[np.diff(cells, prepend=-1) > 0]), axis=None)

    def near(self, points: np.ndarray) -> np.ndarray:
        """Whether there is a point in the eight cells around each of these."""
        keys = cell_keys(points + 0.5 * self._cell_m, self._cell_m)
        return self._vertices.take(np.searchsorted(self._vertices, keys), mode="clip") == keys


class View(Occupancy):
    """One sensor's points, in its own frame."""

    def __init__(self, points: np.ndarray, cell_m: float) -> None:
        super().__init__(points, cell_m)
        self._empty_m = _empty_ranges(points)

    def seen_through(self, points: np.ndarray) -> np.ndarray:
        """Whether the sensor's beams passed each of these on all sides, so that nothing can be there."""
        pixels, ranges = _pixels(points)
        return ranges * (1 + _MARGIN_SHARE) + _MARGIN_CELLS * self._cell_m < self._empty_m[pixels]
