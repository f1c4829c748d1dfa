"""The calibration, from its inputs to its result."""

import math
import time
from typing import Any

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig.backends.base import backend
from bitforbit.rig.geometry import se3
from bitforbit.rig.results.calibration import Calibration, Deviations, Residuals
from bitforbit.rig.solver.covariance import estimate_uncertainty
from bitforbit.rig.solver.gauss_newton import MIN_MATCHES, Estimate, GaussNewton, Solution
from bitforbit.rig.solver.multistart import Hypothesis, MultiStart, finest_stage
from bitforbit.rig.solver.problem import CloudLike, TrajectoryLike, initial_guess, make_problem
from bitforbit.rig.solver.sampling import sample_target

_MAX_STEPS = 50
_MIN_COVERED = 50
_MIN_OVERLAP = 0.02
_INCONSISTENT = (
    "The clouds agree in some directions and contradict each other in others. Check that they overlap and "
    "show the same scene, and give a guess within 45 degrees and a metre."
)
_UNSTABLE = f"The estimate was still moving after {_MAX_STEPS} steps. Give more points, or a richer scene."


def calibrate(
    source: CloudLike,
    target: CloudLike,
    trajectory: TrajectoryLike | None = None,
    initial: Any = None,
    device: str = "auto",
    threads: int | None = None,
    *,
    voxel_m: float = 0.5,
    progress: Progress | None = None,
) -> Calibration:
    """Find the extrinsic transform and the clock offset between two LiDARs.

    The source's points become a map of planes, and the target's are registered to it by robust point-to-plane
    Gauss-Newton. Check `converged` and `unobservable` before you use the result.

    Args:
        source: The reference sensor's points, in metres, in its own frame and not deskewed: a `Cloud`, an (n,
            3) array, or a path that `load_cloud` reads. Make the denser sensor the source.
        target: The points of the sensor to be located, in the same forms.
        trajectory: The source's world poses, on the source's clock: a `Trajectory`, or a path that
            `load_trajectory` reads. Without one the rig is at rest, and no offset is estimated.
        initial: A 4 x 4 guess of T_source_target, or anything that `load_transform` reads; the identity if
            left out. It may be 45 degrees and a metre off.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference". All give the same bits.
        threads: The most CPU threads to use; all if left out.
        voxel_m: The width of the smallest planes, from 0.05 to 10 metres.
        progress: Called with a label, the steps done and their total.

    Returns:
        The transform and the offset, with their uncertainty and residuals.

    Raises:
        Error: An input is malformed, the clouds do not overlap, they fit only near the inverse of the guess,
            or the device is missing.

    Examples:
        >>> from bitforbit import rig
        >>> from bitforbit.studies.rig import scenes
        >>> drive = scenes.planted(10_000)  # synthetic, with an offset of 25 ms
        >>> result = rig.calibrate(drive.source, drive.target, drive.trajectory, drive.guess())
        >>> result.converged, result.unobservable, round(result.offset_s, 3)
        (True, (), 0.025)
    """
    began, progress = time.perf_counter(), progress or quiet
    resolved, threads = devices.resolve(device), pool.thread_count(threads)
    with pool.default_float_mode():
        initial, problem = initial_guess(initial), make_problem(source, target, trajectory, voxel_m)
        guess, samples = Estimate.from_transform(initial), sample_target(problem)
        # The clock offset is the seventh parameter. Rest or a constant twist cannot show it.
        active = slice(0, 6 if trajectory is None or samples.twist is not None else 7)
        progress("Calibrating", 0, 3)
        with backend(resolved).opened(problem, resolved, threads) as engine:
            _check_coverage(engine.source_points, len(samples.fine))
            progress("Calibrating", 1, 3)
            solver = GaussNewton(engine, problem.cell_m)
            coarse = MultiStart(solver, samples, active).run(guess)
            _check_overlap(coarse.solution)
            progress("Calibrating", 2, 3)
            held_out = _held_out_residuals(solver, coarse.solution, samples.held_out)
            solution, free_count = _refine_on_all_points(solver, coarse, guess, active)
            scores = engine.scores()
        _check_overlap(solution)
        uncertainty = estimate_uncertainty(solution, scores, active, free_count, samples.twist)
        transform = se3.matrices(solution.estimate.rotation, solution.estimate.translation)
    failure = _INCONSISTENT if not coarse.consistent else None if solution.converged else _UNSTABLE
    unknown = Deviations._make(None if sigma is None else math.inf for sigma in uncertainty.deviations)
    progress("Calibrating", 3, 3)
    return Calibration(
        transform=transform,
        offset_s=solution.estimate.offset_s,
        converged=failure is None,
        doubt=failure,
        unobservable=uncertainty.unobservable,
        free_directions=uncertainty.free_directions,
        deviations=unknown if failure else uncertainty.deviations,
        covariance=uncertainty.covariance,
        fitted=solution.equations.residuals,
        held_out=held_out,
        gate_m=solver.gate_m(solution.equations.scale_m),
        iterations=solver.passes,
        initial=initial,
        voxel_m=float(voxel_m),
        source_points=engine.source_points,
        device=resolved.name,
        device_description=resolved.description,
        wall_s=time.perf_counter() - began,
    )


def _held_out_residuals(solver: GaussNewton, solution: Solution, indices: np.ndarray) -> Residuals:
    solver.begin(finest_stage(solver.cell_m), indices)
    return solver.evaluate(solution.estimate, solution.scale_m).residuals


def _refine_on_all_points(
    solver: GaussNewton, coarse: Hypothesis, guess: Estimate, active: slice
) -> tuple[Solution, int]:
    """Return the final solution, with its free directions back at the guess, and how many those are."""
    solver.begin(finest_stage(solver.cell_m), None, scored=True)
    start, steps = coarse.solution, _MAX_STEPS if coarse.consistent else 1
    solution = solver.run(start.estimate, start.scale_m, active, steps, skip_free=True)
    modes = solution.equations.modes(active)
    free_count = solver.count_free_directions(solution, modes)
    if modes.free:
        solution = solver.run(solution.estimate, solution.scale_m, active, steps, prior=(guess, free_count))
    return solution, free_count


def _check_coverage(source_points: int, target_points: int) -> None:
    if min(source_points, target_points) < _MIN_COVERED:
        name = "source" if source_points < target_points else "target"
        raise Error(
            f"The trajectory covers next to none of the {name}'s points. Check that both are on one clock, "
            "and that it has no long gaps or jumps."
        )


def _check_overlap(solution: Solution) -> None:
    residuals = solution.equations.residuals
    if residuals.inliers < MIN_MATCHES or residuals.inlier_share < _MIN_OVERLAP:
        raise Error(
            f"The clouds do not overlap: at best {residuals.inliers:,} of {residuals.points:,} target points "
            "tried lie on a plane of the source. Check that both are in metres and see the same flat "
            "surfaces, and give a guess within 45 degrees and a metre."
        )
