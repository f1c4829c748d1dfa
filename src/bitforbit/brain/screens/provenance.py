"""The wiring that a screen ran on: where it came from, how it was edited, and how to get it again."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bitforbit.brain.connectome import load as loading
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.experiments import edits
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress

Given = Connectome | str | os.PathLike[str] | None


@dataclass(frozen=True, eq=False)
class Origin:
    name: str
    digest: str  # of the wiring that was simulated
    original_digest: str  # of that before the edits
    source: Source
    declared: str | None  # as the experiment names it, which may be a name that other machines know
    edits: tuple[Edit, ...]
    changes: tuple[Change, ...]
    notes: tuple[str, ...]
    text: str | None  # of the experiment's file
    beside: str | None = None  # where it is if it was moved together with the screen

    @classmethod
    def of(cls, experiment: Experiment) -> "Origin":
        """This hashes the wiring, once for each connectome."""
        setup, declared = experiment.setup(), experiment.keys["connectome"]
        return cls(
            setup.connectome.name, setup.connectome.digest, setup.original.digest, setup.original.source,
            declared if isinstance(declared, str) else None, setup.edits, setup.changes, tuple(setup.notes),
            experiment.text,
        )  # fmt: skip

    def reopen(self, given: Given, progress: Progress) -> Connectome:
        """The wiring, with its edits. `given` may have them already."""
        refusals = []
        for load in self._ways(given, progress):
            try:
                found = load()
            except Error as error:
                refusals.append(str(error))
                continue
            if self.edits and found.digest == self.original_digest:
                found = edits.applied(found, self.edits)[0]
            if found.digest == self.digest:
                return found
            refusals.append(f"{found.source.path or found.name} has changed since, or is another one.")
        raise Error(
            f"Cannot open the screen's connectome: {refusals[0]} Name the one that it used with --connectome "
            "(connectome= in Python)."
        )

    def _ways(self, given: Given, progress: Progress) -> Iterator[Callable[[], Connectome]]:
        if given is not None:
            yield lambda: given if isinstance(given, Connectome) else loading.load(given, progress)
            return
        yield partial(loading.reopen, self.source, progress)
        for path in self.beside, self.declared:
            if path and path != self.source.path:
                yield partial(loading.load, path, progress)
