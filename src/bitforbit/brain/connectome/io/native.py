"""Our own form: a folder of raw arrays that open by memory mapping, under a manifest of their hashes."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit.brain.connectome.annotations import ANNOTATIONS
from bitforbit.brain.connectome.csr import DTYPES, Wiring, digest_of
from bitforbit.brain.connectome.provenance import Source
from bitforbit.core import manifest
from bitforbit.core.folders import Format

ARRAYS = {f"{name}.{np.dtype(dtype).name}": dtype for name, dtype in DTYPES.items()}
_ANNOTATIONS = "annotations.parquet"
_ABOUT = "about.json"  # Not in the manifest's body, which no hash covers.
_FILES = (*ARRAYS, _ANNOTATIONS, _ABOUT)
FORMAT = Format("connectome", 1, _FILES)


def folder_of(path: Path) -> Path | None:
    """The folder that `path` means, if we wrote it, even if it is damaged or holds no connectome."""
    folder = path.parent if path.name in (*_FILES, manifest.NAME) and path.is_file() else path
    ours = manifest.kind_of(folder) or any((folder / file).exists() for file in ARRAYS)
    return folder if ours else None


def write(
    path: object,
    wiring: Wiring,
    annotations: pa.Table,
    name: str,
    source: Source,
    digest: str,
    overwrite: bool,
) -> Path:
    with FORMAT.writing(path, overwrite) as draft:
        for file, array in zip(ARRAYS, wiring, strict=True):
            (draft.folder / file).write_bytes(array.data)
        with (draft.folder / _ANNOTATIONS).open("wb") as stream:
            pq.write_table(annotations, stream)
        about = {
            "name": name,
            "source": replace(source.origin or source, transmitters=source.transmitters).to_dict(),
            "digest": digest,
            "crc32": dict(zip(ARRAYS, map(_checksum, wiring), strict=True)),
        }
        (draft.folder / _ABOUT).write_bytes(json.dumps(about, indent=1).encode())
        draft.body.update(neurons=wiring.ids.size, edges=wiring.targets.size)
    return draft.path


def read(folder: Path) -> tuple[Wiring, pa.Table, str, Source, str]:
    """The arguments of `Connectome`, after every byte has been checked.

    The arrays are checked by CRC: without a processor's help, SHA-256 takes over a second at full size.
    """
    contents = FORMAT.read(folder)
    manifest.verify(folder, contents, ARRAYS, hashes=False)
    manifest.verify(folder, contents, [_ANNOTATIONS, _ABOUT])
    hashes = {file: contents.files[file].sha256 for file in _FILES}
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
