"""Our own form: a folder of raw arrays that open by memory mapping, under a manifest of their hashes."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit.brain.source import Source
from bitforbit.brain.vocabulary import ANNOTATIONS
from bitforbit.brain.wiring import DTYPES, Wiring, digest_of
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.files import atomic_folder
from bitforbit.core.folders import LITTER

KIND = "connectome"
VERSION = 1
ARRAYS = {f"{name}.{np.dtype(dtype).name}": dtype for name, dtype in DTYPES.items()}
_ANNOTATIONS = "annotations.parquet"
_ABOUT = "about.json"  # Not in the manifest's body, which no hash covers.
_FILES = (*ARRAYS, _ANNOTATIONS, _ABOUT)


def folder_of(path: Path) -> Path | None:
    """The folder that `path` means, if we wrote it, even if it is damaged or holds no connectome."""
    folder = path.parent if path.name in (*_FILES, manifest.NAME) and path.is_file() else path
    ours = manifest.kind_of(folder) or any((folder / file).exists() for file in ARRAYS)
    return folder if ours else None


def check_free(folder: Path, overwrite: bool) -> None:
    """Refuse a place where writing would lose something."""
    try:
        if not folder.exists():
            return
        names = {path.name for path in folder.iterdir()} if folder.is_dir() else None
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror or error}. Choose another place.") from error
    if names == set():
        return
    if names is None or not manifest.holds(folder, KIND):
        raise Error(
            f"{folder} exists and is not a stored connectome, so it is left alone. Choose another place."
        )
    if others := sorted(names - {*_FILES, manifest.NAME} - LITTER):
        raise Error(
            f"{folder} already exists, and holds {others[0]} beside its connectome. Move that away, or "
            "choose another place."
        )
    if not overwrite:
        raise Error(
            f"{folder} already holds a connectome. Choose another place, or replace it with --overwrite "
            "(overwrite=True in Python)."
        )


def write(
    folder: Path,
    wiring: Wiring,
    annotations: pa.Table,
    name: str,
    source: Source,
    digest: str,
    overwrite: bool,
) -> None:
    check_free(folder, overwrite)
    with atomic_folder(folder, replace=overwrite) as partial:
        for file, array in zip(ARRAYS, wiring, strict=True):
            (partial / file).write_bytes(array.data)
        with (partial / _ANNOTATIONS).open("wb") as stream:
            pq.write_table(annotations, stream)
        about = {
            "name": name,
            "source": (source.origin or source).to_dict(),
            "digest": digest,
            "crc32": dict(zip(ARRAYS, map(_checksum, wiring), strict=True)),
        }
        (partial / _ABOUT).write_bytes(json.dumps(about, indent=1).encode())
        manifest.write(partial, KIND, VERSION, {"neurons": wiring.ids.size, "edges": wiring.targets.size})
        check_free(folder, overwrite)  # Writing takes a while, and something may have arrived.


def read(folder: Path) -> tuple[Wiring, pa.Table, str, Source, str]:
    """The arguments of `Connectome`, after every byte has been checked.

    The arrays are checked by CRC: without a processor's help, SHA-256 takes over a second at full size.
    """
    found = manifest.read(folder, KIND, VERSION)
    manifest.verify(folder, found, ARRAYS, hashes=False)
    manifest.verify(folder, found, [_ANNOTATIONS, _ABOUT])
    hashes = {file: found.files[file].sha256 for file in _FILES}
    try:
        wiring = Wiring(*(_mapped(folder / file, dtype) for file, dtype in ARRAYS.items()))
        with (folder / _ANNOTATIONS).open("rb") as stream:
            annotations = pq.ParquetFile(stream).read(use_threads=False)
        about = json.loads((folder / _ABOUT).read_bytes())
        name, origin = str(about["name"]), Source.from_dict(about["source"])
        checksums, digest = [about["crc32"][file] for file in ARRAYS], about["digest"]
        listed = digest_of(hashes[file] for file in ARRAYS)
    except (
        OSError,
        ValueError,
        OverflowError,
        KeyError,
        TypeError,
        RecursionError,
        pa.ArrowException,
    ) as error:
        raise manifest.damaged(folder, f"its files cannot be read ({error})") from error
    if tuple(annotations.column_names[: len(ANNOTATIONS)]) != ANNOTATIONS:
        raise manifest.damaged(folder, f"{_ANNOTATIONS} lacks a column")
    if listed != digest:
        raise manifest.damaged(folder, f"a hash in {manifest.NAME} has changed since it was written")
    with ThreadPoolExecutor(2) as pool:  # Two of the files hold nearly all the bytes.
        for file, actual, expected in zip(ARRAYS, pool.map(_checksum, wiring), checksums, strict=True):
            if actual != expected:
                raise manifest.damaged(folder, f"{file} has changed since it was written")
    source = replace(origin, format="stored", path=str(folder), files=hashes, arguments={}, origin=origin)
    return wiring, annotations, name, source, digest


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.data)


def _mapped(path: Path, dtype: str) -> np.ndarray:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)  # No map is empty.
