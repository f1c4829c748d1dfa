"""The CUDA driver, called directly, so that waiting and timing are the same for every library.

Only `open_context` starts CUDA. Everything else uses the contexts that the audited code has opened.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from bitforbit.core.devices import driver_library

_L2_BYTES = 38  # CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(driver_library(), name)(*arguments):
        text = ctypes.c_char_p()
        driver_library().cuGetErrorName(status, byref(text))
        raise RuntimeError(f"The GPU reported {(text.value or b'an unknown error').decode()}")


def _started_count() -> int:
    """Return the number of GPUs, or 0 if CUDA has not been initialised."""
    number = c_int()
    return number.value if driver_library() and not driver_library().cuDeviceGetCount(byref(number)) else 0


class Context:
    """One GPU's primary context. Work goes to the default stream, which PyTorch and CuPy also use."""

    def __init__(self, index: int) -> None:
        self.index, self._handle = index, c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), index)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            driver_library().cuCtxPopCurrent_v2(None)

    @property
    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", text, len(text), self.index)
        return text.value.decode()

    def synchronize(self) -> None:
        """Wait for every stream. This call is timed, so it avoids the cost of a context manager."""
        _call("cuCtxPushCurrent_v2", self._handle)
        _call("cuCtxSynchronize")
        driver_library().cuCtxPopCurrent_v2(None)

    def fill(self, pointer: int, byte: int, nbytes: int) -> None:
        with self._current():
            _call("cuMemsetD8_v2", c_uint64(pointer), ctypes.c_ubyte(byte), c_size_t(nbytes))

    @functools.cached_property
    def _eviction(self) -> tuple[int, int]:
        size, pointer = c_int(), c_uint64()
        with self._current():
            _call("cuDeviceGetAttribute", byref(size), _L2_BYTES, self.index)
            _call("cuMemAlloc_v2", byref(pointer), c_size_t(3 * size.value))
        return pointer.value, 3 * size.value

    def evict(self) -> None:
        """Push everything out of the L2 cache."""
        pointer, nbytes = self._eviction
        self.fill(pointer, 1, nbytes)
        self.synchronize()

    def delay(self, milliseconds: int) -> None:
        """Stall the stream. The driver calls the system's sleep function, which does not need the GIL."""
        if sys.platform == "win32":
            sleep, time = ctypes.windll.kernel32.Sleep, milliseconds
        else:
            sleep, time = ctypes.CDLL(None).usleep, 1000 * milliseconds
        with self._current():
            _call("cuLaunchHostFunc", None, sleep, c_void_p(time))

    @functools.cached_property
    def _events(self) -> tuple[c_void_p, c_void_p]:
        events = c_void_p(), c_void_p()
        for event in events:
            _call("cuEventCreate", byref(event), c_uint(0))
        return events

    def mark(self, which: int) -> None:
        """Record the start (0) or end (1) event of a timed interval on the stream."""
        with self._current():
            _call("cuEventRecord", self._events[which], None)

    def marked_s(self) -> float:
        milliseconds = c_float()
        self.synchronize()
        _call("cuEventElapsedTime", byref(milliseconds), *self._events)
        return milliseconds.value / 1000


_open: dict[int, Context] = {}


def open_context(index: int) -> bool:
    """Create a GPU's primary context. Returns False if there is no such GPU."""
    if not driver_library() or driver_library().cuInit(0) or index >= _started_count():
        return False
    _open[index] = Context(index)
    return True


def contexts() -> list[Context]:
    """Return the primary contexts that are open in this process."""
    for index in range(_started_count()):
        flags, active = c_uint(), c_int()
        if index not in _open:
            driver_library().cuDevicePrimaryCtxGetState(index, byref(flags), byref(active))
            if active.value:
                _open[index] = Context(index)
    return list(_open.values())


def synchronize() -> None:
    for context in contexts():
        context.synchronize()
