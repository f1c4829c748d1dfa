"""Random cells that resemble a candidate's. Stored screens name a draw by its number, so draws are fixed."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.groups import NO_CELLS
from bitforbit.brain.screens.design import Condition, Design
from bitforbit.brain.stimuli import Silence
from bitforbit.core import rng

MIN_POOL = 20
_STREAM = 0x4D41_5443_4849_4E47  # in the key, so that these draws are unrelated to the stimuli's


def _log2_bins(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(1 << np.arange(63, dtype=np.int64), values, "right")


class CellSampler:
    """Gives the cells that a condition acts on: the candidate's own, or a matched draw.

    A cell's pool is the cells that share the most of its traits, in order, and are still at least twenty. It
    is in its own pool: otherwise the strongest of a few cells would beat any number of draws. A mute cell
    never replaces one that has a sign, or the reverse, since it has no effect by construction.
    """

    def __init__(self, cns: Connectome, design: Design) -> None:
        self._cns, self._design = cns, design
        self._mute = (cns.signs == 0) & (design.version > 1)

    def cells(self, condition: Condition) -> np.ndarray:
        if condition.candidate is None:
            return NO_CELLS
        ids = self._design.candidates[condition.candidate]
        if not condition.draw:
            return ids
        order, pools = self._pools
        cells, mute = self._cns.indices(ids), self._mute
        kinds, counts = np.unique(np.column_stack([pools[cells], mute[cells]]), axis=0, return_counts=True)
        taken: set[int] = set()
        # Pools nest, so with the small ones first none runs out.
        for (size, first, is_mute), count in zip(kinds.tolist(), counts.tolist(), strict=True):
            goal = len(taken) + count
            for position in self._shuffled(size, first, goal, condition.candidate, condition.draw):
                if mute[order[position]] == is_mute:
                    taken.add(position)
                if len(taken) == goal:
                    break
        return self._cns.ids[np.sort(order[list(taken)])]

    def _shuffled(self, size: int, first: int, block: int, candidate: int, draw: int) -> Iterator[int]:
        """A Fisher-Yates shuffle of a pool, drawn lazily in growing blocks."""
        key, swapped, start = rng.halves(self._design.request.seed ^ _STREAM), dict[int, int](), 0
        while start < size:
            steps = np.arange(start, min(2 * start + block, size), dtype=np.uint32)
            low, high, _, _ = rng.philox((steps, *np.array([first, candidate, draw], np.uint32)), key)
            for step, word in enumerate((high.astype(np.uint64) << np.uint64(32) | low).tolist(), start):
                pick = step + word % (size - step)
                yield first + swapped.get(pick, pick)
                swapped[pick] = swapped.get(step, step)
            start += steps.size

    @cached_property
    def _pools(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells in order of their traits, and stimulus cell's pool as [cell, 2]: its size and start."""
        cns, design = self._cns, self._design
        spikes, synapses, driven = np.zeros((3, cns.n_neurons), np.int64)
        spikes[cns.indices(design.activity[0])] = design.activity[1]
        for stimulus in design.request.stimuli:
            if not isinstance(stimulus, Silence):
                driven[cns.indices(stimulus.ids)] = 1
        rows = np.flatnonzero(np.diff(cns.row_starts))
        synapses[rows] = np.add.reduceat(cns.counts, cns.row_starts[rows], dtype=np.int64)
        rate, output = _log2_bins(spikes), _log2_bins(synapses)
        traits = [spikes > 0, cns.signs, driven, rate // 2, output // 2, rate, output]

        if design.request.graded:
            traits.insert(0, design.request._network.members(cns))

        order = np.lexsort(traits[::-1])
        pools = np.tile([cns.n_neurons, 0], (cns.n_neurons, 1))
        starts = np.arange(cns.n_neurons) == 0
        for trait in traits:
            starts[1:] |= trait[order[1:]] != trait[order[:-1]]
            firsts = np.flatnonzero(starts)
            finer = np.column_stack([np.diff(firsts, append=cns.n_neurons), firsts])[np.cumsum(starts) - 1]
            large = finer[:, 0] >= MIN_POOL
            pools[order[large]] = finer[large]
        return order, pools
