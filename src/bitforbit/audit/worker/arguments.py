"""A case as private arguments in a worker: in the candidate's library, on its device, in a chosen layout."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.audit.candidate import Candidate
from bitforbit.audit.data.frameworks import FRAMEWORKS, NUMPY, Framework, as_bytes, same_bytes
from bitforbit.audit.data.inputs import Case, Input, Slot, host_array
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import mapped
from bitforbit.core.devices import index_of

POISONS = (0xFF, 0x5A)  # a NaN, and a large finite number, in every float format
_MARGIN = 64  # elements of poison on each side of a view


@dataclass(frozen=True)
class _Geometry:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    room: int
    dtype: np.dtype


@dataclass
class _Array:
    given: Input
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
    if geometry.room == host.size and (host.size < 2 or geometry.strides == NUMPY.strides(host)):
        return host.reshape(-1)
    flat = np.full(geometry.room * host.itemsize, POISONS[0], np.uint8).view(host.dtype)
    NUMPY.view(flat, geometry.shape, geometry.strides, geometry.offset)[...] = host
    return flat


def destination(given: Input, candidate: Candidate) -> tuple[Framework, str]:
    device = candidate.device or given.device
    name = candidate.arrays or given.framework
    if not candidate.arrays and name in ("numpy", "cupy"):
        name = "numpy" if device == "cpu" else "cupy"
    if name == "numpy" or (device == "cpu" and name != "cupy"):
        return FRAMEWORKS[name], "cpu"
    return FRAMEWORKS[name], f"cuda:{index_of(device)}"


def has_streamed_inputs(case: Case, candidate: Candidate) -> bool:
    """Whether they are on a GPU, in a library that works on the caller's stream. JAX has its own."""
    places = [destination(each, candidate) for each in case.inputs.arrays]
    return any(framework.mutable and device != "cpu" for framework, device in places)


def _outline(argument: Any) -> list[tuple[str, Any]]:
    """All but the arrays' elements: the nesting, the lists of numbers, and which object is where."""
    parts: list[tuple[str, Any]] = []
    mapped(argument, lambda path, part: parts.append((path, list(part) if type(part) is list else id(part))))
    return parts


class Placed:
    def __init__(
        self,
        case: Case,
        candidate: Candidate,
        store: Store,
        filled: tuple[int, ...],
        poison: int | None = None,
    ) -> None:
        """The arguments in `filled` are outputs, and hold poison."""
        self.case, self._candidate = case, candidate
        self.arrays: list[_Array] = []
        for number, given in enumerate(case.inputs.arrays):
            host, (framework, device) = host_array(case, number, store), destination(given, candidate)
            if given.argument in filled:
                host = np.empty(host.shape, host.dtype)
                as_bytes(host)[...] = POISONS[0] if poison is None else poison
            geometry = _geometry(host, given.order, case.layout if framework.mutable else None)
            if framework.mutable:
                host = _laid_out(host, geometry)
            buffer = view = framework.upload(host, device)
            if framework.mutable:
                view = framework.view(buffer, geometry.shape, geometry.strides, geometry.offset)
            if given.needs_gradient and framework.name == "torch":
                view.requires_grad_()
            self.arrays.append(_Array(given, framework, geometry, host, buffer, view))
        self._assemble()

    def _assemble(self) -> None:
        self.arguments: tuple[Any, ...] = tuple(
            mapped(each, lambda _, part: self.arrays[part.number].view if isinstance(part, Slot) else part)
            for each in pickle.loads(self.case.inputs.skeleton)
        )
        self._outlines = [_outline(each) for each in self.arguments]

    def take_values_of(self, other: "Placed") -> bool:
        """Keep the addresses and the objects, if the arrays are alike and can be changed."""
        alike = [each.geometry for each in self.arrays] == [each.geometry for each in other.arrays]
        if not (alike and self.arrays and all(each.framework.mutable for each in self.arrays)):
            return False
        for own, theirs in zip(self.arrays, other.arrays, strict=True):
            own.framework.copy(own.buffer, theirs.buffer)
            own.host = theirs.host
        self.case = other.case
        self._assemble()
        return True

    def changed(self, allowed: tuple[int, ...]) -> list[str]:
        """What a call did to the arguments that it had no right to."""
        pairs = enumerate(zip(self.arguments, self._outlines, strict=True))
        found = [f"argument {i}" for i, (now, then) in pairs if i not in allowed and _outline(now) != then]
        for each in self.arrays:
            framework, geometry, path = each.framework, each.geometry, each.given.leaf.path
            if each.given.argument in allowed and not geometry.offset:
                continue
            if framework.holds(each.buffer, each.host) and tuple(each.view.shape) == geometry.shape:
                continue
            if geometry.offset:
                before, after = each.host.copy(), framework.to_host(each.buffer)
                layout = geometry.shape, geometry.strides, geometry.offset
                NUMPY.view(before, *layout)[...] = NUMPY.view(after, *layout)
                if not same_bytes(before, after):
                    found.append(f"memory beside {path}")
                    continue
            if each.given.argument not in allowed:
                found.append(path)
        return found
