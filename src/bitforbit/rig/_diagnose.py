"""Samples of a calibration's clouds, residuals and costs, for its report."""

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.geometry.se3 import dot
from bitforbit.rig.results.calibration import Calibration, Diagnosis
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate, Opener
from bitforbit.rig.solver.multistart import finest_stage
from bitforbit.rig.solver.problem import CloudLike, TrajectoryLike, make_problem

_POINTS, _COST_POINTS = 30_000, 4096
_OFFSETS_S = np.arange(-20, 21) / 200


def _world_points(problem: Problem, of_target: bool, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample's indices, and its (3, n) positions relative to the motion's origin."""
    cloud = problem.target if of_target else problem.source
    indices, _ = sampling.sample_returns(cloud, _POINTS, problem.motion.span)
    return indices, sampling.in_world(problem, cloud, indices, estimate)


def diagnose(
    result: Calibration,
    source: CloudLike,
    target: CloudLike,
    trajectory: TrajectoryLike | None = None,
    *,
    device: str = "auto",
    threads: int | None = None,
) -> Diagnosis:
    """Sample a calibration's clouds, residuals and cost, for the plots of its report.

    Args:
        result: What `calibrate` returned.
        source: The source cloud that gave the result.
        target: The target cloud that gave the result.
        trajectory: The trajectory that gave the result, if there was one.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".
        threads: The most CPU threads to use; all if left out.

    Returns:
        Up to 30,000 points of each cloud with their residuals, and the cost within 0.1 s of the offset. Give
        it to `save`.

    Raises:
        Error: An input is malformed, or the device is missing.

    Examples:
        >>> from bitforbit import rig
        >>> from bitforbit.studies.rig import scenes
        >>> drive = scenes.planted(10_000)
        >>> result = rig.calibrate(drive.source, drive.target, drive.trajectory, drive.guess())
        >>> diagnosis = rig.diagnose(result, drive.source, drive.target, drive.trajectory)
        >>> round(float(diagnosis.offsets_s[diagnosis.costs.argmin()]), 3)
        0.025
    """
    opened = Opener(devices.resolve(device), pool.thread_count(threads))
    problem = make_problem(source, target, trajectory, result.voxel_m, result.initial_offset_s)
    stage, scale_m = finest_stage(problem.cell_m), 0.5 * problem.cell_m
    calibrated = Estimate.from_transform(result.transform, result.offset_s - result.initial_offset_s)
    offsets_s = _OFFSETS_S[: 0 if trajectory is None else None] + result.offset_s
    clouds, residuals, costs = [_world_points(problem, False, IDENTITY)[1]], [], []
    with opened(problem) as solver:
        for estimate in (Estimate.from_transform(result.initial), calibrated):
            indices, world = _world_points(problem, True, estimate)
            solver.begin(stage, indices)
            solver.evaluate(estimate, scale_m)
            *normal, distance, weight, _ = solver.planes()
            clouds.append(world)
            residuals.append(np.where(weight > 0, dot(normal, list(world)) - distance, np.nan))
        solver.begin(stage, indices[sampling.stratified(len(indices), _COST_POINTS)])
        for offset_s in (offsets_s - result.initial_offset_s).tolist():
            equations = solver.evaluate(calibrated._replace(offset_s=offset_s), scale_m)
            costs.append(1 - equations.fit / max(1, equations.residuals.points))
    source_points, before, after = (cloud.T + problem.motion.origin for cloud in clouds)
    return Diagnosis(source_points, before, after, residuals[0], residuals[1], offsets_s, np.array(costs))
