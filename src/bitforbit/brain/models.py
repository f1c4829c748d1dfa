"""Each neuron model's step, written once for the fast devices. `reference.py` states it independently."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.brain.parameters import Parameters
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


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    dtype: np.dtype
    step: lanes.Program
    drift: lanes.Program  # Where no cell can fire twice in a window, `drift` on each step and then
    settle: lanes.Program  # `settle` give what `step` does, in fewer operations.
    constants: Callable[[Parameters], np.ndarray]  # what `step` takes; the first is a cell's starting v
    linear: Callable[[Parameters], Linear]


def _integrated(v: Expr, g: Expr, arriving: Expr, constants: Sequence[Expr]) -> tuple[Expr, Expr]:
    rest, _, _, synapse, leak, decay = constants
    g = g + synapse * arriving.astype(np.float32)
    return v + leak * ((rest - v) + g), where(abs(decayed := g * decay) < 1e-20, 0, decayed)


def _step(
    v: Expr,
    g: Expr,
    ready: Expr,
    fired: Expr,
    arriving: Expr,
    events: Expr,
    now: Expr,
    ready_again: Expr,
    bit: Expr,
    constants: Sequence[Expr],
) -> tuple[Expr, ...]:
    """`events` and `fired` have a bit for each step of the window, and `bit` is this step's."""
    reset, threshold = constants[1:3]
    moved, g = _integrated(v, g, arriving, constants)
    free = ready <= now
    fires = (moved >= threshold) | (events & bit).differs(0)
    return (
        where(fires | ~free, reset, moved),
        g,
        where(free & fires, ready_again, ready),
        where(free & fires, fired | bit, fired),
    )


def _drift(
    v: Expr,
    g: Expr,
    ready: Expr,
    urges: Expr,
    arriving: Expr,
    now: Expr,
    bit: Expr,
    constants: Sequence[Expr],
) -> tuple[Expr, ...]:
    """A step without firing. `urges` starts as the window's events, and gains the steps at threshold."""
    reset, threshold = constants[1:3]
    moved, g = _integrated(v, g, arriving, constants)
    return where(ready <= now, moved, reset), g, urges | where(moved >= threshold, bit, 0)


def _settle(
    v: Expr, ready: Expr, urges: Expr, start: Expr, refractory: Expr, constants: Sequence[Expr]
) -> tuple[Expr, ...]:
    """A cell fired on its first urge once free, and has been at reset since."""
    wait = lanes.maximum(ready - start, 0)
    free = urges.alike(2**32 - 1) << where(wait > 31, 31, wait).astype(np.uint32)
    fired = urges & free & 0 - (urges & free)
    ready_again = start + lanes.popcount(fired - 1).astype(np.int32) + refractory + 1
    return where(fired.differs(0), constants[1], v), where(fired.differs(0), ready_again, ready), fired


def _constants(p: Parameters) -> np.ndarray:
    leak, decay = p.dt_ms / p.tau_membrane_ms, 1 - p.dt_ms / p.tau_synapse_ms
    return np.array([p.rest_mv, p.reset_mv, p.threshold_mv, p.synapse_mv, leak, decay], np.float32)


def _linear(parameters: Parameters) -> Linear:
    rest, _, threshold, synapse, leak, decay = _constants(parameters).tolist()
    return Linear(1 - leak, leak, decay, synapse, rest, threshold)


_TYPES = {
    **dict.fromkeys(("v", "g"), np.float32),
    **dict.fromkeys(("ready", "ready_again", "arriving", "now", "start", "refractory"), np.int32),
    **dict.fromkeys(("fired", "events", "urges", "bit"), np.uint32),
    "constants": (np.float32, 6),
}


def _traced(function: Callable[..., tuple[Expr, ...]]) -> lanes.Program:
    return lanes.trace(function, **{name: _TYPES[name] for name in inspect.signature(function).parameters})


MALECNS = Model(
    "malecns", np.dtype(np.float32), _traced(_step), _traced(_drift), _traced(_settle), _constants, _linear
)

MODELS = {MALECNS.name: MALECNS}
