"""Which of the user's files an audit depends on, and how their callables reach a worker."""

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

from bitforbit.core.errors import Error
from bitforbit.core.files import sha256_of

MISSING = "missing"
_MAX_HASHED_BYTES = 1 << 30
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/usr/include", "/usr/local/cuda")
_FOREIGN = re.compile(
    r"[/\\](site-packages|dist-packages|__pycache__|torchinductor|\.(cache|cupy|triton|nv))[^/\\]*[/\\]"
    r"|\.[\w-]+\.pyc(\.\d+)?$"  # PYTHONPYCACHEPREFIX moves bytecode out of __pycache__.
)
_registry = threading.Lock()  # cloudpickle's, which belongs to the process


@functools.cache
def _installed() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [
        paths["stdlib"],
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[2]),
    ]
    return tuple(os.path.realpath(each) + os.sep for each in (*folders, *_SYSTEM))


_real = functools.cache(os.path.realpath)  # PyTorch has a thousand files in far fewer folders.


@functools.cache
def own(path: str) -> str | None:
    """The real path, unless the file is installed, the system's or in a compiler's cache."""
    folder, name = os.path.split(path if os.path.isabs(path) else Path(path).absolute())  # noqa: PTH117
    real = os.path.join(_real(folder), name)  # noqa: PTH118 (pathlib takes ten times as long)
    if name in ("", ".", "..") or os.path.islink(real):  # noqa: PTH114
        real = os.path.realpath(real)
    return None if real.startswith(_installed()) or _FOREIGN.search(real) else real


def fingerprint(path: str) -> str:
    try:
        status = Path(path).stat()
        if not Path(path).is_file():
            return MISSING
        if status.st_size > _MAX_HASHED_BYTES:
            return f"{status.st_size} bytes, changed at {status.st_mtime_ns} ns"
        return sha256_of(Path(path))
    except OSError:
        return MISSING


def _own_modules() -> Iterator[tuple[types.ModuleType, str]]:
    for module in list(sys.modules.values()):
        # Asking a lazy module for an attribute would load it.
        file = object.__getattribute__(module, "__dict__").get("__file__") if _is_module(module) else None
        if isinstance(file, str) and (path := own(file)) and Path(path).is_file():
            yield module, path


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


@functools.cache
def _importable(module: str, path: str, search_path: tuple[str, ...]) -> bool:
    """Whether a worker finds this very file under the module's name. Of a test runner's it may not."""
    names, places, spec = module.split("."), None, None
    for depth in range(len(names)):
        name = ".".join(names[: depth + 1])
        finders = [each for each in sys.meta_path if not type(each).__module__.startswith("_pytest")]
        try:
            spec = next(filter(None, (each.find_spec(name, places) for each in finders)), None)
        except Exception:  # Finders belong to other packages.
            return False
        if spec is None:
            return False
        places = list(spec.submodule_search_locations or [])
    return bool(spec and spec.origin and own(spec.origin) == path)


def _in_file(code: types.CodeType, name: str) -> types.CodeType:
    """cloudpickle drops the name, which tracebacks need, and compilers that read a function's source."""
    return code.replace(co_filename=name)


def packed(value: object, what: str) -> tuple[bytes, set[str]]:
    """A pickle for a worker, and the user's files whose code is in it."""
    files: set[str] = set()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, types.CodeType) and each.co_filename:
                return _in_file, (each.replace(co_filename=""), each.co_filename)
            code = each.__code__ if isinstance(each, types.FunctionType) else None
            if code and (path := own(code.co_filename)) and Path(path).is_file():
                files.add(path)
            return super().reducer_override(each)

    stream, search_path = io.BytesIO(), (str(Path.cwd()), *map(str, sys.path))
    with _registry, contextlib.ExitStack() as undo:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module, path in dict(_own_modules()).items():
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


class Sightings:
    """In a worker: the user's modules and data files, each hashed when it is first seen."""

    def __init__(self, ignored: Path) -> None:
        self._ignored, self._modules = os.path.realpath(ignored), 0
        self._seen: set[str] = set()
        self._news: list[tuple[str, str, str]] = []
        _installed()  # It opens a file, and the hook would ask for it again halfway.
        sys.addaudithook(self._hook)

    def _hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            with contextlib.suppress(OSError, ValueError, TypeError):
                writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
                self._note("written" if writes else "data", str(Path(arguments[0]).absolute()))

    def _note(self, role: str, name: str) -> None:
        if name.startswith(self._ignored) or not (path := own(name)) or path.startswith(self._ignored):
            return
        key = f"{role} {path}"
        if key in self._seen or f"written {path}" in self._seen:
            return
        self._seen |= {key, f"data {path}"}  # Hashing it opens it.
        if (hashed := "" if role == "written" else fingerprint(path)) != MISSING:
            self._news.append((role, path, hashed))

    def news(self) -> list[tuple[str, str, str]]:
        """(source, data or written; path; hash) for each file that is new since the last time."""
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            for _, path in _own_modules():
                self._note("source", path)
        news, self._news = self._news, []
        return news
