"""A cohort on the CPU. Threads take whole trials, so they never wait for each other."""

import contextlib

import numpy as np

from bitforbit.brain.engine.cohort.cpu_trials import Clock, Workspace, kernel_for
from bitforbit.brain.engine.cohort.tables import Launch, Of, Readouts, Results, Tables, Task, Total
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.synapses import Graph
from bitforbit.core import pool

# These decide speed and memory alone.
RING_BYTES = 4 << 20  # of a thread's input that is on its way, which only a long delay reaches
PIECE_COST = 1 << 26  # of the tasks in one call of compiled code; Ctrl-C is noticed between calls
PIECES_FOR_A_THREAD = 8


class Cpu:
    max_cost = 1 << 30

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        tables: Tables,
        readouts: Readouts,
        latencies: bool,
        g_row: int,
        threads: int,
    ) -> None:
        self._tables, self._readouts, self._latencies = tables, readouts, latencies
        self._plan, self._shift, self._g_row = plan, graph.shift, g_row
        self._kernel, self.slots, self.max_launch_cost = kernel_for(plan.model), threads, threads << 32
        self.max_cells = RING_BYTES // (4 * plan.windows_in_delay * plan.window)

    def running(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def run(self, launch: Launch) -> Results:
        tasks, width = launch.tasks, len(self._readouts.windows)
        results = Results(
            np.zeros((len(tasks), len(Total)), np.int32),
            np.zeros((len(tasks), width), np.int32),
            np.full((len(tasks), width * self._latencies), 2**32 - 1, np.uint32),
            np.empty(tasks[-1, Task.PEAKS] + launch.conditions[-1, Of.CELL_COUNT], np.float32),
        )
        tables, costs = self._tables._replace(conditions=launch.conditions), np.cumsum(launch.costs)
        pieces = costs // min(PIECE_COST, 1 + costs[-1] // (PIECES_FOR_A_THREAD * self.slots))
        bounds = [0, *(np.flatnonzero(np.diff(pieces)) + 1).tolist(), len(tasks)]
        plan, most_cells = self._plan, int(launch.conditions[:, Of.CELL_COUNT].max())
        shared = (
            tables, launch.networks, launch.networks.cells.view(np.uint32), self._shift, self._readouts,
            Clock(plan.window, plan.delay, plan.steps), plan.key, self._g_row,
        )  # fmt: skip
        free = [Workspace.of(plan, most_cells) for _ in range(min(self.slots, len(bounds) - 1))]

        def run(piece: int) -> None:
            own, workspace = slice(*bounds[piece : piece + 2]), free.pop()
            rows = Results(results.totals[own], results.counts[own], results.first_steps[own], results.peaks)
            self._kernel(*shared, tasks[own], rows, workspace)
            free.append(workspace)

        pool.for_each(run, len(bounds) - 1, self.slots)
        return results
