"""Paired tests and confidence intervals. They are worked out from stored integers, and reach no digest."""

from typing import NamedTuple

import numpy as np

from bitforbit.core.errors import Error, finite_number


def checked_alpha(alpha: float) -> float:
    if not 1e-12 <= finite_number(alpha, "alpha") <= 0.5:
        raise Error(f"alpha is {alpha}. Give a number from 1e-12 to 0.5.")
    return float(alpha)


class Paired(NamedTuple):
    pairs: np.ndarray
    mean: np.ndarray
    error: np.ndarray  # the standard error of the mean; NaN where no test can be made


def paired(differences: np.ndarray, valid: np.ndarray | None = None) -> Paired:
    """`differences` are integers, with the trials on axis 1. Only the `valid` ones count."""
    valid = np.ones(differences.shape, bool) if valid is None else valid
    pairs = valid.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.where(valid, differences, 0).sum(axis=1) / pairs
        squares = (np.where(valid, differences - np.expand_dims(mean, 1), 0) ** 2).sum(axis=1)
        return Paired(pairs, mean, np.where(pairs > 1, np.sqrt(squares / (pairs - 1) / pairs), np.nan))


def p_values(test: Paired) -> np.ndarray:
    """The two-sided t-test. Where all differences are equal its p would be 0, so the sign test is used."""
    from scipy import special

    with np.errstate(divide="ignore", invalid="ignore"):
        p = 2 * special.stdtr(test.pairs - 1, -np.abs(test.mean / test.error))
    return np.where(test.error == 0, np.where(test.mean == 0, 1, 0.5 ** (test.pairs - 1.0)), p)


def interval(test: Paired, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """The t-interval that covers 1 - alpha."""
    from scipy import special

    sizes, inverse = np.unique(test.pairs, return_inverse=True)
    margin = -special.stdtrit(sizes - 1, alpha / 2)[inverse].reshape(test.pairs.shape) * test.error
    return test.mean - margin, test.mean + margin


def share(effect: np.ndarray, control: np.ndarray) -> np.ndarray:
    """An effect over its control, or NaN where the control is 0."""
    return effect / np.where(control > 0, control, np.nan)


def q_values(p: np.ndarray) -> np.ndarray:
    """The Benjamini-Hochberg correction, over all the tests that could be made."""
    from scipy import stats

    q, made = np.full(p.shape, np.nan), ~np.isnan(p)
    if made.any():
        q[made] = stats.false_discovery_control(p[made])
    return q
