"""Tables and signs that are given as Python objects: frames, dicts, matrices or paths."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bitforbit.brain.connectome import transmitters
from bitforbit.brain.connectome.annotations import TRANSMITTERS
from bitforbit.brain.connectome.io import headers, matrices
from bitforbit.brain.connectome.io import neurons as cells
from bitforbit.brain.connectome.io.assemble import Parts, assemble
from bitforbit.brain.connectome.io.identities import CellIndex
from bitforbit.brain.connectome.provenance import Source
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path
from bitforbit.core.progress import quiet
from bitforbit.core.tables import FrameTable, Table


def is_by_weights(signs: Any) -> bool:
    return isinstance(signs, str) and signs == "weights"


def assembled(neurons: Any, edges: Any, choice: str, signs: Any) -> Parts:
    """The parts of a connectome, from the arguments of `Connectome.from_frames`."""
    transmitters.check_choice(choice)
    has_ids = isinstance(neurons, pd.DataFrame) and headers.id_columns(
        FrameTable(neurons[:0], "the neurons frame")
    )
    if edges is None and not has_ids:  # A lone argument may be the edges.
        lone = matrices.edges_in_memory(neurons, "the neurons frame")
        if not isinstance(lone, Table) or (headers.lists_edges(lone) and not headers.id_columns(lone)):
            neurons, edges = None, neurons
    neuron_table = None if neurons is None else FrameTable(neurons, "the neurons frame")
    edge_table = matrices.edges_in_memory({} if edges is None else edges, "the edges frame")
    source = Source(
        "frames", arguments={"signs": signs} if is_by_weights(signs) else {}, transmitters=choice or "best"
    )
    return assemble(neuron_table, edge_table, [], source, quiet)


def with_signs(
    given: Any, index: CellIndex, annotations: pa.Table, signs: np.ndarray, choice: str
) -> tuple[pa.Table, np.ndarray, str]:
    """The annotations and signs after the `signs` of `load`, and a note that says what changed."""
    if isinstance(given, Integral) and given in (1, -1):
        annotations = transmitters.marked_as_given(annotations, signs == 0)
        note = f"Cells without a sign were given {given}."
        return annotations, np.where(signs == 0, np.int8(int(given)), signs), note
    if is_by_weights(given) or not (isinstance(given, os.PathLike) or hasattr(given, "__len__")):
        raise Error(f'signs is {given!r:.60}. Give 1, -1, a dict, a table, or for unstored edges "weights".')
    table = as_table(_sign_columns(given), "the signs")
    stated, new = cells.annotations_of(cells.joined(table, index, True), signs.size, table)
    stated, new = transmitters.choose(stated, new, choice, "tables")
    if not (named := np.asarray(stated[transmitters.SOURCE].is_valid())).any():
        raise Error(f"{table.name} gives no cell a sign. Add a column transmitter or sign.")
    annotations = cells.merged(annotations, stated.select(["transmitter"]))
    note = f"The signs of {named.sum():,} cells came from {table.file_name}."
    return transmitters.marked_as_given(annotations, named), np.where(named, new, signs), note


def as_table(table: Any, name: str) -> Table:
    return (
        headers.open_table(user_path(table))
        if isinstance(table, str | os.PathLike)
        else FrameTable(table, name)
    )


def _sign_columns(signs: Any) -> Any:
    """A dict or a series of signs or transmitters by cell, as columns. Anything else is a table already."""
    if not isinstance(signs, Mapping | pd.Series) or any(np.ndim(value) for _, value in signs.items()):
        return signs
    rows = [
        (cell, value, None) if str(value).casefold() in TRANSMITTERS else (cell, None, value)
        for cell, value in signs.items()
    ]
    return {name: [row[place] for row in rows] for place, name in enumerate(["id", "transmitter", "sign"])}
