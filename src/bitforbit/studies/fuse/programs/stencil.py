"""Heat spreading through a plate: the five-point stencil."""

import numpy as np
from numpy import ndarray


def step(old: ndarray, new: ndarray, rate: float) -> None:
    """Write the next temperatures into `new`, whose edge keeps its own.

    Args:
        old: The temperatures, (X, Y).
        new: The array to fill, of the same shape.
        rate: The diffusivity times the time step, over the squared spacing. Up to 0.25 is stable.
    """
    neighbours = old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]
    new[1:-1, 1:-1] = old[1:-1, 1:-1] + rate * (neighbours - 4 * old[1:-1, 1:-1])


UPDATED = (1,)


def inputs(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[ndarray, ndarray, float]:
    """Draw synthetic arguments for `step`.

    Args:
        rng: The source of random numbers.
        shape: The number of cells, (X, Y).

    Returns:
        `old` and `new` in float64, and a stable `rate`.
    """
    old = rng.uniform(0, 100, shape)
    return old, old.copy(), 0.2
