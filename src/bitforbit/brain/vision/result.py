"""The result of a visual audit, and its JSON form. docs/formats.md describes the format."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.stimuli import Poisson
from bitforbit.brain.vision import connectivity, layers
from bitforbit.brain.vision.populations import Population
from bitforbit.brain.vision.protocols import Settings
from bitforbit.brain.vision.responses import Outcome
from bitforbit.brain.vision.sign_rules import AS_LABELLED, EXCITE, INHIBIT, UNMUTED
from bitforbit.core import versions
from bitforbit.core.errors import Error
from bitforbit.core.folders import Format
from bitforbit.core.progress import Progress

FORMAT = Format("visual audit", 1)


@dataclass(frozen=True, eq=False, repr=False)
class VisualAudit:
    connectome: Connectome
    settings: Settings
    relabelled: bool  # whether other labellings were tried
    populations: dict[str, Population]
    cells: pd.DataFrame  # id, annotations, sign, population flags, distance, layer, region, in_test_d
    layer_edges: pd.DataFrame
    region_edges: pd.DataFrame
    stimuli: dict[str, Poisson]  # by test; `simulate` repeats a test from one
    outcomes: tuple[Outcome, ...]  # under other labellings, only of tests in which a relabelled cell fired
    warnings: dict[str, str]  # by a fixed code
    notes: tuple[str, ...]
    device: str
    device_description: str
    threads: int
    wall_s: float
    peak_host_bytes: int

    @cached_property
    def layers(self) -> dict[str, int]:
        """Cells in each layer, and those that no path reaches."""
        return self.cells["layer"].value_counts(sort=False).to_dict()

    @cached_property
    def regions(self) -> dict[str, int]:
        """Optic interneurons in each region."""
        return self.cells["region"].value_counts(sort=False).to_dict()

    @cached_property
    def distances(self) -> list[int]:
        """Cells at each distance from the photoreceptors, starting at 0."""
        distance = self.cells["distance"].to_numpy()
        return np.bincount(distance[distance >= 0]).tolist()

    @cached_property
    def breakdowns(self) -> dict[str, dict[str, dict[str, int]]]:
        """[population, layer or region][type, instance, side or transmitter][value]: cells."""
        cells = self.cells
        masks = {name: cells[name] for name in self.populations}
        masks |= {name: cells["layer"] == name for name in self.layers}
        masks |= {name: cells["region"] == name for name in self.regions}
        return connectivity.breakdowns(cells, {name: mask.to_numpy() for name, mask in masks.items()})

    def outcome(self, test: str, labelling: str = AS_LABELLED) -> Outcome:
        """One test, such as "A" or "C first order". If a labelling cannot change it, it comes as labelled."""
        if test not in self.stimuli:
            raise Error(f"There is no test {test!r}. Choose from {', '.join(self.stimuli)}.")
        known = [AS_LABELLED, *([INHIBIT, EXCITE, UNMUTED] if self.relabelled else [])]
        if labelling not in known:
            remedy = "" if self.relabelled else ", or audit again with relabel=True"
            raise Error(f"This audit has no labelling {labelling!r}. Choose from {', '.join(known)}{remedy}.")
        found = {each.labelling: each for each in self.outcomes if each.test == test}
        return found.get(labelling, found[AS_LABELLED])

    @cached_property
    def tests(self) -> pd.DataFrame:
        """A row for each outcome. Its descending and motor spikes leave out those of stimulated cells."""
        return pd.DataFrame(
            {
                "test": each.test,
                "labelling": each.labelling,
                "stimulated_cells": each.stimulated.cells,
                "spikes": each.spikes,
                "downstream_spikes": each.downstream.spikes,
                "downstream_cells": each.downstream.active,
                "descending_spikes": each.downstream_descending.spikes,
                "motor_spikes": each.downstream_motor.spikes,
                "depth": each.depth,
                "digest": each.digest,
            }
            for each in self.outcomes
        )

    def _findings(self) -> dict[str, Any]:
        """What is the same on every device, from any copy of the connectome, however its cells were named."""
        return {
            "layers": self.layers,
            "distances": self.distances,
            "regions": self.regions,
            "layer_edges": self.layer_edges.to_dict("records"),
            "region_edges": self.region_edges.to_dict("records"),
            "tests": [asdict(each) for each in self.outcomes],
            "breakdowns": self.breakdowns,
        }

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the wiring and every finding. Device and threads never change it."""
        text = json.dumps([self.connectome.digest, self._findings()], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        """Everything but `cells`, as plain values."""
        cns = self.connectome
        return {
            "kind": FORMAT.kind,
            "format_version": FORMAT.version,
            "digest": self.digest,
            "connectome": {
                "name": cns.name,
                "digest": cns.digest,
                "neurons": cns.n_neurons,
                "edges": cns.n_edges,
                "source": cns.source.to_dict(),
            },
            "execution": {
                "device": self.device,
                "device_description": self.device_description,
                "threads": self.threads,
                "wall_s": self.wall_s,
                "peak_host_bytes": self.peak_host_bytes,
                "versions": versions.installed(),
            },
            "settings": asdict(self.settings) | {"relabel": self.relabelled},
            "warnings": self.warnings,
            "notes": list(self.notes),
            "populations": {
                name: {"cells": each.ids.size, "rule": each.rule, "named": each.named}
                for name, each in self.populations.items()
            },
            "region_prefixes": {name: list(each) for name, each in layers.PREFIXES.items()},
            **self._findings(),
        }

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, progress: Progress | None = None
    ) -> Path:
        """Write the JSON, the report and the tables to a folder, which appears whole or not at all.

        `overwrite` replaces an earlier visual audit, and never anything else.
        """
        from bitforbit.brain.vision import storage

        return storage.save(self, path, overwrite, progress)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{count:,} {name}" for name, count in self.layers.items())
        return f"VisualAudit({self.connectome.name}: {sizes}; warnings: {', '.join(self.warnings) or 'none'})"
