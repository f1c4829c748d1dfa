"""Which devices there are, and why a GPU cannot be used."""

import ctypes
import functools
import importlib
import os
import platform
import re
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error, to_install

_OLDEST_CAPABILITY = 70  # Before Volta, threads of a warp cannot wait for each other's writes.


@dataclass(frozen=True)
class Device:
    name: str  # "reference", "cpu" or "cuda:N"
    description: str

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def index(self) -> int:
        return index_of(self.name)


def index_of(name: str) -> int:
    return int(name.partition(":")[2] or 0)


@functools.cache
def driver_library() -> Any:
    """NVIDIA's driver, or None. Loading it starts nothing."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_version() -> int | None:
    """The newest major CUDA version that the NVIDIA driver runs."""
    if not (driver := driver_library()):
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


@functools.cache
def _probe() -> tuple[list[Device], str | None, int]:
    """The usable GPUs, the reason if there are none, and the process that asked."""
    gpus, problem = [], None
    driver = driver_version()
    install = to_install(f"cuda{min(driver or 13, 13)}")
    if driver is None:
        problem = f"no NVIDIA driver was found. With an NVIDIA GPU, install its driver, then: {install}"
    elif driver < 12:
        problem = f"the NVIDIA driver only runs CUDA {driver}. Install version 525 or newer."
    else:
        try:
            gpus = _find_gpus()
            if not gpus:
                problem = "every GPU here is older than Volta (compute capability 7.0). Use a newer one."
        except ImportError as error:
            problem = f"the CUDA packages do not load ({str(error).strip().splitlines()[0]}). Run: {install}"
        except Exception as error:  # The driver, CuPy and NVRTC each have exceptions of their own.
            problem = (
                f"CUDA does not start ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the "
                f"packages match the driver: {install}"
            )
    return gpus, problem, os.getpid()


def _find_gpus() -> list[Device]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy warns where it finds no toolkit; we need none.
        runtime = importlib.import_module("cupy").cuda.runtime
    importlib.import_module("bitforbit.core.nvrtc").version()
    gpus = []
    for index in range(runtime.getDeviceCount()):
        card = runtime.getDeviceProperties(index)
        if 10 * card["major"] + card["minor"] >= _OLDEST_CAPABILITY:
            gpus.append(Device(f"cuda:{index}", card["name"].decode()))
    return gpus


def cuda_problem() -> str | None:
    """Why no GPU can be used, and what to do about it; None if one can."""
    gpus, problem, process = _probe()
    if gpus and process != os.getpid():
        return "this process was forked after CUDA started. Start workers with the 'spawn' method."
    return problem


@functools.cache
def _cpu() -> Device:
    try:
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        found = None
    return Device("cpu", found[1] if found else platform.processor() or platform.machine())


def available() -> list[Device]:
    """The CPU, then every usable GPU."""
    return [_cpu(), *([] if cuda_problem() else _probe()[0])]


def resolve(name: str) -> Device:
    """The device that a name stands for. One that is missing is an error, never a fall-back."""
    if name == "cpu":
        return _cpu()
    if name == "reference":
        return Device(name, f"NumPy on {_cpu().description}")
    if not isinstance(name, str) or not re.fullmatch(r"auto|cuda(:[0-9]{1,4})?", name):
        raise Error(f"There is no device {name!r}. Choose auto, cpu, cuda, cuda:N or reference.")
    cpu, *gpus = available()
    if not gpus and name != "auto":
        raise Error(f"Device {name!r} cannot be used: {cuda_problem()}")
    if name in ("auto", "cuda"):
        return gpus[0] if gpus else cpu
    for gpu in gpus:
        if gpu.name == name:
            return gpu
    raise Error(f"There is no usable device {name!r}. Choose one of {', '.join(gpu.name for gpu in gpus)}.")
