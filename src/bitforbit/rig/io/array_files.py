"""NumPy's files, and KITTI's bare floats. Nothing is ever unpickled."""

import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io import scan
from bitforbit.rig.io.errors import AGAIN, listed, option
from bitforbit.rig.io.options import CloudOptions, reject_unused
from bitforbit.rig.io.pose_columns import names_in

MAX_BYTES = 1 << 34
_MAX_COLUMNS = 64
_POINTS = ("points", "xyz", "cloud", "pointcloud", "point_cloud", "arr_0")
# NumPy parses a header as Python source, and zipfile has an exception for each way of being damaged.
_PARSE_ERRORS = (
    *(ValueError, TypeError, SyntaxError, IndexError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except _PARSE_ERRORS as error:
        raise Error(f"{path} is truncated or damaged ({str(error)[:200]}). {AGAIN}") from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    version_1 = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if version_1 else np.lib.format.read_array_header_2_0)(file)


def _array(file: IO[bytes], size: int, name: object) -> np.ndarray:
    shape, fortran_order, dtype = _header(file)
    if dtype.hasobject:
        raise Error(f"{name} holds Python objects, which are not safe to load. Save an array of numbers.")
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or max([needed, *shape]) > MAX_BYTES:
        raise Error(f"{name} claims the shape {shape}, and the limit is {MAX_BYTES:,} bytes. Save a part.")
    scan.check_length(name, needed, size - file.tell())
    return np.frombuffer(file.read(needed), dtype).reshape(shape, order="F" if fortran_order else "C")


def read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file, _parsing(path):
        return _array(file, path.stat().st_size, path)


def shape_of(path: Path) -> tuple[int, ...]:
    with path.open("rb") as file, _parsing(path):
        return _header(file)[0]


def _fields_of(
    array: np.ndarray, path: Path, options: CloudOptions, notes: list[str]
) -> dict[str, np.ndarray]:
    if array.dtype.names:
        reject_unused(options, ["columns"], f"{path}, which names its fields")
        return {name: array.reshape(-1)[name] for name in array.dtype.names}
    if array.ndim < 2 or not 3 <= array.shape[-1] <= _MAX_COLUMNS or array.dtype.kind not in "fiu":
        raise Error(f"{path} holds {array.dtype} of shape {array.shape}. Save floats of shape (n, 3).")
    width = array.shape[-1]
    table = array.reshape(-1, width)
    if options.columns is not None:
        return _columns(table, names_in(options.columns), path)
    if width > 3:
        remedy = f"Name the columns with {option('columns')}, as in 'x,y,z,intensity,time'"
        with np.errstate(invalid="ignore"):
            if (table[1:, 0] >= table[:-1, 0]).all():
                raise Error(f"{path} has {width} columns, and the first never falls, like a time. {remedy}.")
        if options.times is not False:
            notes.append(f"The first 3 of {width} columns are read as x, y and z. {remedy} to read times.")
    return _columns(table, [*"xyz", *(f"column_{index}" for index in range(3, width))], path)


def _columns(table: np.ndarray, names: list[str], path: Path) -> dict[str, np.ndarray]:
    kept = [name for name in names if name != "_"]
    if len(names) != table.shape[1] or len(set(kept)) != len(kept):
        raise Error(
            f"{path} has {table.shape[1]} columns, and {option('columns')} names {listed(names)}. Name each "
            "once, with _ for those that do not matter."
        )
    return {name: values for name, values in zip(names, table.T, strict=True) if name != "_"}


def _fields(form: str, named: dict[str, np.ndarray], path: Path) -> scan.Fields:
    values = list(named.values())
    scan.check_size(path, max(map(len, values), default=0), len(values), 0)
    return scan.Fields(form, list(named), values.__getitem__)


def read_npy(path: Path, options: CloudOptions, notes: list[str]) -> scan.Fields:
    return _fields("NumPy array", _fields_of(read_array(path), path, options, notes), path)


def read_npz(path: Path, options: CloudOptions, notes: list[str]) -> scan.Fields:
    """Read an array of points, or x, y and z, and any array of times beside them."""
    with _parsing(path), zipfile.ZipFile(path) as archive:
        members = {item.filename[:-4]: item for item in archive.infolist() if item.filename.endswith(".npy")}

        def load(name: str) -> np.ndarray:
            with archive.open(members[name]) as file:
                return _array(file, members[name].file_size, f"{name[:80]} in {path}")

        def size_of(name: str) -> int:
            with archive.open(members[name]) as file:
                return math.prod(_header(file)[0])

        point_arrays = list(members) if len(members) == 1 else [name for name in members if name in _POINTS]
        if len(point_arrays) == 1:
            named = _fields_of(load(point_arrays[0]), path, options, notes)
        elif members.keys() >= set("xyz"):
            reject_unused(options, ["columns"], f"{path}, which names its fields")
            named = {"x": load("x").reshape(-1)}
        else:
            raise Error(
                f"{path} holds the arrays {listed(members)}. Save points and times, under those names."
            )
        count = max(map(len, named.values()), default=0)
        for name in members:
            if name in named or (name in point_arrays and len(point_arrays) == 1):
                continue
            wanted = options.times is not False and (scan.is_time(name) or name == options.time_field)
            if size_of(name) == count and (wanted or name in ("y", "z")):
                named[name] = load(name).reshape(-1)
            elif wanted and size_of(name) == 1:
                named[name] = np.repeat(load(name).reshape(-1), count)
            elif wanted or name in ("y", "z"):
                raise Error(f"{path} has {count:,} points and {size_of(name):,} in {name}. Save one a point.")
    return _fields("NumPy archive", named, path)


def read_bin(path: Path, options: CloudOptions) -> scan.Fields:
    nuscenes = path.name.lower().endswith(".pcd.bin")
    names = (
        [*"xyz", "intensity", *["ring"] * nuscenes] if options.columns is None else names_in(options.columns)
    )
    remedy = f"If it is whole, name its float32 columns with {option('columns')}, as in 'x,y,z,_,_'."
    points, extra_bytes = divmod(path.stat().st_size, 4 * len(names))
    if extra_bytes:
        raise Error(f"{path} is truncated, or does not have {len(names)} float32 values a point. {remedy}")
    scan.check_size(path, points, len(names), 0)
    table = np.fromfile(path, "<f4").reshape(-1, len(names))
    named = _columns(table, names, path)
    # With the wrong width, coordinates land among the intensities; with the wrong type, values are huge.
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.stack([named.get(axis, table[:, 0])[:4096] for axis in "xyz"]))
        implausible = (np.isfinite(sizes) & (sizes > 1e9)).sum() > sizes.size / 100
        if implausible or (options.columns is None and (table[:, 3:] < -1).sum() > points / 200):
            raise Error(f"{path} does not read as float32 {', '.join(names)}. {remedy}")
    return _fields("nuScenes .bin" if nuscenes else "KITTI .bin", named, path)
