"""Scans in files: one, or a folder of them, with the times that their names or a list give."""

import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.rig.io import array_files, file_types, pcd, ply, text, timestamps
from bitforbit.rig.io import scan as scans
from bitforbit.rig.io.errors import listed, option, reading
from bitforbit.rig.io.options import CloudOptions, reject_unused
from bitforbit.rig.io.pose_tables import TIMES_FILES
from bitforbit.rig.io.records import Info

_MIN_SCAN_INTERVAL_S = 0.004
# Seconds and nanoseconds are often joined by an underscore.
_NUMBER = re.compile(r"(?<!\d)(?:(\d{10})[_-](\d{9}|\d{6})|(\d{1,20})(?:\.(\d{1,20}))?)(?!\d)", re.ASCII)


def read_scans(
    path: Path, options: CloudOptions, notes: list[str], progress: Progress
) -> tuple[list[scans.Scan], Info]:
    reject_unused(options, ("topic", "frame_id", "recorded_time"), f"{path}, which is no bag")
    files = _scan_files(path) if path.is_dir() else [path]
    if len(files) > 1:
        reject_unused(options, ["scan_time_s"], f"{path}, which holds several scans")
    stamps, reason = None, None
    if options.times is not False or options.windowed:
        stamps, reason = _stamps(path, files, options)
    chosen = np.arange(len(files)) if stamps is None else np.argsort(stamps, kind="stable")
    if options.windowed and stamps is not None and path.is_dir():
        chosen = chosen[options.within(np.round(stamps[chosen] - stamps.min(), 6))]
        if not len(chosen):
            raise Error(
                f"{path} lasts {np.ptp(stamps):.3f} s, and has no scan in that part. Change "
                f"{option('start_s')}."
            )
    chosen = chosen[:: options.every]

    def read() -> Iterator[scans.Scan]:
        for done, index in enumerate(chosen):
            progress(f"Reading {path.name}", done, len(chosen))
            scan = scans.make_scan(str(files[index]), _fields(files[index], options, notes), options)
            scan.stamp_s = None if stamps is None else float(stamps[index])
            yield scan

    info = Info(str(path), "cloud", "folder" * path.is_dir(), time_reason=reason)
    return scans.collect(read(), path), info


def _fields(path: Path, options: CloudOptions, notes: list[str]) -> scans.Fields:
    kind = file_types.detect(path)
    if kind in ("pcd", "ply"):
        reject_unused(options, ["columns"], f"{path}, which names its fields")
        return pcd.read(path, notes) if kind == "pcd" else ply.read(path)
    if kind in ("npy", "npz"):
        return (array_files.read_npy if kind == "npy" else array_files.read_npz)(path, options, notes)
    if kind == "bin":
        return array_files.read_bin(path, options)
    raise Error(
        f"{path} is {file_types.NAMES[kind]}, not a cloud. Give PCD, PLY, .bin, NumPy, a folder or a bag."
    )


def _natural_order(path: Path) -> tuple[list[str | Decimal], str]:
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.stem.casefold())
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _scan_files(folder: Path) -> list[Path]:
    files = file_types.list_files(folder, file_types.SCANS)
    if not files:
        for name in ("data", "velodyne"):  # KITTI's raw and odometry sets.
            if (folder / name).is_dir():
                return _scan_files(folder / name)
        raise Error(
            f"{folder} holds no file ending in {listed(file_types.SCANS)}. Give the folder of the scans."
        )
    if len(suffixes := sorted({file.suffix.lower() for file in files})) > 1:
        raise Error(f"{folder} mixes {listed(suffixes)} files. Keep one sensor's scans there, in one format.")
    files.sort(key=_natural_order)
    series = {re.sub(r"[\d\W_]+", "", file.stem.casefold()): file.name for file in files}
    if len(series) > 1:
        raise Error(
            f"The names in {folder} differ in more than their numbers ({listed(series.values(), 4)}), so "
            "they may be several sensors' scans. Give one file, or a folder of one numbered series."
        )
    return files


def _stamps(path: Path, files: list[Path], options: CloudOptions) -> tuple[np.ndarray | None, str | None]:
    if options.scan_time_s is not None:
        return np.array([float(options.scan_time_s)]), "the scan's time was given"
    location, home = options.times_file, files[0].parent
    if location is None and path.is_dir():
        homes = [home, home.absolute().parent] if home.absolute().name in ("data", "velodyne") else [home]
        location = next(filter(Path.is_file, (home / name for home in homes for name in TIMES_FILES)), None)
    if location is None:
        stamps = _stamps_in_names(files, str(path), options)
        return (stamps.seconds, f"scan times are from the names: {stamps.reason}") if stamps else (None, None)
    with reading(location) as file:
        stamps = text.read_times(file, options.stamp_unit, "stamp_unit", options.utc_offset_h)
    if len(stamps.seconds) != len(files):
        raise Error(
            f"{path} has {len(files):,} scans and {file} has {len(stamps.seconds):,} times. Give one time a "
            f"scan with {option('times_file')}."
        )
    return stamps.seconds, f"scan times are from {file.name}: {stamps.reason}"


def _stamps_in_names(files: list[Path], where: str, options: CloudOptions) -> timestamps.Stamps | None:
    stamps = _numeric_stamps(files, where, options) or _date_stamps(files, options)
    if stamps and len(files) > 1 and np.median(np.diff(np.sort(stamps.seconds))) < _MIN_SCAN_INTERVAL_S:
        return None  # A counter after the recording's start looks like a fraction of a second.
    return stamps


def _numeric_stamps(files: list[Path], where: str, options: CloudOptions) -> timestamps.Stamps | None:
    """Find scan times among the names' numbers. Small integers are counters, unless a unit is given."""
    matches = [_NUMBER.findall(timestamps.DATE.sub("", file.stem)) for file in files]
    rows = [[Decimal(f"{a or c}.{b or d or 0}") for a, b, c, d in numbers] for numbers in matches]
    if len({len(row) for row in rows}) > 1:
        return None
    columns = [column for column in zip(*rows, strict=True) if len(set(column)) == len(files)]
    unix = [column for column in columns if timestamps.unix_unit(float(min(column)), float(max(column)))]
    if not options.stamp_unit:  # Whole seconds say when a recording began, not when a scan did.
        unix = [column for column in unix if max(column) > 10**11 or any(value % 1 for value in column)]
        columns = [column for column in columns if len(column) > 1 and any(value % 1 for value in column)]
    if len(candidates := unix or columns) != 1:
        return None
    return timestamps.from_numbers(candidates[0], f"The names in {where}", options.stamp_unit, "stamp_unit")


def _date_stamps(files: list[Path], options: CloudOptions) -> timestamps.Stamps | None:
    dates = [match for file in files if (match := timestamps.DATE.search(file.stem))]
    moments = [each for match in dates if (each := timestamps.date_seconds(match[0], options.utc_offset_h))]
    if len(set(moments)) != len(files) or not any(match["fraction"] for match in dates):
        return None
    return timestamps.from_dates(moments, bool(dates[0]["zone"]), options.utc_offset_h)
