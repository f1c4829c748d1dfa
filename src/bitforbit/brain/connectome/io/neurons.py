"""From tables of neurons to ids, signs and annotations under our names."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome import transmitters
from bitforbit.brain.connectome.annotations import ANNOTATIONS, MISSING, SIDES, SIGNS, TRANSMITTERS
from bitforbit.brain.connectome.io import headers
from bitforbit.brain.connectome.io.identities import CellIndex, holds_names, names_in, text
from bitforbit.core import numbers
from bitforbit.core.errors import Error
from bitforbit.core.tables import Column, Table, key

_NOT_NEURONS = {"glia", "glial", "trachea", "notaneuron", "nonneuronal"}
_SIGN_WORDS = {"+": "1", "excitatory": "1", "exc": "1", "-": "-1", "inhibitory": "-1", "inh": "-1"}

Columns = dict[str, Column]  # by our name for the column, or else the table's


class Cells(NamedTuple):
    cell_index: CellIndex
    annotations: pa.Table
    signs: np.ndarray


def read_cells(
    table: Table, id_place: int, further: Sequence[Table], source_format: str, checked: bool
) -> Cells:
    """The neurons that `table` lists, with the columns of `further` tables, and their labelled signs."""
    identities, columns = _columns(table, id_place)
    if by_name := holds_names(identities):  # Cells are numbered from 1, in the order of their names.
        ids = pc.rank(names := names_in(identities), tiebreaker="dense").to_numpy().astype(np.int64)
        columns = {"other_name" if key(name) == "name" else name: column for name, column in columns.items()}
        columns = {"name": replace(identities, values=names), **columns}
    else:
        ids = numbers.ids(identities)
    listed = (
        ids != 0 if key(identities.name) == "ptrootid" and checked else np.ones(ids.size, bool)
    )  # 0 is no cell
    if not (order := _ascending(ids, listed, identities)).size:
        raise identities.error(0, ", which is no cell. Check that it is the right table.")
    if source_format == "malecns":
        order = order[_with_superclass(table, columns["superclass"].take(order))]
    ids, columns = ids[order], {name: column.take(order) for name, column in columns.items()}
    for other in further:
        taken = {key(name) for name, column in columns.items() if column.values.null_count < ids.size}
        added = joined(other, _index(ids, columns, by_name), gives_signs=source_format != "shiu")
        columns |= {name: column for name, column in added.items() if key(name) not in taken}
    non_neurons = None
    if checked and source_format != "malecns" and (glia := _glia(table, columns, ids.size)).any():
        if glia.all():
            raise Error(f"{table.name} lists glia and no neurons. Check that it is the right table.")
        non_neurons, ids = ids[glia], ids[~glia]
        columns = {name: column.filter(~glia) for name, column in columns.items()}
    return Cells(_index(ids, columns, by_name, non_neurons), *annotations_of(columns, ids.size, table))


def _index(
    ids: np.ndarray, columns: Columns, by_name: bool, non_neurons: np.ndarray | None = None
) -> CellIndex:
    names = {"name": columns["name"].values} if "name" in columns else {}
    return CellIndex(ids, pa.table(names), by_name, non_neurons)


def _with_superclass(table: Table, superclasses: Column) -> np.ndarray:
    """MaleCNS's neurons are the bodies with a superclass. The rest are fragments and glia."""
    if not (keep := _filled(superclasses)).any():
        raise Error(f"{table.name} gives no body a superclass, so none is a neuron. Download it again.")
    if not keep.all():
        table.note(f"bodies left out for having no superclass: {(~keep).sum():,}.")
    return keep


def _glia(table: Table, columns: Columns, size: int) -> np.ndarray:
    glia = np.zeros(size, bool)
    for name in columns.keys() & {"superclass", "class"}:  # MANC has no superclass.
        glia |= np.asarray(pc.is_in(_mapped(text(columns[name]), key), pa.array(_NOT_NEURONS)))
    if glia.any():
        table.note(f"glia, trachea and other cells that are no neurons were left out: {glia.sum():,}.")
    return glia


def joined(table: Table, cells: CellIndex, gives_signs: bool) -> Columns:
    """The table's columns with a row for each cell, blank where it has none.

    Unless it `gives_signs`, its transmitters and signs are further columns like any other.
    """
    identities, columns = _columns(table, cells.column_in(table))
    indices = cells.find(identities)
    if not (order := _ascending(indices, indices >= 0, identities)).size:
        raise Error(f"{table.name} names none of the neurons. Use files of one release.")
    rows = np.full(cells.ids.size, -1)
    rows[indices[order]] = order
    for field in columns.keys() & (set() if gives_signs else {"transmitter", "sign"}):
        column = columns.pop(field)
        columns[f"annotated_{field}" if key(column.name) == field else column.name] = column
    ours = transmitters.SOURCE, transmitters.LABEL
    return {name: column.take(rows) for name, column in columns.items() if name not in ours}


def _columns(table: Table, id_place: int) -> tuple[Column, Columns]:
    """The column of ids or names, and all others that have a name."""
    places = {
        name: place for name, names in headers.FIELDS.items() if (place := table.find(names)) is not None
    }
    for place, name in enumerate(table.header):
        if table.keys[place] and place != id_place and place not in places.values():
            places.setdefault(name := "name" if table.keys[place] == "name" else name, place)
            if places[name] != place:
                raise Error(f"{table.name} has two columns named {name}. Rename or remove one.")
    identities, *columns = table.whole([id_place, *places.values()])
    return identities, dict(zip(places, columns, strict=True))


def _ascending(cells: np.ndarray, keep: np.ndarray, identities: Column) -> np.ndarray:
    """The rows to keep, in the order of their `cells`. Two for one cell are an error."""
    order = np.flatnonzero(keep)[np.argsort(cells[keep], kind="stable")]
    if (repeats := np.flatnonzero(np.diff(cells[order]) == 0)).size:
        first = repeats[order[repeats + 1].argmin()]
        long = len(str(identities.values[order[first]])) > 15 and not holds_names(identities)
        cause = f", a duplicate of the id in row {identities.rows[order[first]]}. Give each cell one row."
        raise identities.error(order[first + 1], cause + long * f" If they were rounded: {numbers.ROUNDED}")
    return order


def annotations_of(columns: Columns, size: int, table: Table) -> tuple[pa.Table, np.ndarray]:
    """The annotations and the labelled signs that the columns give. `table` takes the notes."""
    fields = {
        name: text(columns[name]) if name in columns else pa.nulls(size, pa.string()) for name in ANNOTATIONS
    }
    fields["side"] = _sides(columns, fields["instance"], table)
    if "transmitter" in columns:
        fields["transmitter"] = _transmitters(columns["transmitter"])
    signs = transmitters.signs_of(fields["transmitter"])
    ours = {*ANNOTATIONS, "id", "sign"}
    others = {name: _typed(column) for name, column in columns.items() if key(name) not in ours}
    if "sign" in columns:
        given, stated = stated_signs(columns["sign"])
        if (wrong := given & (signs != 0) & (signs != stated)).any():
            cause = (
                ", against the cell's transmitter. To use your own signs, rename or remove the transmitters."
            )
            raise columns["sign"].error(int(wrong.argmax()), cause)
        signs[given] = stated[given]
        others[transmitters.SOURCE] = pc.if_else(given, "sign", None)
        if blanks := np.count_nonzero(~given & (signs == 0)):
            table.note(f"cells whose sign is blank: {blanks:,}.")
    return pa.table(fields | others), signs


def stated_signs(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Which rows state a sign, and each row's sign."""
    given, signs = _filled(column), np.zeros(len(column.values), np.int8)
    column = column.filter(given)
    if pa.types.is_string(column.values.type):
        column = replace(
            column, values=_mapped(text(column), lambda word: _SIGN_WORDS.get(word.casefold(), word))
        )
    if (wrong := ~np.isin(values := numbers.integers(column), [-1, 0, 1])).any():
        raise column.error(int(wrong.argmax()), ". A sign is 1, -1 or 0.")
    signs[given] = values
    return given, signs


def merged(annotations: pa.Table, added: pa.Table) -> pa.Table:
    """The annotations with the added columns. In a column that both have, added values replace the old."""
    columns = dict(zip(annotations.column_names, annotations.columns, strict=True))
    names = {key(name): name for name in columns}
    for name, values in zip(added.column_names, added.columns, strict=True):
        old = columns.get(name := names.get(key(name), name))
        if old is None or not values.null_count:
            columns[name] = values
        elif values.null_count < len(values):
            try:
                columns[name] = pc.coalesce(values, old)
            except pa.ArrowException:  # Numbers among words, or long ids among floats.
                columns[name] = pc.coalesce(*(pa.array(map(_as_text, c.to_pylist())) for c in (values, old)))
    return pa.table(columns)


def _as_text(value: object) -> str | None:
    return None if value is None else str(value)


def as_frame(ids: np.ndarray, signs: np.ndarray, annotations: pa.Table) -> pd.DataFrame:
    table = annotations.add_column(0, "id", pa.array(ids))
    table = table.add_column(1 + len(ANNOTATIONS), "sign", pa.array(signs))
    # pandas would make floats of whole numbers with gaps, and round those that are ids.
    gaps = [name for name in table.column_names if table[name].type == pa.int64() and table[name].null_count]
    frame = table.to_pandas()
    for name in gaps:
        frame[name] = table[name].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return frame


def _filled(column: Column) -> np.ndarray:
    return np.asarray(text(column).is_valid())


def _mapped(values: pa.Array, function: Callable[[str], str | None]) -> pa.Array:
    distinct = values.dictionary_encode()
    return pa.array(map(function, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)


def _folded(word: str) -> str | None:
    word = unicodedata.normalize("NFKC", word).casefold()
    return None if word in MISSING else word


def _transmitters(column: Column) -> pa.Array:
    words = _mapped(text(column), _folded)
    names = _mapped(words, TRANSMITTERS.get)
    if (unknown := np.flatnonzero(pc.and_(words.is_valid(), names.is_null()))).size:
        cause = f", an unknown transmitter. Use {', '.join(SIGNS)}, or leave it blank."
        raise column.error(unknown[column.rows[unknown].argmin()], cause)
    return names


def _sides(columns: Columns, instances: pa.Array, table: Table) -> pa.Array:
    """The first side that is known of side, somaSide, rootSide and the end of the instance."""
    by_key = {key(name): column for name, column in columns.items()}
    sides = []
    for column in (by_key[key(name)] for name in headers.SIDE if key(name) in by_key):
        words = _mapped(text(column), _folded)
        if odd := sorted(set(words.unique().drop_null().to_pylist()) - SIDES.keys() - {"unknown"}):
            quoted = " or ".join(repr(word[:40]) for word in odd[:3])
            table.note(f"{column.name} {quoted} is not L, R or M, and counts as blank.")
        sides.append(_mapped(words, SIDES.get))
    endings = pc.utf8_slice_codeunits(instances, -2)
    return pc.coalesce(*sides, _mapped(endings, {"_L": "L", "_R": "R"}.get))


def _typed(column: Column) -> pa.Array:
    """A further column. Text becomes numbers only where that cannot change an id or a label."""
    if not pa.types.is_string(column.values.type):
        return column.values
    distinct = (values := text(column)).unique()
    for dtype, pattern in (
        (pa.int64(), r"^(0|-?[1-9][0-9]{0,17})$"),
        (pa.float64(), r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-][0-9]{1,2})?$"),
    ):
        if pc.all(pc.match_substring_regex(distinct, pattern)).as_py():
            return values.cast(dtype)
    return values
