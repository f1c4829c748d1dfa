"""Stimuli and lists of cells from users' tables."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.io import ids as numbers
from bitforbit.brain.connectome.io import neurons as cells
from bitforbit.brain.connectome.io.opening import open_table
from bitforbit.brain.connectome.io.table import Column, Table, key
from bitforbit.brain.connectome.io.text import TextTable
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.stimuli import Events, Poisson
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable

_HZ = ("hz", "rate_hz", "rate", "frequency_hz")
_STEP, _TIME, _START, _STOP = ("step", "steps"), ("time_ms", "t_ms"), ("start_ms",), ("stop_ms", "end_ms")
_KNOWN = {key(name) for name in (*cells.ID, *_HZ, *_STEP, *_TIME, *_START, *_STOP)}
# Passing over a column of such a name would give another stimulus than the user meant.
_TIMING = re.compile(r"(t|ts|tms|ms|from|to)$|time|step|start|stop|end|onset|offset|duration|trial")
_NOT_TEXT = (b"PAR1", b"ARROW1", b"FEA1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_REAL = re.compile(r"\+?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?0?[0-9]{1,2}|[eE]-[0-9]{3})?")
_MAYBE_THOUSANDS = re.compile(r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NO_NUMBER = ". Give a plain number of 0 or more, without a unit."
_MAX_LIST_BYTES = 1 << 26


class Reader:
    """Reads tables for one run. `notes` gathers what its user should know."""

    def __init__(self, connectome: Connectome, parameters: Parameters) -> None:
        self._connectome, self._parameters = connectome, parameters
        self.notes: list[str] = []
        self.paths: list[Path] = []

    def cells(self, path: Path) -> np.ndarray:
        """From a table with a column of ids, or bare ids, one a line."""
        if (column := _bare_list(path)) is None:
            table = _open(path, "id")
            (column,) = table.whole([table.need(cells.ID)])
            self.notes += dict.fromkeys(table.notes)
        self.paths.append(path)
        return np.unique(self._ids(column))

    def events(self, path: Path) -> Events:
        """A row for each event: id, and step or time_ms."""
        wanted = "id, and step or time_ms"
        found = self._read(
            path, wanted, {"id": cells.ID}, {"step": _STEP, "time": _TIME, "trial": ("trial",)}
        )
        if "trial" in found and (other := (trials := numbers.integers(found["trial"])) != trials[0]).any():
            cause = ", a second trial. Events act in every trial, so keep the rows of one."
            raise found["trial"].refusal(int(other.argmax()), cause)
        timed = self._steps(found["time"]) if "time" in found else None
        if "step" not in found:
            if timed is None:
                raise Error(f"{path} does not say when the events are. Add a column step or time_ms.")
            return Events(self._ids(found["id"]), timed)
        if (steps := numbers.integers(found["step"])).min() < 0:
            raise found["step"].refusal(int(steps.argmin()), ". Steps count from 0.")
        if timed is not None and (other := timed != steps).any():
            cause = f", which is not its step of {self._parameters.dt_ms:g} ms. Remove one of the columns."
            raise found["time"].refusal(int(other.argmax()), cause)
        return Events(self._ids(found["id"]), steps)

    def rates(self, path: Path) -> list[Poisson]:
        """A row for each cell and stretch of time: id, hz, and perhaps start_ms and stop_ms."""
        wanted = "id, hz, and perhaps start_ms and stop_ms"
        found = self._read(path, wanted, {"id": cells.ID, "hz": _HZ}, {"start": _START, "stop": _STOP})
        ids, hz, dt = self._ids(found["id"]), _reals(found["hz"]), self._parameters.dt_ms
        spans = np.tile([0, -1], (ids.size, 1))  # in steps; -1 is the run's end
        for side, name in enumerate(["start", "stop"]):
            if name in found:
                given = found[name].values.is_valid().to_numpy(zero_copy_only=False)
                spans[given, side] = self._steps(found[name].filter(given))
        if (backwards := (spans[:, 1] >= 0) & (spans[:, 1] < spans[:, 0])).any():
            raise found["stop"].refusal(int(backwards.argmax()), ", before its start. Correct the row.")
        order = np.lexsort((ids, spans[:, 1], spans[:, 0]))
        changes = np.diff(spans[order], axis=0).any(axis=1)
        if (again := ~changes & (np.diff(ids[order]) == 0)).any():
            raise found["id"].refusal(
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
        """One rate over time for all of `ids`: time_ms, evenly spaced, and hz."""
        found = self._read(path, "time_ms and hz", {"time": _TIME, "hz": _HZ}, {"id": cells.ID})
        if "id" in found:
            raise Error(f"{path} names cells. Give a course as time_ms and hz alone, or use --rates.")
        steps, dt = self._steps(found["time"]), self._parameters.dt_ms
        if not (gaps := np.diff(steps)).size:
            raise Error(f"{path} has one row, so its rate has no end. Give at least two.")
        if (uneven := (gaps != gaps[0]) | (gaps <= 0)).any():
            raise found["time"].refusal(
                int(uneven.argmax()) + 1, ", out of step. Give times that rise evenly."
            )
        return Poisson(ids, _reals(found["hz"]), steps[0] / (1 / dt), bin_ms=gaps[0] / (1 / dt))

    def _read(
        self, path: Path, wanted: str, needed: dict[str, Sequence[str]], optional: dict[str, Sequence[str]]
    ) -> dict[str, Column]:
        table = _open(path, wanted)
        places = {name: table.need(names) for name, names in needed.items()}
        places |= {
            name: place for name, names in optional.items() if (place := table.find(names)) is not None
        }
        unused = [name for place, name in enumerate(table.header) if name and place not in places.values()]
        for name in unused:
            if _TIMING.match(key(name)) or key(name) in map(key, _HZ):
                raise Error(f"{path} has a column {name}, which would be ignored. Give only {wanted}.")
        columns = dict(zip(places, table.whole(list(places.values())), strict=True))
        self.notes += dict.fromkeys(table.notes)
        if unused:
            self.notes.append(f"{path} has columns that were not used: {', '.join(unused[:10])}.")
        self.paths.append(path)
        return columns

    def _ids(self, column: Column) -> np.ndarray:
        ids = numbers.ids(column)
        if (unknown := ~np.isin(ids, self._connectome.ids)).any():
            raise column.refusal(
                int(unknown.argmax()),
                f", which is no cell of {self._connectome.name}; {np.count_nonzero(unknown):,} of "
                f"{ids.size:,} rows are so. Ids differ between releases, and spreadsheets round long ones: "
                "take them from this connectome.",
            )
        return ids

    def _steps(self, column: Column) -> np.ndarray:
        times, firsts, codes = np.unique(_reals(column), return_index=True, return_inverse=True)
        steps = np.empty(times.size, np.int64)
        for place in np.argsort(firsts):
            try:
                steps[place] = self._parameters.steps(float(times[place]), column.name)
            except Error as error:
                raise Error(f"{column.table}, row {column.rows[firsts[place]]}: {error}") from None
        return steps[codes]


def _start_of(path: Path, size: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is not a regular file. Name a table on disk.")
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise unreadable(path, error) from error


def _open(path: Path, wanted: str) -> Table:
    if _start_of(path, 8).startswith(_NOT_TEXT):
        return open_table(path)
    try:
        return TextTable(path, _KNOWN)
    except Error as error:
        cause, about_wiring, _ = str(error).partition(" Neurons need")
        raise Error(f"{cause} Start it with the names {wanted}." if about_wiring else cause) from None


def _bare_list(path: Path) -> Column | None:
    text = _start_of(path, _MAX_LIST_BYTES + 1)
    lines = [line.strip() for line in text.removeprefix(b"\xef\xbb\xbf").splitlines()]
    rows = [row for row, line in enumerate(lines, 1) if line]
    if len(text) > _MAX_LIST_BYTES or not rows or not all(lines[row - 1].isdigit() for row in rows):
        return None
    return Column(str(path), "id", pa.array([lines[row - 1].decode() for row in rows]), np.array(rows))


def _reals(column: Column) -> np.ndarray:
    """Numbers of 0 or more, with a decimal point or a decimal comma."""
    try:  # As text, a float32 time of 0.3 is a whole number of steps.
        distinct = column.values.cast(pa.string()).dictionary_encode(null_encoding="encode")
    except pa.ArrowException:
        raise column.refusal(0, _NO_NUMBER) from None
    if not (pa.types.is_string(column.values.type) or _is_numeric(column.values.type)) and len(distinct):
        raise column.refusal(0, _NO_NUMBER)
    codes = distinct.indices.to_numpy()
    texts = [unicodedata.normalize("NFKC", each or "").strip() for each in distinct.dictionary.to_pylist()]
    marks = {mark for text in texts for mark in ".," if mark in text}
    proven = {
        mark for text in texts for mark in marks if mark in text and not _MAYBE_THOUSANDS.fullmatch(text)
    }
    if marks == {"."} and _uses_points(column):
        proven = marks
    for code, text in enumerate(texts):
        if not _REAL.fullmatch(text):
            raise column.refusal(int(np.argmax(codes == code)), _NO_NUMBER)
        if _MAYBE_THOUSANDS.fullmatch(text) and (len(marks) > 1 or not proven):
            cause = f", where {text[-4]!r} may mark thousands or decimals."
            raise column.refusal(int(np.argmax(codes == code)), f"{cause} Remove it, or add a decimal.")
    return np.array([float(text.replace(",", ".")) for text in texts])[codes]


def _is_numeric(kind: pa.DataType) -> bool:
    return any(test(kind) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal))


def _uses_points(column: Column) -> bool:
    """Where 1.000 is a thousand, spreadsheets never separate columns with commas."""
    if not pa.types.is_string(column.values.type):
        return True
    table = _open(Path(column.table), "")
    return not isinstance(table, TextTable) or table._separator == ","
