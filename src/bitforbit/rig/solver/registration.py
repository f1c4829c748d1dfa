"""Solves one problem, and gathers the evidence on its answer."""

from dataclasses import dataclass, replace

from bitforbit.core.errors import Error
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.results.calibration import Residuals
from bitforbit.rig.solver import cross_checks, sampling
from bitforbit.rig.solver.covariance import Uncertainty, estimate_uncertainty
from bitforbit.rig.solver.cross_checks import Shift
from bitforbit.rig.solver.gauss_newton import MIN_MATCHES, Estimate, GaussNewton, Opener, Solution
from bitforbit.rig.solver.multistart import PLAUSIBLE, SAME, Finding, MultiStart, finest_stage
from bitforbit.rig.solver.normal_equations import Modes
from bitforbit.rig.solver.patch_fit import Fit, PatchFit
from bitforbit.rig.solver.problem import choose_cell_m
from bitforbit.rig.solver.sampling import Samples

_MAX_STEPS = 50
_MIN_COVERED = 50
_MIN_OVERLAP = 0.02
_MIN_UNTHINNED_AGREEMENT = 0.8  # A sparse real sweep has agreed with itself by only 0.83.
_FINEST_SEARCH_CELL_M = 0.125  # Finer planes would not reach a far guess.
_NEAR_RIVAL, _MAX_SETTLED_RIVALS = (0.999, 0.4), 4  # 5 degrees
_MAX_OVERRULED_M = 0.1  # Rings that attract each other turn an answer, but hardly move it.


class NoFit(Error):
    """The clouds are well formed, but do not fit together as they were given."""


@dataclass(frozen=True)
class Registration:
    """An answer, with everything that the verdict on it needs."""

    solution: Solution
    modes: Modes
    uncertainty: Uncertainty  # without the shifts
    finding: Finding
    shifts: list[Shift]
    guess: Estimate | None
    lead_over_held: float  # of the search's answer, over that answer with its free directions at the guess
    fitted: Residuals
    held_out: Residuals
    gate_m: float
    source_points: int
    stationary: bool
    patch_fit: Fit | None = None  # If there is one, the estimate and the uncertainty come from it.
    on_planes: "Registration | None" = None  # the fit before that one, if it must pass the verdict too


def register(opened: Opener, problem: Problem, start: Estimate, guessed: bool) -> Registration:
    """`start` is the user's guess if `guessed`, and otherwise the identity."""
    # The search has its own planes, unless the user's wide ones are needed to reach a long drive.
    own_m = max(choose_cell_m(problem.source), _FINEST_SEARCH_CELL_M)
    vast = max(abs(problem.motion.segments[:, 6:9]).max() / 30_000, problem.cell_m / 8) > own_m
    search = problem if vast else replace(problem, cell_m=own_m)
    samples = sampling.sample_target(problem)
    # The clock offset is the seventh parameter. Rest, a constant twist or a brief recording cannot show it.
    active = slice(0, 6 if problem.target.times is None or samples.twist is not None else 7)
    with opened(search) as searcher:
        _check_coverage(searcher.source_points, len(samples.fine))
        multistart = MultiStart(searcher, search, samples, active)
        finding = multistart.run(start, guessed)
        _check_overlap(finding.best.solution.equations.residuals)
        guess = start if guessed and finding.best.estimate.within(start, *PLAUSIBLE) else None
        if search.cell_m == problem.cell_m:
            found = _refine(searcher, problem, samples, active, finding, guess)
        else:
            with opened(problem) as solver:
                found = _refine(solver, problem, samples, active, finding, guess)
            if planes := _rests_on_planes(found):
                planes.shifts.append(
                    cross_checks.at_another_voxel(finding.best.solution, planes.solution.estimate)
                )
        if found.uncertainty.free_count and finding.support:
            held = multistart.support_at(found.solution.estimate)
            found = replace(found, lead_over_held=finding.support.lead_over(held))
    if finding.support and problem.target.times is None and (planes := _rests_on_planes(found)):
        view = multistart.poll.views[1]
        planes.shifts.extend(cross_checks.reversed_roles(opened, problem, view, planes.solution.estimate))
    return replace(found, guess=start if guessed else None)


def _refine(
    solver: GaussNewton,
    problem: Problem,
    samples: Samples,
    active: slice,
    finding: Finding,
    guess: Estimate | None,
) -> Registration:
    """Solve on the finest planes and on many points. Free directions go back to the guess, if any."""
    stage, searched = finest_stage(solver.cell_m), finding.best.solution
    scale_m = min(searched.scale_m, 0.5 * solver.cell_m) if finding.support is None else 0.5 * solver.cell_m
    solver.begin(stage, samples.held_out)
    held_out = solver.evaluate(searched.estimate, min(searched.scale_m, scale_m)).residuals
    # Where planes disagree, their errors outweigh the noise, and more points on one plane only add its bias.
    even = samples.stationary and finding.best.agreement < _MIN_UNTHINNED_AGREEMENT
    solver.begin(stage, sampling.even_sample(problem.target, solver.cell_m) if even else None, scored=True)
    solution = solver.run(searched.estimate, scale_m, active, _MAX_STEPS, skip_free=True)
    modes = solution.equations.modes(active)
    free_count = solver.count_free_directions(solution, modes)
    if modes.free:
        prior = guess or solution.estimate, free_count
        solution = solver.run(solution.estimate, solution.scale_m, active, _MAX_STEPS, prior=prior)
    uncertainty = estimate_uncertainty(solution, solver.scores(), active, free_count, samples.twist)
    shifts = [cross_checks.on_wider_planes(solver, samples, solution, active)]
    if finding.support and not samples.stationary:
        shifts += cross_checks.on_halves(solver, problem, solution, active)
    gate_m = solver.gate_m(solution.equations.scale_m)
    found = Registration(
        solution, solution.equations.modes(active), uncertainty, finding, shifts, guess, 0.0,
        solution.equations.residuals, held_out, gate_m, solver.source_points, samples.stationary,
    )  # fmt: skip
    if problem.target.times is None and not (finding.best.plain or uncertainty.free_count):
        found = _on_patches(problem, found)
    if not (even or found.patch_fit):
        return found
    solver.begin(stage, None)
    return replace(found, fitted=solver.evaluate(found.solution.estimate, solution.scale_m).residuals)


def _on_patches(problem: Problem, found: Registration) -> Registration:
    """Solve again on the patches that the clouds share."""
    fitter = PatchFit(problem, found.solution.estimate)
    fit = fitter.fit(found.solution.estimate)
    if fit is None:
        return found
    fixed = found.uncertainty._replace(covariance=fit.covariance)
    finding = found.finding._replace(rivals=_still_apart(fitter, fit.estimate, found.finding.rivals))
    solution = found.solution._replace(estimate=fit.estimate)
    patched = replace(found, solution=solution, uncertainty=fixed, finding=finding, shifts=[], patch_fit=fit)
    if fit.firm and fit.estimate.within(found.solution.estimate, 0.0, _MAX_OVERRULED_M):
        return patched
    shift = cross_checks.on_planes(found.solution.estimate, fit.estimate)
    return replace(patched, shifts=[shift], on_planes=found)


def _rests_on_planes(found: Registration) -> Registration | None:
    """Return the fit on planes, unless a firm one on patches has overruled it."""
    return found.on_planes if found.patch_fit else found


def _still_apart(fitter: PatchFit, answer: Estimate, rivals: list[Estimate]) -> list[Estimate]:
    """Drop the rivals that patches bring to the answer, up to the first that stays apart."""
    joined = [answer]
    for at, rival in enumerate(rivals):
        if any(rival.within(each, *SAME) for each in joined):
            continue
        tried = len(joined) <= _MAX_SETTLED_RIVALS and rival.within(answer, *_NEAR_RIVAL)
        if not (tried and (settled := fitter.settle(rival)) and settled.within(answer, *SAME)):
            return rivals[at:]
        joined.append(rival)
    return []


def _check_coverage(source_points: int, target_points: int) -> None:
    if min(source_points, target_points) < _MIN_COVERED:
        name = "source" if source_points < target_points else "target"
        raise Error(
            f"The trajectory covers next to none of the {name}'s points. Check that both are on one clock, "
            "and that it has no long gaps or jumps."
        )


def _check_overlap(residuals: Residuals) -> None:
    if residuals.inliers < MIN_MATCHES or residuals.inlier_share < _MIN_OVERLAP:
        raise NoFit(
            f"The clouds do not overlap: in any orientation, at best {residuals.inliers:,} of "
            f"{residuals.points:,} target points tried lie on a plane of the source. Check that both are in "
            "metres and see the same flat surfaces. If the sensors are metres apart, give a guess."
        )
