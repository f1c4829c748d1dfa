"""When a result was made, and with which software."""

import contextlib
import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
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


def in_words(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
