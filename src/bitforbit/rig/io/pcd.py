"""The Point Cloud Library's files."""

import itertools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io import scan
from bitforbit.rig.io.errors import AGAIN, optional

_TYPES = {(kind.upper(), size): f"<{kind}{size}" for kind in "iuf" for size in "1248" if kind + size != "f1"}
_MAX_LZF_RATIO = 88  # Three bytes repeat at most 264.


def read(path: Path, notes: list[str]) -> scan.Fields:
    with path.open("rb") as file:
        header = {words[0].upper(): words[1:] for words in scan.header_lines(file, path, "DATA")}
        names, types, counts, points = _layout(header, path)
        sizes = [dtype.itemsize * count for dtype, count in zip(types, counts, strict=True)]
        scan.check_size(path, points, len(names), sum(sizes))
        encoding, remaining = " ".join(header["DATA"]).lower(), path.stat().st_size - file.tell()
        if encoding == "ascii":
            scan.check_length(path, 2 * sum(counts) * points - 1, remaining)
            column = scan.ascii_columns(file, types, counts, points, path)
        elif encoding == "binary":
            scan.check_length(path, sum(sizes) * points, remaining)
            column = scan.binary_columns(file, types, counts, points)
            scan.check_end(file, path, points)
        elif encoding == "binary_compressed":
            column = _decompress(file, remaining, names, types, sizes, points, path)
        else:
            raise Error(f"{path} has DATA {encoding[:40]!r}. Save it as ascii, binary or binary_compressed.")
    if not _is_origin(header.get("VIEWPOINT")):
        notes.append("The PCD's VIEWPOINT is not applied. Check that the points are in the sensor's frame.")
    return scan.Fields(f"PCD {encoding}", names, column)


def _is_origin(viewpoint: list[str] | None) -> bool:
    try:
        return viewpoint is None or list(map(float, viewpoint)) == [0, 0, 0, 1, 0, 0, 0]
    except ValueError:
        return False


def _layout(header: dict[str, list[str]], path: Path) -> tuple[list[str], list[np.dtype], list[int], int]:
    names = header.get("FIELDS", [])
    header = {"COUNT": ["1"] * len(names), "HEIGHT": ["1"]} | header
    for key in ("FIELDS", "SIZE", "TYPE", "COUNT"):
        if not names or len(header.get(key, [])) != len(names):
            raise Error(f"{path} has a damaged header: {key} does not have one entry a field. {AGAIN}")
    types = []
    for name, kind, size in zip(names, header["TYPE"], header["SIZE"], strict=True):
        if (kind.upper(), size) not in _TYPES:
            raise Error(f"{path}: {name[:40]} has the unknown type {kind[:9]} of size {size[:9]}. {AGAIN}")
        types.append(np.dtype(_TYPES[kind.upper(), size]))
    counts = [scan.parse_count(word, path, "COUNT") for word in header["COUNT"]]
    if 0 in counts:
        raise Error(f"{path} has a damaged header: a field has COUNT 0. {AGAIN}")

    def count(key: str) -> int:
        return scan.parse_count(" ".join(header.get(key, [])), path, key)

    points = count("WIDTH") * count("HEIGHT") if "WIDTH" in header else count("POINTS")
    if not points and "POINTS" in header:  # PCL writes no shape for a cloud that was filled point by point.
        points = count("POINTS")
    if "POINTS" in header and count("POINTS") != points:
        raise Error(f"{path} has POINTS {count('POINTS'):,}, but WIDTH x HEIGHT is {points:,}. {AGAIN}")
    return names, types, counts, points


def _decompress(
    file: BinaryIO,
    remaining: int,
    names: list[str],
    types: list[np.dtype],
    sizes: list[int],
    points: int,
    path: Path,
) -> Callable[[int], np.ndarray]:
    """Decompress the data. It is stored field by field; a field with a COUNT keeps each point's together."""
    data = b""
    if points:
        scan.check_length(path, 8, remaining)
        packed, size = struct.unpack("<II", file.read(8))
        scan.check_length(path, packed, remaining - 8)
        if size != sum(sizes) * points:  # PCL leaves padding out of the data, and other writers keep it.
            sizes = [0 if name == "_" else width for name, width in zip(names, sizes, strict=True)]
        if size != sum(sizes) * points or size > _MAX_LZF_RATIO * packed:
            raise Error(f"{path} is damaged: its {points:,} points cannot unpack to {size:,} bytes. {AGAIN}")
        lzf = optional("lzf", f"The compressed file {path}")
        try:
            data = lzf.decompress(file.read(packed), size) or b""
        except ValueError:
            data = b""
        if len(data) != size:
            raise Error(f"{path} is damaged: its points do not unpack. {AGAIN}")
    starts = [0, *itertools.accumulate(size * points for size in sizes)]

    def column(index: int) -> np.ndarray:
        values = np.frombuffer(memoryview(data)[starts[index] : starts[index + 1]], types[index])
        return values.reshape(points, sizes[index] // types[index].itemsize)

    return column
