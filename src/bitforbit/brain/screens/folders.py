"""The folder of a screen or a sweep: making, resuming, finishing and reading it."""

import glob
import hashlib
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from bitforbit.brain.screens.conditions import Conditions
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.screens.records import Records, check_room
from bitforbit.core import files, manifest, versions
from bitforbit.core.errors import Error
from bitforbit.core.folders import Format
from bitforbit.core.jsonable import jsonable

DESIGN, ARRAYS, TEXT, RECORDS = "design.json", "design.npz", "experiment.toml", "conditions.bin"
STAGED = ".staged"  # a copy of the connectome, while workers need it
OWN_FILES = (DESIGN, ARRAYS, TEXT, RECORDS, STAGED)  # Any other is worked out from these.

D = TypeVar("D", bound=Conditions)


@dataclass(frozen=True, eq=False)
class Stored(Generic[D]):
    folder: Path
    design: D
    provenance: Provenance
    salt: str  # of the records' checksums
    digest: str | None  # once it is finished

    def records(self, mode: str) -> Records:
        return Records(self.design, self.folder / RECORDS, self.salt, mode)


class ResumableFormat(Format, ABC, Generic[D]):
    """A folder in which a design's conditions are stored as they end."""

    @abstractmethod
    def encode(self, design: D, arrays: dict[str, Any], /) -> dict[str, Any]:
        """The design as JSON. Its arrays go to `arrays`."""

    @abstractmethod
    def decode(self, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray], /) -> D:
        """A user's model comes back without its equations. Raises one of `manifest.MALFORMED`."""

    @abstractmethod
    def decisive(self, design: D, /) -> dict[str, Any]:
        """Each thing that decides the result, by a name that users know, as plain values and arrays."""

    def resumed(self, stored: D, planned: D) -> D:
        """The design to go on with, of two that give the same result."""
        return planned

    def earlier_defaults(self, stored: D, changed: list[str]) -> list[str]:
        """Keys that would undo a difference which the user may not have made."""
        return []

    @property
    def derived(self) -> list[str]:
        return [name for name in self.names if name not in OWN_FILES]

    def open(self, folder: Path) -> Stored[D]:
        contents = self.read(folder)
        manifest.verify(folder, contents, [DESIGN, ARRAYS])
        try:
            fields = json.loads((folder / DESIGN).read_bytes())
            text = (
                (folder / TEXT).read_bytes().decode(errors="replace") if (folder / TEXT).is_file() else None
            )
            with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
                design = self.decode(fields["design"], arrays)
                provenance = Provenance.decoded(fields["origin"], arrays, folder, text)
            return Stored(folder, design, provenance, fields["salt"], contents.body["digest"])
        except manifest.MALFORMED as error:
            raise manifest.damaged(folder, f"its design is incomplete or malformed ({error!r})") from error

    def open_finished(self, folder: Path) -> tuple[Stored[D], Records, str]:
        """A folder whose records are all there, with their digest."""
        records = (stored := self.open(folder)).records("rb")
        if stored.digest is None:
            done = records.count - sum(map(len, records.missing()))
            raise Error(
                f"{folder} is unfinished, with {done:,} of {records.count:,} conditions. Run the same "
                f"{self.kind} again, and it goes on from there."
            )
        return stored, records, self.finish(stored, records)

    def verify(self, folder: Path) -> None:
        """Raise an `Error` unless the folder is finished, and has all of its derived files or none."""
        records = self.open_finished(folder)[1]
        if (folder / RECORDS).stat().st_size != records.count * records.dtype.itemsize:
            raise manifest.damaged(folder, f"{RECORDS} goes on after its last condition")
        missing = [name for name in self.derived if not (folder / name).is_file()]
        if 0 < len(missing) < len(self.derived):
            raise manifest.damaged(folder, f"{missing[0]} is missing")

    def write(
        self,
        folder: Path,
        overwrite: bool,
        design: D,
        provenance: Provenance,
        records: Records | None = None,
        add_files: Callable[[Path], None] = lambda _: None,
    ) -> Stored[D]:
        """Write a new folder, whole or not at all: a finished one, or without `records` an empty one."""
        with self.writing(folder, overwrite) as draft:
            check_room(design, draft.folder)
            arrays, salt, digest = dict[str, Any](), self._salt(design, provenance), None
            fields = {"design": self.encode(design, arrays), "origin": provenance.encoded(arrays, folder)}
            np.savez(draft.folder / ARRAYS, **arrays)
            (draft.folder / DESIGN).write_bytes(json.dumps(fields | {"salt": salt}, indent=1).encode())
            if provenance.text is not None:
                (draft.folder / TEXT).write_bytes(provenance.text.encode())
            if records is not None:
                copy = Records(design, draft.folder / RECORDS, salt, "w+b")
                for chunk in records.chunks():
                    copy.put(*chunk)
                digest = copy.digest()
                del copy  # Windows cannot rename a folder that holds an open file.
                add_files(draft.folder)
            draft.body.update(created=versions.now(), conditions=design.count, digest=digest)
        if records is None:
            (folder / RECORDS).touch()  # The manifest lists it only once it has stopped growing.
        return Stored(folder, design, provenance, salt, digest)

    def check_folder(self, folder: Path, overwrite: bool) -> None:
        """Fail early if the folder cannot be used. One of this kind can, since it is resumed."""
        if overwrite or not self.is_in(folder):
            self.free(folder, overwrite)

    def start(self, folder: Path, design: D, provenance: Provenance, overwrite: bool) -> Stored[D]:
        """The stored part of this very design, or else a new folder.

        One that will replace another is built in a hidden folder, so that the other stays until then.
        """
        hidden = files.work_folder(folder, f"{self._salt(design, provenance)[:12]}.replacement")
        occupied, conflict = self.is_in(folder), None
        if occupied and not overwrite:
            conflict = self._difference(stored := self.open(folder), design, provenance)
            if not conflict:
                return self._resume(stored, design)
        with suppress(Error):
            return self._resume(self.open(hidden), design)
        if conflict:
            raise conflict
        shutil.rmtree(hidden, ignore_errors=True)
        return self.write(hidden if occupied else folder, False, design, provenance)

    def _resume(self, stored: Stored[D], planned: D) -> Stored[D]:
        shutil.rmtree(stored.folder / STAGED, ignore_errors=True)
        if not (stored.folder / RECORDS).exists():
            (stored.folder / RECORDS).touch()
        return replace(stored, design=self.resumed(stored.design, planned))

    def _fingerprints(self, design: D, provenance: Provenance) -> dict[str, str]:
        """Paths, comments and the order of keys are in none of them."""
        parts = {"connectome or edits": provenance.digest, **self.decisive(design)}
        return {name: fingerprint(part) for name, part in parts.items()}

    def _salt(self, design: D, provenance: Provenance) -> str:
        return fingerprint(self._fingerprints(design, provenance))

    def _difference(self, stored: Stored[D], design: D, provenance: Provenance) -> Error | None:
        """The error that says how a stored design differs from this one, if it does."""
        before = self._fingerprints(stored.design, stored.provenance)
        now = self._fingerprints(design, provenance)
        if not (changed := [name for name in now | before if now.get(name) != before.get(name)]):
            return None
        # These can differ though the user changed nothing, since earlier releases had other defaults.
        keys = self.earlier_defaults(stored.design, changed)
        if stored.provenance.original_digest != provenance.original_digest:
            transmitters = stored.provenance.source.transmitters
            keys += [f'transmitters = "{transmitters}"'] * (transmitters != provenance.source.transmitters)
        hint = (
            f"It was started with {' and '.join(keys)}: to resume it, put that at the top of the experiment. "
        )
        return Error(
            f"{stored.folder} holds a {self.kind} of another experiment, so it is not resumed. What differs: "
            f"{', '.join(changed)}. {hint + 'Otherwise' if keys else 'Undo the change,'} choose another "
            "folder, or start afresh with --overwrite (overwrite=True in Python)."
        )

    def finish(self, stored: Stored[D], records: Records) -> str:
        """The records' digest, which is noted in the manifest or checked against the one there."""
        digest, folder = records.digest(), stored.folder
        if stored.digest is None:
            if not records.is_at(folder / RECORDS):
                raise Error(
                    f"{folder} was replaced or removed while this {self.kind} ran. Choose another place."
                )
            try:
                records.sync()
                self._update_manifest(folder, {RECORDS: True}, digest=digest)
            except OSError as error:
                raise files.unwritable(folder, error, f"Make room, and run the {self.kind} again.") from error
        elif digest != stored.digest:
            raise manifest.damaged(folder, f"its conditions have the digest {digest}, not {stored.digest}")
        return digest

    def save(
        self, path: object, overwrite: bool, own: Path | None, design: D, provenance: Provenance,
        records: Records, digest: str, add_files: Callable[[Path], None],
    ) -> Path:  # fmt: skip
        """Add the derived files to a folder that holds this very result, or else write all of it there."""
        if (folder := own if path is None else self.at(path)) is None:
            raise Error(f"This {self.kind} has no folder. Name one.")
        may_stay = not overwrite or (own is not None and folder.resolve() == own.resolve())
        same_records = may_stay and self.is_in(folder) and self.read(folder).body.get("digest") == digest
        if same_records and not self._difference(self.open(folder), design, provenance):
            with self._rewriting_tables(folder):
                add_files(folder)
        else:
            self.write(folder, overwrite, design, provenance, records, add_files)
        return folder

    @contextmanager
    def _rewriting_tables(self, folder: Path) -> Iterator[None]:
        """Let the block replace the derived files of a finished folder, and then list them."""
        try:
            if edited := [name for name in self.edited(folder) if name in self.derived]:
                raise Error(
                    f"{folder / edited[0]} has changed since it was saved, so it is left alone. Move it away "
                    f"or delete it, and save the {self.kind} again."
                )
            # Unlisted meanwhile, since a kill would leave them "changed".
            self._update_manifest(folder, dict.fromkeys(self.derived, False))
            yield
            self._update_manifest(folder, dict.fromkeys(self.derived, True))
        except OSError as error:
            remedy = f"The {self.kind}'s conditions are kept: make room or close its files, and run it again."
            raise files.unwritable(folder, error, remedy) from error

    def _update_manifest(self, folder: Path, listed: dict[str, bool], **body: str) -> None:
        contents = self.read(folder)
        entries = {name: entry for name, entry in contents.files.items() if name not in listed}
        for name in filter(listed.get, listed):
            entries[name] = manifest.File((folder / name).stat().st_size, files.sha256_of(folder / name))
        manifest.store(folder, replace(contents, files=entries, body=contents.body | body))


def remove_replacements(folder: Path) -> None:
    """Delete the hidden folders of results that were to replace the one in `folder`."""
    stem = files.work_folder(folder, "")
    for path in stem.parent.glob(f"{glob.escape(stem.name)}{'[0-9a-f]' * 12}.replacement"):
        shutil.rmtree(path, ignore_errors=True)


def fingerprint(value: Any) -> str:
    """The SHA-256 of an array, or of plain values."""
    if isinstance(value, np.ndarray):
        data = value.astype(value.dtype.newbyteorder("<"))
        return hashlib.sha256(f"{data.dtype.str} {data.shape} ".encode() + data.tobytes()).hexdigest()
    plain = jsonable(value, lambda number: int(number) if number.is_integer() else number)  # 200.0 is 200.
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
