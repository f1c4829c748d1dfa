"""The conditions' results, as a file of equal records: condition n lies at n times the size of one.

Results may arrive in any order and still give the same file. A record ends in a checksum of itself, its
number and its design, so one that is torn or another design's counts as missing.
"""

import hashlib
import mmap
import os
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from bitforbit.brain.screens.conditions import Conditions
from bitforbit.core.errors import Error
from bitforbit.core.files import unwritable

NOT_COUNTED = -1  # in place of late spikes
CHUNK_BYTES = 1 << 21
_SYNC_EVERY_S = 5  # A killed process loses nothing that it wrote. This bounds what a power cut can lose.
_PRESENT = 1 << 32  # No checksum is 0, which is what a hole in the file reads as.


def ignited_trials(design: Conditions, records: np.ndarray) -> np.ndarray:
    """Their number for each record; NaN if its condition was not tested."""
    tested = (records["late"][:, 0] != NOT_COUNTED) | design.recording.tests_every_condition
    return np.where(tested, (records["late"] > 0).sum(axis=1), np.nan)


def check_room(design: Conditions, folder: Path) -> None:
    if (size := design.count * design.recording.dtype.itemsize) > (free := shutil.disk_usage(folder).free):
        raise Error(
            f"The result needs {size:,} bytes, and {folder} has {free:,} free. Choose another folder."
        )


def _without_checksums(records: np.ndarray) -> np.ndarray:
    return records.view("<i8").reshape(len(records), -1)[:, :-1]


class Records:
    """One thread writes them, and any thread or forked process reads. Without a path they are temporary."""

    def __init__(
        self, design: Conditions, path: Path | None = None, salt: str = "", mode: str = "r+b"
    ) -> None:
        self.dtype, self.count, self.path, self._salt = design.recording.dtype, design.count, path, salt
        self._chunk = max(CHUNK_BYTES // self.dtype.itemsize, 1)
        try:
            if path is None:
                check_room(design, Path(tempfile.gettempdir()))
            self._file: IO[bytes] = path.open(mode) if path else tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            name = path or "a temporary file"
            raise Error(f"Cannot open {name}: {error.strerror}. Check it and its permissions.") from error
        weakref.finalize(self, _close, self._file)
        self._synced = time.monotonic()

    def _checksums(self, first: int, records: np.ndarray) -> list[int]:
        return [
            _PRESENT | zlib.crc32(body, zlib.crc32(f"{self._salt} {number}".encode()))
            for number, body in enumerate(_without_checksums(records), first)
        ]

    def put(self, first: int, records: np.ndarray) -> None:
        records = records.astype(self.dtype)
        records["checksum"] = self._checksums(first, records)
        try:
            self._file.seek(first * self.dtype.itemsize)
            self._file.write(records.tobytes())
            self._file.flush()
            if time.monotonic() - self._synced > _SYNC_EVERY_S:
                self.sync()
        except OSError as error:
            remedy = "Make room, and run it again."
            raise unwritable(self.path or "a temporary file", error, remedy) from error

    def sync(self) -> None:
        if self.path:
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def is_at(self, path: Path) -> bool:
        """Whether the path still leads to this file."""
        with suppress(OSError):
            return os.path.samestat(path.stat(), os.fstat(self._file.fileno()))
        return False

    def _bytes(self, start: int, stop: int) -> bytes:
        """Mapped and not read, because threads and forked processes share the file's offset."""
        descriptor, base = self._file.fileno(), start - start % mmap.ALLOCATIONGRANULARITY
        if (stop := min(stop, os.fstat(descriptor).st_size)) <= start:
            return b""
        with mmap.mmap(descriptor, stop - base, access=mmap.ACCESS_READ, offset=base) as view:
            return view[start - base :]

    def _load(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Records, and which of them are present."""
        size = self.dtype.itemsize
        data = self._bytes(first * size, (first + count) * size)
        records = np.frombuffer(data, self.dtype, len(data) // size)
        present = np.zeros(count, bool)
        if len(records):
            present[: len(records)] = records["checksum"] == self._checksums(first, records)
        return records, present

    def read(self, first: int, count: int = 1) -> np.ndarray:
        records, present = self._load(first, count)
        if not present.all():
            raise Error(
                f"Condition {first + int(present.argmin())} is missing from {self.path}, or damaged. Run the "
                "screen or sweep again: it does only what is missing."
            )
        return records

    def chunks(self, first: int = 0, count: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Records a few at a time, each chunk with the number of its first."""
        end = self.count if count is None else first + count
        for start in range(first, end, self._chunk):
            yield start, self.read(start, min(self._chunk, end - start))

    def missing(self) -> Iterator[range]:
        """The ranges of conditions that are still to be run. None is longer than a chunk, or 4,096."""
        step = max(self._chunk, 4096)
        for first in range(0, self.count, step):
            stop = min(first + step, self.count)
            starts = range(first, stop, self._chunk)
            present = np.concatenate([self._load(at, min(self._chunk, stop - at))[1] for at in starts])
            edges = first + np.flatnonzero(np.diff(present, prepend=True, append=True))
            yield from (range(*pair) for pair in edges.reshape(-1, 2).tolist())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, records in self.chunks():
            digest.update(_without_checksums(records).tobytes())
        return digest.hexdigest()


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # A full disk was reported by the write that met it.
        file.close()
