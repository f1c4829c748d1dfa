"""Stimuli and lists of cells from users' tables."""

import copy
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.io import headers
from bitforbit.brain.connectome.io.neurons import Columns
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.stimuli import Events, Poisson
from bitforbit.core import numbers, tables
from bitforbit.core.delimited import TextFile
from bitforbit.core.errors import Error
from bitforbit.core.tables import Column, Table, key

MAX_LISTED_CELLS = 1 << 21
_NAMES = {
    "id": headers.ID,
    "hz": ("hz", "rate_hz", "rate", "frequency_hz"),
    "step": ("step", "steps"),
    "time": ("time_ms", "t_ms"),
    "start": ("start_ms",),
    "stop": ("stop_ms", "end_ms"),
    "trial": ("trial",),
}
_CELL_KEYS = {key(name) for name in (*headers.ID, *headers.NAME)}
_KNOWN = _CELL_KEYS | {key(name) for names in _NAMES.values() for name in names}
# Passing over a column of such a name would give another stimulus than the user meant.
_STIMULUS = re.compile(
    r"(t|ts|tms|ms|from|to|mv)$|time|step|start|stop|end|onset|offset|duration|trial"
    r"|begin|delay|pulse|period|duty"
)
_UNIT = re.compile(r"(?i)[\W_](ms|mv)\W*$")
_COMMENT = re.compile(r"(?m)(^|[ \t])#.*")
_WORD = re.compile(r"""[^\s,;|"'\[\]]+""")
_LISTED_ID = re.compile(r"0|[1-9][0-9]*(\.[0-9]+([eE]\+?[0-9]+)?)?")
_LONG_ID = 9  # digits, more than any rate or time has


class Reader:
    """Reads the tables of one run.

    Attributes:
        notes: What the user should know about them.
        paths: The files that were read.
    """

    def __init__(self, connectome: Connectome, parameters: Parameters) -> None:
        self._connectome, self._parameters = connectome, parameters
        self.notes: list[str] = []
        self.paths: list[Path] = []

    def timed_by(self, parameters: Parameters) -> "Reader":
        """One for a model with another time step. It adds to the same notes and paths."""
        other = copy.copy(self)
        other._parameters = parameters
        return other

    def cells(self, path: Path) -> np.ndarray:
        """The ascending ids in a table with a column of ids or names, or in a bare list of them."""
        if (column := self._bare_list(path) if tables.kind_of(path) == "text" else None) is None:
            table = _open(path, "id")
            (column,) = table.whole([self._connectome._index.column_in(table)])
            self.notes += table.notes
        self.paths.append(path)
        return np.unique(self._ids(column))

    def events(self, path: Path) -> Events:
        """A row for each event: id, and step or time_ms."""
        columns = self._read(path, "id, and step or time_ms", ["id"], ["step", "time", "trial"])
        trials = numbers.integers(columns["trial"]) if "trial" in columns else np.zeros(1)
        if (other := trials != trials[0]).any():
            cause = ", a second trial. Events act in every trial, so keep the rows of one."
            raise columns["trial"].error(int(other.argmax()), cause)
        timed = self._steps(columns["time"]) if "time" in columns else None
        if "step" not in columns:
            if timed is None:
                raise Error(f"{path} does not say when the events are. Add a column step or time_ms.")
            return Events(self._ids(columns["id"]), timed)
        if (steps := numbers.integers(columns["step"])).min() < 0:
            raise columns["step"].error(int(steps.argmin()), ". Steps count from 0.")
        if timed is not None and (other := timed != steps).any():
            cause = f", which is not its step of {self._parameters.dt_ms:g} ms. Remove one of the columns."
            raise columns["time"].error(int(other.argmax()), cause)
        return Events(self._ids(columns["id"]), steps)

    def rates(self, path: Path) -> list[Poisson]:
        """A row for each cell and interval: id, hz, and perhaps start_ms and stop_ms."""
        columns = self._read(
            path, "id, hz, and perhaps start_ms and stop_ms", ["id", "hz"], ["start", "stop"]
        )
        ids, hz = self._ids(columns["id"]), _amounts(columns["hz"])
        spans = np.tile([0, -1], (ids.size, 1))  # in steps; -1 is the run's end
        for side, name in enumerate(["start", "stop"]):
            if name in columns:
                given = np.asarray(columns[name].values.is_valid())
                spans[given, side] = self._steps(columns[name].filter(given))
        if (backwards := (spans[:, 1] >= 0) & (spans[:, 1] < spans[:, 0])).any():
            raise columns["stop"].error(int(backwards.argmax()), ", before its start. Correct the row.")
        order = np.lexsort((ids, spans[:, 1], spans[:, 0]))
        changes = np.diff(spans[order], axis=0).any(axis=1)
        if (again := ~changes & (np.diff(ids[order]) == 0)).any():
            cause = " again, for the same time. Keep one of its rows."
            raise columns["id"].error(order[again.argmax() + 1], cause)
        stimuli, steps_per_ms = [], 1 / self._parameters.dt_ms
        for rows in np.split(order, np.flatnonzero(changes) + 1):
            start, stop = (spans[rows[0]] / steps_per_ms).tolist()
            stimuli.append(Poisson(ids[rows], hz[rows], start, None if stop < 0 else stop))
        return stimuli

    def course(self, path: Path, ids: np.ndarray) -> Poisson:
        """One time course of the rate for all of `ids`: time_ms, evenly spaced, and hz."""
        columns = self._read(path, "time_ms and hz", ["time", "hz"], ["id"])
        if "id" in columns:
            raise Error(f"{path} names cells. Give a course as time_ms and hz alone, or use --rates.")
        steps, steps_per_ms = self._steps(columns["time"]), 1 / self._parameters.dt_ms
        if not (gaps := np.diff(steps)).size:
            raise Error(f"{path} has one row, so its rate has no end. Give at least two.")
        if (uneven := (gaps != gaps[0]) | (gaps <= 0)).any():
            cause = ", out of step. Give times that rise evenly."
            raise columns["time"].error(int(uneven.argmax()) + 1, cause)
        return Poisson(ids, _amounts(columns["hz"]), steps[0] / steps_per_ms, bin_ms=gaps[0] / steps_per_ms)

    def _read(self, path: Path, wanted: str, needed: Sequence[str], optional: Sequence[str]) -> Columns:
        """The `needed` columns and any `optional` ones, by their keys in `_NAMES`."""
        table = _open(path, wanted)
        places = {name: table.need(_NAMES[name]) for name in needed if name != "id"}
        places |= {name: place for name in optional if (place := table.find(_NAMES[name])) is not None}
        if "id" in needed:
            places["id"] = self._connectome._index.column_in(table)
        unused = [name for place, name in enumerate(table.header) if name and place not in places.values()]
        for name in unused:
            if _STIMULUS.match(key(name)) or _UNIT.search(name) or key(name) in map(key, _NAMES["hz"]):
                raise Error(f"{path} has a column {name}, which would be ignored. Give only {wanted}.")
        columns = dict(zip(places, table.whole(list(places.values())), strict=True))
        if unused:
            table.note(f"these columns were not used: {', '.join(unused[:10])}.")
        self.notes += table.notes
        self.paths.append(path)
        return columns

    def _bare_list(self, path: Path) -> Column | None:
        """The file's ids or names, if it holds nothing else but comments and perhaps a header of one word."""
        names = self._connectome._index.names
        known_names = set() if names is None else set(names.to_pylist())
        cells: list[str] = []
        rows: list[int] = []
        pieces = (_COMMENT.sub("", piece) for piece in TextFile(path).pieces(1 << 16))
        for row, line in enumerate((line for piece in pieces for line in piece.splitlines()), 1):
            words = _WORD.findall(line) if line else []
            if not words or (not rows and len(words) == 1 and key(line) in _CELL_KEYS):
                continue
            if not all(_LISTED_ID.fullmatch(word) or word in known_names for word in words):
                return None
            cells += words
            rows += [row] * len(words)
            if len(cells) > MAX_LISTED_CELLS:
                raise Error(f"{path} lists over {MAX_LISTED_CELLS:,} cells. Give each once.")
        # Several lines of several short numbers are a table, whose other columns are no ids.
        short = any(cell[0].isdigit() and len(cell) < _LONG_ID for cell in cells)
        if not rows or (short and 1 < len(set(rows)) < len(rows)):
            return None
        return Column(str(path), "id", pa.array(cells), np.array(rows))

    def _ids(self, column: Column) -> np.ndarray:
        indices = self._connectome._index.find(column)
        if (unknown := indices < 0).any():
            raise column.error(
                int(unknown.argmax()),
                f", which is no cell of {self._connectome.name}; {np.count_nonzero(unknown):,} of "
                f"{indices.size:,} rows are so. Ids differ between releases, and spreadsheets round long "
                "ones: take them from this connectome.",
            )
        return self._connectome.ids[indices]

    def _steps(self, column: Column) -> np.ndarray:
        times, firsts, codes = np.unique(_amounts(column), return_index=True, return_inverse=True)
        steps = np.empty(times.size, np.int64)
        for place in np.argsort(firsts):
            try:
                steps[place] = self._parameters.steps(float(times[place]), column.name)
            except Error as error:
                raise Error(f"{column.table}, row {column.rows[firsts[place]]}: {error}") from None
        return steps[codes]


def _open(path: Path, wanted: str) -> Table:
    remedy = f"Start it with the names {wanted}."
    return tables.open_table(path, partial(tables.header_by_names, path, lambda n: key(n) in _KNOWN, remedy))


def _amounts(column: Column) -> np.ndarray:
    """Rates or times."""
    if (negative := (values := numbers.reals(column)) < 0).any():
        raise column.error(int(negative.argmax()), ". Give a number of 0 or more.")
    return values
