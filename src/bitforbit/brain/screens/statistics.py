"""Paired tests and intervals. They are worked out from stored integers, and reach no digest."""

from typing import NamedTuple

import numpy as np


class Paired(NamedTuple):
    pairs: np.ndarray
    mean: np.ndarray
    error: np.ndarray  # the standard error of the mean; NaN under two pairs


def paired(differences: np.ndarray, valid: np.ndarray | None = None) -> Paired:
    """`differences` are integers, with the trials on axis 1. Only the `valid` ones count."""
    valid = np.ones(differences.shape, bool) if valid is None else valid
    pairs = valid.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.where(valid, differences, 0).sum(axis=1) / pairs
        squares = (np.where(valid, differences - np.expand_dims(mean, 1), 0) ** 2).sum(axis=1)
        return Paired(pairs, mean, np.where(pairs > 1, np.sqrt(squares / (pairs - 1) / pairs), np.nan))


def p_values(test: Paired) -> np.ndarray:
    """Student's, two-sided. Where all differences are equal he would give 0, so the sign test's stands in."""
    from scipy import stats

    with np.errstate(divide="ignore", invalid="ignore"):
        p = 2 * stats.t.sf(np.abs(test.mean / test.error), test.pairs - 1)
    return np.where(test.error == 0, np.where(test.mean == 0, 1, 0.5 ** (test.pairs - 1.0)), p)


def interval(test: Paired, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    from scipy import stats

    sizes, places = np.unique(test.pairs, return_inverse=True)
    half = stats.t.isf(alpha / 2, sizes - 1)[places].reshape(test.pairs.shape) * test.error
    return test.mean - half, test.mean + half


def q_values(p: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's, over all the tests that could be made."""
    from scipy import stats

    q, made = np.full(p.shape, np.nan), ~np.isnan(p)
    if made.any():
        q[made] = stats.false_discovery_control(p[made])
    return q


def median_where(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Along axis 1; NaN where none is valid."""
    ordered, count = np.sort(np.where(valid, values, np.nan), axis=1), valid.sum(axis=1, keepdims=True)
    low, high = (np.take_along_axis(ordered, each, 1) for each in (np.maximum(count - 1, 0) // 2, count // 2))
    return ((low + high) / 2).squeeze(1)
