"""Decides whether a busy trial suits `kernels/step_resident.cu`, and builds the edge lists that it needs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.brain.engine.cuda.source import (
    SOURCE_BITS,
    SOURCES_PER_BLOCK,
    SWEEP_THREADS,
    SWEEPERS,
    WARP_ENTRIES,
)
from bitforbit.brain.engine.cuda.subgraph import DeviceGraph, Projection
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.models.stepping import SPIKES
from bitforbit.core.cuda import Array
from bitforbit.core.sizes import ceil_div

MAX_STREAMED = 0.5  # of a list, over its part that stays in shared memory; it decides speed alone
_VECTOR = 16  # bytes


@dataclass(frozen=True, eq=False)
class EdgeLists:
    """The kernel's arguments of the same names. `entries` is its `lists`, as [block, vector, 4]."""

    parts: int
    part_size: int
    byte_offsets: Array
    sections: Array
    entries: Array
    lengths: Array
    on_chip_vectors: int
    table_bytes: int
    shared_bytes: int


class ResidentEdges:
    def __init__(self, graph: DeviceGraph, kernels: Any, plan: Plan, shift: int) -> None:
        self._gpu, self._memory = graph.gpu, graph.memory
        self._kernels, self._plan, self._shift = kernels, plan, shift

    def lists(self, projection: Projection, state: Array, windows: int) -> EdgeLists | None:
        """The lists for the cells that have fired, or None where `step_dense` is better."""
        plan, group = self._plan, projection.targets
        if (
            projection.resident_edges
            or projection.dense_windows > 0
            or windows < plan.tuning.min_resident_windows
        ):
            return projection.resident_edges
        blocks = max(1, min(self._gpu.multiprocessors, group.cells.size // 32))
        part_size = ceil_div(group.cells.size, 32 * blocks) * 32
        if 0 < part_size <= SWEEPERS and plan.delay == plan.window and not plan.model.has_efficacy:
            row = self._gpu.download_columns(state, slice(SPIKES * group.padded, (SPIKES + 1) * group.padded))
            spikes = row.view(plan.model.int_dtype)[:, : group.cells.size]
            projection.fired = spikes.any(axis=0) | projection.fired
            if not projection.fired.any():
                return None
            projection.resident_edges = self._built(projection, blocks, part_size)
        # Lists that do not fit now never will, since the cells that have fired only become more.
        projection.dense_windows = 0 if projection.resident_edges else math.inf
        return projection.resident_edges

    def discard(self, projection: Projection, windows: int, were_new: bool) -> None:
        """After overflow spikes ended a launch. If new lists lasted so briefly, activity is spreading."""
        enough = self._plan.tuning.min_resident_windows
        projection.resident_edges = None
        projection.dense_windows = 2 * enough if were_new and windows < enough else 0

    def _built(self, projection: Projection, blocks: int, part_size: int) -> EdgeLists | None:
        memory, fired = self._memory, np.zeros((part_size, blocks), bool)
        fired.ravel()[: projection.fired.size] = projection.fired  # An index is `thread * blocks + block`.
        ranks = np.cumsum(fired, axis=0, dtype=np.int32)
        sections = np.cumsum(np.append(blocks, ceil_div(ranks[-1], _VECTOR)), dtype=np.int32)
        table_bytes = _VECTOR * int(sections[-1])
        fixed_bytes = table_bytes + 4 * (self._plan.window * part_size + 32)
        fitting = (self._kernels.step_resident.most_shared_bytes - fixed_bytes) // _VECTOR
        if table_bytes > 1 << SOURCE_BITS or fitting <= 0:
            return None

        byte_offsets, listed = ranks * fired - 1, np.full(table_bytes, -1, np.int32)
        places = np.multiply(_VECTOR * sections[:-1] + byte_offsets, fired, dtype=np.intp)
        listed[places.ravel()] = np.arange(fired.size, dtype=np.int32)
        listed[0] = -1  # It is a header's byte, and took the cells that are not listed.
        if not (
            made := self._entries(projection, memory.upload(listed), blocks, fitting * (1 + MAX_STREAMED))
        ):
            return None
        on_chip = min(made[0].shape[1], fitting)
        table = memory.upload(byte_offsets), memory.upload(sections)
        return EdgeLists(
            blocks, part_size, *table, *made, on_chip, table_bytes, fixed_bytes + _VECTOR * on_chip
        )

    def _entries(
        self, projection: Projection, listed: Array, blocks: int, max_vectors: float
    ) -> tuple[Array, Array] | None:
        """The lists and their lengths, unless one is too long. `listed` has the cell of each byte, or -1."""
        memory, kernels, batches = self._memory, self._kernels, listed.size // SOURCES_PER_BLOCK
        offsets, lengths = memory.empty((batches, blocks), np.int32), memory.empty(blocks, np.int32)
        longest, threads = memory.zeros(1, np.int64), 32 * SOURCES_PER_BLOCK
        arguments = projection.rows, projection.edges, self._shift, listed, blocks, offsets, longest
        kernels.partition_edges(batches, threads, *arguments, None, 0, shared_bytes=4 * blocks)
        kernels.sum_counts(blocks, SWEEP_THREADS, offsets, batches, lengths, longest)
        capacity = max(1, ceil_div(int(self._gpu.download(longest)[0]), WARP_ENTRIES)) * WARP_ENTRIES
        if capacity // 4 > max_vectors:
            return None
        entries = memory.zeros((blocks, capacity // 4, 4), np.uint32)
        kernels.partition_edges(batches, threads, *arguments, entries, capacity, shared_bytes=4 * blocks)
        kernels.balance_banks(entries.size // WARP_ENTRIES, WARP_ENTRIES, entries)
        return entries, lengths

    def launch(self, lists: EdgeLists, cells: int, trials: list[list[Any]]) -> Array:
        """Launch each trial with its first arguments. Returns the windows that each will have taken."""
        memory, count = self._memory, len(trials)
        exchange = memory.zeros((count, 2 * lists.table_bytes), np.uint8)
        logged, windows_done = memory.zeros(count, np.uint32), memory.empty(count, np.int32)
        for trial, first in enumerate(trials):
            self._kernels.step_resident(
                lists.parts, SWEEP_THREADS,
                *first, cells, lists.byte_offsets, lists.sections, lists.entries, lists.lengths,
                lists.entries.shape[1], lists.on_chip_vectors, exchange.at(trial * exchange.shape[1]),
                self._plan.tuning.overflow_budget, logged.at(trial), windows_done.at(trial),
                shared_bytes=lists.shared_bytes, cooperative=True,
            )  # fmt: skip
        return windows_done
