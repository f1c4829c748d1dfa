"""Takes values from outside into a trace, each with the guard that it is unchanged."""

import functools
from typing import Any

import numpy as np

from bitforbit.core import arrays
from bitforbit.core.arrays import Layout, Library
from bitforbit.fuse.tracer import tensors
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import TraceState, fail, layout_of
from bitforbit.fuse.tracer.scalar import Scalar, is_number

MAX_VALUES = 20_000
MAX_NESTING = 50

_IMMUTABLE = (type(None), type(...), bool, np.bool_, complex, str, bytes, range)


class _Described(Library):
    """A layout that stands for an array, where nothing is run."""

    def layout(self, array: Any) -> Layout:
        return array

    def facts(self, array: Any) -> tuple:
        return array

    def address(self, array: Any) -> int:
        return 0

    def writable(self, array: Any) -> bool:
        return True


class GuardBuilder:
    """Takes numbers, arrays, and lists and tuples of them. With `layouts`, a `Layout` stands for an array."""

    def __init__(self, state: TraceState, layouts: bool) -> None:
        self.state, self.guard, self._layouts = state, state.guard, layouts
        self.names: dict[int, str] = {}  # Variables in the guard function, by the ids of what `wrap` gave.
        self._made: dict[
            int, tuple[Any, Any, str]
        ] = {}  # By the original's id: it, what it gave, its variable.
        self._arrays: dict[Library, dict[str, Any]] = {}
        self._count = self._depth = 0

    def arguments(self, args: tuple, kwargs: dict, labels: list[str]) -> tuple[tuple, dict]:
        guard = self.guard
        guard.require(f"len(args) == {len(args)}")
        guard.require(f"list(kwargs) == {guard.bind(list(kwargs))}" if kwargs else "not kwargs")
        args = tuple(self.wrap(arg, guard.let(f"args[{i}]"), labels[i], False) for i, arg in enumerate(args))
        return args, {
            key: self.wrap(arg, guard.let(f"kwargs[{guard.bind(key)}]"), key, False)
            for key, arg in kwargs.items()
        }

    def variable(self, original: Any) -> str:
        return self._made[id(original)][2]

    def require_layouts(self) -> None:
        """Of all the arrays that were reached, but NumPy's, which the runner checks more quickly."""
        bind, require = self.guard.bind, self.guard.require
        for library, found in self._arrays.items():
            if library is arrays.TORCH:
                require(f"{bind(tensors.undisturbed)}({', '.join(found)})")
            if matches := library.matcher(list(found.values())):
                require(f"{bind(matches)}({', '.join(found)})")
                continue
            for name, array in found.items():
                require(f"{bind(library.facts)}({name}) == {bind(library.facts(array))}")
        for argument in self.state.inputs:
            if argument.written and argument.library is not arrays.NUMPY:
                require(f"{bind(argument.library.writable)}({argument.name})")

    def wrap(self, value: Any, name: str, label: str, captured: bool) -> Any:
        """`name` is the value's variable in the guard function, and `label` what the user calls it."""
        kind, guard = type(value), self.guard
        self._count += 1
        if self._count > MAX_VALUES or self._depth > MAX_NESTING:
            fail(f"{label} is among over {MAX_VALUES:,} values, or over {MAX_NESTING} deep. Use an array.")
        if (
            kind in (int, float)
            or (kind is complex and is_number(value))
            or (kind.__module__ == "numpy" and is_number(value) and value.dtype.kind in "iufc")
        ):
            return Scalar(value, name)
        if kind in _IMMUTABLE or issubclass(kind, np.dtype):
            guard.require_type(name, value)
            if kind in (complex, range):  # Unlike ones can be equal, such as 0j and -0j.
                guard.require(f"repr({name}) == {guard.bind(repr(value))}")
            else:
                guard.require(f"{name} == {guard.bind(value)}")
            return value
        if id(value) in self._made and kind is not tuple:
            _, known, first = self._made[id(value)]
            if first != name:
                guard.require(f"{name} is {first}")
            return known
        guard.require_type(name, value)
        self._depth += 1
        try:
            made = self._new(value, name, label, captured)
        finally:
            self._depth -= 1
        self._made[id(value) if kind is not tuple else id(made)] = value, made, name
        self.names[id(made)] = name
        return made

    def _new(self, value: Any, name: str, label: str, captured: bool) -> Any:
        kind = type(value)
        if library := _Described() if self._layouts and kind is Layout else arrays.library_of(value):
            return self._array(value, library, name, label, captured)
        if kind in (list, tuple):
            return kind(self._items(value, name, label, captured))
        return value

    def _items(self, value: Any, name: str, label: str, captured: bool) -> list[Any]:
        self.guard.require(f"len({name}) == {len(value)}")
        fields = [f".{field}" for field in getattr(value, "_fields", ())]
        return [
            self.wrap(
                item, self.guard.let(f"{name}[{i}]"), label + (fields[i] if fields else f"[{i}]"), captured
            )
            for i, item in enumerate(value)
        ]

    def _array(self, value: Any, library: Library, name: str, label: str, captured: bool) -> Any:
        tensors.check(library, value)
        if library is not arrays.NUMPY:
            self._arrays.setdefault(library, {})[name] = value
        storage, layout = (
            self.state.argument(name, label, value, library, captured),
            layout_of(library, value),
        )
        return Traced(storage, layout, writable=is_writable(library, value, layout))


def is_writable(library: Library, array: Any, layout: Layout) -> bool:
    return library.writable(array) and not _overlaps_itself(layout)


@functools.lru_cache(1024)
def _overlaps_itself(layout: Layout) -> bool:
    reach = layout.dtype.itemsize
    for axis in layout.order[::-1] if layout.nbytes else ():
        size, stride = layout.shape[axis], abs(layout.strides[axis])
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
