"""Parquet and Feather files, read a batch at a time. Rows count from 1."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit.brain.connectome.io.table import BATCH_ROWS, Table
from bitforbit.core.errors import Error


class _BinaryTable(Table):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self._names = self._schema(file).names
        # pandas stores an unnamed index under such a name.
        super().__init__(
            str(path), ["" if each.startswith("__index_") else each.strip() for each in self._names]
        )

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self._path.open("rb") as file:  # Not mapped: its pages would count as our memory.
            try:
                yield file
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise Error(
                    f"{self._path} is truncated or damaged ({error}). Download or save it again."
                ) from error

    @abstractmethod
    def _schema(self, file: BinaryIO) -> pa.Schema: ...

    @abstractmethod
    def _records(self, file: BinaryIO, names: list[str]) -> Iterator[pa.RecordBatch]: ...

    def _batches(self, columns: Sequence[int]) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        names, row = [self._names[place] for place in columns], 1
        with self._opened() as file:
            for record in self._records(file, names):
                record = record.select(names)
                record.validate(full=True)
                for start in range(0, record.num_rows, BATCH_ROWS):
                    part = record.slice(start, BATCH_ROWS)
                    arrays, rows = part.columns, np.arange(row, row + part.num_rows)
                    row += part.num_rows
                    yield arrays, rows


class ParquetTable(_BinaryTable):
    def _schema(self, file: BinaryIO) -> pa.Schema:
        return pq.ParquetFile(file).schema_arrow

    def _records(self, file: BinaryIO, names: list[str]) -> Iterator[pa.RecordBatch]:
        parquet, done = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True), 0
        for record in parquet.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
            done += record.num_rows
            self.share_read = done / max(parquet.metadata.num_rows, done, 1)
            yield record


class FeatherTable(_BinaryTable):
    def _schema(self, file: BinaryIO) -> pa.Schema:
        return pa.ipc.open_file(file).schema

    def _records(self, file: BinaryIO, names: list[str]) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        for index in range(reader.num_record_batches):
            self.share_read = (index + 1) / reader.num_record_batches
            yield reader.get_batch(index)
