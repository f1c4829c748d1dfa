"""A wiring diagram and what is known about its cells."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bitforbit.brain.connectome import csr, selection, transmitters
from bitforbit.brain.connectome.annotations import are_fafb
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.brain.connectome.io import arguments, native
from bitforbit.brain.connectome.io import neurons as cells
from bitforbit.brain.connectome.io.identities import CellIndex
from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.connectome.queries import Queries
from bitforbit.brain.connectome.summary import Summary, summary_of
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_NO_SIGNS = (
    "No cell has a transmitter or a sign, so nothing says which cells excite and which inhibit. Put a "
    "transmitters.csv (id, transmitter) beside the tables, add a column transmitter or sign to the neurons, "
    "or pass signs= to brain.load (--signs to `bitforbit brain import`)."
)


class Connectome(Queries):
    """Cells in order of id, their annotations, and each cell's outgoing edges. It never changes.

    Get one from `load`, `fetch`, `synthetic` or `Connectome.from_frames`.

    Attributes:
        name: What reports call it.
        source: Where it came from, and what its import left out (`dropped_edges`) or doubted (`notes`).
    """

    def __init__(
        self, wiring: Wiring, annotations: pa.Table, name: str, source: Source, digest: str | None = None
    ) -> None:
        """`annotations` has a row for each cell, and every column of `neurons` but id and sign."""
        wiring = Wiring(*(np.ascontiguousarray(array).view(np.ndarray) for array in wiring))
        if cause := csr.broken_rule(wiring):
            raise Error(f"{name} is no valid connectome: {cause}. Import or build it again.")
        if annotations.num_rows != wiring.ids.size:
            raise Error(f"{name} does not have one row of annotations a cell. Import or build it again.")
        csr.check_input(wiring)
        for array in wiring:
            array.flags.writeable = False
        self._wiring, self._annotations, self._digest = wiring, annotations, digest
        self.name, self.source = name, source

    @classmethod
    def from_frames(
        cls,
        neurons: Any = None,
        edges: Any = None,
        *,
        name: str = "frames",
        transmitters: str = "best",
        signs: Any = None,
    ) -> "Connectome":
        """Builds a connectome from data frames, Arrow tables, dicts of columns, or a matrix.

        The rules are those of plain tables in files: rows of one pair are summed, and edges without synapses
        or with an unknown end are dropped and counted in `source`.

        Args:
            neurons: A row for each cell, with id or name, and usually transmitter or sign. Without it, the
                cells are those that the edges name.
            edges: The columns pre, post and weight; or a data frame whose index (presynaptic) and columns
                (postsynaptic) are cells; or a SciPy or NumPy matrix in the order of the rows of `neurons`.
            name: What reports call it.
            transmitters: "best" or "labelled", as for `load`.
            signs: As for `load`.

        Returns:
            The connectome.

        Raises:
            Error: A value is wrong or ambiguous, or over half of the edges name unknown cells.

        Examples:
            >>> from bitforbit import brain
            >>> brain.Connectome.from_frames(
            ...     {"id": [1, 2], "transmitter": ["acetylcholine", "gaba"]},
            ...     {"pre": [1, 2], "post": [2, 1], "weight": [40, 12]},
            ... )
            <Connectome frames: 2 neurons, 2 edges, 52 synapses>
        """
        wiring, annotations, source = arguments.assembled(neurons, edges, transmitters, signs)
        return Connectome(wiring, annotations, name, source)._with_signs(signs)

    @property
    def ids(self) -> np.ndarray:
        """The cells' ids, as ascending int64. A cell's position here is its index."""
        return self._wiring.ids

    @property
    def signs(self) -> np.ndarray:
        """Each cell's sign, as int8: 1 excites, -1 inhibits, and the spikes of 0 reach nobody."""
        return self._wiring.signs

    @property
    def row_starts(self) -> np.ndarray:
        """The CSR offsets, as int64: cell `i` is the source of edges `row_starts[i]:row_starts[i + 1]`."""
        return self._wiring.row_starts

    @property
    def targets(self) -> np.ndarray:
        """Each edge's target, as an int32 cell index. They ascend within each source's edges."""
        return self._wiring.targets

    @property
    def counts(self) -> np.ndarray:
        """Each edge's number of synapses, as int32 above 0."""
        return self._wiring.counts

    @property
    def n_neurons(self) -> int:
        """The number of cells."""
        return self.ids.size

    @property
    def n_edges(self) -> int:
        """The number of connected pairs, those whose source has sign 0 included."""
        return self.targets.size

    @functools.cached_property
    def n_synapses(self) -> int:
        """The number of synapses in all edges."""
        return int(self.counts.sum(dtype=np.int64))

    @property
    def digest(self) -> str:
        """A SHA-256 of ids, signs and edges: all that decides a run, and no annotation."""
        if self._digest is None:
            self._digest = csr.digest_of(csr.array_hashes(self._wiring))
        return self._digest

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
        return f"{self.name} cannot be simulated. {_NO_SIGNS}" if self.n_edges and self._is_unsigned else None

    @property
    def _is_unsigned(self) -> bool:
        return not self.signs.any() and not transmitters.has_evidence(self._annotations)

    @property
    def neurons(self) -> pd.DataFrame:
        """A row for each cell, in order of id. It is a copy, so editing it changes nothing here.

        The columns id, type, instance, superclass, class, subclass, side (L, R or M), transmitter and sign
        come first, and the source's other columns follow.
        """
        return self._frame.copy()

    @functools.cached_property
    def _frame(self) -> pd.DataFrame:
        return cells.as_frame(self.ids, self.signs, self._annotations)

    @functools.cached_property
    def _index(self) -> CellIndex:
        return CellIndex(self.ids, self._annotations)

    def edges(self) -> pd.DataFrame:
        """Lists the edges.

        Returns:
            A frame of `pre` and `post` (ids) and `synapses`, ascending by `pre` and then by `post`.
        """
        pre, post = np.repeat(self.ids, np.diff(self.row_starts)), self.ids[self.targets]
        return pd.DataFrame({"pre": pre, "post": post, "synapses": self.counts.astype(np.int64)}, copy=False)

    def indices(self, ids: Any) -> np.ndarray:
        """Finds cells' positions in `ids`, `signs` and `neurons`.

        Args:
            ids: Cell ids, in any order. They may repeat.

        Returns:
            The index of each, as int64.

        Raises:
            Error: An id is unknown, or is not an integer.
        """
        return selection.indices(self.ids, ids, self.name)

    def select(self, *conditions: Any) -> np.ndarray:
        """Finds the cells that meet every condition.

        Args:
            *conditions: Lists of ids or of cells' names, or text such as "class=gustatory", "side=L|R",
                "type=DNa*", "sign!=0" and "nt_type_score>=0.8". `<`, `<=`, `>` and `>=` compare numbers.

        Returns:
            Their ids, as ascending int64.

        Raises:
            Error: No cell matches, or a column, value or operator is unknown.

        Examples:
            >>> from bitforbit import brain
            >>> cns = brain.Connectome.from_frames({"id": [1, 2, 3], "sign": [1, -1, 0], "side": list("LLR")})
            >>> cns.select("side=L", "sign<=0").tolist()
            [2]
        """
        return self.ids[selection.matching(self._frame, conditions, self.name)]

    def annotate(self, table: Any) -> "Connectome":
        """Joins further columns to the neurons, by id or by name.

        The wiring stays the same. Transmitters and signs in the table take effect only if this connectome has
        none at all; to replace some, see `signs` of `load`.

        Args:
            table: A data frame, an Arrow table, a dict of columns, or a table's path. Its values replace
                those of a column that is there already. Rows for other cells are ignored.

        Returns:
            A connectome with the further columns.

        Raises:
            Error: The table names none of the cells, or one of them twice.

        Examples:
            >>> from bitforbit import brain
            >>> cns = brain.Connectome.from_frames({"id": [1, 2], "sign": [1, -1]})
            >>> cns.annotate({"root_id": [2], "primary_type": ["MN9"]}).select("type=MN9").tolist()
            [2]
        """
        table, unsigned = arguments.as_table(table, "the annotations"), self._is_unsigned
        added, signs = cells.annotations_of(cells.joined(table, self._index, unsigned), self.n_neurons, table)
        annotations = cells.merged(self._annotations, added)
        source = replace(self.source, notes=(*self.source.notes, *table.notes))
        if unsigned:
            annotations, signs = transmitters.choose(annotations, signs, self.transmitters, self._format)
            if transmitters.has_evidence(annotations):
                return self._resigned(annotations, signs, f"Signs came from {table.file_name}.")
        return Connectome(self._wiring, annotations, self.name, source, self._digest)

    @property
    def _format(self) -> str:
        return (self.source.origin or self.source).format

    def _with_transmitters(self, choice: str) -> "Connectome":
        annotations, signs = transmitters.choose(self._annotations, self.signs, choice, self._format)
        digest = self._digest if np.array_equal(signs, self.signs) else None
        source = replace(self.source, transmitters=choice)
        return Connectome(self._wiring._replace(signs=signs), annotations, self.name, source, digest)

    def _with_signs(self, given: Any) -> "Connectome":
        """With the `signs` of `load`. Signed weights were seen to while the edges were read."""
        if given is None or (arguments.is_by_weights(given) and self.source.format != "stored"):
            return self
        return self._resigned(
            *arguments.with_signs(given, self._index, self._annotations, self.signs, self.transmitters)
        )

    def _resigned(self, annotations: pa.Table, signs: np.ndarray, note: str) -> "Connectome":
        """No file holds these signs, so it has no path, and a saved run keeps a copy of it."""
        origin = self.source.origin or self.source
        source = replace(origin, path=None, notes=(*origin.notes, note), transmitters=self.transmitters)
        return Connectome(self._wiring._replace(signs=signs), annotations, self.name, source)

    def derived(self, wiring: Wiring, how: str, notes: Sequence[str] = ()) -> "Connectome":
        """Makes a connectome of the same cells with other signs or edges.

        Args:
            wiring: The new arrays.
            how: What was done, for its name.
            notes: What its user should know.

        Returns:
            A connectome without a path, so that a saved run keeps a copy of it.
        """
        return Connectome(wiring, self._annotations, f"{self.name}, {how}", self._derived_source(notes))

    def _derived_source(self, notes: Sequence[str] = ()) -> Source:
        notes = (*self.source.notes, f"Made from {self.source.file_name or self.name}.", *notes)
        source = Source("derived", dropped_edges=self.source.dropped_edges, notes=notes)
        return replace(source, transmitters=self.transmitters, model=self.model)

    def subgraph(self, ids: Any) -> "Connectome":
        """Keeps some cells and the edges between them.

        Args:
            ids: The cells: ids, or a selection as for `select`.

        Returns:
            A connectome of its own, with the same ids, annotations and default model.

        Raises:
            Error: A cell is unknown, or none matches.
        """
        members = self._members(ids)
        name = f"{self.name}, {counted(int(members.sum()), 'cell')}"
        annotations = self._annotations.filter(members)
        return Connectome(self._wiring.among(members), annotations, name, self._derived_source())

    def summary(self) -> Summary:
        """Counts its cells, edges and transmitters.

        Returns:
            The totals that `bitforbit brain info` prints.
        """
        return summary_of(self._wiring, self._frame["transmitter"])

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes the stored form, a folder that `load` opens at once. It appears whole or not at all.

        Args:
            path: The folder to write.
            overwrite: Whether to replace an earlier stored connectome there. Nothing else is ever replaced.

        Returns:
            The folder.

        Raises:
            Error: The place is taken, or cannot be written.
        """
        return native.write(
            path, self._wiring, self._annotations, self.name, self.source, self.digest, overwrite
        )

    def _repr_html_(self) -> str:
        from bitforbit.brain.connectome import report

        return report.display(self).fragment()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._wiring, self._annotations, self.name, self.source, self._digest)

    def __repr__(self) -> str:
        dropped = f"; {self.source.dropped_edges:,} edges dropped" if self.source.dropped_edges else ""
        return (
            f"<Connectome {self.name}: {self.n_neurons:,} neurons, {self.n_edges:,} edges, "
            f"{self.n_synapses:,} synapses{dropped}>"
        )
