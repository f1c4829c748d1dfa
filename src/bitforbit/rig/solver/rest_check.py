"""Checks that scans which came with times, but without a trajectory, were taken at rest."""

from collections.abc import Iterator

import numpy as np

from bitforbit.rig.backends import motion
from bitforbit.rig.backends.base import Problem, Stage
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import IDENTITY, Opener, length_m
from bitforbit.rig.solver.multistart import finest_stage
from bitforbit.rig.solver.sampling import SWEEP_S

_SAMPLE, _MIN_WINDOW_POINTS, _MAX_WINDOW_POINTS, _TRIED = 4096, 3000, 30_000, 1024
_MOVED_M, _BETTER_FIT, _MIN_SHARE = 0.03, 1.05, 0.1
_ONE_CLOCK_S = 2.0  # Sweeps further apart than this are on two clocks, or of a rig that was parked for them.
_REMEDY = (
    "Give the source's trajectory, or make one with --odometry (rig.odometry in Python). If the rig did "
    "stand still, say so with --at-rest (at_rest=True in Python)."
)


def _span(cloud: Cloud) -> tuple[float, float] | None:
    if cloud.times is None or not len(indices := sampling.sample_returns(cloud, _SAMPLE)[0]):
        return None
    return float(cloud.times[indices].min()), float(cloud.times[indices].max())


def _window(cloud: Cloud, first_s: float, length_s: float) -> Cloud:
    assert cloud.times is not None
    inside = np.flatnonzero((cloud.times >= first_s) & (cloud.times < first_s + length_s))
    return Cloud(cloud.points[inside[sampling.stratified(len(inside), _MAX_WINDOW_POINTS)]])


def _displacements_m(opened: Opener, cloud: Cloud, span: tuple[float, float]) -> Iterator[float]:
    """Register the second sweep and the last to the first. Each that fits gives how far its points moved."""
    first_s, last_s = span
    length_s = max(0.99 * SWEEP_S, (last_s - first_s) * min(0.4, _MIN_WINDOW_POINTS / len(cloud)))
    if last_s - first_s < 1.5 * SWEEP_S and len(np.unique(np.asarray(cloud.times)[::97])) != 2:
        return  # One sweep. Two that carry only their scans' times span no more.
    early = _window(cloud, first_s, length_s)
    for start_s in dict.fromkeys([last_s - 0.99 * length_s, min(first_s + length_s, last_s)]):
        late = _window(cloud, start_s, length_s)
        if min(len(sampling.sample_returns(each, 200)[0]) for each in (early, late)) < 100:
            continue
        with opened(Problem(early, late, motion.at_rest(), 0.25)) as solver:
            indices, estimate = sampling.spread_sample(late, _TRIED), IDENTITY
            solver.begin(Stage(2, 2, 0.1, 0.25, trims=0), indices)
            estimate = solver.run(estimate, 0.7, slice(0, 6), 8, tolerance_m=0.05, skip_free=True).estimate
            solver.begin(finest_stage(0.25), indices)
            solution = solver.run(estimate, 0.125, slice(0, 6), 10, tolerance_m=0.005, skip_free=True)
            moved, still = (solver.evaluate(each, 0.05) for each in (solution.estimate, IDENTITY))
        if moved.residuals.inlier_share >= _MIN_SHARE:
            metres = length_m(solution.estimate.step_from(IDENTITY), moved.levers)
            yield metres if moved.fit > _BETTER_FIT * still.fit else 0.0


def doubt(opened: Opener, source: Cloud, target: Cloud) -> str | None:
    """Say why these clouds cannot be taken to be at rest, if their times give a reason."""
    spans = [_span(source), _span(target)]
    for name, cloud, span in zip(("source", "target"), (source, target), spans, strict=True):
        if span and (displacements_m := list(_displacements_m(opened, cloud, span))):
            if max(displacements_m) > _MOVED_M:
                return (
                    f"The {name} moved by {max(displacements_m):.2f} m or more between its scans. {_REMEDY}"
                )
            return None
    if spans[0] is None or spans[1] is None:
        return None
    apart_s = 0.5 * abs(sum(spans[1]) - sum(spans[0]))
    if 0.75 * max(SWEEP_S, *(last - first for first, last in (spans[0], spans[1]))) < apart_s < _ONE_CLOCK_S:
        return (
            f"The two sweeps were taken {apart_s:.2f} s apart, and nothing shows that the rig stood still "
            f"meanwhile. Any motion is part of this transform. {_REMEDY}"
        )
    return None
