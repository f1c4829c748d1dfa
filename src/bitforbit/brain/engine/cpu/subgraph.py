"""CPU kernels that walk the connectome's rows: the edges between two groups, and the voltage bounds."""

import numpy as np

from bitforbit.brain.engine.voltage_bound import LEVEL_BITS, UNIT_BITS
from bitforbit.core.jit import kernel, routine
from bitforbit.core.machine import prefetch


@routine
def _prefetch_row(rows: np.ndarray, edges: np.ndarray, cell: int) -> None:
    for at in range(rows[cell, 0], min(rows[cell, 1], rows[cell, 0] + 256), 16):
        prefetch(edges, at)


@kernel
def induce(
    rows: np.ndarray,
    edges: np.ndarray,
    shift: int,
    sources: np.ndarray,
    members: np.ndarray,
    local: np.ndarray,
    size: int,
    new_rows: np.ndarray,
    new_edges: np.ndarray,
) -> None:
    """Copy, from index `size` on, the sources' edges whose target is in a group, with its local index.

    `members` has a bit for each cell of the group. Unlike `local`, it fits in the L1 cache.
    """
    mask = (1 << shift) - 1
    for i in range(sources.size):
        _prefetch_row(rows, edges, sources[min(i + 1, sources.size - 1)])
        new_rows[i, 0] = size
        for at in range(np.uint64(rows[sources[i], 0]), np.uint64(rows[sources[i], 1])):
            edge = new_edges[np.uint64(size)] = edges[at]  # A branch here would be unpredictable.
            size += members[np.uint64((edge & mask) >> 3)] >> (edge & mask & 7) & 1
        new_rows[i, 1] = size
        for at in range(np.uint64(new_rows[i, 0]), np.uint64(size)):
            new_edges[at] = new_edges[at] & ~mask | local[np.uint64(new_edges[at] & mask)]


@kernel
def cut(
    rows: np.ndarray, edges: np.ndarray, shift: int, part: int, pieces: np.ndarray, first: int, last: int
) -> None:
    """Fill in `Fanout.pieces` for some sources."""
    mask, parts = (1 << shift) - 1, len(pieces)
    for source in range(first, last):
        at, end = np.int64(rows[source, 0]), np.int64(rows[source, 1])
        for boundary in range(parts):
            begin = at
            at, left = (at, end - at) if boundary + 1 < parts else (end, 0)
            while left > 0:
                half = left >> 1
                below = edges[at + half] & mask < (boundary + 1) * part
                at, left = (at + half + 1, left - half - 1) if below else (at, half)
            pieces[boundary, source] = at << 32 | begin


@kernel
def gather(pieces: np.ndarray, edges: np.ndarray, size: int, gathered: np.ndarray) -> None:
    """Copy one part's pieces so that they follow each other, from index `size` on."""
    for source in range(pieces.size):
        begin = size
        for at in range(np.uint64(pieces[source] & 0xFFFFFFFF), np.uint64(pieces[source] >> 32)):
            gathered[np.uint64(size)] = edges[at]
            size += 1
        pieces[source] = size << 32 | begin


@kernel
def add_bounds(
    rows: np.ndarray, edges: np.ndarray, shift: int, cells: np.ndarray, peaks: np.ndarray, sums: np.ndarray
) -> None:
    """Raise every cell's bound by what these cells cause. Their peaks are in the bound's unit."""
    mask, unit = (1 << shift) - 1, 1 << UNIT_BITS
    for i in range(cells.size):
        _prefetch_row(rows, edges, cells[min(i + 1, cells.size - 1)])
        begin, end = rows[cells[i], 0], rows[cells[i], 1]
        if begin < end and edges[begin] > 0:  # A cell's edges all have its sign.
            peak = np.int64(min(peaks[i], unit)) + 1
            for at in range(np.uint64(begin), np.uint64(end)):
                target = np.uint64(edges[at] & mask)
                sums[target] = min(sums[target] + peak * (edges[at] >> shift), 2 * unit - 1)


@kernel
def move_levels(sums: np.ndarray, result: np.ndarray) -> None:
    """Turn the bounds that some threads have summed into bytes, and clear them."""
    total = sums[0]
    for task in range(1, len(sums)):
        for cell in range(result.size):
            total[cell], sums[task, cell] = min(total[cell] + sums[task, cell], (2 << UNIT_BITS) - 1), 0
    for cell in range(result.size):
        result[cell], total[cell] = total[cell] >> UNIT_BITS - LEVEL_BITS, 0


@kernel
def tighten_levels(
    rows: np.ndarray,
    edges: np.ndarray,
    shift: int,
    cells: np.ndarray,
    peaks: np.ndarray,
    targets: np.ndarray,
    ranks: np.ndarray,
    result: np.ndarray,
) -> None:
    """Sum some targets' bounds for each trial separately, since sources seldom all peak in the same one.

    `peaks` is [cell, trial]. `ranks` is all zero, before and after.
    """
    mask, sums = (1 << shift) - 1, np.zeros((targets.size + 1, peaks.shape[1]))
    for rank, target in enumerate(targets):
        ranks[target] = rank + 1
    for i in range(cells.size if targets.size else 0):
        begin, end = rows[cells[i], 0], rows[cells[i], 1]
        if begin < end and edges[begin] > 0 and peaks[i].max() > 0:
            for edge in edges[begin:end]:
                if ranks[edge & mask]:
                    row, weight = sums[ranks[edge & mask]], edge >> shift
                    for trial in range(row.size):
                        row[trial] += peaks[i, trial] * weight
    for rank, target in enumerate(targets):
        level = sums[rank + 1].max() / (1 << UNIT_BITS - LEVEL_BITS)  # The scale's margin covers rounding.
        ranks[target], result[target] = 0, min(level, result[target])
