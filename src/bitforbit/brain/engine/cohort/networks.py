"""The host's work between two launches: each condition's own network, and the proof that it was enough."""

import itertools
from collections.abc import Sequence

import numpy as np

from bitforbit.brain.engine.cohort.proof import Claims, Scratch, Verdicts, prove
from bitforbit.brain.engine.cohort.tables import Condition, Launch, Networks, Of, Readouts, Row, Task
from bitforbit.brain.engine.synapses import Graph
from bitforbit.brain.models.stepping import VARIABLES
from bitforbit.core import pool
from bitforbit.core.jit import kernel
from bitforbit.core.machine import fetch_add

_EDGES_FOR_A_THREAD = 1 << 18
_MAX_THREADS = 8  # More take longer to wake than they save.
_CELL, _FIRST_EDGE, _LAST_EDGE = Row.CELL.value, Row.FIRST_EDGE.value, Row.LAST_EDGE.value
_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Host:
    """Threads take one condition after another. Each has a word for every cell, which it leaves at 0."""

    def __init__(
        self, graph: Graph, ids: np.ndarray, readouts: Readouts, threads: int, max_cells: int
    ) -> None:
        self._graph, self._ids, self._readouts = graph, ids, readouts
        self._threads, self._max_cells = min(threads, _MAX_THREADS), max_cells
        self._scratches: list[Scratch] = []

    def _thread_count(self, items: int, edges: int) -> int:
        count = min(self._threads, items, 1 + edges // _EDGES_FOR_A_THREAD)
        while len(self._scratches) < count:
            self._scratches.append(Scratch.of(self._ids.size, self._max_cells))
        return count

    def networks(
        self, conditions: Sequence[Condition], sets: Sequence[np.ndarray]
    ) -> tuple[Networks, np.ndarray, np.ndarray]:
        """Also returns where each begins, and its number of edges."""
        graph, model, cells = self._graph, conditions[0].plan.model, np.concatenate(sets)
        starts = np.cumsum([0, *map(len, sets)])
        table = np.zeros((len(Row), cells.size), np.int32)
        table[Row.CELL], ids = cells, self._ids[cells]
        table[Row.ID_LOW], table[Row.ID_HIGH] = ids, ids >> 32
        table[Row.FIRST_READOUT] = self._readouts.starts[cells]
        table[Row.LAST_READOUT] = self._readouts.starts[cells + 1]

        initial = np.empty((model.rows - VARIABLES, cells.size), model.dtype)
        for plan, run in itertools.groupby(range(len(sets)), lambda index: conditions[index].plan):
            indices = list(run)
            own = slice(starts[indices[0]], starts[indices[-1] + 1])
            initial[:, own] = plan.initial if plan.initial.shape[1] == 1 else plan.initial[:, cells[own]]
        sizes = np.array([condition.columns.shape[1] for condition in conditions])
        given = np.arange(sizes.sum()) + np.repeat(starts[:-1] - np.cumsum(sizes) + sizes, sizes)
        table[Row.COLUMN, given], columns = np.concatenate([each.columns for each in conditions], axis=1)
        if model.has_current:
            row = initial.view(model.int_dtype)[model.row["COLUMN"] - VARIABLES]
            row[:], row[given] = 0, columns

        outgoing = np.diff(np.append(0, np.cumsum(graph.lengths[cells]))[starts])
        edges, counters = np.empty(outgoing.sum(), graph.edges.dtype), np.zeros(2, np.int64)
        counts, full = np.empty(len(sets), np.int64), (graph.rows, graph.edges, graph.shift)

        def induce(thread: int) -> None:
            kept = np.empty(outgoing.max() + 1, edges.dtype)
            _induce(*full, starts, table, self._scratches[thread].sums, kept, counters, edges, counts)

        threads = self._thread_count(len(sets), edges.size)
        pool.for_each(induce, threads, threads)
        return Networks(table, initial, edges[: counters[1]]), starts[:-1], counts

    def check(
        self, launch: Launch, peaks: np.ndarray, scales: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Whether each task is proved, and the cells that each condition should add.

        If those would take it past `max_cells`, only enough are given to show that.
        """
        graph, conditions, tasks, max_cells = self._graph, launch.conditions, launch.tasks, self._max_cells
        starts = np.searchsorted(tasks[:, Task.CONDITION], np.arange(len(conditions) + 1))
        cells, full = launch.networks.cells[Row.CELL], (graph.rows, graph.edges, graph.shift)
        claims = Claims(conditions, cells, starts, tasks, peaks, scales)
        added, spans = np.empty(scales.size * (max_cells + 1), np.int32), np.empty((scales.size, 2), np.int64)
        verdicts = Verdicts(np.ones(len(tasks), bool), added, spans, np.zeros(2, np.int64))

        def check(thread: int) -> None:
            prove(*full, claims, verdicts, self._scratches[thread])

        mean_length = graph.lengths[cells].sum() // max(1, cells.size)
        threads = self._thread_count(
            scales.size, peaks.size // 8 + mean_length * conditions[:, Of.CELL_COUNT].sum()
        )
        pool.for_each(check, threads, threads)
        return verdicts.proved, [added[begin:end] for begin, end in spans.tolist()]


@kernel
def _induce(
    rows: np.ndarray,
    edges: np.ndarray,
    shift: int,
    starts: np.ndarray,
    table: np.ndarray,
    positions: np.ndarray,
    kept: np.ndarray,
    counters: np.ndarray,
    induced: np.ndarray,
    counts: np.ndarray,
) -> None:
    mask = (1 << shift) - 1
    while True:
        network = fetch_add(counters, 0, 1)
        if network >= counts.size:
            return
        first, last, size = starts[network], starts[network + 1], 0
        for at in range(first, last):
            positions[table[_CELL, at]] = at - first + 1
        for at in range(first, last):
            table[_FIRST_EDGE, at], cell = size, table[_CELL, at]
            for index in range(_u64(rows[cell, 0]), _u64(rows[cell, 1])):
                position = np.int64(positions[_u64(edges[index] & mask)])
                kept[_u64(size)] = (edges[index] & ~mask) + position - 1
                size += position != 0
            table[_LAST_EDGE, at] = size
        begin, counts[network] = fetch_add(counters, 1, size), size
        for index in range(size):
            induced[begin + index] = kept[index]
        for at in range(first, last):
            positions[table[_CELL, at]] = 0
            table[_FIRST_EDGE, at] += begin
            table[_LAST_EDGE, at] += begin
