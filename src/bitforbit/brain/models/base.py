"""A neuron model, and the three programs that kernels step it with.

A model states its science: the update between spikes, the threshold, the reset, and what a stimulus event
does. Refractoriness and the bit masks of spikes are composed here, once for all models.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitforbit.brain.models.parameters import Parameters
from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, where

# The rows of a state, [trial, row, cell]. REFRACTORY_END (the first step on which the cell may fire again)
# and SPIKES hold integers. The last three track the postsynaptic potential (PSP) that the cell's own spikes
# cause through one synapse; see voltage_bound.py.
V, G, REFRACTORY_END, SPIKES, PSP_V, PSP_G, PEAK = range(7)
ROWS = 7
NEVER = 2**31 - 1  # REFRACTORY_END of the cells that only pad a row

Constants = Sequence[Expr]
State = tuple[Expr, Expr]  # v and g


@dataclass(frozen=True)
class Linear:
    """How a cell moves until it first fires, with u = v - rest:

    g = g + synapse_mv * input;  u = decay_v * u + gain * g;  g = decay_g * g
    """

    decay_v: float
    gain: float
    decay_g: float
    synapse_mv: float
    rest_mv: float
    threshold_mv: float
    reset_mv: float


def flushed(x: Expr) -> Expr:
    """Tiny values become 0 in the model itself, so that no device's handling of subnormals matters."""
    return where(abs(x) < 1e-20, 0, x)


def _chosen(condition: Expr, if_true: State, if_false: State) -> State:
    v, g = (a if a is b else where(condition, a, b) for a, b in zip(if_true, if_false, strict=True))
    return v, g


@dataclass(frozen=True, eq=False)
class Model:
    """Kernels advance a cell a window of steps at a time, with a bit for each step in a 32-bit mask.

    `step` is one whole step. Where no cell can fire twice in a window, `subthreshold` on each step and then
    `apply_reset` once give the same result in fewer operations.
    """

    name: str
    dtype: np.dtype
    constants: Callable[[Parameters], np.ndarray]  # for the next four; the first is a cell's starting v
    update: Callable[[Expr, Expr, Expr, Constants], State]  # from v, g and the signed synapses that arrive
    threshold: Callable[[Expr, Constants], Expr]  # whether this v fires
    reset: Callable[[Expr, Constants], State]  # from g: the state after a spike and while refractory
    stimulate: Callable[[Expr, Expr, Expr, Constants], tuple[Expr, Expr]]  # (v, fires, event) to (v, fires)
    linear: Callable[[Parameters], Linear]
    refractory: Callable[[Parameters], int]  # the steps after a spike on which a cell cannot fire
    euler_time_constants: tuple[str, ...] = ()  # Forward Euler overshoots if one of these is below dt.
    from_rest: bool = False  # The row V holds v - rest.
    stimulated: int = 0  # If driven cells are never refractory, the bit that marks their masks of events.

    @cached_property
    def int_dtype(self) -> np.dtype:
        """The type as which a state's integer rows are read."""
        return np.dtype(f"i{self.dtype.itemsize}")

    @cached_property
    def step(self) -> lanes.Program:
        def step(
            v: Expr, g: Expr, refractory_end: Expr, fired: Expr, arriving: Expr, events: Expr,
            now: Expr, next_end: Expr, bit: Expr, constants: Constants,
        ) -> tuple[Expr, ...]:  # fmt: skip
            v, g = self.update(v, g, arriving, constants)
            excitable = refractory_end <= now
            v, fires = self.stimulate(v, self.threshold(v, constants), (events & bit).differs(0), constants)
            spikes = excitable & fires
            turns_refractory = spikes & (events & self.stimulated).equals(0) if self.stimulated else spikes
            return (
                *_chosen(fires | ~excitable, self.reset(g, constants), (v, g)),
                where(turns_refractory, next_end, refractory_end),
                where(spikes, fired | bit, fired),
            )

        return self._traced(step)

    @cached_property
    def subthreshold(self) -> lanes.Program:
        """A step without firing. `crossings` starts as the events' mask, and gains the steps at threshold."""

        def subthreshold(
            v: Expr, g: Expr, refractory_end: Expr, crossings: Expr, arriving: Expr,
            now: Expr, bit: Expr, constants: Constants,
        ) -> tuple[Expr, ...]:  # fmt: skip
            v, g = self.update(v, g, arriving, constants)
            state = _chosen(refractory_end <= now, (v, g), self.reset(g, constants))
            return *state, crossings | where(self.threshold(v, constants), bit, 0)

        return self._traced(subthreshold)

    @cached_property
    def apply_reset(self) -> lanes.Program:
        """A cell fired on its first crossing after its refractory period, and has been at reset since."""

        def apply_reset(
            v: Expr, g: Expr, refractory_end: Expr, crossings: Expr,
            start: Expr, refractory: Expr, constants: Constants,
        ) -> tuple[Expr, ...]:  # fmt: skip
            wait = lanes.maximum(refractory_end - start, 0)
            excitable = crossings.alike(2**32 - 1) << where(wait > 31, 31, wait).astype(np.uint32)
            fired = crossings & excitable & 0 - (crossings & excitable)  # the lowest bit of both
            next_end = start + lanes.popcount(fired - 1).astype(np.int32) + refractory + 1
            refractory_end = where(fired.differs(0), next_end, refractory_end)
            return *_chosen(fired.differs(0), self.reset(g, constants), (v, g)), refractory_end, fired

        return self._traced(apply_reset)

    def _traced(self, function: Callable[..., tuple[Expr, ...]]) -> lanes.Program:
        types = {
            **dict.fromkeys(("v", "g"), self.dtype),
            **dict.fromkeys(
                ("refractory_end", "next_end", "arriving", "now", "start", "refractory"), np.int32
            ),
            **dict.fromkeys(("fired", "events", "crossings", "bit"), np.uint32),
            "constants": (self.dtype, self.constants(Parameters()).size),
        }
        return lanes.trace(function, **{name: types[name] for name in inspect.signature(function).parameters})
