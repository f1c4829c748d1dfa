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
from bitforbit.fuse.tracer.context import Given, Session, Storage, refuse
from bitforbit.fuse.tracer.guard_code import listed
from bitforbit.fuse.tracer.guards import MAX_NESTING, Watcher
from bitforbit.fuse.tracer.numpy_api.indexing import Selection
from bitforbit.fuse.tracer.numpy_api.operands import as_array
from bitforbit.fuse.tracer.proxies import Watched
from bitforbit.fuse.tracer.scalar import Scalar

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, type, slice, range)


@dataclass(frozen=True)
class Trace:
    graph: Graph
    given: list[Given]
    results: list[int]  # Buffers.
    pinned: list[str]
    # `call(args, kwargs, run)`, where `run(arrays, scalars)` returns the results and their library.
    # `run` must check the layouts of NumPy's arrays, and that those to be written can be.
    call: Callable[..., Any]


def trace(
    function: Callable[..., Any], args: tuple, kwargs: dict, watch: bool, layouts: bool = False
) -> Trace:
    state = Session()
    token = context.active.set(state)
    try:
        try:
            return _trace(state, function, args, kwargs, watch, layouts)
        except Exception as raised:
            error = state.refusal or raised
            line, deliberate = source_lines.where_raised(error)
            if deliberate or isinstance(error, MemoryError) or (isinstance(error, Error) and not line):
                raise error from None
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise Error(f"{cause}" + (f"\nAt {line}" if line else "")) from error
    finally:
        context.active.reset(token)


def _trace(state: Session, function: Any, args: tuple, kwargs: dict, watch: bool, layouts: bool) -> Trace:
    watcher, recipe = Watcher(state, layouts), state.recipe
    recipe.require(f"len(args) == {len(args)}")
    recipe.require(f"list(kwargs) == {recipe.hold(list(kwargs))}" if kwargs else "not kwargs")
    labels = _labels(function, len(args))
    args = tuple(
        watcher.stand_in(each, recipe.let(f"args[{i}]"), labels[i], False) for i, each in enumerate(args)
    )
    kwargs = {
        key: watcher.stand_in(each, recipe.let(f"kwargs[{recipe.hold(key)}]"), key, False)
        for key, each in kwargs.items()
    }
    returned = (watcher.held(function) if watch else function)(*args, **kwargs)
    if state.refusal:
        raise state.refusal

    assignments = watcher.assignments()
    outcome = _Outcome(state, watcher.variables())
    value, *values = outcome.expressions([returned, *(each[3] for each in assignments)])
    for (way, owner, key, _), new in zip(assignments, values, strict=True):
        key = recipe.hold(key)
        outcome.lines.append(
            f"{owner}[{key}] = {new}" if way == "item" else f"setattr({owner}, {key}, {new})"
        )
    watcher.require_layouts()
    for given in state.given:
        if given.written and given.library is not NUMPY:
            recipe.require(f"{recipe.hold(given.library.writable)}({given.name})")
    call = recipe.function(
        f"{listed(each.name for each in state.given)}, {listed(state.scalars)}",
        ["made, library = results", *outcome.lines, f"return {value}"],
    )
    return Trace(
        state.finished(outcome.results), state.given, list(outcome.results), list(state.pinned), call
    )


def _labels(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[i] if i < len(names) else f"argument {i}" for i in range(count)]


class _Outcome:
    """The lines that rebuild what the function returned, from the kernels' results."""

    def __init__(self, state: Session, variables: dict[int, str]) -> None:
        self._state, self._hold, self._names = state, state.recipe.hold, variables
        self.results: dict[int, Node] = {}
        self.lines: list[str] = []
        self._arrays: dict[str, Traced] = {}
        self._kept: list[Any] = []  # Their ids must stay theirs.

    def expressions(self, values: list[Any]) -> list[str]:
        found = [self._expression(each, 0) for each in values]
        views = Counter(array.storage for array in self._arrays.values())
        bases: dict[Storage, str] = {}
        self.lines[:0] = [
            f"{name} = {self._array(each, views[each.storage], bases)}" for name, each in self._arrays.items()
        ]
        return found

    def _expression(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is Scalar:
            return value.name
        if id(value) in self._names:
            return self._names[id(value)]
        if issubclass(kind, _CONSTANTS):
            return self._hold(value)
        if depth > MAX_NESTING:
            refuse(f"The result is nested over {MAX_NESTING} deep. Return a flat tuple.")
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
            items = f"[{', '.join(self._expression(each, depth) for each in value)}]"
            return (
                items
                if kind is list
                else f"tuple.__new__({self._hold(getattr(kind, '_original', kind))}, {items})"
            )
        if kind is dict:
            pairs = (
                (self._expression(key, depth), self._expression(each, depth)) for key, each in value.items()
            )
            return f"{{{', '.join(f'{key}: {each}' for key, each in pairs)}}}"
        if kind is Selection:
            len(value)  # It refuses, and says why.
        original = value._watch.original if kind is Watched else value
        if (
            kind is not Watched
            and kind.__name__ != "SimpleNamespace"
            and not hasattr(kind, "__dataclass_fields__")
        ):
            refuse(
                f"The function gives a {kind.__name__}. "
                "Give arrays and numbers, alone or in tuples, lists or dicts."
            )
        slots = (
            key
            for base in type(original).__mro__
            for key in getattr(base, "__slots__", ())
            if key[:2] != "__"
        )
        state = {key: getattr(original, key) for key in slots if hasattr(original, key)}
        state |= getattr(original, "__dict__", {})
        return f"{self._hold(_instance)}({self._hold(type(original))}, {self._composite(state, depth)})"

    def _result(self, node: Node, strides: tuple[int, ...]) -> str:
        name = f"result {len(self.results)}"
        self.results[self._state.add(name, "result", Layout(node.dtype, node.shape, strides))] = node
        return f"made[{len(self.results) - 1}]"

    def _array(self, array: Traced, views: int, bases: dict[Storage, str]) -> str:
        storage, seen = array.storage, f"{self._hold(array.layout)}, {array.offset}"
        if storage.buffer is not None:
            given = next(each for each in self._state.given if each.storage is storage)
            return f"{self._hold(given.library.view)}({given.name}, {seen})"
        if views == 1:  # Only this part of the storage need be computed.
            made = self._result(
                array.node, Layout.dense(array.dtype, array.shape, array.layout.order).strides
            )
            return f"library.scalar({made})" if array.is_scalar else made
        if storage not in bases:
            bases[storage] = self._result(storage.value, storage.strides)
        if array.is_scalar:
            return f"library.scalar({bases[storage]})"
        return f"library.view({bases[storage]}, {seen})" if array.steps else bases[storage]


def _instance(kind: type, state: dict[str, Any]) -> Any:
    made = kind.__new__(kind)  # type: ignore[call-overload]
    for key, value in state.items():
        object.__setattr__(made, key, value)
    return made
