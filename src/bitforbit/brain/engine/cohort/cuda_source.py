"""The CUDA source of cohorts."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.brain.engine.cohort.tables import Of, Row, Task, Total
from bitforbit.brain.engine.cuda import source as cuda_source
from bitforbit.brain.models.stepping import Model
from bitforbit.core import nvrtc

THREADS = 768  # the most on a multiprocessor. With more, each would have too few registers for float64.
POSITION_BITS = 16  # of a queued spike


def ring_stride(window: int) -> int:
    """The words of a cell's input for a window. With an odd number of pairs, loads meet in no bank."""
    return window + (2 - window) % 4


@functools.cache
def source(model: Model, window: int, edge: np.dtype, has_spare: bool) -> str:
    """`has_spare`: the state lies in global memory."""
    lines = [cuda_source.generated(model, window, edge, False, THREADS)]
    for table in Of, Row, Task, Total:
        lines.append(f"namespace {table.__name__} {{ enum {{ {', '.join(table.__members__)}, SIZE }}; }}")
    constants = {"STRIDE": ring_stride(window), "POSITION_BITS": POSITION_BITS}
    constants |= {"DRIVEN_FIRE_FREELY": int(model.driven_fire_freely), "HAS_SPARE": int(has_spare)}
    lines += [f"constexpr int {name} = {value};" for name, value in constants.items()]
    shared = [cuda_source.KERNELS / name for name in ("hardware.cuh", "neuron.cuh", "cell.cuh")]
    return nvrtc.joined("\n".join(lines), [*shared, Path(__file__).with_name("trials.cu")])
