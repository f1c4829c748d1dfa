"""Tells which cell a row means, by its id or by its name."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome.io import headers
from bitforbit.core import numbers
from bitforbit.core.tables import Column, Table

UNKNOWN, NOT_A_NEURON = -1, -2
_SAMPLE = 1000


def text(column: Column) -> pa.Array:
    """The values as trimmed text, and null where there is none."""
    try:
        values = pc.utf8_trim_whitespace(column.values.cast(pa.string()))
    except pa.ArrowException:
        raise column.error(0, ", which is not text. Give each cell one name, or rename the column.") from None
    if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        values = pa.array(pd.Series(values.to_pylist(), dtype=object).str.normalize("NFC"), pa.string())
    # R and spreadsheets write these for a blank.
    return pc.if_else(pc.is_in(values, pa.array(["", "NA", "#N/A", "NaN"])), None, values)


def holds_names(column: Column) -> bool:
    """Whether most values are words. Among numbers, a word is a mistake that reading them will report."""
    if not pa.types.is_string(column.values.type):
        return False
    sample = pc.utf8_trim_whitespace(column.values[:_SAMPLE].drop_null())
    words = np.asarray(pc.match_substring_regex(sample, r"^[^#]*\pL")) & ~numbers.are_numbers(sample)
    return 2 * int(words.sum()) > len(sample)


def names_in(column: Column) -> pa.Array:
    if (names := text(column)).null_count:
        raise column.error(pc.index(names.is_null(), True).as_py(), ". Fill it in, or remove the row.")
    return names


def id_column(table: Table, known: pa.Array | None) -> int:
    """The column that identifies cells. Of several, the one with most of the `known` ids or names.

    CAVE's `id` is only a row key, and BANC's tables have the ids of several releases.
    """
    candidates = headers.id_columns(table) or [table.need(headers.ID)]
    if len(candidates) == 1 or known is None:
        return next((place for place in candidates if table.keys[place] == "ptrootid"), candidates[0])
    hits = [pc.is_in(text(column), known.cast(pa.string())).true_count for column in table.whole(candidates)]
    return candidates[hits.index(max(hits))]


class CellIndex:
    """Finds cells' indices.

    Args:
        ids: Ascending.
        annotations: Its column `name`, if that tells the cells apart, is looked up for words.
        by_name: Whether we made the ids up, so that a number in the user's tables is a name too.
        non_neurons: The ids of glia and the like that the table of neurons listed.
    """

    def __init__(
        self,
        ids: np.ndarray,
        annotations: pa.Table,
        by_name: bool = False,
        non_neurons: np.ndarray | None = None,
    ) -> None:
        self.ids, self._index, self._by_name, self._non_neurons = ids, pd.Index(ids), by_name, non_neurons
        names = annotations["name"].combine_chunks() if "name" in annotations.column_names else pa.nulls(0)
        usable = pa.types.is_string(names.type) and len(names.drop_null().unique()) == len(names.drop_null())
        self.names = names if usable or by_name else None

    def column_in(self, table: Table) -> int:
        """The column that identifies these cells. Ids that the names contradict are another numbering."""
        known = self.names if self._by_name and self.names is not None else pa.array(self.ids)
        place, name = id_column(table, known), table.find(headers.NAME)
        if self.names is None or name is None or name == place:
            return place
        ids, names = table.whole([place, name])
        by_id = pc.index_in(text(ids), known.cast(pa.string()))
        by_name = pc.index_in(text(names), self.names, skip_nulls=True)
        made_up = self.ids[0] == 1 and self.ids[-1] == self.ids.size
        if not made_up and (row := pc.index(pc.not_equal(by_name, by_id), True).as_py()) >= 0:
            raise names.error(row, f", but its {ids.name} is another cell's. Remove one of the columns.")
        return name if pc.not_equal(by_name, by_id.fill_null(UNKNOWN)).true_count else place

    def by_name(self, column: Column) -> bool:
        return self.names is not None and (self._by_name or holds_names(column))

    def find(self, column: Column) -> np.ndarray:
        """The index of each row's cell; or `UNKNOWN` or `NOT_A_NEURON`, which are negative."""
        if self.by_name(column):
            found = pc.index_in(names := names_in(column), self.names)
            if found.null_count:
                self._check_spelling(column, names, found)
            return found.fill_null(UNKNOWN).to_numpy()
        indices = self._index.get_indexer(ids := numbers.ids(column))
        if self._non_neurons is not None:
            indices[np.isin(ids, self._non_neurons)] = NOT_A_NEURON
        return indices

    def _check_spelling(self, column: Column, names: pa.Array, found: pa.Array) -> None:
        """Rows of other cells are passed over, and so would be those of VA01 where the neurons have VA1."""
        unnamed = pc.filter(self.names, pc.invert(pc.is_in(self.names, names))).drop_null()
        alike = pc.index_in(loosely(names), loosely(unnamed))
        if (row := pc.index(pc.and_(found.is_null(), alike.is_valid()), True).as_py()) >= 0:
            raise column.error(
                row, f", and the neurons have {unnamed[alike[row].as_py()]}. Spell them alike."
            )


def loosely(names: pa.Array) -> pa.Array:
    """Without case, punctuation or leading zeros."""
    words = pc.replace_substring_regex(pc.utf8_lower(names), r"(\D)0+(\d)", r"\1\2")
    return pc.replace_substring_regex(words, r"[-_. ](\D)|(\D)[-_. ]", r"\1\2")
