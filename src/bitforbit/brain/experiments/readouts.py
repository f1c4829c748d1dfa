"""Read-outs: named sets of cells whose spikes are counted, each within its own window of time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bitforbit.brain.experiments import requests
from bitforbit.brain.experiments.groups import CellResolver, Groups, NamedCells, errors_about, name_of
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.core.errors import Error

if TYPE_CHECKING:
    from bitforbit.brain.experiments.config import ReadoutTable

Window = tuple[float, float | None]  # start_ms and stop_ms; None is the trial's end
WHOLE_TRIAL: Window = (0.0, None)


@dataclass(frozen=True, eq=False)
class Readouts(Groups):
    windows: tuple[Window, ...]
    types: tuple[str, ...]  # [read-out] that all its cells share, or ""
    sides: tuple[str, ...]

    def steps(self, request: Request) -> np.ndarray | None:
        """[read-out, 2]: each window's first step and the one after its last. None if there is no window."""
        if (distinct := set(self.windows)) <= {WHOLE_TRIAL}:
            return None
        steps = {window: _steps(window, request) for window in distinct}
        return np.array([steps[window] for window in self.windows], np.int64)

    def hz_per_spike(self, duration_ms: float) -> np.ndarray:
        """What one spike in a trial adds to the mean rate of each read-out's cells."""
        lengths_ms = [(duration_ms if stop is None else stop) - start for start, stop in self.windows]
        return 1000 / (self.sizes * np.array(lengths_ms))

    @property
    def annotations(self) -> dict[str, np.ndarray]:
        """The columns that tables give beside a read-out's name."""
        return {"readout_type": np.array(self.types, object), "readout_side": np.array(self.sides, object)}


def _steps(window: Window, request: Request) -> tuple[int, int]:
    start_ms, stop_ms = window[0], request.duration_ms if window[1] is None else window[1]
    start, stop = request.parameters.steps(start_ms, "start_ms"), request.parameters.steps(stop_ms, "stop_ms")
    if not start < stop <= request.steps:
        cause = f"goes past the trial's {request.duration_ms:.10g} ms" if start < stop else "is empty"
        raise Error(
            f"A read-out's window, from {start_ms:.10g} to {stop_ms:.10g} ms, {cause}. Correct its start_ms "
            "and stop_ms, or duration_ms."
        )
    return start, stop


def declared(tables: Sequence["ReadoutTable"], resolver: CellResolver, request: Request) -> Readouts:
    windows: list[Window] = []

    def named() -> Iterator[NamedCells]:
        for number, table in enumerate(tables, 1):
            ids, window = resolver.ids(table.cells, where := f"readouts #{number}"), table.window
            with errors_about(where):
                _steps(window, request)
                if request.graded and not (ids := np.setdiff1d(ids, request._network.ids)).size:
                    raise Error("Its cells are all graded, so they have no rate. Name cells that spike.")
            stop_ms = request.duration_ms if table.stop_ms is None else table.stop_ms
            when = "" if window == WHOLE_TRIAL else f", {table.start_ms:.10g}-{stop_ms:.10g} ms"
            parts = (
                [(name_of(table.cells), ids)] if table.by is None else resolver.split(ids, table.by, where)
            )
            windows.extend([window] * len(parts))
            yield from ((table.name or name + when, cells) for name, cells in parts)

    groups = Groups.of(named(), "readouts")
    types, sides = (groups.shared(resolver.connectome, column) for column in ("type", "side"))
    return Readouts(groups.names, groups.ids, groups.starts, tuple(windows), types, sides)


def readout_counts(run: Run, readouts: Readouts) -> np.ndarray:
    """Spikes as [trial, read-out]."""
    counts = np.zeros((run.request.trials, len(readouts)), np.int64)
    if (windows := readouts.steps(run.request)) is None:
        trial, ids, spikes = run._count_table().to_numpy().T
        for index, cells in enumerate(readouts):
            rows = np.isin(ids, cells)
            np.add.at(counts[:, index], trial[rows], spikes[rows])
        return counts
    for block in _with_spikes_of(readouts.ids, run).iter_spikes():
        trial, step, ids = block[["trial", "step", "id"]][np.isin(block["id"], readouts.ids)].to_numpy().T
        for index, (cells, (start, stop)) in enumerate(zip(readouts, windows, strict=True)):
            np.add.at(counts[:, index], trial[np.isin(ids, cells) & (start <= step) & (step < stop)], 1)
    return counts


def _with_spikes_of(ids: np.ndarray, run: Run) -> Run:
    """The run, simulated again if it did not record these cells."""
    record = run.request.record
    if record == "spikes" if isinstance(record, str) else np.isin(ids, record).all():
        return run
    options = {"record": ids, "traces": None, "final_state": False, "threads": run.threads}
    return requests.simulate(run.connectome, run.request, device=run.device, **options)


def readout_rates(run: Run, readouts: Readouts) -> pd.DataFrame:
    hz = readout_counts(run, readouts) * readouts.hz_per_spike(run.request.duration_ms)
    deviation = hz.std(axis=0, ddof=1) if len(hz) > 1 else np.nan
    columns = {"cells": readouts.sizes, "rate_hz": hz.mean(axis=0), "deviation_hz": deviation}
    return pd.DataFrame({"readout": list(readouts.names), **columns, **readouts.annotations})
