"""The published runtime study's six PyTorch backends of the `malecns` model. Only `build` imports PyTorch.

They add float32 weights in whatever order the device takes them, as that study's did. So they differ from
the reference, which adds integers, and on a GPU from one run to the next.
"""

import os
import runpy
import shutil
import sys
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from bitforbit.brain import Connectome
from bitforbit.core import devices
from bitforbit.core.errors import Error, to_install

if TYPE_CHECKING:
    from bitforbit.studies.brain.baselines.pytorch.backend import Backend

# The module and class of each backend.
_CLASSES = {
    "eager": ("tensor_ops", "Eager"),
    "hybrid-exact": ("tensor_ops", "Hybrid"),
    "compile-default": ("tensor_ops", "Compiled"),
    "compile-reduce-overhead": ("tensor_ops", "ReducedOverhead"),
    "custom-cuda": ("custom", "Custom"),
    "cudagraph-custom-state": ("custom", "Graphed"),
}
NAMES: tuple[str, ...] = tuple(_CLASSES)

_GPU_ONLY = {
    "compile-reduce-overhead": "it only adds CUDA graphs to compile-default, so it needs a GPU",
    "custom-cuda": "its kernels are CUDA, so it needs a GPU",
    "cudagraph-custom-state": "its kernels are CUDA, so it needs a GPU",
}


def unavailable_reason(name: str, device: str) -> str | None:
    """Why a backend cannot run here on "cpu" or "cuda:N"; None if it can."""
    if name not in NAMES:
        raise Error(f"There is no backend {name!r}. Choose one of {', '.join(NAMES)}.")
    if device != "cpu" and device.partition(":")[0] != "cuda":
        raise Error(f"PyTorch has no device {device!r}. Choose cpu or cuda:N.")
    if device == "cpu" and name in _GPU_ONLY:
        return _GPU_ONLY[name]
    if (torch := find_spec("torch")) is None or torch.origin is None:
        return f"PyTorch is not installed. Run: {to_install('rivals')}"
    if device != "cpu":
        # Importing PyTorch takes seconds, and this one file of it says how it was built.
        if runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda") is None:
            return "this PyTorch was built without CUDA. Install a build with it from pytorch.org"
        try:
            devices.resolve(device)
        except Error as error:
            return str(error)
    return _missing_compiler(device) if name.startswith("compile-") else None


def _missing_compiler(device: str) -> str | None:
    if device == "cpu":
        usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        if not shutil.which(compiler := os.environ.get("CXX", usual)):
            return f"torch.compile needs a C++ compiler on a CPU. Install {compiler}, or name one in CXX"
    elif find_spec("triton") is None:
        return "torch.compile needs Triton on a GPU. Run: pip install triton"
    elif not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "torch.compile needs a C compiler for Triton's launchers. Install gcc, or name one in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "torch.compile needs Python's C headers. Install them (python3-dev on Debian and Ubuntu)"
    return None


def build(name: str, cns: Connectome, device: str) -> "Backend":
    """Upload the edges, compile and warm up, so that no later call pays for any of it."""
    if reason := unavailable_reason(name, device):
        raise Error(f"The {name} backend cannot run on {device}: {reason}")
    module, kind = _CLASSES[name]
    backend = getattr(import_module(f"bitforbit.studies.brain.baselines.pytorch.{module}"), kind)(cns, device)
    backend.warm_up()
    return backend
