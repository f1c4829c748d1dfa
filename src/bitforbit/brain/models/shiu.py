"""The model of Shiu et al. 2024 as their Brian2 code behaves. `v` is counted from rest here."""

import numpy as np

from bitforbit.brain.models.base import Constants, Linear, Model, State, flushed
from bitforbit.brain.models.parameters import Parameters
from bitforbit.core.lanes import Expr, where

_RESET, _THRESHOLD, _SYNAPSE, _DECAY_V, _GAIN, _DECAY_G, _KICK = range(1, 8)


def _constants(p: Parameters) -> np.ndarray:
    levels = 0, p.reset_mv - p.rest_mv, p.threshold_mv - p.rest_mv
    return np.array([*levels, p.synapse_mv, *p.exact_step, p.kick_synapses * p.synapse_mv], np.float64)


def _update(v: Expr, g: Expr, arriving: Expr, c: Constants) -> State:
    v = flushed(c[_DECAY_V] * v + c[_GAIN] * g)
    return v, flushed(c[_DECAY_G] * g) + c[_SYNAPSE] * arriving.astype(np.float64)


def _linear(p: Parameters) -> Linear:
    """Input acts one step later here than `Linear` says, which changes no peak."""
    return Linear(*p.exact_step, p.synapse_mv, 0, p.threshold_mv - p.rest_mv, p.reset_mv - p.rest_mv)


SHIU = Model(
    "shiu",
    np.dtype(np.float64),
    _constants,
    _update,
    threshold=lambda v, c: v > c[_THRESHOLD],
    reset=lambda g, c: (c[_RESET], g.alike(0)),
    stimulate=lambda v, fires, event, c: (where(event, v + c[_KICK], v), fires),
    linear=_linear,
    refractory=lambda p: max(p.refractory_steps - 1, 0),
    from_rest=True,
    stimulated=1 << 31,  # A window has at most 31 steps.
)
