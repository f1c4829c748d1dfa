"""Random cells that resemble a candidate's. Stored screens name a draw by its number, so draws are fixed."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.requests import NOBODY
from bitforbit.brain.screens.design import Condition, Design
from bitforbit.brain.stimuli import Silence
from bitforbit.core import rng

MIN_IN_POOL = 20
_STREAM = 0x4D41_5443_4849_4E47  # in the key, so that these draws are unrelated to the stimuli's


def _doublings(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(1 << np.arange(63, dtype=np.int64), values, "right")


class Chooser:
    """Gives the cells that a condition acts on.

    A cell's pool is the cells that share the most of its traits, in order, and are still at least twenty. It
    is in its own pool: otherwise the strongest of a few cells would beat any number of draws.
    """

    def __init__(self, cns: Connectome, design: Design) -> None:
        self._cns, self._design = cns, design

    def cells(self, condition: Condition) -> np.ndarray:
        if condition.candidate is None:
            return NOBODY
        ids = self._design.candidates[condition.candidate]
        if not condition.draw:
            return ids
        order, pools = self._pools
        wanted, needs = np.unique(pools[self._cns.indices(ids)], axis=0, return_counts=True)
        taken: set[int] = set()
        # Pools nest, so with the small ones first none runs out.
        for (size, first), need in zip(wanted.tolist(), needs.tolist(), strict=True):
            goal = len(taken) + need
            for place in self._shuffled(size, first, goal, condition.candidate, condition.draw):
                taken.add(place)
                if len(taken) == goal:
                    break
        return self._cns.ids[np.sort(order[list(taken)])]

    def _shuffled(self, size: int, first: int, count: int, candidate: int, draw: int) -> Iterator[int]:
        """The start of a Fisher-Yates shuffle of a pool."""
        places = np.arange(min(count, size), dtype=np.uint32)
        counter = (places, *np.array([first, candidate, draw], np.uint32))
        low, high, _, _ = rng.philox(counter, rng.halves(self._design.request.seed ^ _STREAM))
        moved: dict[int, int] = {}
        for place, word in enumerate((high.astype(np.uint64) << np.uint64(32) | low).tolist()):
            pick = place + word % (size - place)
            yield first + moved.get(pick, pick)
            moved[pick] = moved.get(place, place)

    @cached_property
    def _pools(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells in order of their traits, and each cell's pool as [cell, 2]: its size and first place."""
        cns, design = self._cns, self._design
        spikes, outputs, driven = np.zeros((3, cns.n_neurons), np.int64)
        spikes[cns.indices(design.activity[0])] = design.activity[1]
        for each in design.request.stimuli:
            if not isinstance(each, Silence):
                driven[cns.indices(each.ids)] = 1
        rows = np.flatnonzero(np.diff(cns.row_starts))
        outputs[rows] = np.add.reduceat(cns.counts, cns.row_starts[rows], dtype=np.int64)
        rate, reach = _doublings(spikes), _doublings(outputs)
        traits = [spikes > 0, cns.signs, driven, rate // 2, reach // 2, rate, reach]

        order = np.lexsort(traits[::-1])
        pools = np.tile([cns.n_neurons, 0], (cns.n_neurons, 1))
        starts = np.arange(cns.n_neurons) == 0
        for trait in traits:
            starts[1:] |= trait[order[1:]] != trait[order[:-1]]
            firsts = np.flatnonzero(starts)
            finer = np.column_stack([np.diff(firsts, append=cns.n_neurons), firsts])[np.cumsum(starts) - 1]
            large = finer[:, 0] >= MIN_IN_POOL
            pools[order[large]] = finer[large]
        return order, pools
