"""Replaces the function named by "module:attribute" with a counting wrapper, and restores it."""

import contextlib
import importlib
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from bitforbit.audit.profiler import counters
from bitforbit.core.errors import Error, nearest

_ABSENT = object()


def hint(word: str, known: Iterable[str], otherwise: str) -> str:
    near = nearest(word, known)
    return f"Did you mean {' or '.join(map(repr, near))}?" if near else otherwise


def _module(name: str, target: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not missing or not f"{name}.".startswith(f"{missing}."):
            raise Error(f"Cannot watch {target!r}: importing it fails ({error}). Repair that.") from error
    parent = missing.rpartition(".")[0]
    folders = getattr(sys.modules[parent], "__path__", []) if parent else None
    known = {module.name for module in pkgutil.iter_modules(folders, f"{parent}." if parent else "")}
    known.update(module for module in list(sys.modules) if module.rpartition(".")[0] == parent)
    remedy = hint(missing, known, "Install it, or put its folder on the path.")
    raise Error(f"Cannot watch {target!r}: there is no module {missing!r}. {remedy}")


def resolve(target: str) -> tuple[Any, str]:
    """The module, class or object that holds a target, and its name there."""
    module, _, path = target.partition(":")
    if not all(module.split(".")) or not all(name.isidentifier() for name in path.split(".")):
        raise Error(f"Cannot watch {target!r}. Write 'module:function' or 'module:Class.method'.")
    value: Any = _module(module, target)
    for name in path.split("."):
        owner, value = value, getattr(value, name, _ABSENT)
        if value is _ABSENT:
            remedy = hint(name, dir(owner), "Check its spelling.")
            raise Error(f"Cannot watch {target!r}: there is no attribute {name!r}. {remedy}")
    if isinstance(value, type):
        raise Error(f"Cannot watch {target!r}: a wrapper would break the class. Watch '{target}.__init__'.")
    if not callable(value):
        raise Error(f"Cannot watch {target!r}: it is of type {type(value).__name__}. Name a function.")
    return owner, name


def _own_attribute(owner: Any, name: str) -> Any:
    """Return what the owner itself holds, ignoring inheritance and binding."""
    return vars(owner).get(name, _ABSENT) if hasattr(owner, "__dict__") else getattr(owner, name)


def _rebind(old: object, new: object) -> None:
    """Replace an object in every module, because `from m import f` gives a function several names."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType) and module is not counters:
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            for name in [name for name, value in names.copy().items() if value is old]:
                names[name] = new


def _method(probe: counters.Probe, owner: type, name: str) -> Any:
    inherited = name not in vars(owner)
    raw = inspect.getattr_static(owner, name)

    # Resolved at each call, so that a subclass with several bases still follows its own MRO.
    def call_super(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, receiver), name)(*args, **kwargs)

    through = call_super if inherited else None
    if isinstance(raw, classmethod | ClassMethodDescriptorType):
        function = raw.__func__ if isinstance(raw, classmethod) else raw
        return classmethod(counters.wrapper(probe, function, through))
    if isinstance(raw, staticmethod) or not hasattr(type(raw), "__get__"):
        static = (lambda *args, **kwargs: call_super(owner, *args, **kwargs)) if inherited else None
        return staticmethod(counters.wrapper(probe, getattr(owner, name), static))
    if not callable(raw):  # partialmethod and the like, which become callable only when they are bound
        return counters.wrapper(
            probe, getattr(owner, name), lambda self, /, *args, **kwargs: raw.__get__(self)(*args, **kwargs)
        )
    return counters.wrapper(probe, raw, through)


@dataclass(frozen=True)
class _Patch:
    wrapper: Any
    probe: counters.Probe
    undo: Callable[[], None]


def _install(owner: Any, name: str, target: str) -> _Patch:
    probe, before, value = counters.Probe(), _own_attribute(owner, name), getattr(owner, name)
    wrapper = _method(probe, owner, name) if isinstance(owner, type) else counters.wrapper(probe, value)
    try:
        setattr(owner, name, wrapper)
    except (AttributeError, TypeError) as error:
        raise Error(
            f"Cannot watch {target!r}: it cannot be replaced ({error}). Watch a function that calls it."
        ) from None
    if in_module := isinstance(owner, ModuleType):
        _rebind(value, wrapper)

    def undo() -> None:
        if _own_attribute(owner, name) is wrapper:  # Otherwise the program has replaced it meanwhile.
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        if in_module:
            _rebind(wrapper, value)  # This includes modules that were imported meanwhile.

    return _Patch(wrapper, probe, undo)


# Censuses that watch the same function share its wrapper, so they may end in any order.
_patches: dict[int, _Patch] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def watching(owner: Any, name: str, target: str, meter: counters.Meter) -> Iterator[None]:
    with _lock:
        patch = _patches.get(id(_own_attribute(owner, name))) or _install(owner, name, target)
        _patches[id(patch.wrapper)] = patch
        patch.probe.meters += (meter,)
    try:
        yield
    finally:
        with _lock:
            patch.probe.meters = tuple(other for other in patch.probe.meters if other is not meter)
            if not patch.probe.meters:
                del _patches[id(patch.wrapper)]
                patch.undo()
