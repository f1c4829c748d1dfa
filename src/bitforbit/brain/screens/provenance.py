"""The wiring that a screen ran on: where it came from, how it was edited, and how to load it again."""

import os
from dataclasses import dataclass, replace

import numpy as np

from bitforbit.brain.connectome import load
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.experiments import edits
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.groups import NO_CELLS
from bitforbit.brain.stimuli import Silence
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path
from bitforbit.core.progress import Progress

ConnectomeOrPath = Connectome | str | os.PathLike[str] | None


@dataclass(frozen=True, eq=False)
class Provenance:
    name: str
    digest: str  # of the wiring that was simulated
    original_digest: str  # of the wiring before the edits
    source: Source
    declared: str | None  # as the experiment names it, which may be a name that other machines know
    edits: tuple[Edit, ...]
    changes: tuple[Change, ...]
    notes: tuple[str, ...]
    text: str | None  # of the experiment's file
    moved_path: str | None = None  # where the connectome is if it was moved together with the screen

    @classmethod
    def of(cls, experiment: Experiment) -> "Provenance":
        """This hashes the wiring, once for each connectome."""
        setup, declared = experiment.setup(), experiment.config.connectome
        cns, notes = setup.connectome, setup.notes
        inputs = [stimulus.ids for stimulus in setup.request.stimuli if not isinstance(stimulus, Silence)]
        signs = cns.signs[cns.indices(np.unique(np.concatenate([NO_CELLS, *inputs])))]
        if mute := np.count_nonzero(signs == 0):
            notes.append(f"{mute:,} of the {signs.size:,} stimulated cells are mute, and reach no cell.")
        return cls(
            cns.name, cns.digest, setup.original.digest, setup.original.source,
            declared if isinstance(declared, str) else None, setup.edits, setup.changes, tuple(notes),
            experiment.text,
        )  # fmt: skip

    def reopen(self, given: ConnectomeOrPath, progress: Progress) -> Connectome:
        """The wiring, with its edits. `given` may have them already."""
        failures = []
        for source in self._sources(given):
            try:
                cns = source if isinstance(source, Connectome) else load.reopen(source, progress)
            except Error as error:
                failures.append(str(error))
                continue
            if self.edits and cns.digest == self.original_digest:
                cns = edits.applied(cns, self.edits)[0]
            if cns.digest == self.digest:
                return cns
            failures.append(f"{cns.source.path or cns.name} has changed since, or is another one.")
        raise Error(
            f"Cannot open the screen's connectome: {failures[0]} Name the one that it used with --connectome "
            f'(connectome= in Python). It was loaded with transmitters="{self.source.transmitters}".'
        )

    def _sources(self, given: ConnectomeOrPath) -> list[Connectome | Source]:
        def at(path: object) -> Source:
            return replace(self.source, format="tables", path=str(user_path(path)), arguments={}, origin=None)

        if given is not None:
            return [given if isinstance(given, Connectome) else at(given)]
        others = (path for path in (self.moved_path, self.declared) if path and path != self.source.path)
        return [self.source, *map(at, others)]
