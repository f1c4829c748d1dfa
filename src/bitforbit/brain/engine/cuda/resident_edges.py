"""Whether a busy trial suits `kernels/sweeps.cu`, and the lists of edges that it keeps on chip."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.brain.engine.cuda.source import DEALT_TOGETHER, SOURCE_BITS, STRETCH, SWEEP_THREADS, SWEEPERS
from bitforbit.brain.engine.cuda.subgraph import Groups, Wiring, ceil
from bitforbit.brain.models import SPIKES
from bitforbit.core.cuda import Array
from bitforbit.core.sizes import ceil_div

# These decide speed alone.
MIN_WINDOWS = 128  # that repay making the lists
MAX_STREAMED = 0.5  # of a list, over its part that stays on chip
SPARE_STRAYS = 512  # that a launch bears, beyond the usual few a window
_VECTOR = 16  # bytes


@dataclass(frozen=True, eq=False)
class Lists:
    """The kernel's arguments of the same names. `entries` is its `lists`, as [block, vector, 4]."""

    parts: int
    part_size: int
    spots: Array
    stretches: Array
    entries: Array
    lengths: Array
    held: int
    table_bytes: int
    shared_bytes: int


class Sweeping(Groups):
    def _lists(self, wiring: Wiring, state: Array, windows: int) -> Lists | None:
        """The wiring's lists for the cells that have fired, or None where the tiles are better."""
        if wiring.lists or wiring.pause > 0 or windows < MIN_WINDOWS:
            return wiring.lists
        plan, group = self._plan, wiring.targets
        blocks = max(1, min(self._gpu.multiprocessors, group.cells.size // 32))
        part_size = ceil(group.cells.size, 32 * blocks) * 32
        if 0 < part_size <= SWEEPERS and plan.delay == plan.window:
            spikes = self.read(group, state, slice(SPIKES, SPIKES + 1))[:, 0].view(plan.model.whole)
            wiring.fired = spikes.any(axis=0) | wiring.fired
            if not wiring.fired.any():
                return None
            wiring.lists = self._dealt(wiring, blocks, part_size)
        wiring.pause = 0 if wiring.lists else math.inf  # The cells that have fired only get more.
        return wiring.lists

    def _unlist(self, wiring: Wiring, windows: int, fresh: bool) -> None:
        """After a launch that strays have ended. If the lists were new, activity is still spreading."""
        wiring.lists, wiring.pause = None, 2 * MIN_WINDOWS if fresh and windows < MIN_WINDOWS else 0

    def _dealt(self, wiring: Wiring, blocks: int, part_size: int) -> Lists | None:
        memory, marks = self._memory, np.zeros(part_size * blocks, bool)
        marks[: wiring.fired.size] = wiring.fired  # A cell's number is `thread * blocks + block`.
        marks = np.ascontiguousarray(marks.reshape(part_size, blocks).T)
        ranks = np.cumsum(marks, axis=1, dtype=np.int32)
        stretches = np.cumsum([blocks, *ceil_div(ranks[:, -1], _VECTOR)], dtype=np.int32)
        table_bytes = _VECTOR * int(stretches[-1])
        fixed_bytes = table_bytes + 4 * (self._plan.window * part_size + 32)
        fitting = (self._kernels.sweeps.most_shared_bytes - fixed_bytes) // _VECTOR
        if table_bytes > 1 << SOURCE_BITS or fitting <= 0:
            return None

        spots, listed = ranks * marks - 1, np.full(table_bytes, -1, np.int32)
        block, thread = np.divmod(owners := np.flatnonzero(marks), part_size)
        listed[_VECTOR * stretches[block] + spots.take(owners)] = thread * blocks + block
        if not (made := self._entries(wiring, memory.upload(listed), blocks, fitting * (1 + MAX_STREAMED))):
            return None
        held = min(made[0].shape[1], fitting)
        places = memory.upload(spots), memory.upload(stretches)
        return Lists(blocks, part_size, *places, *made, held, table_bytes, fixed_bytes + _VECTOR * held)

    def _entries(
        self, wiring: Wiring, listed: Array, blocks: int, most_vectors: float
    ) -> tuple[Array, Array] | None:
        """The lists and their lengths, unless one is too long. `listed` has the cell of each byte, or -1."""
        memory, kernels, batches = self._memory, self._kernels, listed.size // DEALT_TOGETHER
        offsets, lengths = memory.empty((batches, blocks), np.int32), memory.empty(blocks, np.int32)
        longest = memory.zeros(1, np.int64)
        dealing = wiring.rows, wiring.edges, self._graph.shift, listed, blocks, offsets, longest
        kernels.deal(batches, 32 * DEALT_TOGETHER, *dealing, None, 0, shared_bytes=4 * blocks)
        kernels.sum_counts(blocks, SWEEP_THREADS, offsets, batches, lengths, longest)
        room = max(1, ceil(int(self._gpu.download(longest)[0]), STRETCH)) * STRETCH
        if room // 4 > most_vectors:
            return None
        entries = memory.zeros((blocks, room // 4, 4), np.uint32)
        kernels.deal(batches, 32 * DEALT_TOGETHER, *dealing, entries, room, shared_bytes=4 * blocks)
        kernels.spread(entries.size // STRETCH, STRETCH, entries)
        return entries, lengths

    def _sweep(self, lists: Lists, cells: int, trials: list[list[Any]]) -> Array:
        """Launches each trial with its first arguments. Returns the windows that each will have taken."""
        memory, count = self._memory, len(trials)
        exchange = memory.zeros((count, 2 * lists.table_bytes), np.uint8)
        logged, swept = memory.zeros(count, np.uint32), memory.empty(count, np.int32)
        for trial, first in enumerate(trials):
            self._kernels.sweeps(
                lists.parts, SWEEP_THREADS,
                *first, cells, lists.spots, lists.stretches, lists.entries, lists.lengths,
                lists.entries.shape[1], lists.held, exchange.at(trial * exchange.shape[1]), SPARE_STRAYS,
                logged.at(trial), swept.at(trial),
                shared_bytes=lists.shared_bytes, cooperative=True,
            )  # fmt: skip
        return swept
