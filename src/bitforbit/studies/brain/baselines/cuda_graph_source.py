"""The CUDA source of the GPU baseline, which can be compiled without CuPy."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.brain.models.choice import published
from bitforbit.core import lanes, nvrtc, rng
from bitforbit.studies.brain.workloads import MODEL, PARAMETERS


@functools.cache
def source(edge: np.dtype) -> str:
    neuron = published(MODEL, PARAMETERS)
    constants = ", ".join(f"{float(value).hex()}f" for value in (neuron.synapse_scale, *neuron.constants))
    lines = [
        f"#define MODEL_CONSTANTS {constants}",
        f"constexpr int REFRACTORY = {PARAMETERS.refractory_steps};",
        f"typedef {lanes.C_TYPES[edge]} Edge;",
        *map(lanes.to_cuda, (neuron.model(has_current=False).step, rng.PHILOX)),
    ]
    return nvrtc.joined("\n".join(lines), [Path(__file__).with_name("cuda_graph.cu")])
