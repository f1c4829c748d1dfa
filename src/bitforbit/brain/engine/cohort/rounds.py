"""Simulates a cohort of conditions in rounds, until the skipped cells of each are proved silent.

Each condition has its own set of cells. A round runs some trials of many conditions in one launch, from rest
to their end, and keeps only their counts and each cell's peak. A trial whose skipped cells all stay under
threshold (voltage_bound.py) is the whole brain's. The others run again, on a set that has gained the cells
near threshold. So nothing is logged or replayed, and the host's cost is that of a round, not a condition.

A round takes activity one synapse further. Those first rounds are cheap *pilots*: the beginning of one trial.
A condition that outgrows a small set, or whose trials are too long for a launch, is left to scheduler.py.
"""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.cohort.cpu import Cpu
from bitforbit.brain.engine.cohort.networks import Host
from bitforbit.brain.engine.cohort.tables import (
    PAD,
    Condition,
    Launch,
    Of,
    Readouts,
    Results,
    Task,
    Total,
    tables_of,
)
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.request import Request
from bitforbit.core.devices import Device
from bitforbit.core.progress import Progress

# These decide speed and memory alone, as those of tuning.py do.
GROWTH = 8  # of a pilot's length, and then of the trials in a round, after one that was mostly proved
MAX_FAILURES = 48  # rounds in a row, as along a chain of cells
WINDOW_COST = 4096  # A window of few cells takes as long as so many steps of cells.
NETWORK_WORDS = 16  # for each of its cells
EDGE_SHARE = (
    4  # times a launch's words, in room for edges. Most lead to skipped cells, and leave it untouched.
)
_ROUNDING = 1 + 2**-22  # Peaks come back as float32.


class Runner(Protocol):
    """A device, with a cohort's tables."""

    max_cells: int  # of a condition
    max_cost: int  # of a task; see `Launch.costs`
    max_launch_cost: int
    slots: int  # So many tasks take no longer than one.

    def running(self) -> AbstractContextManager[object]:
        """`run` is called within this context."""

    def run(self, launch: Launch) -> Results: ...


class Outcome(NamedTuple):
    """Only the wanted trials of the finished conditions hold results."""

    finished: np.ndarray  # [condition] bool
    totals: np.ndarray  # [condition, trial, Total]
    counts: np.ndarray  # [condition, trial, read-out]
    first_steps: np.ndarray  # the same, with -1 for no spike. Without latencies it has no columns.
    sets: list[np.ndarray]  # the cells that each condition ended with


def is_eligible(request: Request) -> bool:
    """Whether all its cells spike and are silent without input, so that any late spike means ignition."""
    linear = None if request.graded else request.neuron.linear
    return bool(linear and linear.is_silent and not request.neuron.equations.reads("noise"))


def simulate(
    cns: Connectome,
    conditions: Sequence[Condition],
    readouts: Readouts,
    latencies: bool,
    device: Device,
    threads: int,
    progress: Progress,
) -> Outcome:
    """The conditions' requests are eligible, and their plans have a bound and one `shape_of`."""
    graph, plan, tables = graph_of(cns), conditions[0].plan, tables_of(conditions)
    # Where any has a safe level of g, that is in this row of the state.
    g_row = max((each.safe_g[0] for each in {c.plan for c in conditions} if each.safe_g), default=0)
    runner: Runner
    if device.kind == "cpu":
        runner = Cpu(graph, plan, tables, readouts, latencies, g_row, threads)
    else:
        from bitforbit.brain.engine.cohort.cuda import Cuda

        runner = Cuda(graph, plan, tables, readouts, latencies, g_row, device.index)
    cohort = _Cohort(cns, conditions, tables.conditions, runner, readouts, latencies, threads)
    wanted = int(cohort.pending.sum())
    with runner.running():
        while left := int(cohort.pending.sum()):
            progress("Simulating", wanted - left, wanted)
            cohort.round()
    return cohort.outcome


class _Cohort:
    def __init__(
        self,
        cns: Connectome,
        conditions: Sequence[Condition],
        rows: np.ndarray,
        runner: Runner,
        readouts: Readouts,
        latencies: bool,
        threads: int,
    ) -> None:
        self._conditions, self._rows, self._runner = conditions, rows, runner
        self._plan = plan = conditions[0].plan
        self._max_cells, graph = min(runner.max_cells, plan.tuning.max_cohort_cells), graph_of(cns)
        self._lengths, self._host = (
            graph.lengths,
            Host(graph, cns.ids, readouts, threads, max(self._max_cells, 0)),
        )
        shape, width = (len(conditions), plan.trials), len(readouts.windows)
        self.outcome = Outcome(
            np.ones(len(conditions), bool),
            np.zeros((*shape, len(Total)), np.int32),
            np.zeros((*shape, width), np.int32),
            np.zeros((*shape, width * latencies), np.int32),
            [condition.cells for condition in conditions],
        )
        self.pending = np.ones(shape, bool)
        for index, condition in enumerate(conditions):
            if condition.trials is not None:
                self.pending[index] = condition.trials
        self._sizes = np.array([condition.cells.size for condition in conditions])
        self._abandon(np.flatnonzero(self._sizes > self._max_cells))

        plans = dict.fromkeys(condition.plan for condition in conditions)
        scales = {each: each.bound.scale * _ROUNDING for each in plans if each.bound}
        pilots = {each: each.request._stimulus_start + plan.tuning.pilot_steps for each in plans}
        self._scales = np.array([scales[condition.plan] for condition in conditions])
        self._stops = np.array([pilots[condition.plan] for condition in conditions])
        self._stops[[condition.is_seeded for condition in conditions]] = plan.steps
        self._widths, self._failures = np.ones(len(conditions), int), np.zeros(len(conditions), int)

    def _abandon(self, conditions: np.ndarray) -> None:
        self.pending[conditions] = self.outcome.finished[conditions] = False

    def round(self) -> None:
        """Take the first unfinished conditions, as many as fit, a step further."""
        chosen, wanted, stops = self._choose()
        launch, costs = self._launch(chosen, wanted, stops)
        if (too_long := costs > self._runner.max_cost).any():
            return self._abandon(chosen[too_long])
        results = self._runner.run(launch)
        at, trials = launch.tasks[:, Task.CONDITION], launch.tasks[:, Task.TRIAL]
        is_whole, counts = stops == self._rows[chosen, Of.LAST_STOP], np.bincount(at)
        proved, added = self._host.check(launch, results.peaks, self._scales[chosen])

        done = np.flatnonzero(proved & is_whole[at])
        place = chosen[at[done]], trials[done]
        self.pending[place] = False
        for kept, found in zip(self.outcome[1:4], results, strict=False):
            kept[place] = found[done].view(np.int32)

        holds = 2 * np.bincount(at, proved) >= counts
        self._stops[chosen[holds & ~is_whole]] *= GROWTH
        self._widths[chosen] = np.where(holds & is_whole, GROWTH * counts, 1)
        self._failures[chosen] = np.where(np.bincount(at, proved) > 0, 0, self._failures[chosen] + 1)
        sets = self.outcome.sets
        for index, cells in zip(chosen.tolist(), added, strict=True):
            if cells.size:
                sets[index] = np.concatenate([sets[index], cells])
                self._sizes[index] += cells.size
        is_lost = (self._sizes[chosen] > self._max_cells) | (self._failures[chosen] > MAX_FAILURES)
        is_lost &= self.pending[chosen].any(axis=1)
        self._abandon(chosen[is_lost | (np.bincount(at, results.totals[:, Total.ABANDONED]) > 0)])

    def _choose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Some conditions, a mask of the trials to run of each, and the step at which those stop."""
        plan, runner, room = self._plan, self._runner, self._plan.tuning.cohort_launch_words
        left = self.pending.sum(axis=1)
        chosen = np.flatnonzero(left)
        stops, sizes = self._stops[chosen], self._sizes[chosen] + PAD
        stops = np.where(2 * stops < plan.steps, stops, self._rows[chosen, Of.LAST_STOP])
        task_words, task_costs = sizes + 2 * self.outcome.counts.shape[2], sizes * stops
        fitting = np.maximum(1, np.minimum(room // task_words, runner.max_launch_cost // task_costs))
        widths = np.maximum(self._widths[chosen], runner.slots // chosen.size)
        widths = np.minimum(widths, np.minimum(left[chosen], fitting))

        words = np.cumsum(widths * task_words + NETWORK_WORDS * sizes)
        fits = (words <= room) & (np.cumsum(widths * task_costs) <= runner.max_launch_cost)
        chosen = chosen[: max(1, np.count_nonzero(fits))]
        count = max(1, np.count_nonzero(self._outgoing(chosen) <= EDGE_SHARE * room))
        pending = self.pending[chosen[:count]]
        return chosen[:count], pending & (pending.cumsum(axis=1) <= widths[:count, None]), stops[:count]

    def _outgoing(self, chosen: np.ndarray) -> np.ndarray:
        """The edges that have to be sifted for each of these conditions and all before it."""
        sets = [self.outcome.sets[index] for index in chosen.tolist()]
        is_new = [not index or cells is not sets[index - 1] for index, cells in enumerate(sets)]
        lengths = self._lengths[np.concatenate(list(itertools.compress(sets, is_new)))]
        return np.append(0, np.cumsum(lengths))[np.cumsum(self._sizes[chosen] * is_new)]

    def _launch(self, chosen: np.ndarray, wanted: np.ndarray, stops: np.ndarray) -> tuple[Launch, np.ndarray]:
        """Also returns what a whole trial of each condition costs. Equal neighbours share a network."""
        conditions, sets, network_of = list[Condition](), list[np.ndarray](), []
        for index in chosen.tolist():
            condition, cells = self._conditions[index], self.outcome.sets[index]
            if not (sets and cells is sets[-1] and condition.columns is conditions[-1].columns):
                conditions.append(condition)
                sets.append(cells)
            network_of.append(len(sets) - 1)
        networks, starts, edges = self._host.networks(conditions, sets)
        rows, sizes, window = self._rows[chosen], self._sizes[chosen], self._plan.window
        rows[:, Of.CELLS], rows[:, Of.CELL_COUNT] = starts[network_of], sizes
        at, trials = np.nonzero(wanted)
        tasks = np.column_stack([at, trials, stops[at], np.cumsum(sizes[at]) - sizes[at]])
        step_costs = sizes + (edges[network_of] + WINDOW_COST) // window
        return Launch(rows, tasks, networks, (step_costs * stops)[at]), step_costs * rows[:, Of.LAST_STOP]
