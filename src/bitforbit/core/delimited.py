"""Delimited text, as programs and spreadsheets save it. Rows are numbered as a spreadsheet shows them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from xopen import xopen

from bitforbit.core.errors import Error
from bitforbit.core.text import WINDOWS, encoding_of

SEPARATORS = "\t;,| "
MAX_TITLE_ROWS = 100
# Real tables unpack to 30 times their size at most. One of a repeated row unpacks to 300 times or more.
MAX_EXPANSION, SMALL_BYTES = 100, 1 << 28
BLOCK_CHARACTERS = 1 << 21
SAVE_AGAIN = "Download or save it again."
_ENCODING_SAMPLE = 1 << 24
# What a row costs beside its characters. One of another width than the header goes through Python.
_BYTES_PER_ROW, _BYTES_PER_RAGGED_ROW = 16, 256
_QUOTED = '"[^"]*(?:""[^"]*)*"'

Batch = tuple[list[pa.Array], np.ndarray]  # the values of some columns, and the numbers of their rows


def check_expansion(name: object, unpacked_bytes: float, packed_bytes: float) -> None:
    """Refuses a small file that would fill the memory, before it does."""
    if unpacked_bytes > max(SMALL_BYTES, MAX_EXPANSION * packed_bytes):
        raise Error(
            f"{name} unpacks to over {SMALL_BYTES >> 20} MB and {MAX_EXPANSION} times its size, as a table "
            "of repeated or blank rows does. Remove such rows, or if they are meant, save it as plain text."
        )


def split(line: str, separator: str) -> list[str]:
    """The values of one line, trimmed."""
    line = line.replace("\t", " ").strip() if separator == " " else line.rstrip("\n")
    try:
        values = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [value.strip() for value in values]


class TextFile:
    """A text file in any supported encoding and compression.

    Attributes:
        notes: What reading it showed that the user should know.
        share_read: How much of it has been read, from 0 to 1.
        ends_in_line_break: False once `batches` has met a last row that may have been cut short.
    """

    max_line_length = 1 << 20
    strict = True  # Whether a byte that cannot be decoded is an error.

    def __init__(self, path: Path) -> None:
        self.path, self.share_read, self.ends_in_line_break = path, 0.0, True
        with self._unpacked() as (stream, _):
            sample = stream.read(_ENCODING_SAMPLE)
        if len(sample) == _ENCODING_SAMPLE:  # It must not end within a character.
            sample = sample[: next((end for end in range(len(sample), 0, -4) if sample[end - 1] < 128), None)]
        self._encoding = encoding_of(sample, path, default=None if self.strict else WINDOWS)
        self.notes = ["it is not UTF-8, and was read as Windows-1252."] if self._encoding == WINDOWS else []

    @contextmanager
    def _unpacked(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        # Given a file without a name, xopen goes by its bytes. Browsers unpack a .gz and leave it the name.
        with self.path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as packed:
            try:
                with xopen(packed, "rb", threads=0) as stream:
                    yield stream, packed
            except UnicodeError as error:
                raise Error(f"{self.path} is truncated or not text ({error}). Save it as UTF-8.") from error
            except Error:
                raise
            except Exception as error:  # Each decompressor has exceptions of its own.
                raise Error(f"{self.path} is truncated or damaged ({error}). {SAVE_AGAIN}") from error

    def pieces(self, characters: int = 0, skip: int = 0) -> Iterator[str]:
        """The text after `skip` lines: so many characters at a time, and the rest of their last line."""
        size, self._unpacked_bytes = max(self.path.stat().st_size, 1), 0
        with self._unpacked() as (stream, packed):
            file = io.TextIOWrapper(stream, self._encoding, "strict" if self.strict else "replace")
            for _ in range(skip):
                file.readline()
            while piece := file.read(characters) + (line := file.readline(self.max_line_length + 1)):
                if len(line) > self.max_line_length:
                    limit = f"{self.max_line_length:,} characters"
                    raise Error(f"{self.path} has a line of over {limit}. Break it into rows.")
                if "\0" in piece:
                    raise Error(f"{self.path} holds NUL bytes, so it is damaged or not text. {SAVE_AGAIN}")
                self._unpacked_bytes += len(piece) + _BYTES_PER_ROW * piece.count("\n")
                check_expansion(self.path, self._unpacked_bytes, packed.tell())
                self.share_read = packed.tell() / size
                yield piece

    def head(self) -> list[str]:
        """The lines among which the header or the first row must be."""
        lines, length = [], 0
        for line in self.pieces():
            lines.append(line)
            if len(lines) > MAX_TITLE_ROWS or (length := length + len(line)) > 2 * self.max_line_length:
                break
        if not any(map(str.strip, lines)):
            raise Error(f"{self.path} is empty. {SAVE_AGAIN}")
        return lines

    def batches(
        self, separator: str, skip: int, columns: Sequence[int], width: int, min_width: int
    ) -> Iterator[Batch]:
        """The chosen columns of the rows after `skip` lines, as trimmed text with null for a blank.

        A row has `min_width` to `width` values, and perhaps blanks after them.
        """
        self._comments, row, pending = 0, skip + 1, ""
        for piece in self.pieces(BLOCK_CHARACTERS, skip):
            self.ends_in_line_break = piece.rstrip("\x1a")[-1:].isspace()
            pending += self._tidy(piece.removesuffix("\n") + "\n", separator)
            end = _end_of_rows(pending, separator)  # A quoted value may run on into the next piece.
            batch, row = self._parse(pending[:end].encode(), row, separator, columns, width, min_width)
            yield batch
            if len(pending := pending[end:]) > self.max_line_length:
                break
        if pending:
            raise Error(f"{self.path}, row {row}: a quote is out of place, or the file is truncated.")
        if not self.ends_in_line_break:
            self.notes.append("the last row has no line break. Check that it is whole.")
        if self._comments:
            self.notes.append(f"rows skipped as # comments: {self._comments:,}.")

    def _tidy(self, text: str, separator: str) -> str:
        """Empties comments and blank rows, and removes the spaces that Arrow would take for values."""
        text = "\n" + text
        if "#" in text:
            text, comments = re.subn("\n# .*", "\n", text)
            self._comments += comments
        text = re.sub(f'\n(?:[{separator} \t]|"")++(?=\n)', "\n", text)
        if separator == " " and any(gap in text for gap in ("  ", "\t", " \n", "\n ")):
            text = re.sub(f"(?m)({_QUOTED})|^ +|( ) *+(?!$)| +", r"\1\2", text.replace("\t", " "))
        elif separator != " " and '"' in text and ' "' in text:
            text = re.sub(f"([{separator}\n]) *({_QUOTED})", r"\1\2", text)
        return text[1:]

    def _parse(
        self, data: bytes, first_row: int, separator: str, columns: Sequence[int], width: int, min_width: int
    ) -> tuple[Batch, int]:
        """The batch in `data`, and the number of the row after it."""
        ragged: list[arrow_csv.InvalidRow] = []

        def skip(row: arrow_csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        names, wanted = list(map(str, range(width))), list(map(str, columns))
        table = arrow_csv.read_csv(
            pa.BufferReader(data or b"\n"),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted),
        )
        lengths = np.diff(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")), prepend=-1)
        rows = first_row + np.flatnonzero(lengths > 1)[: table.num_rows + len(ragged)]
        next_row = first_row + rows.size + int(np.count_nonzero(lengths == 1))
        arrays = [column.combine_chunks() for column in table.columns]
        if ragged:
            self._unpacked_bytes += _BYTES_PER_RAGGED_ROW * len(ragged)
            # A name, or a spreadsheet's error, may start with # too, but then it stands in a full row.
            kept = [(row, int(rows[row.number - 1])) for row in ragged if not row.text.startswith("#")]
            self._comments += len(ragged) - len(kept)
            records = [split(row.text, separator) for row, _ in kept]
            for values, (_, number) in zip(records, kept, strict=True):
                if len(values) < min_width or any(values[width:]):
                    raise self._wrong_width(values, number, width)
            regular = np.delete(rows, [row.number - 1 for row in ragged])
            rows = np.append(regular, np.array([number for _, number in kept], rows.dtype))
            order = np.argsort(rows)
            added = (pa.array(["".join(v[c : c + 1]) for v in records], pa.string()) for c in columns)
            arrays = [pa.concat_arrays(parts).take(order) for parts in zip(arrays, added, strict=True)]
            rows = rows[order]
        return ([_trimmed(array) for array in arrays], rows), next_row

    def _wrong_width(self, values: list[str], row: int, width: int) -> Error:
        remedy = "The file may be truncated: complete or remove the row"
        remedy = remedy if len(values) < width else "Quote the values that hold the separator"
        return Error(
            f"{self.path}, row {row}: {len(values)} values stand under a header of {width} columns, starting "
            f"with {values[0][:40]!r}. {remedy}."
        )


def _end_of_rows(text: str, separator: str) -> int:
    """How far every quote opens or closes a whole value. Arrow would let a stray one swallow later rows."""
    if '"' not in text:
        return len(text)
    value = f'(?:{_QUOTED}{"" if separator == " " else " *"}|[^"{separator}\n][^{separator}\n]*|)'
    rows = f"(?:{value}(?:[{separator}]{value})*\n)*"
    if pc.match_substring_regex(pa.array([text]), f"^{rows}$")[0].as_py():  # several times faster than `re`
        return len(text)
    return match.end() if (match := re.match(f"{rows}+", text)) else 0


def _trimmed(array: pa.Array) -> pa.Array:
    if pc.all(pc.ascii_is_decimal(array)).as_py():
        return array
    array = pc.utf8_trim_whitespace(array)
    return pc.if_else(pc.cast(pc.binary_length(array), pa.bool_()), array, pa.scalar(None, pa.string()))
