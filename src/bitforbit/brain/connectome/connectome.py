"""A wiring diagram and what is known about its cells."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bitforbit.brain.connectome import selection, transmitters
from bitforbit.brain.connectome.annotations import are_fafb
from bitforbit.brain.connectome.csr import Wiring, array_hashes, check_input, digest_of, fault
from bitforbit.brain.connectome.io import native
from bitforbit.brain.connectome.io import neurons as cells
from bitforbit.brain.connectome.io.edges import read_edges
from bitforbit.brain.connectome.io.table import FrameTable
from bitforbit.brain.connectome.provenance import Source
from bitforbit.core.errors import Error

NO_SIGNS = (
    "No cell has a transmitter or a sign, so nothing says which cells excite and which inhibit. Put a "
    "transmitters.csv (id, transmitter) beside the tables, add a column transmitter or sign to the neurons, "
    "or pass signs= to brain.load (--signs to `bitforbit brain import`)."
)


@dataclass(frozen=True)
class Summary:
    neurons: int
    edges: int
    synapses: int
    self_loops: int
    isolated_cells: int  # with no edge, in or out
    mute_cells: int  # of sign 0, whose spikes reach nobody
    excitatory_cells: int
    inhibitory_cells: int
    transmitters: dict[str, int]  # cells of each, the commonest first; "missing" where none is given


class Connectome:
    """Cells in order of id, and each cell's outgoing edges. It never changes.

    Get one from `load`, `synthetic` or `Connectome.from_frames`.
    """

    def __init__(
        self, wiring: Wiring, annotations: pa.Table, name: str, source: Source, digest: str | None = None
    ) -> None:
        """`annotations` has a row for each cell, and every column of `neurons` but id and sign."""
        wiring = Wiring(*(np.ascontiguousarray(array).view(np.ndarray) for array in wiring))
        if cause := fault(wiring):
            raise Error(f"{name} is no valid connectome: {cause}. Import or build it again.")
        if annotations.num_rows != wiring.ids.size:
            raise Error(f"{name} does not have one row of annotations a cell. Import or build it again.")
        check_input(wiring)
        for array in wiring:
            array.flags.writeable = False
        self._wiring, self._annotations, self._digest = wiring, annotations, digest
        self.name, self.source = name, source

    @classmethod
    def from_frames(cls, neurons: Any, edges: Any = None, *, name: str = "frames") -> "Connectome":
        """Build one from data frames, Arrow tables or dicts of columns.

        `neurons` needs id, and transmitter or sign. `edges` needs pre, post and weight. Repeated pairs are
        summed; edges of weight 0 or with an unknown end are dropped, and counted in `source`.
        """
        neuron_table = FrameTable(neurons, "the neurons frame")
        found = cells.read_cells(neuron_table)
        edge_table = FrameTable({} if edges is None else edges, "the edges frame")
        rows = read_edges(edge_table, found.ids)
        notes = (*neuron_table.notes, *edge_table.notes)
        wiring = Wiring(found.ids, found.signs, rows.row_starts, rows.targets, rows.counts)
        source = Source("frames", dropped_edges=rows.dropped, notes=notes)
        return cls(wiring, found.annotations, name, source)._with_transmitters("best")

    def _with_transmitters(self, choice: str) -> "Connectome":
        origin = self.source.origin or self.source
        annotations, signs = transmitters.choose(self._annotations, self.signs, choice, origin.format)
        digest = self._digest if np.array_equal(signs, self.signs) else None
        source = replace(self.source, transmitters=choice)
        return Connectome(self._wiring._replace(signs=signs), annotations, self.name, source, digest)

    @property
    def transmitters(self) -> str:
        """How the transmitters were chosen: "best" or "labelled". See `load`."""
        return self.source.transmitters

    @property
    def model(self) -> str:
        """The model that was published for this connectome: "shiu" for FlyWire, and otherwise "malecns"."""
        origin = self.source.origin or self.source
        is_flywire = origin.format in ("flywire", "shiu") or (
            origin.format == "derived" and are_fafb(self.ids)
        )
        return origin.model or ("shiu" if is_flywire else "malecns")

    @property
    def why_not_simulable(self) -> str | None:
        """Why simulating this connectome is refused, and the remedy; None if it can be simulated."""
        unsigned = self.n_edges and not self.signs.any() and not transmitters.has_evidence(self._annotations)
        return f"{self.name} cannot be simulated. {NO_SIGNS}" if unsigned else None

    @property
    def ids(self) -> np.ndarray:
        """int64, ascending. A cell's place here is its index."""
        return self._wiring.ids

    @property
    def signs(self) -> np.ndarray:
        """int8: 1 excites, -1 inhibits, 0 is mute."""
        return self._wiring.signs

    @property
    def row_starts(self) -> np.ndarray:
        """int64. Cell `i` is the source of the edges from `row_starts[i]` up to `row_starts[i + 1]`."""
        return self._wiring.row_starts

    @property
    def targets(self) -> np.ndarray:
        """int32 cell indices, ascending and unique within each source's edges."""
        return self._wiring.targets

    @property
    def counts(self) -> np.ndarray:
        """int32 synapses of each edge, above 0."""
        return self._wiring.counts

    @property
    def n_neurons(self) -> int:
        return self.ids.size

    @property
    def n_edges(self) -> int:
        return self.targets.size

    @functools.cached_property
    def n_synapses(self) -> int:
        return int(self.counts.sum(dtype=np.int64))

    @property
    def digest(self) -> str:
        """A SHA-256 of ids, signs and edges: all that decides a run, and no annotation."""
        if self._digest is None:
            self._digest = digest_of(array_hashes(self._wiring))
        return self._digest

    @property
    def neurons(self) -> pd.DataFrame:
        """A row for each cell, in order of id. It is a copy, so editing it changes nothing here."""
        return self._frame.copy()

    @functools.cached_property
    def _frame(self) -> pd.DataFrame:
        return cells.as_frame(cells.Cells(self.ids, self.signs, self._annotations))

    def indices(self, ids: Any) -> np.ndarray:
        """The index of each id, as int64. Ids may come in any order, and repeat."""
        return selection.indices(self.ids, ids, self.name)

    def select(self, *conditions: Any) -> np.ndarray:
        """The ascending ids of the cells that meet every condition.

        A condition is a list of ids, or text: "class=gustatory", "side=L|R", "type=DNa*", "sign!=0".
        """
        return self.ids[selection.chosen(self._frame, conditions, self.name)]

    def derived(self, wiring: Wiring, how: str, notes: Sequence[str] = ()) -> "Connectome":
        """The same cells with other signs or edges. It has no path, so a saved run keeps a copy of it."""
        notes = (*self.source.notes, f"Made from {self.source.file_name or self.name}.", *notes)
        source = Source(
            "derived",
            dropped_edges=self.source.dropped_edges,
            notes=notes,
            transmitters=self.transmitters,
            model=self.model,
        )
        return Connectome(wiring, self._annotations, f"{self.name}, {how}", source)

    def summary(self) -> Summary:
        connected, self_loops = np.diff(self.row_starts) > 0, 0
        for sources, targets, _ in self._wiring.pieces():
            connected[targets] = True
            self_loops += int(np.count_nonzero(sources == targets))
        inhibitory, mute, excitatory = np.bincount(self.signs + 1, minlength=3).tolist()
        tally = self._frame["transmitter"].fillna("missing").value_counts()
        return Summary(
            neurons=self.n_neurons,
            edges=self.n_edges,
            synapses=self.n_synapses,
            self_loops=self_loops,
            isolated_cells=self.n_neurons - int(np.count_nonzero(connected)),
            mute_cells=mute,
            excitatory_cells=excitatory,
            inhibitory_cells=inhibitory,
            transmitters=dict(sorted(tally.to_dict().items(), key=lambda each: (-each[1], each[0]))),
        )

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the stored form, a folder that `load` opens at once. It appears whole or not at all.

        `overwrite` replaces an earlier stored connectome, and never anything else.
        """
        parts = self._wiring, self._annotations, self.name, self.source, self.digest
        return native.write(path, *parts, overwrite)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._wiring, self._annotations, self.name, self.source, self._digest)

    def __repr__(self) -> str:
        dropped = f"; {self.source.dropped_edges:,} edges dropped" if self.source.dropped_edges else ""
        return (
            f"<Connectome {self.name}: {self.n_neurons:,} neurons, {self.n_edges:,} edges, "
            f"{self.n_synapses:,} synapses{dropped}>"
        )
