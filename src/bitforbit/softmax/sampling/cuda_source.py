"""Generates the CUDA source that draws tokens. Sizes and strides are arguments."""

import functools
from pathlib import Path

import numpy as np

from bitforbit.core import lanes, nvrtc
from bitforbit.softmax.arithmetic import COMPUTED_IN, MAX_TEMPERATURE, MIN_TEMPERATURE
from bitforbit.softmax.cuda_source import type_definitions
from bitforbit.softmax.sampling import arithmetic

_HERE = Path(__file__).parent


@functools.cache
def source(dtype: np.dtype, axes: int, threads: int, cluster: int) -> str:
    real, (infinite, masked) = COMPUTED_IN[dtype], arithmetic.infinite_ranks(dtype)
    integers = [f"{name}{i}" for i in range(axes) for name in ("size", "stride", "per_row")]
    lines = [
        *type_definitions(real, X=dtype),
        f"#define CLUSTER {cluster}",
        f"using Rank = {lanes.C_TYPES[masked.dtype]};",
        f"constexpr Rank INFINITE = {infinite:#x}, MASKED = {masked:#x};",
        f"constexpr int THREADS = {threads}, RANK_BITS = {arithmetic.RANK_BITS[dtype]};",
        f"constexpr int AXES = {axes}, NO_TOKEN = {arithmetic.NO_TOKEN};",
        f"constexpr Real MIN_TEMPERATURE = {MIN_TEMPERATURE.hex()};",
        f"constexpr Real MAX_TEMPERATURE = {MAX_TEMPERATURE.hex()};",
        f"#define AXIS_PARAMETERS {', '.join(f'long long {name}' for name in integers)}",
        f"#define AXIS_ARGUMENTS {', '.join(integers)}",
        *map(lanes.to_cuda, arithmetic.programs(dtype)),
    ]
    return nvrtc.joined("\n".join(lines), [_HERE.parent / "hardware.cuh", _HERE / "sample.cu"])
