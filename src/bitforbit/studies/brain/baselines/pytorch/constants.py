"""The model's constants, each rounded once to float32 as the reference rounds it."""

import numpy as np

from bitforbit.studies.brain.workloads import PARAMETERS


def _single(value: float) -> float:
    return float(np.float32(value))


REST = _single(PARAMETERS.rest_mv)
RESET = _single(PARAMETERS.reset_mv)
THRESHOLD = _single(PARAMETERS.threshold_mv)
SYNAPSE = _single(PARAMETERS.synapse_mv)
LEAK = _single(PARAMETERS.dt_ms / PARAMETERS.tau_membrane_ms)
DECAY = _single(1 - PARAMETERS.dt_ms / PARAMETERS.tau_synapse_ms)
TINY = _single(1e-20)

DELAY = PARAMETERS.delay_steps
REFRACTORY = PARAMETERS.refractory_steps
