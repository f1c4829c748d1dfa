"""The custom backends' CUDA source, and its compilation. It needs neither a GPU nor PyTorch."""

import functools
from pathlib import Path

from cuda.core import Program, ProgramOptions

from bitforbit.core import nvrtc
from bitforbit.studies.brain.baselines.pytorch import constants


@functools.cache
def cubin(capability: int) -> bytes:
    """With the compiler's defaults, unlike `nvrtc.cubin`: a multiply and an add may become one FMA."""
    lines = [
        f"constexpr int {name} = {value};"
        if type(value) is int
        else f"constexpr float {name} = {value.hex()}f;"
        for name, value in vars(constants).items()
        if type(value) in (int, float)
    ]
    source = nvrtc.joined("\n".join(lines), [Path(__file__).with_name("custom.cu")])
    return bytes(Program(source, "c++", ProgramOptions(arch=f"sm_{capability}")).compile("cubin").code)
