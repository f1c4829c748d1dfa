"""What each column sees in each frame. It is worked out once for a run, and kept on disk if it is long."""

import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from bitforbit.brain.graded.network import MAX_INPUT, Retina
from bitforbit.core.errors import Error

MEMORY_BYTES = 8 << 20
_FRAMES_AT_ONCE = 256


class Samples:
    """float32 as [frame, column]. Threads and forks may read at once."""

    def __init__(self, blocks: Iterable[np.ndarray], columns: int, name: str) -> None:
        self.frames, self.columns, self.name = 0, columns, name
        self._file: IO[bytes] | None = None
        held = [np.zeros((0, columns), np.float32)]
        for block in blocks:
            if not (possible := abs(block) <= MAX_INPUT).all():
                frame = self.frames + np.argwhere(~possible)[0, 0]
                raise Error(
                    f"Frame {frame:,} of {name} holds {block[~possible][0]}. Give finite values: 0 is black "
                    "and 1 white."
                )
            self.frames += len(block)
            held.append(np.ascontiguousarray(block, np.float32))
            if 4 * self.frames * columns > MEMORY_BYTES:
                self._spill(held)
        self._held = None if self._file else np.concatenate(held)

    def _spill(self, held: list[np.ndarray]) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="bitforbit-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.writelines(block.data for block in held if block.size)
            self._file.flush()
        except OSError as error:
            raise Error(
                f"Cannot write what the eyes see to {tempfile.gettempdir()}: {error.strerror or error}. Set "
                "TMPDIR to a folder with more room."
            ) from error
        held.clear()

    def rows(self, first: int, stop: int) -> np.ndarray:
        """A mapping is dropped with its array, so no page stays resident for long."""
        if self._held is not None:
            return self._held[first:stop]
        assert self._file is not None
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, np.float32).reshape(-1, self.columns)[first:stop]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ([self.rows(0, self.frames)], self.columns, self.name)


@dataclass(frozen=True, eq=False)
class ByColumn:
    """A user's own value for each frame and column."""

    values: np.ndarray
    is_still: bool

    fps = None

    @property
    def frames(self) -> int:
        return len(self.values)

    def __str__(self) -> str:
        return f"<{' x '.join(map(str, self.values.shape))} by column>"

    def seen(self, retina: Retina, grey: float, count: int, fps: float) -> Iterator[np.ndarray]:
        if self.values.shape[1] != len(retina.directions):
            raise Error(
                f"The light has {self.values.shape[1]:,} values a frame, and the eyes have "
                f"{len(retina.directions):,} columns. Give one for each row of eyes.columns."
            )
        white = np.float32(np.iinfo(self.values.dtype).max if self.values.dtype.kind == "u" else 1)
        for first in range(0, min(count, self.frames), _FRAMES_AT_ONCE):
            with np.errstate(over="ignore"):
                yield self.values[first : min(first + _FRAMES_AT_ONCE, count)].astype(np.float32) / white
