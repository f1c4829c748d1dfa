"""What the kernels need to know about a model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitforbit.brain.models.parameters import Parameters
from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, where

# The rows of a state, [trial, row, cell]. READY (the first free step) and SPIKES hold integers.
# The last three follow what a cell's own spikes do to a target; see bound.py.
V, G, READY, SPIKES, EFFECT_V, EFFECT_G, PEAK = range(7)
ROWS = 7
NEVER = 2**31 - 1  # READY of the cells that only pad a row


@dataclass(frozen=True)
class Linear:
    """How a cell moves until it first fires, with u = v - rest:

    g = g + synapse_mv * input;  u = keep_u * u + gain * g;  g = keep_g * g
    """

    keep_u: float
    gain: float
    keep_g: float
    synapse_mv: float
    rest_mv: float
    threshold_mv: float
    reset_mv: float


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    dtype: np.dtype
    step: lanes.Program
    drift: lanes.Program  # Where no cell can fire twice in a window, `drift` on each step and then
    settle: lanes.Program  # `settle` give what `step` does, in fewer operations.
    constants: Callable[[Parameters], np.ndarray]  # what `step` takes; the first is a cell's starting v
    linear: Callable[[Parameters], Linear]
    refractory: Callable[[Parameters], int]  # the steps after a spike on which a cell is not free
    euler_time_constants: tuple[str, ...] = ()  # Forward Euler overshoots if one is below dt.
    from_rest: bool = False  # The row V holds v - rest.
    stimulated: int = 0  # Where driven cells are never refractory, the bit that marks their words of events.

    @cached_property
    def whole(self) -> np.dtype:
        """The type as which a state's integers are read."""
        return np.dtype(f"i{self.dtype.itemsize}")


def flushed(x: Expr) -> Expr:
    return where(abs(x) < 1e-20, 0, x)


def first_urge(ready: Expr, urges: Expr, start: Expr, refractory: Expr) -> tuple[Expr, Expr]:
    """When a cell that fires on its first urge once free is ready again, and that step's bit or 0."""
    wait = lanes.maximum(ready - start, 0)
    free = urges.alike(2**32 - 1) << where(wait > 31, 31, wait).astype(np.uint32)
    fired = urges & free & 0 - (urges & free)
    ready_again = start + lanes.popcount(fired - 1).astype(np.int32) + refractory + 1
    return where(fired.differs(0), ready_again, ready), fired


def traced(constants: np.ndarray, *functions: Callable[..., tuple[Expr, ...]]) -> list[lanes.Program]:
    """`events`, `urges` and `fired` have a bit for each step of the window, and `bit` is this step's."""
    types = {
        **dict.fromkeys(("v", "g"), constants.dtype),
        **dict.fromkeys(("ready", "ready_again", "arriving", "now", "start", "refractory"), np.int32),
        **dict.fromkeys(("fired", "events", "urges", "bit"), np.uint32),
        "constants": (constants.dtype, constants.size),
    }
    return [
        lanes.trace(each, **{name: types[name] for name in inspect.signature(each).parameters})
        for each in functions
    ]
