"""Adjacency matrices, labelled or bare, as tables of edges. A row is a presynaptic cell."""

import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome.io import headers
from bitforbit.brain.connectome.io.identities import id_column, loosely, text
from bitforbit.core import numbers, tables
from bitforbit.core.delimited import SEPARATORS, check_expansion, split
from bitforbit.core.errors import Error
from bitforbit.core.tables import Column, FrameTable, Table, key

MAX_CELLS = 1 << 24
_MARGINS = {"total", "totals", "grandtotal", "sum", "all"}  # what spreadsheets and pivot tables add


@dataclass(frozen=True)
class LabelledMatrix:
    table: Table
    label_column: int

    def tables(self, neurons: Table | None) -> tuple[Table, Table]:
        """The neurons, which are the labels unless a table is given, and the edges."""
        table = self.table
        places = [place for place, name in enumerate(table.header) if name and place != self.label_column]
        down, parts = [], []
        for labels, *columns in table.batches([self.label_column, *places]):
            if len({column.values.type for column in columns}) > 1:
                columns = [Column(table.name, "", text(column), labels.rows) for column in columns]
            values = pa.concat_arrays([column.values for column in columns])
            filled = np.flatnonzero(values.is_valid())
            rows = labels.rows[filled % labels.rows.size]
            weights = numbers.integers(Column(table.name, "a count", values.drop_null(), rows))
            post, pre = np.divmod(filled[nonzero := weights != 0], labels.rows.size)
            down.append(text(labels))
            parts.append((down[-1].take(pre), pa.array(post), pa.array(weights[nonzero]), rows[nonzero]))
        row_labels = pa.concat_arrays(down).to_pylist()
        spellings = _spellings(row_labels)
        header = [unicodedata.normalize("NFC", table.header[place]) for place in places]
        across = pa.array([spellings.get(label, label) for label in header])
        _check_labels(table, row_labels, across.to_pylist())
        transposed = _names_end(table.header[self.label_column], headers.POST)
        table.note(f"its rows were read as the {'post' if transposed else 'pre'}synaptic cells.")
        *arrays, row_numbers = zip(*parts, strict=True)
        names = ["post", "pre", "weight"] if transposed else ["pre", "post", "weight"]
        frame = dict(zip(names, map(pa.chunked_array, arrays), strict=True))
        frame[names[1]] = across.take(frame[names[1]])
        edges = FrameTable(frame, table.name, np.concatenate(row_numbers))
        edges.file_name, edges.notes = table.file_name, table.notes
        return neurons or FrameTable({"id": pa.concat_arrays([*down, across]).unique()}, table.name), edges


def _spellings(labels: Iterable[str | None]) -> dict[str, str]:
    """Rows' labels by how a header may spell them: R makes Ser.h1 of Ser-h1, and X10 of 10."""
    exact = {label: label for label in labels if label}
    return {"X" * (not label[0].isalpha()) + re.sub(r"\W", ".", label): label for label in exact} | exact


def _names_end(axis: object, names: Sequence[str]) -> bool:
    """Whether an axis is named as one end of an edge. In a corner such as "to/from", the rows come first."""
    word = key(re.split(r"[/\\]", str(axis))[0])
    return word in map(key, names) or word.startswith(tuple(names[:2])) or word.endswith(names[0])


def _check_labels(table: Table, down: list[str], across: list[str]) -> None:
    for label, count in [*Counter(down).items(), *Counter(across).items()]:
        if count > 1 or label is None:
            raise Error(f"{table.name} has the label {label} twice, or a blank one. Give each cell its own.")
        if key(label) in _MARGINS:
            raise Error(f"{table.name} has the sums {label!r} among its cells. Remove them.")
    rows, columns = (pa.array(sorted({*a} - {*b}), pa.string()) for a, b in ((down, across), (across, down)))
    for row, alike in zip(rows, pc.index_in(loosely(rows), loosely(columns)).to_pylist(), strict=True):
        if alike is not None:
            raise Error(f"{table.name} has a row {row} and a column {columns[alike]}. Spell them alike.")
    if one_sided := sorted(set(down) ^ set(across)):
        table.note(
            f"cells with only a row or only a column: {len(one_sided):,}, such as {one_sided[0][:40]}."
        )


@dataclass(frozen=True)
class BareMatrix:
    matrix: Any  # SciPy's or NumPy's
    name: str | Path

    def tables(self, neurons: Table | None) -> tuple[Table, Table]:
        """The neurons and the edges. The matrix's rows are those of `neurons`, or else the ids from 0."""
        from scipy import sparse

        shape = self.matrix.shape
        if (
            len(shape) != 2
            or not 0 < shape[0] == shape[1] <= MAX_CELLS
            or self.matrix.dtype.kind not in "biuf"
        ):
            raise Error(
                f"{self.name} holds {self.matrix.dtype} of the shape {shape}. Give a square matrix of "
                f"synapse counts, of at most {MAX_CELLS:,} cells."
            )
        neurons = neurons or FrameTable({"id": np.arange(shape[0])}, self.name)
        labels = neurons.whole([id_column(neurons, None)])[0].values
        if len(labels) != shape[0]:
            raise Error(
                f"{self.name} has {shape[0]:,} rows and {neurons.name} has {len(labels):,}. List the "
                "matrix's cells, in its order."
            )
        entries = sparse.coo_array(self.matrix)
        weights = entries.data.astype(np.int8) if entries.dtype == bool else entries.data
        columns = {"pre": labels.take(entries.row), "post": labels.take(entries.col), "weight": weights}
        return neurons, FrameTable(columns, self.name, entries.row)


Edges = Table | LabelledMatrix | BareMatrix


def open_edges(path: Path) -> Edges:
    """The edges in a file, or whatever table it holds."""
    if path.suffix.lower() == ".npz":
        return BareMatrix(_load_npz(path), path)
    with suppress(Error):
        if headers.lists_edges(table := headers.open_table(path)):
            return table
    with suppress(Error):  # If it is no matrix, its faults as a table of edges are what matters.
        if matrix := _as_matrix(tables.open_table(path, _widest_line)):
            return matrix
    return headers.open_table(path)


def edges_in_memory(edges: Any, name: str) -> Edges:
    if hasattr(edges, "tocoo") or (isinstance(edges, np.ndarray) and edges.ndim == 2):
        return BareMatrix(edges, name)
    table = FrameTable(edges, name)
    if isinstance(edges, pd.DataFrame) and not headers.lists_edges(table):
        labels = edges.index.set_names([None] * edges.index.nlevels).to_frame(index=False)
        by_index = FrameTable(
            pd.concat([labels.add_prefix("level_"), edges.reset_index(drop=True)], axis=1), name
        )
        if _names_end(edges.index.name, headers.POST) or _names_end(edges.columns.name, headers.PRE):
            by_index.rename(["post", *by_index.header[1:]])
        return _as_matrix(by_index) or _as_matrix(table) or table
    return table


def _as_matrix(table: Table) -> LabelledMatrix | None:
    """A table is a matrix if many of its columns are named as its rows are labelled."""
    # pandas stores the labels of a Parquet file last.
    for place in (0, len(table.header) - 1) if len(table.header) > 1 else ():
        batch, corner = next(table.batches([place]), None), table.header[place]
        labels = set(text(batch[0]).drop_null().to_pylist()) if batch else set()
        if corner in labels or re.fullmatch(numbers.NUMBER, corner):  # It is a row of data, and no header.
            continue
        if 3 * len(_spellings(labels).keys() & table.header) >= max(
            min(len(labels), len(table.header) - 1), 1
        ):
            return LabelledMatrix(table, place)
    return None


def _widest_line(lines: list[str]) -> tables.Header:
    """A matrix's header has no known names. It is the first line that is about as full as the fullest."""
    last = next(filter(str.strip, reversed(lines)))
    separator = next((separator for separator in SEPARATORS if separator in last.strip()), ",")
    rows = [split(line, separator) for line in lines]
    filled = [sum(map(bool, values)) for values in rows]
    row = next(row for row, count in enumerate(filled) if count >= max(max(filled) - 1, min(max(filled), 2)))
    # R leaves out the corner above the rows' labels.
    corner = [""] if len(rows[row]) == len(split(last, separator)) - 1 else []
    return row + 1, separator, corner + rows[row]


def _load_npz(path: Path) -> Any:
    from scipy import sparse

    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        matrix = sparse.load_npz(path)  # It unpickles nothing.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except Error:
        raise
    except Exception as error:  # zipfile, NumPy and SciPy each have several.
        raise Error(f"{path} is no sparse matrix ({error}). Save it with scipy.sparse.save_npz.") from error
    return matrix
