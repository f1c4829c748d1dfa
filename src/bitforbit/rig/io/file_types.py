"""Detects what a path holds, by its first bytes where they tell and otherwise by its name."""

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
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_SIGNATURES = {b"\x93NUMPY": "npy", b"#ROSBAG": "bag", b"\x89MCAP": "bag", b"SQLite format 3": "bag"}
_UNSUPPORTED = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"LASF": "LAS or LAZ. Convert it to PCD or PLY, in the sensor's own frame",
    b"ASTM-E57": "E57. Convert it to PCD or PLY, in the sensor's own frame",
    b"\xd4\xc3\xb2\xa1": "a packet capture. Decode it with the sensor's driver",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PK\x03\x04": "a workbook or a zip archive. Unpack an archive; save a sheet as CSV",
}


def list_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    # macOS leaves a hidden file beside each that it copies.
    visible = (file for file in folder.iterdir() if not file.name.startswith("."))
    return sorted(file for file in visible if file.suffix.lower() in suffixes and not file.is_dir())


def inner_suffix(path: Path) -> str:
    """Return the suffix in lower case, or for a compressed file the one before it."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def detect(path: Path) -> str:
    """Return a key of `NAMES`."""
    if path.is_dir():
        return "bag" if list_files(path, BAGS) and not list_files(path, SCANS) else "folder"
    if not path.is_file():
        raise Error(f"{path} is a broken link, a pipe or a device. Put a file in its place.")
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(b"\xef\xbb\xbf")
    suffix = path.suffix.lower()
    if not start:
        raise Error(f"{path} is empty. {AGAIN}")
    if start.startswith(b"PK") and (suffix == ".npz" or b".npy" in start):
        return "npz"
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    for signature, what in _UNSUPPORTED.items():
        # Bare floats can start with any four bytes.
        if start.startswith(signature) and (suffix != ".bin" or len(signature) > 4):
            raise Error(f"{path} is {what}.")
    if re.match(rb"\s*ply\s", start, re.IGNORECASE):
        return "ply"
    if re.search(rb"^(# \.PCD|FIELDS\s)", start, re.MULTILINE):
        return "pcd"
    if suffix in _COMPRESSED and inner_suffix(path) in SCANS + BAGS:  # Only text is unpacked as it is read.
        raise Error(f"{path} is compressed. Unpack it; for a ROS 2 bag, give its folder.")
    if suffix in (".pcd", ".ply", ".npy", ".npz", ".bag", ".mcap", ".db3"):
        raise Error(f"{path} does not start as a {suffix} file does, but with {start[:20]!r}. {AGAIN}")
    return "bin" if suffix == ".bin" else "text"
