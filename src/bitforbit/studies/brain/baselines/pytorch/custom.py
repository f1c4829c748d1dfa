"""The two backends with CUDA kernels of their own. PyTorch holds the memory, the streams and the graphs."""

from typing import Any

import numpy as np
import torch
from cuda.core import Device, LaunchConfig, ObjectCode, Stream, launch

from bitforbit.brain import Connectome
from bitforbit.core.sizes import ceil_div
from bitforbit.studies.brain.baselines.pytorch.backend import CHUNK_STEPS, Backend, Chunk
from bitforbit.studies.brain.baselines.pytorch.model import DELAY, REFRACTORY, cubin

_THREADS = 256
_FORCING_BLOCKS = 4
_BLOCKS_PER_MULTIPROCESSOR = 4  # So many are resident at once on every card.
_GRAPH_STEPS = (100, 10, 1)  # Any duration is a sum of these, so no call has to capture.


class Custom(Backend):
    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        n, on = self._n, self._device
        self._ring = torch.zeros((DELAY, n), dtype=torch.float32, device=on)
        self._forced = self._per_cell(torch.bool)
        self._run = torch.zeros(5, dtype=torch.int64, device=on)  # `Run` in custom.cu
        # There is room for every cell to fire as often as it can, so no spike is ever dropped.
        self._log = torch.empty(n * ceil_div(CHUNK_STEPS, REFRACTORY + 1), dtype=torch.int32, device=on)
        self._log_starts = torch.zeros(CHUNK_STEPS + 1, dtype=torch.int64, device=on)

        card = torch.cuda.get_device_properties(on)
        with torch.cuda.device(on):
            Device(on.index).set_current()
            self._code = ObjectCode.from_cubin(cubin(10 * card.major + card.minor))
            self._step = [
                self._prepared("force", _FORCING_BLOCKS, _THREADS, self._run, self._forced),
                self._prepared(
                    "update", ceil_div(n, _THREADS), _THREADS,
                    self._run, n, self._v, self._g, self._wait, self._ring, self._forced, self._log,
                ),
                self._prepared(
                    "fan_out", _BLOCKS_PER_MULTIPROCESSOR * card.multi_processor_count, _THREADS,
                    self._run, n, self._log, self._log_starts,
                    self._row_starts, self._targets, self._weights, self._ring,
                ),
                self._prepared("tick", 1, 1, self._run, self._log_starts),
            ]  # fmt: skip

    def _prepared(self, name: str, grid: int, block: int, *arguments: torch.Tensor | int) -> tuple[Any, ...]:
        """All that `launch` takes after the stream. It passes a Python integer as 64 bits."""
        values = (value if isinstance(value, int) else value.data_ptr() for value in arguments)
        return LaunchConfig(grid=grid, block=block), self._code.get_kernel(name), *values

    def _reset(self) -> None:
        super()._reset()
        self._ring.zero_()
        self._forced.zero_()
        self._event_starts = torch.from_numpy(self._events.starts).to(self._device)
        self._run.copy_(torch.tensor([self._event_starts.data_ptr(), self._events.cells.data_ptr(), 0, 0, 0]))

    def _advance(self, steps: range) -> Chunk:
        with torch.cuda.device(self._device):
            self._run[3:].zero_()
            self._queue(len(steps))
        starts = self._log_starts[: len(steps) + 1].cpu().numpy()
        return Chunk(self._log[: int(starts[-1])], np.diff(starts))

    def _queue(self, steps: int) -> None:
        """Put so many steps on PyTorch's current stream."""
        stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
        for _ in range(steps):
            for kernel in self._step:
                launch(stream, *kernel)


class Graphed(Custom):
    def __init__(self, cns: Connectome, device: str) -> None:
        super().__init__(cns, device)
        self._graphs = {length: torch.cuda.CUDAGraph() for length in _GRAPH_STEPS}
        with torch.cuda.device(self._device):
            for length, graph in self._graphs.items():
                # Relaxed, because a kernel's first launch loads it.
                with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="relaxed"):
                    super()._queue(length)

    def _queue(self, steps: int) -> None:
        for length, graph in self._graphs.items():
            times, steps = divmod(steps, length)
            for _ in range(times):
                graph.replay()
