"""The result of a screen. Its conditions stay on disk, and each table is worked out when it is asked for."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import requests
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.ignition import analysis
from bitforbit.brain.experiments.ignition.analysis import Ignition
from bitforbit.brain.experiments.readouts import readout_counts
from bitforbit.brain.results.run import Run
from bitforbit.brain.screens import effects, storage, tables
from bitforbit.brain.screens.design import Condition, Design
from bitforbit.brain.screens.finished import Finished, opened
from bitforbit.brain.screens.null_sets import CellSampler
from bitforbit.brain.screens.plots import ScreenPlots
from bitforbit.brain.screens.provenance import ConnectomeOrPath, Provenance
from bitforbit.brain.screens.records import ignited_trials
from bitforbit.brain.screens.shuffled_wiring import shuffled
from bitforbit.core import devices
from bitforbit.core.errors import Error, nearest
from bitforbit.core.progress import Progress, quiet


@dataclass(frozen=True, eq=False, repr=False)
class Screen(Finished[Design]):
    """A finished screen: its ranked effects, every condition's counts, and the means to rerun a condition.

    `brain.screen` and `Screen.load` return one. It may be read from several threads or forked processes.

    Attributes:
        design: The request, candidates, read-outs, gains and rates that make up its conditions.
        digest: The SHA-256 of every condition's counts. It is the same on any devices and workers, however
            often the screen was resumed.
        alpha: The false discovery rate of `significant`. Intervals cover 1 - alpha.
        path: Its folder, or None.
        computed: The number of conditions that this call simulated. The others were stored already.
        devices: The devices that simulated them.
        wall_s: The time that the call took, in seconds.
    """

    _made_from: Experiment | Provenance
    _given: ConnectomeOrPath = None
    _reopened: list[Connectome] = field(default_factory=list)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        alpha: float = 0.05,
        connectome: ConnectomeOrPath = None,
        model: Any = None,
    ) -> "Screen":
        """Open a finished screen's folder.

        Args:
            path: The folder.
            alpha: The false discovery rate of `significant`. Intervals cover 1 - alpha.
            connectome: The screen's connectome or its path, if it has moved. Only `run`, `ignition` and the
                `cells` of a matched draw need it.
            model: The screen's `NeuronModel` class, if it is one of your own. Only `run` and `ignition` need
                it, and they use the saved parameters.

        Returns:
            The screen.

        Raises:
            Error: The folder holds no screen, or an unfinished or damaged one; or `model` has other
                equations than the screen had.
        """
        done, provenance = opened(storage.FORMAT, path, alpha)
        if model is not None:
            request = done.design.request.with_equations(model)
            done = replace(done, design=replace(done.design, request=request))
        return cls(**vars(done), _made_from=provenance, _given=connectome)

    @cached_property
    def _provenance(self) -> Provenance:
        return self._made_from if isinstance(self._made_from, Provenance) else Provenance.of(self._made_from)

    @property
    def n_conditions(self) -> int:
        """The number of conditions, controls and nulls included."""
        return self.design.count

    @cached_property
    def _effects(self) -> pd.DataFrame:
        return effects.effects(self.design, self._records, self.alpha)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """A row for each read-out, gain, rate and candidate, ranked by the size of its effect.

        `note` says why a row has no number or no test, or that it ignited. The guide to screens lists the
        columns. Editing this frame does not change what is saved.
        """
        return self._effects.copy(deep=pd.__version__ < "3")  # From release 3, pandas copies on writing.

    @property
    def plot(self) -> ScreenPlots:
        """Its plots, as in `screen.plot.effects()`."""
        return ScreenPlots(self.design, self._effects, self._records, self.alpha)

    def iter_conditions(self) -> Iterator[pd.DataFrame]:
        """Go through the rows of `conditions` without holding them all.

        Returns:
            Data frames of a few rows each.
        """
        return (tables.conditions(self.design, *chunk) for chunk in self._records.chunks())

    @cached_property
    def conditions(self) -> pd.DataFrame:
        """A row for each condition, controls and nulls included, with its spikes and its ignited trials."""
        return pd.concat(self.iter_conditions(), ignore_index=True)

    def trials(self, condition: int | str) -> pd.DataFrame:
        """Read one condition's counts.

        Args:
            condition: Its number, or a name that `find` knows.

        Returns:
            A row for each trial and read-out: `spikes`, any `first_spike_ms`, the trial's `all_spikes` and
            `active_cells`, and whether it `ignited`.

        Raises:
            Error: There is no such condition.
        """
        number = self._condition(condition).number
        return tables.trials(self.design, number, self._records.read(number))

    @cached_property
    def ignited(self) -> tuple[int, int, int | None]:
        """How many conditions had a trial that ignited, how many were tested, and the first that ignited."""
        count, tested, first = 0, 0, None
        for start, chunk in self._records.chunks():
            trials = ignited_trials(self.design, chunk)
            ignited = np.flatnonzero(trials > 0)
            count, tested = count + ignited.size, tested + int(np.count_nonzero(~np.isnan(trials)))
            first = start + int(ignited[0]) if first is None and ignited.size else first
        return count, tested, first

    def find(self, candidate: str, *, hz: float | None = None, gain: float | None = None) -> int:
        """Look up a condition by name.

        Args:
            candidate: A candidate's name, as in `effects`, or "control".
            hz: The rate in Hz, if the screen has several.
            gain: The gain, if the screen has several.

        Returns:
            The condition's number.

        Raises:
            Error: There is no such candidate, or the rate and gain do not pick one level.
        """
        design, names = self.design, ["control", *self.design.candidates.names]
        if len(levels := design.levels_at(hz, gain)) != 1:
            raise Error(f"Choose one of the screen's levels, with hz and gain: {design.describe_levels()}.")
        if candidate not in names:
            close = ", ".join(nearest(str(candidate), names[:10_000]) or names[:5])
            raise Error(f"The screen has no candidate {candidate!r}. Its names are like {close}.")
        return design.control(0, levels[0]) + names.index(candidate)

    def _condition(self, condition: int | str) -> Condition:
        return self.design.condition(self.find(condition) if isinstance(condition, str) else condition)

    def _wiring(self, shuffle: int, progress: Progress | None) -> Connectome:
        if isinstance(self._made_from, Provenance) and not self._reopened:
            self._reopened.append(self._made_from.reopen(self._given, progress or quiet))
        cns = self._made_from.connectome if isinstance(self._made_from, Experiment) else self._reopened[0]
        return shuffled(cns, self.design.request.seed, shuffle) if shuffle else cns

    def cells(self, condition: int | str) -> np.ndarray:
        """List the cells that a condition silences or activates.

        Args:
            condition: Its number, or a name that `find` knows.

        Returns:
            Their ids, ascending. A control has none.

        Raises:
            Error: There is no such condition.
        """
        chosen = self._condition(condition)
        if chosen.draw:
            return CellSampler(self._wiring(0, None), self.design).cells(chosen)
        return np.array(
            [] if chosen.candidate is None else self.design.candidates[chosen.candidate], np.int64
        )

    def run(
        self, condition: int | str, *, device: str = "auto", record: Any = "spikes", **options: Any
    ) -> Run:
        """Simulate one condition alone, with the spikes that it had in the screen.

        Args:
            condition: Its number, or a name that `find` knows.
            device: "auto", "cpu", "cuda", "cuda:N" or "reference".
            record: "spikes", "counts", or the ids whose spikes to record.
            **options: Further arguments of `simulate`, such as `traces`, `threads` or `progress`.

        Returns:
            An ordinary run.

        Raises:
            Error: There is no such condition, or the screen's connectome cannot be found.
        """
        devices.resolve(device)
        chosen = self._condition(condition)
        cns = self._wiring(chosen.shuffle, options.get("progress"))
        request = self.design.request_at(chosen.level, self.cells(chosen.number))
        return requests.simulate(cns, request, self.design.after_ms, device=device, record=record, **options)

    def agrees(self, condition: int | str, run: Run) -> bool:
        """Compare a run with a condition's stored counts.

        Args:
            condition: Its number, or a name that `find` knows.
            run: A run, usually from `Screen.run`.

        Returns:
            Whether every trial has the same spikes in each read-out and in all, and as many active cells.
        """
        (stored,) = self._records.read(self._condition(condition).number)
        trial, _, spikes = run._counts
        totals = np.zeros(run.request.trials, np.int64)
        np.add.at(totals, trial, spikes)
        active = np.bincount(trial, minlength=totals.size)
        fresh = {"counts": readout_counts(run, self.design.readouts), "spikes": totals, "active": active}
        return all(np.array_equal(values, stored[name]) for name, values in fresh.items())

    def ignition(
        self,
        condition: int | str,
        *,
        sweep: analysis.Sweep = False,
        device: str = "auto",
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> Ignition:
        """Find what sustains a condition's ignition, as `brain.ignition` does for an experiment.

        Args:
            condition: Its number, or a name that `find` knows.
            sweep: Also find the gain at which trials begin to ignite: True, or the gains to start from.
            device: "auto", "cpu", "cuda", "cuda:N" or "reference".
            threads: CPU threads; None uses every core.
            progress: Called with what is being done, the work finished and the work in all.

        Returns:
            The trials that ignited, the types that sustain them, and any sweep.

        Raises:
            Error: There is no such condition, or the screen's connectome cannot be found.
        """
        design, device, sweep = self.design, devices.resolve(device).name, analysis.checked_sweep(sweep)
        chosen = self._condition(condition)
        simulator = requests.Simulator(self._wiring(chosen.shuffle, progress), device, threads)
        request = design.request_at(chosen.level, self.cells(chosen.number), gain=1.0)
        gain = design.levels[chosen.level].gain
        return analysis.analyse(simulator, request, gain, design.after_ms, sweep, progress or quiet)

    def save(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        ignition: tuple[int, Ignition] | None = None,
        progress: Progress | None = None,
    ) -> Path:
        """Write the tables, the figure and the report.

        Args:
            path: A folder for the whole screen. None is its own.
            overwrite: Replace another screen there. Nothing else is ever replaced.
            ignition: A condition's number and what `Screen.ignition` found for it, to show in the report.
            progress: Called with what is being done, the work finished and the work in all.

        Returns:
            The folder.

        Raises:
            Error: There is no folder, it is taken or cannot be written, or a table in it has been edited.
        """
        from bitforbit.brain.screens import report

        def add_files(folder: Path) -> None:
            report.write(self, folder, ignition, progress or quiet)

        contents = self.design, self._provenance, self._records, self.digest
        return storage.FORMAT.save(path, overwrite, self.path, *contents, add_files)

    def summary(self) -> dict[str, Any]:
        """Gather the screen's settings and totals.

        Returns:
            Plain values by name, as `bitforbit brain screen --json` prints them.
        """
        design = self.design
        return {
            "model": design.request.model,
            "transmitters": self._provenance.source.transmitters,
            "action": design.action,
            "candidates": len(design.candidates),
            "mute_candidates": None if np.isnan(design.mute_cells).any() else int(design.all_mute.sum()),
            "levels": design.n_levels,
            "conditions": design.count,
            "trials": design.request.trials,
            "duration_ms": design.request.duration_ms,
            **self._effort(),
            "significant": int(self._effects["significant"].sum()),
            "ignited_conditions": self.ignited[0],
            "conditions_tested_for_ignition": self.ignited[1],
            "digest": self.digest,
        }

    def _repr_html_(self) -> str:
        from bitforbit.brain.screens import report

        return report.display(self).fragment()

    def __repr__(self) -> str:
        design, request = self.design, self.design.request
        ignited = f", {self.ignited[0]:,} ignited" if self.ignited[0] else ""
        return (
            f"Screen({design.action} {len(design.candidates):,} candidates: {design.count:,} conditions of "
            f"{request.trials:,} x {request.duration_ms:g} ms of {request.model}{ignited}, "
            f"digest {self.digest[:12]})"
        )
