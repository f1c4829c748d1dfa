"""Rows of numbers, as programs and spreadsheets save them."""

import csv
import itertools
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.core.text import encoding_of
from bitforbit.rig.io import timestamps
from bitforbit.rig.io.errors import AGAIN

MAX_TITLE_ROWS = 100
MAX_LINE_LENGTH = 1 << 16
MAX_ROWS = 10_000_000
NUMBER = re.compile(r"[+-]?(?:\d{1,40}(?:[.,]\d{0,80})?|[.,]\d{1,80})(?:[eE][+-]?\d{1,3})?", re.ASCII)
_SEPARATORS = "\t;,| "
_DATE_AND_TIME = re.compile(r"(?<=\d{4}[-/]\d\d[-/]\d\d) (?=\d\d?:)")
_JOINED = re.compile(r"\d[;|\s]+[-+\d]|\d,$")
_HOLE = re.compile(r"[-+]?(nan|inf)?|n/?a|null|none|#.*", re.IGNORECASE)
_TRAILING_COMMENT = re.compile(r"\s# .*")
_COMMENT = ("#", "%", "//")


def lines_of(path: Path) -> Iterator[str]:
    """Without their ends, and with typographic spaces, digits and minus signs made plain."""
    with path.open("rb") as raw:
        encoding = encoding_of(raw.read(1 << 20))
    with path.open(encoding=encoding, errors="replace") as file:
        while line := file.readline(MAX_LINE_LENGTH + 1):
            if "\0" in line:
                raise Error(f"{path} holds NUL bytes, so it is damaged or not text. {AGAIN}")
            if len(line) > MAX_LINE_LENGTH:
                raise Error(f"{path} has a line of over {MAX_LINE_LENGTH:,} characters. Break it into rows.")
            yield plain(line).rstrip("\n\x1a")


def plain(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\ufeff", "")


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = _DATE_AND_TIME.sub("T", line) if ":" in line else line
        return [each.strip('"') for each in line.split()]
    cells = line.split(separator)
    if '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [each.strip() for each in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or timestamps.DATE.fullmatch(cell))


class Table:
    """Its data starts at the first row that is mostly numbers, `least` or more of them."""

    def __init__(self, path: Path, least: int) -> None:
        self.path = path
        self._marks: dict[str, str] = {}
        self._above: list[str] = []
        for line in itertools.islice(lines_of(path), MAX_TITLE_ROWS + 1):
            if not line.lstrip(' \t"').startswith(_COMMENT) and self._starts_data(line, least):
                return
            self._above.append(line)
        first = next(filter(str.strip, self._above), "").strip()
        if not first:
            raise Error(f"{path} is empty. {AGAIN}")
        raise Error(
            f"{path} has no row of {least} or more numbers near its top; it starts with {first[:60]!r}. "
            "Check that it is the right file."
        )

    def _starts_data(self, line: str, least: int) -> bool:
        line = _TRAILING_COMMENT.sub("", line)
        if least == 1 and NUMBER.fullmatch(line.strip()):  # A lone 0,5 is one value.
            self._separator, self.first = " ", [line.strip()]
            return True
        best = (False, 0)
        for separator in _SEPARATORS:
            cells = list(filter(None, _split(line, separator)))
            others = [each for each in cells if not _is_value(each)]
            values = len(cells) - len(others)
            mostly = values >= least and values >= len(others) + (least == 1)
            # A first row with holes in it is still data, and its faults must be reported.
            holed = len(cells) >= 7 and _is_value(cells[0]) and all(map(_HOLE.fullmatch, others))
            # Split at its commas, 0,5;0,5 has more values than at its semicolon, and a cell 5;0.
            score = (not any(map(_JOINED.search, others)), values)
            if (mostly or holed) and score > best:
                best, self._separator, self.first = score, separator, _split(line, separator)
        return best[1] > 0

    def headers(self) -> Iterator[list[str]]:
        """The ways in which a line above the data could name its columns, the nearest line first."""
        for line in reversed(self._above):
            line = re.sub(r"^\s*(#+|%|//)\s*", "", line)
            line = re.sub(r"\s+(?=[\[(][^\s\])]{0,12}[\])])", "", line)  # A unit stays with its name.
            for text in dict.fromkeys([line, line.partition(":")[2]]):
                for separator in dict.fromkeys(self._separator + ", "):
                    if len(names := _split(text, separator)) > 1:
                        yield names

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the number of its line."""
        lines = itertools.islice(enumerate(lines_of(self.path), 1), len(self._above), None)
        for number, line in lines:
            if number > MAX_ROWS + MAX_TITLE_ROWS:
                raise Error(f"{self.path} has over {MAX_ROWS:,} rows. Keep the part that the scans cover.")
            if line.lstrip(' \t"').startswith(_COMMENT):
                continue
            if cells := _split(_TRAILING_COMMENT.sub("", line) if "#" in line else line, self._separator):
                yield number, cells

    def _number(self, cell: str, line: int) -> str:
        if not NUMBER.fullmatch(cell):
            raise Error(
                f"{self.path}, line {line}: {cell[:40]!r} is not a number. Write plain digits, without "
                "units or thousands separators, or remove the row."
            )
        mark = "," if "," in cell else "." if "." in cell else None
        if mark and mark not in self._marks:
            self._marks[mark] = f"{cell} in line {line}"
            if len(self._marks) > 1:
                raise Error(
                    f"{self.path} has both {' and '.join(self._marks.values())}, so one mark may stand for "
                    "thousands. Save it with one decimal mark and no thousands separators."
                )
        return cell.replace(",", ".")

    def read(
        self, places: Sequence[int], time: int | None, utc_offset_h: float, width: int
    ) -> tuple[np.ndarray, list[Decimal], np.ndarray]:
        """Those columns, the exact times and the rows' lines. `width` counts the columns' names."""
        values, times, lines = array("d"), [], array("q")
        least, most = max([*places, time or 0]) + 1, max(width, len(self.first))
        if self._separator == " ":  # An empty cell leaves no trace there, and shifts those after it.
            least = max(least, len(self.first))
        dated = time is not None and self.is_date(time)
        for line, cells in self.rows():
            if not least <= len(cells) <= most:
                raise Error(
                    f"{self.path}, line {line}: {most} values are expected, and it has {len(cells)}, "
                    f"starting with {cells[0][:40]!r}. Complete or remove the row."
                )
            values.extend([float(self._number(cells[place], line)) for place in places])
            lines.append(line)
            if time is not None:
                moment = self._date(cells[time], line, utc_offset_h) if dated else None
                times.append(Decimal(self._number(cells[time], line)) if moment is None else moment)
        return np.array(values).reshape(len(lines), len(places)), times, np.array(lines)

    def is_date(self, place: int) -> bool:
        return place < len(self.first) and not NUMBER.fullmatch(self.first[place])

    def _date(self, cell: str, line: int, utc_offset_h: float) -> Decimal:
        if (moment := timestamps.date_seconds(cell, utc_offset_h)) is None:
            raise Error(
                f"{self.path}, line {line}: {cell[:40]!r} is not a time. Give plain numbers, or dates with "
                "the year first, as in 2021-10-26 16:21:29.468."
            )
        return moment

    def stamps(
        self, times: list[Decimal], place: int, name: str, unit: str | None, keyword: str, utc_offset_h: float
    ) -> timestamps.Stamps:
        if self.is_date(place):
            found = timestamps.DATE.fullmatch(self.first[place])
            return timestamps.from_dates(times, bool(found and found["zone"]), utc_offset_h)
        return timestamps.from_numbers(times, str(self.path), unit, keyword, name)


def ends_whole(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8))
        return file.read().rstrip(b"\0\x1a")[-1:].isspace()


def read_times(path: Path, unit: str | None, keyword: str, utc_offset_h: float) -> timestamps.Stamps:
    """A file of one time a line, perhaps after the line's index."""
    table = Table(path, 1)
    width = len(table.first)
    counted, times, _ = table.read(range(width - 1) if width == 2 else (), width - 1, utc_offset_h, width)
    if width > 2 or (np.diff(counted, axis=0) != 1).any():
        raise Error(f"{path} has {width} columns. Give one time a line.")
    return table.stamps(times, width - 1, "", unit, keyword, utc_offset_h)
