"""What a closed loop's scheduler needs from a device beyond its `Engine`.

A stepper goes in blocks of at most a window, which may begin on any step. Its log has a key,
`step << 32 | cell`, for each spike that was not silenced, and a block takes its input from there.
If spikes have an efficacy, it lies between the two, from bit KEY_CELL_BITS on.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from bitforbit.brain.engine.backend import Engine
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.voltage_bound import bound_of
from bitforbit.brain.models.stepping import EFFICACY_BITS, Model

# A stepper's report, in int64. The spikes so far of each output follow TOTALS.
NOW, LOGGED, ALARMED, FAULTED, TOTALS = range(5)

KEY_CELL_BITS = 32 - (EFFICACY_BITS + 1)


class Controls(NamedTuple):
    """The input that holds until the next call. No array is changed while it holds."""

    rates: np.ndarray  # float64 in Hz, from `Stepper.rate_buffers`: one for all inputs, or one for each
    silenced: np.ndarray  # int32 cells, ascending
    currents: np.ndarray  # [injected] in the order of the cells


class Ports(NamedTuple):
    """The cells that the caller deals with, in the caller's order."""

    input_places: np.ndarray  # [input] int32: its index among the driven cells
    outputs: np.ndarray  # int32 cells
    probed: np.ndarray


class Subnetwork(NamedTuple):
    """The simulated cells, which a stepper changes in place."""

    group: Any
    projection: Any
    state: Any


class Stepper(Protocol):
    report: np.ndarray  # on the host
    may_skip: bool  # False where all cells cost so little that no call should wait for some to be added
    rate_buffers: np.ndarray  # [2, input] float64, which the device can read

    @property
    def engine(self) -> Engine: ...

    def load(self, network: Subnetwork, now: int, log: np.ndarray, room: int) -> None:
        """Continue with these cells, and a log that starts with these keys. It needs `engine.running()`."""

    def run(self, stop: int, controls: Controls) -> None:
        """Advance towards the step `stop`.

        It stops early if its log may overflow, or if a skipped cell's bound has reached threshold. The spikes
        that raised that bound have not arrived yet, so nothing is ever run twice.
        """

    def log(self) -> np.ndarray:
        """Its keys. If no cell is skipped, those that have arrived may be missing."""

    def voltages(self) -> np.ndarray:
        """A copy of the probed cells' v, as the last `run` left it."""

    def bounds(self) -> np.ndarray:
        """Each cell's voltage bound, in the integer unit of voltage_bound.py."""


def cell_mask(model: Model) -> int:
    """The bits of a key that hold the cell."""
    return (1 << (KEY_CELL_BITS if model.has_efficacy else 32)) - 1


def psp_constants(plan: Plan) -> np.ndarray:
    """[steps in a block, 4]: the constants of `voltage_bound.track`."""
    table, linear = np.zeros((plan.window + 1, 4), plan.model.dtype), plan.request.neuron.linear
    for steps in range(1, plan.window + 1) if plan.bound else ():
        bound = None if linear is None else bound_of(linear, plan.model.dtype, steps)
        assert bound is not None
        table[steps] = bound.constants
    return table


def scale_of(plan: Plan, network: Subnetwork) -> float:
    """The factor from peak times weight to the bound's unit; 0 where no cell is skipped."""
    return plan.bound.scale if plan.bound and network.group.cells.size < plan.cells else 0.0
