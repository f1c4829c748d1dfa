"""Degree-preserving shuffles, by swapping the targets of pairs of edges (Maslov and Sneppen 2002).

Each cell keeps its outgoing edges' weights, and its numbers of exciting, inhibiting and mute sources. Self
loops stay, and no pair is connected twice. Stored screens name a shuffle by its number, so draws are fixed.
"""

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.core import rng
from bitforbit.core.jit import kernel

_SWEEPS = 3  # Each edge is offered six swaps on average.
_PIECE = 1 << 16
_STREAM = 0x5348_5546_464C_4553  # in the key, so that these draws are unrelated to the stimuli's


def shuffled(cns: Connectome, seed: int, number: int) -> Connectome:
    from scipy import sparse

    starts, targets, key = cns.row_starts.copy(), cns.targets.copy(), rng.halves(seed ^ _STREAM)
    marks = np.zeros(cns.n_neurons, bool)
    for kind, sign in enumerate((-1, 0, 1)):
        rows = np.flatnonzero(cns.signs == sign)
        ends = np.concatenate([[0], np.cumsum(np.diff(starts)[rows])])
        cuts = np.unique(np.searchsorted(ends, np.arange(0, ends[-1], _PIECE), "right") - 1).tolist()
        for sweep in range(_SWEEPS):
            for first, last in zip(cuts, [*cuts[1:], rows.size], strict=False):
                places = np.arange(ends[first], ends[last], dtype=np.uint32)
                low, high, _, _ = rng.philox((places, *np.array([kind, sweep, number], np.uint32)), key)
                picks = (high.astype(np.uint64) << np.uint64(32) | low) % np.uint64(ends[-1])
                _swap(rows, ends, starts, targets, first, last, picks.astype(np.int64), marks)
    matrix = sparse.csr_array((cns.counts.copy(), targets, starts), shape=(cns.n_neurons, cns.n_neurons))
    matrix.sort_indices()
    wiring = Wiring(cns.ids, cns.signs, cns.row_starts, matrix.indices.astype(np.int32), matrix.data)
    return cns.derived(wiring, f"shuffle {number}", [f"Degree-preserving shuffle {number} of seed {seed}."])


@kernel
def _swap(
    rows: np.ndarray,
    ends: np.ndarray,
    starts: np.ndarray,
    targets: np.ndarray,
    first: int,
    last: int,
    picks: np.ndarray,
    marks: np.ndarray,
) -> None:
    """Offer each edge of `rows[first:last]` the target of its pick, which counts the edges of all `rows`."""
    for row in range(first, last):
        a = rows[row]
        for edge in range(starts[a], starts[a + 1]):
            marks[targets[edge]] = True
        for edge in range(starts[a], starts[a + 1]):
            pick = picks[ends[row] - ends[first] + edge - starts[a]]
            other_row = np.searchsorted(ends, pick, side="right") - 1
            b = rows[other_row]
            other = starts[b] + pick - ends[other_row]
            x, y = targets[edge], targets[other]
            if marks[y] or x in (a, b) or y in (a, b):
                continue
            theirs, taken = targets[starts[b] : starts[b + 1]], 0
            for i in range(theirs.size):  # Without an early exit, this is vectorised.
                taken += theirs[i] == x
            if not taken:
                targets[edge], targets[other] = y, x
                marks[x], marks[y] = False, True
        for edge in range(starts[a], starts[a + 1]):
            marks[targets[edge]] = False
