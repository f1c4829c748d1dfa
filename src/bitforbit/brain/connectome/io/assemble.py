"""Puts a connectome together from its tables, whether they are files or frames."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome import transmitters
from bitforbit.brain.connectome.annotations import MISSING, TRANSMITTERS, are_banc, are_fafb
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.brain.connectome.io import headers, neurons, shiu
from bitforbit.brain.connectome.io.edges import EdgeReader
from bitforbit.brain.connectome.io.identities import holds_names, id_column, names_in, text
from bitforbit.brain.connectome.io.matrices import Edges
from bitforbit.brain.connectome.provenance import READER_VERSION, Source
from bitforbit.core import numbers
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.core.tables import FrameTable, Table, key

MAX_CELLS_OF_LONE_EDGES = 1 << 21
_OF_AN_END = re.compile(r"(pre|post)(\w+)|(\w+?)(pre|post)")  # neuPrint has type_pre, and others pre_type.


class Parts(NamedTuple):
    wiring: Wiring
    annotations: pa.Table
    source: Source


def assemble(
    neuron_table: Table | None, edges: Edges, further: Sequence[Table], source: Source, progress: Progress
) -> Parts:
    """The connectome in these tables. `source` says how to read them, and comes back completed.

    Its format is "malecns", "frames", or "tables" for whatever the files turn out to be.
    """
    checked, source_format = source.reader_version >= READER_VERSION, source.format
    if not isinstance(edges, Table):
        neuron_table, edges = edges.tables(neuron_table)
    if source_format == "tables" and shiu.matches(neuron_table, edges):
        source_format, further = "shiu", further if checked else []
    listed = neuron_table
    if neuron_table is None:
        neuron_table, described = _cells_in_edges(edges)
        further = [*further, *described]
    if source_format == "malecns":
        neuron_table.need(["superclass"])
        further[0].need(["consensus_nt", "transmitter"])  # Its predicted_nt would give other signs.

    ids = shiu.id_column(neuron_table) if source_format == "shiu" else _id_column(neuron_table, edges)
    cells, annotations, signs = neurons.read_cells(neuron_table, ids, further, source_format, checked)
    if source_format == "tables":
        source_format = _format(neuron_table, ids, edges, cells.ids)
    annotations, signs = transmitters.choose(annotations, signs, source.transmitters, source_format)

    if source_format == "shiu":
        reader: EdgeReader = shiu.ShiuReader(edges, cells, listed, checked)
    else:
        reader = EdgeReader(
            edges, cells, signs, source_format, source.arguments.get("signs") == "weights", checked
        )
    wiring = reader.read(progress)
    annotations = transmitters.marked_as_given(annotations, reader.stated)
    notes = tuple(note for table in (neuron_table, *further, edges) for note in table.notes)
    return Parts(
        wiring, annotations, replace(source, format=source_format, dropped_edges=reader.dropped, notes=notes)
    )


def _id_column(neuron_table: Table, edges: Table) -> int:
    has_index = neuron_table.header[:1] == [""]  # pandas and R save a frame's index without a name.
    pre = edges.find(headers.PRE) if has_index or len(headers.id_columns(neuron_table)) > 1 else None
    first_batch = None if pre is None else next(edges.batches([pre]), None)
    place = id_column(neuron_table, first_batch and text(first_batch[0]))
    if has_index and first_batch and neuron_table.find(headers.ID) is None:
        index, names = neuron_table.whole([0, place])
        if holds_names(names) and not holds_names(index) and not holds_names(first_batch[0]):
            # Mere row numbers could count from 0 or from 1, whatever the edges mean.
            return 0 if (np.diff(numbers.ids(index)) != 1).any() else place
    return place


def _format(neuron_table: Table, id_place: int, edges: Table, ids: np.ndarray) -> str:
    if edges.find([headers.NEUPRINT_PRE, headers.NEO4J_PRE]) is not None:
        return "neuprint"
    by_root = edges.find(["pre_root_id", "pre_pt_root_id"]) is not None
    if are_fafb(ids) and (
        by_root or neuron_table.keys[id_place].startswith(("root", "ptroot", "flywire", "fafb"))
    ):
        return "flywire"
    if edges.find(["pre_root_id"]) is not None and neuron_table.find(["nt_type"]) is not None:
        return "codex" if are_banc(ids) else "flywire"
    return "codex" if neuron_table.find(["Predicted NT type"]) is not None else "tables"


def _cells_in_edges(edges: Table) -> tuple[Table, list[Table]]:
    """The cells that an edge list names, and a table for each annotation that it gives them."""
    ends = {"pre": edges.need(headers.PRE), "post": edges.need(headers.POST)}
    fields = {
        key(name): field for field, names in headers.FIELDS.items() for name in names if field != "sign"
    }
    described = {}  # column: the end that it describes, and the annotation
    for column, name in enumerate(edges.keys):
        if (match := _OF_AN_END.fullmatch(name)) and (field := fields.get(match[2] or match[3])):
            described[column] = match[1] or match[4], field
        elif fields.get(name) == "transmitter":
            described[column] = "pre", "transmitter"
    labels: dict[str, list[pa.Table]] = defaultdict(list)
    identities: list[pa.Array] = []
    by_name = None
    for pre, post, *columns in edges.batches([*ends.values(), *described]):
        by_name = holds_names(pre) if by_name is None else by_name
        cells = {
            end: names_in(c) if by_name else pa.array(numbers.ids(c))
            for end, c in [("pre", pre), ("post", post)]
        }
        identities = [pa.concat_arrays([*identities, *cells.values()]).unique()]
        if len(identities[0]) > MAX_CELLS_OF_LONE_EDGES:
            raise Error(
                f"{edges.name} names over {MAX_CELLS_OF_LONE_EDGES:,} cells, as a table with fragments does. "
                "Put a table of the neurons beside it."
            )
        for (end, field), values in zip(described.values(), columns, strict=True):
            labels[field].append(_distinct(pa.table({"id": cells[end], field: text(values)}).drop_null()))
    if not identities:
        raise Error(f"{edges.name} has no rows. Check that it was saved or downloaded in full.")
    (ids,) = identities
    if edges.find(["pre_pt_root_id"]) is not None and not by_name:
        ids = ids.filter(pc.not_equal(ids, 0))  # CAVE's id for a point outside every cell
    tables: list[Table] = []
    for field, parts in labels.items():
        table = _distinct(pa.concat_tables(parts))
        words = {word.casefold() for word in table[field].unique().to_pylist()}
        if len(table["id"].unique()) < len(table):
            edges.note(f"some cells have more than one {field} in it, so none was used.")
        elif field == "transmitter" and words - TRANSMITTERS.keys() - MISSING:
            edges.note("it has unknown transmitters, so none was used.")
        elif len(table):
            tables.append(FrameTable(table, edges.file_name))
    return FrameTable({"id": ids}, edges.file_name), tables


def _distinct(table: pa.Table) -> pa.Table:
    return table.group_by(table.column_names, use_threads=False).aggregate([])
