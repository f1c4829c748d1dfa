"""Short programs that everybody writes: products, plain reductions, and updates of slices."""

import numpy as np
from numpy import ndarray


def product(a: ndarray, b: ndarray) -> ndarray:
    return a @ b


def total(x: ndarray) -> ndarray:
    return np.sum(x)


def column_sums(x: ndarray) -> ndarray:
    return np.sum(x, axis=0)


def row_sums(x: ndarray) -> ndarray:
    return np.sum(x, axis=1)


def maximum(x: ndarray) -> ndarray:
    return np.max(x)


def column_maxima(x: ndarray) -> ndarray:
    return np.max(x, axis=0)


def row_maxima(x: ndarray) -> ndarray:
    return np.max(x, axis=1)


def normalised_rows(x: ndarray) -> ndarray:
    centred = x - np.mean(x, axis=1, keepdims=True)
    return centred / np.sqrt(np.mean(centred * centred, axis=1, keepdims=True) + 1e-5)


def weighted_sum(h: ndarray, u: ndarray) -> ndarray:
    return np.sum(h * u)


def coupled_slices(h: ndarray, u: ndarray, v: ndarray) -> None:
    """Three updates in place, each of which reads the ones before it, and then a limiter."""
    u[:, 1:] -= 0.1 * (h[:, 1:] - h[:, :-1])
    v[1:] -= 0.1 * (h[1:] - h[:-1] + u[1:] - u[:-1])
    h[:-1, :-1] -= 0.1 * (u[:-1, 1:] - u[:-1, :-1] + v[1:, :-1] - v[:-1, :-1])
    h[:] = np.tanh(h)


def jacobi_sweeps(u: ndarray) -> None:
    for _ in range(20):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
