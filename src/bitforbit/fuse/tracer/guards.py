"""Makes the proxy for each value that a function reaches, and the guard that it is unchanged."""

import builtins
import collections
import decimal
import enum
import fractions
import functools
import inspect
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bitforbit.core import arrays
from bitforbit.core.arrays import Layout, Library
from bitforbit.fuse.ir import source_lines
from bitforbit.fuse.tracer import proxies
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import TraceState, fail
from bitforbit.fuse.tracer.proxies import Opaque, Proxy
from bitforbit.fuse.tracer.scalar import Scalar

MAX_VALUES = 20_000
MAX_NESTING = 50

_IMMUTABLE = (
    type(None), type(...), bool, np.bool_, int, float, complex, str, bytes, range, slice, frozenset, np.dtype,
    np.generic, enum.Enum, fractions.Fraction, decimal.Decimal,
)  # fmt: skip
_MAPPINGS = (dict, collections.OrderedDict, types.MappingProxyType)
_PLAIN_BASES = (object, types.SimpleNamespace)

Assignment = tuple[str, str, Any, Any]  # "item" or "attribute", the owner's variable, the key, the value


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
    def __init__(self, state: TraceState, layouts: bool) -> None:
        self.state, self.guard, self._layouts = state, state.guard, layouts
        # By the original's id: it, its proxy and its variable.
        self._made: dict[int, tuple[Any, Any, str]] = {}
        self._scopes: dict[int, _Globals] = {}
        self._changes: list[Callable[[], Iterator[Assignment]]] = []
        self._arrays: dict[Library, dict[str, Any]] = {}
        self._count = self._depth = 0

    def require_layouts(self) -> None:
        """Of all the arrays that were reached, but NumPy's, which the runner checks more quickly."""
        bind, require = self.guard.bind, self.guard.require
        for library, found in self._arrays.items():
            if matches := library.matcher(list(found.values())):
                require(f"{bind(matches)}({', '.join(found)})")
                continue
            for name, array in found.items():
                require(f"{bind(library.facts)}({name}) == {bind(library.facts(array))}")

    def variables(self) -> dict[int, str]:
        """The original's variable, by its proxy's id."""
        return {id(proxy): name for _, proxy, name in self._made.values()}

    def assignments(self) -> list[Assignment]:
        """What the function has rebound outside itself."""
        return [change for changes in self._changes for change in changes()]

    def wrap_bound(self, value: Any) -> Any:
        return self.wrap(value, self.guard.bind(value), getattr(value, "__name__", "a value"), True)

    def wrap(self, value: Any, name: str, label: str, captured: bool) -> Any:
        """`name` is the value's variable in the guard function, and `label` what the user calls it."""
        kind, guard = type(value), self.guard
        self._count += 1
        if self._count > MAX_VALUES or self._depth > MAX_NESTING:
            fail(f"{label} is among over {MAX_VALUES:,} values, or over {MAX_NESTING} deep. Use an array.")
        if kind in (int, float) or (
            kind is not np.timedelta64 and issubclass(kind, np.integer | np.floating)
        ):
            return Scalar(value, name)
        if issubclass(kind, _IMMUTABLE):
            guard.require_type(name, value)
            guard.require_equal(name, value)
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
        self._made[id(value)] = value, made, name
        return made

    def _new(self, value: Any, name: str, label: str, captured: bool) -> Any:
        kind, guard = type(value), self.guard

        def part(path: str, item: Any, suffix: str = "") -> Any:
            return self.wrap(item, guard.let(name + path), label + suffix, captured)

        if library := _Described() if self._layouts and kind is Layout else arrays.library_of(value):
            return self._array(value, library, name, label, captured)
        if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            guard.require(f"len({name}) == {len(value)}")
            fields = [f".{field}" for field in getattr(kind, "_fields", ())]
            items = [part(f"[{i}]", item, fields[i] if fields else f"[{i}]") for i, item in enumerate(value)]
            return self._container(items, name, label) if kind is list else self.record(kind, items)
        if kind in _MAPPINGS and all(isinstance(key, (*_IMMUTABLE, tuple)) for key in value):
            guard.require(f"list({name}) == {guard.bind(list(value))}")
            entries = {key: part(f"[{guard.bind(key)}]", item, f"[{key!r}]") for key, item in value.items()}
            return self._container(entries, name, label)
        if kind is set and all(isinstance(item, _IMMUTABLE) for item in value):
            guard.require(f"{name} == {guard.bind(frozenset(value))}")
            return frozenset(value)
        if kind is functools.partial:
            return kind(
                part(".func", value.func), *part(".args", value.args), **part(".keywords", value.keywords)
            )
        if kind is types.MethodType and type(value.__self__).__module__ != "random":
            return kind(part(".__func__", value.__func__), part(".__self__", value.__self__))
        if kind is types.FunctionType and not _is_librarys(value):
            return self._function(value, name, label)
        if kind.__name__ in ("Fused", "_lru_cache_wrapper") and hasattr(value, "__wrapped__"):
            return part(".__wrapped__", value.__wrapped__)
        return self._object(value, name, label, captured)

    def _object(self, value: Any, name: str, label: str, captured: bool) -> Any:
        kind = type(value)
        if isinstance(value, type | types.ModuleType):
            self.guard.require(f"{name} is {self.guard.bind(value)}")
            if source_lines.is_library(value.__module__ if isinstance(value, type) else value.__name__):
                return proxies.adapted(value, False)
            if isinstance(value, type) and issubclass(value, BaseException | enum.Enum):
                return value
            return self._proxy(value, name, label, captured)
        if all(base in _PLAIN_BASES or _is_plain(base) for base in kind.__mro__) and kind is not object:
            return self._proxy(value, name, label, captured)
        inner = getattr(value, "__wrapped__", None)
        if isinstance(inner, types.FunctionType) and not _is_librarys(inner):
            return Opaque(
                f"{label} is wrapped by a library, so it cannot be guarded. Call the plain function."
            )
        bound = not isinstance(getattr(value, "__self__", None), types.ModuleType | type | type(None))
        routine = inspect.isroutine(value) or isinstance(value, np.ufunc) or kind is type(np.sum)
        if (
            (routine and not bound)
            or kind is object
            or isinstance(value, logging.Logger)
            or kind.__module__ in _INERT
        ):
            self.guard.require(f"{name} is {self.guard.bind(value)}")
            return proxies.adapted(value, False)
        return Opaque(
            f"{label} is a {kind.__name__}, whose changes cannot be seen. Pass plain arrays and numbers."
        )

    def _proxy(self, value: Any, name: str, label: str, captured: bool) -> Proxy:
        proxy = Proxy(self, value, name, label, captured)
        assigned = proxy._proxied.assigned
        self._changes.append(lambda: (("attribute", name, key, item) for key, item in assigned.items()))
        return proxy

    def _array(self, value: Any, library: Library, name: str, label: str, captured: bool) -> Traced:
        if library is not arrays.NUMPY:
            self._arrays.setdefault(library, {})[name] = value
        storage, layout = self.state.argument(name, label, value, library, captured), library.layout(value)
        return Traced(storage, layout, writable=library.writable(value) and not _overlaps_itself(layout))

    def _container(self, made: Any, name: str, label: str) -> Any:
        def entries() -> dict:
            return dict(enumerate(made)) if type(made) is list else dict(made)

        def changes() -> Iterator[Assignment]:
            now = entries()
            if not before.keys() <= now.keys() or (type(made) is list and len(now) > len(before)):
                fail(f"The function changes the length of {label}. Return the new items instead.")
            return (
                ("item", name, key, item) for key, item in now.items() if before.get(key, self) is not item
            )

        before = entries()
        self._changes.append(changes)
        return made

    def record(self, kind: type, items: list[Any]) -> Any:
        """A tuple. A named one gets a subclass, whose methods are guarded."""
        methods = {
            key: member
            for base in kind.__mro__[::-1]
            for key, member in vars(base).items()
            if isinstance(member, types.FunctionType | property) and not key.startswith("_")
        }
        if methods:
            members = {key: property(lambda own, key=key: self.member(own, kind, key)) for key in methods}  # type: ignore[misc]
            return tuple.__new__(
                type(kind.__name__, (kind,), {"__slots__": (), "_original": kind, **members}), items
            )
        return tuple.__new__(kind, items)

    def _function(self, value: types.FunctionType, name: str, label: str) -> Any:
        guard = self.guard
        guard.require(f"{name}.__code__ is {guard.bind(value.__code__)}")
        guard.require(f"{name}.__globals__ is {guard.bind(value.__globals__)}")
        if id(value.__globals__) not in self._scopes:
            self._scopes[id(value.__globals__)] = scope = _Globals(self, value.__globals__)
            self._changes.append(scope.changes)
        closure = value.__closure__ or ()
        fresh = [cell for cell in closure if id(cell) not in self._made]
        for number, cell in enumerate(closure):
            self._made.setdefault(
                id(cell), (cell, types.CellType(), guard.let(f"{name}.__closure__[{number}]"))
            )
            if (first := self._made[id(cell)][2]) != (this := guard.let(f"{name}.__closure__[{number}]")):
                guard.require(f"{this} is {first}")
        cells = tuple(self._made[id(cell)][1] for cell in closure)
        copy = types.FunctionType(
            value.__code__, self._scopes[id(value.__globals__)], None, None, cells or None
        )
        self._made[id(value)] = value, copy, name  # It may be in its own closure.
        for cell, variable in zip(closure, value.__code__.co_freevars, strict=True):
            if any(cell is new for new in fresh):
                self._fill(cell, variable)
        for attribute in ("__defaults__", "__kwdefaults__"):
            if given := getattr(value, attribute):
                setattr(copy, attribute, self.wrap(given, guard.let(f"{name}.{attribute}"), label, True))
        guard.require(f"len({name}.__dict__) == {len(vars(value))}")
        for key, item in vars(value).items():
            vars(copy)[key] = self.wrap(item, guard.let(f"vars({name})[{guard.bind(key)}]"), key, True)
        return copy

    def _fill(self, cell: types.CellType, variable: str) -> None:
        _, own, name = self._made[id(cell)]
        try:
            value = cell.cell_contents
        except ValueError:  # Not assigned yet.
            return
        if variable != "__class__":
            value = self.wrap(value, self.guard.let(f"{name}.cell_contents"), variable, True)
        own.cell_contents = value
        self._changes.append(
            lambda: iter(
                []
                if own.cell_contents is value
                else [("attribute", name, "cell_contents", own.cell_contents)]
            )
        )

    def member(self, instance: Any, owner: Any, attribute: str, after: type | None = None) -> Any:
        """A method or a property's value. `after` is the class that `super()` was called in."""
        kind = owner if isinstance(owner, type) else type(owner)
        bases = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]
        base = next(base for base in bases if attribute in vars(base))
        found, guard = vars(base)[attribute], self.guard
        for nearer in bases[: bases.index(base)]:
            guard.require(f"{guard.bind(attribute)} not in vars({guard.bind(nearer)})")
        guard.require(f"vars({guard.bind(base)})[{guard.bind(attribute)}] is {guard.bind(found)}")
        on_class = isinstance(proxies.original_of(instance), type)
        if isinstance(found, staticmethod | classmethod):
            function = self.wrap_bound(found.__func__)
            return (
                function
                if isinstance(found, staticmethod)
                else functools.partial(function, self.wrap_bound(kind))
            )
        if isinstance(found, property):
            return found if on_class else self.wrap_bound(found.fget)(instance)
        if isinstance(found, types.FunctionType):
            return self.wrap_bound(found) if on_class else functools.partial(self.wrap_bound(found), instance)
        return found.__get__(proxies.original_of(instance), kind) if hasattr(found, "__get__") else found

    def construct(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        if issubclass(kind, tuple):
            return self.record(kind, list(kind(*args, **kwargs)))
        if not all(base is object or _is_plain(base) for base in kind.__mro__) or "__new__" in vars(kind):
            fail(f"Making a {kind.__name__} cannot be traced. Make it outside the function.")
        made = Proxy(self, original := object.__new__(kind), None, f"a {kind.__name__}", False)
        frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
        # A frozen dataclass sets its fields behind `__setattr__`'s back.
        if frozen:
            kind.__init__(original, *args, **kwargs)
        else:
            self.member(made, kind, "__init__")(*args, **kwargs)
        return made

    def parent(self, *given: Any) -> Any:
        """`super()`"""
        frame = sys._getframe(1)
        after, instance = given or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        owner, builder = proxies.original_of(instance), self

        class Parent:
            def __getattribute__(self, attribute: str) -> Any:
                return builder.member(instance, owner, attribute, proxies.original_of(after))

        return Parent()


_INERT = ("typing", "numpy.lib._index_tricks_impl", "dataclasses", "operator", "types")


class _Globals(dict):
    """It holds no global, so every read comes to `__missing__`, and whatever is in it was assigned."""

    def __init__(self, builder: GuardBuilder, real: dict[str, Any]) -> None:
        super().__init__(
            __name__=real.get("__name__"), __builtins__={**vars(builtins), "__import__": self._import}
        )
        self._builder, self._real, self._read = builder, real, dict[str, Any]()

    def __missing__(self, key: str) -> Any:
        builder, guard = self._builder, self._builder.guard
        if key not in self._read:
            if key in self._real:
                name = guard.let(f"{guard.bind(self._real)}[{guard.bind(key)}]")
                self._read[key] = builder.wrap(self._real[key], name, key, True)
            else:
                guard.require(f"{guard.bind(key)} not in {guard.bind(self._real)}")
                self._read[key] = (
                    builder.parent if key == "super" else proxies.adapted(vars(builtins)[key], False)
                )
        found = self._read[key]
        return (
            proxies.adapted(found, source_lines.is_called(sys._getframe(1))) if type(found) is type else found
        )

    def __contains__(self, key: object) -> bool:
        guard, found = self._builder.guard, key in self._real
        guard.require(f"{guard.bind(key)} {'in' if found else 'not in'} {guard.bind(self._real)}")
        return found or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _import(
        self, name: str, scope: Any = None, inner: Any = None, names: Any = (), level: int = 0
    ) -> Any:
        module = __import__(name, self._real, None, names, level)
        # Compiled libraries import through the running frame too, with no names and a list for them.
        return module if type(names) is list else self._builder.wrap_bound(module)

    def changes(self) -> Iterator[Assignment]:
        owner = self._builder.guard.bind(self._real)
        own = (key for key in self if not key.startswith("__") and self[key] is not self._read.get(key, self))
        return (("item", owner, key, self[key]) for key in own)


def _is_librarys(function: types.FunctionType) -> bool:
    """By where its code lives: a decorator's wrapper takes the name of what it wraps."""
    return source_lines.is_library(function.__globals__.get("__name__"), function.__code__.co_filename)


def _is_plain(kind: type) -> bool:
    """A class written in Python by the user, which keeps its state in attributes."""
    return kind.__module__ in ("abc", "typing", "argparse") or not source_lines.is_library(kind.__module__)


def _overlaps_itself(layout: Layout) -> bool:
    reach = layout.dtype.itemsize
    for axis in layout.order[::-1] if layout.nbytes else ():
        size, stride = layout.shape[axis], abs(layout.strides[axis])
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
