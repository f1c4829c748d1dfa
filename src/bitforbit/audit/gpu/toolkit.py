"""Finds NVIDIA's programs and libraries, and demangles C++ kernel names."""

import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error, nearest, to_install

_TOOLS = ("cuobjdump", "nvdisasm", "compute-sanitizer")
_USUAL_HOME = "/usr/local/cuda"


def in_wheels(pattern: str) -> Iterator[Path]:
    """Yield matching files in NVIDIA's wheels. CUDA 13's share nvidia/cu13; CUDA 12's have a folder each."""
    for folder in sys.path:
        yield from sorted(Path(folder, "nvidia").glob(f"*/{pattern}"))


def tool(name: str) -> Path | None:
    """Find one of NVIDIA's programs in its wheels, on the PATH or under CUDA_HOME, in that order.

    Args:
        name: "cuobjdump", "nvdisasm" or "compute-sanitizer".

    Returns:
        The program's path, or None if it is not installed.

    Raises:
        Error: If the name is none of these.
    """
    if name not in _TOOLS:
        raise Error(f"There is no tool {name!r}. Choose {' or '.join(nearest(name, _TOOLS) or _TOOLS)}.")
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), _USUAL_HOME))
    folders = [*in_wheels("bin"), *os.get_exec_path(), *(Path(home, "bin") for home in homes)]
    path = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(path).absolute() if path else None


def required(name: str) -> Path:
    if path := tool(name):
        return path
    raise Error(
        f"{name} is not in NVIDIA's wheels, on the PATH or under CUDA_HOME. Run: {to_install('inspect')}"
    )


@functools.cache
def _cxx_runtime() -> Any:
    try:
        runtime = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    runtime.free.argtypes, runtime.free.restype = [ctypes.c_void_p], None
    return runtime


def demangled(symbol: str) -> str:
    """Demangle a C++ symbol. It is returned as it is if it is not mangled, or libstdc++ is missing."""
    # Without the prefix, a kernel named `f` would be read as the type `float`.
    if not symbol.startswith("_Z") or (runtime := _cxx_runtime()) is None:
        return symbol
    text = runtime.__cxa_demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if not text:
        return symbol
    name = ctypes.string_at(text).decode(errors="replace")
    runtime.free(text)
    return name
