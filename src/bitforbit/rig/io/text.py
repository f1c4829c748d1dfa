"""Rows of numbers in text files, with or without a header: poses, and lists of times."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from bitforbit.core import numbers
from bitforbit.core.delimited import MAX_TITLE_ROWS, SEPARATORS, TextFile, split
from bitforbit.core.errors import Error
from bitforbit.core.tables import Column
from bitforbit.rig.io import timestamps

MAX_ROWS = 10_000_000
NUMBER = re.compile(numbers.NUMBER)
_DATE_AND_TIME = re.compile(r" (?<=\d{4}[-/]\d\d[-/]\d\d )(?=\d\d?:)")
_TWO_VALUES = re.compile(r"\d[;|\s]+[-+\d]|\d,$")
_MISSING = re.compile(r"[-+]?(nan|inf)?|n/?a|null|none|#.*", re.IGNORECASE)
# The start of a comment. A spreadsheet's #DIV/0!, #N/A or ###### in the first cell is none.
HASH = r'#(?!(?:[A-Z¡¿][A-Z/0]*[!?]|N/?[ADV])"?(?:[,;|\s]+"?[-+.\d#]|[ \t]*$)|#+"?[,;|\t]"?[-+.\d])'
_COMMENT = re.compile(rf'^[ \t"]*(?:{HASH}|%|//).*|[ \t]# .*', re.MULTILINE)


class _NumberFile(TextFile):
    max_line_length = 1 << 16
    strict = False  # Only comments have letters, in whatever encoding the recording's machine had.

    def _tidy(self, text: str, separator: str) -> str:
        text = _COMMENT.sub("", plain(text))
        return super()._tidy(_DATE_AND_TIME.sub("T", text) if separator == " " else text, separator)

    def _wrong_width(self, values: list[str], row: int, width: int) -> Error:
        return Error(
            f"{self.path}, line {row}: {width} values are expected, and it has {len(values)}, starting with "
            f"{values[0][:40]!r}. Complete or remove the row."
        )


def lines_of(path: Path) -> Iterator[str]:
    """The file's lines, without their ends and made `plain`."""
    return (plain(line).rstrip("\n") for line in _NumberFile(path).pieces())


def plain(text: str) -> str:
    """The text with typographic spaces, digits and minus signs as ASCII, and no DOS end-of-file mark."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\ufeff", "")
    return text.replace("\x1a", "")


def _values_in(line: str, separator: str) -> list[str]:
    values = split(_DATE_AND_TIME.sub("T", line) if separator == " " else line, separator)
    while values and not values[-1]:
        values.pop()
    return values


def _is_number_or_date(value: str) -> bool:
    return bool(NUMBER.fullmatch(value) or timestamps.DATE.fullmatch(value))


def _separator_of(line: str, min_values: int) -> str | None:
    """What separates the line's values, if it is a row of data: mostly numbers, and enough of them."""
    if min_values == 1 and NUMBER.fullmatch(line.strip()):  # A lone 0,5 is one value.
        return " "
    scores = {}
    for separator in SEPARATORS:
        values = list(filter(None, _values_in(line, separator)))
        words = [value for value in values if not _is_number_or_date(value)]
        count = len(values) - len(words)
        mostly_numbers = count >= min_values and count >= len(words) + (min_values == 1)
        # A first row with missing values is still data, and its faults must be reported.
        has_gaps = len(values) >= 7 and _is_number_or_date(values[0]) and all(map(_MISSING.fullmatch, words))
        if mostly_numbers or has_gaps:
            # Split at its commas, 0,5;0,5 has more values than at its semicolon, but one of them is 5;0.
            scores[separator] = not any(map(_TWO_VALUES.search, words)), count
    return max(scores, key=scores.__getitem__, default=None)


class NumberTable:
    """A table whose data starts at the first row that is mostly numbers, `min_values` or more of them."""

    def __init__(self, path: Path, min_values: int) -> None:
        self.path, self._file = path, _NumberFile(path)
        lines = [plain(line).rstrip("\n") for line in self._file.head()]
        for index, line in enumerate(_COMMENT.sub("", line) for line in lines):
            if separator := _separator_of(line, min_values):
                self._separator, self._above = separator, lines[:index]
                self.first_row = _values_in(line, separator)
                return
        raise Error(
            f"{path} has no row of {min_values} or more numbers near its top; it starts with "
            f"{next(filter(str.strip, lines), '').strip()[:60]!r}. Check that it is the right file."
        )

    @property
    def ends_in_line_break(self) -> bool:
        """Known once the table has been read."""
        return self._file.ends_in_line_break

    def headers(self) -> Iterator[list[str]]:
        """The ways in which a line above the data could name its columns, the nearest line first."""
        for line in reversed(self._above):
            line = re.sub(r"^\s*(#+|%|//)\s*", "", line)
            line = re.sub(r"\s+(?=[\[(][^\s\])]{0,12}[\])])", "", line)  # A unit stays with its name.
            for text in dict.fromkeys([line, line.partition(":")[2]]):
                for separator in dict.fromkeys(self._separator + ", "):
                    if len(names := _values_in(text, separator)) > 1:
                        yield names

    def read(
        self, columns: Sequence[int], time: int | None, utc_offset_h: float, n_names: int
    ) -> tuple[np.ndarray, list[Decimal], np.ndarray]:
        """The values of `columns`, the exact values of the column `time`, and each row's line number."""
        wanted = [*columns] if time is None else [*columns, time]
        min_width, width = max(wanted) + 1, max(n_names, len(self.first_row))
        if self._separator == " ":  # A blank leaves no trace there, and shifts the values after it.
            min_width = max(min_width, len(self.first_row))
        mark = numbers.DecimalMark(is_point=self._separator in ", ")
        times: list[Decimal] = []
        values, lines = [], []
        for arrays, rows in self._file.batches(self._separator, len(self._above), wanted, width, min_width):
            if rows.size and rows[-1] > MAX_ROWS + MAX_TITLE_ROWS:
                raise Error(f"{self.path} has over {MAX_ROWS:,} rows. Keep the part that the scans cover.")
            batch = [Column(str(self.path), "a value", array.fill_null(""), rows) for array in arrays]
            if time is not None and self.is_date(time):
                times += self._dates(batch.pop(), utc_offset_h)
            elif time is not None:
                times += map(Decimal, self._numbers(batch.pop(), mark))
            texts = np.array([self._numbers(column, mark) for column in batch])
            values.append(texts.astype(np.float64).reshape(len(columns), rows.size).T)
            lines.append(rows)
        mark.check()
        return np.ascontiguousarray(np.concatenate(values)), times, np.concatenate(lines)

    def _numbers(self, column: Column, mark: numbers.DecimalMark) -> np.ndarray:
        if (wrong := np.flatnonzero(~numbers.are_numbers(column.values))).size:
            raise Error(
                f"{self.path}, line {column.rows[wrong[0]]}: {column.values[wrong[0]].as_py()[:40]!r} is not "
                "a number. Write plain digits, without units or thousands separators, or remove the row."
            )
        mark.observe(column, column.values)
        return numbers.with_points(column.values)

    def _dates(self, column: Column, utc_offset_h: float) -> Iterator[Decimal]:
        for text, line in zip(column.values.to_pylist(), column.rows, strict=True):
            if (moment := timestamps.date_seconds(text, utc_offset_h)) is None:
                raise Error(
                    f"{self.path}, line {line}: {text[:40]!r} is not a time. Give plain numbers, or dates "
                    "with the year first, as in 2021-10-26 16:21:29.468."
                )
            yield moment

    def is_date(self, column: int) -> bool:
        return column < len(self.first_row) and not NUMBER.fullmatch(self.first_row[column])

    def stamps(
        self,
        times: list[Decimal],
        column: int,
        name: str,
        unit: str | None,
        keyword: str,
        utc_offset_h: float,
    ) -> timestamps.Stamps:
        """The times that `read` gave, in seconds. `keyword` is the option that gave `unit`, or could."""
        if self.is_date(column):
            date = timestamps.DATE.fullmatch(self.first_row[column])
            return timestamps.from_dates(times, bool(date and date["zone"]), utc_offset_h)
        return timestamps.from_numbers(times, str(self.path), unit, keyword, name)


def read_times(path: Path, unit: str | None, keyword: str, utc_offset_h: float) -> timestamps.Stamps:
    """Reads a file of one time a line, perhaps after the line's index."""
    table = NumberTable(path, 1)
    width = len(table.first_row)
    indices, times, _ = table.read([0] if width == 2 else [], width - 1, utc_offset_h, width)
    if width > 2 or (np.diff(indices, axis=0) != 1).any():
        raise Error(f"{path} has {width} columns. Give one time a line.")
    return table.stamps(times, width - 1, "", unit, keyword, utc_offset_h)
