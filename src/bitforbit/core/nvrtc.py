"""Cached compilation of CUDA C++ with strict IEEE arithmetic. It needs no GPU."""

import functools
from collections.abc import Iterable
from pathlib import Path

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from bitforbit.core import cache

_STRICT = {"ftz": False, "fma": False, "prec_div": True, "prec_sqrt": True, "std": "c++17"}


@functools.cache
def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


@functools.cache
def capabilities() -> list[int]:
    """The compute capabilities that this NVRTC compiles for. Version 13 dropped Volta's."""
    return nvrtc.nvrtcGetSupportedArchs()[1]


def joined(generated: str, files: Iterable[Path]) -> str:
    """One translation unit, in which the compiler's messages still name file and line."""
    return generated + "".join(f'\n#line 1 "{file.name}"\n{file.read_text("utf-8")}' for file in files)


def cubin(source: str, capability: int) -> bytes:
    """Machine code for a compute capability, such as 90."""
    name = cache.key(source, capability, _STRICT, version())
    if (code := cache.load(name)) is None:
        options = ProgramOptions(arch=f"sm_{capability}", **_STRICT)
        code = bytes(Program(source, "c++", options).compile("cubin").code)
        cache.store(name, code)
    return code
