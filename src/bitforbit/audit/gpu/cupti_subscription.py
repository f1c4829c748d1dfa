"""One shared CUPTI subscription, since CUPTI allows only one subscriber in a process."""

import contextlib
import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from bitforbit.audit.gpu import toolkit
from bitforbit.core import devices
from bitforbit.core.errors import Error, to_install

_CUDA = 13
LIBRARY = f"libcupti.so.{_CUDA}"

_lock = threading.Lock()
_users, _handle = 0, 0
listeners: list[Callable[[Any], None]] = []  # Each receives every callback that has been enabled.


@functools.cache
def library() -> Any:
    """The module `cupti.cupti`, ready for use."""
    if sys.platform != "linux" or (major := devices.driver_version()) is None:
        remedy = f"With an NVIDIA GPU, install its driver, then: {to_install('trace')}"
        raise Error(f"No NVIDIA driver for Linux was found. {remedy}")
    if major < _CUDA:
        raise Error(f"Tracing needs CUDA {_CUDA} and the driver runs {major}. Install version 580 or newer.")
    try:
        cupti = importlib.import_module("cupti.cupti")
        # The bindings only look beside themselves, and the library's wheel may be in another folder.
        if wheel_library := next(toolkit.in_wheels(f"lib/{LIBRARY}"), None):
            ctypes.CDLL(str(wheel_library), ctypes.RTLD_GLOBAL)
        cupti.get_timestamp()
        ctypes.CDLL(LIBRARY)
    except Exception as error:  # The bindings have exceptions of their own, in a private module.
        raise Error(f"CUPTI does not load ({error}). Run: {to_install('trace')}") from None
    return cupti


def _dispatch(_user: object, _domain: int, _callback: int, data: Any) -> None:
    for listener in tuple(listeners):
        listener(data)


@contextlib.contextmanager
def subscribed() -> Iterator[int]:
    """Yield the subscriber's handle. The last user unsubscribes, so that other profilers can run."""
    global _users, _handle
    cupti = library()
    with _lock:
        if not _users:
            try:
                _handle = cupti.subscribe(_dispatch, None)
            except cupti.cuptiError as error:
                raise Error(
                    f"CUPTI takes no subscriber ({error}). It allows one per process: trace in a process "
                    "where no other profiler, debugger or sanitizer has run."
                ) from None
        _users += 1
    try:
        yield _handle
    finally:
        with _lock:
            _users -= 1
            if not _users:
                with contextlib.suppress(cupti.cuptiError):  # Another profiler may have shut CUPTI down.
                    cupti.unsubscribe(_handle)
