"""The uncertainty of a solution: its unobservable directions, and the covariance of the rest."""

import math
from typing import NamedTuple

import numpy as np

from bitforbit.rig.backends.constants import SCORE_SCALE
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.se3 import add, cross
from bitforbit.rig.results.calibration import PARAMETERS, Deviations
from bitforbit.rig.solver.gauss_newton import Solution
from bitforbit.rig.solver.normal_equations import NormalEquations

_MAX_FREE_SHARE = 0.01  # A parameter is unknown once this much of it, squared, lies along free directions.
_MOVING_M_S = 0.05  # Faster than this, an unknown offset leaves the mount unknown along the motion too.
UNITS = np.array([1, 1, 1, *[180 / math.pi] * 3, 1])


class Uncertainty(NamedTuple):
    unobservable: tuple[str, ...]
    free_directions: np.ndarray
    free_count: int  # of the directions that the scene leaves free; the motion may leave one more
    kept: np.ndarray  # the projector that removes those directions
    unknown: np.ndarray  # for each parameter, whether a free direction moves it
    has_offset: bool
    covariance: np.ndarray

    def deviations(self) -> Deviations:
        *mount, offset = np.where(
            self.unknown, np.inf, np.sqrt(abs(self.covariance.diagonal())) * UNITS
        ).tolist()
        return Deviations._make([*mount, offset if self.has_offset else None])


def _covariance(
    equations: NormalEquations, scores: np.ndarray, inverse: np.ndarray, active: slice
) -> np.ndarray:
    """Compute a cluster-robust (sandwich) covariance, with spatial blocks as the clusters.

    Neighbouring points share their planes' errors, so they are not independent. Where only a few blocks
    constrain a direction, the fit absorbs their scatter, so the variance of independent points is the floor.
    """
    block_gradients = scores[:, active] / SCORE_SCALE
    noise_m = equations.noise_m
    independent = noise_m * noise_m * equations.curvature * equations.hessian
    metric = independent + 1e-9 * noise_m * noise_m * equations.noise_hessian + 1e-100 * np.eye(7)
    metric = metric[active, active]  # On a steady drive the offset's row repeats the others.
    ratios, rows = linalg.modes(linalg.product(block_gradients.T, block_gradients), metric)
    propagated = linalg.product(rows, metric, inverse[active]) / equations.curvature
    return linalg.product(propagated.T * np.maximum(ratios, 1), propagated)


def _basis_by_parameter(projector: np.ndarray, count: int) -> dict[int, np.ndarray]:
    """Return a basis of a projector's range, keyed by the parameter that dominates each vector."""
    basis = {}
    for _ in range(count):
        parameter = int(np.argmax(projector.diagonal()))
        basis[parameter] = projector[:, parameter] / projector[parameter, parameter]
        projector = projector - basis[parameter][:, None] * projector[parameter]
    return dict(sorted(basis.items()))


def estimate_uncertainty(
    solution: Solution, scores: np.ndarray, active: slice, free_count: int, twist: np.ndarray | None
) -> Uncertainty:
    """Name the free directions, and give each parameter's standard deviation.

    `scores` is the gradient by spatial block. `twist` is the trajectory's velocity if that is constant, in
    which case the offset was not estimated.
    """
    equations, estimate = solution.equations, solution.estimate
    modes = equations.modes(active)
    free_count = max(free_count, int((modes.eigenvalues < 1).sum()))  # The last step may have lost matches.
    projector = equations.projector(modes.rows[:free_count])
    complement = np.eye(7) - projector
    robust = _covariance(equations, scores, modes.inverse(free_count), active)
    covariance = linalg.product(complement, robust, complement.T)
    directions, unknown = _basis_by_parameter(projector, free_count), projector.diagonal() > _MAX_FREE_SHARE
    if twist is not None:
        velocity, rate = twist[:3], twist[3:]
        directions[6] = -np.array([*add(velocity, cross(rate, estimate.translation)), *rate, -1]) + 0.0
        unknown |= abs(directions[6]) * equations.levers > _MOVING_M_S
        unknown[6] = True
    return Uncertainty(
        tuple(PARAMETERS[direction] for direction in directions),
        np.array(list(directions.values())).reshape(-1, 7),
        free_count,
        complement,
        unknown,
        active.stop == 7 or twist is not None,
        covariance,
    )
