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
    rows: np.ndarray, edges: np.ndarray, shift: int, part: int, cuts: np.ndarray, first: int, last: int
) -> None:
    """Fill [boundary, source] with where each row passes from one part of the targets to the next."""
    mask, parts = (1 << shift) - 1, len(cuts) - 1
    for source in range(first, last):
        at, end = np.int64(rows[source, 0]), np.int64(rows[source, 1])
        for boundary in range(parts):
            cuts[boundary, source] = at
            left = end - at if boundary + 1 < parts else 0
            while left > 0:
                half = left >> 1
                below = edges[at + half] & mask < (boundary + 1) * part
                at, left = (at + half + 1, left - half - 1) if below else (at, half)
        cuts[parts, source] = end


@kernel
def levels(
    rows: np.ndarray, edges: np.ndarray, shift: int, cells: np.ndarray, peaks: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Each cell's bound as a byte, from the peaks of `cells` in the bound's unit. `sums` is left all zero."""
    mask, unit = (1 << shift) - 1, 1 << UNIT_BITS
    fired = np.flatnonzero(peaks)
    for i in range(fired.size):
        _prefetch_row(rows, edges, cells[fired[min(i + 1, fired.size - 1)]])
        begin, end = rows[cells[fired[i]], 0], rows[cells[fired[i]], 1]
        if begin < end and edges[begin] > 0:  # A cell's edges all have its sign.
            peak = np.int64(min(peaks[fired[i]], unit)) + 1
            for at in range(np.uint64(begin), np.uint64(end)):
                target = np.uint64(edges[at] & mask)
                sums[target] = min(sums[target] + peak * (edges[at] >> shift), 2 * unit - 1)
    result = np.empty(sums.size, np.uint8)
    for cell in range(sums.size):
        result[cell], sums[cell] = sums[cell] >> UNIT_BITS - LEVEL_BITS, 0
    return result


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
