"""How far an answer can be trusted: its free directions, by name, and the deviations of the rest."""

import math
from typing import NamedTuple

import numpy as np

from bitforbit.rig.backends.constants import SCORE_SCALE
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.se3 import add, cross
from bitforbit.rig.results.calibration import PARAMETERS, Deviations
from bitforbit.rig.solver.gauss_newton import Estimate
from bitforbit.rig.solver.normal_equations import Equations

_INVOLVED = 0.01  # A parameter is unknown once this share of it, squared, lies along free directions.
_MOVING_M_S = 0.05  # Faster than this, an unknown offset leaves the mount unknown along the motion too.
_DEGREES = 180 / math.pi


class Uncertainty(NamedTuple):
    unobservable: tuple[str, ...]
    free_directions: np.ndarray
    deviations: Deviations
    covariance: np.ndarray


def _covariance(equations: Equations, scores: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """Neighbouring points share their planes' errors, so the gradient's variance is taken between blocks.

    Where few blocks fix a direction, the fit has used up their scatter. No direction is therefore given
    less variance than independent points would leave.
    """
    shares = scores / SCORE_SCALE
    independent = equations.noise_m * equations.noise_m * equations.curvature * equations.hessian
    metric = independent + 1e-9 * equations.noise_m * equations.noise_m * equations.doubt + 1e-100 * np.eye(7)
    ratios, rows = linalg.modes(linalg.product(shares.T, shares), metric)
    back = linalg.product(rows, metric, inverse) / equations.curvature
    return linalg.product(back.T * np.maximum(ratios, 1), back)


def _named(free: np.ndarray, count: int) -> dict[int, np.ndarray]:
    """A basis of a projector's range, in which each direction is mostly one parameter."""
    found = {}
    for _ in range(count):
        main = int(np.argmax(free.diagonal()))
        found[main] = free[:, main] / free[main, main]
        free = free - found[main][:, None] * free[main]
    return dict(sorted(found.items()))


def assess(
    equations: Equations,
    scores: np.ndarray,
    active: slice,
    free: int,
    twist: np.ndarray | None,
    estimate: Estimate,
) -> Uncertainty:
    """`twist` is the trajectory's, if it is so steady that the offset was left out."""
    modes = equations.modes(active)
    onto = equations.projector(modes.rows[:free])
    kept = np.eye(7) - onto
    covariance = linalg.product(kept, _covariance(equations, scores, modes.inverse(free)), kept.T)
    directions, unknown = _named(onto, free), onto.diagonal() > _INVOLVED
    if twist is not None:
        velocity, rate = twist[:3], twist[3:]
        directions[6] = -np.array([*add(velocity, cross(rate, estimate.place)), *rate, -1]) + 0.0
        unknown |= abs(directions[6]) * equations.levers > _MOVING_M_S
        unknown[6] = True
    units = np.array([1, 1, 1, _DEGREES, _DEGREES, _DEGREES, 1])
    *mount, offset = np.where(unknown, np.inf, np.sqrt(abs(covariance.diagonal())) * units).tolist()
    return Uncertainty(
        tuple(PARAMETERS[each] for each in directions),
        np.array(list(directions.values())).reshape(-1, 7),
        Deviations._make([*mount, offset if active.stop == 7 or twist is not None else None]),
        covariance,
    )
