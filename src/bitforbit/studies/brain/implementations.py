"""The simulators of the runtime study as the audit calls them. All of this runs in workers.

Each takes the events' steps and cells and a number of steps. With `stepwise` it yields every step's state.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bitforbit import audit, brain
from bitforbit.brain import reference
from bitforbit.studies.brain.baselines import pytorch as torch_backends
from bitforbit.studies.brain.spikes import Spikes
from bitforbit.studies.brain.workloads import PARAMETERS

_WARMING_STEPS = 100


def cell_hash(cells: np.ndarray) -> np.ndarray:
    """Summed over a step's spikes, it tells whether two steps have the same ones."""
    mixed = (cells.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


def _described(cns: brain.Connectome, steps: int, outcome: torch_backends.Outcome) -> dict[str, np.ndarray]:
    """Arrays whose shapes do not depend on the number of spikes, so that every backend can be compared."""
    keys = np.sort(outcome.spike_steps.astype(np.int64) << 32 | outcome.spike_cells)
    spikes = Spikes(np.searchsorted(keys, np.arange(steps + 1) << 32), keys & 0xFFFFFFFF)
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(cell_hash(spikes.cells))])
    return {
        "events": np.frombuffer(bytes.fromhex(spikes.digest(cns.ids)), np.uint8),
        "counts": np.bincount(spikes.cells, minlength=cns.n_neurons),
        "step hashes": np.diff(running[spikes.starts]),
        "v": outcome.v,
        "g": outcome.g,
    }


class _Ours:
    """Every cell's last state is asked for, so none is worth skipping."""

    def __init__(self, path: str, device: str) -> None:
        self._cns, self._device, self.peak_device_bytes = brain.load(path), device, 0
        self(np.zeros(1, np.int64), np.zeros(1, np.int64), _WARMING_STEPS)

    def _simulate(self, steps: np.ndarray, cells: np.ndarray, count: int, device: str) -> brain.Run:
        events = [brain.Events(self._cns.ids[cells], steps)] if cells.size else []
        duration_ms = round(count * PARAMETERS.dt_ms, 9)
        return brain.simulate(self._cns, events, duration_ms, device=device, final_state=True, all_cells=True)

    def __call__(self, steps: np.ndarray, cells: np.ndarray, count: int, stepwise: bool = False) -> Any:
        run = self._simulate(steps, cells, count, self._device)
        self.peak_device_bytes = run.peak_device_bytes
        return self._by_reference(run.request) if stepwise else functools.partial(self._results, run)

    def _by_reference(self, request: brain.Request) -> Iterator[dict[str, np.ndarray]]:
        counts = np.zeros(self._cns.n_neurons, np.int32)
        for fired, v, g in reference.steps(self._cns, request, 0):
            counts[fired] += 1
            yield {"v": v, "g": g, "counts": counts}

    def _results(self, run: brain.Run) -> dict[str, np.ndarray]:
        cns, state, blocks = self._cns, run.final_state, [np.zeros((2, 0), np.int32)]
        for each in run.iter_spikes():
            blocks.append(np.stack([each["step"], np.searchsorted(cns.ids, each["id"])]).astype(np.int32))
        steps, cells = np.concatenate(blocks, axis=1)
        outcome = torch_backends.Outcome(steps, cells, state["v_mv"].to_numpy(), state["g_mv"].to_numpy())
        return _described(cns, run.request.steps, outcome)


class _Rival:
    def __init__(self, path: str, device: str, name: str) -> None:
        self._cns, self._device = brain.load(path), device
        self._backend = torch_backends.build(name, self._cns, device)

    def __call__(self, steps: np.ndarray, cells: np.ndarray, count: int, stepwise: bool = False) -> Any:
        if stepwise:
            return (state for state in self._backend.stepping(steps, cells, count))
        return functools.partial(_described, self._cns, count, self._backend.run(steps, cells, count))

    @property
    def peak_device_bytes(self) -> int:
        import torch

        return 0 if self._device == "cpu" else torch.cuda.max_memory_reserved(self._device)


def _finished(result: Any) -> Any:
    """Every spike is on the host when the clock stops. Sorting and hashing them come after."""
    return result() if callable(result) else result


def peak_device_bytes(contender: _Ours | _Rival) -> int:
    return contender.peak_device_bytes


def candidate(path: str, device: str, rival: str | None = None) -> audit.Candidate:
    setup = (
        functools.partial(_Rival, path, device, rival) if rival else functools.partial(_Ours, path, device)
    )
    where = "cpu" if device == "reference" else device
    return audit.Candidate(setup=setup, device=where, arrays="numpy", finish=_finished)
