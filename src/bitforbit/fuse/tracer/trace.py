"""One trace, from a call's arguments to a graph and the function that repeats the call."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.core.arrays import NUMPY, Layout
from bitforbit.core.errors import Error
from bitforbit.fuse.ir import source_lines
from bitforbit.fuse.ir.graph import Graph, Node
from bitforbit.fuse.tracer import context
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import Input, Storage, TraceState, fail
from bitforbit.fuse.tracer.guard_code import listed
from bitforbit.fuse.tracer.guards import MAX_NESTING, GuardBuilder
from bitforbit.fuse.tracer.numpy_api.indexing import Selection
from bitforbit.fuse.tracer.numpy_api.operands import as_array
from bitforbit.fuse.tracer.proxies import Proxy
from bitforbit.fuse.tracer.scalar import Scalar

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, type, slice, range)


@dataclass(frozen=True)
class Trace:
    graph: Graph
    inputs: list[Input]
    results: list[int]  # Buffers.
    pinned: list[str]
    # `call(args, kwargs, run)`, where `run(arrays, scalars)` returns the results and their library.
    # `run` must check the layouts of NumPy's arrays, and that those to be written can be.
    call: Callable[..., Any]


def trace(
    function: Callable[..., Any], args: tuple, kwargs: dict, guard_all: bool, layouts: bool = False
) -> Trace:
    state = TraceState()
    token = context.active.set(state)
    try:
        try:
            return _trace(state, function, args, kwargs, guard_all, layouts)
        except Exception as raised:
            error = state.error or raised
            line, deliberate = source_lines.where_raised(error)
            if deliberate or isinstance(error, MemoryError) or (isinstance(error, Error) and not line):
                raise error from None
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise Error(f"{cause}" + (f"\nAt {line}" if line else "")) from error
    finally:
        context.active.reset(token)


def _trace(
    state: TraceState, function: Any, args: tuple, kwargs: dict, guard_all: bool, layouts: bool
) -> Trace:
    builder, guard = GuardBuilder(state, layouts), state.guard
    guard.require(f"len(args) == {len(args)}")
    guard.require(f"list(kwargs) == {guard.bind(list(kwargs))}" if kwargs else "not kwargs")
    labels = _labels(function, len(args))
    args = tuple(builder.wrap(arg, guard.let(f"args[{i}]"), labels[i], False) for i, arg in enumerate(args))
    kwargs = {
        key: builder.wrap(arg, guard.let(f"kwargs[{guard.bind(key)}]"), key, False)
        for key, arg in kwargs.items()
    }
    returned = (builder.wrap_bound(function) if guard_all else function)(*args, **kwargs)
    if state.error:
        raise state.error

    assignments = builder.assignments()
    outputs = _Returned(state, builder.variables())
    value, *values = outputs.expressions([returned, *(assignment[3] for assignment in assignments)])
    for (kind, owner, key, _), new in zip(assignments, values, strict=True):
        key = guard.bind(key)
        outputs.lines.append(
            f"{owner}[{key}] = {new}" if kind == "item" else f"setattr({owner}, {key}, {new})"
        )
    builder.require_layouts()
    for argument in state.inputs:
        if argument.written and argument.library is not NUMPY:
            guard.require(f"{guard.bind(argument.library.writable)}({argument.name})")
    call = guard.function(
        f"{listed(arg.name for arg in state.inputs)}, {listed(state.scalars)}",
        ["made, library = results", *outputs.lines, f"return {value}"],
    )
    return Trace(
        state.finished(outputs.results), state.inputs, list(outputs.results), list(state.pinned), call
    )


def _labels(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [names[i] if i < len(names) else f"argument {i}" for i in range(count)]


class _Returned:
    """Generates the lines that rebuild the function's return value from the kernels' results."""

    def __init__(self, state: TraceState, variables: dict[int, str]) -> None:
        self._state, self._bind, self._names = state, state.guard.bind, variables
        self.results: dict[int, Node] = {}
        self.lines: list[str] = []
        self._arrays: dict[str, Traced] = {}
        self._kept: list[Any] = []  # Kept alive, so that their ids are not reused.

    def expressions(self, values: list[Any]) -> list[str]:
        found = [self._expression(value, 0) for value in values]
        views = Counter(array.storage for array in self._arrays.values())
        bases: dict[Storage, str] = {}
        self.lines[:0] = [
            f"{name} = {self._array(array, views[array.storage], bases)}"
            for name, array in self._arrays.items()
        ]
        return found

    def _expression(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is Scalar:
            return value.name
        if id(value) in self._names:
            return self._names[id(value)]
        if issubclass(kind, _CONSTANTS):
            return self._bind(value)
        if depth > MAX_NESTING:
            fail(f"The result is nested over {MAX_NESTING} deep. Return a flat tuple.")
        name = f"r{len(self._kept)}"
        self._kept.append(value)
        if kind in (Traced, np.ndarray):
            self._arrays[name] = as_array(value)
        else:
            self.lines.append(f"{name} = {self._composite(value, depth + 1)}")
        self._names[id(value)] = name
        return name

    def _composite(self, value: Any, depth: int) -> str:
        kind: Any = type(value)
        if kind is list or issubclass(kind, tuple):
            items = f"[{', '.join(self._expression(item, depth) for item in value)}]"
            base = self._bind(getattr(kind, "_original", kind))
            return items if kind is list else f"tuple.__new__({base}, {items})"
        if kind is dict:
            pairs = (
                (self._expression(key, depth), self._expression(item, depth)) for key, item in value.items()
            )
            return f"{{{', '.join(f'{key}: {item}' for key, item in pairs)}}}"
        if kind is Selection:
            len(value)  # This raises the error that explains masks.
        original = value._proxied.original if kind is Proxy else value
        is_record = kind.__name__ == "SimpleNamespace" or hasattr(kind, "__dataclass_fields__")
        if kind is not Proxy and not is_record:
            fail(
                f"The function gives a {kind.__name__}. "
                "Give arrays and numbers, alone or in tuples, lists or dicts."
            )
        declared = (key for cls in type(original).__mro__ for key in getattr(cls, "__slots__", ()))
        slots = (key for key in declared if key[:2] != "__")
        attributes = {key: getattr(original, key) for key in slots if hasattr(original, key)}
        attributes |= getattr(original, "__dict__", {})
        return f"{self._bind(_instance)}({self._bind(type(original))}, {self._composite(attributes, depth)})"

    def _result(self, node: Node, strides: tuple[int, ...]) -> str:
        name = f"result {len(self.results)}"
        self.results[self._state.add(name, "result", Layout(node.dtype, node.shape, strides))] = node
        return f"made[{len(self.results) - 1}]"

    def _array(self, array: Traced, views: int, bases: dict[Storage, str]) -> str:
        storage, view = array.storage, f"{self._bind(array.layout)}, {array.offset}"
        if storage.buffer is not None:
            argument = next(arg for arg in self._state.inputs if arg.storage is storage)
            return f"{self._bind(argument.library.view)}({argument.name}, {view})"
        if views == 1:  # Only this part of the storage need be computed.
            made = self._result(
                array.node, Layout.dense(array.dtype, array.shape, array.layout.order).strides
            )
            return f"library.scalar({made})" if array.is_scalar else made
        if storage not in bases:
            bases[storage] = self._result(storage.value, storage.strides)
        if array.is_scalar:
            return f"library.scalar({bases[storage]})"
        return f"library.view({bases[storage]}, {view})" if array.steps else bases[storage]


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)  # type: ignore[call-overload]
    for key, value in attributes.items():
        object.__setattr__(made, key, value)
    return made
