"""The result of a visual audit, and its JSON form."""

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
from bitforbit.brain.vision.graded import GradedTest
from bitforbit.brain.vision.labellings import AS_LABELLED, EXCITE, INHIBIT, UNMUTED
from bitforbit.brain.vision.populations import Population
from bitforbit.brain.vision.protocols import Settings
from bitforbit.brain.vision.responses import Outcome
from bitforbit.core import versions
from bitforbit.core.errors import Error
from bitforbit.core.folders import Format
from bitforbit.core.progress import Progress
from bitforbit.report import names_only

FORMAT = Format("visual audit", 1)


def _names_only(value: Any) -> Any:
    """Absolute paths hold the user's name, and an audit is made to be shared."""
    if isinstance(value, dict):
        return {names_only(key): _names_only(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_names_only(item) for item in value]
    return names_only(value) if isinstance(value, str) else value


@dataclass(frozen=True, eq=False, repr=False)
class VisualAudit:
    """The findings of `visual_audit`: a connectome's visual layers, their wiring, and the tests' outcomes.

    Attributes:
        connectome: The connectome that was audited.
        settings: The `model`, `parameters`, `seed`, `duration_ms`, `hz` and `cap` of the tests.
        relabelled: Whether other labellings were tried.
        populations: The `ids` of each population, and the `rule` that chose them.
        cells: A row for each cell: `id`, annotations, `sign`, a flag for each population, `distance` from the
            photoreceptors (-1 if unreachable), `layer`, `region` and `in_test_d`.
        layer_edges: Edge and synapse statistics for each ordered pair of layers that an edge joins.
        region_edges: The same for regions.
        stimuli: Each test's input, with which `simulate` repeats it.
        outcomes: Every test that ran. Under other labellings, only those in which a relabelled cell fired.
        warnings: Text by code, where ignition or transmitter labels decide an outcome.
        notes: What the audit or the import could not find, or had to assume.
        device: "reference", "cpu" or "cuda:N".
        device_description: The processor's or GPU's name.
        threads: The number of CPU threads; 1 on other devices.
        wall_s: The time that the audit took, in seconds, with any compiling.
        peak_host_bytes: The process's peak resident memory so far.
        graded: The findings of test E, with a digest of their own, or None if it was not asked for.
    """

    connectome: Connectome
    settings: Settings
    relabelled: bool
    populations: dict[str, Population]
    cells: pd.DataFrame
    layer_edges: pd.DataFrame
    region_edges: pd.DataFrame
    stimuli: dict[str, Poisson]
    outcomes: tuple[Outcome, ...]
    warnings: dict[str, str]
    notes: tuple[str, ...]
    device: str
    device_description: str
    threads: int
    wall_s: float
    peak_host_bytes: int
    graded: GradedTest | None = None

    @cached_property
    def layers(self) -> dict[str, int]:
        """The number of cells in each layer, and of those that no path reaches."""
        return self.cells["layer"].value_counts(sort=False).to_dict()

    @cached_property
    def regions(self) -> dict[str, int]:
        """The number of optic interneurons in each region."""
        return self.cells["region"].value_counts(sort=False).to_dict()

    @cached_property
    def distances(self) -> list[int]:
        """The number of cells at each distance from the photoreceptors, starting at 0."""
        distance = self.cells["distance"].to_numpy()
        return np.bincount(distance[distance >= 0]).tolist()

    @cached_property
    def breakdowns(self) -> dict[str, dict[str, dict[str, int]]]:
        """Cell counts, as `[population, layer or region][type, instance, side or transmitter][value]`."""
        cells = self.cells
        masks = {name: cells[name] for name in self.populations}
        masks |= {name: cells["layer"] == name for name in self.layers}
        masks |= {name: cells["region"] == name for name in self.regions}
        return {
            name: {column: connectivity.commonest(cells[column][mask]) for column in connectivity.BREAKDOWNS}
            for name, mask in masks.items()
        }

    def outcome(self, test: str, labelling: str = AS_LABELLED) -> Outcome:
        """Look up the result of one test.

        Args:
            test: A key of `stimuli`, such as "A" or "C first order".
            labelling: "as labelled" for the signs that the connectome was loaded with, or "photoreceptors
                inhibit", "photoreceptors excite" or "mute cells excite".

        Returns:
            The outcome. Where the labelling cannot change the test's spikes, it is the one as labelled.

        Raises:
            bitforbit.Error: The audit has no such test or labelling.
        """
        if test not in self.stimuli:
            raise Error(f"There is no test {test!r}. Choose from {', '.join(self.stimuli)}.")
        known = [AS_LABELLED, *([INHIBIT, EXCITE, UNMUTED] if self.relabelled else [])]
        if labelling not in known:
            remedy = "" if self.relabelled else ", or audit again with relabel=True"
            raise Error(f"This audit has no labelling {labelling!r}. Choose from {', '.join(known)}{remedy}.")
        by_labelling = {outcome.labelling: outcome for outcome in self.outcomes if outcome.test == test}
        return by_labelling.get(labelling, by_labelling[AS_LABELLED])

    @cached_property
    def tests(self) -> pd.DataFrame:
        """A row for each outcome. Its descending and motor spikes leave out those of stimulated cells."""
        return self._tests

    @property
    def _tests(self) -> pd.DataFrame:
        """Files are made from this, since the user may have edited `tests`."""
        return pd.DataFrame(
            {
                "test": outcome.test,
                "labelling": outcome.labelling,
                "stimulated_cells": outcome.stimulated.cells,
                "spikes": outcome.spikes,
                "downstream_spikes": outcome.downstream.spikes,
                "downstream_cells": outcome.downstream.active,
                "descending_spikes": outcome.downstream_descending.spikes,
                "motor_spikes": outcome.downstream_motor.spikes,
                "depth": outcome.depth,
                "digest": outcome.digest,
                "ignited": outcome.ignited,
            }
            for outcome in self.outcomes
        )

    def _findings(self) -> dict[str, Any]:
        """The results that do not depend on the device, the connectome's files or how cells were named."""
        return {
            "layers": self.layers,
            "distances": self.distances,
            "regions": self.regions,
            "layer_edges": self.layer_edges.to_dict("records"),
            "region_edges": self.region_edges.to_dict("records"),
            "tests": [asdict(outcome) for outcome in self.outcomes],
            "breakdowns": self.breakdowns,
        }

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the wiring and every finding but ignition. Device and threads never change it."""
        findings = self._findings()
        for test in findings["tests"]:
            del test["ignited"]  # It is about the time after a test, and saved digests do not cover it.
        text = json.dumps([self.connectome.digest, findings], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def to_dict(self) -> dict[str, Any]:
        """Convert the audit to plain values, as in `visual.json`.

        Returns:
            Everything but `cells`. Files appear by name, without their folders.
        """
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
                "source": _names_only(cns.source.to_dict()),
            },
            "execution": {
                "device": self.device,
                "device_description": self.device_description,
                "threads": self.threads,
                "wall_s": self.wall_s,
                "peak_host_bytes": self.peak_host_bytes,
                "versions": versions.installed(),
            },
            "settings": self.settings._plain() | {"relabel": self.relabelled},
            "warnings": self.warnings,
            "notes": _names_only(self.notes),
            "populations": {
                name: {"cells": group.ids.size, "rule": _names_only(group.rule), "named": group.named}
                for name, group in self.populations.items()
            },
            "region_prefixes": {name: list(prefixes) for name, prefixes in layers.PREFIXES.items()},
            **self._findings(),
            **({"graded": _names_only(self.graded._plain())} if self.graded else {}),
        }

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, progress: Progress | None = None
    ) -> Path:
        """Write the JSON, the report and the tables to a folder, which appears whole or not at all.

        Args:
            path: The folder to write.
            overwrite: Replace an earlier visual audit there. Nothing else is ever replaced.
            progress: Called with a label, the work done and the total work.

        Returns:
            The folder.

        Raises:
            bitforbit.Error: The folder is taken, or cannot be written.
        """
        from bitforbit.brain.vision import storage

        return storage.save(self, path, overwrite, progress)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{count:,} {name}" for name, count in self.layers.items())
        return f"VisualAudit({self.connectome.name}: {sizes}; warnings: {', '.join(self.warnings) or 'none'})"
