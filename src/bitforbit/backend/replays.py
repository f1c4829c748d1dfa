"""A small segment's launches as one CUDA graph, since a decoded token costs the host more than the GPU."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from bitforbit.core.arrays import TORCH
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.runtime.executor import Runner
from bitforbit.fuse.tracer.guards import is_writable
from bitforbit.fuse.tracer.trace import Trace

_MAX_BYTES = 1 << 20  # of arguments and results, which are copied in and out
_ALIGNMENT = 64  # elements

# A stream's graphs share their memory, so they run one at a time. Its first graph keeps that memory's pool.
_first_graphs: dict[tuple[torch.device, int], Any] = {}
_lock = threading.Lock()


def suits(trace: Trace, tensors: Sequence[torch.Tensor], changing: Sequence[int]) -> bool:
    """Whether a trace is small, and can run on copies of its `changing` arguments."""
    results = [trace.graph.buffers[result].layout for result in trace.results]
    apart = not trace.graph.overlaps and len({id(each.storage) for each in trace.inputs}) == len(trace.inputs)
    copied = [tensors[number] for number in changing]
    return (
        apart
        and all(each.device.startswith("cuda") and not each.written for each in trace.inputs)
        and len({layout.dtype for layout in results}) == 1
        and sum(layout.nbytes for layout in results) + sum(x.nbytes for x in copied) <= _MAX_BYTES
        and all(is_writable(TORCH, x, TORCH.layout(x)) for x in copied)
        and all(x.untyped_storage().nbytes() <= _MAX_BYTES for x in copied)
    )


class Replay:
    """Stands in for a runner, while the tensors that are not `changing` keep their addresses."""

    def __init__(self, run: Runner, tensors: Sequence[torch.Tensor], changing: Sequence[int]) -> None:
        device, own = tensors[0].device, list(tensors)
        self._changing, self._fixed = changing, [i for i in range(len(tensors)) if i not in changing]
        self._find_stream = TORCH.stream_finder(str(device))
        self._place = self._place_of(tensors)
        with torch.inference_mode(False), torch.no_grad():  # Later calls may come in either mode.
            for number in changing:
                own[number] = torch.empty_strided(
                    own[number].shape, own[number].stride(), dtype=own[number].dtype, device=device
                )
            self._copies, self._graph = [own[number] for number in changing], torch.cuda.CUDAGraph()
            with _lock, torch.cuda.stream(torch.cuda.Stream(device)):
                first = _first_graphs.setdefault((device, self._place[0]), self._graph)
                pool = None if first is self._graph else first.pool()
                self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    self._capture(run, own)
                finally:
                    self._graph.capture_end()

    def _capture(self, run: Runner, tensors: list[torch.Tensor]) -> None:
        """The results go into one array, so that one copy takes them out."""
        made, _ = run(tuple(tensors), ())
        sizes = (ceil_div(x.numel(), _ALIGNMENT) * _ALIGNMENT for x in made)
        *starts, size = itertools.accumulate(sizes, initial=0)
        self._results = made[0].new_empty(size)
        self._views = [(x.shape, x.stride(), start) for x, start in zip(made, starts, strict=True)]
        for x, view in zip(made, self._views, strict=True):
            self._results.as_strided(*view).copy_(x)

    def _place_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return [self._find_stream(), *[tensors[number].data_ptr() for number in self._fixed]]

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._place_of(tensors) == self._place

    def __call__(self, tensors: Any, scalars: tuple) -> Any:
        with _lock:
            if self._copies:
                torch._foreach_copy_(self._copies, [tensors[number] for number in self._changing])
            self._graph.replay()
            results = self._results.clone()
        return [results.as_strided(*view) for view in self._views], TORCH
