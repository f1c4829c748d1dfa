"""The memory of this process: its peak, and its garbage collector."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For imports and compiling. They make many lasting objects, which Python would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def peak_host_bytes() -> int:
    """The peak resident set size since this process started."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    with contextlib.suppress(OSError, IndexError):  # Linux starts ru_maxrss at the parent's peak.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
