"""The `malecns` model: float32, forward Euler, and input kept while refractory."""

import numpy as np

from bitforbit.brain.models.base import Constants, Linear, Model, State, flushed
from bitforbit.brain.models.parameters import Parameters
from bitforbit.core.lanes import Expr

_REST, _RESET, _THRESHOLD, _SYNAPSE, _LEAK, _DECAY_G = range(6)


def _constants(p: Parameters) -> np.ndarray:
    leak, decay_g = p.dt_ms / p.tau_membrane_ms, 1 - p.dt_ms / p.tau_synapse_ms
    return np.array([p.rest_mv, p.reset_mv, p.threshold_mv, p.synapse_mv, leak, decay_g], np.float32)


def _update(v: Expr, g: Expr, arriving: Expr, c: Constants) -> State:
    g = g + c[_SYNAPSE] * arriving.astype(np.float32)
    return v + c[_LEAK] * ((c[_REST] - v) + g), flushed(g * c[_DECAY_G])


def _linear(parameters: Parameters) -> Linear:
    rest, reset, threshold, synapse, leak, decay_g = _constants(parameters).tolist()
    return Linear(1 - leak, leak, decay_g, synapse, rest, threshold, reset)


MALECNS = Model(
    "malecns",
    np.dtype(np.float32),
    _constants,
    _update,
    threshold=lambda v, c: v >= c[_THRESHOLD],
    reset=lambda g, c: (c[_RESET], g),
    stimulate=lambda v, fires, event, c: (v, fires | event),
    linear=_linear,
    refractory=lambda p: p.refractory_steps,
    euler_time_constants=("tau_membrane_ms", "tau_synapse_ms"),
)
