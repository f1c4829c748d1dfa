"""The one way in which a result is saved: as a folder under a manifest, whole or not at all."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bitforbit.core import files, manifest
from bitforbit.core.errors import Error


def folder_at(path: object, kind: str) -> Path:
    """The saved folder that a user named, or a file in it, restored first if its writer was killed."""
    folder = files.user_path(path, f"Name the {kind}'s folder.")
    if not os.path.lexists(folder):
        files.recover(folder.parent)
    files.recover(folder)
    return folder


@dataclass(frozen=True)
class Draft:
    """A folder being written. Files go into `folder`, which becomes `path`; `body` goes into the manifest."""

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
        """The folder that a user named. Every reader starts here, so that a killed save is recovered."""
        return folder_at(path, self.kind)

    def is_in(self, folder: Path) -> bool:
        """Whether the folder holds this kind of result, in any version of the format."""
        return manifest.kind_of(folder) == self.kind

    def read(self, folder: Path) -> manifest.Manifest:
        return manifest.read(folder, self.kind, self.version)

    def free(self, path: object, overwrite: bool) -> Path:
        """Return the folder, after checking that it can be written and that writing would lose nothing."""
        folder = self.at(path)
        place = Path(os.path.realpath(folder))
        try:
            pinned = files.is_pinned(place)
            if Path.cwd().is_relative_to(place) and not (pinned and Path.cwd() == place):
                raise Error(
                    f"{folder} is or holds the current folder, so it is left alone. Name a new folder."
                )
            written_in = place if pinned else next(parent for parent in place.parents if parent.exists())
            tempfile.TemporaryFile(dir=written_in).close()
            try:
                place.stat()
            except FileNotFoundError:
                return folder
            if not place.is_dir() or files.entries(place):
                self._check_replaceable(folder, overwrite)
        except OSError as error:
            raise files.unwritable(folder, error) from error
        return folder

    def edited(self, folder: Path) -> list[str]:
        """The files that differ from what was saved. A missing or empty file holds nothing to lose."""
        return [
            name
            for name, saved in self.read(folder).files.items()
            if (path := folder / name).is_file()
            and (size := path.stat().st_size)
            and (size != saved.size or files.sha256_of(path) != saved.sha256)
        ]

    def _check_replaceable(self, folder: Path, overwrite: bool) -> None:
        if not self.is_in(folder):
            raise Error(
                f"{folder} exists and is not a saved {self.kind}, so it is left alone. Choose another place."
            )
        if added := self._added_file(folder):
            raise Error(
                f"{folder} already exists, and holds {added} beside its {self.kind}. Move that away, or "
                "choose another place."
            )
        if not overwrite:
            raise Error(
                f"{folder} already holds a {self.kind}. Choose another place, or replace it with --overwrite "
                "(overwrite=True in Python)."
            )
        if edited := self.edited(folder):
            raise Error(
                f"{folder} is left alone, because {edited[0]} has changed since it was saved. Move that file "
                "away or delete it, or choose another place."
            )

    def _added_file(self, folder: Path) -> Path | None:
        """The first entry that was not saved with the folder."""
        saved = [Path(name) for name in self.names or self.read(folder).files]
        expected = {Path(manifest.NAME), *saved, *(parent for file in saved for parent in file.parents)}
        for entry in files.entries(folder):
            for path in entry, *(() if self.names else sorted(entry.rglob("*"))):
                ignored = path.name in files.SYSTEM_FILES or path.match(".*.partial")
                if not ignored and path.relative_to(folder) not in expected:
                    return path.relative_to(folder)
        return None

    @contextmanager
    def writing(self, path: object, overwrite: bool) -> Iterator[Draft]:
        """Yield a draft to fill. `overwrite` replaces an unedited folder of this kind, and nothing else."""
        place = self.free(path, overwrite)
        with files.atomic_folder(place, replace=overwrite) as partial:
            yield (draft := Draft(place, partial))
            manifest.write(partial, self.kind, self.version, draft.body)
            self.free(place, overwrite)  # Writing takes a while, and something may have arrived.
