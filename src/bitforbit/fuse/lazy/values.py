"""What a run may assume of a Python value, and whose code is whose."""

import collections
import enum
import functools
import operator
import types
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bitforbit.fuse.ir import source_lines
from bitforbit.fuse.lazy import rewriting
from bitforbit.fuse.tracer.scalar import Scalar

ABSENT: Any = object()
_OURS = str(Path(__file__).parent)
NUMBERS = frozenset(
    {bool, int, float, complex, Scalar, ml_dtypes.bfloat16}
    | {kind for kind in np.sctypeDict.values() if np.dtype(kind).kind in "biufc"}
)
_ATOMS = NUMBERS | {type(None), type(...), str, bytes, range}
# Large packages that have nothing to fuse. Like libraries, they run as they are.
_UNHOOKED = frozenset(
    "bitforbit xarray dask sklearn matplotlib h5py netCDF4 tqdm rich IPython ipykernel pytest _pytest".split()  # noqa: SIM905
)


class Zip(zip):
    """A `zip` that the run made, and so one whose parts run no code without hooks."""


class Enumerate(enumerate):
    """The same for `enumerate`."""


_SAMPLES: list[Any] = [
    [],
    (),
    range(0),
    "",
    "\u20ac",
    {},
    {}.keys(),
    {}.values(),
    {}.items(),
    collections.deque(),
]
_ITERABLES = frozenset(
    {
        Zip,
        Enumerate,
        set,
        frozenset,
        type(reversed([])),
        *map(type, _SAMPLES),
        *(type(iter(x)) for x in _SAMPLES),
    }
)


def is_atom(value: Any, depth: int = 8) -> bool:
    """Whether it holds no array, and nothing done to it runs the user's code."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind in (tuple, list, set, frozenset):
        return depth > 0 and all(is_atom(item, depth - 1) for item in value)
    if kind is slice:
        return is_atom((value.start, value.stop, value.step), depth)
    if kind is type:
        return value.__module__ in ("builtins", "numpy", "ml_dtypes")
    return issubclass(kind, np.dtype) or (issubclass(kind, enum.Enum) and _is_simple_enum(kind))


@functools.lru_cache(256)
def _is_simple_enum(kind: type) -> bool:
    members = ((name, member) for base in kind.__mro__ for name, member in vars(base).items())
    special = (member for name, member in members if name[:2] == "__" and name not in ("__init__", "__new__"))
    return not any(map(is_users, special))


def specialized(value: Any) -> Any:
    """An atom with real numbers in place of traced ones. A list stays the same list, which may be written."""
    kind = type(value)
    if kind is slice:
        return slice(*specialized((value.start, value.stop, value.step)))
    if kind in (tuple, list) and any(type(item) in (Scalar, tuple, list, slice) for item in value):
        items = list(map(specialized, value))
        if all(map(operator.is_, items, value)):
            return value
        if kind is tuple:
            return tuple(items)
        value[:] = items
    return value.specialize() if kind is Scalar else value


def iterates_plainly(value: Any) -> bool:
    """Whether going through it runs only code with hooks."""
    kind = type(value)
    if kind is types.GeneratorType:
        return rewriting.is_rewritten(value.gi_code) or value.gi_code.co_filename.startswith(_OURS)
    return kind in _ITERABLES or (issubclass(kind, tuple) and lookup(kind, "__iter__") is tuple.__iter__)


def lookup(kind: type, name: str, after: type | None = None) -> Any:
    """A class's attribute as it is stored, or ABSENT. `after` is the class that `super()` was called in."""
    bases = kind.__mro__
    for base in bases[bases.index(after) + 1 :] if after else bases:
        if name in (members := base.__dict__):
            return members[name]
    return ABSENT


def is_users(function: Any) -> bool:
    """Whether it is a function to give hooks to: the user's, or a library's decorator around one."""
    if type(function) is not types.FunctionType:
        return False
    code = function.__code__
    if code.co_flags & _ASYNCHRONOUS:
        return False
    if not is_library(function.__globals__.get("__name__"), code.co_filename):
        return True
    return is_users(function.__dict__.get("__wrapped__"))


_ASYNCHRONOUS = 0x80 | 0x200  # A coroutine, or an asynchronous generator.


@functools.lru_cache(4096)
def is_library(module: str | None, file: str | None = None) -> bool:
    if (module or "").startswith("bitforbit.studies") or module == "bitforbit.fuse.golden":
        return False  # They hold functions to be fused.
    return source_lines.is_library(module, file) or (module or "").partition(".")[0] in _UNHOOKED


def module_of(function: Any) -> str:
    """The module that a callable, or the object that it is bound to, comes from."""
    owner = getattr(function, "__self__", None) if isinstance(function, _BOUND) else None
    if owner is not None and not isinstance(owner, types.ModuleType):
        return (owner if isinstance(owner, type) else type(owner)).__module__
    module = getattr(function, "__module__", None)
    return module if type(module) is str else type(function).__module__


_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
