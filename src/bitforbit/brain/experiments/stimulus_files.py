"""Stimuli and lists of cells from users' tables."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.io import headers
from bitforbit.brain.connectome.io.identities import id_column
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.stimuli import Events, Poisson
from bitforbit.core import numbers, tables
from bitforbit.core.delimited import TextFile
from bitforbit.core.errors import Error
from bitforbit.core.tables import Column, Table, key

MAX_LISTED_CELLS = 1 << 21
_HZ = ("hz", "rate_hz", "rate", "frequency_hz")
_STEP, _TIME, _START, _STOP = ("step", "steps"), ("time_ms", "t_ms"), ("start_ms",), ("stop_ms", "end_ms")
_CELL_KEYS = {key(name) for name in (*headers.ID, *headers.NAME)}
_KNOWN = _CELL_KEYS | {key(name) for name in (*_HZ, *_STEP, *_TIME, *_START, *_STOP)}
# Passing over a column of such a name would give another stimulus than the user meant.
_TIMING = re.compile(r"(t|ts|tms|ms|from|to)$|time|step|start|stop|end|onset|offset|duration|trial")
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

    def cells(self, path: Path) -> np.ndarray:
        """The ascending ids in a table with a column of ids or names, or in a bare list of them."""
        if (column := self._bare_list(path) if tables.is_text(path) else None) is None:
            table = _open(path, "id")
            (column,) = table.whole([id_column(table, pa.array(self._connectome.ids))])
            self.notes += table.notes
        self.paths.append(path)
        return np.unique(self._ids(column))

    def events(self, path: Path) -> Events:
        """A row for each event: id, and step or time_ms."""
        optional = {"step": _STEP, "time": _TIME, "trial": ("trial",)}
        columns, separator = self._read(path, "id, and step or time_ms", {"id": ()}, optional)
        if (
            "trial" in columns
            and (other := (trials := numbers.integers(columns["trial"])) != trials[0]).any()
        ):
            cause = ", a second trial. Events act in every trial, so keep the rows of one."
            raise columns["trial"].error(int(other.argmax()), cause)
        timed = self._steps(columns["time"], separator) if "time" in columns else None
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
        wanted = "id, hz, and perhaps start_ms and stop_ms"
        columns, separator = self._read(path, wanted, {"id": (), "hz": _HZ}, {"start": _START, "stop": _STOP})
        ids, hz, dt = self._ids(columns["id"]), _amounts(columns["hz"], separator), self._parameters.dt_ms
        spans = np.tile([0, -1], (ids.size, 1))  # in steps; -1 is the run's end
        for side, name in enumerate(["start", "stop"]):
            if name in columns:
                given = np.asarray(columns[name].values.is_valid())
                spans[given, side] = self._steps(columns[name].filter(given), separator)
        if (backwards := (spans[:, 1] >= 0) & (spans[:, 1] < spans[:, 0])).any():
            raise columns["stop"].error(int(backwards.argmax()), ", before its start. Correct the row.")
        order = np.lexsort((ids, spans[:, 1], spans[:, 0]))
        changes = np.diff(spans[order], axis=0).any(axis=1)
        if (again := ~changes & (np.diff(ids[order]) == 0)).any():
            raise columns["id"].error(
                order[again.argmax() + 1], " again, for the same time. Keep one of its rows."
            )
        stimuli = []
        for rows in np.split(order, np.flatnonzero(changes) + 1):
            start, stop = spans[rows[0]].tolist()
            stimuli.append(
                Poisson(ids[rows], hz[rows], start / (1 / dt), None if stop < 0 else stop / (1 / dt))
            )
        return stimuli

    def course(self, path: Path, ids: np.ndarray) -> Poisson:
        """One time course of the rate for all of `ids`: time_ms, evenly spaced, and hz."""
        columns, separator = self._read(
            path, "time_ms and hz", {"time": _TIME, "hz": _HZ}, {"cells": headers.ID}
        )
        if "cells" in columns:
            raise Error(f"{path} names cells. Give a course as time_ms and hz alone, or use --rates.")
        steps, dt = self._steps(columns["time"], separator), self._parameters.dt_ms
        if not (gaps := np.diff(steps)).size:
            raise Error(f"{path} has one row, so its rate has no end. Give at least two.")
        if (uneven := (gaps != gaps[0]) | (gaps <= 0)).any():
            raise columns["time"].error(
                int(uneven.argmax()) + 1, ", out of step. Give times that rise evenly."
            )
        return Poisson(
            ids, _amounts(columns["hz"], separator), steps[0] / (1 / dt), bin_ms=gaps[0] / (1 / dt)
        )

    def _read(
        self, path: Path, wanted: str, needed: dict[str, Sequence[str]], optional: dict[str, Sequence[str]]
    ) -> tuple[dict[str, Column], str | None]:
        """The columns by our names for them, and the table's separator."""
        table, known = _open(path, wanted), pa.array(self._connectome.ids)
        places = {
            name: id_column(table, known) if name == "id" else table.need(names)
            for name, names in needed.items()
        }
        places |= {
            name: place for name, names in optional.items() if (place := table.find(names)) is not None
        }
        unused = [name for place, name in enumerate(table.header) if name and place not in places.values()]
        for name in unused:
            if _TIMING.match(key(name)) or key(name) in map(key, _HZ):
                raise Error(f"{path} has a column {name}, which would be ignored. Give only {wanted}.")
        columns = dict(zip(places, table.whole(list(places.values())), strict=True))
        if unused:
            table.note(f"these columns were not used: {', '.join(unused[:10])}.")
        self.notes += table.notes
        self.paths.append(path)
        return columns, table.separator

    def _bare_list(self, path: Path) -> Column | None:
        """The file's ids or names, if it holds nothing else but comments and perhaps a header of one word."""
        names = self._connectome._index.names
        known_names = set() if names is None else set(names.to_pylist())
        cells, rows = [], []
        lines = (
            line
            for piece in TextFile(path).pieces(1 << 16)
            for line in re.sub(r"(?m)(^|[ \t])#.*", "", piece).splitlines()
        )
        for row, line in enumerate(lines, 1):
            if (
                not line
                or not (words := _WORD.findall(line))
                or (not rows and len(words) == 1 and key(line) in _CELL_KEYS)
            ):
                continue
            if not all(_LISTED_ID.fullmatch(word) or word in known_names for word in words):
                return None
            cells += words
            rows += [row] * len(words)
            if len(cells) > MAX_LISTED_CELLS:
                raise Error(
                    f"{path} lists over {MAX_LISTED_CELLS:,} cells. Give each once, or save a Parquet table."
                )
        # Several lines of several short numbers are a table, whose other columns are no ids.
        if not rows or (
            1 < len(set(rows)) < len(rows) and any(c[0].isdigit() and len(c) < _LONG_ID for c in cells)
        ):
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

    def _steps(self, column: Column, separator: str | None) -> np.ndarray:
        times, firsts, codes = np.unique(_amounts(column, separator), return_index=True, return_inverse=True)
        steps = np.empty(times.size, np.int64)
        for place in np.argsort(firsts):
            try:
                steps[place] = self._parameters.steps(float(times[place]), column.name)
            except Error as error:
                raise Error(f"{column.table}, row {column.rows[firsts[place]]}: {error}") from None
        return steps[codes]


def _open(path: Path, wanted: str) -> Table:
    try:
        return tables.open_table(path, lambda name: key(name) in _KNOWN)
    except tables.NoHeader as error:
        raise Error(f"{error} Start it with the names {wanted}.") from None


def _amounts(column: Column, separator: str | None) -> np.ndarray:
    """Rates or times."""
    if (negative := (values := numbers.reals(column, separator)) < 0).any():
        raise column.error(int(negative.argmax()), ". Give a number of 0 or more.")
    return values
