"""Rebuilds a function's return value from the kernels' results."""

from collections import Counter
from typing import Any

import numpy as np

from bitforbit.core.arrays import NUMPY, Layout, Library
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import Storage, TraceState, fail
from bitforbit.fuse.tracer.guards import MAX_NESTING
from bitforbit.fuse.tracer.numpy_api.operands import as_array
from bitforbit.fuse.tracer.scalar import Scalar

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, type, range)


class Returned:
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
        if (array := self._traced(value)) is not None:
            self._arrays[name] = array
        else:
            self.lines.append(f"{name} = {self._composite(value, depth + 1)}")
        self._names[id(value)] = name
        return name

    def _traced(self, value: Any) -> Traced | None:
        return as_array(value) if type(value) in (Traced, np.ndarray) else None

    def _composite(self, value: Any, depth: int) -> str:
        kind: Any = type(value)
        if kind is list or issubclass(kind, tuple):
            items = f"[{', '.join(self._expression(item, depth) for item in value)}]"
            return items if kind is list else f"tuple.__new__({self._bind(kind)}, {items})"
        if kind is not dict:
            fail(f"The function gives a {kind.__name__}. Give arrays and numbers, or tuples, lists or dicts.")
        pairs = ((self._expression(key, depth), self._expression(item, depth)) for key, item in value.items())
        return f"{{{', '.join(f'{key}: {item}' for key, item in pairs)}}}"

    def _result(self, node: Node, strides: tuple[int, ...]) -> str:
        name = f"result {len(self.results)}"
        self.results[self._state.add(name, "result", Layout(node.dtype, node.shape, strides))] = node
        return f"made[{len(self.results) - 1}]"

    def _scalar(self, array: str) -> str:
        return f"library.scalar({array})"

    def _array(self, array: Traced, views: int, bases: dict[Storage, str]) -> str:
        storage, view = array.storage, f"{self._bind(array.layout)}, {array.offset}, {array.writable}"
        if storage.buffer is not None:
            argument = next(arg for arg in self._state.inputs if arg.storage is storage)
            return f"{self._bind(view_of)}({self._bind(argument.library)}, {argument.name}, {view})"
        if views == 1 and array.writable:  # Only this part of the storage need be computed.
            made = self._result(
                array.node, Layout.dense(array.dtype, array.shape, array.layout.order).strides
            )
            return self._scalar(made) if array.is_scalar else made
        if storage not in bases:
            bases[storage] = self._result(storage.value, storage.strides)
        if array.is_scalar:
            return self._scalar(bases[storage])
        return f"{self._bind(view_of)}(library, {bases[storage]}, {view})" if array.steps else bases[storage]


def view_of(library: Library, array: Any, layout: Layout, offset: int, writable: bool) -> Any:
    if library is NUMPY and array.flags.forc and array.dtype.kind != "V" and layout.nbytes:
        view = np.ndarray(
            layout.shape, layout.dtype, array, offset, layout.strides
        )  # It gets NumPy's `base`.
    else:
        view = library.view(array, layout, offset)
    if library is NUMPY and not writable:
        view.flags.writeable = False
    return view
