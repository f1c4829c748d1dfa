"""What a path holds, by its bytes wherever they tell."""

import re
from pathlib import Path

from bitforbit.core.errors import Error
from bitforbit.rig.io.errors import AGAIN

NAMES = {
    "pcd": "a PCD file",
    "ply": "a PLY file",
    "bin": "a file of bare points",
    "npy": "a NumPy array",
    "npz": "a NumPy archive",
    "bag": "a bag",
    "folder": "a folder",
    "text": "text",
}
SCANS = (".pcd", ".ply", ".bin", ".npy", ".npz")
BAGS = (".bag", ".db3", ".mcap", ".zstd")
_MARKS = {b"\x93NUMPY": "npy", b"#ROSBAG": "bag", b"\x89MCAP": "bag", b"SQLite format 3": "bag"}
_UNREAD = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"LASF": "LAS or LAZ. Convert it to PCD or PLY, in the sensor's own frame",
    b"ASTM-E57": "E57. Convert it to PCD or PLY, in the sensor's own frame",
    b"\xd4\xc3\xb2\xa1": "a packet capture. Decode it with the sensor's driver",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PK\x03\x04": "a workbook or a zip archive. Unpack an archive; save a sheet as CSV",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or give the bag's folder",
}


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    # macOS leaves a hidden file beside each that it copies.
    visible = (each for each in folder.iterdir() if not each.name.startswith("."))
    return sorted(each for each in visible if each.suffix.lower() in suffixes and not each.is_dir())


def of(path: Path) -> str:
    """A key of NAMES."""
    if path.is_dir():
        return "bag" if files_in(path, BAGS) and not files_in(path, SCANS) else "folder"
    if not path.is_file():
        raise Error(f"{path} is a broken link, a pipe or a device. Put a file in its place.")
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(b"\xef\xbb\xbf")
    suffix = path.suffix.lower()
    if not start:
        raise Error(f"{path} is empty. {AGAIN}")
    if start.startswith(b"PK") and (suffix == ".npz" or b".npy" in start):
        return "npz"
    for mark, kind in _MARKS.items():
        if start.startswith(mark):
            return kind
    for mark, what in _UNREAD.items():
        if start.startswith(mark) and (suffix != ".bin" or len(mark) > 4):  # Bare floats can be any bytes.
            raise Error(f"{path} is {what}.")
    if re.match(rb"\s*ply\s", start, re.IGNORECASE):
        return "ply"
    if re.search(rb"^(# \.PCD|FIELDS\s)", start, re.MULTILINE):
        return "pcd"
    if suffix in (".pcd", ".ply", ".npy", ".npz", ".bag", ".mcap", ".db3"):
        raise Error(f"{path} does not start as a {suffix} file does, but with {start[:20]!r}. {AGAIN}")
    return "bin" if suffix == ".bin" else "text"
