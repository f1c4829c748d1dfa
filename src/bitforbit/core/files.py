"""Users' paths, and files and folders that are written atomically.

A folder is written as a hidden `.NAME.TOKEN.partial` beside its destination, and then renamed. The folder
that it replaces waits as `.old` meanwhile. A mount point cannot be renamed, so there the hidden folders lie
inside it, and entries move one by one. The writer holds `.NAME.TOKEN.lock` throughout, which the system
releases when a process dies. That is how `recover` tells a dead writer's folders from a live one's.
"""

import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitforbit.core.errors import Error

MANIFEST = "manifest.json"
# The system makes these, so they count neither as a result nor as the user's files.
SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_IN_PLACE = ".bitforbit-saving"  # the prefix of the hidden entries inside a mount point
_MAX_STEM_BYTES = 100  # Names have at most 255 bytes, or 143 on eCryptfs.
_LOCK_TIMEOUT_S = 60


def user_path(path: object, remedy: str = "Name a file or a folder.") -> Path:
    """Check a path that a user gave, and expand a leading `~`."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise Error(f"{path!r:.60} is not a path. {remedy}")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _error(verb: str, path: object, error: Exception, remedy: str) -> Error:
    return Error(f"Cannot {verb} {path!s:.500}: {getattr(error, 'strerror', None) or error}. {remedy}")


def unreadable(path: object, error: Exception, remedy: str = "Check the path and its permissions.") -> Error:
    return _error("read", path, error, remedy)


def unwritable(path: object, error: Exception, remedy: str = "Choose another place.") -> Error:
    return _error("write", path, error, remedy)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_name(path: Path) -> str:
    """The path's name, or its hash if the name leaves no room for a prefix and a suffix."""
    name = os.fsencode(path.name)
    return path.name if len(name) <= _MAX_STEM_BYTES else hashlib.sha256(name).hexdigest()[:32]


def _new_prefix(path: Path) -> Path:
    return path.with_name(f".{short_name(path)}.{secrets.token_hex(4)}")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a name to write under, which replaces `path` in one step. Raises OSError."""
    partial = Path(f"{_new_prefix(path)}.partial")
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


def entries(folder: Path) -> list[Path]:
    """The folder's entries, without the system's files and those of a save in progress."""
    listed = (path for path in folder.iterdir() if path.name not in SYSTEM_FILES)
    return sorted(path for path in listed if not path.name.startswith(_IN_PLACE))


def is_pinned(folder: Path) -> bool:
    """Whether the folder exists and cannot be renamed, as with a container's volume."""
    if not folder.is_dir():
        return False
    try:
        # `ismount` misses a bind mount within one file system. Linux reports it before the missing file.
        (probe := _new_prefix(folder)).rename(folder / probe.name)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    same_owner = not hasattr(os, "geteuid") or folder.stat().st_uid == os.geteuid()
    return os.path.ismount(folder) or not (same_owner and os.access(folder.parent, os.W_OK))


def work_folder(path: Path, purpose: str) -> Path:
    """A hidden place on the file system of `path` for work that outlives a process. It is never cleared."""
    path = path.resolve()
    if is_pinned(path):
        return path / f"{_IN_PLACE}.{purpose}"
    return path.with_name(f".{short_name(path)}.{purpose}")


@contextmanager
def _locked(prefix: Path, timeout_s: float) -> Iterator[bool]:
    """Yield whether the lock was taken: not if its writer is alive, or if the file system has no locks."""
    import filelock

    lock = filelock.FileLock(f"{prefix}.lock")
    with suppress(OSError, NotImplementedError):
        lock.acquire(timeout_s)
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with suppress(OSError):  # On Windows, releasing deletes it.
                Path(lock.lock_file).unlink()
            lock.release()


def _move_entries(source: Path, target: Path) -> None:
    for entry in entries(source):
        entry.rename(target / entry.name)


def _finish_or_undo(path: Path, prefix: Path) -> None:
    """Leave a whole folder at `path`, at whatever step its writer stopped, and delete the rest."""
    partial, old, new = (Path(f"{prefix}.{state}") for state in ("partial", "old", "new"))
    if new.is_dir():  # The old entries are all out, so the new ones can come in.
        _move_entries(new, path)
    elif old.is_dir() and prefix.parent == path:
        _move_entries(old, path)
    elif old.is_dir() and not (path / MANIFEST).exists():
        if path.exists():
            path.rmdir()  # This raises if something else has been put there, and both are kept.
        old.rename(path)
    shutil.rmtree(partial, ignore_errors=True)
    if old.is_dir():
        old.rename(partial)  # A half-deleted folder must never be restored.
    for folder in partial, new:
        shutil.rmtree(folder, ignore_errors=True)


def recover(path: Path) -> None:
    """Restore a folder whose writer was killed, and delete what dead writers left. Never raises."""
    path = Path(os.path.realpath(path))
    stems = "|".join(map(re.escape, (path.name, short_name(path))))
    for folder, pattern in (path.parent, rf"\.(?:{stems})\.[0-9a-f]{{8}}"), (path, re.escape(_IN_PLACE)):
        with suppress(OSError):
            matches = (re.fullmatch(rf"({pattern})\.(partial|old|new)", name) for name in os.listdir(folder))  # noqa: PTH208
            for prefix in {folder / match[1] for match in matches if match}:
                with suppress(OSError), _locked(prefix, 0) as writer_is_dead:
                    if writer_is_dead:
                        _finish_or_undo(path, prefix)


def _delete_stale_partials(folder: Path) -> None:
    """Delete what dead writers left under any name, since a default name is never used twice."""
    for lock in folder.glob(".*.????????.lock"):
        partial, old = lock.with_suffix(".partial"), lock.with_suffix(".old")
        if partial.is_dir() and not old.exists():
            with _locked(lock.with_suffix(""), 0) as writer_is_dead:
                if writer_is_dead:
                    shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a new folder, which becomes `path` when the block ends without an exception.

    Unless `replace` is set, `path` must be missing or empty.
    """
    recover(path := path.resolve())
    try:
        in_place = is_pinned(path)
        prefix = path / _IN_PLACE if in_place else _new_prefix(path)
        partial, old, new = (Path(f"{prefix}.{state}") for state in ("partial", "old", "new"))
        prefix.parent.mkdir(parents=True, exist_ok=True)
        _delete_stale_partials(prefix.parent)
        with _locked(prefix, _LOCK_TIMEOUT_S if in_place else 0) as locked:
            if locked and in_place:
                _finish_or_undo(path, prefix)  # The writer that we waited for may have been killed.
            partial.mkdir()
            try:
                if path.is_dir():
                    shutil.copymode(path, partial)  # A private folder stays private.
                yield partial
                for file in filter(Path.is_file, partial.rglob("*")):
                    _flush(file)
                if in_place:
                    if not replace and entries(path):
                        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
                    old.mkdir()
                    _move_entries(path, old)
                    partial.rename(new)
                else:
                    if replace and path.exists():
                        path.rename(old)
                    elif path.is_dir():
                        for name in SYSTEM_FILES:
                            (path / name).unlink(missing_ok=True)
                        path.rmdir()
                    partial.rename(path)
                    with suppress(FileNotFoundError):
                        old.rename(partial)
            finally:
                _finish_or_undo(path, prefix)
    except OSError as error:
        raise unwritable(path, error) from error
