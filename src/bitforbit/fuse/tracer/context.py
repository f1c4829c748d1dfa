"""The state of one trace: its buffers, its pending writes and its guards."""

import contextvars
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from bitforbit.core.arrays import Layout, Library
from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Buffer, Graph, Node
from bitforbit.fuse.tracer.guard_code import GuardCode

MAX_OPERATIONS = 1_000_000
MAX_INPUTS = 2_000  # Arrays, and numbers that reach a kernel. Together they fit one launch's parameters.
_OVERLAP_WORK = 100_000

active: contextvars.ContextVar["TraceState | None"] = contextvars.ContextVar("trace", default=None)


class Storage:
    """Memory that arrays are views of. `buffer` is set for an argument's."""

    def __init__(
        self, state: "TraceState", value: Node, strides: tuple[int, ...], buffer: int | None = None
    ) -> None:
        self.state, self.value, self.strides, self.buffer = state, value, strides, buffer
        state.storages[self] = None


@dataclass
class Input:
    """An array from outside. `name` is its variable in the guard function."""

    name: str
    buffer: int
    library: Library
    device: str
    address: int
    captured: bool  # It came from a global or a closure.
    storage: Storage
    written: bool = False


class TraceState:
    def __init__(self) -> None:
        self.guard, self.buffers, self.inputs = GuardCode(), list[Buffer](), list[Input]()
        self.storages: weakref.WeakKeyDictionary[Storage, None] = weakref.WeakKeyDictionary()
        self.scalars: dict[str, Node] = {}  # By their variables in the guard function.
        self.numbers: list[Any] = []  # The scalars themselves.
        self.pinned: dict[str, None] = {}  # Lines at which a number's value was needed.
        self.checks: list[tuple[Node, Exception]] = []
        self.error: Error | None = None
        self._stages: list[dict[int, Node]] = []
        self._pending: dict[int, Storage] = {}
        self._written: set[int] = set()
        self._overlaps: set[tuple[int, int]] = set()
        self._tables: dict[tuple, Node] = {}
        self._operations = 0

    def count(self) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            fail(
                f"The function takes over {MAX_OPERATIONS:,} operations. Fuse one step, and loop outside it."
            )

    def add(self, name: str, role: str, layout: Layout, table: np.ndarray | None = None) -> int:
        self.buffers.append(Buffer(name, role, layout, table))
        return len(self.buffers) - 1

    def argument(self, name: str, label: str, array: Any, library: Library, captured: bool) -> Storage:
        layout, device, address = layout_of(library, array), library.device(array), library.address(array)
        check_type(layout.dtype, label)
        self._check_inputs()
        buffer = self.add(label, "argument", layout)
        storage = Storage(self, graph.load(buffer, layout), layout.strides, buffer)
        for other in self.inputs:
            theirs = self.buffers[other.buffer].layout
            if other.device != device or not address:
                continue
            if (other.address, theirs) == (address, layout):
                storage = other.storage
                break
            if share_memory(layout, address, theirs, other.address) and other.storage.buffer == other.buffer:
                self._overlaps |= {(buffer, other.buffer), (other.buffer, buffer)}
        self.inputs.append(
            Input(name, buffer, library, device, address, captured, storage, storage.buffer in self._written)
        )
        self._flush_overlapping()
        return storage

    def scalar(self, name: str, number: Any, dtype: np.dtype) -> Node:
        if name not in self.scalars:
            self._check_inputs()
            self.scalars[name] = Node("scalar", (), dtype, value=len(self.scalars))
            self.numbers.append(number)
        return self.scalars[name]

    def _check_inputs(self) -> None:
        if len(self.inputs) + len(self.scalars) >= MAX_INPUTS:
            fail(f"The function takes over {MAX_INPUTS:,} arrays and numbers. Put the numbers in an array.")

    def table(self, array: np.ndarray) -> Node:
        """Return the node of an array that the function made from constants."""
        check_type(array.dtype, "An array")
        if array.size <= 1:
            return graph.full(array.shape, array.reshape(-1)[0] if array.size else 0, array.dtype)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._tables:
            kept = np.frombuffer(key[2], array.dtype).reshape(array.shape)
            layout = Layout.dense(array.dtype, array.shape)
            self._tables[key] = graph.load(self.add("a constant", "table", layout, kept), layout)
        return self._tables[key]

    def overlap(self, first: int | None, second: int | None) -> bool:
        return (first, second) in self._overlaps

    def is_constant(self, buffer: int) -> bool:
        return self.buffers[buffer].role == "table"

    def contents(self, buffer: int) -> np.ndarray:
        if (table := self.buffers[buffer].table) is None:
            fail("This needs an array's values, which are not known here. Do it outside the function.")
        return table

    def write(self, storage: Storage, value: Node) -> None:
        storage.value = value
        if storage.buffer is not None:
            self._pending[storage.buffer] = storage
            for argument in () if storage.buffer in self._written else self.inputs:
                argument.written |= argument.storage is storage
            self._written.add(storage.buffer)
            self._flush_overlapping()

    def _flush_overlapping(self) -> None:
        """End the stage if an overlapping argument was written: the others see that only through memory."""
        if not any(first in self._pending for first, _ in self._overlaps):
            return
        for storage in list(self.storages):
            node = storage.value
            unsaved = node.kind != "load" or self.buffers[node.value].role == "argument"
            if storage.buffer is None and unsaved:
                buffer = self.add("a value", "temporary", Layout.dense(node.dtype, node.shape))
                self._pending[buffer] = storage
        self._stages.append({buffer: storage.value for buffer, storage in self._pending.items()})
        for buffer, storage in self._pending.items():
            storage.value = graph.load(buffer, self.buffers[buffer].layout)
        self._pending = {}

    def finished(self, results: dict[int, Node]) -> Graph:
        last = {buffer: storage.value for buffer, storage in self._pending.items()} | results
        scalars = tuple(node.dtype for node in self.scalars.values())
        return Graph(tuple(self.buffers), scalars, (*self._stages, last), frozenset(self._overlaps))


def current() -> TraceState:
    if (state := active.get()) is None:
        raise Error("This value was made while a function was traced, and has no data. Return it instead.")
    return state


def fail(message: str) -> NoReturn:
    """Raise an `Error`. The trace fails even if the function catches it, since it may then branch wrongly."""
    error = Error(message)
    if (state := active.get()) is not None and state.error is None:
        state.error = error
    raise error


def require(ok: Node, error: Exception) -> None:
    """Have `error` raised, before the operation changes anything, unless this single bool is true."""
    current().checks.append((ok, error))


def bare(dtype: np.dtype) -> np.dtype:
    """Drop a type's metadata. Equality ignores it, so our caches would hand it on to other arrays."""
    return np.dtype(dtype.type) if dtype.metadata is not None and dtype in ops.DTYPES else dtype


def layout_of(library: Library, array: Any) -> Layout:
    layout = library.layout(array)
    return layout if layout.dtype.metadata is None else layout._replace(dtype=bare(layout.dtype))


def check_type(dtype: np.dtype, what: str) -> None:
    if dtype not in ops.DTYPES:
        fail(
            f"{what} is of type {dtype}. Use bool, integers or floats of up to 64 bits, in native byte order."
        )


def share_memory(first: Layout, first_at: int, second: Layout, second_at: int) -> bool:
    (low, high), (other_low, other_high) = first.span, second.span
    if first_at + high <= second_at + other_low or second_at + other_high <= first_at + low:
        return False
    try:
        return bool(np.shares_memory(first.ghost(first_at), second.ghost(second_at), max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
