"""The two `torch.compile` backends. The fan-out's sizes depend on the spikes, so it stays `hybrid`'s."""

import types

import torch
from torch import Tensor

from bitforbit.brain import Connectome
from bitforbit.studies.brain.baselines.pytorch.eager import update
from bitforbit.studies.brain.baselines.pytorch.hybrid import Hybrid


def _update_in_place(v: Tensor, g: Tensor, wait: Tensor, arriving: Tensor, forced: Tensor) -> Tensor:
    next_v, next_g, next_wait, fired = update(v, g, wait, arriving, forced)
    v.copy_(next_v)
    g.copy_(next_g)
    wait.copy_(next_wait)
    arriving.zero_()
    forced.zero_()
    return fired


class Compiled(Hybrid):
    _MODE = "default"

    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        self._forced = self._per_cell(torch.bool)
        self._state = self._v, self._g, self._wait, self._arriving, self._forced
        # Dynamo compiles one code object at most eight times, so each backend has a copy of its own.
        own = types.FunctionType(_update_in_place.__code__.replace(), globals())
        self._compiled = torch.compile(own, mode=self._MODE, fullgraph=True, dynamic=False)

    def _rest(self) -> None:
        super()._rest()
        self._forced.zero_()

    def _update(self, events: Tensor | None) -> Tensor:
        if events is not None:
            self._forced.index_fill_(0, events, True)
        return self._compiled(*self._state)


class ReducedOverhead(Compiled):
    _MODE = "reduce-overhead"

    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        # Without this promise, a function that changes its inputs silently gets no CUDA graph.
        for tensor in self._state:
            torch._dynamo.mark_static_address(tensor)

    def _update(self, events: Tensor | None) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return super()._update(events)
