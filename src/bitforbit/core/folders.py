"""Where a result may be saved without losing anything."""

import os
import tempfile
from pathlib import Path

from bitforbit.core import manifest
from bitforbit.core.errors import Error

LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def folder_at(path: object, kind: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise Error(f"{path!r:.60} is not a path. Name the {kind}'s folder.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def check_free(folder: Path, kind: str, version: int, overwrite: bool) -> None:
    """Refuse a place that cannot be written, or where writing would lose something."""
    try:
        place = Path(os.path.realpath(folder))
        if Path.cwd().is_relative_to(place):
            raise Error(f"{folder} is or holds the current folder, so it is left alone. Name a new folder.")
        tempfile.TemporaryFile(dir=next(each for each in place.parents if each.exists())).close()
        try:
            place.stat()
        except FileNotFoundError:
            return
        if place.is_dir() and not any(place.iterdir()):
            return
        if not manifest.holds(place, kind):
            raise Error(
                f"{folder} exists and is not a saved {kind}, so it is left alone. Choose another place."
            )
        stranger = _stranger(place, kind, version)
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror or error}. Choose another place.") from error
    if stranger:
        raise Error(
            f"{folder} already exists, and holds {stranger} beside its {kind}. Move that away, or "
            "choose another place."
        )
    if not overwrite:
        raise Error(
            f"{folder} already holds a {kind}. Choose another place, or replace it with --overwrite "
            "(overwrite=True in Python)."
        )


def _stranger(folder: Path, kind: str, version: int) -> Path | None:
    """Something in the folder that was not saved with it."""
    files = [Path(name) for name in manifest.read(folder, kind, version).files]
    own = {Path(manifest.NAME), *files, *(parent for file in files for parent in file.parents)}
    found = (each.relative_to(folder) for each in folder.rglob("*") if each.name not in LITTER)
    return next((each for each in found if each not in own), None)
