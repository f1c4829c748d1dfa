"""Shallow water in a closed, rotating basin, on a staggered grid.

`h` is the surface's height over its rest, (X, Y). `u` is the flow through each cell's west and east walls,
(X + 1, Y), and `v` through its south and north walls, (X, Y + 1). Units are metres and seconds.
"""

import numpy as np
from numpy import ndarray

__all__ = ["inputs", "step"]

GRAVITY = 9.81
DEPTH = 100.0
SPACING = 1000.0
CORIOLIS = 1e-4
DRAG = 1e-6


def centred(corners: ndarray) -> ndarray:
    return 0.25 * (corners[:-1, :-1] + corners[1:, :-1] + corners[:-1, 1:] + corners[1:, 1:])


def step(h: ndarray, u: ndarray, v: ndarray, dt: float) -> None:
    """Advance the water by one time step, in place.

    The scheme is forward-backward: each field is advanced with the newest values of the others.

    Args:
        h: The surface's height over its rest in m, (X, Y).
        u: The eastward velocity in m/s, (X + 1, Y).
        v: The northward velocity in m/s, (X, Y + 1).
        dt: The time step in s.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.studies.fuse.programs import shallow_water
        >>> h, u, v, dt = shallow_water.inputs(np.random.default_rng(0), (8, 6))
        >>> volume = h.sum()
        >>> shallow_water.step(h, u, v, dt)
        >>> bool(np.isclose(h.sum(), volume))
        True
    """
    u[1:-1] += dt * (CORIOLIS * centred(v) - GRAVITY * (h[1:] - h[:-1]) / SPACING - DRAG * u[1:-1])
    u[0] = 0
    u[-1] = 0

    v[:, 1:-1] -= dt * (
        CORIOLIS * centred(u) + GRAVITY * (h[:, 1:] - h[:, :-1]) / SPACING + DRAG * v[:, 1:-1]
    )
    v[:, 0] = 0
    v[:, -1] = 0

    # The water that crosses a wall is as deep as the cell that it comes from.
    depth = DEPTH + h
    flux_x, flux_y = np.zeros_like(u), np.zeros_like(v)
    flux_x[1:-1] = u[1:-1] * np.where(u[1:-1] > 0, depth[:-1], depth[1:])
    flux_y[:, 1:-1] = v[:, 1:-1] * np.where(v[:, 1:-1] > 0, depth[:, :-1], depth[:, 1:])
    h -= dt * (flux_x[1:] - flux_x[:-1] + flux_y[:, 1:] - flux_y[:, :-1]) / SPACING


UPDATED = (0, 1, 2)


def inputs(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[ndarray, ndarray, ndarray, float]:
    """Draw arguments for `step`: a synthetic hump of water on a choppy sea.

    Args:
        rng: The source of random numbers.
        shape: The number of cells, (X, Y).

    Returns:
        `h`, `u` and `v` in float64, and a stable `dt`.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.studies.fuse.programs import shallow_water
        >>> h, u, v, dt = shallow_water.inputs(np.random.default_rng(0), (8, 6))
        >>> u.shape
        (9, 6)
    """
    x, y = shape
    distance = np.hypot(np.linspace(-1, 1, x)[:, np.newaxis], np.linspace(-1, 1, y))
    h = np.exp(-25 * distance**2) + 0.01 * rng.standard_normal(shape)
    return h, 0.01 * rng.standard_normal((x + 1, y)), 0.01 * rng.standard_normal((x, y + 1)), 10.0
