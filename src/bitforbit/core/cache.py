"""The one cache of compiled code. Any failure of the cache costs a compilation and nothing else.

Loading an entry runs it, so the cache is not used where another user could have written it.
"""

import contextlib
import hashlib
import os
import stat
import sys
from pathlib import Path

import platformdirs

from bitforbit.core.files import atomic_file, user_path

_CHECKSUM_BYTES = 32


def folder() -> Path:
    top = os.environ.get("BITFORBIT_CACHE") or platformdirs.user_cache_dir("bitforbit")
    return user_path(top) / "kernels"


def key(*parts: object) -> str:
    """An entry's name, from the sources, options, compiler versions and targets that decide its code."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _is_private(status: os.stat_result) -> bool:
    """Windows has no such bits, and keeps a user's cache folder private by its access list."""
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not others_write)


def _is_safe_parent(status: os.stat_result) -> bool:
    """Whether only this user and the system's owner can replace what this user keeps in the folder."""
    if sys.platform == "win32":
        return True
    import grp
    import pwd

    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if others_write == stat.S_IWGRP and status.st_gid:
        with contextlib.suppress(KeyError):  # Many systems give each user a group, and a umask of 002.
            group = grp.getgrgid(status.st_gid)
            others_write = {group.gr_name, *group.gr_mem} != {pwd.getpwuid(os.geteuid()).pw_name}
    owners = os.geteuid(), 0, Path("/").stat().st_uid  # In a user namespace, root has another number.
    return status.st_uid in owners and (not others_write or bool(status.st_mode & stat.S_ISVTX))


def problem() -> str | None:
    """Why the cache is not used, and what to do about it; None if no other user can write to it."""
    kernels = folder().absolute()
    for path in kernels, *kernels.parents, *Path(os.path.realpath(kernels)).parents:
        with contextlib.suppress(OSError):
            if not (_is_private if path == kernels else _is_safe_parent)(path.stat()):
                return f"another user can write to {path}. Set BITFORBIT_CACHE to a folder of your own."
    return None


def load(name: str) -> bytes | None:
    if problem():
        return None
    try:
        with (folder() / name).open("rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == checksum else None


def store(name: str, data: bytes) -> None:
    if problem():
        return
    with contextlib.suppress(OSError):
        for path in *reversed(folder().parents), folder():  # `parents=True` would ignore the mode.
            path.mkdir(0o700, exist_ok=True)
        with atomic_file(folder() / name) as partial:
            partial.touch(0o600)
            partial.write_bytes(hashlib.sha256(data).digest() + data)
