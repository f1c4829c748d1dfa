"""The one cache of compiled code. Whatever goes wrong with it costs a compilation and nothing else."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from bitforbit.core.files import write_bytes

_CHECKSUM_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("BITFORBIT_CACHE") or platformdirs.user_cache_dir("bitforbit")) / "kernels"


def key(*parts: object) -> str:
    """A name for the code that these sources, options, compiler versions and targets give."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def load(name: str) -> bytes | None:
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == checksum else None


def store(name: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_bytes(folder() / name, hashlib.sha256(data).digest() + data)
