"""Proves a call plain, by running it without effects and guarding everything that it reads.

It allows only what it knows. At anything else it gives up, and the function runs for real.
"""

import contextvars
import enum
import operator
import types
from typing import Any, NamedTuple, NoReturn

from bitforbit.fuse.lazy.array import Lazy
from bitforbit.fuse.lazy.graphing import Results
from bitforbit.fuse.lazy.guarded_reads import GuardedReads
from bitforbit.fuse.lazy.moving import Indexing, Indices
from bitforbit.fuse.lazy.proof import Proof, with_checks
from bitforbit.fuse.lazy.reached import NotPlain, is_plain_class
from bitforbit.fuse.lazy.rewriting import running
from bitforbit.fuse.lazy.run import callers_frame
from bitforbit.fuse.lazy.values import lookup
from bitforbit.fuse.tracer import context, trace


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


class Rehearsal(GuardedReads):
    """Adds the stores, which it puts off for a replay to make, and indices that move."""

    RESULTS: type[Results] = Results
    # What a replay stores with.
    SET_ATTRIBUTE: Any = staticmethod(object.__setattr__)
    SET_ITEM: Any = staticmethod(operator.setitem)
    APPEND: Any = staticmethod(list.append)

    def __init__(self, indices: Indices, logs: set[int], layouts: bool) -> None:
        super().__init__(logs, layouts)
        self._indexing = Indexing(self.guards, self.tape, indices)
        self._stores: dict[tuple, tuple[str, Any]] = {}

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
        if state.checks and len(made.graph.stages) > 1:
            self.give_up("it checks indices while its arguments overlap")
        return with_checks(made, self.tape.outline, state)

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

    def created(self, instance: Any) -> Any:
        if not is_plain_class(type(instance)):
            self.give_up(f"it makes a {type(instance).__name__}")
        self.own[id(instance)] = instance
        return instance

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
