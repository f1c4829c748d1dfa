"""An experiment: what is done to which cells of which connectome, and what is read out."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import load as loading
from bitforbit.brain.connectome import synthetic
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import edits, requests, schema, toml_file
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.groups import Groups, Namer, beside, distinct, exists, name_of, within
from bitforbit.brain.experiments.stimulus_files import Reader
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.brain.stimuli import Poisson, Silence, Stimulus
from bitforbit.core import devices
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet


@dataclass(frozen=True, eq=False)
class Setup:
    """An experiment, resolved against its connectome."""

    original: Connectome
    connectome: Connectome  # with the edits
    edits: tuple[Edit, ...]
    changes: tuple[Change, ...]
    request: Request  # at a gain of 1
    gain: float
    stimulus_names: tuple[str, ...]  # one for each of the request's stimuli
    readouts: Groups
    namer: Namer

    @property
    def plain(self) -> Request:
        return requests.with_gain(self.request, self.gain)

    @property
    def notes(self) -> list[str]:
        """What its user should know."""
        idle = [f"Edit: {each}." for each in self.changes if not (each.cells or each.edges)]
        return list(dict.fromkeys([*self.original.source.notes, *self.namer.reader.notes, *idle]))


class Experiment:
    """Its keywords are the keys of the TOML file, with dicts for tables. See docs/screens.md.

        Experiment("flywire-783", trials=30, stimuli=[{"cells": "class=gustatory", "hz": 100}],
                   readouts=["superclass=motor"], screen={"action": "silence", "most_active": 200})

    Python may also give a `Connectome`, arrays of ids, and `Poisson`, `Events` and `Silence` objects.
    The connectome is loaded and edited once, when it is first needed.
    """

    def __init__(self, connectome: Any = None, **keys: Any) -> None:
        self._given = {"connectome": connectome, **keys}
        self.keys = schema.checked(self._given)
        self.path: Path | None = None
        self.text: str | None = None  # of its file, unless Python changed a key
        self._folder = Path.cwd()
        self._original: Connectome | None = None
        self._setup: Setup | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Experiment":
        """Read a TOML file. Paths in it start from its own folder."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise Error(
                f"{path!r:.60} is no experiment. Give a brain.Experiment, or the path of a TOML file."
            )
        file = beside(Path(), os.fspath(path))
        keys, text = toml_file.read(file)
        with within(file):
            schema.checked(keys)  # A key named self would not reach the constructor.
        experiment = cls(**keys)
        experiment.path, experiment.text, experiment._folder = file, text, file.absolute().parent
        return experiment

    @classmethod
    def of(cls, given: "Experiment | str | os.PathLike[str]") -> "Experiment":
        return given if isinstance(given, Experiment) else cls.load(given)

    def changed(self, **keys: Any) -> "Experiment":
        """A copy with these keys replaced, or removed by None. It shares the loaded connectome."""
        other = Experiment(**self._given | keys)
        other._folder = self._folder
        other._original = None if "connectome" in keys else self._original
        return other

    def setup(self, progress: Progress | None = None) -> Setup:
        if self._setup is None:
            with within(self.path):
                if self._original is None:
                    self._original = _opened(self.keys["connectome"], self._folder, progress or quiet)
                self._setup = _resolved(self.keys, self._original, self._folder)
        return self._setup

    @property
    def connectome(self) -> Connectome:
        """With the edits."""
        return self.setup().connectome

    @property
    def edits(self) -> tuple[Change, ...]:
        """What each edit of signs and edges changed."""
        return self.setup().changes

    def run(self, *, device: str = "auto", record: Any = "spikes", **options: Any) -> Run:
        """Simulate the experiment without its screen. `options` are those of `brain.simulate`."""
        devices.resolve(device)
        setup = self.setup(options.get("progress"))
        return requests.simulate(setup.connectome, setup.plain, device=device, record=record, **options)

    def readouts(self, run: Run) -> pd.DataFrame:
        """Each read-out's mean rate a cell in a run, and its deviation over the trials."""
        return rates_in(run, self.setup().readouts)

    def __repr__(self) -> str:
        request, action = schema.request_of(self.keys, ()), self.keys.get("screen", {}).get("action")
        where = getattr(self.keys["connectome"], "name", self.keys["connectome"])
        return (
            f"Experiment({request.trials:,} x {request.duration_ms:g} ms of {request.model} on {where}"
            f"{f', with a screen to {action}' if action else ''})"
        )


def counts_in(run: Run, groups: Groups) -> np.ndarray:
    """Spikes as [trial, group]."""
    trial, ids, spikes = run.counts.to_numpy().T
    counts = np.zeros((run.request.trials, len(groups)), np.int64)
    for place, group in enumerate(groups):
        own = np.isin(ids, group)
        np.add.at(counts[:, place], trial[own], spikes[own])
    return counts


def rates_in(run: Run, groups: Groups) -> pd.DataFrame:
    hz = counts_in(run, groups) / (groups.sizes * run.request.duration_ms / 1000)
    deviation = hz.std(axis=0, ddof=1) if len(hz) > 1 else np.nan
    columns = {"cells": groups.sizes, "rate_hz": hz.mean(axis=0), "deviation_hz": deviation}
    return pd.DataFrame({"readout": list(groups.names), **columns})


def _opened(given: Any, folder: Path, progress: Progress) -> Connectome:
    if isinstance(given, Connectome):
        return given
    if isinstance(given, str):
        path = beside(folder, given)
        # A bare word that is no file may be the name of a fetched connectome.
        return loading.load(given if Path(given).name == given and not exists(path) else path, progress)
    if "synthetic" in given:
        return synthetic.synthetic(**given["synthetic"], progress=progress)
    return loading.load(beside(folder, given["neurons"]), progress, edges=beside(folder, given["edges"]))


def _resolved(keys: Mapping[str, Any], original: Connectome, folder: Path) -> Setup:
    bare = schema.request_of(keys, ())
    namer = Namer(original, keys.get("groups", {}), folder, Reader(original, bare.parameters))
    named = []
    for key in "stimuli", "silence":
        for place, given in enumerate(keys.get(key, ()), 1):
            with within(f"{key} #{place}"):
                stimuli = schema.request_of(keys, list(_stimuli(given, namer))).stimuli
                for each in stimuli:
                    original.indices(each.ids)
            named += [(_name(given, place), each) for each in stimuli]
    readouts: list[tuple[str, np.ndarray]] = []
    for place, each in enumerate(keys.get("readouts", ()), 1):
        ids = namer.ids(each["cells"], where := f"readouts #{place}")
        whole = [(each.get("name") or name_of(each["cells"]), ids)]
        readouts += namer.split(ids, each["by"], where) if "by" in each else whole
    declared = tuple(edits.declared(keys.get("edits", {}), namer))
    edited, changes = edits.applied(original, declared)
    return Setup(
        original, edited, declared, changes, schema.request_of(keys, [each for _, each in named]),
        keys.get("edits", {}).get("gain", 1.0), tuple(name for name, _ in named),
        distinct(readouts, "readouts"), namer,
    )  # fmt: skip


def _name(given: Any, place: int) -> str:
    if isinstance(given, Stimulus):
        return f"#{place}"
    return given.get("name") or given.get("rates") or given.get("events") or name_of(given["cells"])


def _stimuli(given: Any, namer: Namer) -> Iterator[Stimulus]:
    if isinstance(given, Stimulus):
        yield given
    elif "rates" in given:
        yield from namer.reader.rates(namer.path(given["rates"]))
    elif "events" in given:
        yield namer.reader.events(namer.path(given["events"]))
    else:
        ids, span = namer.ids(given["cells"], ""), (given.get("start_ms", 0), given.get("stop_ms"))
        if "hz" not in given:
            yield Silence(ids, *span)
        elif not isinstance(given["hz"], str):
            yield Poisson(ids, given["hz"], *span, given.get("bin_ms"))
        elif exists(path := namer.path(given["hz"])):
            yield namer.reader.course(path, ids)
        else:
            raise Error(
                f"hz is {given['hz']!r:.80}, which is no file. Give a number without quotes or unit, or a "
                "table of time_ms and hz."
            )
