"""A screen's folder: making, resuming, finishing and reading it. Every later release must read it."""

import glob
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bitforbit.brain.results.format import REPORT
from bitforbit.brain.screens import design_file
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.design_file import ARRAYS, DESIGN, TEXT
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.screens.records import Records, check_room
from bitforbit.core import files, manifest, versions
from bitforbit.core.errors import Error
from bitforbit.core.folders import Format

RECORDS = "conditions.bin"
EFFECTS, CONDITIONS, TRIALS, FIGURE = "effects.csv", "conditions.csv", "trials.parquet", "effects.png"
DERIVED = (EFFECTS, CONDITIONS, TRIALS, FIGURE, REPORT)  # `Screen.save` works these out from the rest.
STAGED = ".staged"  # a copy of the connectome, while workers need it


class _ScreenFormat(Format):
    def edited(self, folder: Path) -> list[str]:
        from bitforbit.brain.screens.verify import edited_tables

        return super().edited(folder) + edited_tables(folder)


FORMAT = _ScreenFormat("screen", 2, (DESIGN, ARRAYS, TEXT, RECORDS, *DERIVED, STAGED))


@dataclass(frozen=True, eq=False)
class Stored:
    folder: Path
    design: Design
    provenance: Provenance
    salt: str  # of the records' checksums
    digest: str | None  # once it is finished

    def records(self, mode: str) -> Records:
        return Records(self.design, self.folder / RECORDS, self.salt, mode)


def read(folder: Path) -> Stored:
    contents = FORMAT.read(folder)
    manifest.verify(folder, contents, [DESIGN, ARRAYS])
    try:
        return Stored(folder, *design_file.read(folder), contents.body["digest"])
    except manifest.MALFORMED as error:
        raise manifest.damaged(folder, f"its design is incomplete or malformed ({error!r})") from error


def read_finished(folder: Path) -> tuple[Stored, Records, str]:
    """A screen whose records are all there, with their digest."""
    records = (stored := read(folder)).records("rb")
    if stored.digest is None:
        done = records.count - sum(map(len, records.missing()))
        raise Error(
            f"{folder} is unfinished, with {done:,} of {records.count:,} conditions. Run the same screen "
            "again, and it goes on from there."
        )
    return stored, records, finish(stored, records)


def write(
    folder: Path,
    overwrite: bool,
    design: Design,
    provenance: Provenance,
    records: Records | None = None,
    add_files: Callable[[Path], None] = lambda _: None,
) -> Stored:
    """Write a new folder, whole or not at all: a finished screen's, or without `records` an empty one's."""
    with FORMAT.writing(folder, overwrite) as draft:
        check_room(design, draft.folder)
        salt, digest = design_file.write(draft.folder, folder, design, provenance), None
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


def check_folder(folder: Path, overwrite: bool) -> None:
    """Fail early if the folder cannot be used. A screen's own folder can, since it is resumed."""
    if overwrite or not FORMAT.is_in(folder):
        FORMAT.free(folder, overwrite)


def start(folder: Path, design: Design, provenance: Provenance, overwrite: bool) -> Stored:
    """The stored part of this very screen, or else a new one.

    One that will replace another screen is built in a hidden folder, so that the other stays until then.
    """
    hidden = files.work_folder(folder, f"{design_file.salt_of(design, provenance)[:12]}.replacement")
    occupied, conflict = FORMAT.is_in(folder), None
    if occupied and not overwrite:
        conflict = _difference(stored := read(folder), design, provenance)
        if not conflict:
            return _resumed(stored, design)
    with suppress(Error):
        return _resumed(read(hidden), design)
    if conflict:
        raise conflict
    shutil.rmtree(hidden, ignore_errors=True)
    return write(hidden if occupied else folder, False, design, provenance)


def remove_replacements(folder: Path) -> None:
    """Delete the hidden folders of screens that were to replace the one in `folder`."""
    stem = files.work_folder(folder, "")
    for path in stem.parent.glob(f"{glob.escape(stem.name)}{'[0-9a-f]' * 12}.replacement"):
        shutil.rmtree(path, ignore_errors=True)


def _resumed(stored: Stored, planned: Design) -> Stored:
    shutil.rmtree(stored.folder / STAGED, ignore_errors=True)
    if not (stored.folder / RECORDS).exists():
        (stored.folder / RECORDS).touch()
    return replace(stored, design=replace(stored.design, mute_cells=planned.mute_cells))


def holds(folder: Path, design: Design, provenance: Provenance, digest: str) -> bool:
    """Whether the folder has this very screen, finished."""
    same_records = FORMAT.is_in(folder) and FORMAT.read(folder).body.get("digest") == digest
    return same_records and not _difference(read(folder), design, provenance)


def _difference(stored: Stored, design: Design, provenance: Provenance) -> Error | None:
    """The error that says how a stored screen differs from this one, if it does."""
    before = design_file.fingerprints(stored.design, stored.provenance)
    now = design_file.fingerprints(design, provenance)
    if not (changed := [name for name in now if now[name] != before.get(name)]):
        return None
    # These two can differ though the user changed nothing, since earlier releases had other defaults.
    keys = [f'model = "{stored.design.request.model}"'] * ("model" in changed)
    if stored.provenance.original_digest != provenance.original_digest:
        transmitters = stored.provenance.source.transmitters
        keys += [f'transmitters = "{transmitters}"'] * (transmitters != provenance.source.transmitters)
    hint = f"It was started with {' and '.join(keys)}: to resume it, put that at the top of the experiment. "
    return Error(
        f"{stored.folder} holds a screen of another experiment, so it is not resumed. What differs: "
        f"{', '.join(changed)}. {hint + 'Otherwise' if keys else 'Undo the change,'} choose another folder, "
        "or start afresh with --overwrite (overwrite=True in Python)."
    )


def finish(stored: Stored, records: Records) -> str:
    """Return the records' digest, after noting it in the manifest or checking it against the one there."""
    digest, folder = records.digest(), stored.folder
    if stored.digest is None:
        if not records.is_at(folder / RECORDS):
            raise Error(f"{folder} was replaced or removed while this screen ran. Choose another place.")
        try:
            records.sync()
            _update_manifest(folder, {RECORDS: True}, digest=digest)
        except OSError as error:
            raise files.unwritable(folder, error, "Make room, and run the screen again.") from error
    elif digest != stored.digest:
        raise manifest.damaged(folder, f"its conditions have the digest {digest}, not {stored.digest}")
    return digest


@contextmanager
def rewriting_tables(folder: Path) -> Iterator[None]:
    """Let the block replace the derived files of a finished screen, and then list them."""
    try:
        if edited := [name for name in FORMAT.edited(folder) if name in DERIVED]:
            raise Error(
                f"{folder / edited[0]} has changed since it was saved, so it is left alone. Move it away or "
                "delete it, and save the screen again."
            )
        _update_manifest(folder, dict.fromkeys(DERIVED, False))  # Else a kill would leave them "changed".
        yield
        _update_manifest(folder, dict.fromkeys(DERIVED, True))
    except OSError as error:
        remedy = "The screen's conditions are kept: make room or close its files, and run it again."
        raise files.unwritable(folder, error, remedy) from error


def _update_manifest(folder: Path, listed: dict[str, bool], **body: str) -> None:
    contents = FORMAT.read(folder)
    entries = {name: entry for name, entry in contents.files.items() if name not in listed}
    for name in filter(listed.get, listed):
        entries[name] = manifest.File((folder / name).stat().st_size, files.sha256_of(folder / name))
    manifest.store(folder, replace(contents, files=entries, body=contents.body | body))
