"""Builds a case's arguments in a worker: in the candidate's library, on its device, in a chosen layout."""

import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitforbit.audit.candidate import Candidate
from bitforbit.audit.data.frameworks import FRAMEWORKS, NUMPY, Framework, as_bytes, same_bytes
from bitforbit.audit.data.inputs import Case, Input, Slot
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import map_leaves, parts_of
from bitforbit.audit.data.variations import host_arrays
from bitforbit.core.devices import index_of

POISONS = (0xFF, 0x5A)  # a NaN, and a large finite number, in every float format
_MARGIN = 64  # elements of poison on each side of a view

_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # a shape, strides and an offset, in elements


@dataclass
class _Buffer:
    """Memory that holds one input array, or several that were made as views of it."""

    framework: Framework
    device: str
    dtype: np.dtype
    size: int = 0
    views: dict[int, _Geometry] = field(default_factory=dict)  # by the array's index
    host: np.ndarray = field(init=False, compare=False)  # what it held before the call
    memory: Any = field(init=False, compare=False)


def geometry(shape: tuple[int, ...], order: tuple[int, ...], layout: str | None) -> tuple[_Geometry, int]:
    """Lay out one array in a buffer of its own. Also returns the buffer's size."""
    strides, stride = [0] * len(shape), 2 if layout == "sliced" else 1
    for axis in order if layout == "transposed" else reversed(order):
        strides[axis] = stride
        stride *= max(1, shape[axis]) + (layout == "sliced" and axis == order[-1])
    if layout is None or 0 in shape:
        return (shape, tuple(strides), 0), 0 if 0 in shape else stride
    offset = _MARGIN + (layout == "offset")
    return (shape, tuple(strides), offset), offset + stride + _MARGIN


def _contents(buffer: _Buffer, hosts: dict[int, np.ndarray]) -> np.ndarray:
    """Return a buffer's elements. Arrays that are missing from `hosts` hold poison, as the gaps do."""
    if len(hosts) == len(buffer.views) == 1:
        ((number, host),) = hosts.items()
        in_order = host.size < 2 or buffer.views[number][1] == NUMPY.strides(host)
        if host.size == buffer.size and in_order and host.flags.c_contiguous:
            return host.reshape(-1)
    poison = 1 if buffer.dtype.kind == "b" else POISONS[0]  # Copying a truth value may turn it into 1.
    flat = np.full(buffer.size * buffer.dtype.itemsize, poison, np.uint8).view(buffer.dtype)
    for number, host in hosts.items():
        NUMPY.view(flat, *buffer.views[number])[...] = host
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
    return [(path, list(part) if type(part) is list else id(part)) for path, part in parts_of(argument)]


def _in_order(data: bytes | bytearray) -> bytes:
    return np.sort(np.frombuffer(data, np.uint8), kind="stable").tobytes()


class PlacedArguments:
    def __init__(
        self, case: Case, candidate: Candidate, store: Store, filled: tuple[int, ...], poison: int | None
    ) -> None:
        """Copy the inputs to their device. Arguments in `filled` are outputs, and get the `poison` byte."""
        self._candidate, self._store, self._filled = candidate, store, filled
        self.buffers = self._plan(case, POISONS[0] if poison is None else poison)
        self.views: list[Any] = [None] * len(case.inputs.arrays)
        for buffer in self.buffers:
            framework, made = buffer.framework, dict[object, Any]()
            buffer.memory = framework.upload(buffer.host, buffer.device)
            for number, layout in buffer.views.items():
                differentiated = case.inputs.arrays[number].needs_gradient and framework.name == "torch"
                view = framework.view(buffer.memory, *layout) if framework.mutable else buffer.memory
                # An array that was given twice arrives as one object.
                self.views[number] = (
                    view.requires_grad_() if differentiated else made.setdefault(layout, view)
                )
        self._assemble(case)

    def _plan(self, case: Case, poison: int) -> list[_Buffer]:
        arrays, hosts, buffers = case.inputs.arrays, host_arrays(case, self._store), dict[int, _Buffer]()
        for number, (source, host) in enumerate(zip(arrays, hosts, strict=True)):
            (framework, device), at = destination(source, self._candidate), source.placement
            if at and framework.takes(at.strides) and not (case.layout or case.rows):
                key, layout, size = ~at.buffer, (host.shape, at.strides, at.offset), at.span(host.shape)[1]
            else:
                key, (layout, size) = number, geometry(host.shape, source.order, case.layout)
            if source.swapped and framework is NUMPY and not case.wide:
                host = hosts[number] = host.astype(host.dtype.newbyteorder())
            buffer = buffers.setdefault(key, _Buffer(framework, device, host.dtype))
            buffer.views[number], buffer.size = layout, max(buffer.size, size)
            if source.argument in self._filled:
                hosts[number] = np.empty(host.shape, host.dtype)
                as_bytes(hosts[number])[...] = poison
        for buffer in buffers.values():
            # Outputs are written first, so that an input that one of them aliases keeps its values.
            numbers = sorted(buffer.views, key=lambda number: arrays[number].argument not in self._filled)
            members = {number: hosts[number] for number in numbers}
            buffer.host = _contents(buffer, members) if buffer.framework.mutable else hosts[numbers[0]]
        return list(buffers.values())

    def arguments_with(self, views: list[Any]) -> tuple[Any, ...]:
        def fill(_: str, part: Any) -> Any:
            return views[part.number] if isinstance(part, Slot) else part

        self._inner = [bytearray(buffer) for buffer in self.case.inputs.buffers]
        skeleton = pickle.loads(self.case.inputs.skeleton, buffers=self._inner)
        return tuple(map_leaves(argument, fill) for argument in skeleton)

    def _assemble(self, case: Case) -> None:
        self.case = case
        self.arguments = self.arguments_with(self.views)
        self._structures = [_structure(argument) for argument in self.arguments]

    def _fits(self, buffers: list[_Buffer]) -> bool:
        if any(
            getattr(view, "grad_fn", None) for view in self.views
        ):  # It still holds the last call's graph.
            return False
        return bool(buffers) and buffers == self.buffers and all(one.framework.mutable for one in buffers)

    def refill(self, case: Case) -> bool:
        """Take another case's values while keeping these addresses. Returns False if that is impossible."""
        if not all(buffer.framework.mutable for buffer in self.buffers):
            return False
        if not self._fits(planned := self._plan(case, POISONS[0])):
            return False
        for buffer, new in zip(self.buffers, planned, strict=True):
            buffer.host = new.host
            buffer.framework.write(buffer.memory, new.host)
        self._assemble(case)
        return True

    def copy_values_from(self, other: "PlacedArguments") -> bool:
        """Do as `refill`, by copies on the device that are queued on the caller's stream."""
        if not self._fits(other.buffers):
            return False
        for target, origin in zip(self.buffers, other.buffers, strict=True):
            target.framework.copy(target.memory, origin.memory)
            target.host = origin.host
        self._assemble(other.case)
        return True

    def changed_objects(self) -> bool:
        """Whether an array within another object was written. SciPy may sort one, which does not count."""
        pairs = zip(self._inner, self.case.inputs.buffers, strict=True)
        return any(now != before and _in_order(now) != _in_order(before) for now, before in pairs)

    def changed(self, allowed: tuple[int, ...]) -> list[str]:
        """Name the arguments outside `allowed`, and the memory around views, that a call has changed."""
        pairs, arrays = enumerate(zip(self.arguments, self._structures, strict=True)), self.case.inputs.arrays
        changed = [f"argument {i}" for i, (new, old) in pairs if i not in allowed and _structure(new) != old]
        for buffer in self.buffers:
            paths = {number: arrays[number].leaf.path for number in buffer.views}
            fixed = [number for number in buffer.views if arrays[number].argument not in allowed]
            changed += [paths[i] for i in fixed if tuple(self.views[i].shape) != buffer.views[i][0]]
            if buffer.framework.is_unchanged(buffer.memory, buffer.host):
                continue
            if not buffer.framework.mutable:
                changed += [paths[number] for number in fixed]
                continue
            before, after = NUMPY.to_host(buffer.host), buffer.framework.to_host(buffer.memory)
            written = []
            for number in sorted(buffer.views, key=lambda number: number in fixed):
                old, new = (NUMPY.view(flat, *buffer.views[number]) for flat in (before, after))
                if number in fixed and old.tobytes() != new.tobytes():
                    written.append(paths[number])
                old[...] = new
            changed += (
                written if same_bytes(before, after) else [f"memory beside {next(iter(paths.values()))}"]
            )
        return changed
