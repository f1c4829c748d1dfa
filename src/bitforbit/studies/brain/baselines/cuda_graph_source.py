"""The CUDA source of the GPU baseline, which can be compiled without CuPy."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.brain.models import MALECNS
from bitforbit.core import lanes, nvrtc, rng
from bitforbit.studies.brain.workloads import PARAMETERS


@functools.cache
def source(edge: np.dtype) -> str:
    constants = ", ".join(f"{value.hex()}f" for value in MALECNS.constants(PARAMETERS).tolist())
    lines = [
        f"#define MODEL_CONSTANTS {constants}",
        f"constexpr int REFRACTORY = {PARAMETERS.refractory_steps};",
        f"typedef {lanes.C_TYPES[edge]} Edge;",
        *map(lanes.to_cuda, (MALECNS.step, rng.PHILOX)),
    ]
    return nvrtc.joined("\n".join(lines), [Path(__file__).with_name("cuda_graph.cu")])
