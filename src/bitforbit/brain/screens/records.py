"""The conditions' results, as a file of equal records: condition n lies at n times the size of one.

Results may end in any order and still give the same file. A record ends in a checksum of itself, its number
and its screen, so one that is missing, torn or another screen's is simply not there.
"""

import hashlib
import os
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import numpy as np

from bitforbit.brain.screens.design import Design
from bitforbit.core.errors import Error
from bitforbit.core.files import unwritable

UNTESTED = -1
CHUNK_BYTES = 1 << 21
_SYNC_EVERY_S = 5  # A killed process loses nothing that it wrote. This bounds what a power cut can lose.
_PRESENT = 1 << 32  # No checksum is 0, which is what a hole in the file reads as.


def record_of(trials: int, readouts: int, latencies: bool) -> np.dtype:
    return np.dtype(
        [
            ("counts", "<i8", (trials, readouts)),
            ("first_steps", "<i8", (trials, readouts * latencies)),  # or -1
            ("spikes", "<i8", (trials,)),
            ("active", "<i8", (trials,)),
            ("late", "<i8", (trials,)),  # spikes long after the stimuli, or UNTESTED
            ("checksum", "<i8"),
        ]
    )


def dtype_of(design: Design) -> np.dtype:
    return record_of(design.request.trials, len(design.readouts), design.latencies)


def _bodies(records: np.ndarray) -> np.ndarray:
    return records.view("<i8").reshape(len(records), -1)[:, :-1]


class Records:
    """Without a path they stay in memory, or in a nameless file once they are many."""

    def __init__(self, design: Design, path: Path | None = None, salt: str = "", mode: str = "r+b") -> None:
        self.dtype, self.count, self.path, self._salt = dtype_of(design), design.count, path, salt
        self.chunk = max(CHUNK_BYTES // self.dtype.itemsize, 1)
        try:
            self._file: IO[bytes] = path.open(mode) if path else SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115
        except OSError as error:
            raise Error(f"Cannot open {path}: {error.strerror}. Check it and its permissions.") from error
        weakref.finalize(self, _close, self._file)
        self._synced = time.monotonic()

    def _checksums(self, first: int, records: np.ndarray) -> list[int]:
        return [
            _PRESENT | zlib.crc32(body, zlib.crc32(f"{self._salt} {number}".encode()))
            for number, body in enumerate(_bodies(records), first)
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
            remedy = "Make room, and run the screen again."
            raise unwritable(self.path or "a temporary file", error, remedy) from error

    def sync(self) -> None:
        if self.path:
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _load(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Records, and which of them are there."""
        self._file.seek(first * self.dtype.itemsize)
        data = self._file.read(count * self.dtype.itemsize)
        records = np.frombuffer(data, self.dtype, len(data) // self.dtype.itemsize)
        present = np.zeros(count, bool)
        if len(records):
            present[: len(records)] = records["checksum"] == self._checksums(first, records)
        return records, present

    def read(self, first: int, count: int = 1) -> np.ndarray:
        records, present = self._load(first, count)
        if not present.all():
            raise Error(
                f"Condition {first + int(present.argmin())} is missing from {self.path}, or damaged. Run the "
                "screen again: it does only what is missing."
            )
        return records

    def chunks(self, first: int = 0, count: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Records a few at a time, each lot with the number of its first."""
        end = self.count if count is None else first + count
        for start in range(first, end, self.chunk):
            yield start, self.read(start, min(self.chunk, end - start))

    def missing(self) -> Iterator[range]:
        for first in range(0, self.count, self.chunk):
            present = self._load(first, min(self.chunk, self.count - first))[1]
            turns = first + np.flatnonzero(np.diff(present, prepend=True, append=True))
            yield from (range(start, stop) for start, stop in turns.reshape(-1, 2).tolist())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, records in self.chunks():
            digest.update(_bodies(records).tobytes())
        return digest.hexdigest()


def _close(file: IO[bytes]) -> None:
    try:
        file.close()
    except OSError:  # A full disk was reported by the write that met it.
        return
