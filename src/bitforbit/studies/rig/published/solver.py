"""Levenberg-Marquardt on the mount, inside a three-point pattern search on the clock offset."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.rig import Cloud, Trajectory
from bitforbit.studies.rig.published import cpu, matching

_BOUND_S, _FINEST_S = 0.2, 0.001
_FRAME_S, _HELD_OUT = 0.1, 0.2
_MAX_MATCHINGS, _MAX_STEPS = 8, 10
_SMALL_STEP, _SMALL_MOVE = 1e-4, 2e-3  # metres or radians: of one step, and of a whole matching


@dataclass
class Tally:
    """The solver's own counts of its work, which a census is checked against."""

    candidates: int = 0
    matchings: int = 0
    matched_rows: int = 0
    linearisations: int = 0
    linearised_rows: int = 0
    trials: int = 0


@dataclass(frozen=True)
class Answer:
    """The published design's estimate.

    Attributes:
        transform: T_source_target, 4 x 4.
        offset_s: The seconds to add to the target's times.
        held_out_median_m: The median distance of the held-out points from their planes, in metres.
        tally: The solver's count of its work.
    """

    transform: np.ndarray
    offset_s: float
    held_out_median_m: float
    tally: Tally = field(repr=False)


class _Candidate(NamedTuple):
    cost: float
    offset_s: float
    mount: np.ndarray


class _Solver:
    def __init__(
        self, source: Cloud, target: Cloud, trajectory: Trajectory, device: devices.Device, threads: int
    ) -> None:
        if source.times is None or target.times is None:
            raise Error("The published design needs each point's time. Give both clouds their times.")
        self._path, self._threads, self.tally = matching.Path(trajectory), threads, Tally()
        self._map, self._gpu = matching.Map(source, self._path, threads), None
        frames = (target.times - target.times.min()) // _FRAME_S
        seen = frames < (1 - _HELD_OUT) * (frames.max() + 1)
        self._fitted, self._held_out = (
            (target.points[mask].T.astype(np.float64, order="C"), target.times[mask])
            for mask in (seen, ~seen)
        )
        if device.kind == "cuda":
            from bitforbit.studies.rig.published import cuda

            self._gpu = cuda.Lineariser(device.index)

    def _minimised(self, rows: matching.Rows, mount: np.ndarray) -> np.ndarray:
        host, damping = cpu.Lineariser(rows, self._threads), 1e-6
        if self._gpu:
            self._gpu.upload(rows)
        for _ in range(_MAX_STEPS):
            sums = cpu.normal_equations((self._gpu or host).linearise(mount))
            self.tally.linearisations += 1
            self.tally.linearised_rows += host.count
            while True:
                damped = sums[:6, :6] + damping * np.diag(sums.diagonal()[:6])
                step = np.linalg.lstsq(damped, -sums[:6, 6])[0]
                if abs(step).max() < _SMALL_STEP:
                    return cpu.corrected(mount, step)
                trial = cpu.corrected(mount, step)
                self.tally.trials += 1
                if np.square(host.residuals(trial)).sum() < sums[6, 6]:
                    mount, damping = trial, damping / 10
                    break
                damping *= 10
        return mount

    def candidate(self, offset_s: float, mount: np.ndarray, best_cost: float = np.inf) -> _Candidate:
        """The mount solved anew. One that is not gaining fast enough to beat `best_cost` is given up."""
        points, times = self._fitted
        poses, last = self._path.at(times + offset_s), np.inf
        self.tally.candidates += 1
        for left in reversed(range(_MAX_MATCHINGS)):
            rows, cost = self._map.matched(points, poses, mount)
            if cost - (left + 1) * (last - cost) > best_cost:
                break
            self.tally.matchings += 1
            self.tally.matched_rows += len(rows.points)
            before, mount, last = mount, self._minimised(rows, mount), cost
            if abs(mount - before).max() < _SMALL_MOVE:
                break
        return _Candidate(cost, offset_s, mount)

    def held_out_median_m(self, best: _Candidate) -> float:
        points, times = self._held_out
        mounted = best.mount[:3, :3] @ points + best.mount[:3, 3:]
        residuals = self._map.nearest(matching.in_world(self._path.at(times + best.offset_s), mounted))[2]
        return float(np.median(abs(residuals))) if len(residuals) else np.nan


def calibrate(
    source: Cloud,
    target: Cloud,
    trajectory: Trajectory,
    initial: np.ndarray,
    device: str = "cpu",
    threads: int | None = None,
) -> Answer:
    """Estimate the mount and the clock offset of a moving rig by the published design.

    Args:
        source: The cloud of the sensor whose trajectory is known, with each point's time.
        target: The cloud of the sensor to calibrate, with each point's time.
        trajectory: The source's poses over time.
        initial: A guess of T_source_target, 4 x 4.
        device: Where the linearisation runs: `cpu`, `cuda` or `cuda:N`. It changes no bit.
        threads: The number of CPU threads; all cores if left out.

    Returns:
        The estimate, with the solver's count of its work.

    Raises:
        Error: If a cloud has no times, or the device is missing.
    """
    solver = _Solver(source, target, trajectory, devices.resolve(device), pool.thread_count(threads))
    best, step_s = solver.candidate(0.0, initial), _BOUND_S / 2
    while step_s >= _FINEST_S:  # The steps add up to less than the bound.
        sides = [solver.candidate(best.offset_s + move, best.mount, best.cost) for move in (-step_s, step_s)]
        best, step_s = min(best, *sides, key=lambda side: side.cost), step_s / 2
    return Answer(best.mount, best.offset_s, solver.held_out_median_m(best), solver.tally)
