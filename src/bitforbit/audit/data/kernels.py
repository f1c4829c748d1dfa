"""Pickles what kernel writers define in a notebook or a script: Triton kernels and compiled extensions."""

import gc
import importlib
import importlib.machinery
import importlib.util
import inspect
import linecache
import sys
import types
from collections.abc import Callable
from typing import Any

_TRITON_CLASSES = {"JITCallable", "JITFunction", "InterpretedFunction"}
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_loaded: dict[str, types.ModuleType] = {}  # A library cannot be initialised twice in one process.


def _triton_kernel(kind: type, function: Any, options: dict[str, Any], lines: list[str]) -> Any:
    """Triton compiles a kernel's source, which for a notebook's cell is only in the line cache."""
    file = function.__code__.co_filename
    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    return kind(function, **options)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _extension(name: str, path: str) -> types.ModuleType:
    if path not in _loaded:
        importlib.import_module("torch")  # It loads the libraries that the extension links to.
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        _loaded[path] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(_loaded[path])
    return _loaded[path]


def _is_loose_extension(part: object) -> bool:
    """Whether it is a compiled module that no import would find, as `load_inline` makes."""
    if type(part) is not types.ModuleType or not str(vars(part).get("__file__")).endswith(_EXTENSIONS):
        return False
    return "." not in part.__name__ and not importlib.machinery.PathFinder.find_spec(part.__name__)


def reduced(part: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Return how to rebuild a kernel, an extension or one of its functions; or None for anything else."""
    if "torch" in sys.modules and _is_loose_extension(part):
        return _extension, (part.__name__, part.__file__)
    if "torch" in sys.modules and isinstance(part, types.BuiltinFunctionType):
        home = part.__module__ or "builtins"
        if "." not in home and (home not in sys.modules or _is_loose_extension(sys.modules[home])):
            for module in filter(_is_loose_extension, gc.get_objects()):
                if vars(module).get(part.__name__) is part:
                    return getattr, (module, part.__name__)
    kind = type(part)
    if not any(
        base.__name__ in _TRITON_CLASSES and base.__module__.startswith("triton.") for base in kind.__mro__
    ):
        return None
    function = part.fn
    if function.__module__.startswith("triton."):
        return _imported, (function.__module__, function.__name__)
    names = list(inspect.signature(kind).parameters)[1:]
    known = {"repr": vars(part).get("_repr")} | {
        key: value for key, value in vars(part).items() if key != "repr"
    }
    options = vars(part).get("kwargs") or {
        name: known[name] for name in names if name in known and name != "kwargs"
    }
    return _triton_kernel, (kind, function, options, linecache.getlines(function.__code__.co_filename))
