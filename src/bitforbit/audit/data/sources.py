"""Finds the user's files that an audit depends on, and pickles their callables for the workers."""

import contextlib
import functools
import io
import os
import re
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from bitforbit.audit.data import kernels
from bitforbit.core.errors import Error
from bitforbit.core.files import sha256_of

MISSING = "missing"
_MAX_HASHED_BYTES = 1 << 30
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/usr/include", "/usr/local/cuda")
_NOT_USERS = re.compile(
    r"[/\\](site-packages|dist-packages|__pycache__|torchinductor|built-extensions|\.(cache|cupy|triton|nv))[^/\\]*[/\\]"
    r"|\.[\w-]+\.pyc(\.\d+)?$"  # PYTHONPYCACHEPREFIX moves bytecode out of __pycache__.
)
_registry_lock = threading.Lock()  # cloudpickle's registry of modules is global


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    package = str(Path(__file__).parents[2])
    folders = [paths["stdlib"], *site.getsitepackages(), site.getusersitepackages(), package]
    return tuple(os.path.realpath(folder) + os.sep for folder in (*folders, *_SYSTEM))


_real = functools.cache(os.path.realpath)  # PyTorch has a thousand files in far fewer folders.


@functools.cache
def user_file(path: str) -> str | None:
    """Return the real path, or None if the file is installed, the system's or in a compiler's cache."""
    folder, name = os.path.split(path if os.path.isabs(path) else Path(path).absolute())  # noqa: PTH117
    real = os.path.join(_real(folder), name)  # noqa: PTH118 (pathlib takes ten times as long)
    if name in ("", ".", "..") or os.path.islink(real):  # noqa: PTH114
        real = os.path.realpath(real)
    return None if real.startswith(_installed_folders()) or _NOT_USERS.search(real) else real


def fingerprint(path: str) -> str:
    """Return a file's SHA-256, its size and modification time if it is very large, or `MISSING`."""
    try:
        status = Path(path).stat()
        if not Path(path).is_file():
            return MISSING
        if status.st_size > _MAX_HASHED_BYTES:
            return f"{status.st_size} bytes, changed at {status.st_mtime_ns} ns"
        return sha256_of(Path(path))
    except OSError:
        return MISSING


def user_modules() -> Iterator[tuple[types.ModuleType, str]]:
    for module in list(sys.modules.values()):
        # Asking a lazy module for an attribute would load it.
        file = object.__getattribute__(module, "__dict__").get("__file__") if _is_module(module) else None
        if isinstance(file, str) and (path := user_file(file)) and Path(path).is_file():
            yield module, path


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


@functools.cache
def _importable(module: str, path: str, search_path: tuple[str, ...]) -> bool:
    """Whether a worker would find this file by importing the module. Test modules often would not be."""
    names, places, spec = module.split("."), None, None
    for depth in range(len(names)):
        name = ".".join(names[: depth + 1])
        finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("_pytest")]
        try:
            spec = next(filter(None, (finder.find_spec(name, places) for finder in finders)), None)
        except Exception:  # Finders belong to other packages.
            return False
        if spec is None:
            return False
        places = list(spec.submodule_search_locations or [])
    return bool(spec and spec.origin and user_file(spec.origin) == path)


def _in_file(code: types.CodeType, name: str) -> types.CodeType:
    """Restore the file name that cloudpickle drops. Tracebacks and source-reading compilers need it."""
    return code.replace(co_filename=name)


def packed(value: object, what: str) -> tuple[bytes, set[str]]:
    """Pickle a value for a worker. Also returns the user's files whose code is in the pickle."""
    files: set[str] = set()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, types.CodeType) and part.co_filename:
                return _in_file, (part.replace(co_filename=""), part.co_filename)
            code = part.__code__ if isinstance(part, types.FunctionType) else None
            if code and (path := user_file(code.co_filename)) and Path(path).is_file():
                files.add(path)
            return kernels.reduced(part) or super().reducer_override(part)

    stream, search_path = io.BytesIO(), (str(Path.cwd()), *map(str, sys.path))
    with _registry_lock, contextlib.ExitStack() as undo:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module, path in dict(user_modules()).items():
            known = module.__name__ in registered or sys.modules.get(module.__name__) is not module
            if not known and not _importable(module.__name__, path, search_path):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            Pickler(stream).dump(value)
        except Exception as error:  # An object's own reducer may raise anything.
            raise Error(
                f"{what} cannot be sent to a worker process ({type(error).__name__}: {error}). Make that "
                "object inside the function or in a Candidate's setup, or import the function from a module."
            ) from None
    return stream.getvalue(), files


class FileMonitor:
    """Runs in a worker, and hashes each of the user's modules and data files when it is first opened."""

    def __init__(self, ignored: Path) -> None:
        self._ignored, self._modules = os.path.realpath(ignored), 0
        self._seen: set[str] = set()
        self._new: list[tuple[str, str, str]] = []
        _installed_folders()  # This opens a file, so it must be cached before the hook can call it.
        sys.addaudithook(self._hook)

    def _hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            with contextlib.suppress(OSError, ValueError, TypeError):
                writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
                self._note("written" if writes else "data", str(Path(arguments[0]).absolute()))

    def _note(self, role: str, name: str) -> None:
        if name.startswith(self._ignored) or not (path := user_file(name)) or path.startswith(self._ignored):
            return
        key = f"{role} {path}"
        if key in self._seen or f"written {path}" in self._seen:
            return
        self._seen |= {key, f"data {path}"}  # Hashing opens the file, which re-enters the hook.
        if (hashed := "" if role == "written" else fingerprint(path)) != MISSING:
            self._new.append((role, path, hashed))

    def new_files(self) -> list[tuple[str, str, str]]:
        """Return (role, path, hash) for the files first seen since the last call.

        The role is "source", "data" or "written".
        """
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            for _, path in user_modules():
                self._note("source", path)
        new_files, self._new = self._new, []
        return new_files
