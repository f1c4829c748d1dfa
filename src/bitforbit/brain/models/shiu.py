"""The model of Shiu et al. 2024 as their Brian2 code behaves. `v` is counted from rest here."""

from collections.abc import Sequence

import numpy as np

from bitforbit.brain.models.base import Linear, Model, first_urge, flushed, traced
from bitforbit.brain.models.parameters import Parameters
from bitforbit.core.lanes import Expr, where

_STIMULATED = 1 << 31  # A window has at most 31 steps.


def _integrated(v: Expr, g: Expr, arriving: Expr, constants: Sequence[Expr]) -> tuple[Expr, Expr]:
    synapse, keep_v, gain, keep_g = constants[3:7]
    return flushed(keep_v * v + gain * g), flushed(keep_g * g) + synapse * arriving.astype(np.float64)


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
    """A refractory cell is at reset with g = 0, as its spike left it."""
    reset, threshold, kick = constants[1], constants[2], constants[7]
    moved, g = _integrated(v, g, arriving, constants)
    free, fires = ready <= now, moved > threshold
    kicked = where((events & bit).differs(0), moved + kick, moved)
    return (
        where(fires | ~free, reset, kicked),
        where(fires | ~free, 0, g),
        where(free & fires & (events & _STIMULATED).equals(0), ready_again, ready),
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
    """A step without firing, of a cell that is not stimulated. `urges` gains the steps over threshold."""
    reset, threshold = constants[1:3]
    moved, g = _integrated(v, g, arriving, constants)
    return (
        where(ready <= now, moved, reset),
        where(ready <= now, g, 0),
        urges | where(moved > threshold, bit, 0),
    )


def _settle(
    v: Expr, g: Expr, ready: Expr, urges: Expr, start: Expr, refractory: Expr, constants: Sequence[Expr]
) -> tuple[Expr, ...]:
    ready, fired = first_urge(ready, urges, start, refractory)
    return where(fired.differs(0), constants[1], v), where(fired.differs(0), 0, g), ready, fired


def _constants(p: Parameters) -> np.ndarray:
    levels = 0, p.reset_mv - p.rest_mv, p.threshold_mv - p.rest_mv
    return np.array([*levels, p.synapse_mv, *p.exact_step, p.kick_synapses * p.synapse_mv], np.float64)


def _linear(p: Parameters) -> Linear:
    """Input acts one step later here, which changes no peak."""
    return Linear(*p.exact_step, p.synapse_mv, 0, p.threshold_mv - p.rest_mv, p.reset_mv - p.rest_mv)


_STEP, _DRIFT, _SETTLE = traced(_constants(Parameters()), _step, _drift, _settle)
SHIU = Model(
    "shiu", np.dtype(np.float64), _STEP, _DRIFT, _SETTLE, _constants, _linear,
    lambda p: max(p.refractory_steps - 1, 0), from_rest=True, stimulated=_STIMULATED,
)  # fmt: skip
