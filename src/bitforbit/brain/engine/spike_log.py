"""Spikes in compact form: four bytes each, in memory up to a budget and in a temporary file beyond it."""

import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from bitforbit.brain.engine import tuning
from bitforbit.core.errors import Error

CELL_BITS = 27  # A record is `step within its window << CELL_BITS | cell`.
CELL_MASK = (1 << CELL_BITS) - 1
MAX_WINDOW = 1 << (32 - CELL_BITS)
DECODE_BLOCK = 1 << 17  # spikes decoded at a time
_BUSY_WINDOW = 256  # spikes that repay a sort of their own, in half the bits


@dataclass(frozen=True)
class Span:
    """Some steps of some trials. It starts on a window's first step."""

    trials: range
    start: int
    stop: int
    window: int  # steps

    @property
    def windows(self) -> int:
        return -((self.start - self.stop) // self.window)

    def cut(self, windows: int) -> "Span":
        """The span's first windows, up to so many."""
        return Span(self.trials, self.start, min(self.stop, self.start + windows * self.window), self.window)


@dataclass(frozen=True, eq=False)
class Chunk:
    """A span's spikes by trial and window, in any order within a window. The arrays may be on any device."""

    span: Span
    starts: Any  # [trial * windows + window, and one more] int64: where its records begin
    records: Any  # uint32; or int64, with the spike's efficacy in the upper half

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.records.nbytes

    def loaded(self) -> "Chunk":
        return Chunk(self.span, self.starts[:], self.records[:])

    def only(self, chosen: np.ndarray) -> "Chunk":
        """Without the spikes of cells for which `chosen` is false."""
        kept = np.flatnonzero(chosen[self.records & CELL_MASK])
        return Chunk(self.span, np.searchsorted(kept, self.starts), self.records[kept])

    def decode(self, first: int, last: int, efficacy: bool = False) -> np.ndarray:
        """The spikes from `starts[first]` up to `starts[last]` as sorted columns: trial, step, cell.

        `efficacy` adds the upper half of wide records as a fourth.
        """
        span, starts = self.span, self.starts[first : last + 1]
        sizes, records = np.diff(starts), self.records[starts[0] : starts[-1]]
        columns, keys = np.empty((3 + efficacy, records.size), np.int64), records.astype(np.uint32)
        if records.size >= _BUSY_WINDOW * sizes.size and not efficacy:
            for begin, end in itertools.pairwise((starts - starts[0]).tolist()):
                keys[begin:end].sort()
        else:
            wide = np.repeat(np.arange(sizes.size) << 32, sizes) | keys
            if efficacy:
                columns[3] = records[wide.argsort()] >> 32
            wide.sort()
            keys = wide.astype(np.uint32)
        trial, window = np.divmod(np.arange(first, last), span.windows)
        columns[0] = span.trials.start + (np.repeat(trial, sizes) if trial[0] < trial[-1] else trial[0])
        first_steps = (span.start + window * span.window).astype(np.uint32)
        np.add(np.repeat(first_steps, sizes), keys >> CELL_BITS, out=columns[1])
        np.bitwise_and(keys, CELL_MASK, out=columns[2])
        return columns

    def blocks(self, trial: int, efficacy: bool = False) -> Iterator["Block"]:
        """The span's nth trial, some windows at a time."""
        first, windows = trial * self.span.windows, self.span.windows
        starts = self.starts[first : first + windows + 1]
        bounds = [0, *np.flatnonzero(np.diff((starts[:-1] - starts[0]) // DECODE_BLOCK)) + 1, windows]
        for begin, end in itertools.pairwise(bounds):
            yield Block(
                int(starts[end] - starts[begin]), partial(self.decode, first + begin, first + end, efficacy)
            )

    def spikes_in(self, trials: range) -> int:
        """The number of spikes in some of the span's trials, counted from its first."""
        first, last = trials.start * self.span.windows, trials.stop * self.span.windows
        return int(self.starts[last : last + 1][0] - self.starts[first : first + 1][0])


class Block(NamedTuple):
    """Some spikes, which any thread can decode."""

    size: int
    decode: Callable[[], np.ndarray]  # as `Chunk.decode`


def _decode_trials(chunks: Sequence[Chunk], trials: range, efficacy: bool) -> np.ndarray:
    parts = [
        chunk.decode(trials.start * chunk.span.windows, trials.stop * chunk.span.windows, efficacy)
        for chunk in chunks
    ]
    columns = np.concatenate(parts, axis=1)
    return columns[:, np.argsort(columns[0], kind="stable")]


def blocks_of(chunks: Sequence[Chunk], efficacy: bool = False) -> Iterator[Block]:
    """One batch of trials in blocks, by trial, then step, then cell."""
    if not chunks:
        return
    trials = len(chunks[0].span.trials)
    together = max(1, DECODE_BLOCK * trials // max(1, sum(chunk.records.size for chunk in chunks)))
    for first in range(0, trials, together):
        if len(some := range(first, min(first + together, trials))) == 1:
            for chunk in chunks:
                yield from chunk.blocks(first, efficacy)
        else:
            size = sum(chunk.spikes_in(some) for chunk in chunks)
            yield Block(size, partial(_decode_trials, chunks, some, efficacy))


def in_order(chunks: Sequence[Chunk], efficacy: bool = False) -> Iterator[np.ndarray]:
    """Decode one batch of trials, a block at a time."""
    return (block.decode() for block in blocks_of(chunks, efficacy))


class _SpillFile:
    """Only the process that made it appends. Threads and forks share its offset, so reads never use that."""

    def __init__(self, folder: Path | None) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder, prefix="bitforbit-")  # noqa: SIM115
        self.process = os.getpid()
        weakref.finalize(self, self._file.close)

    def append(self, array: np.ndarray) -> "_Spilled":
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(array.data)
        self._file.flush()
        return _Spilled(self, offset, array.size, array.dtype)

    def read(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        """The mapping is closed at once, so that it leaves no pages resident."""
        if not count:
            return np.empty(0, dtype)
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        length = skipped + count * dtype.itemsize
        with mmap.mmap(
            self._file.fileno(), length, access=mmap.ACCESS_READ, offset=offset - skipped
        ) as mapped:
            return np.frombuffer(mapped, dtype, count, skipped).copy()


@dataclass(frozen=True)
class _Spilled:
    """A flat array on disk, whose slices are copies in memory."""

    file: _SpillFile
    offset: int
    size: int
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(self.size)
        return self.file.read(self.offset + start * self.dtype.itemsize, stop - start, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self[:],)


class Store:
    """Keeps a run's chunks in memory or on disk. Its file has no name, and is freed with the last chunk."""

    def __init__(self, folder: str | Path | None) -> None:
        self._folder = None if folder is None else Path(folder)
        self._file: _SpillFile | None = None
        self._room = tuning.current().memory_bytes
        if self._folder is not None and not self._folder.is_dir():
            raise Error(f"spill_dir {self._folder} is not a folder. Create it, or name another.")

    def keep(self, chunk: Chunk) -> Chunk:
        if chunk.nbytes <= self._room:
            self._room -= chunk.nbytes
            return chunk
        try:
            if self._file is None or self._file.process != os.getpid():  # A closed loop may go on in a fork.
                self._file = _SpillFile(self._folder)
            return replace(
                chunk, starts=self._file.append(chunk.starts), records=self._file.append(chunk.records)
            )
        except OSError as error:
            raise Error(
                f"Cannot write spikes to {self._folder or tempfile.gettempdir()}: {error.strerror or error}. "
                "Give a spill_dir with more room, or record counts or chosen cells."
            ) from error
