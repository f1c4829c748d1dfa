"""The result of a screen. Its conditions stay on disk, and each table is worked out when it is asked for."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import checks, requests
from bitforbit.brain.experiments.experiment import Experiment, counts_in
from bitforbit.brain.experiments.ignition import analysis
from bitforbit.brain.experiments.ignition.analysis import Ignition
from bitforbit.brain.results.run import Run
from bitforbit.brain.screens import effects as ranking
from bitforbit.brain.screens import storage, tables
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.null_sets import Chooser
from bitforbit.brain.screens.provenance import Given, Origin
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.shuffled_wiring import shuffled
from bitforbit.core import devices
from bitforbit.core.errors import Error, nearest
from bitforbit.core.progress import Progress, quiet

ALPHA = checks.real(1e-12, 0.5)


@dataclass(frozen=True, eq=False, repr=False)
class Screen:
    design: Design
    digest: str  # of every condition's counts; the same on any devices and workers, however often resumed
    alpha: float
    path: Path | None
    computed: int  # conditions that this call simulated; the others were stored already
    devices: tuple[str, ...]  # that it used for them
    wall_s: float
    _records: Records
    _made_from: Experiment | Origin
    _given: Given = None
    _reopened: list[Connectome] = field(default_factory=list)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, alpha: float = 0.05, connectome: Given = None) -> "Screen":
        """Open a finished screen. Only `run` needs its connectome, which must be named if it has moved."""
        stored = storage.read(storage.FORMAT.at(path))
        records = stored.records("rb")
        if stored.digest is None:
            done = records.count - sum(map(len, records.missing()))
            raise Error(
                f"{path} is unfinished, with {done:,} of {records.count:,} conditions. Run the same screen "
                "again, and it goes on from there."
            )
        digest, alpha = storage.finish(stored, records), ALPHA(alpha, "alpha")
        return cls(
            stored.design, digest, alpha, stored.folder, 0, (), 0.0, records, stored.origin, connectome
        )

    @cached_property
    def origin(self) -> Origin:
        return self._made_from if isinstance(self._made_from, Origin) else Origin.of(self._made_from)

    @property
    def n_conditions(self) -> int:
        return self.design.count

    @cached_property
    def effects(self) -> pd.DataFrame:
        """A row for each read-out, level and candidate, ranked by the size of its effect."""
        return ranking.effects(self.design, self._records, self.alpha)

    def iter_conditions(self) -> Iterator[pd.DataFrame]:
        """The rows of `conditions`, a few at a time."""
        return (tables.conditions(self.design, *chunk) for chunk in self._records.chunks())

    @cached_property
    def conditions(self) -> pd.DataFrame:
        """A row for each condition, controls and nulls included, with its totals and ignited trials."""
        return pd.concat(self.iter_conditions(), ignore_index=True)

    def trials(self, condition: int | str) -> pd.DataFrame:
        """A condition's spikes for each trial and read-out, and whether the trial ignited."""
        number = self._number(condition)
        return tables.trials(self.design, number, self._records.read(number))

    @cached_property
    def ignited(self) -> tuple[int, int, int | None]:
        """Conditions with an ignited trial, those that were tested, and the first of the former."""
        count, tested, first = 0, 0, None
        for start, chunk in self._records.chunks():
            trials = ranking.ignited_trials(chunk)
            lit = np.flatnonzero(trials > 0)
            count, tested = count + lit.size, tested + int(np.count_nonzero(~np.isnan(trials)))
            first = start + int(lit[0]) if first is None and lit.size else first
        return count, tested, first

    def find(self, candidate: str, *, hz: float | None = None, gain: float | None = None) -> int:
        """The number of a candidate's condition, or with "control" a control's. A grid needs its level."""
        design, names = self.design, ["control", *self.design.candidates.names]
        levels = [
            i for i, each in enumerate(design.levels) if gain in (None, each[0]) and hz in (None, each[1])
        ]
        if len(levels) != 1:
            known = "; ".join(map(design.describe_level, range(min(len(design.levels), 10))))
            raise Error(f"Choose one of the screen's levels, with hz and gain: {known}.")
        if candidate not in names:
            close = ", ".join(nearest(str(candidate), names[:10_000]) or names[:5])
            raise Error(f"The screen has no candidate {candidate!r}. Its names are like {close}.")
        return design.control(0, levels[0]) + names.index(candidate)

    def _number(self, condition: int | str) -> int:
        return self.find(condition) if isinstance(condition, str) else self.design.condition(condition).number

    def _connectome(self, progress: Progress | None) -> Connectome:
        if isinstance(self._made_from, Experiment):
            return self._made_from.connectome
        if not self._reopened:
            self._reopened.append(self.origin.reopen(self._given, progress or quiet))
        return self._reopened[0]

    def _wiring(self, shuffle: int, progress: Progress | None) -> Connectome:
        cns = self._connectome(progress)
        return shuffled(cns, self.design.request.seed, shuffle) if shuffle else cns

    def cells(self, condition: int | str) -> np.ndarray:
        """The ids that a condition silences or activates."""
        found = self.design.condition(self._number(condition))
        if found.draw:
            return Chooser(self._connectome(None), self.design).cells(found)
        return requests.NOBODY if found.candidate is None else self.design.candidates[found.candidate].copy()

    def run(
        self, condition: int | str, *, device: str = "auto", record: Any = "spikes", **options: Any
    ) -> Run:
        """Simulate one condition alone, with the spikes that it had. `options` are `brain.simulate`'s."""
        devices.resolve(device)
        found = self.design.condition(self._number(condition))
        cns = self._wiring(found.shuffle, options.get("progress"))
        request = self.design.request_at(found.level, self.cells(found.number))
        return requests.simulate(cns, request, device=device, record=record, **options)

    def agrees(self, condition: int | str, run: Run) -> bool:
        """Whether a run has the condition's stored counts, in every trial."""
        (stored,) = self._records.read(self._number(condition))
        trial, _, spikes = run.counts.to_numpy().T
        totals = np.zeros(run.request.trials, np.int64)
        np.add.at(totals, trial, spikes)
        active = np.bincount(trial, minlength=totals.size)
        found = {"counts": counts_in(run, self.design.readouts), "spikes": totals, "active": active}
        return all(np.array_equal(values, stored[name]) for name, values in found.items())

    def ignition(
        self,
        condition: int | str,
        *,
        sweep: analysis.Sweep = False,
        device: str = "auto",
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> Ignition:
        """What `brain.ignition` does, for one condition."""
        design, device, sweep = self.design, devices.resolve(device).name, analysis.checked_sweep(sweep)
        found = design.condition(self._number(condition))
        simulator = requests.Simulator(self._wiring(found.shuffle, progress), device, threads)
        request = design.request_at(found.level, self.cells(found.number), gain=1.0)
        gain = design.levels[found.level].gain
        return analysis.examine(simulator, request, gain, design.after_ms, sweep, progress or quiet)

    def save(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        ignition: tuple[int, Ignition] | None = None,
        progress: Progress | None = None,
    ) -> Path:
        """Write the tables, the figure and the report: into the screen's own folder, or with it into another.

        `ignition` is a condition's number and its test, which the report then shows.
        """
        from bitforbit.brain.screens import report

        folder = self.path if path is None else storage.FORMAT.at(path)
        if folder is None:
            raise Error("This screen has no folder. Name one.")
        if self.path is None or folder.resolve() != self.path.resolve():
            stored = storage.opened(folder, self.design, self.origin, overwrite)
            copy = stored.records("r+b")
            for chunk in self._records.chunks():
                copy.put(*chunk)
            storage.finish(stored, copy)
        report.write(self, self._records, folder, ignition, progress or quiet)
        return folder

    def summary(self) -> dict[str, Any]:
        design = self.design
        return {
            "action": design.action,
            "candidates": len(design.candidates),
            "levels": len(design.levels),
            "conditions": design.count,
            "trials": design.request.trials,
            "duration_ms": design.request.duration_ms,
            "computed": self.computed,
            "devices": self.devices,
            "wall_s": self.wall_s,
            "significant": int(self.effects["significant"].sum()),
            "ignited_conditions": self.ignited[0],
            "conditions_tested_for_ignition": self.ignited[1],
            "digest": self.digest,
        }

    def __repr__(self) -> str:
        design = self.design
        return (
            f"Screen({design.action} {len(design.candidates):,} candidates: {design.count:,} conditions of "
            f"{design.request.trials:,} x {design.request.duration_ms:g} ms, digest {self.digest[:12]})"
        )
