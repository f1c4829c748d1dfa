"""The tape of a real run. It is computed a segment at a time, whenever values are needed."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core import arrays
from bitforbit.core.arrays import NUMPY, Library
from bitforbit.core.errors import Error
from bitforbit.fuse.ir import ops
from bitforbit.fuse.lazy import building
from bitforbit.fuse.lazy.array import Expression, Lazy, Memory, Place
from bitforbit.fuse.lazy.compiler import Compiler, Outline
from bitforbit.fuse.lazy.tape import Entry, Tape
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer import context, tensors
from bitforbit.fuse.tracer.context import TraceState
from bitforbit.fuse.tracer.guard_code import MISS
from bitforbit.fuse.tracer.guards import is_writable
from bitforbit.fuse.tracer.returned import view_of
from bitforbit.fuse.tracer.trace import Trace

MAX_ENTRIES = 20_000
_MAX_SINGLES = 100
_SINGLE_WORK = 1000  # Elements that NumPy computes in the time of one hook.
_MANY_NODES = 1_000  # Of one operation, such as a factorisation.
_MAX_ARRAYS = 200
_MAX_NUMBERS = 1_000


class Segments(Tape):
    """Without a `compiler`, the reference interpreter does the computing."""

    def __init__(self, compiler: Compiler | None) -> None:
        super().__init__()
        self._compiler = compiler
        self.labels: dict[int, str] = {}  # Of the arguments, by their ids.
        self.constants: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.before_cut: Callable[[], None] = lambda: None
        self.on_lift: Callable[[Any], None] | None = None
        self.on_segment: Callable[[Trace, str], None] | None = None
        self._entries: list[Entry] = []
        self._singles = 0  # The latest entries that each give one element.
        self._known = self._work = 0  # Scalars that needed no kernel, and elements that did.
        self._lifted: dict[int, Lazy] = {}
        self._written: dict[Memory, None] = {}
        self._inputs: dict[Memory, None] = {}
        self._numbers: dict[int, Any] = {}  # By their ids, so that a loop passes its constants once.
        # An array of the library, and on the device, that new arrays are made for.
        self._leader: Memory | None = None
        self._device = "cpu"

    def lift(self, value: Any) -> Lazy | None:
        if (lazy := self._lifted.get(id(value))) is not None:
            return lazy
        if (library := arrays.library_of(value)) is None or not holds_numbers(value):
            return None
        layout, label = context.layout_of(library, value), self.labels.get(id(value))
        context.check_type(layout.dtype, label or "An array")
        memory = Memory(layout, library, id(value) in self.constants)
        memory.array, memory.label, memory.captured = value, label or memory.label, label is None
        if library is not NUMPY:
            self._meet(memory)
        if self.on_lift:
            self.on_lift(value)
        lazy = self._lifted[id(value)] = Lazy.whole(self, memory, is_writable(library, value, layout))
        lazy.made = value
        return lazy

    def _meet(self, memory: Memory) -> None:
        tensors.check(memory.library, memory.array)
        device = memory.library.device(memory.array)
        if device not in ("cpu", self._device):
            if self._leader and self._device != "cpu":
                self._refuse_devices(memory, device)
            if self._written:
                self.flush("the arrays before it are on the CPU")
            self._leader, self._device = memory, device
        self._leader = self._leader or memory

    def _refuse_devices(self, memory: Memory, device: str) -> None:
        other = self._leader.label if self._leader else ""
        raise Error(f"{memory.label} is on {device} and {other} on {self._device}. Move one of them.")

    def table(self, array: np.ndarray) -> Place:
        memory = Memory(NUMPY.layout(array), constant=True)
        memory.array, memory.label = array, "a constant"
        return Place(memory, memory.layout)

    def append(self, entry: Entry) -> None:
        if len(entry.form.nodes) > _MANY_NODES:
            self.flush("a long routine is compiled once, by itself")
        written = [entry.operands[number].memory for number, _ in entry.form.writes]
        for place in entry.operands:
            if (memory := place.memory).array is not None:
                is_apart = self._device != "cpu" and _library(memory).device(memory.array) == "cpu"
                if is_apart and (memory in written or (memory.layout.shape and not memory.captured)):
                    self._refuse_devices(memory, "cpu")
                self._inputs[memory] = None
        for memory in written:
            if memory.array is not None:
                self._written[memory] = None
                if not memory.constant:
                    self.constants.pop(id(memory.array), None)
        for number in entry.scalars:
            self._numbers[id(number)] = number
        self._entries.append(entry)
        self._work += entry.form.work
        self._singles = self._singles + 1 if entry.form.work == 1 else 0

    def record(self, function: Any, args: tuple, kwargs: dict, vary_integers: bool) -> Any:
        result = super().record(function, args, kwargs, vary_integers)
        if (
            len(self._entries) > MAX_ENTRIES
            or len(self._inputs) > _MAX_ARRAYS
            or len(self._numbers) > _MAX_NUMBERS
        ):
            self.flush("a segment holds no more")
        elif self._singles > _MAX_SINGLES and self._leader is None:
            self.flush("Python is quicker with single elements")
        return result

    def known(self, number: Any) -> Lazy:
        self._known += 1
        return super().known(number)

    def took_single_elements(self) -> bool:
        """Whether hooks on single elements have cost more than kernels can have saved."""
        return self._known > _MAX_SINGLES and self._work < _SINGLE_WORK * self._known

    def check(self, entry: Entry, errors: list[Exception]) -> None:
        flags = [Lazy.whole(self, memory) for memory in entry.made[-len(errors) :]]
        self.append(entry)
        self.flush("an index or a value is checked")
        for flag, error in zip(flags, errors, strict=True):
            if not self.values(flag):
                raise type(error)(*error.args)

    def may_alias(self, first: Memory, second: Memory) -> bool:
        if first is second or first.array is None or second.array is None:
            return first is second
        (low, high), (other_low, other_high) = _span(first), _span(second)
        return low < other_high and other_low < high

    def distance(self, first: Memory, second: Memory) -> int:
        return 0 if first is second else _address(second) - _address(first)

    def is_current(self, memory: Memory) -> bool:
        """Whether its real array holds its values."""
        return memory.array is not None and not any(self.may_alias(memory, other) for other in self._written)

    def is_idle(self) -> bool:
        return not self._entries and not self._expressions

    def is_numpys(self) -> bool:
        return self._leader is None

    def place(self) -> tuple[Library, str]:
        """Where new arrays are made."""
        return self._leader.library if self._leader else NUMPY, self._device

    def real(self, lazy: Lazy) -> Any:
        """The real array or scalar, with its values."""
        if lazy.made is not None and lazy.is_scalar:
            return lazy.made
        memory, layout, offset, steps = self.placed(lazy).place
        if not self.is_current(memory):
            self.flush("a value is needed")
        if memory.array is None:
            raise Error("This array was never computed, since an error came first. Call the function again.")
        if lazy.made is None:
            library = _library(memory)
            made = memory.array
            if steps or not lazy.writable or library.layout(made) != layout:
                made = view_of(library, made, layout, offset, lazy.writable)
            lazy.made = library.scalar(made) if lazy.is_scalar else made
            if memory.constant and not isinstance(lazy.made, np.generic):
                self.constants[id(made)] = made
        return lazy.made

    def values(self, lazy: Lazy) -> np.ndarray:
        real = self.real(lazy)
        return np.asarray(real) if isinstance(real, np.generic) else _library_of(real).download(real)

    def compacted(self, selection: Expression) -> Lazy:
        def on_host(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(on_host, value))
            return self.values(value) if type(value) is Lazy else value

        array, key = on_host(selection.args)
        lazy: Any = self.lift(self.uploaded(array[key]))
        return lazy

    def uploaded(self, host: np.ndarray) -> Any:
        if self._leader is None:
            return host
        return self._leader.library.upload(np.ascontiguousarray(host), self._device).reshape(host.shape)

    def forget_arrays(self) -> None:
        """Code without hooks is about to run, and may change an array's shape or flags."""
        self._lifted.clear()

    def flush(self, reason: str) -> None:
        """Compute everything that is pending and still wanted."""
        if not self._entries:
            return
        self.before_cut()
        entries, inputs = self._entries, list(self._inputs)
        if self._leader is not None and self._leader not in self._inputs:
            inputs.append(self._leader)
        self._entries, self._inputs, self._numbers, self._written = [], {}, {}, {}
        self._singles = 0
        self._definitions.clear()
        self._lifted.clear()
        key, kept, scalars = _described(entries, inputs)
        given = tuple([memory.array for memory in inputs])
        results: Any = MISS
        for trace, runner in self._compiler.segments.get(key, ()) if self._compiler else ():  # noqa: B007
            if (results := runner(given, scalars)) is not MISS:
                break
        else:
            trace, outline = _trace(entries, inputs, kept)
            if self._compiler:
                self._compiler.keep(key, trace, runner := self._compiler.runner(trace, outline))
            else:
                runner = functools.partial(executor.interpret, trace)
            results = runner(tuple([memory.array for memory in inputs]), scalars)
        if results is MISS:
            raise Error("An array was made read-only while it was written. Do that outside the function.")
        for memory, array in zip(kept, results[0], strict=True):
            memory.array = array
        if self.on_segment:
            self.on_segment(trace, reason)


def holds_numbers(array: Any) -> bool:
    """Arrays of text, dates, records and objects are left to NumPy."""
    return not isinstance(array, np.ndarray) or array.dtype.kind in "biufc" or array.dtype in ops.DTYPES


def _library_of(array: Any) -> Library:
    return arrays.library_of(array) or NUMPY


def _library(memory: Memory) -> Library:
    return _library_of(memory.array)


def _address(memory: Memory) -> int:
    return _library(memory).address(memory.array)


def _span(memory: Memory) -> tuple[int, int]:
    address, (low, high) = _address(memory), _extent(memory.layout)
    return address + low, address + high


_extent = functools.lru_cache(1024)(lambda layout: layout.span)


def _described(entries: list[Entry], inputs: list[Memory]) -> tuple[tuple, list[Memory], tuple]:
    """Return a segment's cache key, the new memory that is still wanted, and the scalars."""
    key: list[Any] = []
    for memory in inputs:
        library = _library(memory)
        key += memory.layout, library, library.device(memory.array), memory.captured
    index, kept = {memory: number for number, memory in enumerate(inputs)}, []
    positions, scalars = dict[tuple, int](), list[Any]()
    for form, operands, numbers, made, _ in entries:
        key.append(form)
        for memory, layout, offset, _ in operands:
            key += index[memory], layout, offset
        for number, dtype in zip(numbers, form.scalars, strict=False):
            if (name := _name(number, dtype, len(scalars))) not in positions:
                positions[name] = len(scalars)
                scalars.append(number)
            key.append(positions[name])
        for memory in made:
            index[memory] = len(index)
            if memory.holders() is not None:
                kept.append(memory)
                key.append(("kept", index[memory], memory.layout))
    return tuple(key), kept, tuple(scalars)


def _name(number: Any, dtype: np.dtype, count: int) -> tuple:
    """One float object is passed once. Small integers are shared by chance, which would split the cache."""
    return (id(number), dtype) if type(number) is float else (count,)


def _trace(entries: list[Entry], inputs: list[Memory], kept: list[Memory]) -> tuple[Trace, Outline]:
    state, outline = TraceState(), Outline()
    uses = Counter([*kept, *(place.memory for entry in entries for place in entry.operands)])

    def scalar(number: Any, dtype: np.dtype) -> Any:
        return state.scalar(str(_name(number, dtype, len(state.scalars))), None, dtype)

    token = context.active.set(state)
    try:
        for memory in inputs:
            library = _library(memory)
            if library.layout(memory.array) != memory.layout:  # Its shape was assigned to.
                memory.array = library.view(memory.array, memory.layout, 0)
            memory.storage = state.argument("", memory.label, memory.array, library, memory.captured)
        for entry in entries:
            building.add(entry, scalar)
            outline.add(entry)
            for place in entry.operands:
                uses[place.memory] -= 1
            for memory in (*entry.made, *(place.memory for place in entry.operands)):
                memory.storage = memory.storage if uses[memory] else None
        results = {
            state.add(f"result {number}", "result", memory.layout): memory.storage.value
            for number, memory in enumerate(kept)
        }
        return Trace(state.finished(results), state.inputs, list(results), [], lambda: MISS), outline
    finally:
        context.active.reset(token)
        for memory in (*inputs, *kept):
            memory.storage = None
