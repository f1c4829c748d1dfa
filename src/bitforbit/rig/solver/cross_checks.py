"""Solves again in other ways, from the answer. How far the answer then moves shows what noise does not."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitforbit.rig.backends.base import Problem, Stage
from bitforbit.rig.backends.motion import median
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import Estimate, GaussNewton, Opener, Solution
from bitforbit.rig.solver.multistart import finest_stage
from bitforbit.rig.solver.problem import choose_cell_m
from bitforbit.rig.solver.sampling import Samples
from bitforbit.rig.solver.visibility import View

_STEPS = 8
# Between two equally good answers, each is off by half their distance. Other planes are the worse side.
_EQUAL, _OTHER_PLANES = 0.25, 0.1
_HALF, _HALVED_POINTS = 0.5, 30_000  # The two halves' squares are averaged.
_MAX_SHARE = 0.8  # With more, a half's shift is too small to be scaled up reliably.
_REVERSE_MAP, _REVERSE_TRIED, _REVERSE_POINTS = 100_000, 30_000, 4096


class Shift(NamedTuple):
    """How far another way of solving moved the answer."""

    way: str  # completes "The answer moves ..."
    step: np.ndarray  # (7,)
    chi_square: float  # of the step, against that way's own noise
    weight: float  # the share of its square that is the answer's own error
    sized: np.ndarray | None = None  # what counts in the step's place, if that way had less to go on


def _shift(way: str, other: Solution, answer: Estimate, weight: float) -> Shift:
    step, equations = np.array(other.estimate.step_from(answer)), other.equations
    change_m2 = linalg.product(step[None], equations.hessian, step[:, None]).item()
    return Shift(way, step, change_m2 / (equations.noise_m * equations.noise_m + 1e-12), weight)


def _again(solver: GaussNewton, start: Estimate, scale_m: float, active: slice) -> Solution:
    return solver.run(start, scale_m, active, _STEPS, tolerance_m=0.01 * solver.cell_m, skip_free=True)


def on_wider_planes(solver: GaussNewton, samples: Samples, solution: Solution, active: slice) -> Shift:
    finest = finest_stage(solver.cell_m)
    solver.begin(Stage(1, 2, 2 * finest.noise_m, finest.max_flatness), samples.fine)
    wider = _again(solver, solution.estimate, solution.scale_m, active)
    return _shift("with planes twice as wide", wider, solution.estimate, _OTHER_PLANES)


def on_halves(solver: GaussNewton, problem: Problem, solution: Solution, active: slice) -> Iterator[Shift]:
    """Solve on the early and the late points of a drive, since a trajectory's errors change over time."""
    indices, times = (
        sampling.sample_returns(problem.target, _HALVED_POINTS, problem.motion.span)[0],
        problem.target.times,
    )
    assert times is not None
    early = times[indices] < median(times[indices])
    if not early.any():
        return
    halves = []
    for half in (indices[early], indices[~early]):
        solver.begin(finest_stage(solver.cell_m), half)
        halves.append(_again(solver, solution.estimate, solution.scale_m, active))
    hessians = [half.equations.hessian + half.equations.noise_hessian for half in halves]
    for name, half, hessian in zip(("first", "second"), halves, hessians, strict=True):
        shift = _shift(f"on the {name} half of the recording", half, solution.estimate, _HALF)
        yield shift._replace(sized=as_error_of_whole(shift.step, hessian, hessians[0] + hessians[1], active))


def as_error_of_whole(step: np.ndarray, part: np.ndarray, whole: np.ndarray, active: slice) -> np.ndarray:
    """Scale a part's shift to the error that it shows in the whole. The two are their Hessians.

    A part with the share f of the information in some direction scatters by (1 - f) / f times the whole's
    variance there. So half a drive that is steady may slide far along the offset, and show little.
    """
    shares, rows = linalg.modes(part[active, active], whole[active, active])
    shares, sized = np.clip(shares, 0, _MAX_SHARE), np.zeros(7)
    along = linalg.product(rows, whole[active, active], step[active, None])
    sized[active] = linalg.product(rows.T * np.sqrt(shares / (1 - shares)), along).ravel()
    return sized


def at_another_voxel(searched: Solution, answer: Estimate) -> Shift:
    return _shift("at another voxel size", searched, answer, _OTHER_PLANES)


def on_planes(by_planes: Estimate, by_patches: Estimate) -> Shift:
    """Where patches are not firm, nothing shows which of the two ways of fitting is the better."""
    step = np.array(by_planes.step_from(by_patches))
    return Shift("with another way of fitting surfaces", step, math.inf, _HALF)


def reversed_roles(opened: Opener, problem: Problem, target_view: View, answer: Estimate) -> Iterator[Shift]:
    """Register the source's points, where the two overlap, to planes of the target. The rig is at rest."""
    start, points = answer.inverted(), sampling.sample_points(problem.source, _REVERSE_TRIED)
    shared = points[:, target_view.near(start.applied(points))]
    if not shared.size:
        return
    mapped, moved = Cloud(sampling.sample_points(problem.target, _REVERSE_MAP).T), Cloud(shared.T)
    cell_m = max(problem.cell_m, choose_cell_m(mapped))
    with opened(Problem(_narrow(mapped), _narrow(moved), problem.motion, cell_m)) as solver:
        solver.begin(finest_stage(cell_m), sampling.spread_sample(moved, _REVERSE_POINTS))
        solution = _again(solver, start, 0.25 * cell_m, slice(0, 6))
    shift = _shift("when source and target are swapped", solution, start, _EQUAL)
    yield shift._replace(step=np.array(solution.estimate.inverted().step_from(answer)))


def _narrow(cloud: Cloud) -> Cloud:
    """Convert to float32, for which the kernels are most likely compiled already."""
    return Cloud(cloud.points.astype(np.float32))
