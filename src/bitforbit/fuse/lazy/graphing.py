"""The tape of a rehearsal, which builds one graph of the whole call."""

import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.lazy import building
from bitforbit.fuse.lazy.array import Expression, Lazy, Memory, Place
from bitforbit.fuse.lazy.compiler import Outline
from bitforbit.fuse.lazy.tape import Entry, Tape
from bitforbit.fuse.lazy.templates import Template
from bitforbit.fuse.tracer import context
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import Storage, TraceState
from bitforbit.fuse.tracer.guard_code import MISS
from bitforbit.fuse.tracer.guards import GuardBuilder
from bitforbit.fuse.tracer.returned import Returned
from bitforbit.fuse.tracer.scalar import Scalar, plain


class Graphing(Tape):
    """A tape that adds each entry to the trace at once."""

    def __init__(self, state: TraceState, give_up: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._state, self._give_up, self.outline = state, give_up, Outline()

    def lift(self, value: Any) -> None:
        return None  # Arrays from outside are lazy already.

    def array(self, value: Any) -> Lazy | None:
        return value if type(value) is Lazy else None

    def table(self, array: np.ndarray) -> Place:
        memory = Memory(Layout.dense(array.dtype, array.shape), constant=True)
        memory.storage = Storage(self._state, self._state.table(array), memory.layout.strides)
        return Place(memory, memory.layout)

    def append(self, entry: Entry) -> None:
        building.add(entry, self._scalar)
        self.outline.add(entry)

    def _scalar(self, number: Any, dtype: np.dtype) -> Node:
        if type(number) is Scalar:
            return self._state.scalar(number.name, number, dtype)
        return graph.constant(number, dtype)

    def scalars(self, template: Template, numbers: list[Any]) -> Any:
        if template.convert is None:
            return numbers
        converted, guard = template.convert(*map(plain, numbers)), self._state.guard
        if converted is MISS or not any(type(number) is Scalar for number in numbers):
            return converted
        given = (number.name if type(number) is Scalar else guard.bind(number) for number in numbers)
        name = guard.let(f"{guard.bind(template.convert)}({', '.join(given)})")
        guard.require(f"{name} is not MISS")
        if template.pins:
            self._state.pinned[self.line()] = None
        return [Scalar(number, guard.let(f"{name}[{i}]")) for i, number in enumerate(converted)]

    def check(self, entry: Entry, errors: list[Exception]) -> None:
        self.append(entry)
        flags = (memory.storage.value for memory in entry.made[-len(errors) :])
        self._state.checks += zip(flags, errors, strict=True)

    def values(self, lazy: Lazy) -> np.ndarray:
        if lazy.place is None or not lazy.place.memory.constant:
            self._give_up("it needs a value from data")
        token = context.active.set(self._state)
        try:
            return building.traced(lazy.place).values()
        finally:
            context.active.reset(token)

    def compacted(self, selection: Expression) -> Lazy:
        self._give_up("how many elements a mask selects depends on the data")

    def may_alias(self, first: Memory, second: Memory) -> bool:
        a, b = first.storage, second.storage
        return a is b or self._state.overlap(a.buffer, b.buffer)

    def distance(self, first: Memory, second: Memory) -> int:
        if first.storage is not second.storage:
            self._give_up("its result may depend on how far two arrays overlap")
        return 0


class Results(Returned):
    """Also rebuilds the instances that the function has made, which `own` holds."""

    def __init__(self, guards: GuardBuilder, tape: Tape, own: dict[int, Any]) -> None:
        super().__init__(guards.state, dict(guards.names))
        self._tape, self._own = tape, own

    def _traced(self, value: Any) -> Traced | None:
        if type(value) is not Lazy:
            return None
        return building.traced(self._tape.placed(value).place, value.writable, value.is_scalar)

    def _composite(self, value: Any, depth: int) -> str:
        if id(value) not in self._own:
            return super()._composite(value, depth)
        slots = (
            name
            for base in type(value).__mro__
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        )
        attributes = {
            name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
        }
        attributes |= getattr(value, "__dict__", {})
        return f"{self._bind(_instance)}({self._bind(type(value))}, {super()._composite(attributes, depth)})"


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)  # type: ignore[call-overload]
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made
