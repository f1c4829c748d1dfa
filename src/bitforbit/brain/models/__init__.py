"""Each neuron model's step, written once for the fast devices. `reference.py` states them independently."""

from bitforbit.brain.models.base import (
    NEVER,
    PEAK,
    PSP_G,
    PSP_V,
    REFRACTORY_END,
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
    "MALECNS", "MODELS", "NEVER", "PEAK", "PSP_G", "PSP_V", "REFRACTORY_END", "ROWS", "SHIU", "SPIKES",
    "G", "Linear", "Model", "V",
]  # fmt: skip
