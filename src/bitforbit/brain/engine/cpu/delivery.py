"""The CPU routine that sums the input of one part of the cells from the log of spikes."""

import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.cpu.input_events import rank
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW
from bitforbit.core.jit import inlined, routine
from bitforbit.core.machine import prefetch

_LINES = 8  # A piece is a row's edges into one part. The hardware prefetches beyond so many cache lines.
AHEAD = 5  # pieces between a prefetch and its use: about the latency of the last-level cache
_FEW, QUEUE = 64, 1 << 16  # the fewest spikes that are sorted, and the most at a time
_LOW = 0xFFFFFFFF
_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Fanout(NamedTuple):
    """The edges that a spike of each source sends into each part of the targets."""

    local: np.ndarray  # [cell] int32: its index among the sources
    cuts: np.ndarray  # [parts + 1, source] int32: where its edges into each part begin
    edges: np.ndarray
    shift: int
    part: int  # cells, a multiple of WIDTH
    silences: np.ndarray


@routine
def _piece(fanout: Fanout, part: int, cell: int, step: int) -> int:
    """The edges that a spike sends into a part, as `end << 32 | begin`."""
    if fanout.silences.size and rank(fanout.silences, (cell << 32 | step) + 1) & 1:
        return 0
    source = _u64(fanout.local[_u64(cell)])
    return np.int64(fanout.cuts[_u64(part + 1), source]) << 32 | fanout.cuts[_u64(part), source]


@inlined
def _add(fanout: Fanout, piece: int, efficacy: int, row: int, sums: np.ndarray) -> None:
    edges, shift = fanout.edges, fanout.shift
    for at in range(_u64(piece & _LOW), _u64(piece >> 32)):
        edge = edges[at]
        sums[_u64(row + (edge & (1 << shift) - 1))] += (edge >> shift) * efficacy


@functools.cache
def delivery(has_efficacy: bool) -> Any:
    @routine
    def deliver(
        fanout: Fanout, part: int, records: np.ndarray, step: int, lag: int, steps: int, queue: Any, sums: Any
    ) -> None:
        """Add to sums[slot, cell] the spikes of the window that began on `step`. They arrive `lag` slots on.

        `queue` has room for a count of each slot, and then for each record's piece and its efficacy.
        """
        if records.size < _FEW:
            for record in records:
                slot = np.int64(record >> CELL_BITS) & MAX_WINDOW - 1
                if 0 <= slot + lag < steps:
                    piece = _piece(fanout, part, np.int64(record & CELL_MASK), step + slot)
                    efficacy = np.int64(record) >> 32 if has_efficacy else np.int64(1)
                    _add(fanout, piece, efficacy, (slot + lag - part) * fanout.part, sums)
            return

        # Sorted by slot, the spikes add to one row of the sums at a time, which stays in cache.
        fill, pieces, count = queue[:MAX_WINDOW], queue[MAX_WINDOW:], _u64(records.size + AHEAD)
        fill[:] = 0
        for record in records:
            fill[_u64(np.int64(record >> CELL_BITS) & MAX_WINDOW - 1)] += 1
        size = 0
        for i in range(MAX_WINDOW):
            spikes, fill[i] = fill[i], size
            size += spikes
        for record in records:
            slot = np.int64(record >> CELL_BITS) & MAX_WINDOW - 1
            place = _u64(fill[_u64(slot)])
            pieces[place] = _piece(fanout, part, np.int64(record & CELL_MASK), step + slot)
            if has_efficacy:
                pieces[count + place] = np.int64(record) >> 32
            fill[_u64(slot)] += 1

        for i in range(max(0, -lag), min(MAX_WINDOW, steps - lag)):
            for at in range(_u64(fill[i - 1] if i else 0), _u64(fill[i])):
                upcoming = pieces[at + _u64(AHEAD)]
                for line in range(_LINES):
                    prefetch(fanout.edges, min((upcoming & _LOW) + 16 * line, upcoming >> 32))
                efficacy = pieces[count + at] if has_efficacy else np.int64(1)
                _add(fanout, pieces[at], efficacy, (i + lag - part) * fanout.part, sums)

    return deliver
