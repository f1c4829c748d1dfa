"""Answers a rehearsal's reads of globals, attributes, classes and functions, each with its guard."""

import dis
import enum
import inspect
import keyword
import sys
import types
from typing import Any, NoReturn

import numpy as np

from bitforbit.fuse.lazy import rewriting
from bitforbit.fuse.lazy.calls import Calling
from bitforbit.fuse.lazy.graphing import Graphing
from bitforbit.fuse.lazy.reached import HEAP_TYPE, Guards, NotPlain, Unseen
from bitforbit.fuse.lazy.run import callers_frame
from bitforbit.fuse.lazy.values import ABSENT, NUMBERS, is_atom, is_users, lookup
from bitforbit.fuse.tracer.context import TraceState
from bitforbit.fuse.tracer.scalar import Scalar

_UNCHANGING = (np.ufunc, np.finfo, np.iinfo, np.errstate, slice, list, tuple, dict)  # Their attributes are.


class GuardedReads(Calling):
    tape: Graphing
    GUARDS: type[Guards] = Guards

    def __init__(self, logs: set[int], layouts: bool) -> None:
        super().__init__()
        self.state = TraceState()
        self.tape = Graphing(self.state, self.give_up)
        self.guards, self._guard = self.GUARDS(self.state, layouts, self.tape, logs), self.state.guard
        self._cells: dict[int, tuple[types.CellType, Any, str]] = {}  # Ours, what it held, its variable.
        self.own: dict[int, Any] = {}  # The instances that the function has made.
        self._seen: dict[tuple, Any] = {}  # Attributes and globals, as the function has read or left them.
        self._functions: dict[int, types.FunctionType] = {}
        self._reason = ""

    def _note(self, reason: str) -> None:
        self._reason = self._reason or (f"at {self.site.line} {reason}" if self.site else reason)

    def give_up(self, reason: str) -> NoReturn:
        self._note(reason)
        raise NotPlain(reason)

    def type_of(self, value: Any) -> type:
        return value.kind if type(value) is Unseen else type(value)

    def _taken(self, key: tuple, value: Any, expression: str, label: str, captured: bool) -> Any:
        made = self._seen[key] = self.guards.wrap(value, self._guard.let(expression), label, captured)
        return made

    def adopted(self, value: Any) -> Any:
        return self.guards.wrap(value, self._guard.bind(value), getattr(value, "__name__", "a value"), True)

    def get_global(self, name: str, value: Any) -> Any:
        frame = callers_frame()
        scope, bind = frame.f_globals, self._guard.bind
        if (key := (id(scope), name)) in self._seen:
            return self._seen[key]
        self.guards.hold(scope, bind(scope))
        if name not in scope:
            self._guard.require(f"{bind(name)} not in {bind(scope)}")
            scope = frame.f_builtins
        return self._taken(key, value, f"{bind(scope)}[{bind(name)}]", name, True)

    def member(self, kind: type, name: str, after: type | None = None) -> Any:
        if kind is Unseen:
            self.give_up("it uses an object whose changes cannot be seen")
        found, bind = lookup(kind, name, after), self._guard.bind
        if kind.__flags__ & HEAP_TYPE and (key := (kind, name, after)) not in self._seen:
            self._seen[key] = found
            self._guard.require(f"{bind(kind)}.__mro__ is {bind(kind.__mro__)}")
            for base in kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]:
                members = bind(self._seen.setdefault((base,), vars(base)))  # It is a live view.
                if name in vars(base):
                    self._guard.require(f"{members}[{bind(name)}] is {bind(found)}")
                    break
                if base.__flags__ & HEAP_TYPE:
                    self._guard.require(f"{bind(name)} not in {members}")
            for function in (found.fget, found.fset) if type(found) is property else (found,):
                if is_users(function) and id(function) not in self.guards.names:
                    self.adopted(function)
        return found

    def read(self, owner: Any, name: str) -> Any:
        guard, kind = self._guard, type(owner)
        if (key := (id(vars(owner) if kind is types.ModuleType else owner), name)) in self._seen:
            return self._seen[key]
        if kind is Unseen or (
            name[:2] == "__" and name not in ("__name__", "__init__", "__post_init__", "__setattr__")
        ):
            self.give_up(f"it reads .{name} of an object whose changes cannot be seen")
        if (isinstance(owner, tuple) and kind is not tuple) or id(owner) in self.own:
            return self._read_own(owner, name)
        if isinstance(owner, _UNCHANGING) or (is_atom(owner) and not isinstance(owner, enum.Enum)):
            return getattr(owner, name)
        if isinstance(owner, type) and id(owner) not in self.guards.labels:
            self.adopted(owner)
        if id(owner) not in self.guards.labels:
            self.give_up(f"it reads .{name} of a {kind.__name__}")
        variable, (label, captured) = self.guards.names[id(owner)], self.guards.labels[id(owner)]
        if isinstance(owner, types.ModuleType | enum.Enum | types.FunctionType):
            self.guards.hold(
                vars(owner), guard.bind(vars(owner)) if kind is types.ModuleType else f"{variable}.__dict__"
            )
        self._require_no_code(owner if isinstance(owner, type) else kind, name)
        self._require_present(owner, variable, name)
        try:
            value = super().read(owner, name)
        except AttributeError:
            if self.member(kind, "__getattr__") is not ABSENT or "__getattr__" in getattr(
                owner, "__dict__", ()
            ):
                self.give_up(f"{label} has a __getattr__")
            guard.require(f"not hasattr({variable}, {guard.bind(name)})")
            raise
        expression = (
            f"{variable}.{name}"
            if name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
            else f"getattr({variable}, {guard.bind(name)})"
        )
        return self._taken(key, value, expression, f"{label}.{name}", captured)

    def _require_no_code(self, kind: type, name: str) -> None:
        """The guard reads the attribute too, so it must not become a property."""
        found, bind = lookup(kind, name), self._guard.bind
        if found is ABSENT or hasattr(type(found), "__get__"):
            self.member(kind, name)
        else:
            self._guard.require(f"type({bind(lookup)}({bind(kind)}, {bind(name)})) is {bind(type(found))}")

    def _require_present(self, owner: Any, variable: str, name: str) -> None:
        """Once it is deleted, the guard's own read must not run a cached property or `__getattr__`."""
        kind, entries = type(owner), getattr(owner, "__dict__", ())
        has_fallback = self.member(kind, "__getattr__") is not ABSENT or "__getattr__" in entries
        if name in entries and (has_fallback or hasattr(type(lookup(kind, name)), "__get__")):
            self._guard.require(f"{self._guard.bind(name)} in {variable}.__dict__")
        elif has_fallback and type(lookup(kind, name)) is types.MemberDescriptorType:
            self.give_up(f"a {kind.__name__} has slots and a __getattr__")

    def imported(self, module: types.ModuleType) -> types.ModuleType:
        bind = self._guard.bind
        self._guard.require(f"{bind(sys.modules)}[{bind(module.__name__)}] is {bind(module)}")
        return self.adopted(module)

    def _read_own(self, owner: Any, name: str) -> Any:
        """An attribute of a named tuple, or of an instance that the function has made."""
        kind = type(owner)
        found = lookup(kind, name)
        self._require_no_code(kind, name)
        is_field = type(found) is types.MemberDescriptorType or name in getattr(kind, "_fields", ())
        if (
            is_field
            or found is ABSENT
            or name in getattr(owner, "__dict__", ())
            or type(found) is types.FunctionType
        ):
            return super().read(owner, name)
        if type(found) not in (staticmethod, classmethod) and hasattr(type(found), "__get__"):
            self.give_up(f"it reads .{name} of a {kind.__name__}")
        return self.read(self.adopted(kind), name)

    def mapping(self, _: Any, value: Any) -> Any:
        if type(value) is not dict or not all(type(key) is not Scalar and is_atom(key) for key in value):
            self.give_up("it makes a dict whose keys have no guard")
        return value

    def identical(self, inverted: Any, a: Any, b: Any) -> bool:
        a, b = (
            each.specialize() if type(each) is Scalar and type(each.value) in (bool, np.bool_) else each
            for each in (a, b)
        )
        names = [self.guards.names.get(id(each)) for each in (a, b)]
        if Unseen in (type(a), type(b)) and not any(each is None or type(each) is bool for each in (a, b)):
            self.give_up("it compares an object whose changes cannot be seen")
        if names[0] and names[1]:
            same = a is b
            self._guard.require(f"{names[0]} {'is' if same else 'is not'} {names[1]}")
            if not same and any(type(each) in (tuple, slice, types.MethodType) for each in (a, b)):
                self.give_up("it compares identities")
            return same != bool(inverted)
        if all(type(each) not in (bool, np.bool_) and _is_value(each) for each in (a, b)):
            self.give_up("it compares the identities of values")
        return super().identical(inverted, a, b)

    def entered(self, function: types.FunctionType) -> types.FunctionType:
        code = function.__code__
        if code.co_flags & inspect.CO_GENERATOR and dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2]:
            self.give_up("its generator handles exceptions")  # That could run after the rehearsal.
        if (name := self.guards.names.get(id(function))) is None:  # The function has made this one.
            return rewriting.hooked(function, True, function.__closure__)
        if id(function) not in self._functions:
            self._functions[id(function)] = self._guarded(function, name)
        return self._functions[id(function)]

    def _guarded(self, function: types.FunctionType, name: str) -> types.FunctionType:
        guard, code, wrap = self._guard, function.__code__, self.guards.wrap
        guard.require(f"{name}.__code__ is {guard.bind(code)}")
        guard.require(f"{name}.__globals__ is {guard.bind(function.__globals__)}")
        cells = tuple(
            self._cell(cell, guard.let(f"{name}.__closure__[{i}]"), variable)
            for i, (cell, variable) in enumerate(
                zip(function.__closure__ or (), code.co_freevars, strict=True)
            )
        )
        copy = rewriting.hooked(function, True, cells or None)
        copy.__defaults__, copy.__kwdefaults__ = (
            wrap(given, guard.let(f"{name}.{attribute}"), function.__name__, True) if given else None
            for attribute in ("__defaults__", "__kwdefaults__")
            for given in [getattr(function, attribute)]
        )
        return copy

    def _cell(self, cell: types.CellType, name: str, label: str) -> types.CellType:
        """Our own cell in place of one from outside."""
        if id(cell) not in self._cells:
            self.guards.hold(cell, name)
            first = self.guards.wrap(
                cell.cell_contents, self._guard.let(f"{name}.cell_contents"), label, True
            )
            self._cells[id(cell)] = types.CellType(first), first, name
        own, _, known = self._cells[id(cell)]
        if known != name:
            self._guard.require(f"{name} is {known}")
        return own


def _is_value(value: Any) -> bool:
    """Whether its guard lets an equal object take its place."""
    return type(value) in NUMBERS or isinstance(value, str | bytes | tuple | range | np.dtype)
