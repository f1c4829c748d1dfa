"""The one way in which a result is saved: as a folder under a manifest, whole or not at all."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.files import atomic_folder, unwritable

_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def folder_at(path: object, kind: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise Error(f"{path!r:.60} is not a path. Name the {kind}'s folder.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


@dataclass(frozen=True)
class Draft:
    """Files go into `folder`, which becomes `path`, and `body` goes into the manifest."""

    path: Path
    folder: Path
    body: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    """A kind of saved folder. Its own files are those of its manifest, unless `names` lists them."""

    kind: str
    version: int
    names: Collection[str] = ()

    def at(self, path: object) -> Path:
        return folder_at(path, self.kind)

    def is_in(self, folder: Path) -> bool:
        """In any version."""
        return manifest.kind_of(folder) == self.kind

    def read(self, folder: Path) -> manifest.Manifest:
        return manifest.read(folder, self.kind, self.version)

    def free(self, path: object, overwrite: bool) -> Path:
        """The folder, unless it cannot be written or writing would lose something."""
        folder = self.at(path)
        try:
            place = Path(os.path.realpath(folder))
            if Path.cwd().is_relative_to(place):
                raise Error(
                    f"{folder} is or holds the current folder, so it is left alone. Name a new folder."
                )
            tempfile.TemporaryFile(dir=next(each for each in place.parents if each.exists())).close()
            try:
                place.stat()
            except FileNotFoundError:
                return folder
            if place.is_dir() and not any(place.iterdir()):
                return folder
            if not self.is_in(place):
                raise Error(
                    f"{folder} exists and is not a saved {self.kind}, so it is left alone. Choose another "
                    "place."
                )
            stranger = self._stranger(place)
        except OSError as error:
            raise unwritable(folder, error) from error
        if stranger:
            raise Error(
                f"{folder} already exists, and holds {stranger} beside its {self.kind}. Move that away, or "
                "choose another place."
            )
        if not overwrite:
            raise Error(
                f"{folder} already holds a {self.kind}. Choose another place, or replace it with --overwrite "
                "(overwrite=True in Python)."
            )
        return folder

    def _stranger(self, folder: Path) -> Path | None:
        """Something in the folder that was not saved with it."""
        files = [Path(name) for name in self.names or self.read(folder).files]
        own = {Path(manifest.NAME), *files, *(parent for file in files for parent in file.parents)}
        for each in sorted(folder.iterdir() if self.names else folder.rglob("*")):
            found = each.relative_to(folder)
            if found not in own and each.name not in _LITTER and not each.match(".*.partial"):
                return found
        return None

    @contextmanager
    def writing(self, path: object, overwrite: bool) -> Iterator[Draft]:
        """`overwrite` replaces an earlier folder of this kind, and nothing else."""
        place = self.free(path, overwrite)
        with atomic_folder(place, replace=overwrite) as partial:
            yield (draft := Draft(place, partial))
            manifest.write(partial, self.kind, self.version, draft.body)
            self.free(place, overwrite)  # Writing takes a while, and something may have arrived.
