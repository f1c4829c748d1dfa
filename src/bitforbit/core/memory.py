"""The peak memory use of this process."""

import contextlib
import sys
from pathlib import Path


def peak_host_bytes() -> int:
    """The peak resident set size since this process started."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    with contextlib.suppress(OSError, IndexError):  # Linux starts ru_maxrss at the parent's peak.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
