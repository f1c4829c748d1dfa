"""Generates the source of the GPU's kernels. It needs no GPU."""

import dataclasses
import functools
from pathlib import Path

from bitforbit.core import lanes, nvrtc
from bitforbit.rig.backends import constants, point_to_plane

THREADS = 128  # `accumulate` holds 60 sums a thread, so a larger block would not fit a multiprocessor twice.


def _function(program: lanes.Program) -> str:
    """Render a program as a device function that returns its results in one array."""
    groups = {name: len(group) for name, group in program.parameters.items() if isinstance(group, tuple)}
    parameters = "".join(f"const double (&{name})[{size}], " for name, size in groups.items())
    arguments = ", ".join([*groups, *(f"out[{index}]" for index in range(len(program.results)))])
    inner = dataclasses.replace(program, name=f"{program.name}_apart")
    return (
        f"{lanes.to_cuda(inner)}__device__ __forceinline__ void {program.name}"
        f"({parameters}double (&out)[{len(program.results)}]) {{\n    {inner.name}({arguments});\n}}\n"
    )


@functools.cache
def source() -> str:
    values = vars(constants) | vars(point_to_plane) | {"THREADS": THREADS}
    values |= {"PAIRS": len(constants.PAIRS), "NORMAL_PAIRS": len(constants.NORMAL_PAIRS)}
    types = {"HASH": "unsigned long long", "ONES": "unsigned long long", "SCORE_SCALE": "double"}
    definitions = [
        f"constexpr {types.get(name, 'int')} {name} = {value}{'ull' * (value > 2**31)};\n"
        for name, value in values.items()
        if name.isupper() and name[0] != "_"
    ]
    names = "quantize", "locate", "fit", "anchor", "add_point", "add_row"
    programs = [getattr(point_to_plane, name) for name in names]
    generated = "".join([*definitions, *map(_function, programs)])
    return nvrtc.joined(generated, [Path(__file__).with_name("kernels.cu")])
