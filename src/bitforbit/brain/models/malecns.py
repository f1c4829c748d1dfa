"""The `malecns` model: float32, forward Euler, and input kept while refractory."""

from collections.abc import Sequence

import numpy as np

from bitforbit.brain.models.base import Linear, Model, first_urge, flushed, traced
from bitforbit.brain.models.parameters import Parameters
from bitforbit.core.lanes import Expr, where


def _integrated(v: Expr, g: Expr, arriving: Expr, constants: Sequence[Expr]) -> tuple[Expr, Expr]:
    rest, _, _, synapse, leak, decay = constants
    g = g + synapse * arriving.astype(np.float32)
    return v + leak * ((rest - v) + g), flushed(g * decay)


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
    v: Expr, g: Expr, ready: Expr, urges: Expr, start: Expr, refractory: Expr, constants: Sequence[Expr]
) -> tuple[Expr, ...]:
    """A cell that fired has been at reset since."""
    ready, fired = first_urge(ready, urges, start, refractory)
    return where(fired.differs(0), constants[1], v), g, ready, fired


def _constants(p: Parameters) -> np.ndarray:
    leak, decay = p.dt_ms / p.tau_membrane_ms, 1 - p.dt_ms / p.tau_synapse_ms
    return np.array([p.rest_mv, p.reset_mv, p.threshold_mv, p.synapse_mv, leak, decay], np.float32)


def _linear(parameters: Parameters) -> Linear:
    rest, reset, threshold, synapse, leak, decay = _constants(parameters).tolist()
    return Linear(1 - leak, leak, decay, synapse, rest, threshold, reset)


_STEP, _DRIFT, _SETTLE = traced(_constants(Parameters()), _step, _drift, _settle)
MALECNS = Model(
    "malecns", np.dtype(np.float32), _STEP, _DRIFT, _SETTLE, _constants, _linear,
    lambda p: p.refractory_steps, euler_time_constants=("tau_membrane_ms", "tau_synapse_ms"),
)  # fmt: skip
