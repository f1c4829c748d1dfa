"""A run's results as tables that are written, read and compared a block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit.brain.results.run import Run
from bitforbit.core.progress import Progress

BLOCK_ROWS = 1 << 20
_KEYS = ("trial", "step", "id")  # Every table is sorted by those of these that it has.

Columns = Mapping[str, Any]
Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """One of the run's Parquet files."""

    name: str  # also that of its digest
    schema: pa.Schema
    rows: int
    pieces: Callable[[], Iterable[Columns]]

    @property
    def file(self) -> str:
        return f"{self.name}.parquet"

    def blocks(self, verb: str, progress: Progress) -> Iterator[pa.Table]:
        names, done = self.schema.names, 0
        tables = (pa.table([np.asarray(piece[name]) for name in names], names) for piece in self.pieces())
        for block in _in_equal_blocks(tables):
            progress(f"{verb} {self.name}", done, self.rows)
            done += block.num_rows
            yield block

    def write(self, folder: Path, progress: Progress) -> None:
        with (
            (folder / self.file).open("wb") as file,
            pq.ParquetWriter(file, self.schema, compression="zstd") as writer,
        ):
            for block in self.blocks("Writing", progress):
                writer.write_table(block)

    def stored(self, folder: Path) -> Iterator[pa.Table]:
        """The blocks of this table's file. Raises OSError, ValueError or an Arrow exception."""
        with (folder / self.file).open("rb") as file:
            parquet = pq.ParquetFile(file, pre_buffer=False)
            if not all(field in list(parquet.schema_arrow) for field in self.schema):
                raise ValueError("it lacks a column, or has one of another type")
            batches = parquet.iter_batches(BLOCK_ROWS, columns=self.schema.names, use_threads=False)
            for block in _in_equal_blocks(pa.table(batch) for batch in batches):
                if any(column.null_count for column in block.columns):
                    raise ValueError("it has blank values")
                yield block


def tables_of(run: Run) -> dict[str, Table]:
    """What the run recorded, by name."""
    request, real = run.request, pa.from_numpy_dtype(run.request.neuron.equations.dtype)
    trial, step, cell = ((name, pa.int64()) for name in _KEYS)
    timed = [trial, step, cell, ("time_ms", pa.float64())]
    tables = []
    if isinstance(request.record, np.ndarray) or request.record == "spikes":
        tables.append(Table("spikes", pa.schema(timed), int(recorded(run)["spikes"].sum()), run.iter_spikes))
    schema = pa.schema([trial, cell, ("spikes", pa.int64())])
    tables.append(Table("counts", schema, run._counts.shape[1], lambda: [run._count_table()]))
    if request.traces is not None:
        ids, schema = request.traces, pa.schema([*timed, *((name, real) for name in request.trace_columns)])
        tables.append(
            Table(
                "traces",
                schema,
                request.trials * len(request.traced_steps) * ids.size,
                lambda: _traces(run, ids),
            )
        )
    if request.final_state:
        schema = pa.schema([trial, cell, *((name, real) for name in request.state_columns)])
        tables.append(Table("state", schema, request.trials * run.connectome.n_neurons, lambda: _states(run)))
    return {table.name: table for table in tables}


def recorded(run: Run) -> Any:
    """The rows of `run.counts` whose spikes were recorded."""
    counts, record = run._count_table(), run.request.record
    if isinstance(record, np.ndarray):
        return counts[counts["id"].isin(record)]
    return counts if record == "spikes" else counts[:0]


def voltages(run: Run) -> Iterator[np.ndarray]:
    """Each trial's first traced variable as [step, cell]. `run.traces` would take nine times the memory."""
    return (trial[0] for batch in run._batches for trial in batch.traces)


def _traces(run: Run, ids: np.ndarray) -> Iterator[Columns]:
    steps = np.array(run.request.traced_steps)
    for trial, traces in enumerate(trial for batch in run._batches for trial in batch.traces):
        for first in range(0, traces[0].size, BLOCK_ROWS):
            step, position = np.divmod(np.arange(first, min(first + BLOCK_ROWS, traces[0].size)), ids.size)
            values = dict(zip(run.request.trace_columns, traces[:, step, position], strict=True))
            yield run._timed(np.full(step.size, trial), steps[step], ids[position], **values)


def _states(run: Run) -> Iterator[Columns]:
    ids, columns = run.connectome.ids, run.request.state_columns
    for trial, state in enumerate(state for states in run._final_states() for state in states):
        yield {"trial": np.full(ids.size, trial), "id": ids, **dict(zip(columns, state, strict=True))}


def _in_equal_blocks(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in blocks of one size, so that no file depends on how a device cut up the run."""
    pending, rows = [], 0
    for table in tables:
        pending.append(table)
        rows += table.num_rows
        while rows >= BLOCK_ROWS:
            joined = pa.concat_tables(pending)
            yield joined[:BLOCK_ROWS].combine_chunks()
            pending, rows = [joined[BLOCK_ROWS:]], rows - BLOCK_ROWS
    if rows:
        yield pa.concat_tables(pending).combine_chunks()


def first_difference(
    one: Iterable[pa.Table], other: Iterable[pa.Table]
) -> tuple[Row | None, Row | None] | None:
    """The earliest row on which two tables' blocks disagree, as each has it: None where one lacks it."""
    for left, right in zip_longest(one, other):
        position = 0 if left is None or right is None else _equal_rows(left, right)
        a, b = _row(left, position), _row(right, position)
        if a and b and _key(a) != _key(b):
            return (a, None) if _key(a) < _key(b) else (None, b)
        if a or b:
            return a, b
    return None


def _row(block: pa.Table | None, position: int) -> Row | None:
    return (
        None if block is None or position == block.num_rows else block[position : position + 1].to_pylist()[0]
    )


def _key(row: Row) -> list[int]:
    return [row[name] for name in _KEYS if name in row]


def _equal_rows(left: pa.Table, right: pa.Table) -> int:
    """How many rows, from the top, hold the same bits. `time_ms` follows from the step, so it is skipped."""
    rows = min(left.num_rows, right.num_rows)
    for name in set(left.column_names) - {"time_ms"}:
        a, b = left[name].to_numpy()[:rows], right[name].to_numpy()[:rows]
        differs = a != b
        if a.dtype.kind == "f":  # Devices differ in the sign and payload of a NaN.
            differs = (differs | (np.signbit(a) != np.signbit(b))) & ~(np.isnan(a) & np.isnan(b))
        if differs.any():
            rows = int(differs.argmax())
    return rows
