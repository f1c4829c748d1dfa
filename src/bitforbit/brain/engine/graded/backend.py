"""What a trial with graded cells needs from a device.

A device goes in blocks of steps that span at most a window, and end where a graded step does. At the start of
a graded step it sums the cells' release. Spiking targets get their share as a steady flux during that step,
and at its end the graded cells move on, with the spikes that reached them meanwhile.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from bitforbit.brain.engine.input_events import Drive

# A device's report, in int64.
NOW, LOGGED, DIVERGED = range(3)


class Cells(NamedTuple):
    """The graded cells' constants, by graded row."""

    rate: np.ndarray  # float32: the share of the way that v goes in a step
    bias: np.ndarray
    per_spike: np.ndarray  # float32: the input from one unit of `State.arrived`
    light_columns: np.ndarray  # int32: its column of `Call.light`
    current_columns: np.ndarray


class State(NamedTuple):
    """All that changes, bar the spikes under way."""

    spiking: np.ndarray  # [row of models/stepping.py, spiking row]
    flux: np.ndarray  # [spiking row] int32: synapses a step from graded cells, in fixed point
    phase: np.ndarray  # [spiking row] int32: the fraction of a synapse that has built up
    v: np.ndarray  # [graded row] float32
    level: np.ndarray  # [graded row] int32: the release without stimuli
    sums: np.ndarray  # [row] int64: weight times release, for the graded step under way
    arrived: np.ndarray  # [graded row] int64: sign times synapses of the spikes within that step


class Call(NamedTuple):
    """The input for some steps. Its tables begin with the graded step that holds `start`."""

    start: int
    stop: int
    trial: int
    drive: Drive
    currents: np.ndarray  # the table of `Currents`, for spiking cells
    silences: np.ndarray
    light: np.ndarray  # [graded step, column] float32. Column 0 is all 0.
    injected: np.ndarray  # the same, for the currents of graded cells
    under_way: np.ndarray  # the keys of earlier spikes that have yet to arrive, and were not silenced
    spikes: bool = True  # whether the spiking cells take part


class Outcome(NamedTuple):
    now: int  # before the call's stop if the log is full, or a graded cell has diverged
    keys: np.ndarray  # of the new spikes
    diverged: bool
    graded_traces: np.ndarray  # [graded step, traced graded cell], as far as the call went
    spiking_traces: np.ndarray  # [traced variable, step, traced spiking cell]


class Backend(Protocol):
    def running(self) -> AbstractContextManager[object]:
        """Every other call is made within this context."""

    def device_bytes(self) -> int:
        """The GPU memory in use."""

    def load(self, state: State) -> None:
        """Continue from a state, which the device may keep and change."""

    def read(self, name: str, row: int | None = None) -> np.ndarray:
        """A copy of a field of the state, or of one row of it."""

    def run(self, call: Call, meanwhile: Callable[[], None]) -> Outcome:
        """Advance. `meanwhile` is the caller's own work, which the host does while it waits for a GPU."""
