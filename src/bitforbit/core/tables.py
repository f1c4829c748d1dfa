"""Users' tables behind one interface, whether they are text, Parquet, Feather or data frames."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit.core.delimited import SAVE_AGAIN, SEPARATORS, Batch, TextFile, check_expansion, split
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable

BATCH_ROWS = 1 << 18
_UNSUPPORTED = {
    b"PK\x03\x04": "a workbook or a zip archive. Unpack an archive; save a sheet as CSV, with ids as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV, with ids as text",
    b"FEA1": "Feather version 1. Save it again as Feather version 2, or as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream. Save it as a Feather file, or as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
Header = tuple[int, str, list[str]]  # its row, the separator, and the columns' names


def key(name: str) -> str:
    """A column's name without case, spaces or punctuation, so that "Root ID" finds root_id."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


@dataclass(frozen=True)
class Column:
    """Some values of one column, with the table and the rows that they came from."""

    table: str
    name: str
    values: pa.Array
    rows: np.ndarray
    separator: str | None = None  # of its table, if that is text

    def error(self, index: int, cause: str) -> Error:
        """An error that names the value at `index` by table, row and column, and goes on with `cause`."""
        value = self.values[index].as_py()
        shown = "blank" if value is None else repr(value)[:80]
        return Error(f"{self.table}, row {self.rows[index]}: {self.name or 'id'} is {shown}{cause}")

    def filter(self, keep: np.ndarray) -> "Column":
        return replace(self, values=self.values.filter(pa.array(keep)), rows=self.rows[keep])

    def take(self, indices: np.ndarray) -> "Column":
        """The values at `indices`, with a blank for each that is negative."""
        values = self.values.take(pa.array(indices, mask=indices < 0))
        return replace(self, values=values, rows=self.rows[indices])


class Table(ABC):
    """A header, and rows that are read a batch at a time.

    Attributes:
        name: What errors call it.
        file_name: What notes call it. They reach reports, so it holds no folder.
        notes: What reading it showed that the user should know.
        share_read: How much of it has been read, from 0 to 1.
        separator: What separates the values, if it is text.
    """

    separator: str | None = None

    def __init__(self, name: str | Path, header: Sequence[str]) -> None:
        self.name, self.file_name = str(name), name.name if isinstance(name, Path) else name
        self.notes: list[str] = []
        self.share_read = 0.0
        self.rename(header)

    def rename(self, header: Sequence[str]) -> None:
        self.header = list(header)
        self.keys = [key(name) for name in header]

    def note(self, text: str) -> None:
        if (note := f"{self.file_name}: {text}") not in self.notes:
            self.notes.append(note)

    @abstractmethod
    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]: ...

    def batches(self, columns: Sequence[int]) -> Iterator[list[Column]]:
        """The chosen columns, without the rows that are blank in several of them and filled in none."""
        for arrays, rows in self._batches(columns):
            batch = [
                Column(self.name, self.header[index], _decoded(array), rows, self.separator)
                for index, array in zip(columns, arrays, strict=True)
            ]
            if len(batch) > 1 and all(column.values.null_count for column in batch):
                filled = np.any([np.asarray(column.values.is_valid()) for column in batch], axis=0)
                batch = [column.filter(filled) for column in batch]
            if batch[0].rows.size:
                yield batch

    def whole(self, columns: Sequence[int]) -> list[Column]:
        """All batches as one. A table without rows is an error."""
        if not (batches := list(self.batches(columns))):
            raise Error(f"{self.name} has no rows. Check that it was saved or downloaded in full.")
        rows = np.concatenate([batch[0].rows for batch in batches])
        return [
            replace(parts[0], values=pa.concat_arrays([part.values for part in parts]), rows=rows)
            for parts in zip(*batches, strict=True)
        ]

    def find(self, names: Sequence[str]) -> int | None:
        """The index of the column that has the earliest of these names."""
        for name in names:
            if (count := self.keys.count(key(name))) > 1:
                raise Error(f"{self.name} has {count} columns named {name}. Remove all but one.")
            if count:
                return self.keys.index(key(name))
        return None

    def need(self, names: Sequence[str]) -> int:
        """As `find`, but a table without such a column is an error."""
        if (index := self.find(names)) is None:
            raise Error(
                f"{self.name} has no column {names[0]}. Add one named {' or '.join(names[:4])}. "
                f"Its columns: {', '.join(self.header[:40]) or 'none'}."
            )
        return index


def _decoded(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array.cast(pa.string()) if array.type in (pa.large_string(), pa.string_view()) else array


def kind_of(path: Path) -> str:
    """Whether a file is text, parquet or feather, by its bytes and whatever its name says."""
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is not a regular file. Name a table on disk.")
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise unreadable(path, error) from error
    for mark, what in _UNSUPPORTED.items():
        if start.startswith(mark):
            raise Error(f"{path} is {what}.")
    return "parquet" if start.startswith(b"PAR1") else "feather" if start.startswith(b"ARROW1") else "text"


def open_table(path: Path, find_header: Callable[[list[str]], Header]) -> Table:
    """Opens a table's file. If it is text, `find_header` is given its first lines."""
    kind = kind_of(path)
    return _TextTable(path, find_header) if kind == "text" else _ArrowTable(path, kind == "parquet")


def header_by_names(path: Path, is_known: Callable[[str], bool], remedy: str, lines: list[str]) -> Header:
    """The line with the most names that `is_known` accepts."""
    candidates: list[tuple[tuple[int, ...], Header]] = []
    for separator in SEPARATORS:
        if separator == " " and any(score[0] > 1 for score, _ in candidates):
            break  # The words of a title can be names of columns too.
        # So can those of a value, below a line that heads a table.
        heads = [found[0] for _, found in candidates if separator == " " and _heads_rows(found, lines)]
        for row, line in enumerate(lines[: min(heads, default=None)], 1):
            names = split(line.lstrip("# "), separator)
            if known := len({key(name) for name in set(names) if is_known(name[:100])}):
                score = known, not line.startswith("#"), separator != " ", len(names), -row
                candidates.append((score, (row, separator, names)))
    if not candidates:
        first = next(filter(str.strip, lines)).strip()[:60]
        raise Error(f"{path} has no header that names its columns; it starts with {first!r}. {remedy}")
    row, separator, names = max(candidates)[1]
    for above, line in enumerate(lines[: row - 1], 1):
        first, *rest = split(line, separator) or [""]
        fills_header = len(rest) + 1 == len(names) and all(rest[:1])
        if first.isdecimal() and (fills_header or len(first) > 4):  # A year alone is a title.
            raise Error(f"{path}, row {above}: data stands above the header in row {row}. Move it down.")
    # R's write.table numbers the rows, in quotes, and gives that column no name.
    below = [(line, split(line, separator)) for line in lines[row:] if line.strip()]
    if below and all(
        line[0] == '"' and v[0].isdecimal() and len(v) == len(names) + 1 and v[-1] for line, v in below
    ):
        names = ["", *names]
    return row, separator, names


def _heads_rows(header: Header, lines: list[str]) -> bool:
    """Whether it has several columns, and the line below it has as many."""
    row, separator, names = header
    return len(names) > 1 and any(len(split(line, separator)) == len(names) for line in lines[row : row + 1])


class _TextTable(Table):
    separator: str

    def __init__(self, path: Path, find_header: Callable[[list[str]], Header]) -> None:
        self._file = TextFile(path)
        self._header_row, self.separator, names = find_header(self._file.head())
        super().__init__(path, names)

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        named = max((width for width, name in enumerate(self.header, 1) if name), default=0)
        for batch in self._file.batches(self.separator, self._header_row, columns, len(self.header), named):
            self.share_read = self._file.share_read
            yield batch
        for note in self._file.notes:
            self.note(note)


class _ArrowTable(Table):
    """A Parquet or Feather file. Its rows count from 1."""

    def __init__(self, path: Path, is_parquet: bool) -> None:
        self._path, self._is_parquet = path, is_parquet
        with self._opened() as file:
            self._names = (pq.read_schema(file) if is_parquet else pa.ipc.open_file(file).schema).names
        # pandas stores an unnamed index under such a name.
        super().__init__(path, ["" if name.startswith("__index_") else name.strip() for name in self._names])

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self._path.open("rb") as file:  # Not mapped: its pages would count as our memory.
            try:
                yield file
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise Error(f"{self._path} is truncated or damaged ({error}). {SAVE_AGAIN}") from error

    def _records(self, file: BinaryIO, names: list[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        """Each with the share of the file that has then been read."""
        if self._is_parquet:
            parquet, done = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True), 0
            for record in parquet.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
                done += record.num_rows
                yield record, done / max(parquet.metadata.num_rows, done, 1)
        else:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), (index + 1) / reader.num_record_batches

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        names, size = [self._names[column] for column in columns], self._path.stat().st_size
        row, unpacked = 1, 0
        with self._opened() as file:
            for record, share_read in self._records(file, names):
                self.share_read = share_read
                unpacked += max(record.nbytes, 8 * record.num_rows * len(names))
                check_expansion(self.name, unpacked, size * self.share_read)
                record = record.select(names)
                record.validate(full=True)
                for start in range(0, record.num_rows, BATCH_ROWS):
                    part = record.slice(start, BATCH_ROWS)
                    yield part.columns, np.arange(row, row + part.num_rows)
                    row += part.num_rows


class FrameTable(Table):
    """A table in memory. Its rows count from 0, as `iloc` does, unless `rows` numbers them."""

    def __init__(self, frame: Any, name: str | Path, rows: np.ndarray | None = None) -> None:
        if isinstance(frame, pd.DataFrame):
            named = [level for level in frame.index.names if level is not None and level not in frame.columns]
            columns = [*((name, frame.index.get_level_values(name)) for name in named), *frame.items()]
        elif isinstance(frame, Mapping):
            columns = list(frame.items())
        elif hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, pd.Series):
            table = pa.table(frame)
            columns = list(zip(table.column_names, table.columns, strict=True))
        else:
            raise Error(f"{name} is a {type(frame).__name__}. Give a data frame or a dict of columns.")
        super().__init__(name, [str(label).strip() for label, _ in columns])
        self._arrays, self._rows = [self._array(label, values) for label, values in columns], rows
        if len({len(array) for array in self._arrays}) > 1:
            raise Error(f"The columns of {name} differ in length. Give each a value for every row.")

    def _array(self, label: Any, values: Any) -> pa.Array:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise Error(f"Column {label} of {self.name} is {values!r}. Give a value for every row.")
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # Mixed types: as text, each is judged on its own.
            return pa.array([None if pd.isna(value) is True else str(value) for value in values], pa.string())

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        size = len(self._arrays[0])
        for start in range(0, size, BATCH_ROWS):
            stop = min(start + BATCH_ROWS, size)
            self.share_read = stop / size
            rows = np.arange(start, stop) if self._rows is None else self._rows[start:stop]
            yield [self._arrays[column][start:stop] for column in columns], rows
