"""The wiring that a screen or a sweep ran on: its source, its edits, and how to load it again."""

import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import load
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.experiments import edits
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.groups import NO_CELLS
from bitforbit.brain.screens.conditions import mute_cells
from bitforbit.brain.stimuli import Silence
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path
from bitforbit.core.progress import Progress

ConnectomeOrPath = Connectome | str | os.PathLike[str] | None
_STORED = ("name", "digest", "original_digest", "declared")
_KEPT = ("kept_neurons", "kept_edges")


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
    # No file holds the wiring to which a trained network has added cells, so the result keeps it, as Parquet.
    kept: Connectome | Mapping[str, np.ndarray] | None = None

    @classmethod
    def unedited(cls, experiment: Experiment, notes: Iterable[str]) -> "Provenance":
        """Of the wiring before any edit. This hashes it, once for each connectome."""
        setup, declared = experiment.setup(), experiment.config.connectome
        cns, kept = setup.original, setup.original if setup.resolver.trained else None
        return cls(
            cns.name, cns.digest, cns.digest, cns.source, declared if isinstance(declared, str) else None,
            (), (), tuple(dict.fromkeys(notes)), experiment.text, kept=kept,
        )  # fmt: skip

    @classmethod
    def of(cls, experiment: Experiment) -> "Provenance":
        setup = experiment.setup()
        cns, request, notes = setup.connectome, setup.request, setup.notes
        inputs = [stimulus.ids for stimulus in request.stimuli if not isinstance(stimulus, Silence)]
        driven = cns.indices(np.unique(np.concatenate([NO_CELLS, *inputs])))
        if mute := np.count_nonzero(mute_cells(cns, cns.signs, request)[driven]):
            notes.append(f"{mute:,} of the {driven.size:,} stimulated cells are mute, and reach no cell.")
        original = cls.unedited(experiment, notes)
        return replace(original, name=cns.name, digest=cns.digest, edits=setup.edits, changes=setup.changes)

    def encoded(self, arrays: dict[str, Any], folder: Path) -> dict[str, Any]:
        """As JSON, for a result in that folder. The keys are fixed by the stored format."""
        described = []
        for number, (edit, change) in enumerate(zip(self.edits, self.changes, strict=True)):
            described.append({"kind": edit.kind, "value": edit.value, **asdict(change)})
            for end, ids in ("pre", edit.pre), ("post", edit.post):
                if ids is not None:
                    arrays[f"edit_{number}_{end}"] = ids
        if isinstance(kept := self.kept, Connectome):
            for name, table in zip(_KEPT, (kept.neurons, kept.edges()), strict=True):
                arrays[name] = np.frombuffer(table.to_parquet(index=False, compression="zstd"), np.uint8)
        else:
            arrays.update(kept or {})
        path = self.source.path
        try:
            relative = path and Path(os.path.relpath(Path(path).resolve(), folder.resolve())).as_posix()
        except ValueError:  # another drive
            relative = None
        return {
            **{name: getattr(self, name) for name in (*_STORED, "notes")},
            "source": self.source.to_dict(),
            "relative_path": relative,
            "edits": described,
        }

    @classmethod
    def decoded(
        cls, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray], folder: Path, text: str | None
    ) -> "Provenance":
        declared, changes = [], []
        for number, entry in enumerate(fields["edits"]):
            pre, post = (arrays.get(f"edit_{number}_{end}") for end in ("pre", "post"))
            declared.append(Edit(entry["kind"], entry["edit"], entry["value"], pre, post))
            changes.append(Change(entry["edit"], entry["cells"], entry["edges"], entry["synapses"]))
        relative = fields["relative_path"]
        return cls(
            **{name: fields[name] for name in _STORED},
            source=Source.from_dict(fields["source"]),
            edits=tuple(declared),
            changes=tuple(changes),
            notes=tuple(fields["notes"]),
            text=text,
            moved_path=relative and os.path.normpath(folder.resolve() / relative),
            kept={name: arrays[name] for name in _KEPT if name in arrays},
        )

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
            f"Cannot open the result's connectome: {failures[0]} Name the one that it used with --connectome "
            f'(connectome= in Python). It was loaded with transmitters="{self.source.transmitters}".'
        )

    def _sources(self, given: ConnectomeOrPath) -> list[Connectome | Source]:
        def at(path: object) -> Source:
            return replace(self.source, format="tables", path=str(user_path(path)), arguments={}, origin=None)

        if given is not None:
            return [given if isinstance(given, Connectome) else at(given)]
        if isinstance(self.kept, Connectome):
            return [self.kept]
        if self.kept:
            neurons, edges = (pd.read_parquet(io.BytesIO(self.kept[name].tobytes())) for name in _KEPT)
            return [Connectome.from_frames(neurons, edges, name=self.name)]
        others = (path for path in (self.moved_path, self.declared) if path and path != self.source.path)
        return [self.source, *map(at, others)]
