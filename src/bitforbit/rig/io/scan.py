"""One scan as a file or a message holds it, and the fields of it that matter."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io import timestamps
from bitforbit.rig.io.errors import AGAIN, listed, option
from bitforbit.rig.io.options import CloudOptions

MAX_POINTS = 200_000_000
MAX_FIELDS = 1024
MAX_POINT_BYTES = 1 << 16
MAX_HEADER_BYTES = 1 << 16
_TIMES = {"t", "time", "times", "timestamp", "timestamps", "stamp", "offsettime", "timeoffset", "gpstime"}


@dataclass(frozen=True)
class Fields:
    format: str
    names: Sequence[str]
    column: Callable[[int], np.ndarray]  # gives the values of the field at an index of `names`


@dataclass
class Scan:
    name: str
    format: str
    fields: tuple[str, ...]
    points: np.ndarray  # valid returns only
    dropped: int
    time_fields: tuple[str, ...]  # those that could hold the times
    times: np.ndarray | None  # as stored, if there is just one such field
    stamp_s: float | None = None


def is_time(name: str) -> bool:
    words = [word for word in timestamps.words(name) if word != "scalar"]  # CloudCompare's prefix
    return "".join(word for word in words if word not in timestamps.UNIT_OF_WORD) in _TIMES


def make_scan(name: str, fields: Fields, options: CloudOptions) -> Scan:
    names = list(fields.names)
    folded = [name.casefold() for name in names]
    if any(folded.count(axis) != 1 for axis in "xyz"):
        raise Error(f"{name} has the fields {listed(names)}. Save it with one x, one y and one z.")

    def column(index: int) -> np.ndarray:
        values = fields.column(index)
        if values.dtype.kind not in "fiu" or values.shape[1:] not in ((), (1,)):
            raise Error(f"{name}: the field {names[index]} is not one number a point. Save it as such.")
        return values.reshape(-1).astype(values.dtype.newbyteorder("="), copy=False)

    x, y, z = axes = [column(folded.index(axis)) for axis in "xyz"]
    if any(axis.dtype.kind != "f" for axis in axes):
        raise Error(f"{name} has whole numbers for coordinates, of unknown unit. Save floats, in metres.")
    wanted = [name for name in names if is_time(name)]
    if options.times is False or options.time_field == "none":
        wanted = []
    elif options.time_field is not None:
        wanted = [name for name in names if name == options.time_field]
        if not wanted:
            raise Error(
                f"{name} has no field {options.time_field!r:.80}, only {listed(names)}. Give one of those "
                f"with {option('time_field')}."
            )
    times = column(names.index(wanted[0])) if len(wanted) == 1 else None
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        valid = np.isfinite(x) & np.isfinite(y) & np.isfinite(z) & ((x != 0) | (y != 0) | (z != 0))
    dtype = np.float32 if max(axis.itemsize for axis in axes) <= 4 else np.float64
    points = np.stack([axis[valid] for axis in axes], 1, dtype=dtype)
    times = None if times is None else times[valid]
    return Scan(name, fields.format, tuple(names), points, len(x) - len(points), tuple(wanted), times)


def collect(scans: Iterable[Scan], name: object) -> list[Scan]:
    kept, points = [], 0
    for scan in scans:
        kept.append(scan)
        if (points := points + len(scan.points)) > MAX_POINTS:
            raise Error(
                f"{name} has over {MAX_POINTS:,} points. Read a part, with {option('every')} or "
                f"{option('stop_s')}."
            )
    return kept


def check_size(name: object, points: int, fields: int, point_bytes: int) -> None:
    limits = (
        (points, MAX_POINTS, "points"),
        (fields, MAX_FIELDS, "fields"),
        (point_bytes, MAX_POINT_BYTES, "bytes a point"),
    )
    for count, limit, what in limits:
        if not 0 <= count <= limit:
            raise Error(
                f"{name} claims {count:,} {what}, and the limit is {limit:,}. If it is not damaged, save a "
                "part of it."
            )


def check_length(name: object, needed: int, present: int) -> None:
    if present < needed:
        raise Error(f"{name} is truncated: it needs {needed:,} bytes of data and has {present:,}. {AGAIN}")


def check_end(file: BinaryIO, name: object, points: int) -> None:
    if file.read(1 << 16).strip(b"\0\r\n"):  # PCL pads its files with zeros.
        raise Error(f"{name} holds more data than its header's {points:,} points. {AGAIN}")


def header_lines(file: BinaryIO, name: object, last: str) -> list[list[str]]:
    """Return the words of each header line, up to the one that starts with `last`."""
    lines, remaining = [], MAX_HEADER_BYTES
    while remaining > 0 and (line := file.readline(remaining)):
        remaining -= len(line)
        if words := line.decode("utf-8-sig", "replace").split():
            lines.append(words)
            if words[0].casefold() == last.casefold():
                return lines
    raise Error(
        f"{name} is truncated or damaged: its first {MAX_HEADER_BYTES:,} bytes have no {last}. {AGAIN}"
    )


def parse_count(word: str, name: object, what: str) -> int:
    if not (word.isascii() and word.isdecimal() and len(word) < 20):
        raise Error(f"{name} has a damaged header: {what} is {word[:40]!r}, which is no count. {AGAIN}")
    return int(word)


def _row(types: Sequence[np.dtype], counts: Sequence[int]) -> np.dtype:
    """Return a row's dtype. Its fields are f0, f1 and so on, since a file's own names can repeat."""
    return np.dtype([("", dtype, (count,)) for dtype, count in zip(types, counts, strict=True)])


def binary_columns(
    file: BinaryIO, types: Sequence[np.dtype], counts: Sequence[int], points: int
) -> Callable[[int], np.ndarray]:
    table = np.fromfile(file, _row(types, counts), points)
    return lambda index: table[f"f{index}"]


def ascii_columns(
    lines: Iterable[bytes], types: Sequence[np.dtype], counts: Sequence[int], points: int, name: object
) -> Callable[[int], np.ndarray]:
    """Parse `points` lines. Integers stay integers, since float64 cannot hold Unix nanoseconds."""
    # Colours and padding are printed in whatever type their writer liked, so narrow fields pass as floats.
    wide = [dtype if dtype.kind != "f" and dtype.itemsize == 8 else np.dtype(np.float64) for dtype in types]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*contained no data")
            table = np.loadtxt(lines, _row(wide, counts), ndmin=1, encoding="latin-1")
    except ValueError as error:
        cause = str(error).partition(";")[0].rstrip(".")[:200]
        raise Error(f"{name} is truncated or damaged after its header ({cause}). {AGAIN}") from None
    if len(table) != points:
        raise Error(f"{name} has {len(table):,} rows of points, and its header says {points:,}. {AGAIN}")

    def column(index: int) -> np.ndarray:
        values = table[f"f{index}"]
        with np.errstate(all="ignore"):
            stored = values.astype(types[index])
            if types[index].kind != "f":
                return stored if (stored == values).all() else values
            # Writers that declare float32 often print UTM coordinates and Unix times in full.
            return values if (np.abs(stored - values) > 1e-4).any() else stored

    return column
