"""Takes whatever a rehearsed function reaches outside itself, with guards."""

import enum
import functools
import types
from typing import Any

import numpy as np

from bitforbit.core import arrays
from bitforbit.core.arrays import Layout, Library
from bitforbit.fuse.ir import ops
from bitforbit.fuse.lazy import values
from bitforbit.fuse.lazy.array import Lazy, Memory
from bitforbit.fuse.lazy.tape import Tape
from bitforbit.fuse.lazy.values import is_users, lookup
from bitforbit.fuse.tracer.context import TraceState
from bitforbit.fuse.tracer.guards import GuardBuilder

_MAX_LISTED = 1000
_BY_IDENTITY = (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc, type(np.sum), enum.Enum)
_GETTERS = (object.__getattribute__, types.SimpleNamespace.__getattribute__)


class NotPlain(BaseException):
    """The call cannot be replayed. The user's `except Exception` must not catch this."""


class Unseen:
    """Stands for something that has no guard but its type. The function may only pass it along."""

    __slots__ = ("kind",)

    def __init__(self, kind: type) -> None:
        self.kind = kind


class Guards(GuardBuilder):
    """Also takes dicts, functions, classes, modules and instances."""

    def __init__(self, state: TraceState, layouts: bool, tape: Tape, logs: set[int]) -> None:
        super().__init__(state, layouts)
        self._tape = tape
        self.logs = logs  # The ids of the lists that the function only appends to.
        self.originals: dict[int, int] = {}  # The ids of other lists, by those of our copies.
        self.labels: dict[int, tuple[str, bool]] = {}  # With whether each was captured.
        # Whatever holds values that a store could change, by its id. Each is an expression.
        self.holders: dict[int, str] = {}
        self.shares_holders = False

    def hold(self, holder: Any, expression: str) -> None:
        self.shares_holders |= self.holders.setdefault(id(holder), expression) != expression

    def _new(self, value: Any, name: str, label: str, captured: bool) -> Any:
        kind, guard = type(value), self.guard

        def part(path: str, item: Any, suffix: str = "") -> Any:
            return self.wrap(item, guard.let(name + path), label + suffix, captured)

        if kind is list:
            self.hold(value, name)
            if id(value) in self.logs or len(value) > _MAX_LISTED:
                return Unseen(list)
            self.originals[id(made := super()._new(value, name, label, captured))] = id(value)
            return made
        if kind is tuple or arrays.library_of(value) or (kind is Layout and self._layouts):
            return super()._new(value, name, label, captured)
        is_named = issubclass(kind, tuple) and hasattr(kind, "_fields") and not hasattr(value, "__dict__")
        if is_named and not any(
            is_users(lookup(kind, each)) for each in ("__iter__", "__len__", "__getitem__")
        ):
            return tuple.__new__(kind, self._items(value, name, label, captured))
        if kind is dict and all(type(key) in (str, int) for key in value):
            guard.require(f"list({name}) == {guard.bind(list(value))}")
            if int in map(type, value):  # 1 equals 1.0 and True.
                guard.require(f"list(map(type, {name})) == {guard.bind(list(map(type, value)))}")
            self.hold(value, name)
            return {key: part(f"[{guard.bind(key)}]", item, f"[{key!r}]") for key, item in value.items()}
        if kind is slice:
            return slice(*(part(f".{bound}", getattr(value, bound)) for bound in ("start", "stop", "step")))
        if kind is functools.partial:
            return kind(
                part(".func", value.func), *part(".args", value.args), **part(".keywords", value.keywords)
            )
        if kind is types.MethodType:
            return kind(part(".__func__", value.__func__), part(".__self__", value.__self__))
        self.labels[id(value)] = label, captured
        if is_users(value):
            return value
        owner = value.__self__ if kind is types.BuiltinFunctionType else None
        is_fixed = isinstance(value, _BY_IDENTITY) and isinstance(owner, types.ModuleType | type(None))
        if is_fixed or kind is types.FunctionType or hasattr(kind, "_inlined") or _is_index_trick(kind):
            guard.require(f"{name} is {guard.bind(value)}")
            return value
        if is_plain_class(kind):
            has_dict = hasattr(value, "__dict__")
            self.hold(vars(value) if has_dict else value, f"{name}.__dict__" if has_dict else name)
            return value
        return Unseen(kind)

    def _array(self, value: Any, library: Library, name: str, label: str, captured: bool) -> Any:
        if library.layout(value).dtype not in ops.DTYPES:
            raise NotPlain(f"{label} is not an array of numbers")
        array = super()._array(value, library, name, label, captured)
        memory = Memory(array.layout, library)
        memory.storage = array.storage
        lazy = Lazy.whole(self._tape, memory, array.writable)
        lazy.made = memory.array = None if type(value) is Layout else value
        return lazy


def _is_index_trick(kind: type) -> bool:
    return kind.__module__.startswith("numpy") and kind.__name__.endswith(("Class", "IndexExpression"))


def is_plain_class(kind: type) -> bool:
    """Whether its instances keep their state in attributes that are read without running code."""
    is_written_in_python = all(
        base in (object, types.SimpleNamespace) or base.__flags__ & HEAP_TYPE for base in kind.__mro__
    )
    is_users_own = kind.__module__ in ("builtins", "types", "argparse") or not values.is_library(
        kind.__module__
    )
    return is_written_in_python and is_users_own and lookup(kind, "__getattribute__") in _GETTERS


HEAP_TYPE = 1 << 9  # The flag of a class that can be changed.
