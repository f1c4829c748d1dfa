"""Delimited text, as programs and spreadsheets save it. Rows are numbered as a spreadsheet shows them."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bitforbit.brain.connectome.io.table import Table, key
from bitforbit.core.errors import Error
from bitforbit.core.text import WINDOWS, encoding_of

MAX_TITLE_ROWS = 100
MAX_LINE_LENGTH = 1 << 20
_BLOCK = 1 << 22
_SLOW_ROWS = 1 << 16
_ENCODING_SAMPLE = 1 << 24
_SEPARATORS = "\t,;| "
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_BROKEN = (EOFError, OSError, zlib.error, lzma.LZMAError)
_AGAIN = "Download or save it again."

Batch = tuple[list[pa.Array], np.ndarray]


class TextTable(Table):
    """Its header is the row, near the top, that holds the most of the `known` column keys."""

    def __init__(self, path: Path, known: Collection[str]) -> None:
        self._path, self._row = path, 0
        self._comments: list[int] = []
        super().__init__(str(path), [])
        with self._bytes() as stream:
            self._encoding = encoding_of(stream.read(_ENCODING_SAMPLE))
        if self._encoding == WINDOWS:
            self.notes.append(f"{self.name} is not UTF-8, and was read as Windows-1252.")
        with self._text() as file:
            lines = list(itertools.islice(self._lines(file), MAX_TITLE_ROWS + 1))
        self._header_row, self._separator, self.header = self._find_header(lines, known)

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with self._path.open("rb") as raw:
            self._raw, start = raw, raw.peek(8)
            opener = next((each for mark, each in _COMPRESSIONS.items() if start.startswith(mark)), None)
            try:
                yield opener(raw) if opener else raw
            except _BROKEN as error:
                where = f" in row {self._whole_lines(opener) + 1}" if opener else ""
                raise Error(f"{self.name} is truncated or damaged{where} ({error}). {_AGAIN}") from error
            except UnicodeError as error:
                raise Error(f"{self.name} is truncated or not text ({error}). Save it as UTF-8.") from error

    def _whole_lines(self, opener: Callable[..., Any]) -> int:
        """How far a broken archive can be read. The large reads that found the break cannot tell."""
        lines = 0
        with suppress(*_BROKEN), opener(self._path) as stream:
            while piece := stream.read1(1 << 13):
                lines += piece.count(b"\n")
        return lines

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with self._bytes() as stream, io.TextIOWrapper(stream, self._encoding) as file:
            yield file

    def _lines(self, file: IO[str]) -> Iterator[str]:
        while line := file.readline(MAX_LINE_LENGTH + 1):
            if len(line) > MAX_LINE_LENGTH:
                raise Error(f"{self.name} has a line of over {MAX_LINE_LENGTH:,} characters. Save it as CSV.")
            yield line

    def _find_header(self, lines: list[str], known: Collection[str]) -> tuple[int, str, list[str]]:
        if not any(map(str.strip, lines)):
            raise Error(f"{self.name} is empty. {_AGAIN}")
        best, found = (0, 0), None
        for separator in _SEPARATORS:
            if separator == " " and best[0] > 1:  # The words of a title can be names of columns too.
                break
            for row, line in enumerate(lines, 1):
                names = _split(line.lstrip("# "), separator)
                score = len({key(name[:100]) for name in names}.intersection(known)), len(names)
                if score[0] and score > best:
                    best, found = score, (row, separator, names)
        if found is None:
            first = next(filter(str.strip, lines)).strip()[:60]
            raise Error(
                f"{self.name} has no header that names its columns; it starts with {first!r}. Neurons need "
                "id and transmitter, and edges need pre, post and weight."
            )
        row, separator, names = found
        for above, line in enumerate(lines[: row - 1], 1):
            fields = _split(line, separator)
            if len(fields) == len(names) > 1 and fields[0].isdecimal() and fields[1]:
                raise Error(
                    f"{self.name}, row {above}: data stands above the header in row {row}. Move it down."
                )
        return found

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        size, self._row, self._comments = self._path.stat().st_size, self._header_row, []
        with self._text() as file:
            lines = self._lines(file)
            for _ in range(self._header_row):
                next(lines)
            while block := file.read(_BLOCK) + next(lines, ""):
                if not block.endswith("\n"):
                    cause = "has no line break after its last row. Check that the row is whole."
                    self.notes.append(f"{self.name} {cause}")
                    block += "\n"
                if not self._simply_quoted(block):  # A quoted value may run on into the next block.
                    batches = self._carefully(itertools.chain(io.StringIO(block), lines), columns)
                elif batch := self._quickly(block, columns):
                    batches = iter([batch])
                else:
                    batches = self._carefully(io.StringIO(block), columns)
                for arrays, rows in batches:
                    self.share_read = self._raw.tell() / size
                    yield [_trimmed(array) for array in arrays], rows
        if self._comments:
            first, count = self._comments[0], len(self._comments)
            self.notes.append(
                f"{self.name}: rows skipped as # comments: {count:,}, the first is row {first}."
            )

    def _simply_quoted(self, block: str) -> bool:
        """Whether every quote opens or closes a whole value on one line. Arrow would forgive others."""
        if '"' not in block:
            return True
        ends = rf"\x{ord(self._separator):02x}\n"
        values = rf'^(?:(?:"(?:[^"\n]|"")*"|[^"{ends}]*)[{ends}])*$'
        return pc.match_substring_regex(pa.array([block]), values)[0].as_py()

    def _quickly(self, block: str, columns: Sequence[int]) -> Batch | None:
        """Arrow's parser, for a block in which every line is a plain, full row."""
        if block.startswith("#") or "\n#" in block or "\0" in block:
            return None
        names, wanted = [str(place) for place in range(len(self.header))], [str(place) for place in columns]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block.encode()),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=8 * _BLOCK),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
                ),
            )
        except pa.ArrowInvalid:
            return None
        arrays = [column.combine_chunks() for column in table.columns]
        spaced = self._separator == " " and ("  " in block or " \n" in block or "\n " in f"\n{block}")
        if spaced or _trimmed(arrays[0]).null_count:
            return None
        self._row += table.num_rows
        return arrays, np.arange(self._row - table.num_rows, self._row) + 1

    def _carefully(self, lines: Iterable[str], columns: Sequence[int]) -> Iterator[Batch]:
        """Python's parser, which copes with quotes, comments and blank rows, and can say what is wrong."""
        records = self._records(lines)
        while some := list(itertools.islice(records, _SLOW_ROWS)):
            arrays = [pa.array([fields[place] for _, fields in some], pa.string()) for place in columns]
            yield arrays, np.array([row for row, _ in some])

    def _records(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        width = len(self.header)
        named = max(place for place, name in enumerate(self.header, 1) if name)
        try:
            for fields in csv.reader(
                self._tidied(lines), delimiter=self._separator, skipinitialspace=True, strict=True
            ):
                self._row += 1
                if not "".join(fields).strip():
                    continue
                if len(fields) != width and (len(fields) < named or "".join(fields[width:]).strip()):
                    remedy = "The file may be truncated: complete or remove the row"
                    remedy = remedy if len(fields) < width else "Quote the values that hold the separator"
                    raise Error(
                        f"{self.name}, row {self._row}: {len(fields)} values stand under a header of {width} "
                        f"columns, starting with {fields[0][:40]!r}. {remedy}."
                    )
                yield self._row, fields + [""] * (width - len(fields))
        except csv.Error as error:
            cause = f"{error}. The file is truncated, or a quote is out of place."
            raise Error(f"{self.name}, row {self._row + 1}: {cause}") from None

    def _tidied(self, lines: Iterable[str]) -> Iterator[str]:
        line = "\n"
        for line in lines:
            if "\0" in line:
                raise Error(
                    f"{self.name}, row {self._row + 1}: a NUL byte shows that it is damaged. {_AGAIN}"
                )
            # A name, or a spreadsheet's error, may start with # too, and then stands in a full row.
            if line.startswith("#") and (
                line.startswith("# ") or len(_split(line, self._separator)) != len(self.header)
            ):
                self._comments.append(self._row + 1)
                yield "\n"
            else:
                yield line.rstrip(" \n") + "\n"
        if not line.endswith("\n"):
            self.notes.append(
                f"{self.name} has no line break after its last row. Check that the row is whole."
            )


def _split(line: str, separator: str) -> list[str]:
    try:
        fields = next(csv.reader([line.rstrip(" \n")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [field.strip() for field in fields]


def _trimmed(array: pa.Array) -> pa.Array:
    if pc.all(pc.ascii_is_decimal(array)).as_py():
        return array
    array = pc.utf8_trim_whitespace(array)
    return pc.if_else(pc.equal(array, ""), None, array)
