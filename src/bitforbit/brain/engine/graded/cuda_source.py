"""The CUDA source of runs with graded cells."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.brain.engine.cuda import source as cuda_source
from bitforbit.brain.engine.graded import arithmetic, backend, circuit
from bitforbit.brain.models.stepping import Model
from bitforbit.core import lanes, nvrtc

DEPTH = 4  # edges that a lane loads at once: 16 bytes of weights
LOADS = 4  # such loads in flight for each lane
FANOUT_LOADS = 8  # the same for a spike's edges, whose longest row sets the time of its phase


@functools.cache
def source(model: Model, window: int, fires_once: bool, traces: bool, threads: int) -> str:
    """`traces`: whether a spiking cell is traced. `threads`: those of a block."""
    constants = {name: getattr(backend, name) for name in ("NOW", "LOGGED", "DIVERGED")} | {
        "KEY_CELL_BITS": circuit.KEY_CELL_BITS, "TRACES": int(traces), "THREADS": threads, "LOADS": LOADS,
        "FANOUT_LOADS": FANOUT_LOADS,
    }  # fmt: skip
    programs = arithmetic.RELAX, arithmetic.RELEASE, arithmetic.FLUX, arithmetic.ACTIVATE
    generated = [
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        cuda_source.generated(model, window, np.dtype(np.int32), fires_once, threads),
        *map(lanes.to_cuda, programs),
    ]
    shared = [cuda_source.KERNELS / name for name in ("hardware.cuh", "neuron.cuh", "cell.cuh")]
    return nvrtc.joined("\n".join(generated), [*shared, Path(__file__).with_name("step.cu")])
