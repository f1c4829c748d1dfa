"""What the scheduler needs from a fast device. Groups, projections and states are the device's own types."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from bitforbit.brain.engine.spike_log import Chunk, Span
from bitforbit.brain.engine.tuning import LookAhead


class Group(Protocol):
    """Some of the connectome's cells."""

    @property
    def cells(self) -> np.ndarray:
        """Their indices: int32, ascending, on the host."""

    @property
    def padded(self) -> int:
        """The length of a row of their state."""


class Engine(Protocol):
    """No method changes a state or a chunk that it is given, so rolling back costs nothing."""

    device_history_bytes: int  # of spikes that may stay on the device for replaying
    speculative_steps: int  # A chunk may have to be run again, so it grows past this only as that gets rare.
    warms_up: bool  # whether a short start with all cells costs less than the expansions that it saves
    look_ahead: LookAhead

    def running(self) -> AbstractContextManager[object]:
        """Every other call is made within this context."""

    def device_bytes(self) -> int:
        """The GPU memory in use."""

    def batch_cells(self) -> int:
        """Trials times cells that are worth simulating at once, and fit. A batch may grow fourfold."""

    def group(self, cells: np.ndarray) -> Group:
        """These cells, as the device keeps them."""

    def connect(self, sources: Any, targets: Any) -> Any:
        """The projection from one group to another, or to itself: the edges between them."""

    def at_rest(self, group: Any, trials: np.ndarray) -> Any:
        """The state of the trials with these numbers: [trial, row, cell]. See `models/stepping.py`."""

    def merge(self, group: Any, *others: tuple[Any, Any]) -> Any:
        """The state of a group, from other groups that hold its cells, each with its state."""

    def read(self, group: Any, state: Any, rows: slice) -> np.ndarray:
        """A copy of some rows of a state, on the host."""

    def write(self, group: Any, trials: np.ndarray, rows: np.ndarray) -> Any:
        """A state on the device, from its first rows on the host. The others are as `at_rest` has them."""

    def checks_bounds(self, group: Any, trials: int, before: Chunk | None) -> bool:
        """Whether `advance` will itself stop where the proof fails, so that a long span risks little."""

    def lets_cells_sleep(self, group: Any, trials: int, before: Chunk | None) -> bool:
        """Whether `advance` will leave resting cells alone, and itself stop where activity grows dense."""

    def advance(
        self,
        projection: Any,
        state: Any,
        before: Chunk | None,
        span: Span,
        meanwhile: Callable[[], None],
        quiet: np.ndarray | None = None,
    ) -> tuple[Any, Chunk]:
        """Simulate a group that projects to itself. `before` ends where the span starts, and covers a delay.

        The chunk may end before the span does, but not within a delay.
        `meanwhile` is the caller's own work, which the host does while it waits for a GPU.
        `quiet` marks trials in which nothing can fire any more, whose state a device may leave as it is.
        """

    def replay(
        self,
        projection: Any,
        state: Any,
        before: Chunk | None,
        chunk: Chunk,
        traces: np.ndarray | None = None,
        variable: int = 0,
    ) -> Any:
        """Step the targets through their sources' spikes, and fill [trial, step, cell] with a variable."""

    def levels(self, group: Any, state: Any | None) -> np.ndarray:
        """Each cell's voltage bound from the group's spikes so far, as a byte. See voltage_bound.py.

        Without a state, it is as if each of the group had fired once.
        """

    def excited(self, group: Any, state: Any, row: int, level: float) -> np.ndarray:
        """For each trial, whether any cell has reached this level in a row of the state."""

    def spikes_by_window(self, chunk: Chunk) -> np.ndarray:
        """The number of spikes as [trial, window], on the host."""

    def to_host(self, chunk: Chunk) -> Chunk: ...

    def to_device(self, chunk: Chunk) -> Chunk: ...
