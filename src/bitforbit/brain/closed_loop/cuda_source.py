"""The CUDA source of closed loops."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.brain.closed_loop import backend as stepper
from bitforbit.brain.engine.cuda import source as cuda_source
from bitforbit.brain.models.stepping import Model
from bitforbit.core import nvrtc

THREADS = 512


@functools.cache
def source(model: Model, window: int, edge: np.dtype, fires_once: bool) -> str:
    names = ", ".join(
        f"{name} = {getattr(stepper, name)}"
        for name in ("NOW", "LOGGED", "ALARMED", "FAULTED", "TOTALS", "KEY_CELL_BITS")
    )
    generated = f"constexpr int {names};\n{cuda_source.generated(model, window, edge, fires_once, THREADS)}"
    shared = [cuda_source.KERNELS / name for name in ("hardware.cuh", "neuron.cuh", "cell.cuh", "bounds.cu")]
    return nvrtc.joined(generated, [*shared, Path(__file__).with_name("loop.cu")])
