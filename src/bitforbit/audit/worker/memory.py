"""A worker's memory: poisoning fresh allocations, evicting caches, and measuring a call's peak use."""

import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.audit.gpu import driver
from bitforbit.core.memory import collector_paused, peak_host_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6
_CACHED_BLOCKS, _MAX_CACHED_BYTES = 16, 1 << 20


def _glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def fix_malloc_thresholds() -> None:
    """Pin glibc's mmap and trim thresholds at the values that a long-lived process reaches.

    glibc raises them as a process frees large blocks, so that the same function can be several times faster
    in one worker than in another.
    """
    _glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _glibc("mallopt", _M_TRIM_THRESHOLD, 64 << 20)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector during a large import, whose objects all stay alive anyway."""
    with collector_paused():
        try:
            yield
        finally:
            gc.freeze()


def _torch_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _cupy() -> Any:
    return sys.modules.get("cupy") if driver.contexts() else None


@contextlib.contextmanager
def poisoned(byte: int, sizes: Iterable[int]) -> Iterator[bool]:
    """Within the block, new memory holds `byte`. Yields whether a trial allocation of each size did."""
    sizes = sorted({size for size in sizes if size})
    with contextlib.ExitStack() as undo:
        _glibc("mallopt", _M_PERTURB, 0x100 | byte ^ 0xFF)
        undo.callback(_glibc, "mallopt", _M_PERTURB, 0)
        for size in sizes:  # NumPy and malloc keep small blocks in lists of their own.
            blocks = [np.empty(size, np.uint8) for _ in range(_CACHED_BLOCKS * (size <= _MAX_CACHED_BYTES))]
            while blocks:  # `np.full` would itself take a small block, and leave its own bytes there.
                blocks.pop().data[:] = bytes([byte]) * size
        works = all(np.empty(size, np.uint8).data[size // 2] == byte for size in sizes)

        gpus = {context.index: context for context in driver.contexts()}
        if cupy := _cupy():
            allocate = cupy.cuda.get_allocator()

            def filling(nbytes: int) -> Any:
                block = allocate(nbytes)
                block.memset_async(byte, nbytes, cupy.cuda.get_current_stream())
                return block

            undo.enter_context(cupy.cuda.using_allocator(filling))
        if cuda := _torch_cuda():
            for segment in cuda.memory_snapshot():  # The next call reuses the blocks that earlier ones freed.
                address = segment["address"]
                for block in segment["blocks"]:
                    if block["state"] == "inactive":
                        gpus[segment["device"]].fill(address, byte, block["size"])
                    address += block["size"]
        driver.synchronize()
        yield works


def turn_pools_off() -> None:
    """Disable CuPy's pool, so that a sanitizer sees where arrays end. Variables do it for the others."""
    if cupy := sys.modules.get("cupy"):
        cupy.cuda.set_allocator(None)


@functools.cache
def _larger_than_caches() -> np.ndarray:
    sizes = [32 << 20]
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) << 10)
    return np.ones(min(2 * max(sizes), 256 << 20) // 8, np.int64)


def evict_caches() -> None:
    """Evict the GPU's L2 cache if a GPU is in use, and otherwise the CPU's caches."""
    for context in driver.contexts():
        context.evict()
    if not driver.contexts():
        _larger_than_caches()[::8].sum()


@dataclass
class Peaks:
    """Peak memory above the level before the call, in bytes. None is unknown."""

    host_bytes: int | None = None
    device_bytes: int | None = None


@contextlib.contextmanager
def measured() -> Iterator[Peaks]:
    peaks, host, live = Peaks(), None, [0, 0]
    _glibc("malloc_trim", 0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the process's own peak.
        host = peak_host_bytes()
    with contextlib.ExitStack() as hooks:
        if cuda := _torch_cuda():
            cuda.reset_peak_memory_stats()
            allocated = cuda.memory_allocated()
        if cupy := _cupy():

            def track(nbytes: int) -> None:
                live[0] += nbytes
                live[1] = max(live)

            methods = {
                "malloc_postprocess": lambda _, mem_size, **__: track(mem_size),
                "free_postprocess": lambda _, mem_size, **__: track(-mem_size),
            }
            hooks.enter_context(type("Counting", (cupy.cuda.MemoryHook,), methods)())
        yield peaks
    if host is not None:
        peaks.host_bytes = max(0, peak_host_bytes() - host)
    if cuda or cupy:
        peaks.device_bytes = live[1] + (cuda.max_memory_allocated() - allocated if cuda else 0)
