"""Degree-preserving shuffles, by swapping the targets of pairs of edges (Maslov and Sneppen 2002).

Each cell keeps its outgoing edges' weights, and its numbers of excitatory, inhibitory and mute sources. Self
loops stay, and no pair is connected twice. Stored screens name a shuffle by its number, so draws are fixed.
"""

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.core import rng
from bitforbit.core.jit import kernel

_SWEEPS = 3  # Each edge takes part in six proposed swaps on average.
_EDGES_A_CALL = 1 << 16
_STREAM = 0x5348_5546_464C_4553  # in the key, so that these draws are unrelated to the stimuli's


def shuffled(cns: Connectome, seed: int, number: int) -> Connectome:
    from scipy import sparse

    starts, targets, key = cns.row_starts.copy(), cns.targets.copy(), rng.halves(seed ^ _STREAM)
    is_target = np.zeros(cns.n_neurons, bool)
    for sign_index, sign in enumerate((-1, 0, 1)):
        rows = np.flatnonzero(cns.signs == sign)
        ends = np.concatenate([[0], np.cumsum(np.diff(starts)[rows])])
        first_rows = np.unique(
            np.searchsorted(ends, np.arange(0, ends[-1], _EDGES_A_CALL), "right") - 1
        ).tolist()
        for sweep in range(_SWEEPS):
            for first, last in zip(first_rows, [*first_rows[1:], rows.size], strict=False):
                edges = np.arange(ends[first], ends[last], dtype=np.uint32)
                low, high, _, _ = rng.philox((edges, *np.array([sign_index, sweep, number], np.uint32)), key)
                picks = (high.astype(np.uint64) << np.uint64(32) | low) % np.uint64(ends[-1])
                _swap(rows, ends, starts, targets, first, last, picks.astype(np.int64), is_target)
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
    is_target: np.ndarray,
) -> None:
    """Swap the target of each edge a -> x of `rows[first:last]` with that of its pick b -> y, if allowed.

    A pick is an index among the edges of all `rows`.
    """
    for row in range(first, last):
        a = rows[row]
        for edge in range(starts[a], starts[a + 1]):
            is_target[targets[edge]] = True
        for edge in range(starts[a], starts[a + 1]):
            pick = picks[ends[row] - ends[first] + edge - starts[a]]
            other_row = np.searchsorted(ends, pick, side="right") - 1
            b = rows[other_row]
            other = starts[b] + pick - ends[other_row]
            x, y = targets[edge], targets[other]
            if is_target[y] or x in (a, b) or y in (a, b):
                continue
            b_targets, repeats = targets[starts[b] : starts[b + 1]], 0
            for i in range(b_targets.size):  # Without an early exit, this is vectorised.
                repeats += b_targets[i] == x
            if not repeats:
                targets[edge], targets[other] = y, x
                is_target[x], is_target[y] = False, True
        for edge in range(starts[a], starts[a + 1]):
            is_target[targets[edge]] = False
