"""What the six backends share: edges and state on the device, the input events, and the record of spikes."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from bitforbit.brain import Connectome
from bitforbit.core.errors import Error
from bitforbit.studies.brain.baselines.pytorch.model import REST, SYNAPSE, Outcome

CHUNK_STEPS = 1000  # Spikes stay on the device so long: copies are rare, and memory does not grow.

_WARM_UP_STEPS = 111  # Spikes arrive within it, and it launches a CUDA graph of every length.
_WARM_UP_CELLS = 64


class InputEvents(NamedTuple):
    """Step t has events for `cells[starts[t] : starts[t + 1]]`."""

    starts: np.ndarray
    cells: torch.Tensor


class Chunk(NamedTuple):
    """The spikes of some steps. `cells` lasts until the next chunk."""

    cells: torch.Tensor  # int32 [spike], step after step
    sizes: np.ndarray  # [step]


class Backend(abc.ABC):
    """Each call starts from rest. State keeps its addresses from call to call, which CUDA graphs require.

    Cell `event_cells[i]`, an index, has an input event on step `event_steps[i]`. Events come in any order and
    may repeat; those after the last step do nothing.
    """

    def __init__(self, cns: Connectome, device: str) -> None:
        self._n = cns.n_neurons
        self._row_starts = torch.tensor(cns.row_starts, device=device)
        self._device = self._row_starts.device
        self._targets = torch.tensor(cns.targets, device=self._device)
        weights = np.multiply(np.repeat(cns.signs, np.diff(cns.row_starts)), cns.counts, dtype=np.float32)
        self._weights = torch.from_numpy(weights).to(self._device).mul_(SYNAPSE)
        self._v, self._g = self._per_cell(torch.float32), self._per_cell(torch.float32)
        self._wait = self._per_cell(torch.int32)
        self._events = InputEvents(np.zeros(1, np.int64), self._row_starts[:0])

    def run(self, event_steps: np.ndarray, event_cells: np.ndarray, steps: int) -> Outcome:
        self._start(event_steps, event_cells, steps)
        cells, sizes = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
        for chunk in self._chunks(0, steps):
            cells.append(_on_host(chunk.cells))
            sizes.append(chunk.sizes)
        spike_steps = np.repeat(np.arange(steps, dtype=np.int32), np.concatenate(sizes))
        return Outcome(spike_steps, np.concatenate(cells), _on_host(self._v), _on_host(self._g))

    def stepping(
        self, event_steps: np.ndarray, event_cells: np.ndarray, steps: int, stride: int = 1
    ) -> Iterator[dict[str, Any]]:
        """After each whole stride, every cell's "v", "g" and spike "counts", in tensors that are reused.

        A backend holds one state, so an iterator cannot go on once a later call has begun.
        """
        if stride < 1:
            raise Error(f"stride is {stride}. Give 1 or more steps.")
        self._start(event_steps, event_cells, steps)
        events, counts = self._events, self._per_cell(torch.int32)
        for stop in range(stride, steps + 1, stride):
            if self._events is not events:
                raise Error("A later call has taken this backend's state. Build one for each live iterator.")
            for chunk in self._chunks(stop - stride, stop):
                counts.index_add_(0, chunk.cells, torch.ones_like(chunk.cells))
            yield {"v": self._v, "g": self._g, "counts": counts}

    def warm_up(self) -> None:
        """Compilers, CUDA graphs and the driver's loading of kernels all wait for a first use."""
        cells = np.arange(0, self._n, 1 + self._n // _WARM_UP_CELLS)
        self.run(np.zeros_like(cells), cells, _WARM_UP_STEPS)
        next(self.stepping(np.zeros_like(cells), cells, 1))

    def _start(self, event_steps: np.ndarray, event_cells: np.ndarray, steps: int) -> None:
        if event_steps.shape != event_cells.shape:
            raise Error(f"There are {event_steps.size} steps for {event_cells.size} cells. Give one each.")
        # The custom kernels would write wherever a wrong index points.
        if event_cells.size and not 0 <= event_cells.min() <= event_cells.max() < self._n:
            raise Error(f"An event names no cell. Give indices from 0 to {self._n - 1:,}, not ids.")
        order = np.argsort(event_steps)
        starts = np.searchsorted(event_steps[order], np.arange(steps + 1))
        self._events = InputEvents(starts, torch.from_numpy(event_cells[order]).to(self._device, torch.int64))
        self._reset()

    def _reset(self) -> None:
        self._v.fill_(REST)
        self._g.zero_()
        self._wait.zero_()

    def _chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        for first in range(start, stop, CHUNK_STEPS):
            yield self._advance(range(first, min(first + CHUNK_STEPS, stop)))

    @abc.abstractmethod
    def _advance(self, steps: range) -> Chunk:
        """Take the next steps: at least one, and at most `CHUNK_STEPS`."""

    def _per_cell(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(self._n, dtype=dtype, device=self._device)


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to("cpu", copy=True).numpy()
