"""Proves a call plain, by running it without effects and guarding everything that it reads.

It allows only what it knows. At anything else it gives up, and the function runs for real.
"""

import contextvars
import dataclasses
import dis
import enum
import functools
import inspect
import keyword
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.lazy import rewriting
from bitforbit.fuse.lazy.array import Lazy
from bitforbit.fuse.lazy.calls import Calling
from bitforbit.fuse.lazy.compiler import Outline
from bitforbit.fuse.lazy.graphing import Graphing, Results
from bitforbit.fuse.lazy.moving import Indexing, Indices
from bitforbit.fuse.lazy.reached import HEAP_TYPE, Guards, NotPlain, Unseen, is_plain_class
from bitforbit.fuse.lazy.rewriting import running
from bitforbit.fuse.lazy.run import callers_frame
from bitforbit.fuse.lazy.values import ABSENT, NUMBERS, is_atom, is_users, lookup
from bitforbit.fuse.runtime.executor import Runner
from bitforbit.fuse.tracer import context, trace
from bitforbit.fuse.tracer.context import TraceState
from bitforbit.fuse.tracer.guard_code import MISS
from bitforbit.fuse.tracer.scalar import Scalar
from bitforbit.fuse.tracer.trace import Trace

_UNCHANGING = (np.ufunc, np.finfo, np.iinfo, np.errstate, slice, list, tuple, dict)  # Their attributes are.


@dataclasses.dataclass(frozen=True)
class Proof:
    trace: Trace
    outline: Outline | None
    # Gives one bool, and writes nothing. Unless it is true, the function must run for real.
    check: Trace | None

    def runner(self, make: Callable[[Trace], Runner]) -> Runner:
        """An index out of bounds is a miss, so that a real run raises the error."""
        run = make(self.trace)
        if self.check is None:
            return run
        check = run if self.check is self.trace else make(self.check)

        def checked(arrays: tuple, scalars: tuple) -> Any:
            if (results := check(arrays, scalars)) is MISS or not results[1].download(results[0][-1]):
                return MISS
            return results if check is run else run(arrays, scalars)

        return checked


def rehearse(
    function: Any,
    args: tuple,
    kwargs: dict,
    indices: Indices | None = None,
    layouts: bool = False,
    kind: "type[Rehearsal] | None" = None,
) -> Proof | str:
    """Return a proof, or else where and why there is none. With `layouts`, a `Layout` stands for an array."""
    logs: set[int] = set()
    while True:
        known, rehearsal = len(logs), (kind or Rehearsal)(indices or Indices(), logs, layouts)
        # In a context of its own, so that giving up within `with np.errstate` leaves nothing behind.
        proof = contextvars.copy_context().run(rehearsal.run, function, args, kwargs)
        vars(rehearsal).clear()  # It is in cycles, which would keep the user's arrays alive.
        if len(logs) == known:
            return proof


class Appender(NamedTuple):
    """The `append` of a list from outside, by the list's variable."""

    variable: str


class Rehearsal(Calling):
    tape: Graphing
    GUARDS: type[Guards] = Guards
    RESULTS: type[Results] = Results
    # What a replay stores with.
    SET_ATTRIBUTE: Any = staticmethod(object.__setattr__)
    SET_ITEM: Any = staticmethod(operator.setitem)
    APPEND: Any = staticmethod(list.append)

    def __init__(self, indices: Indices, logs: set[int], layouts: bool) -> None:
        super().__init__()
        self.state = TraceState()
        self.tape = Graphing(self.state, self.give_up)
        self.guards, self._guard = self.GUARDS(self.state, layouts, self.tape, logs), self.state.guard
        self._indexing = Indexing(self.guards, self.tape, indices)
        self._cells: dict[int, tuple[types.CellType, Any, str]] = {}  # Ours, what it held, its variable.
        self.own: dict[int, Any] = {}  # The instances that the function has made.
        self._seen: dict[tuple, Any] = {}  # Attributes and globals, as the function has read or left them.
        self._stores: dict[tuple, tuple[str, Any]] = {}
        self._functions: dict[int, types.FunctionType] = {}
        self._reason = ""

    def run(self, function: Any, args: tuple, kwargs: dict) -> Proof | str:
        running.set(self)
        context.active.set(self.state)
        self.tape.line = lambda: self.site.line if self.site else ""
        try:
            args, kwargs = self.guards.arguments(args, kwargs, trace.labels(function, len(args)))
            proof = self._proof(self.invoke(self.adopted(function), args, kwargs))
        except (NotPlain, Exception) as error:
            if self.error and not self._reason and not self.state.error:
                raise self.error from None
            self._note(str(error) if isinstance(error, NotPlain) else f"it raises {type(error).__name__}")
        return self._reason or proof

    def _proof(self, returned: Any) -> Proof:
        guard, state = self._guard, self.state
        if self.error or state.error:
            raise NotPlain("it catches an error")
        for cell, first, name in self._cells.values():
            if cell.cell_contents is not first:
                self._store((name,), self.SET_ATTRIBUTE, name, "cell_contents", cell.cell_contents)
        if self._stores:
            if self.guards.shares_holders:
                self.give_up("two of its objects share their attributes")
            holders = self.guards.holders.values()
            guard.require(f"len({{{', '.join(f'id({holder})' for holder in holders)}}}) == {len(holders)}")
        made = trace.finished(
            self.guards,
            self.RESULTS(self.guards, self.tape, self.own),
            returned,
            list(self._stores.values()),
            self._indexing.bases,
        )
        if not state.checks:
            return Proof(made, self.tape.outline, None)
        ok = functools.reduce(functools.partial(graph.apply, "bitwise_and"), (ok for ok, _ in state.checks))
        buffer, (*earlier, last) = (
            state.add("a check", "result", Layout.dense(ops.BOOL, ())),
            made.graph.stages,
        )

        def checking(stage: dict[int, Any], results: list[int]) -> Trace:
            whole = dataclasses.replace(
                made.graph, buffers=tuple(state.buffers), stages=({**stage, buffer: ok},)
            )
            return dataclasses.replace(made, graph=whole, results=[*results, buffer])

        if earlier:
            self.give_up("it checks indices while its arguments overlap")
        if any(argument.written for argument in state.inputs):
            return Proof(made, self.tape.outline, checking({}, []))
        return Proof(both := checking(last, made.results), self.tape.outline, both)

    def _note(self, reason: str) -> None:
        self._reason = self._reason or (f"at {self.site.line} {reason}" if self.site else reason)

    def give_up(self, reason: str) -> NoReturn:
        self._note(reason)
        raise NotPlain(reason)

    def foreign(self, function: Any, args: tuple, kwargs: dict) -> NoReturn:
        name = getattr(function, "__name__", "<lambda>")
        self.give_up(
            "it does what has no guard" if name in ("<lambda>", "tuple") else f"it needs Python's {name}"
        )

    def unguarded(self, _: Any) -> None:
        self.give_up("it handles an exception, or makes a set")

    def set_global(self, name: str, value: Any) -> None:
        self._set_in_module(callers_frame().f_globals, name, value)

    def _set_in_module(self, scope: dict[str, Any], name: str, value: Any) -> None:
        bind = self._guard.bind
        self.guards.hold(scope, bind(scope))
        self._seen[id(scope), name] = value
        self._store((id(scope), name), self.SET_ITEM, bind(scope), name, value)

    def _store(self, place: tuple, function: Any, variable: str, key: str, value: Any) -> None:
        self._stores[place] = (
            f"{self._guard.bind(function)}({variable}, {self._guard.bind(key)}, {{}})",
            value,
        )

    def type_of(self, value: Any) -> type:
        return value.kind if type(value) is Unseen else type(value)

    def _taken(self, key: tuple, value: Any, expression: str, label: str, captured: bool) -> Any:
        made = self._seen[key] = self.guards.wrap(value, self._guard.let(expression), label, captured)
        return made

    def adopted(self, value: Any) -> Any:
        return self.guards.wrap(value, self._guard.bind(value), getattr(value, "__name__", "a value"), True)

    def created(self, instance: Any) -> Any:
        if not is_plain_class(type(instance)):
            self.give_up(f"it makes a {type(instance).__name__}")
        self.own[id(instance)] = instance
        return instance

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

    def write(self, owner: Any, name: str, value: Any) -> None:
        if id(owner) in self.own:
            object.__setattr__(owner, name, value)
            return
        if type(owner) is types.ModuleType and name in vars(owner):
            self._set_in_module(vars(owner), name, value)
            return
        kind, key = type(owner), (id(owner), name)
        is_slot = type(lookup(kind, name)) is types.MemberDescriptorType
        if id(owner) not in self.guards.labels or not is_plain_class(kind) or isinstance(owner, enum.Enum):
            self.give_up(f"it assigns .{name} of a {kind.__name__}")
        if not is_slot and not hasattr(owner, "__dict__"):
            raise AttributeError(name)
        self._seen[key] = value
        self._store(key, self.SET_ATTRIBUTE, self.guards.names[id(owner)], name, value)

    def stored(self, holder: Any, key: Any, value: Any) -> None:
        if id(holder) in self.guards.names:
            if type(holder) is not dict or type(key) is not str:
                self.give_up("it changes a list or a dict from outside")
            self._store((id(holder), key), self.SET_ITEM, self.guards.names[id(holder)], key, value)

    def method(self, name: str, owner: Any) -> Any:
        if name == "append" and id(owner) in self.guards.names and self.type_of(owner) is list:
            if type(owner) is list:  # Its length changes with each call, so start again without looking.
                self.guards.logs.add(self.guards.originals[id(owner)])
                self.give_up("it appends to a list")
            return Appender(self.guards.names[id(owner)])
        return super().method(name, owner)

    def invoke(self, function: Any, args: tuple, kwargs: dict) -> Any:
        if type(function) is not Appender:
            return super().invoke(function, args, kwargs)
        if kwargs or len(args) != 1:
            raise TypeError
        line = f"{self._guard.bind(self.APPEND)}({function.variable}, {{}})"
        self._stores["append", len(self._stores)] = line, args[0]
        return None

    def view(self, lazy: Lazy, key: Any, force: bool) -> Lazy | None:
        moved = self._indexing.moved(lazy, key, self.site)
        return super().view(lazy, key, force) if moved is None else moved

    def element(self, view: Lazy) -> Any:
        self._indexing.note(element := super().element(view), view)
        return element

    def index(self, value: Any) -> int:
        pinned = self._indexing.pinned(value) if type(value) is Lazy else None
        return super().index(value) if pinned is None else pinned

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
            return _hooked(function, function.__defaults__, function.__kwdefaults__, function.__closure__)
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
        defaults, named_defaults = (
            wrap(given, guard.let(f"{name}.{attribute}"), function.__name__, True) if given else None
            for attribute in ("__defaults__", "__kwdefaults__")
            for given in [getattr(function, attribute)]
        )
        return _hooked(function, defaults, named_defaults, cells or None)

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


def _hooked(
    function: types.FunctionType, defaults: Any, named_defaults: Any, closure: Any
) -> types.FunctionType:
    code = rewriting.rewritten(function.__code__, True)
    copy = types.FunctionType(code, function.__globals__, function.__name__, defaults, closure)
    copy.__kwdefaults__ = named_defaults
    return copy


def _is_value(value: Any) -> bool:
    """Whether its guard lets an equal object take its place."""
    return type(value) in NUMBERS or isinstance(value, str | bytes | tuple | range | np.dtype)
