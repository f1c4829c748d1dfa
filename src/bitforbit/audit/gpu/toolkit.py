"""Where NVIDIA's programs and libraries are: in its wheels, on the PATH or in a toolkit."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bitforbit.core.errors import Error, nearest, to_install

_TOOLS = ("cuobjdump", "nvdisasm", "compute-sanitizer")
_USUAL_HOME = "/usr/local/cuda"


def in_wheels(pattern: str) -> Iterator[Path]:
    """CUDA 13's wheels share the folder nvidia/cu13; those of CUDA 12 have one each."""
    for folder in sys.path:
        yield from sorted(Path(folder, "nvidia").glob(f"*/{pattern}"))


def tool(name: str) -> Path | None:
    """`cuobjdump`, `nvdisasm` or `compute-sanitizer`; None if it is not installed."""
    if name not in _TOOLS:
        raise Error(f"There is no tool {name!r}. Choose {' or '.join(nearest(name, _TOOLS) or _TOOLS)}.")
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), _USUAL_HOME))
    folders = [*in_wheels("bin"), *os.get_exec_path(), *(Path(home, "bin") for home in homes)]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found).absolute() if found else None


def required(name: str) -> Path:
    if found := tool(name):
        return found
    raise Error(
        f"{name} is not in NVIDIA's wheels, on the PATH or under CUDA_HOME. Run: {to_install('inspect')}"
    )
