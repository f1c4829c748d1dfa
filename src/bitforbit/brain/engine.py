"""What `skipping.py` needs from a fast device. Groups, wirings and states are the device's own types."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from bitforbit.brain.log import Chunk, Span


class Group(Protocol):
    """Some of the connectome's cells."""

    @property
    def cells(self) -> np.ndarray:
        """Their indices: int32, ascending, on the host."""


class Engine(Protocol):
    """No method changes a state or a chunk that it is given, so going back in time costs nothing."""

    batch_cells: int  # trials times cells that are worth simulating at once
    resident_bytes: int  # of history that may stay on the device

    def running(self) -> AbstractContextManager[object]:
        """Every other call is made within this."""

    def device_bytes(self) -> int: ...

    def group(self, cells: np.ndarray) -> Group: ...

    def connect(self, sources: Any, targets: Any) -> Any:
        """The wiring from one group to another, or to itself."""

    def at_rest(self, group: Any, trials: int) -> Any:
        """A state, [trial, row, cell], with the rows of `models.py`."""

    def merge(self, whole: Any, one: Any, one_state: Any, other: Any, other_state: Any) -> Any:
        """The state of a group, from those of its two parts."""

    def read(self, group: Any, state: Any, rows: slice) -> np.ndarray:
        """Rows of a state, on the host."""

    def most_windows(self, wiring: Any, trials: int) -> int:
        """How far `advance` may go at once, even if every cell fires as often as it can."""

    def advance(
        self, wiring: Any, state: Any, before: Chunk | None, span: Span, meanwhile: Callable[[], None]
    ) -> tuple[Any, Chunk]:
        """Simulate a group on its own wiring. `before` ends where the span starts, and covers a delay.

        `meanwhile` is the caller's own work, which a GPU lets the host do while it waits.
        """

    def follow(
        self, wiring: Any, state: Any, before: Chunk | None, chunk: Chunk, traces: np.ndarray | None = None
    ) -> Any:
        """Bring the targets through a chunk of their sources' spikes, and fill [trial, step, cell] with v."""

    def levels(self, group: Any, state: Any) -> np.ndarray:
        """For each cell outside the group, how near threshold the group can have brought it. See bound.py."""

    def to_host(self, chunk: Chunk) -> Chunk: ...

    def to_device(self, chunk: Chunk) -> Chunk: ...
