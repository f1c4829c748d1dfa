"""Each neuron model's step, written once for the fast devices. `reference.py` states them independently."""

from bitforbit.brain.models.base import (
    EFFECT_G,
    EFFECT_V,
    NEVER,
    PEAK,
    READY,
    ROWS,
    SPIKES,
    G,
    Linear,
    Model,
    V,
)
from bitforbit.brain.models.malecns import MALECNS
from bitforbit.brain.models.shiu import SHIU

MODELS = {model.name: model for model in (MALECNS, SHIU)}

__all__ = [
    "EFFECT_G",
    "EFFECT_V",
    "MALECNS",
    "MODELS",
    "NEVER",
    "PEAK",
    "READY",
    "ROWS",
    "SHIU",
    "SPIKES",
    "G",
    "Linear",
    "Model",
    "V",
]
