"""Downloads a published connectome, checks it, and stores it under its name.

The data folder holds the stored form as NAME, and the published files in downloads/NAME. A file whose hash is
not the expected one waits there as FILE.changed until it has been accepted and imported.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bitforbit.brain.connectome import datasets, load
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.datasets import Dataset
from bitforbit.brain.connectome.io import native
from bitforbit.brain.connectome.io.discover import Files
from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.connectome.transmitters import CHOICES
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.files import sha256_of, user_path
from bitforbit.core.progress import Progress, quiet

_OTHER_FOLDER = "Choose another data folder with --data-dir or BITFORBIT_DATA."


@dataclass(frozen=True)
class FetchedFile:
    """One of the published files that a fetched connectome was made from.

    Attributes:
        name: Its published name.
        sha256: Its SHA-256.
        check: "matches" if that is the known hash, or "changed" if another was accepted.
    """

    name: str
    sha256: str
    check: Literal["matches", "changed"]


@dataclass(frozen=True, eq=False, repr=False)
class Fetched:
    """A published connectome that is now on this machine.

    Attributes:
        dataset: Its name, `licence` and `citations`.
        connectome: The connectome, as `load` opens it by name.
        path: The folder of its stored form.
        downloads: The folder of its published files.
        imported: False if it was there already.
        superseded: Where an earlier import with other wiring now is, if there was one.
    """

    dataset: Dataset
    connectome: Connectome
    path: Path
    downloads: Path
    imported: bool
    superseded: Path | None = None

    @property
    def files(self) -> tuple[FetchedFile, ...]:
        """The files that the stored form was made from, and whether their hashes are the known ones."""
        hashes = _hashes(self.connectome)
        return tuple(
            FetchedFile(name, hashes[name], "matches" if hashes[name] == known else "changed")
            for name, known in self.dataset.files.items()
        )

    def __repr__(self) -> str:
        return (
            f"Fetched({self.dataset.name} at {self.path}. Licence: {self.dataset.licence}. "
            f"Cite: {'; '.join(self.dataset.citations)})"
        )


def fetch(
    name: str,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    mirror: str | os.PathLike[str] | None = None,
    accept_changed: bool = False,
    refresh: bool = False,
    retries: int = 5,
    progress: Progress | None = None,
) -> Fetched:
    """Downloads, checks and imports a published connectome, unless it is there already.

    Afterwards `load(name)` opens it. A call that was cut short goes on where it stopped.

    Args:
        name: "malecns", "flywire-783", "shiu-630" or "shiu-783".
        data_dir: Where to keep it. None is BITFORBIT_DATA, or else the user's data folder. `load` looks names
            up in that default, so set the variable if you choose another.
        mirror: An address or a folder that holds the files under their published names; `{name}` in it stands
            for the name. None is BITFORBIT_MIRROR, or else the publisher.
        accept_changed: Whether to import files whose SHA-256 is not the known one.
        refresh: Whether to download every file again. Without it, one that is there needs no network.
        retries: How often to try again, with growing pauses, while a download gets no further.
        progress: Called with a label, the work done and the work in all.

    Returns:
        The connectome, with its files, licence and citations.

    Raises:
        Error: A download fails, a file has changed or cannot be imported, or the folder cannot be written.
            What was there before is kept.

    Examples:
        A folder can stand in for the publisher. These two files are synthetic, so their hashes differ.

        >>> import pandas as pd
        >>> from bitforbit import brain
        >>> pd.DataFrame({"Completed": True}, index=[7, 8]).to_csv("Completeness_783.csv")
        >>> edge = {"Presynaptic_Index": [0], "Postsynaptic_Index": [1], "Excitatory x Connectivity": [5]}
        >>> pd.DataFrame(edge).to_parquet("Connectivity_783.parquet")
        >>> brain.fetch("shiu-783", data_dir="data", mirror=".", accept_changed=True).connectome
        <Connectome shiu-783: 2 neurons, 1 edges, 5 synapses>
    """
    dataset, data, progress = datasets.dataset(name), datasets.data_folder(data_dir), progress or quiet
    retries = whole_number(retries, "retries", 0)
    job = _Fetch(dataset, data / name, data / "downloads" / name, _source(dataset, mirror), retries, progress)
    try:
        # Without a lock, so that a data folder which a lab shares need not be writable.
        if not refresh and job.is_done(accept_changed):
            return job.result(imported=False)
        job.downloads.mkdir(parents=True, exist_ok=True)
        with _locked(job.downloads.with_name(f"{name}.lock"), progress):
            if not refresh and job.is_done(accept_changed):  # by another fetch, just now
                return job.result(imported=False)
            stored = job.stored_hashes()
            if not stored and native.FORMAT.is_in(job.target):  # Damage would pass for a user's edit.
                for file in native.FORMAT.edited(job.target):
                    (job.target / file).unlink()
            native.FORMAT.free(job.target, overwrite=True)
            connectome = job.import_files(job.download(stored, refresh, accept_changed), stored)
            return job.result(imported=True, superseded=job.store(connectome, replaces=bool(stored)))
    except OSError as error:
        cause = f"{error.filename or data}: {error.strerror or error}"
        raise Error(f"Cannot use {cause}. Check its permissions and free space. {_OTHER_FOLDER}") from error


def _source(dataset: Dataset, mirror: object) -> str | Path:
    """The address or the local folder that holds the files."""
    if mirror is None and not (mirror := os.environ.get("BITFORBIT_MIRROR")):
        return dataset.address
    if not isinstance(mirror, str | os.PathLike) or not (text := os.fsdecode(mirror)):
        raise Error(f"The mirror is {mirror!r:.60}. Give an http or https address, or a folder.")
    text = text.replace("{name}", dataset.name)
    if text.lower().startswith(("http://", "https://")):
        return text.rstrip("/") + "/"
    if "://" in text:
        raise Error(f"The mirror starts with {text.partition('://')[0]}://. Give http, https or a folder.")
    return user_path(text)


@contextmanager
def _locked(path: Path, progress: Progress) -> Iterator[None]:
    """The system drops this lock when its process dies, so a killed fetch holds up no other."""
    import filelock

    lock = filelock.FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.2)
        except filelock.Timeout:
            progress(f"Waiting for another fetch of {path.stem}", 0, 0)
    try:
        yield
    finally:
        lock.release()


def _hashes(connectome: Connectome) -> dict[str, str]:
    return (connectome.source.origin or connectome.source).files


@dataclass(frozen=True)
class _Fetch:
    dataset: Dataset
    target: Path
    downloads: Path
    source: str | Path
    retries: int
    progress: Progress

    def result(self, imported: bool, superseded: Path | None = None) -> Fetched:
        connectome = load.load(self.target, transmitters="best")
        return Fetched(self.dataset, connectome, self.target, self.downloads, imported, superseded)

    def stored_hashes(self) -> dict[str, str]:
        """Those of the files that an earlier fetch imported; none if its store is missing or damaged."""
        if not native.FORMAT.is_in(native.FORMAT.at(self.target)):
            return {}
        native.FORMAT.read(self.target)  # A later format is not damage.
        try:
            hashes = _hashes(load.load(self.target))
        except Error:
            return {}
        if not self.dataset.files.keys() <= hashes.keys():
            raise Error(f"{self.target} holds a connectome from other files. Move it away. {_OTHER_FOLDER}")
        return hashes

    def is_done(self, accept_changed: bool) -> bool:
        """Whether it is stored, and no changed file waits to be accepted."""
        if not (stored := self.stored_hashes()) or not accept_changed:
            return bool(stored)
        present = (path for file in self.dataset.files if (path := self.downloads / file).exists())
        return not any(self.downloads.glob("*.changed")) and all(
            sha256_of(path) == stored[path.name] for path in present
        )

    def download(self, stored: dict[str, str], refresh: bool, accept_changed: bool) -> list[Path]:
        """The path of every file, whose hash is known or accepted."""
        paths, changes = [], []
        for file, known in self.dataset.files.items():
            expected = [
                known,
                stored.get(file, known),
            ]  # A change that was accepted before needs no accepting.
            path, waiting = self.downloads / file, self.downloads / f"{file}.changed"
            if accept_changed and waiting.exists():
                paths.append(waiting)
                continue
            self.progress(f"Checking {file}", 0, 0)
            if not refresh and path.exists() and (accept_changed or sha256_of(path) in expected):
                paths.append(path)
            elif (
                digest := self._copy(file, arrived := self.downloads / f"{file}.new", expected)
            ) in expected:
                paths.append(arrived.replace(path))
                waiting.unlink(missing_ok=True)
            else:
                paths.append(arrived.replace(waiting))
                changes.append(f"{file} has the SHA-256 {digest}, not {expected[-1]}")
        if changes and not accept_changed:
            raise Error(
                f"{self.dataset.name} is not as it was when its hashes were taken: {'; '.join(changes)}. Its "
                "publisher may have refreshed it in place, or a mirror or proxy may have sent something "
                f"else. Nothing was imported; what arrived is in {self.downloads}, ending in .changed. To "
                "use it, fetch again with --accept-changed (accept_changed=True in Python). Results may then "
                "differ from other people's."
            )
        return paths

    def _copy(self, file: str, path: Path, expected: list[str]) -> str:
        from bitforbit.core.download import download

        if isinstance(self.source, Path):
            if not (self.source / file).is_file():
                raise Error(
                    f"There is no file {self.source / file}. Give as the mirror a folder that holds "
                    f"{', '.join(self.dataset.files)}, or an address that starts with https://."
                )
            self.progress(f"Copying {file}", 0, 0)
            return sha256_of(shutil.copyfile(self.source / file, path))
        try:
            return download(self.source + file, path, expected, retries=self.retries, progress=self.progress)
        except Error as error:
            if isinstance(error.__cause__, OSError):
                raise Error(f"{error} Or choose another disk with --data-dir or BITFORBIT_DATA.") from error
            raise Error(
                f"{error} You can also name another source with --mirror, or put {file} in {self.downloads}."
            ) from error

    def import_files(self, paths: list[Path], stored: dict[str, str]) -> Connectome:
        files, source = (
            Files(paths[0], paths[-1], paths[1:-1]),
            Source("tables", str(self.downloads), transmitters="best"),
        )
        try:
            connectome = load.import_files(files, source, self.progress, self.dataset)
            if not connectome.n_edges or connectome.why_not_simulable:
                raise Error("Its files hold no edges or no transmitters.")
        except Error as error:
            # A file that no hash vouches for may be a proxy's sign-in page, and must not block the next try.
            for path, (file, known) in zip(paths, self.dataset.files.items(), strict=True):
                if sha256_of(path) not in (known, stored.get(file)):
                    path.replace(self.downloads / f"{file}.unreadable")
            raise Error(
                f"Cannot import {self.dataset.name}: {error} Any new file without its known hash now ends in "
                ".unreadable, and the next fetch downloads it again."
            ) from error
        connectome.source = replace(
            connectome.source,
            files=dict(zip(self.dataset.files, connectome.source.files.values(), strict=True)),
            notes=tuple(note.replace(".changed:", ":") for note in connectome.source.notes),
        )
        return connectome

    def store(self, connectome: Connectome, replaces: bool) -> Path | None:
        """Stores it, and only then lets accepted files replace the earlier ones. Returns `superseded`."""
        self.progress("Storing", 0, 0)
        try:
            superseded = self._keep_for_replays(connectome) if replaces else None
            connectome.save(self.target, overwrite=True)
        except Error as error:
            raise Error(f"{error} The downloads are kept for the next fetch.") from error
        for file in self.dataset.files:
            with suppress(FileNotFoundError):
                (self.downloads / f"{file}.changed").replace(self.downloads / file)
        return superseded

    def _keep_for_replays(self, new: Connectome) -> Path | None:
        """Copies the earlier store aside if its wiring differs.

        Its arrays are unmapped when this returns, as Windows needs them to be before their folder is renamed.
        """
        earlier = load.load(self.target)
        if all(earlier._with_transmitters(c).digest == new._with_transmitters(c).digest for c in CHOICES):
            return None
        return earlier.save(datasets.superseded(self.target, earlier.digest), overwrite=True)
