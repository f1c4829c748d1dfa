"""Downloads a published connectome, checks it, and stores it under its name.

The data folder holds the stored form as NAME, and the published files in downloads/NAME. A file whose hash is
not the expected one waits there as FILE.changed until it is accepted.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bitforbit.brain.connectome import datasets, load
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.datasets import Dataset
from bitforbit.brain.connectome.io import native
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.files import sha256_of
from bitforbit.core.progress import Progress, quiet

_OTHER_FOLDER = "Choose another data folder with --data-dir or BITFORBIT_DATA."


@dataclass(frozen=True)
class FetchedFile:
    name: str
    sha256: str
    check: Literal["matches", "changed", "no known hash"]


@dataclass(frozen=True, eq=False, repr=False)
class Fetched:
    dataset: Dataset  # with its licence and citations
    connectome: Connectome
    path: Path  # of the stored form
    downloads: Path  # of the published files
    imported: bool  # False if it was there already
    superseded: Path | None = None  # where an earlier import with other wiring now is

    @property
    def files(self) -> tuple[FetchedFile, ...]:
        """What the stored form was made from."""
        hashes = _hashes(self.connectome)
        return tuple(
            FetchedFile(
                name,
                hashes[name],
                "no known hash" if not known else "matches" if hashes[name] == known else "changed",
            )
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
    """Download and import "malecns", "flywire-783", "shiu-630" or "shiu-783", unless it is there already.

    Afterwards `load(name)` opens it. A call that was cut short goes on where it stopped.

    Args:
        data_dir: where to keep it; None is BITFORBIT_DATA, or else the user's data folder.
        mirror: an address or a folder that holds the files; None is BITFORBIT_MIRROR, or else the publisher.
        accept_changed: import files whose hashes are not the known ones.
        refresh: download every file again.
        retries: how often to try again after failures in a row that bring a file no further.
    """
    dataset, data, progress = datasets.dataset(name), datasets.data_folder(data_dir), progress or quiet
    retries = whole_number(retries, "retries", 0)
    job = _Job(dataset, data / name, data / "downloads" / name, _source(dataset, mirror), retries, progress)
    try:
        # Without a lock, so that a data folder which a lab shares need not be writable.
        if not refresh and (earlier := job.earlier()) and job.settled(earlier, accept_changed):
            return job.result(earlier, imported=False)
        job.downloads.mkdir(parents=True, exist_ok=True)
        with _alone(job.downloads.with_name(f"{name}.lock"), progress):
            earlier = job.earlier()
            if not refresh and earlier and job.settled(earlier, accept_changed):  # by another fetch, just now
                return job.result(earlier, imported=False)
            native.FORMAT.free(job.target, overwrite=True)
            job.gather(_hashes(earlier) if earlier else {}, refresh, accept_changed)
            return job.store(earlier)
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
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


@contextmanager
def _alone(path: Path, progress: Progress) -> Iterator[None]:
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
class _Job:
    dataset: Dataset
    target: Path
    downloads: Path
    source: str | Path
    retries: int
    progress: Progress

    def result(self, found: Connectome, imported: bool, superseded: Path | None = None) -> Fetched:
        return Fetched(self.dataset, found, self.target, self.downloads, imported, superseded)

    def earlier(self) -> Connectome | None:
        """What an earlier fetch stored, unless it is damaged and so has to be imported again."""
        if not native.FORMAT.is_in(self.target):
            return None
        native.FORMAT.read(self.target)  # A later format is not damage.
        try:
            found = load.load(self.target)
        except Error:
            return None
        if not self.dataset.files.keys() <= _hashes(found).keys():
            raise Error(f"{self.target} holds a connectome from other files. Move it away. {_OTHER_FOLDER}")
        return found

    def settled(self, earlier: Connectome, accept_changed: bool) -> bool:
        """Whether there is nothing to accept: no changed file waits, or was accepted and then not stored."""
        if not accept_changed:
            return True
        present = (self.downloads / file for file in self.dataset.files if (self.downloads / file).exists())
        return not any(self.downloads.glob("*.changed")) and all(
            sha256_of(path) == _hashes(earlier)[path.name] for path in present
        )

    def gather(self, imported_before: dict[str, str], refresh: bool, accept_changed: bool) -> None:
        """Have every file under its name, with a hash that is known or accepted."""
        changes = []
        for file, known in self.dataset.files.items():
            # A file without a known hash is held to the one that it had the first time.
            expected = [each for each in (known, imported_before.get(file)) if each]
            path, waiting = self.downloads / file, self.downloads / f"{file}.changed"
            if accept_changed and waiting.exists():
                continue
            if not refresh and path.exists():
                self.progress(f"Checking {file}", 0, 0)
                if not expected or sha256_of(path) in expected or accept_changed:
                    continue
            arrived = self.downloads / f"{file}.new"
            digest = self._bring(file, arrived, expected)
            if expected and digest not in expected:
                arrived.replace(waiting)
                changes.append(f"{file} has the SHA-256 {digest}, not {expected[-1]}")
            else:
                arrived.replace(path)
                waiting.unlink(missing_ok=True)
        if changes and not accept_changed:
            raise Error(
                f"{self.dataset.name} is not as it was when its hashes were taken: {'; '.join(changes)}. Its "
                "publisher may have refreshed it in place, or a mirror or proxy may have sent something "
                f"else. Nothing was imported; what arrived is in {self.downloads}, ending in .changed. To "
                "use it, fetch again with --accept-changed (accept_changed=True in Python). Results may then "
                "differ from other people's."
            )
        for file in self.dataset.files:
            with suppress(FileNotFoundError):
                (self.downloads / f"{file}.changed").replace(self.downloads / file)

    def _bring(self, file: str, path: Path, expected: list[str]) -> str:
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

    def store(self, earlier: Connectome | None) -> Fetched:
        found = self._imported()
        self.progress("Storing", 0, 0)
        for leftover in self.target.parent.glob(f".{self.target.name}.*.partial"):  # of a killed fetch
            shutil.rmtree(leftover, ignore_errors=True)
        superseded = None
        try:
            if earlier and earlier.digest != found.digest:  # Saved runs need the wiring that they ran on.
                superseded = earlier.save(datasets.superseded(self.target, earlier.digest), overwrite=True)
            found.save(self.target, overwrite=True)
        except Error as error:
            raise Error(f"{error} The downloads are kept for the next fetch.") from error
        return self.result(load.load(self.target), True, superseded)

    def _imported(self) -> Connectome:
        try:
            found = load.load(self.downloads, self.progress)
        except Error as error:
            # A file that no hash vouches for may be a proxy's error page, and must not block the next try.
            for file, known in self.dataset.files.items():
                if sha256_of(self.downloads / file) != known:
                    (self.downloads / file).replace(self.downloads / f"{file}.unreadable")
            raise Error(
                f"Cannot import {self.dataset.name}: {error} Any file without its known hash now ends in "
                ".unreadable, and the next fetch downloads it again."
            ) from error
        if strangers := sorted(found.source.files.keys() - self.dataset.files.keys()):
            raise Error(f"{self.downloads / strangers[0]} is no part of {self.dataset.name}. Move it away.")
        return found
