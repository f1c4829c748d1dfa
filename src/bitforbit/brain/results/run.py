"""The result of a simulation."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.annotations import descending_cells, motor_cells
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.batch import Batch
from bitforbit.brain.engine.dispatch import execute
from bitforbit.brain.engine.plan import plan_of
from bitforbit.brain.engine.spike_log import Block, Store, blocks_of
from bitforbit.brain.request import Request
from bitforbit.brain.results.analyses import Analyses
from bitforbit.brain.stimuli import driven_ids
from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet

_DECODERS = 4  # threads that keep up with the one that hashes


def _digest_of_floats(arrays: Iterator[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        # Devices differ in the sign and payload of a NaN.
        digest.update(
            np.where(np.isnan(array), np.nan, array).astype(array.dtype.newbyteorder("<")).tobytes()
        )
    return digest.hexdigest()


@dataclass(frozen=True, eq=False, repr=False)
class Run(Analyses):
    """The result of `simulate`: spikes, counts, and whatever else was recorded.

    A run holds 4 bytes a spike. Each table and digest is worked out when it is first asked for. Editing a
    table changes neither the digests nor what is saved.

    Attributes:
        connectome: The wiring that was simulated.
        request: The arguments that decided the result, with the model's name.
        device: Where it ran: "reference", "cpu" or "cuda:N".
        device_description: The name of the processor or card.
        threads: The CPU threads that were available to it; 1 on the other devices.
        wall_s: The time of the whole call, with any compiling, in seconds.
        peak_host_bytes: The most memory that this process had had resident when the run ended.
        peak_device_bytes: The GPU memory in use, with the connectome but without CUDA's context; else 0.
    """

    connectome: Connectome
    request: Request
    device: str
    device_description: str
    threads: int
    wall_s: float
    peak_host_bytes: int
    peak_device_bytes: int
    _batches: tuple[Batch, ...]
    _tested: bool = False  # for ignition, on the way
    _after_ms: float | None = None

    def _blocks(self) -> Iterator[Block]:
        """The spikes, in digest order."""
        if self._counts_only:
            raise Error("This run recorded counts only. Use run.counts, or simulate with record='spikes'.")
        return (block for batch in self._batches for block in blocks_of(batch.chunks))

    def _decoded(self, block: Block) -> tuple[np.ndarray, ...]:
        """Trial, step and id."""
        trial, step, cell = block.decode()
        return trial, step, self.connectome.ids.take(cell)

    def _columns(self) -> Iterator[tuple[np.ndarray, ...]]:
        return (self._decoded(block) for block in self._blocks() if block.size)

    @property
    def _host_threads(self) -> int:
        return min(pool.thread_count(), self.threads if self.device == "cpu" else pool.MAX_THREADS)

    @property
    def _counts_only(self) -> bool:
        return isinstance(self.request.record, str) and self.request.record == "counts"

    def _timed(
        self, trial: np.ndarray, step: np.ndarray, ids: np.ndarray, /, **more: np.ndarray
    ) -> pd.DataFrame:
        time_ms = self.request.parameters.time_ms(step)
        return pd.DataFrame({"trial": trial, "step": step, "id": ids, "time_ms": time_ms, **more}, copy=False)

    @cached_property
    def spikes(self) -> pd.DataFrame:
        """The recorded spikes in digest order: trial, step, id, time_ms. It takes 32 bytes a spike."""
        blocks = list(self._blocks())
        starts = np.cumsum([0, *(block.size for block in blocks)])
        columns = {name: np.empty(starts[-1], np.int64) for name in ("trial", "step", "id")}
        columns["time_ms"] = np.empty(starts[-1])

        def fill(index: int) -> None:
            trial, step, ids = self._decoded(blocks[index])
            values = trial, step, ids, self.request.parameters.time_ms(step)
            for column, part in zip(columns.values(), values, strict=True):
                column[starts[index] : starts[index + 1]] = part

        pool.for_each(fill, len(blocks), self._host_threads)
        return pd.DataFrame(columns, copy=False)

    def iter_spikes(self) -> Iterator[pd.DataFrame]:
        """Read the spikes a block at a time, for runs whose `spikes` would not fit in memory.

        Returns:
            Frames with the columns of `spikes`, in its order. Threads and forks may each read at once.

        Raises:
            Error: The run recorded counts only.
        """
        return (self._timed(*columns) for columns in self._columns())

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the recorded spikes, as sorted little-endian int64 rows of trial, step and id."""

        def rows_of(block: Block) -> np.ndarray:
            return np.stack(self._decoded(block), axis=1, dtype="<i8")

        digest = hashlib.sha256()
        for rows in pool.ahead(rows_of, self._blocks(), min(self._host_threads - 1, _DECODERS)):
            digest.update(rows.data)
        return digest.hexdigest()

    @cached_property
    def digests(self) -> dict[str, str]:
        """A SHA-256 for each thing recorded: counts, and any of spikes, traces and state."""
        digests = {"counts": hashlib.sha256(self._count_table().to_numpy("<i8").tobytes()).hexdigest()}
        if not self._counts_only:
            digests["spikes"] = self.digest
        if self.request.traces is not None:
            digests["traces"] = _digest_of_floats(batch.traces for batch in self._batches)
        if self.request.final_state:
            digests["state"] = _digest_of_floats(self._final_states())
        return digests

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.concatenate([batch.counts for batch in self._batches], axis=1)

    @cached_property
    def _totals(self) -> np.ndarray:
        totals = np.zeros(self.connectome.n_neurons, np.int64)
        np.add.at(totals, self._counts[1], self._counts[2])
        return totals

    def _count_table(self) -> pd.DataFrame:
        """Digests and files are made from this, since the user may have edited `counts`."""
        trial, cell, spikes = self._counts
        return pd.DataFrame({"trial": trial, "id": self.connectome.ids[cell], "spikes": spikes})

    @cached_property
    def counts(self) -> pd.DataFrame:
        """Trial, id and spikes of every cell that fired, recorded or not."""
        return self._count_table()

    @cached_property
    def traces(self) -> pd.DataFrame:
        """The traced cells after each step: trial, step, id, time_ms, and v_mv or the `trace_variables`."""
        if (ids := self.request.traces) is None:
            raise Error("This run has no traces. Simulate with traces=ids.")
        traces = np.concatenate([batch.traces for batch in self._batches]).swapaxes(0, 1)
        trial, step, column = np.indices(traces[0].shape, np.int64).reshape(3, traces[0].size)
        values = {name: x.ravel() for name, x in zip(self.request.trace_columns, traces, strict=True)}
        return self._timed(trial, np.array(self.request.traced_steps)[step], ids[column], **values)

    def _final_states(self) -> Iterator[np.ndarray]:
        for batch in self._batches:
            if batch.final_state is None:
                raise Error("This run has no final state. Simulate with final_state=True.")
            yield batch.final_state

    @cached_property
    def final_state(self) -> pd.DataFrame:
        """Every cell after the last step: trial, id, and each state variable, such as v_mv and g_mv."""
        state, ids = np.concatenate(list(self._final_states())), self.connectome.ids
        trial = np.repeat(np.arange(len(state)), ids.size)
        values = {name: state[:, index].flatten() for index, name in enumerate(self.request.state_columns)}
        return pd.DataFrame({"trial": trial, "id": np.tile(ids, len(state)), **values})

    @cached_property
    def late_spikes(self) -> np.ndarray:
        """Each trial's spikes within `request.ignition_window()`, long after its stimuli have ended.

        Where cells may fire by themselves, the trial is also run without any stimulus or silencing. Only the
        spikes beyond twice that baseline's, plus five times their square root, are then counted. If noise
        or `LIF`'s bias alone ignites that baseline, half of the spikes that sustain themselves count too.
        """
        batches = self._batches
        if not self._tested:
            request = replace(self.request, record="counts", traces=None, final_state=False)
            # A pickled run may have moved to a machine without its GPU. Every device gives the same answer.
            is_here = self.device == "reference" or self.device in [
                present.name for present in devices.available()
            ]
            device = devices.resolve(self.device if is_here else "auto")
            with pool.default_float_mode():
                plan = plan_of(self.connectome, request, True, self._after_ms)
                batches = tuple(execute(self.connectome, plan, device, self.threads, Store(None), quiet)[0])
        return np.concatenate([batch.late_spikes for batch in batches])

    @property
    def ignited(self) -> np.ndarray:
        """A bool for each trial: whether the network keeps firing by itself once the stimuli have ended.

        The rates of an ignited trial say little about its stimulus. Unless `simulate` was given
        `test_ignition=True`, the first use of this simulates the run again.
        """
        return self.late_spikes > 0

    def _spikes_of(self, members: np.ndarray | None) -> int | None:
        return None if members is None else int(self._totals[members].sum())

    @property
    def n_mute_driven(self) -> int:
        """The number of stimulated cells without a sign. They fire, but their spikes reach nobody."""
        cns = self.connectome
        return int(np.count_nonzero(cns.signs[cns.indices(driven_ids(self.request.stimuli))] == 0))

    @property
    def n_spikes(self) -> int:
        """The number of spikes of all cells and trials, recorded or not."""
        return int(self._counts[2].sum())

    @property
    def n_descending_spikes(self) -> int | None:
        """The spikes of descending neurons, or None if the connectome does not say which those are."""
        return self._spikes_of(descending_cells(self.connectome._frame))

    @property
    def n_motor_spikes(self) -> int | None:
        """The spikes of motor neurons, or None if the connectome does not say which those are."""
        return self._spikes_of(motor_cells(self.connectome._frame))

    @property
    def n_active(self) -> int:
        """The number of cells that fired in any trial."""
        return int(np.count_nonzero(self._totals))

    @property
    def kept_cells(self) -> int:
        """The number of cells that were simulated. The others were proved silent."""
        return max(batch.simulated.size for batch in self._batches)

    @property
    def realtime_factor(self) -> float:
        """Simulated seconds, summed over trials, for each second of the call."""
        return self.request.trials * self.request.duration_ms / 1000 / self.wall_s

    def summary(self) -> dict[str, Any]:
        """Gather the run's main figures. This tests it for ignition, if that has not been done.

        Returns:
            Plain values by name: the model, the device, totals of spikes, ignited trials, time and memory.
        """
        request = self.request
        return {
            "model": request.model,
            "transmitters": self.connectome.transmitters,
            "duration_ms": request.duration_ms,
            "trials": request.trials,
            "seed": request.seed,
            "device": self.device,
            "device_description": self.device_description,
            "threads": self.threads,
            "spikes": self.n_spikes,
            "descending_spikes": self.n_descending_spikes,
            "motor_spikes": self.n_motor_spikes,
            "active_cells": self.n_active,
            "ignited_trials": int(self.ignited.sum()),
            "mute_driven_cells": self.n_mute_driven,
            "kept_cells": self.kept_cells,
            "wall_s": self.wall_s,
            "realtime_factor": self.realtime_factor,
            "peak_host_bytes": self.peak_host_bytes,
            "peak_device_bytes": self.peak_device_bytes,
        }

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, progress: Progress | None = None
    ) -> Path:
        """Write the tables, a manifest and a report to a folder, whole or not at all. `replay` repeats it.

        This tests the run for ignition, if that has not been done.

        Args:
            path: The folder to create.
            overwrite: Whether to replace an earlier, unedited run there. Nothing else is ever replaced.
            progress: A function that is called with a label, the work done and the total.

        Returns:
            The folder.

        Raises:
            Error: The place is taken, or cannot be written. The run itself is unharmed.
        """
        from bitforbit.brain.results import storage

        return storage.save(self, path, overwrite=overwrite, progress=progress)

    def _repr_html_(self) -> str:
        from bitforbit.brain.results import report

        return report.display(self).fragment()

    def __repr__(self) -> str:
        request = self.request
        return (
            f"Run({request.trials:,} x {request.duration_ms:g} ms of {request.model} on {self.device}: "
            f"{self.n_spikes:,} spikes from {self.n_active:,} cells, {self.realtime_factor:.3g}x real time)"
        )
