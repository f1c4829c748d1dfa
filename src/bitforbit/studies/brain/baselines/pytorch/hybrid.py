"""The `hybrid-exact` backend: `eager`'s float operations in `eager`'s order, with less overhead.

It works in place, skips autograd's bookkeeping, and waits for the device less often.
"""

import torch
from torch import Tensor

from bitforbit.brain import Connectome
from bitforbit.studies.brain.baselines.pytorch.constants import (
    DECAY,
    LEAK,
    REFRACTORY,
    RESET,
    REST,
    THRESHOLD,
    TINY,
)
from bitforbit.studies.brain.baselines.pytorch.eager import Eager
from bitforbit.studies.brain.baselines.pytorch.stepper import Leg


class Hybrid(Eager):
    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        self._lengths, self._row_stops = self._row_starts.diff(), self._row_starts[1:]
        self._rest_mv = torch.tensor(REST, dtype=torch.float32, device=self._device)
        self._scratch = self._per_cell(torch.float32)
        self._mask, self._fired = self._per_cell(torch.bool), self._per_cell(torch.bool)

    def _advance(self, steps: range) -> Leg:
        with torch.inference_mode():
            return super()._advance(steps)

    def _fan_out(self, sources: Tensor) -> None:
        lengths = self._lengths.index_select(0, sources)
        stops = lengths.cumsum(0)
        total = int(stops[-1])
        shifts = self._row_stops.index_select(0, sources).sub_(stops)
        edges = shifts.repeat_interleave(lengths, output_size=total)
        edges.add_(torch.arange(total, device=self._device))
        self._arriving.index_add_(
            0, self._targets.index_select(0, edges), self._weights.index_select(0, edges)
        )

    def _update(self, events: Tensor | None) -> Tensor:
        v, g, wait, scratch, mask = self._v, self._g, self._wait, self._scratch, self._mask
        g.add_(self._arriving)
        self._arriving.zero_()
        v.add_(torch.sub(self._rest_mv, v, out=scratch).add_(g).mul_(LEAK))
        g.mul_(DECAY)
        g.masked_fill_(torch.lt(torch.abs(g, out=scratch), TINY, out=mask), 0)

        fired = torch.ge(v, THRESHOLD, out=self._fired)
        if events is not None:
            fired.index_fill_(0, events, True)
        refractory = torch.gt(wait, 0, out=mask)
        fired.masked_fill_(refractory, False)
        v.masked_fill_(refractory.logical_or_(fired), RESET)
        wait.sub_(1).masked_fill_(fired, REFRACTORY)  # Below 0 is as free as 0, which saves the clamp.
        return fired
