"""Puts a counting stand-in where "module:attribute" points, and the original back."""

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
    known = {each.name for each in pkgutil.iter_modules(folders, f"{parent}." if parent else "")}
    known.update(each for each in list(sys.modules) if each.rpartition(".")[0] == parent)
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
        raise Error(f"Cannot watch {target!r}: a stand-in would break the class. Watch '{target}.__init__'.")
    if not callable(value):
        raise Error(f"Cannot watch {target!r}: it is of type {type(value).__name__}. Name a function.")
    return owner, name


def _own(owner: Any, name: str) -> Any:
    """What the owner itself holds, before inheritance and binding."""
    return vars(owner).get(name, _ABSENT) if hasattr(owner, "__dict__") else getattr(owner, name)


def _rebind(old: object, new: object) -> None:
    """In every module, because `from m import f` gives a function more names than one."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType) and module is not counters:
            names = object.__getattribute__(module, "__dict__")  # `vars` would wake a lazy module.
            for name in [name for name, value in names.copy().items() if value is old]:
                names[name] = new


def _method(probe: counters.Probe, owner: type, name: str) -> Any:
    inherited = name not in vars(owner)
    raw = inspect.getattr_static(owner, name)

    # Looked up at each call, or a subclass with several bases would no longer reach its other ones.
    def next_in_line(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, receiver), name)(*args, **kwargs)

    through = next_in_line if inherited else None
    if isinstance(raw, classmethod | ClassMethodDescriptorType):
        function = raw.__func__ if isinstance(raw, classmethod) else raw
        return classmethod(counters.stand_in(probe, function, through))
    if isinstance(raw, staticmethod) or not hasattr(type(raw), "__get__"):
        static = (lambda *args, **kwargs: next_in_line(owner, *args, **kwargs)) if inherited else None
        return staticmethod(counters.stand_in(probe, getattr(owner, name), static))
    if not callable(raw):  # partialmethod and the like, which become callable only when they are bound
        return counters.stand_in(
            probe, getattr(owner, name), lambda self, /, *args, **kwargs: raw.__get__(self)(*args, **kwargs)
        )
    return counters.stand_in(probe, raw, through)


@dataclass(frozen=True)
class _Patch:
    stand_in: Any
    probe: counters.Probe
    undo: Callable[[], None]


def _install(owner: Any, name: str, target: str) -> _Patch:
    probe, before, value = counters.Probe(), _own(owner, name), getattr(owner, name)
    stand_in = _method(probe, owner, name) if isinstance(owner, type) else counters.stand_in(probe, value)
    try:
        setattr(owner, name, stand_in)
    except (AttributeError, TypeError) as error:
        raise Error(
            f"Cannot watch {target!r}: it cannot be replaced ({error}). Watch a function that calls it."
        ) from None
    if in_module := isinstance(owner, ModuleType):
        _rebind(value, stand_in)

    def undo() -> None:
        if _own(owner, name) is stand_in:  # Otherwise the program has put something of its own there.
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        if in_module:
            _rebind(stand_in, value)  # This includes modules that were imported meanwhile.

    return _Patch(stand_in, probe, undo)


# All who watch a function share its stand-in, so censuses may end in any order.
_patches: dict[int, _Patch] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def watching(owner: Any, name: str, target: str, meter: counters.Meter) -> Iterator[None]:
    with _lock:
        patch = _patches.get(id(_own(owner, name))) or _install(owner, name, target)
        _patches[id(patch.stand_in)] = patch
        patch.probe.meters += (meter,)
    try:
        yield
    finally:
        with _lock:
            patch.probe.meters = tuple(each for each in patch.probe.meters if each is not meter)
            if not patch.probe.meters:
                del _patches[id(patch.stand_in)]
                patch.undo()
