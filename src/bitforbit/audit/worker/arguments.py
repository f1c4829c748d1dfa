"""Builds a case's arguments in a worker: in the candidate's library, on its device, in a chosen layout."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.audit.candidate import Candidate
from bitforbit.audit.data.frameworks import FRAMEWORKS, NUMPY, Framework, as_bytes, same_bytes
from bitforbit.audit.data.inputs import Case, Input, Slot, host_array
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import map_leaves
from bitforbit.core.devices import index_of

POISONS = (0xFF, 0x5A)  # a NaN, and a large finite number, in every float format
_MARGIN = 64  # elements of poison on each side of a view


@dataclass(frozen=True)
class _Geometry:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    buffer_size: int
    dtype: np.dtype


@dataclass
class _Array:
    source: Input
    framework: Framework
    geometry: _Geometry
    host: np.ndarray  # what the buffer held before the call
    buffer: Any
    view: Any


def _geometry(host: np.ndarray, order: tuple[int, ...], layout: str | None) -> _Geometry:
    strides, stride = [0] * host.ndim, 2 if layout == "sliced" else 1
    for axis in order if layout == "transposed" else reversed(order):
        strides[axis] = stride
        stride *= max(1, host.shape[axis]) + (layout == "sliced" and axis == order[-1])
    if layout is None or not host.size:
        return _Geometry(host.shape, tuple(strides), 0, host.size, host.dtype)
    offset = _MARGIN + (layout == "offset")
    return _Geometry(host.shape, tuple(strides), offset, offset + stride + _MARGIN, host.dtype)


def _laid_out(host: np.ndarray, geometry: _Geometry) -> np.ndarray:
    if geometry.buffer_size == host.size and (host.size < 2 or geometry.strides == NUMPY.strides(host)):
        return host.reshape(-1)
    flat = np.full(geometry.buffer_size * host.itemsize, POISONS[0], np.uint8).view(host.dtype)
    NUMPY.view(flat, geometry.shape, geometry.strides, geometry.offset)[...] = host
    return flat


def destination(source: Input, candidate: Candidate) -> tuple[Framework, str]:
    """Return the library and device in which a candidate receives an input."""
    device = candidate.device or source.device
    name = candidate.arrays or source.framework
    if not candidate.arrays and name in ("numpy", "cupy"):
        name = "numpy" if device == "cpu" else "cupy"
    if name == "numpy" or (device == "cpu" and name != "cupy"):
        return FRAMEWORKS[name], "cpu"
    return FRAMEWORKS[name], f"cuda:{index_of(device)}"


def has_streamed_inputs(case: Case, candidate: Candidate) -> bool:
    """Whether any input is on a GPU in a library that uses the caller's stream. JAX uses its own."""
    places = [destination(array, candidate) for array in case.inputs.arrays]
    return any(framework.mutable and device != "cpu" for framework, device in places)


def _structure(argument: Any) -> list[tuple[str, Any]]:
    """Describe an argument apart from array contents: its nesting, number lists and object identities."""
    parts: list[tuple[str, Any]] = []
    map_leaves(argument, lambda at, part: parts.append((at, list(part) if type(part) is list else id(part))))
    return parts


class PlacedArguments:
    def __init__(
        self, case: Case, candidate: Candidate, store: Store, filled: tuple[int, ...], poison: int | None
    ) -> None:
        """Copy the inputs to their device. Arguments in `filled` are outputs, and get the `poison` byte."""
        self.case = case
        self.arrays: list[_Array] = []
        for number, source in enumerate(case.inputs.arrays):
            host, (framework, device) = host_array(case, number, store), destination(source, candidate)
            if source.argument in filled:
                host = np.empty(host.shape, host.dtype)
                as_bytes(host)[...] = POISONS[0] if poison is None else poison
            geometry = _geometry(host, source.order, case.layout if framework.mutable else None)
            if framework.mutable:
                host = _laid_out(host, geometry)
            buffer = view = framework.upload(host, device)
            if framework.mutable:
                view = framework.view(buffer, geometry.shape, geometry.strides, geometry.offset)
            if source.needs_gradient and framework.name == "torch":
                view.requires_grad_()
            self.arrays.append(_Array(source, framework, geometry, host, buffer, view))
        self._assemble()

    def _assemble(self) -> None:
        def fill(_: str, part: Any) -> Any:
            return self.arrays[part.number].view if isinstance(part, Slot) else part

        skeleton = pickle.loads(self.case.inputs.skeleton)
        self.arguments: tuple[Any, ...] = tuple(map_leaves(argument, fill) for argument in skeleton)
        self._structures = [_structure(argument) for argument in self.arguments]

    def copy_values_from(self, other: "PlacedArguments") -> bool:
        """Take another case's values while keeping these addresses. Returns False if that is impossible."""
        alike = [array.geometry for array in self.arrays] == [array.geometry for array in other.arrays]
        if not (alike and self.arrays and all(array.framework.mutable for array in self.arrays)):
            return False
        for target, origin in zip(self.arrays, other.arrays, strict=True):
            target.framework.copy(target.buffer, origin.buffer)
            target.host = origin.host
        self.case = other.case
        self._assemble()
        return True

    def changed(self, allowed: tuple[int, ...]) -> list[str]:
        """Name the arguments outside `allowed`, and the memory around views, that a call has changed."""
        pairs = enumerate(zip(self.arguments, self._structures, strict=True))
        changed = [f"argument {i}" for i, (new, old) in pairs if i not in allowed and _structure(new) != old]
        for array in self.arrays:
            framework, geometry, path = array.framework, array.geometry, array.source.leaf.path
            if array.source.argument in allowed and not geometry.offset:
                continue
            if framework.is_unchanged(array.buffer, array.host) and tuple(array.view.shape) == geometry.shape:
                continue
            if geometry.offset:
                before, after = array.host.copy(), framework.to_host(array.buffer)
                layout = geometry.shape, geometry.strides, geometry.offset
                NUMPY.view(before, *layout)[...] = NUMPY.view(after, *layout)
                if not same_bytes(before, after):
                    changed.append(f"memory beside {path}")
                    continue
            if array.source.argument not in allowed:
                changed.append(path)
        return changed
