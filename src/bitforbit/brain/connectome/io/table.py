"""What every table offers, whether it is a text file, a binary file or a data frame."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bitforbit.core.errors import Error

BATCH_ROWS = 1 << 18


def key(name: str) -> str:
    """A column's name without case, spaces or punctuation, so that "Root ID" finds root_id."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


@dataclass(frozen=True)
class Column:
    """Some values of one column, which know where they came from."""

    table: str
    name: str
    values: pa.Array
    rows: np.ndarray

    def refusal(self, index: int, cause: str) -> Error:
        value = self.values[index].as_py()
        shown = "blank" if value is None else repr(value)[:80]
        return Error(f"{self.table}, row {self.rows[index]}: {self.name or 'id'} is {shown}{cause}")

    def filter(self, keep: np.ndarray) -> "Column":
        return Column(self.table, self.name, self.values.filter(pa.array(keep)), self.rows[keep])


class Table(ABC):
    def __init__(self, name: str, header: Sequence[str]) -> None:
        self.name = name  # for messages
        self.header = list(header)
        self.notes: list[str] = []  # what a reader did that the user should know
        self.share_read = 0.0

    @abstractmethod
    def _batches(self, columns: Sequence[int]) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        """The values of the chosen columns, and the number that the user knows each row by."""

    def batches(self, columns: Sequence[int]) -> Iterator[list[Column]]:
        for arrays, rows in self._batches(columns):
            batch = [
                Column(self.name, self.header[index], _decoded(array), rows)
                for index, array in zip(columns, arrays, strict=True)
            ]
            if len(batch) > 1 and all(column.values.null_count for column in batch):
                filled = np.any([np.asarray(column.values.is_valid()) for column in batch], axis=0)
                batch = [column.filter(filled) for column in batch]
            yield batch

    def whole(self, columns: Sequence[int]) -> list[Column]:
        parts = [batch for batch in self.batches(columns) if batch[0].rows.size]
        if not parts:
            raise Error(f"{self.name} has no rows. Check that it was saved or downloaded in full.")
        rows = np.concatenate([batch[0].rows for batch in parts])
        return [
            Column(self.name, pieces[0].name, pa.concat_arrays([each.values for each in pieces]), rows)
            for pieces in zip(*parts, strict=True)
        ]

    def find(self, names: Sequence[str]) -> int | None:
        """The place of the column that has the earliest of these names."""
        for name in names:
            places = [index for index, each in enumerate(self.header) if key(each) == key(name)]
            if len(places) > 1:
                raise Error(f"{self.name} has {len(places)} columns named {name}. Remove all but one.")
            if places:
                return places[0]
        return None

    def need(self, names: Sequence[str]) -> int:
        if (place := self.find(names)) is None:
            raise Error(
                f"{self.name} has no column {names[0]}. Add one named {' or '.join(names[:4])}. "
                f"Its columns: {', '.join(self.header[:40]) or 'none'}."
            )
        return place


def _decoded(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array.cast(pa.string()) if array.type in (pa.large_string(), pa.string_view()) else array


class FrameTable(Table):
    """A table in memory. Its rows count from 0, as `iloc` does."""

    def __init__(self, frame: Any, name: str) -> None:
        if isinstance(frame, pd.DataFrame):
            named = [level for level in frame.index.names if level is not None and level not in frame.columns]
            columns = list((frame.reset_index(named) if named else frame).items())
        elif isinstance(frame, Mapping):
            columns = list(frame.items())
        elif hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, pd.Series):
            table = pa.table(frame)
            columns = list(zip(table.column_names, table.columns, strict=True))
        else:
            raise Error(f"{name} is a {type(frame).__name__}. Give a data frame or a dict of columns.")
        super().__init__(name, [str(label).strip() for label, _ in columns])
        self._arrays = [self._array(label, values) for label, values in columns]
        if len({len(array) for array in self._arrays}) > 1:
            raise Error(f"The columns of {name} differ in length. Give each a value for every row.")
        self.rows = len(self._arrays[0]) if columns else 0

    def _array(self, label: Any, values: Any) -> pa.Array:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise Error(f"Column {label} of {self.name} is {values!r}. Give a value for every row.")
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Mixed types: as text, each is judged on its own.
            return pa.array([None if pd.isna(each) is True else str(each) for each in values], pa.string())

    def _batches(self, columns: Sequence[int]) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        for start in range(0, self.rows, BATCH_ROWS):
            stop = min(start + BATCH_ROWS, self.rows)
            self.share_read = stop / self.rows
            yield [self._arrays[index][start:stop] for index in columns], np.arange(start, stop)
