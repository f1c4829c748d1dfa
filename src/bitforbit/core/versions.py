"""When a result was made, and with which software."""

import contextlib
import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from importlib import metadata

from bitforbit import __version__

_PACKAGES = ("numpy", "numba", "llvmlite", "pandas", "pyarrow", "cuda-core", "cupy-cuda12x", "cupy-cuda13x")


def installed(others: Iterable[str] = ()) -> dict[str, str]:
    """The versions of Python, the system, our main dependencies and `others`, none of which is imported."""
    versions = {"bitforbit": __version__, "python": platform.python_version()}
    for name in *_PACKAGES, *others:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {**versions, "system": platform.platform()}


def in_words(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
