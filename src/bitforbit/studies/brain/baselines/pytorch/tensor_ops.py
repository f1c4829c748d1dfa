"""The four backends that are written in PyTorch's function operations."""

import types
from collections import deque
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from bitforbit.brain import Connectome
from bitforbit.studies.brain.baselines.pytorch import model
from bitforbit.studies.brain.baselines.pytorch.backend import Backend, Chunk


def update(v: Tensor, g: Tensor, wait: Tensor, arriving: Tensor, forced: Tensor) -> tuple[Tensor, ...]:
    """Every cell's next v, g and wait, and whether it fires."""
    g = g + arriving
    responsive = wait == 0
    v = torch.where(responsive, v + model.LEAK * ((model.REST - v) + g), model.RESET)
    g = g * model.DECAY
    g = g.masked_fill(g.abs() < model.TINY, 0)
    fired = responsive & ((v >= model.THRESHOLD) | forced)
    wait = (wait - 1).clamp(min=0).masked_fill(fired, model.REFRACTORY)
    return v.masked_fill(fired, model.RESET), g, wait, fired


class Eager(Backend):
    """`eager`: the model in plain operations."""

    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        self._arriving = self._per_cell(torch.float32)
        self._in_flight: deque[Tensor] = deque()

    def _reset(self) -> None:
        super()._reset()
        self._arriving.zero_()
        self._in_flight = deque([self._row_starts[:0]] * model.DELAY)

    def _advance(self, steps: range) -> Chunk:
        starts, spikes = self._events.starts[steps.start : steps.stop + 1].tolist(), []
        for first, stop in pairwise(starts):
            if (sources := self._in_flight.popleft()).numel():
                self._fan_out(sources)
            fired = self._update(self._events.cells[first:stop] if stop > first else None)
            spikes.append(fired.nonzero().squeeze(1))
            self._in_flight.append(spikes[-1])
        return Chunk(torch.cat(spikes).int(), np.array([cells.numel() for cells in spikes]))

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


class Hybrid(Eager):
    """`hybrid-exact`: the same float operations in the same order, in place and with fewer waits."""

    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        self._lengths, self._row_stops = self._row_starts.diff(), self._row_starts[1:]
        self._rest_mv = torch.tensor(model.REST, dtype=torch.float32, device=self._device)
        self._scratch = self._per_cell(torch.float32)
        self._mask, self._fired = self._per_cell(torch.bool), self._per_cell(torch.bool)

    def _advance(self, steps: range) -> Chunk:
        with torch.inference_mode():
            return super()._advance(steps)

    def _fan_out(self, sources: Tensor) -> None:
        lengths = self._lengths.index_select(0, sources)
        stops = lengths.cumsum(0)
        total = int(stops[-1])
        shifts = self._row_stops.index_select(0, sources).sub_(stops)
        edges = shifts.repeat_interleave(lengths, output_size=total)
        edges.add_(torch.arange(total, device=self._device))
        targets, weights = self._targets.index_select(0, edges), self._weights.index_select(0, edges)
        self._arriving.index_add_(0, targets, weights)

    def _update(self, events: Tensor | None) -> Tensor:
        v, g, wait, scratch, mask = self._v, self._g, self._wait, self._scratch, self._mask
        g.add_(self._arriving)
        self._arriving.zero_()
        v.add_(torch.sub(self._rest_mv, v, out=scratch).add_(g).mul_(model.LEAK))
        g.mul_(model.DECAY)
        g.masked_fill_(torch.lt(torch.abs(g, out=scratch), model.TINY, out=mask), 0)

        fired = torch.ge(v, model.THRESHOLD, out=self._fired)
        if events is not None:
            fired.index_fill_(0, events, True)
        refractory = torch.gt(wait, 0, out=mask)
        fired.masked_fill_(refractory, False)
        v.masked_fill_(refractory.logical_or_(fired), model.RESET)
        wait.sub_(1).masked_fill_(fired, model.REFRACTORY)  # Below 0 acts as 0, which saves a clamp.
        return fired


def _update_in_place(v: Tensor, g: Tensor, wait: Tensor, arriving: Tensor, forced: Tensor) -> Tensor:
    next_v, next_g, next_wait, fired = update(v, g, wait, arriving, forced)
    v.copy_(next_v)
    g.copy_(next_g)
    wait.copy_(next_wait)
    arriving.zero_()
    forced.zero_()
    return fired


class Compiled(Hybrid):
    """`compile-default`. The fan-out's sizes depend on the spikes, so only the update is compiled."""

    _MODE = "default"

    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        self._forced = self._per_cell(torch.bool)
        self._state = self._v, self._g, self._wait, self._arriving, self._forced
        # Dynamo compiles one code object at most eight times, so each backend has a copy of its own.
        function = types.FunctionType(_update_in_place.__code__.replace(), globals())
        self._compiled = torch.compile(function, mode=self._MODE, fullgraph=True, dynamic=False)

    def _reset(self) -> None:
        super()._reset()
        self._forced.zero_()

    def _update(self, events: Tensor | None) -> Tensor:
        if events is not None:
            self._forced.index_fill_(0, events, True)
        return self._compiled(*self._state)


class ReducedOverhead(Compiled):
    """`compile-reduce-overhead`: the compiled update in a CUDA graph."""

    _MODE = "reduce-overhead"

    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        # Without this promise, a function that changes its inputs silently gets no CUDA graph.
        for tensor in self._state:
            torch._dynamo.mark_static_address(tensor)

    def _update(self, events: Tensor | None) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return super()._update(events)
