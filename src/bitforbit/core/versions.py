"""The software that a result was made with."""

import contextlib
import platform
from collections.abc import Iterable
from importlib import metadata

from bitforbit import __version__

_PACKAGES = ("numpy", "numba", "llvmlite", "pandas", "pyarrow", "cuda-core", "cupy-cuda12x", "cupy-cuda13x")


def installed(others: Iterable[str] = ()) -> dict[str, str]:
    """Versions by name, found without importing anything."""
    found = {"bitforbit": __version__, "python": platform.python_version()}
    for name in *_PACKAGES, *others:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return {**found, "system": platform.platform()}
