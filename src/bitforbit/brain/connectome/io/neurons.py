"""From tables of neurons to ids, signs and annotations under our names."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome.annotations import ANNOTATIONS, MISSING, SIDES, SIGNS, TRANSMITTERS
from bitforbit.brain.connectome.io import ids as numbers
from bitforbit.brain.connectome.io.table import Column, Table, key
from bitforbit.brain.connectome.transmitters import SOURCE
from bitforbit.core.errors import Error

# Where a table has several of a list's names, the earliest wins.
ID = ("id", "root_id", "bodyId", "body", "pt_root_id", "neuron_id", "cell_id", "flywire_id")
NAMES = {
    "type": ("type", "primary_type", "cell_type"),
    "instance": ("instance",),
    "superclass": ("superclass",),
    "class": ("class", "cell_class"),
    "subclass": ("subclass", "cell_sub_class"),
    "transmitter": (
        "transmitter",
        "neurotransmitter",
        "consensus_nt",
        "nt_type",
        "nt",
        "predicted_nt",
        "top_nt",
    ),
    "sign": ("sign",),
}
SIDE = ("side", "somaSide", "rootSide")

Columns = dict[str, Column]


class Cells(NamedTuple):
    ids: np.ndarray
    signs: np.ndarray
    annotations: pa.Table


def read_cells(
    table: Table,
    *further: Table,
    id_column: int | None = None,
    keep: Callable[[Columns], np.ndarray] | None = None,
    signed: bool = True,
) -> Cells:
    """The cells that `table` lists and `keep` accepts, with any columns that `further` tables add.

    Unless `signed` is off, some table must give transmitters or signs.
    """
    ids, columns = _by_id(table, id_column)
    if keep:
        kept = keep(columns)
        ids, columns = ids[kept], {name: column.filter(kept) for name, column in columns.items()}
    for other in further:
        taken = {key(name) for name, each in columns.items() if each.values.null_count < ids.size}
        columns |= {name: each for name, each in _joined(other, ids).items() if key(name) not in taken}
    if signed and not {"transmitter", "sign"} & columns.keys():
        raise Error(
            f"{table.name} has no transmitters, so nothing says which cells excite and which inhibit. Add a "
            "column transmitter, or a column sign with 1, -1 or 0. Its columns: "
            f"{', '.join(table.header[:40])}."
        )
    blank = pa.nulls(ids.size, pa.string())
    found = {name: text(columns[name]) if name in columns else blank for name in ANNOTATIONS}
    found["side"] = _sides(columns, found["instance"], table.notes)
    if "transmitter" in columns:
        found["transmitter"] = _transmitters(columns["transmitter"])
    signs = _signs(found["transmitter"], columns.get("sign"))
    if "sign" in columns and (blanks := int(np.count_nonzero(~_filled(columns["sign"]) & (signs == 0)))):
        table.notes.append(f"{table.name}: cells that are mute for want of a sign: {blanks:,}.")
    ours = {*ANNOTATIONS, "id", "sign"}
    others = {name: _typed(each) for name, each in columns.items() if key(name) not in ours}
    if "sign" in columns:
        others[SOURCE] = pa.array(np.where(_filled(columns["sign"]), "sign", None), pa.string())
    return Cells(ids, signs, pa.table(found | others))


def as_frame(cells: Cells) -> pd.DataFrame:
    table = cells.annotations.add_column(0, "id", pa.array(cells.ids))
    table = table.add_column(1 + len(ANNOTATIONS), "sign", pa.array(cells.signs))
    # pandas would make floats of whole numbers with gaps, and round those that are ids.
    gaps = [name for name in table.column_names if table[name].type == pa.int64() and table[name].null_count]
    frame = table.to_pandas()
    for name in gaps:
        frame[name] = table[name].to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return frame


def _by_id(
    table: Table, id_column: int | None = None, only: np.ndarray | None = None
) -> tuple[np.ndarray, Columns]:
    """The table's ids in order, and its named columns in that order."""
    id_column = table.need(ID) if id_column is None else id_column
    places = {name: place for name, names in NAMES.items() if (place := table.find(names)) is not None}
    for place, name in enumerate(table.header):
        if key(name) and place != id_column and place not in places.values():
            places.setdefault(name, place)
            if places[name] != place:
                raise Error(f"{table.name} has two columns named {name}. Rename or remove one.")
    id_values, *values = table.whole([id_column, *places.values()])
    ids = numbers.ids(id_values)
    order = np.argsort(ids, kind="stable")
    if only is not None:
        order = order[np.isin(ids[order], only)]
    ids, rows = ids[order], id_values.rows[order]
    if (repeats := np.flatnonzero(ids[1:] == ids[:-1])).size:
        first = repeats[rows[repeats + 1].argmin()]
        remedy = f"If they were rounded: {numbers.ROUNDED}" if ids[first] >= 10**15 else ""
        cause = f", a duplicate of the id in row {rows[first]}. Give each cell one row. {remedy}"
        raise id_values.refusal(order[first + 1], cause.rstrip())
    return ids, {
        name: Column(each.table, each.name, each.values.take(order), rows)
        for name, each in zip(places, values, strict=True)
    }


def _joined(table: Table, ids: np.ndarray) -> Columns:
    """The table's columns with a row for each of `ids`, blank where it has none."""
    theirs, columns = _by_id(table, only=ids)
    if not theirs.size:
        raise Error(f"{table.name} names none of the neurons. Use files of one release.")
    places = pd.Index(theirs).get_indexer(ids)
    take = pa.array(places, mask=places < 0)
    return {
        name: Column(each.table, each.name, each.values.take(take), each.rows[places])
        for name, each in columns.items()
    }


def text(column: Column) -> pa.Array:
    """The values as trimmed text, and null where there is none."""
    try:
        values = pc.utf8_trim_whitespace(column.values.cast(pa.string()))
    except pa.ArrowException:
        raise column.refusal(
            0, ", which is not text. Give each cell one name, or rename the column."
        ) from None
    if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        values = _mapped(values, lambda each: unicodedata.normalize("NFC", each))
    # R and spreadsheets write these for a blank.
    return pc.if_else(pc.is_in(values, pa.array(["", "NA", "#N/A", "NaN"])), None, values)


def _filled(column: Column) -> np.ndarray:
    return text(column).is_valid().to_numpy(zero_copy_only=False)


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
        raise column.refusal(unknown[column.rows[unknown].argmin()], cause)
    return names


def _signs(transmitters: pa.Array, given: Column | None) -> np.ndarray:
    places = pc.index_in(transmitters, pa.array(SIGNS)).fill_null(list(SIGNS).index("unclear"))
    signs = np.array(list(SIGNS.values()), np.int8)[places.to_numpy()]
    if given is None:
        return signs
    filled = _filled(given)
    given = given.filter(filled)
    values, implied = numbers.integers(given), signs[filled]
    if (wrong := (values < -1) | (values > 1)).any():
        raise given.refusal(int(wrong.argmax()), ". A sign is 1, -1 or 0.")
    if (wrong := (implied != 0) & (implied != values)).any():
        cause = ", against the cell's transmitter. To use your own signs, rename or remove the transmitters."
        raise given.refusal(int(wrong.argmax()), cause)
    signs[filled] = values
    return signs


def _sides(columns: Columns, instances: pa.Array, notes: list[str]) -> pa.Array:
    """The first side that is known of side, somaSide, rootSide and the end of the instance."""
    by_key = {key(name): column for name, column in columns.items()}
    sides = []
    for column in (by_key[key(name)] for name in SIDE if key(name) in by_key):
        words = _mapped(text(column), _folded)
        if odd := sorted(set(words.unique().drop_null().to_pylist()) - SIDES.keys() - {"unknown"}):
            notes.append(
                f"{column.table}: {column.name} {_quoted(odd)} is not L, R or M, and counts as blank."
            )
        sides.append(_mapped(words, SIDES.get))
    endings = pc.utf8_slice_codeunits(instances, -2)
    return pc.coalesce(*sides, _mapped(endings, {"_L": "L", "_R": "R"}.get))


def _quoted(words: Sequence[str]) -> str:
    return " or ".join(repr(word[:40]) for word in words[:3])


def _typed(column: Column) -> pa.Array:
    """A further column. Text becomes numbers only where that cannot change an id or a label."""
    if not pa.types.is_string(column.values.type):
        return column.values
    values = text(column)
    for dtype, pattern in (
        (pa.int64(), r"^(0|-?[1-9][0-9]{0,17})$"),
        (pa.float64(), r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-][0-9]{1,2})?$"),
    ):
        if pc.all(pc.match_substring_regex(values, pattern)).as_py():
            return values.cast(dtype)
    return values
