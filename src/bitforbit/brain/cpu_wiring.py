"""CPU kernels that walk the connectome's rows: the wiring between two groups, and the bounds."""

import numpy as np

from bitforbit.brain.bound import LEVEL_BITS, UNIT_BITS
from bitforbit.core.jit import kernel
from bitforbit.core.machine import prefetch


@kernel
def induce(
    rows: np.ndarray,
    edges: np.ndarray,
    shift: int,
    sources: np.ndarray,
    place: np.ndarray,
    size: int,
    kept_rows: np.ndarray,
    kept_edges: np.ndarray,
) -> None:
    """Copy, from index `size` on, the sources' edges whose target has a place, and aim them at that place."""
    mask = (1 << shift) - 1
    for i in range(sources.size):
        prefetch(edges, rows[sources[min(i + 2, sources.size - 1)], 0])
        kept_rows[i, 0] = size
        for at in range(np.uint64(rows[sources[i], 0]), np.uint64(rows[sources[i], 1])):
            target = place[np.uint64(edges[at] & mask)]
            kept_edges[np.uint64(size)] = edges[at] & ~mask | target  # A branch here would be a coin toss.
            size += target >= 0
        kept_rows[i, 1] = size


@kernel
def cut(rows: np.ndarray, edges: np.ndarray, shift: int, part: int, cuts: np.ndarray) -> None:
    """Fill [boundary, source] with where each row passes from one part of the targets to the next."""
    mask, parts = (1 << shift) - 1, len(cuts) - 1
    for source in range(len(rows)):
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
    rows: np.ndarray, edges: np.ndarray, shift: int, cells: np.ndarray, peaks: np.ndarray, cell_count: int
) -> np.ndarray:
    """Each cell's bound as a byte, from the peaks of `cells` in the bound's unit."""
    mask = (1 << shift) - 1
    sums = np.zeros(cell_count, np.int64)
    for i in range(cells.size):
        if peaks[i] > 0:
            for at in range(np.uint64(rows[cells[i], 0]), np.uint64(rows[cells[i], 1])):
                weight = max(edges[at] >> shift, 0)
                share = np.int64(min(peaks[i] * weight, 1 << UNIT_BITS)) + min(weight, 1)
                sums[np.uint64(edges[at] & mask)] += share
    found = np.empty(cell_count, np.uint8)
    for cell in range(cell_count):
        found[cell] = min(sums[cell] >> UNIT_BITS - LEVEL_BITS, 255)
    return found
