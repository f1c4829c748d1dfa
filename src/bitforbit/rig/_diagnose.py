"""Samples of a calibration's clouds, residuals and costs, for its report."""

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.rig.backends.base import Problem, backend
from bitforbit.rig.geometry.se3 import add, dot, turned
from bitforbit.rig.results.calibration import Calibration, Diagnosis
from bitforbit.rig.solver import problem as posing
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import Descent, Estimate
from bitforbit.rig.solver.multistart import finest

_POINTS, _COST_POINTS = 30_000, 4096
_OFFSETS_S = np.arange(-20, 21) / 200
_AT_ORIGIN = Estimate([0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0], 0.0)


def _placed(problem: Problem, of_target: bool, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """Some points' numbers, and (3, n) of where they are, from the motion's origin."""
    cloud, motion = problem.target if of_target else problem.source, problem.motion
    chosen, _ = sampling.returns(cloud, _POINTS, motion.span)
    times = np.zeros(len(chosen)) if cloud.times is None else cloud.times[chosen] - motion.epoch_s
    pose, _ = motion.poses(times + estimate.offset_s)
    carried = add(turned(estimate.turn, list(cloud.points[chosen].T.astype(np.float64))), estimate.place)
    return chosen, np.array(add(turned(list(pose[3:]), carried), list(pose[:3])))


def diagnose(
    result: Calibration,
    source: posing.CloudLike,
    target: posing.CloudLike,
    trajectory: posing.TrajectoryLike | None = None,
    *,
    device: str = "auto",
    threads: int | None = None,
) -> Diagnosis:
    """Takes the clouds and the trajectory that gave the result."""
    where, threads = devices.resolve(device), pool.thread_count(threads)
    problem = posing.pose(source, target, trajectory, result.voxel_m)
    stage, scale_m = finest(problem.cell_m), 0.5 * problem.cell_m
    found = Estimate.of(result.transform, result.offset_s)
    offsets_s = _OFFSETS_S[: 0 if trajectory is None else None] + result.offset_s
    clouds, residuals, costs = [_placed(problem, False, _AT_ORIGIN)[1]], [], []
    with backend(where).opened(problem, where, threads) as engine:
        descent = Descent(engine, problem.cell_m)
        for estimate in (Estimate.of(result.initial), found):
            chosen, world = _placed(problem, True, estimate)
            descent.begin(stage, chosen)
            descent.evaluate(estimate, scale_m)
            *normal, distance, weight, _ = engine.planes()
            clouds.append(world)
            residuals.append(np.where(weight > 0, dot(normal, list(world)) - distance, np.nan))
        descent.begin(stage, chosen[sampling.spread(len(chosen), _COST_POINTS)])
        for offset_s in offsets_s.tolist():
            equations = descent.evaluate(found._replace(offset_s=offset_s), scale_m)
            costs.append(1 - equations.fit / max(1, equations.residuals.points))
    mapped, before, after = (each.T + problem.motion.origin for each in clouds)
    return Diagnosis(mapped, before, after, residuals[0], residuals[1], offsets_s, np.array(costs))
