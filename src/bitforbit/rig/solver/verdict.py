"""Turns the evidence on an answer into its deviations, and into the reason to doubt it, if there is one.

The thresholds were chosen on the recordings of `studies.rig.corpus` that are not held out.
"""

import math
from collections.abc import Iterator

import numpy as np

from bitforbit.rig.geometry import linalg
from bitforbit.rig.results.calibration import PARAMETERS
from bitforbit.rig.solver.covariance import Uncertainty
from bitforbit.rig.solver.cross_checks import Shift
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate, sizes
from bitforbit.rig.solver.multistart import PLAIN_AGREEMENT, PLAUSIBLE
from bitforbit.rig.solver.registration import Registration

# The widest deviations that are accepted: of the translation, the rotation and the offset.
_LIMITS = np.array([0.1] * 3 + [0.0117] * 3 + [0.02])
_PATCH_LIMIT = 0.75  # of those, for a fit on patches: half of what makes an answer wrong
_GROUPS = slice(0, 3), slice(3, 6), slice(6, 7)
_CHANCE = 25.0  # Noise alone gives a shift this chi-square once in 1,000 times.
_BIASED_PLANES = 1.5  # Where planes disagree, real errors have had this many times the variance.

_MIN_AGREEMENT, _MIN_FREE_AGREEMENT = 0.16, 0.3
_MIN_MOVING_AGREEMENT = 0.25  # A drive shows no empty space, and its false minima have reached 0.2.
_MIN_FIRMNESS = 11.0  # The weakest eigenvalue, counting only the planes that agree.
_MAX_CONTRADICTED = 0.05
_MAX_LEAD_OVER_HELD = 0.25  # Along a free direction, coinciding rings alone have given a lead of 0.18.
_MORE = "Record a place with more walls, poles and corners that both sensors see"
_GUESS = "Give a guess within 45 degrees and a metre, or record a less regular place."
_FAR_GUESS = "Nothing near the guess fits as well: check it, and that both sensors see the same surfaces."
_SLIDES = ": the answer can slide there"
_VARY = "Brake, speed up and turn while you record"


def _added(shift: Shift, kept: np.ndarray) -> np.ndarray:
    """The covariance that a shift adds: its square, less what noise explains."""
    step = linalg.product(kept, (shift.step if shift.sized is None else shift.sized)[:, None])
    return shift.weight * max(0.0, 1 - _CHANCE / (shift.chi_square + 1e-9)) * step * step.T


def widened(found: Registration) -> Uncertainty:
    """Add what the cross-checks show to the uncertainty of the fit."""
    noise = found.uncertainty
    covariance = sum((_added(shift, noise.kept) for shift in found.shifts), noise.covariance)
    factor = 1.0 if found.patch_fit or found.finding.best.agreement >= PLAIN_AGREEMENT else _BIASED_PLANES
    return noise._replace(covariance=factor * covariance)


def _size(variances: np.ndarray) -> float:
    """The largest of the three groups' deviations, as a share of its limit."""
    shares = (variances / (_LIMITS * _LIMITS)).tolist()
    return math.sqrt(max(abs(math.fsum(shares[group])) for group in _GROUPS))


def _names(variances: np.ndarray) -> str:
    """Name the parameters that carry a fair part of these variances."""
    shares = variances / (_LIMITS * _LIMITS)
    return ", ".join(
        name for name, share in zip(PARAMETERS, shares, strict=True) if share >= shares.max() / 9
    )


def distance(step: list[float] | np.ndarray) -> str:
    metres, chord = sizes(step)
    clock = f" and {1e3 * abs(step[6]):.0f} ms" if abs(step[6]) >= 5e-4 else ""
    degrees = math.degrees(2 * math.asin(min(1, chord / 2)))
    return f"{metres:.2f} m{',' if clock else ' and'} {degrees:.1f} degrees{clock}"


def _mismatches(found: Registration) -> Iterator[str]:
    best, support = found.finding.best, found.finding.support
    if support and support.contradicted > _MAX_CONTRADICTED:
        yield (
            f"The clouds contradict each other: at the best fit, {support.contradicted:.0%} of their shared "
            "points lie in space that the other sensor saw through. Check that they show one scene."
        )
    if best.agreement < (_MIN_AGREEMENT if found.stationary else _MIN_MOVING_AGREEMENT):
        yield (
            "The clouds agree in some directions and contradict each other in others, in every orientation. "
            "Check that they overlap and show the same scene. If the sensors are metres apart, give a guess."
        )


def _ambiguities(found: Registration) -> Iterator[str]:
    best, uncertainty = found.finding.best, found.uncertainty
    guided = found.guess is not None and best.estimate.within(found.guess, *PLAUSIBLE)
    remedy = f"{_MORE}." if guided else _GUESS if found.guess is None else _FAR_GUESS
    free = ", ".join(
        name for name, unknown in zip(PARAMETERS[:6], uncertainty.unknown, strict=False) if unknown
    )
    if uncertainty.free_count and not guided:
        yield f"The scene is ambiguous: it leaves {free} free, with no guess near to hold on to. {remedy}"
    elif free and not guided:  # Any mount along the motion fits, each with its own offset.
        yield (
            f"The motion is ambiguous: it is too steady or too brief to tell {free} from the clock offset, "
            f"and no guess near the answer shows that the clocks agree. {_VARY}, or give a guess of both."
        )
    elif uncertainty.free_count and (
        best.agreement < _MIN_FREE_AGREEMENT or found.lead_over_held > _MAX_LEAD_OVER_HELD
    ):
        yield f"The scene is too weak to fix {free}, and the clouds do not fit well at the guess. {remedy}"
    for rival in found.finding.rivals:
        step = np.array(rival.step_from(found.solution.estimate))
        left = linalg.product(uncertainty.kept, step[:, None]).ravel()
        if not uncertainty.free_count or _size(left * left) > 3:
            yield (
                f"The scene is ambiguous: another mount, {distance(step)} away in {_names(step * step)}, "
                f"fits about as well. {remedy}"
            )


def _too_weak(variances: np.ndarray, cause: str) -> str:
    names = _names(variances)
    return f"The data is too weak to fix {names}{cause}. {_VARY if 'offset' in names else _MORE}."


def _weaknesses(found: Registration, uncertainty: Uncertainty) -> Iterator[str]:
    variances, modes = np.where(uncertainty.unknown, 0, uncertainty.covariance.diagonal()), found.modes
    fit = found.patch_fit
    if not _size(variances) <= (_PATCH_LIMIT if fit else 1):
        causes = [
            (_added(each, uncertainty.kept), f": the answer moves by {distance(each.step)} {each.way}")
            for each in found.shifts
        ]
        causes += [(fit.slack, _SLIDES), (fit.scatter, ": the parts of the scene disagree")] if fit else []
        size, cause = max((_size(added.diagonal()), cause) for added, cause in causes)
        yield _too_weak(variances, cause if size > 0.5 * _size(variances) else "")
    if found.on_planes:
        yield from _weaknesses(found.on_planes, widened(found.on_planes))
    if fit:  # The rest concerns a fit on planes.
        return
    if not uncertainty.free_count and modes.eigenvalues[0] * found.finding.best.agreement < _MIN_FIRMNESS:
        moves = modes.rows[0] * found.solution.equations.levers * _LIMITS
        yield _too_weak(moves * moves, _SLIDES)
    if not found.solution.converged:
        yield f"The estimate was still moving after its last step. {_MORE}."


def doubt(found: Registration, uncertainty: Uncertainty) -> str | None:
    """Return the first reason, the most basic, for which the answer should not be used."""
    reasons = _mismatches(found), _ambiguities(found), _weaknesses(found, uncertainty)
    return next((reason for each in reasons for reason in each), None)


def notes(found: Registration) -> Iterator[str]:
    """Yield what the user should know of an answer, even if it is accepted."""
    answer, guess = found.solution.estimate, found.guess
    if guess and not answer.within(guess, *PLAUSIBLE):
        step = answer._replace(offset_s=0.0).step_from(guess)
        yield f"The best fit lies {distance(step)} from the guess. Check the guess, and its direction."


def matters(shift: Shift, found: Registration) -> bool:
    """Whether a shift is more than three deviations of the noise, in some parameter."""
    return bool((shift.step * shift.step > 9 * found.uncertainty.covariance.diagonal() + 1e-6).any())


def of_trajectory(correction: Estimate, shift: np.ndarray) -> tuple[str, bool]:
    """Describe what the source's scans ask of its poses, and say whether the answer's shift is too much."""
    late_s, step = correction.offset_s, correction._replace(offset_s=0.0).step_from(IDENTITY)
    where = ", ".join(f"{round(metres, 2) + 0.0:.2f}" for metres in correction.translation)
    clock = f"the poses' times are {1e3 * abs(late_s):.0f} ms {'earlier' if late_s > 0 else 'later'}"
    mount = f"the source is {distance(step)} from where the poses put it ({where} m along its axes)"
    changes = [clock] * (abs(late_s) >= 5e-4) + [mount] * (_size(np.square(step)) >= 0.05)
    sentence = (
        f"The source's own scans disagree with its trajectory. They fit best if "
        f"{' and '.join(changes) or mount}, which moves the answer by {distance(shift)}, in "
        f"{_names(shift * shift)}. Check the mount, which end of a sweep the poses are stamped at, "
        "and whether they drift."
    )
    return sentence, _size(shift * shift) > 0.5
