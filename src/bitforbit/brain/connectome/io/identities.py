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
        return candidates[0]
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

    @property
    def known(self) -> pa.Array:
        """What the user's tables call the cells."""
        return self.names if self._by_name else pa.array(self.ids)

    def by_name(self, column: Column) -> bool:
        return self.names is not None and (self._by_name or holds_names(column))

    def find(self, column: Column) -> np.ndarray:
        """The index of each row's cell; or `UNKNOWN` or `NOT_A_NEURON`, which are negative."""
        if self.by_name(column):
            return pc.index_in(names_in(column), self.names).fill_null(UNKNOWN).to_numpy()
        indices = self._index.get_indexer(ids := numbers.ids(column))
        if self._non_neurons is not None:
            indices[np.isin(ids, self._non_neurons)] = NOT_A_NEURON
        return indices
