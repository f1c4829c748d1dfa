"""Reads a run's spikes by cell and window of time, a block at a time, however many there are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.batch import Batch
from bitforbit.brain.engine.spike_log import in_order
from bitforbit.brain.models.stepping import FULL_EFFICACY
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import driven_ids
from bitforbit.core.errors import Error, nearest
from bitforbit.core.text import counted


class Spikes(NamedTuple):
    """Some spikes, in order of trial and step."""

    trial: np.ndarray
    step: np.ndarray
    cell: np.ndarray  # indices
    efficacy: Any = FULL_EFFICACY  # read only where it is asked for


@dataclass(frozen=True, eq=False)
class Recording:
    """What a run recorded. Cells are indices into the connectome here."""

    connectome: Connectome
    request: Request
    batches: tuple[Batch, ...]

    @property
    def neurons(self) -> pd.DataFrame:
        return self.connectome._frame

    def cells(self, given: Any) -> np.ndarray:
        """The cells of a user's ids or selection, ascending."""
        return np.flatnonzero(self.connectome._members(given))

    def marked(self, cells: np.ndarray) -> np.ndarray:
        members = np.zeros(self.connectome.n_neurons, bool)
        members[cells] = True
        return members

    @cached_property
    def counts(self) -> np.ndarray:
        """[3, row]: trial, cell and spikes, of every cell that fired, recorded or not."""
        return np.concatenate([batch.counts for batch in self.batches], axis=1)

    @cached_property
    def fired(self) -> np.ndarray:
        return self.marked(self.counts[1])

    @cached_property
    def recorded(self) -> np.ndarray:
        record = self.request.record
        if isinstance(record, str):
            return np.full(self.connectome.n_neurons, record == "spikes")
        return self.marked(self.connectome.indices(record))

    @cached_property
    def stimulated(self) -> np.ndarray:
        return self.marked(self.connectome.indices(driven_ids(self.request.stimuli)))

    def driven(self, most: int) -> list[np.ndarray]:
        """The cells of each stimulus, or of all as one if there are over `most`. No cell comes twice."""
        groups = [np.zeros(0, np.int64)]
        for stimulus in self.request.stimuli:
            cells = np.setdiff1d(self.connectome.indices(driven_ids([stimulus])), np.concatenate(groups))
            groups += [cells] * bool(cells.size)
            if len(groups) > most + 1:
                return [np.flatnonzero(self.stimulated)]
        return groups[1:]

    def window(self, start_ms: float, stop_ms: float | None) -> range:
        """The steps from `start_ms` up to, but not including, `stop_ms`."""
        request, steps = self.request, self.request.parameters.steps
        start, stop = (
            steps(start_ms, "start_ms"),
            request.steps if stop_ms is None else steps(stop_ms, "stop_ms"),
        )
        if not start < stop <= request.steps:
            cause = "ends after the trial" if stop > request.steps else "is empty"
            raise Error(
                f"The window {self.in_words(range(start, stop))} {cause}. Give a start_ms below stop_ms, "
                f"both from 0 to {request.duration_ms:,.10g}."
            )
        return range(start, stop)

    def in_words(self, window: range) -> str:
        time_ms = self.request.parameters.time_ms
        return f"{time_ms(window.start):,.10g} to {time_ms(window.stop):,.10g} ms"

    def total_seconds(self, window: range) -> float:
        """The length of a window, summed over the trials."""
        request = self.request
        ms = request.duration_ms if len(window) == request.steps else request.parameters.time_ms(len(window))
        return request.trials * ms / 1000

    def active(self) -> np.ndarray:
        """The recorded cells that fired."""
        if not (cells := np.flatnonzero(self.fired & self.recorded)).size:
            self.require(self.fired)
            raise Error("No cell fired in this run. Name the cells that you want, with ids=.")
        return cells

    def require(self, members: np.ndarray) -> None:
        """Spikes that were not recorded must not pass for silence."""
        if (missing := np.flatnonzero(members & self.fired & ~self.recorded)).size:
            raise Error(
                f"This needs the spike times of {counted(missing.size, 'cell')} that the run did not record, "
                f"such as {self.connectome.ids[missing[0]]}. Simulate with record='spikes'"
                + (", or ask about recorded cells only." if self.recorded.any() else ".")
            )

    def spikes(
        self, members: np.ndarray, window: range, trial: int | None = None, *, efficacy: bool = False
    ) -> Iterator[Spikes]:
        """The spikes of the marked cells within a window, in one trial or all."""
        self.require(members)
        efficacy = efficacy and self.request.neuron.equations.efficacy is not None
        for batch in self.batches:
            if batch.chunks and (trial is None or trial in batch.chunks[0].span.trials):
                for block in in_order(batch.chunks, efficacy):
                    kept = members[block[2]] & (block[1] >= window.start) & (block[1] < window.stop)
                    if trial is not None and block.size and block[0, 0] > trial:
                        return
                    yield Spikes(*block[:, kept if trial is None else kept & (block[0] == trial)])

    def tally(self, members: np.ndarray, window: range, width: int, column: Callable[[Spikes], Any]) -> Any:
        """A sparse [trial, column] matrix of spike counts."""
        from scipy import sparse

        parts = [np.zeros((3, 0), np.int64)]
        for spikes in self.spikes(members, window):
            keys, counts = np.unique(spikes.trial * width + column(spikes), return_counts=True)
            parts.append(np.stack([*np.divmod(keys, width), counts]))
        trial, place, counts = np.concatenate(parts, axis=1)
        return sparse.csr_array((counts, (trial, place)), (self.request.trials, width))

    def by_trial(self, members: np.ndarray, window: range) -> Any:
        """A sparse [trial, cell] matrix of the marked cells' spikes. A whole trial needs only the counts."""
        from scipy import sparse

        if len(window) < self.request.steps:
            return self.tally(members, window, members.size, lambda spikes: spikes.cell)
        trial, cell, counts = self.counts[:, members[self.counts[1]]]
        return sparse.csr_array((counts, (trial, cell)), (self.request.trials, members.size))

    def totals(self, members: np.ndarray, window: range) -> np.ndarray:
        """Each marked cell's spikes within a window, summed over the trials; 0 for the other cells."""
        totals = np.zeros(members.size, np.int64)
        if len(window) == self.request.steps:
            np.add.at(totals, self.counts[1], self.counts[2])
        else:
            for spikes in self.spikes(members, window):
                np.add.at(totals, spikes.cell, 1)
        return totals * members

    def traces(self, variable: str | None) -> tuple[str, Iterator[np.ndarray]]:
        """A traced variable's column name, and each trial's values as [step, traced cell]."""
        if self.request.traces is None or not self.request.traces.size:
            raise Error("This run has no traces. Simulate with traces=ids.")
        columns = self.request.trace_columns
        found = [name for name in columns if variable in (None, name, name.removesuffix("_mv"))]
        if not found:
            choices = ", ".join(nearest(str(variable), columns) or columns)
            raise Error(
                f"The run has no trace of {variable!r}. Choose {choices}, or add it to trace_variables."
            )
        index = columns.index(found[0])
        return found[0], (trial[index] for batch in self.batches for trial in batch.traces)
