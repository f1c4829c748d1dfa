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

_VOLTA = 70  # Before Volta, threads of a warp cannot wait for each other's writes.


@dataclass(frozen=True)
class Device:
    """`name` is "reference", "cpu" or "cuda:N", and `description` the processor's model."""

    name: str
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
    """NVIDIA's driver library, or None. Loading it does not start CUDA."""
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
    """The usable GPUs, the reason why any other is not, and the id of the process that started CUDA."""
    gpus, problem = [], None
    driver = driver_version()
    if driver is None:
        problem = f"no NVIDIA driver was found. With an NVIDIA GPU, install its driver, then: {_install(13)}"
    elif driver < 12:
        problem = f"the NVIDIA driver only runs CUDA {driver}. Install version 525 or newer."
    else:
        try:
            cards, targets = _query_cuda()
            gpus = [card for card, capability in cards.items() if capability in targets]
            reasons = (_unsupported(card, cards[card], targets) for card in cards if card not in gpus)
            problem = next(reasons, None if gpus else "CUDA lists no GPU. Check CUDA_VISIBLE_DEVICES.")
        except ImportError as error:
            cause = str(error).strip().splitlines()[0]
            problem = f"the CUDA packages do not load ({cause}). Run: {_install(driver)}"
        except Exception as error:  # The driver, CuPy and NVRTC each have exceptions of their own.
            problem = (
                f"CUDA does not start ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the "
                f"packages match the driver: {_install(driver)}"
            )
    return gpus, problem, os.getpid()


def clear() -> None:
    """Forget the GPUs that were found, so that the next call looks again."""
    _probe.cache_clear()


def _query_cuda() -> tuple[dict[Device, int], list[int]]:
    """Each GPU with its compute capability, and the capabilities that kernels can be compiled for."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy warns where it finds no toolkit; we need none.
        runtime = importlib.import_module("cupy").cuda.runtime
    targets = importlib.import_module("bitforbit.core.nvrtc").capabilities()
    cards = {}
    for index in range(runtime.getDeviceCount()):
        card = runtime.getDeviceProperties(index)
        cards[Device(f"cuda:{index}", card["name"].decode())] = 10 * card["major"] + card["minor"]
    return cards, [capability for capability in targets if capability >= _VOLTA]


def _install(driver: int) -> str:
    """The card is not asked for its age, since that would start CUDA in a process that may yet fork."""
    if driver < 13:
        return to_install("cuda12")
    return f"{to_install('cuda13')}. A Volta GPU, such as a V100, needs the cuda12 extra instead."


def _unsupported(card: Device, capability: int, targets: list[int]) -> str:
    cause = f"{card.description} has compute capability {capability / 10}"
    if capability < _VOLTA:
        return f"{cause}, which is older than Volta (7.0). Use a newer GPU."
    cause += ", which the installed NVRTC does not compile for."
    if capability < min(targets):
        return f"{cause} CUDA 12's does. Uninstall cupy-cuda13x, then run: {to_install('cuda12')}"
    upgrade = to_install("cuda13").replace("install", "install --upgrade", 1)
    return f"{cause} With driver 580 or newer, uninstall any cupy-cuda12x, then run: {upgrade}"


def cuda_problem() -> str | None:
    """Why no GPU can be used, and what to do about it; None if one can."""
    gpus, problem, process = _probe()
    if gpus and process != os.getpid():
        return "this process was forked after CUDA started. Start workers with the 'spawn' method."
    return None if gpus else problem


@functools.cache
def _cpu() -> Device:
    try:
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        model = None
    return Device("cpu", model[1] if model else platform.processor() or platform.machine())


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
    choices, problem = ", ".join(gpu.name for gpu in gpus), _probe()[1]
    note = f" Note that {problem}" if problem else ""
    raise Error(f"There is no usable device {name!r}. Choose one of {choices}.{note}")
