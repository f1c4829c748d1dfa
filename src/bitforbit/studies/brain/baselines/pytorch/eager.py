"""The `eager` backend: the model in plain PyTorch operations."""

from collections import deque
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from bitforbit.brain import Connectome
from bitforbit.studies.brain.baselines.pytorch.constants import (
    DECAY,
    DELAY,
    LEAK,
    REFRACTORY,
    RESET,
    REST,
    THRESHOLD,
    TINY,
)
from bitforbit.studies.brain.baselines.pytorch.stepper import Leg, Stepper


def update(
    v: Tensor, g: Tensor, wait: Tensor, arriving: Tensor, forced: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every cell's next v, g and wait, and whether it fires."""
    g = g + arriving
    free = wait == 0
    v = torch.where(free, v + LEAK * ((REST - v) + g), RESET)
    g = g * DECAY
    g = g.masked_fill(g.abs() < TINY, 0)
    fired = free & ((v >= THRESHOLD) | forced)
    return v.masked_fill(fired, RESET), g, (wait - 1).clamp(min=0).masked_fill(fired, REFRACTORY), fired


class Eager(Stepper):
    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        self._arriving = self._per_cell(torch.float32)
        self._under_way: deque[Tensor] = deque()

    def _rest(self) -> None:
        super()._rest()
        self._arriving.zero_()
        self._under_way = deque([self._row_starts[:0]] * DELAY)

    def _advance(self, steps: range) -> Leg:
        starts, spikes = self._forcing.starts[steps.start : steps.stop + 1].tolist(), []
        for first, stop in pairwise(starts):
            if (sources := self._under_way.popleft()).numel():
                self._fan_out(sources)
            fired = self._update(self._forcing.cells[first:stop] if stop > first else None)
            spikes.append(fired.nonzero().squeeze(1))
            self._under_way.append(spikes[-1])
        return Leg(torch.cat(spikes).int(), np.array([each.numel() for each in spikes]))

    def _fan_out(self, sources: Tensor) -> None:
        """Add the weight of each edge in these cells' rows to its target's arriving input."""
        starts = self._row_starts[sources]
        lengths = self._row_starts[sources + 1] - starts
        shifts = torch.repeat_interleave(starts - (lengths.cumsum(0) - lengths), lengths)
        edges = shifts + torch.arange(shifts.numel(), device=self._device)
        self._arriving.index_add_(0, self._targets[edges], self._weights[edges])

    def _update(self, events: Tensor | None) -> Tensor:
        """Advance every cell, using up the arriving input. Returns whether each fires."""
        forced = self._per_cell(torch.bool)
        if events is not None:
            forced.index_fill_(0, events, True)
        self._v, self._g, self._wait, fired = update(self._v, self._g, self._wait, self._arriving, forced)
        self._arriving.zero_()
        return fired
