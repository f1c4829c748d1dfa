"""Each neuron model's step, written once for the fast devices. `reference.py` states it independently."""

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
    constants: Callable[[Parameters], np.ndarray]  # what `step` takes; the first is a cell's starting v
    linear: Callable[[Parameters], Linear]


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
    rest, reset, threshold, synapse, leak, decay = constants
    g = g + synapse * arriving.astype(np.float32)
    moved = v + leak * ((rest - v) + g)
    g = g * decay
    free = ready <= now
    fires = (moved >= threshold) | (events & bit).differs(0)
    return (
        where(fires | ~free, reset, moved),
        where(abs(g) < 1e-20, 0, g),
        where(free & fires, ready_again, ready),
        where(free & fires, fired | bit, fired),
    )


def _constants(p: Parameters) -> np.ndarray:
    leak, decay = p.dt_ms / p.tau_membrane_ms, 1 - p.dt_ms / p.tau_synapse_ms
    return np.array([p.rest_mv, p.reset_mv, p.threshold_mv, p.synapse_mv, leak, decay], np.float32)


def _linear(parameters: Parameters) -> Linear:
    rest, _, threshold, synapse, leak, decay = _constants(parameters).tolist()
    return Linear(1 - leak, leak, decay, synapse, rest, threshold)


MALECNS = Model(
    "malecns",
    np.dtype(np.float32),
    lanes.trace(
        _step,
        v=np.float32,
        g=np.float32,
        ready=np.int32,
        fired=np.uint32,
        arriving=np.int32,
        events=np.uint32,
        now=np.int32,
        ready_again=np.int32,
        bit=np.uint32,
        constants=(np.float32, 6),
    ),
    _constants,
    _linear,
)

MODELS = {MALECNS.name: MALECNS}
