"""The CPU routine that sums the input of one part of the cells from the log of spikes."""

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bitforbit.brain.engine.cpu.input_events import rank
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW
from bitforbit.core.jit import inlined, routine
from bitforbit.core.lanes.vectors import WIDTH, load, splat, store
from bitforbit.core.machine import prefetch

_LINES = 8  # A piece is a row's edges into one part. The hardware prefetches beyond so many cache lines.
AHEAD = 6  # pieces between a prefetch and its use: about the latency of the last-level cache
_FEW, QUEUE = 64, 1 << 16  # the fewest spikes that are sorted, and the most at a time
FEW_PARTS = 4  # Beyond so many, most pieces are short.
_RUN = 256  # edges that are added in one loop
RUN_ROOM = _RUN + 2 * WIDTH
_LOW = 0xFFFFFFFF
_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Fanout(NamedTuple):
    """The edges that a spike of each source sends into each part of the targets."""

    local: np.ndarray  # [cell] int32: its index among the sources
    pieces: np.ndarray  # [part, source] int64: its edges into the part, as `end << 32 | begin`
    edges: np.ndarray  # A vector can be loaded at the end of any piece.
    shift: int
    part: int  # cells, a multiple of WIDTH
    silences: np.ndarray


@inlined
def _piece(fanout: Fanout, part: int, cell: int, step: int) -> int:
    """The edges that a spike sends into a part."""
    if fanout.silences.size and rank(fanout.silences, (cell << 32 | step) + 1) & 1:
        return 0
    return fanout.pieces[_u64(part), _u64(fanout.local[_u64(cell)])]


@intrinsic
def _add_eight(typing: Any, edges: Any, at: Any, shift: Any, row: Any, sums: Any, efficacies: Any) -> Any:
    """Add eight edges to a row of the sums. `efficacies` is where theirs lie among the edges, or None.

    All are loaded first: virtual machines often let no load pass a store whose address is still unknown.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word, (_, index, bits, offset, _, factors) = ir.IntType(64), values
        source, target = (
            context.make_array(signature.args[i])(context, builder, values[i]).data for i in (0, 4)
        )

        def eight(first: Any) -> list[Any]:
            loaded = (builder.load(builder.gep(source, [builder.add(first, word(i))])) for i in range(8))
            return [builder.sext(value, word) for value in loaded]

        loaded, mask = eight(index), builder.sub(builder.shl(word(1), bits), word(1))
        weights = [builder.ashr(edge, bits) for edge in loaded]
        if efficacies != types.none:
            weights = list(map(builder.mul, weights, eight(factors)))
        for edge, weight in zip(loaded, weights, strict=True):
            place = builder.gep(builder.gep(target, [offset]), [builder.and_(edge, mask)])
            builder.store(builder.add(builder.load(place), builder.trunc(weight, ir.IntType(32))), place)

    index = types.int64
    return types.void(
        edges, index, index, index, sums, types.none if efficacies == types.none else index
    ), emit


@inlined
def _add(fanout: Fanout, piece: int, efficacy: int, row: int, sums: np.ndarray) -> None:
    edges, shift = fanout.edges, fanout.shift
    for at in range(_u64(piece & _LOW), _u64(piece >> 32)):
        edge = edges[at]
        sums[_u64(row + (edge & (1 << shift) - 1))] += (edge >> shift) * efficacy


@functools.cache
def delivery(has_efficacy: bool, many_parts: bool) -> Any:
    @inlined
    def add_short(
        fanout: Fanout, part: int, pieces: Any, size: int, efficacies: int, row: int, run: Any, sums: Any
    ) -> None:
        """A loop over a short piece would mispredict its end, which costs more than the adding.

        So whole vectors are copied into one run of edges, each over the surplus of the last.
        """
        edges, shift, filled = fanout.edges, fanout.shift, 0
        for at in range(size):
            upcoming = pieces[at + _u64(AHEAD)]
            prefetch(edges, upcoming & _LOW)
            prefetch(edges, upcoming >> 32)
            begin, end = pieces[at] & _LOW, pieces[at] >> 32
            while True:
                store(run, filled, load(edges, begin))
                if has_efficacy:
                    store(run, RUN_ROOM + filled, splat(run.dtype.type(pieces[efficacies + at])))
                filled, begin = filled + min(end - begin, WIDTH), begin + WIDTH
                if filled >= _RUN or at + _u64(1) == size:
                    store(run, filled, splat(run.dtype.type(part * fanout.part)))  # edges without weight
                    for eight in range(0, filled, 8):
                        if has_efficacy:
                            _add_eight(run, eight, shift, row, sums, RUN_ROOM + eight)
                        else:
                            _add_eight(run, eight, shift, row, sums, None)
                    filled = 0
                if begin >= end:
                    break

    @routine
    def deliver(
        fanout: Fanout, part: int, records: np.ndarray, step: int, lag: int, steps: int,
        queue: Any, run: Any, sums: Any,
    ) -> None:  # fmt: skip
        """Add to sums[slot, cell] the spikes of the window that began on `step`. They arrive `lag` slots on.

        `queue` has room for a count of each slot, and then for each record's piece and its efficacy. `run`
        has room for `RUN_ROOM` edges, and as many efficacies.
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
        for i in range(MAX_WINDOW):
            fill[i] = 0
        for record in records:
            fill[_u64(np.int64(record >> CELL_BITS) & MAX_WINDOW - 1)] += 1
        size = 0
        for i in range(MAX_WINDOW):
            spikes, fill[i] = fill[i], size
            size += spikes
        for record in records:
            slot = np.int64(record >> CELL_BITS) & MAX_WINDOW - 1
            at = _u64(fill[_u64(slot)])
            pieces[at] = _piece(fanout, part, np.int64(record & CELL_MASK), step + slot)
            if has_efficacy:
                pieces[count + at] = np.int64(record) >> 32
            fill[_u64(slot)] += 1

        for i in range(max(0, -lag), min(MAX_WINDOW, steps - lag)):
            row, first, last = (i + lag - part) * fanout.part, _u64(fill[i - 1] if i else 0), _u64(fill[i])
            if many_parts and len(fanout.pieces) > FEW_PARTS:
                add_short(fanout, part, pieces[first:], last - first, count, row, run, sums)
                continue
            for spike in range(first, last):
                upcoming = pieces[spike + _u64(AHEAD)]
                for line in range(_LINES):
                    prefetch(fanout.edges, min((upcoming & _LOW) + 16 * line, upcoming >> 32))
                piece = pieces[spike]
                while not has_efficacy and (piece & _LOW) + 8 <= piece >> 32:
                    _add_eight(fanout.edges, piece & _LOW, fanout.shift, row, sums, None)
                    piece += 8
                _add(fanout, piece, pieces[count + spike] if has_efficacy else np.int64(1), row, sums)

    return deliver
