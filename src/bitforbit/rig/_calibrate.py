"""The calibration, from its inputs to its result."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig.backends import motion
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io.errors import check_number
from bitforbit.rig.results.calibration import Calibration, Deviations
from bitforbit.rig.solver import problem as inputs
from bitforbit.rig.solver import rest_check, trajectory_check, verdict
from bitforbit.rig.solver.cross_checks import Shift
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate, Opener
from bitforbit.rig.solver.multistart import NEAR, PLAUSIBLE
from bitforbit.rig.solver.problem import CloudLike, TrajectoryLike
from bitforbit.rig.solver.registration import NoFit, Registration, register


def calibrate(
    source: CloudLike,
    target: CloudLike,
    trajectory: TrajectoryLike | None = None,
    initial: Any = None,
    device: str = "auto",
    threads: int | None = None,
    *,
    voxel_m: float | None = None,
    initial_offset_s: float = 0.0,
    at_rest: bool = False,
    progress: Progress | None = None,
) -> Calibration:
    """Find the extrinsic transform and the clock offset between two LiDARs.

    The source's points become a map of planes, and the target's are registered to it by robust point-to-plane
    Gauss-Newton. At rest, a last fit closes the gaps in flat patches that both clouds share. The answer is
    tested against rival minima, the space that each sensor saw through, and other ways of solving; a
    trajectory against the source's own scans. Check `converged` and `unobservable` before you use the result.

    Args:
        source: The reference sensor's points, in metres, in its own frame and not deskewed: a `Cloud`, an (n,
            3) array, or a path that `load_cloud` reads. Make the denser sensor the source.
        target: The points of the sensor to be located, in the same forms.
        trajectory: The source's world poses, on the source's clock: a `Trajectory`, or a path that
            `load_trajectory` reads. Without one the rig is at rest, and no offset is estimated.
        initial: A 4 x 4 guess of T_source_target, or anything that `load_transform` reads. It may be 45
            degrees and a metre off. Without one, or if nothing near it fits, all orientations are searched.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference". All give the same bits.
        threads: The most CPU threads to use; all if left out.
        voxel_m: The width of the smallest planes, from 0.05 to 10 metres; chosen from the source's ranges
            and density if left out: 0.5 m outdoors, and down to 0.125 m in a room.
        initial_offset_s: A guess of the seconds to add to the target's times, good to 0.2 s.
        at_rest: Whether the rig is known to have stood still. Otherwise, without a trajectory, scans whose
            times show or allow motion do not converge.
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
    opened = Opener(devices.resolve(device), pool.thread_count(threads))
    check_number("initial_offset_s", initial_offset_s, -1e11, 1e11)
    if at_rest and trajectory is not None:
        raise Error("A rig at rest has no trajectory. Leave out one of the two.")
    with pool.default_float_mode():
        guess, trajectory = inputs.initial_guess(initial), inputs.as_trajectory(trajectory)
        source = inputs.as_cloud(source, "source", trajectory is not None)
        target = inputs.as_cloud(target, "target", trajectory is not None)
        problem = inputs.make_problem(source, target, trajectory, voxel_m, initial_offset_s)
        progress("Calibrating", 0, 2)
        doubt, notes = None, list[str]()
        if trajectory is None and not at_rest:
            doubt = rest_check.doubt(opened, source, inputs.shifted(target, initial_offset_s))
        try:
            found = register(opened, problem, Estimate.from_transform(guess), initial is not None)
        except NoFit as error:
            raise NoFit(f"{error} {doubt or _clock_remedy(problem, initial_offset_s)}".strip()) from None
        progress("Calibrating", 1, 2)
        if trajectory is not None:
            found, doubt, notes = _with_poses_checked(opened, problem, trajectory, found)
        uncertainty = verdict.widened(found)
        if reason := verdict.doubt(found, uncertainty):
            if notes:  # Wrong poses smear the map, which then looks like a weak scene.
                reason = f"{notes.pop()} {reason}"
            remedy = _clock_remedy(problem, initial_offset_s)
            doubt = f"{reason} {remedy}" if remedy else doubt or reason
        else:
            _check_direction(found)
    estimate, deviations = found.solution.estimate, uncertainty.deviations()
    progress("Calibrating", 2, 2)
    return Calibration(
        transform=estimate.matrix(),
        offset_s=0.0 if trajectory is None else initial_offset_s + estimate.offset_s,
        converged=doubt is None,
        doubt=doubt,
        unobservable=uncertainty.unobservable,
        free_directions=uncertainty.free_directions,
        deviations=Deviations._make(None if each is None else math.inf for each in deviations)
        if doubt
        else deviations,
        covariance=uncertainty.covariance,
        fitted=found.fitted,
        held_out=found.held_out,
        gate_m=found.gate_m,
        iterations=opened.passes,
        initial=guess,
        voxel_m=2 * problem.cell_m,
        source_points=found.source_points,
        device=opened.device.name,
        device_description=opened.device.description,
        wall_s=time.perf_counter() - began,
        initial_offset_s=0.0 if trajectory is None else float(initial_offset_s),
        notes=(*notes, *verdict.notes(found)),
    )


def _clock_remedy(problem: Problem, offset_s: float) -> str:
    if problem.target.times is None:
        return ""
    return inputs.clock_remedy(inputs.span(problem.source), inputs.span(problem.target), offset_s) or ""


def _with_poses_checked(
    opened: Opener, problem: Problem, trajectory: Trajectory, found: Registration
) -> tuple[Registration, str | None, list[str]]:
    """Add the errors of the poses that the source's scans show or leave open, with a doubt and notes."""
    active = slice(0, 6 if "offset" in found.uncertainty.unobservable else 7)
    check = trajectory_check.check(problem, found.solution.estimate, active, found.finding.support is None)
    step = check.shift
    if check.significant:
        step = _shift_by_poses(opened, problem, trajectory, check.correction, found)
    shift = Shift("along the poses that the source's scans ask for", step, math.inf, 1.0)
    way = "with an error of the poses that the source's scans cannot rule out"
    spreads = [Shift(way, spread, math.inf, 1.0) for spread in check.spreads]
    checked = replace(found, shifts=[*found.shifts, shift, *spreads])
    if not check.significant:
        return checked, None, []
    note, decisive = verdict.of_trajectory(check.correction, step)
    if not decisive:
        return checked, None, [note] * verdict.matters(shift, found)
    reason = verdict.doubt(found, verdict.widened(found))  # An answer that is loose moves with any poses.
    return checked, f"{note} {reason}" if reason else note, []


def _shift_by_poses(
    opened: Opener, problem: Problem, trajectory: Trajectory, correction: Estimate, found: Registration
) -> np.ndarray:
    """Solve again along the trajectory that the source's own scans ask for."""
    mount = linalg.product(np.eye(4) if trajectory.mount is None else trajectory.mount, correction.matrix())
    corrected = Trajectory(trajectory.times - correction.offset_s, trajectory.poses, mount)
    answer = found.solution.estimate
    try:
        moved = replace(problem, motion=motion.segment_trajectory(corrected, *problem.motion.span))
        step = register(opened, moved, answer, True).solution.estimate.step_from(answer)
    except NoFit:
        step = correction.step_from(IDENTITY)
    return np.array(step)


def _check_direction(found: Registration) -> None:
    answer, guess = found.solution.estimate, found.guess
    if guess and not answer.within(guess, *PLAUSIBLE) and answer.within(guess.inverted(), *NEAR):
        raise NoFit(
            "The clouds fit near the inverse of the guess, and not near the guess. Give T_source_target, "
            "which takes target points into the source's frame, or swap the clouds."
        )
