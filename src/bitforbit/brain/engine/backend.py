"""What `skipping.py` needs from a fast device. Groups, wirings and states are the device's own types."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from bitforbit.brain.engine.spike_log import Chunk, Span


class Group(Protocol):
    """Some of the connectome's cells."""

    @property
    def cells(self) -> np.ndarray:
        """Their indices: int32, ascending, on the host."""

    @property
    def padded(self) -> int:
        """The length of a row of their state."""


class Foresight(NamedTuple):
    """Which cells to keep before they come near threshold. Spare cells cost less than late ones."""

    firing_level: int  # Suppose that every cell at this level fires once more,
    kept_level: int  # keep those that it would bring to this one,
    most_cells: int  # and stop at so many, summed over trials.


class Engine(Protocol):
    """No method changes a state or a chunk that it is given, so going back in time costs nothing."""

    batch_cells: int  # trials times cells that are worth simulating at once
    resident_bytes: int  # of history that may stay on the device
    at_risk_steps: int  # A chunk may have to be run again, so it grows past this only as failures get rare.
    scouts: bool  # whether a short stretch with all cells costs less than the widenings that it saves
    foresight: Foresight

    def running(self) -> AbstractContextManager[object]:
        """Every other call is made within this."""

    def device_bytes(self) -> int: ...

    def fitting_cells(self) -> int:
        """`batch_cells`, or fewer if memory is short. A batch may grow to four times as many."""

    def group(self, cells: np.ndarray) -> Group: ...

    def connect(self, sources: Any, targets: Any) -> Any:
        """The wiring from one group to another, or to itself."""

    def at_rest(self, group: Any, trials: int) -> Any:
        """A state, [trial, row, cell], with the rows of `models/interface.py`."""

    def merge(self, group: Any, *others: tuple[Any, Any]) -> Any:
        """The state of a group, from other groups that hold its cells, each with its state."""

    def read(self, group: Any, state: Any, rows: slice) -> np.ndarray:
        """A copy of some rows of a state, on the host."""

    def write(self, group: Any, rows: np.ndarray) -> Any:
        """The state of which `read` would give these as all its rows."""

    def watches(self, group: Any, trials: int, before: Chunk | None) -> bool:
        """Whether `advance` will itself stop where the proof fails, so that a long span risks little."""

    def advance(
        self, wiring: Any, state: Any, before: Chunk | None, span: Span, meanwhile: Callable[[], None]
    ) -> tuple[Any, Chunk]:
        """Simulate a group on its own wiring. `before` ends where the span starts, and covers a delay.

        The chunk may end before the span does, but not within a delay.
        `meanwhile` is the caller's own work, which a GPU lets the host do while it waits.
        """

    def follow(
        self, wiring: Any, state: Any, before: Chunk | None, chunk: Chunk, traces: np.ndarray | None = None
    ) -> Any:
        """Bring the targets through a chunk of their sources' spikes, and fill [trial, step, cell] with v."""

    def levels(self, group: Any, state: Any | None) -> np.ndarray:
        """How near threshold the group can have brought each cell. See bound.py.

        Without a state, it is as if each of the group had fired once.
        """

    def excited(self, group: Any, state: Any) -> bool:
        """Whether any cell's g, in any trial, has reached the plan's `safe_g`."""

    def spikes_by_window(self, chunk: Chunk) -> np.ndarray:
        """The number of spikes as [trial, window], on the host."""

    def to_host(self, chunk: Chunk) -> Chunk: ...

    def to_device(self, chunk: Chunk) -> Chunk: ...
