"""How much memory the host has held."""

import sys

import psutil


def peak_host_bytes() -> int:
    """The most memory that this process has had resident since it started."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
