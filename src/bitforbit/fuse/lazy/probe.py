"""A real run that notes its segments, and afterwards takes back what it did."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from bitforbit.core import arrays
from bitforbit.fuse.lazy.compiler import Compiler
from bitforbit.fuse.lazy.real_run import RealRun, rebinds
from bitforbit.fuse.lazy.values import ABSENT, is_atom, lookup
from bitforbit.fuse.tracer.trace import Trace


class Probe(RealRun):
    """It restores arrays, attributes, variables and containers. What a library has done stays done."""

    def __init__(self, compiler: Compiler) -> None:
        super().__init__(compiler)
        self._compiler = None  # A block's replay could not be taken back.
        self.segments: list[tuple[Trace, str, str]] = []  # Each with the line at which it ended, and why.
        self._undo: dict[Any, Callable[[], Any]] = {}
        self.tape.on_lift = self._save
        self.tape.on_segment = lambda trace, why: self.segments.append((trace, self.tape.line(), why))

    def run(self, function: Any, args: tuple, kwargs: dict, labels: list[str]) -> None:
        try:
            super().run(function, args, kwargs, labels)
        finally:
            for undo in reversed(self._undo.values()):
                undo()

    def _save(self, value: Any) -> None:
        if id(value) in self._undo:
            return
        if library := arrays.library_of(value):
            if library.writable(value):
                before = value.clone() if library is arrays.TORCH else value.copy()
                self._undo[id(value)] = functools.partial(_restore_array, value, before)
        elif isinstance(value, list | dict | set) or type(value).__name__ == "deque":
            self._undo[id(value)] = functools.partial(_restore, value, value.copy())

    def foreign(self, function: Any, args: tuple, kwargs: dict) -> Any:
        for value in (getattr(function, "__self__", None), *args, *kwargs.values()):
            self._save(value)
        if function in (setattr, delattr) and hasattr(args[0], "__dict__") and not isinstance(args[0], type):
            self._save(vars(args[0]))
        return super().foreign(function, args, kwargs)

    def stored(self, holder: Any, key: Any, value: Any) -> None:
        if type(holder) is dict and is_atom(key):  # It may be a module's globals.
            undo = functools.partial(_restore_item, holder, key, holder.get(key, ABSENT))
            self._undo.setdefault((id(holder), key), undo)
        else:
            self._save(holder)
        super().stored(holder, key, value)

    def write(self, owner: Any, name: str, value: Any) -> None:
        self._save_attribute(owner, name)
        super().write(owner, name, value)

    def entered(self, function: types.FunctionType) -> types.FunctionType:
        for position in rebinds(function.__code__) if function.__closure__ else ():
            self._save_attribute(function.__closure__[position], "cell_contents")  # type: ignore[index]
        return super().entered(function)

    def _save_attribute(self, owner: Any, name: str) -> None:
        before, base = ABSENT, type if isinstance(owner, type) else object
        with contextlib.suppress(AttributeError, KeyError, ValueError):
            slot = lookup(type(owner), name)
            before = slot.__get__(owner) if hasattr(slot, "__set__") else vars(owner)[name]
        undo = (
            (base.__delattr__, owner, name) if before is ABSENT else (base.__setattr__, owner, name, before)
        )
        self._undo.setdefault((id(owner), name, "attribute"), functools.partial(_quietly, *undo))


def _quietly(function: Any, *args: Any) -> None:
    with contextlib.suppress(AttributeError, ValueError):  # It was never set after all.
        function(*args)


def _restore_array(array: Any, before: Any) -> None:
    array[...] = before.reshape(array.shape)


def _restore_item(holder: dict, key: Any, before: Any) -> None:
    if before is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = before


def _restore(container: Any, before: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(before)
