"""Files and folders that appear whole or not at all."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitforbit.core.errors import Error


def _refusal(verb: str, path: object, error: Exception, remedy: str) -> Error:
    return Error(f"Cannot {verb} {path!s:.500}: {getattr(error, 'strerror', None) or error}. {remedy}")


def unreadable(path: object, error: Exception, remedy: str = "Check the path and its permissions.") -> Error:
    return _refusal("read", path, error, remedy)


def unwritable(path: object, error: Exception, remedy: str = "Choose another place.") -> Error:
    return _refusal("write", path, error, remedy)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.{ending}")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a name to write under, which replaces `path` in one step. Raises OSError."""
    partial = _beside(path, "partial")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Replace a file in one step. Raises OSError, for callers that can do without the file."""
    with atomic_file(path) as partial:
        partial.write_bytes(data)


@contextmanager
def atomic_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a new folder, which becomes `path` when the block ends without an exception.

    Unless `replace` is set, only an empty folder at `path` gives way.
    """
    path = path.resolve()
    partial, old = _beside(path, "partial"), _beside(path, "old")
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                _flush(file)
        if replace and path.exists():
            path.rename(old)
        elif path.is_dir():
            path.rmdir()
        partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(partial, ignore_errors=True)
