"""The result of a sweep."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import edits, requests
from bitforbit.brain.results.run import Run
from bitforbit.brain.screens.finished import Finished, opened
from bitforbit.brain.screens.provenance import ConnectomeOrPath, Provenance
from bitforbit.brain.screens.records import ignited_trials
from bitforbit.brain.sweeps import storage, tables
from bitforbit.brain.sweeps.design import Design, Label
from bitforbit.brain.sweeps.plots import SweepPlots
from bitforbit.core import devices
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.progress import Progress, quiet


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Finished[Design]):
    """A finished sweep: each read-out's rate at each point of a grid, and the means to rerun a point.

    `brain.sweep` and `Sweep.load` return one. Editing its tables does not change what is saved.

    Attributes:
        design: The stimuli, model and edits of each point, and the read-outs.
        digest: The SHA-256 of every point's counts. It is the same on any devices and workers, however often
            the sweep was resumed.
        alpha: Intervals cover 1 - alpha. It is also the false discovery rate of `significant`.
        path: Its folder, or None.
        computed: The number of points that this call simulated. The others were stored already.
        devices: The devices that simulated them.
        wall_s: The time that the call took, in seconds.
    """

    _provenance: Provenance
    _given: ConnectomeOrPath = None
    _model: Any = None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        alpha: float = 0.05,
        connectome: ConnectomeOrPath = None,
        model: Any = None,
    ) -> "Sweep":
        """Open a finished sweep's folder.

        Args:
            path: The folder.
            alpha: Intervals cover 1 - alpha. It is also the false discovery rate of `significant`.
            connectome: The sweep's connectome before any edit, or its path, if it has moved. Only `run`
                needs it.
            model: The sweep's `NeuronModel` class, if it is one of your own. Only `run` needs it, and uses
                the saved parameters.

        Returns:
            The sweep.

        Raises:
            Error: The folder holds no sweep, or an unfinished or damaged one.
        """
        done, provenance = opened(storage.FORMAT, path, alpha)
        return cls(**vars(done), _provenance=provenance, _given=connectome, _model=model)

    @property
    def axes(self) -> dict[str, tuple[Label, ...]]:
        """The values of each key, as its column in `table` has them: numbers, or else short texts."""
        return dict(self.design.axes)

    @property
    def n_points(self) -> int:
        """The number of points in the grid."""
        return self.design.count

    @cached_property
    def _by_point(self) -> np.ndarray:
        return self._records.read(0, self.n_points)[np.argsort(self.design.order)]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each point and read-out: the value of each key, `rate_hz`, and the trials that `ignited`.

        `low_hz` and `high_hz` are the rate's interval. `note` says why a row has none, or that it ignited, or
        that some of the cells acted on are mute.
        """
        return tables.rates(self.design, self._by_point, self.alpha)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """A row for each point, trial and read-out: `spikes`, `rate_hz`, and whether the trial `ignited`."""
        return tables.trials(self.design, self._by_point)

    @property
    def n_ignited(self) -> int:
        """The number of points at which a trial ignited."""
        return int(np.count_nonzero(ignited_trials(self.design, self._by_point) > 0))

    @property
    def plot(self) -> SweepPlots:
        """Its plots, as in `sweep.plot.dose_response()`."""
        return SweepPlots(
            self.design, tables.rates(self.design, self._by_point, self.alpha), self.effects, self.alpha
        )

    def effects(self, axis: str | None = None) -> pd.DataFrame:
        """Compare each value of one key with its first, trial by trial, while the other keys stay the same.

        Args:
            axis: The key. It may be left out if there is only one.

        Returns:
            A row for each read-out at each point where the key is not at its first value: `control_hz`,
            `rate_hz`, their difference `effect_hz`, that as `effect_share` of the control, its paired
            interval and test, and the rest as in a screen's `effects`. `q` corrects for this table's tests.

        Raises:
            Error: The sweep has no such key.
        """
        keys = list(self.design.axes)
        if axis not in keys and (axis is not None or keys[1:]):
            raise Error(f"axis is {axis!r:.80}. Give one of the sweep's keys: {', '.join(keys)}.")
        return tables.effects(self.design, self._by_point, keys.index(axis or keys[0]), self.alpha)

    @cached_property
    def _original(self) -> Connectome:
        return self._provenance.reopen(self._given, quiet)

    def run(self, point: int, *, device: str = "auto", record: Any = "spikes", **options: Any) -> Run:
        """Simulate one point alone, with the spikes that it had in the sweep.

        Args:
            point: Its number, from the column `point`.
            device: "auto", "cpu", "cuda", "cuda:N" or "reference".
            record: "spikes", "counts", or the ids whose spikes to record.
            **options: Further arguments of `simulate`, such as `traces`, `threads` or `progress`.

        Returns:
            An ordinary run.

        Raises:
            Error: There is no such point, or the sweep's connectome or a model of your own is missing.
        """
        devices.resolve(device)
        design, point = self.design, whole_number(point, "point", 0, self.n_points - 1)
        request = design.request_at(point, options.pop("model", self._model))
        cns = edits.applied(self._original, design.edits(design.points[point].wiring))[0]
        return requests.simulate(cns, request, design.after_ms, device=device, record=record, **options)

    def save(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Path:
        """Write the tables and the report.

        Args:
            path: A folder for the whole sweep. None is its own.
            overwrite: Replace another sweep there. Nothing else is ever replaced.
            progress: Called with what is being done, the work finished and the work in all.

        Returns:
            The folder.

        Raises:
            Error: There is no folder, it is taken or cannot be written, or a table in it has been edited.
        """
        from bitforbit.brain.sweeps import report

        def add_files(folder: Path) -> None:
            report.write(self, folder, progress or quiet)

        contents = self.design, self._provenance, self._records, self.digest
        return storage.FORMAT.save(path, overwrite, self.path, *contents, add_files)

    def summary(self) -> dict[str, Any]:
        """Gather the sweep's settings and totals.

        Returns:
            Plain values by name, as `bitforbit brain sweep --json` prints them.
        """
        design = self.design
        return {
            "model": ", ".join(design.models),
            "transmitters": self._provenance.source.transmitters,
            "axes": self.axes,
            "points": design.count,
            "readouts": len(design.readouts),
            "trials": design.trials,
            "duration_ms": design.duration_ms,
            **self._effort(),
            "ignited_points": None if design.ignition == "none" else self.n_ignited,
            "digest": self.digest,
        }

    def _repr_html_(self) -> str:
        from bitforbit.brain.sweeps import report

        return report.display(self).fragment()

    def __repr__(self) -> str:
        design, ignited = self.design, f", {self.n_ignited:,} ignited" if self.n_ignited else ""
        return (
            f"Sweep({' x '.join(design.axes)}: {design.count:,} points of {design.trials:,} x "
            f"{design.duration_ms:g} ms of {' and '.join(design.models)}{ignited}, digest {self.digest[:12]})"
        )
