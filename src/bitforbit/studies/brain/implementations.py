"""Our simulator and the PyTorch backends as the audit calls them. All of this runs in its workers.

Each takes the events' steps and cells and a number of steps. With `stepwise` it yields every step's state.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bitforbit import audit, brain
from bitforbit.brain import reference
from bitforbit.studies.brain.baselines import pytorch
from bitforbit.studies.brain.baselines.pytorch.model import Outcome
from bitforbit.studies.brain.workloads import MODEL, PARAMETERS, Spikes

_WARM_UP_STEPS = 100


def cell_hash(cells: np.ndarray) -> np.ndarray:
    """Summed over a step's spikes, it tells whether two steps have the same ones."""
    mixed = (cells.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


def _comparable(cns: brain.Connectome, steps: int, outcome: Outcome) -> dict[str, np.ndarray]:
    """Arrays whose shapes do not depend on the number of spikes, so that every backend can be compared."""
    keys = np.sort(outcome.spike_steps.astype(np.int64) << 32 | outcome.spike_cells)
    spikes = Spikes(np.searchsorted(keys, np.arange(steps + 1) << 32), keys & 0xFFFFFFFF)
    hash_sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(cell_hash(spikes.cells))])
    return {
        "events": np.frombuffer(bytes.fromhex(spikes.digest(cns.ids)), np.uint8),
        "counts": np.bincount(spikes.cells, minlength=cns.n_neurons),
        "step hashes": np.diff(hash_sums[spikes.starts]),
        "v": outcome.v,
        "g": outcome.g,
    }


class _Ours:
    """Every cell's last state is asked for, so all cells are simulated."""

    def __init__(self, path: str, device: str) -> None:
        self._cns, self._device, self.peak_device_bytes = brain.load(path), device, 0
        self(np.zeros(1, np.int64), np.zeros(1, np.int64), _WARM_UP_STEPS)

    def __call__(self, steps: np.ndarray, cells: np.ndarray, count: int, stepwise: bool = False) -> Any:
        events = [brain.Events(self._cns.ids[cells], steps)] if cells.size else []
        run = brain.simulate(
            self._cns, events, round(count * PARAMETERS.dt_ms, 9),
            model=MODEL, device=self._device, final_state=True, all_cells=True,
        )  # fmt: skip
        self.peak_device_bytes = run.peak_device_bytes
        return self._by_reference(run.request) if stepwise else functools.partial(self._results, run)

    def _by_reference(self, request: brain.Request) -> Iterator[dict[str, np.ndarray]]:
        counts = np.zeros(self._cns.n_neurons, np.int32)
        for fired, _, (v, g) in reference.steps(self._cns, request, 0):
            counts[fired] += 1
            yield {"v": v, "g": g, "counts": counts}

    def _results(self, run: brain.Run) -> dict[str, np.ndarray]:
        cns, state, blocks = self._cns, run.final_state, [np.zeros((2, 0), np.int32)]
        for spikes in run.iter_spikes():
            blocks.append(np.stack([spikes["step"], np.searchsorted(cns.ids, spikes["id"])]).astype(np.int32))
        steps, cells = np.concatenate(blocks, axis=1)
        outcome = Outcome(steps, cells, state["v_mv"].to_numpy(), state["g_mv"].to_numpy())
        return _comparable(cns, run.request.steps, outcome)


class _Baseline:
    def __init__(self, path: str, device: str, name: str) -> None:
        self._cns, self._device = brain.load(path), device
        self._backend = pytorch.build(name, self._cns, device)

    def __call__(self, steps: np.ndarray, cells: np.ndarray, count: int, stepwise: bool = False) -> Any:
        if stepwise:
            return (state for state in self._backend.stepping(steps, cells, count))
        return functools.partial(_comparable, self._cns, count, self._backend.run(steps, cells, count))

    @property
    def peak_device_bytes(self) -> int:
        import torch

        return 0 if self._device == "cpu" else torch.cuda.max_memory_reserved(self._device)


def _finished(result: Any) -> Any:
    """Every spike is on the host when the clock stops. Sorting and hashing them come after."""
    return result() if callable(result) else result


def candidate(path: str, device: str, backend: str = "") -> audit.Candidate:
    """A PyTorch backend, or under any other name ours, on the connectome that is saved at `path`."""
    build = functools.partial(_Baseline, name=backend) if backend in pytorch.NAMES else _Ours
    setup, where = functools.partial(build, path, device), "cpu" if device == "reference" else device
    return audit.Candidate(setup=setup, device=where, arrays="numpy", finish=_finished)
