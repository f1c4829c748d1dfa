"""What the backends share and that needs no PyTorch: the constants, the CUDA source and the result's type.

Each constant is rounded once to float32, as the reference rounds it.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitforbit.studies.brain.workloads import PARAMETERS

REST, RESET, THRESHOLD, SYNAPSE = np.array(
    [PARAMETERS.rest_mv, PARAMETERS.reset_mv, PARAMETERS.threshold_mv, PARAMETERS.synapse_mv], np.float32
).tolist()
LEAK = float(np.float32(PARAMETERS.dt_ms / PARAMETERS.tau_membrane_ms))
DECAY = float(np.float32(1 - PARAMETERS.dt_ms / PARAMETERS.tau_synapse_ms))
TINY = float(np.float32(1e-20))
DELAY, REFRACTORY = PARAMETERS.delay_steps, PARAMETERS.refractory_steps


class Outcome(NamedTuple):
    """A run's spikes and final state, in fresh arrays on the host."""

    spike_steps: np.ndarray  # int32 [spike], in any order
    spike_cells: np.ndarray  # int32 [spike], cell indices
    v: np.ndarray  # float32 [cell], after the last step
    g: np.ndarray


@functools.cache
def cubin(capability: int) -> bytes:
    """custom.cu with the compiler's defaults, unlike `nvrtc.cubin`, so that it may contract to FMAs."""
    from cuda.core import Program, ProgramOptions

    from bitforbit.core import nvrtc

    floats = {name: globals()[name] for name in ("REST", "RESET", "THRESHOLD", "LEAK", "DECAY", "TINY")}
    lines = [f"constexpr float {name} = {value.hex()}f;" for name, value in floats.items()]
    lines.append(f"constexpr int DELAY = {DELAY}, REFRACTORY = {REFRACTORY};")
    source = nvrtc.joined("\n".join(lines), [Path(__file__).with_name("custom.cu")])
    return bytes(Program(source, "c++", ProgramOptions(arch=f"sm_{capability}")).compile("cubin").code)
