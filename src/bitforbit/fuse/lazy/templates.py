"""Traces one operation alone and keeps its graph, so that meeting it again costs a look-up."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.lazy.array import Expression, Lazy
from bitforbit.fuse.tracer import context
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import Storage, TraceState
from bitforbit.fuse.tracer.guard_code import listed
from bitforbit.fuse.tracer.numpy_api.indexing import Selection
from bitforbit.fuse.tracer.scalar import Scalar


class ForeignError(Exception):
    """The operation has to be left to the arrays' own library."""


@dataclass(eq=False)
class Form:
    """An operation's graph. Its loads are numbered by operand, and then by table."""

    nodes: tuple[tuple, ...]  # Kind, shape, dtype, the operands' positions here, and value.
    made: tuple[int, ...]  # The positions of the new arrays' values.
    writes: tuple[tuple[int, int], ...]  # An operand, and the position of its new value.
    scalars: tuple[np.dtype, ...]
    family: int  # Equal for forms that differ only in their lengths and offsets.
    work: int  # The number of elements that it gives.


class Operand(NamedTuple):
    """Stands for an array in a call that is to be traced."""

    number: int
    layout: Layout
    writable: bool
    is_scalar: bool
    constant: bool


class Number(NamedTuple):
    """Stands for a number in a call, or in its result."""

    number: int
    kind: type


class Result(NamedTuple):
    """Stands for an array that a call gives: a view of an operand, or of the new memory with this number."""

    is_new: bool
    number: int
    layout: Layout
    offset: int
    steps: tuple
    writable: bool
    is_scalar: bool


class Unevaluated(NamedTuple):
    """Stands for a result whose shape depends on data. It may be the call's `argument` at some position."""

    argument: int | None


@dataclass(eq=False)
class Template:
    form: Form
    # Gives a bool for each of `errors`, which must be true before `form` writes. A form that writes nothing
    # gives them itself, after its arrays.
    check: Form | None
    errors: list[Exception]
    made: list[Layout]
    tables: list[np.ndarray]
    result: Any  # With a stand-in for each array and number. An operand that is given back is an `Operand`.
    # From the call's numbers to the form's scalars and the result's numbers, or MISS if they do not suit.
    # None where they are the same.
    convert: Callable[..., Any] | None
    pins: bool  # It suits only these very numbers.
    reusable: bool  # It has looked at no array's values.


_forms: weakref.WeakValueDictionary[tuple, Form] = weakref.WeakValueDictionary()


class _Scratch(TraceState):
    def __init__(self, operands: list[Lazy], values_of: Callable[[Lazy], np.ndarray]) -> None:
        super().__init__()
        self._operands, self._values_of, self.looked = operands, values_of, False
        self.arrays = []
        for lazy in operands:
            layout = lazy.place.layout
            buffer = self.add("an operand", "argument", layout)
            storage = Storage(self, graph.load(buffer, layout), layout.strides, buffer)
            self.arrays.append(Traced(storage, layout, writable=lazy.writable, is_scalar=lazy.is_scalar))

    def forget_operands(self) -> None:
        """It is in cycles, which would keep the user's arrays alive."""
        del self._operands, self._values_of

    def is_constant(self, buffer: int) -> bool:
        return buffer >= len(self._operands) or self._operands[buffer].place.memory.constant

    def contents(self, buffer: int) -> np.ndarray:
        if buffer >= len(self._operands):
            return super().contents(buffer)
        self.looked = True
        values = self._values_of(self._operands[buffer])
        return values.view(context.bare(values.dtype))

    def table(self, array: np.ndarray) -> Node:
        """Even one element is read from memory if data decided it, so that another compiles nothing."""
        if array.size == 1 and self.looked:
            return graph.reshape(graph.part(super().table(np.repeat(array, 2)), 0, range(1)), array.shape)
        return super().table(array)


def trace(
    call: Expression, operands: list[Lazy], numbers: list[Any], values_of: Callable[[Lazy], np.ndarray]
) -> Template:
    """Trace a call whose arguments hold stand-ins for `operands` and `numbers`."""
    state = _Scratch(operands, values_of)
    token = context.active.set(state)
    try:
        return _Tracing(state, numbers).template(call)
    except ValueError:
        if state.looked:  # It may have tried to write to the read-only values that it was given.
            raise ForeignError from None
        raise
    finally:
        context.active.reset(token)
        state.forget_operands()


class _Tracing:
    def __init__(self, state: _Scratch, numbers: list[Any]) -> None:
        self._state, self._names = state, [f"n{position}" for position in range(len(numbers))]
        self._numbers = [Scalar(number, name) for number, name in zip(numbers, self._names, strict=True)]
        self._made: dict[Storage, int] = {}
        self._given_back: list[str] = []
        self._args: tuple = ()

    def template(self, call: Expression) -> Template:
        state = self._state
        loads, lines = [array.storage.value for array in state.arrays], len(state.guard)
        self._args, kwargs = self._argument(call.args), self._argument(call.kwargs)
        returned = call.function(*self._args, **kwargs)
        if state.error:
            raise state.error
        result = self._result(_compact(returned))
        values = [array.storage.value for array in state.arrays]
        writes = {number: value for number, value in enumerate(values) if value is not loads[number]}
        if state.looked and returned is None and not writes and call.function is not operator.setitem:
            raise ForeignError  # It has changed only its copy of the values.
        names, convert = [*state.scalars, *self._given_back], None
        if names != self._names or len(state.guard) > lines:
            convert = state.guard.checked(self._names, listed(names))
        scalars = tuple(node.dtype for node in state.scalars.values())
        made, flags = [storage.value for storage in self._made], [ok for ok, _ in state.checks]
        return Template(
            _form(call.function, made if writes else made + flags, writes, scalars),
            _form(None, flags, {}, scalars) if flags and writes else None,
            [error for _, error in state.checks],
            [Layout(storage.value.dtype, storage.value.shape, storage.strides) for storage in self._made],
            [buffer.table for buffer in state.buffers if buffer.table is not None],
            result,
            convert,
            bool(state.pinned),
            not state.looked,
        )

    def _argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is Operand:
            return self._state.arrays[value.number]
        if kind is Number:
            return self._numbers[value.number]
        if kind is Expression:
            return value.function(*self._argument(value.args), **self._argument(value.kwargs))
        if kind is dict:
            return {key: self._argument(item) for key, item in value.items()}
        if kind is slice:
            return slice(*self._argument((value.start, value.stop, value.step)))
        return kind(map(self._argument, value)) if kind in (list, tuple) else value

    def _result(self, value: Any) -> Any:
        kind, state = type(value), self._state
        if kind is Traced:
            return self._array(value)
        if kind is Scalar:
            self._given_back.append(value.name)
            return Number(len(state.scalars) + len(self._given_back) - 1, type(value.value))
        if kind is Selection:
            return Unevaluated(next((i for i, arg in enumerate(self._args) if arg is value), None))
        if kind is list or isinstance(value, tuple):
            items = map(self._result, value)
            return list(items) if kind is list else tuple.__new__(kind, items)
        if isinstance(value, np.generic) and state.looked and value.dtype in ops.DTYPES:
            return self._array(Traced.of(state.table(np.asarray(value)), is_scalar=True))
        if value is None or isinstance(value, int | float | complex | str | np.generic | np.dtype | type):
            return value
        raise ForeignError

    def _array(self, array: Traced) -> Any:
        storage, state = array.storage, self._state
        view = array.layout, array.offset, array.steps, array.writable, array.is_scalar
        if storage.buffer is not None:
            same = array is state.arrays[storage.buffer]
            return (
                Operand(storage.buffer, array.layout, True, False, False)
                if same
                else Result(False, storage.buffer, *view)
            )
        if state.looked and not array.writable:  # It stands for a view of an operand.
            raise ForeignError
        return Result(True, self._made.setdefault(storage, len(self._made)), *view)


def _compact(value: Any) -> Any:
    """Give memory of its own to a lone result that is all of a new array, as a reduction's is."""
    if type(value) is not Traced or not value.steps or value.storage.buffer is not None or not value.writable:
        return value
    dense = Layout.dense(value.dtype, value.shape, value.layout.order)
    if value.strides != dense.strides and value.size > 1:
        return value
    return Traced.of(value.node, dense.strides, value.is_scalar)


def _form(function: Any, made: list[Node], writes: dict[int, Node], scalars: tuple[np.dtype, ...]) -> Form:
    roots = [*made, *writes.values()]
    order = graph.in_order(roots)
    position = {node: number for number, node in enumerate(order)}
    nodes = tuple(
        (node.kind, node.shape, node.dtype, tuple(map(position.__getitem__, node.operands)), node.value)
        for node in order
    )
    outputs = tuple(map(position.__getitem__, made)), tuple((k, position[node]) for k, node in writes.items())
    constants = tuple(node.value.tobytes() for node in order if node.kind == "constant")  # -0.0 equals 0.0.
    if (form := _forms.get(key := (function, nodes, outputs, scalars, constants))) is None:
        family = hash((function, *((node.dtype, len(node.shape)) for node in roots)))
        form = _forms[key] = Form(nodes, *outputs, scalars, family, sum(node.size for node in roots))
    return form


def instantiate(form: Form, loads: list[Node], scalars: list[Node], origin: str) -> list[Node]:
    """Build a form's nodes on these operands."""
    nodes: list[Node] = []
    for kind, shape, dtype, positions, value in form.nodes:
        operands = tuple([nodes[position] for position in positions])
        if kind == "load":
            node = loads[value]
        elif kind == "scalar":
            node = scalars[value]
        elif kind == "view":
            node = graph.view(operands[0], value)
        elif kind == "reshape":
            node = graph.reshape(operands[0], shape)
        elif kind == "apply" and value == "cast" and _folds(operands[0], dtype):
            node = graph.constant(operands[0].value, dtype)
        else:
            node = Node(kind, shape, dtype, operands, value, origin)
        nodes.append(node)
    return nodes


def _folds(node: Node, dtype: np.dtype) -> bool:
    """Whether it is a constant that NumPy casts exactly as a kernel would."""
    return node.kind == "constant" and (dtype.kind == node.dtype.kind and dtype.itemsize >= 4)
