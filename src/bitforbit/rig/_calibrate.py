"""The whole calibration."""

import math
import time
from typing import Any

from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig.backends.base import backend
from bitforbit.rig.geometry import se3
from bitforbit.rig.results.calibration import Calibration, Deviations, Residuals
from bitforbit.rig.solver import covariance as uncertainty
from bitforbit.rig.solver import problem as posing
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import MIN_MATCHES, Descent, Estimate
from bitforbit.rig.solver.multistart import Search, finest

_MAX_STEPS = 50
_LEAST_OVERLAP = 0.02
_DISAGREED = (
    "The clouds agree in some directions and contradict each other in others. Check that they overlap and "
    "show the same scene, and give a guess within 45 degrees and a metre."
)
_UNSETTLED = f"The estimate was still moving after {_MAX_STEPS} steps. Give more points, or a richer scene."


def calibrate(
    source: posing.CloudLike,
    target: posing.CloudLike,
    trajectory: posing.TrajectoryLike | None = None,
    initial: Any = None,
    device: str = "auto",
    threads: int | None = None,
    *,
    voxel_m: float = 0.5,
    progress: Progress | None = None,
) -> Calibration:
    """Find T_source_target and the offset of the target's clock.

    `trajectory` holds the source's poses; without it the rig is at rest. `initial` is a 4 x 4 guess, or a
    file of one. `voxel_m` is the width of the smallest planes. Clouds that do not overlap are an `Error`.
    """
    began, progress = time.perf_counter(), progress or quiet
    where, threads = devices.resolve(device), pool.thread_count(threads)
    with pool.default_float_mode():
        initial, problem = posing.guess(initial), posing.pose(source, target, trajectory, voxel_m)
        guess, samples = Estimate.of(initial), sampling.samples(problem)
        active = slice(0, 6 if trajectory is None or samples.twist is not None else 7)
        progress("Calibrating", 0, 3)
        with backend(where).opened(problem, where, threads) as engine:
            posing.check_covered(engine.source_points, len(samples.fine))
            progress("Calibrating", 1, 3)
            descent = Descent(engine, problem.cell_m)
            found = Search(descent, samples, active).run(guess)
            reached = found.reached
            _check_overlap(reached.equations.residuals)
            progress("Calibrating", 2, 3)

            descent.begin(finest(problem.cell_m), samples.held_out)
            held_out = descent.evaluate(reached.estimate, reached.scale_m).residuals
            descent.begin(finest(problem.cell_m), None, scored=True)
            most = _MAX_STEPS if found.agreed else 1
            reached = descent.run(reached.estimate, reached.scale_m, active, most, skip_free=True)
            modes = reached.equations.modes(active)
            free = descent.free(reached, modes)
            if modes.free:
                reached = descent.run(reached.estimate, reached.scale_m, active, most, held=(guess, free))
            estimate, equations, scores = reached.estimate, reached.equations, engine.scores()
        _check_overlap(equations.residuals)
        names, directions, deviations, covariance = uncertainty.assess(
            equations, scores, active, free, samples.twist, estimate
        )
        transform = se3.matrices(estimate.turn, estimate.place)
    doubt = _DISAGREED if not found.agreed else None if reached.settled else _UNSETTLED
    if doubt:
        deviations = Deviations._make(None if each is None else math.inf for each in deviations)
    progress("Calibrating", 3, 3)
    return Calibration(
        transform=transform,
        offset_s=estimate.offset_s,
        converged=doubt is None,
        doubt=doubt,
        unobservable=names,
        free_directions=directions,
        deviations=deviations,
        covariance=covariance,
        fitted=equations.residuals,
        held_out=held_out,
        gate_m=descent.gate_m(equations.scale_m),
        iterations=descent.passes,
        initial=initial,
        voxel_m=float(voxel_m),
        source_points=engine.source_points,
        device=where.name,
        device_description=where.description,
        wall_s=time.perf_counter() - began,
    )


def _check_overlap(residuals: Residuals) -> None:
    if residuals.inliers < MIN_MATCHES or residuals.inlier_share < _LEAST_OVERLAP:
        raise Error(
            f"The clouds do not overlap: at best {residuals.inliers:,} of {residuals.points:,} target points "
            "tried lie on a plane of the source. Check that both are in metres and see the same flat "
            "surfaces, and give a guess within 45 degrees and a metre."
        )
