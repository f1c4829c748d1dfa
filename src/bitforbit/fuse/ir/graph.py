"""The typed form that both front ends produce: whole arrays, as values that never change.

An assignment makes a new value (`update`). Nothing here promotes types: that is each front end's own rule.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import ops
from bitforbit.fuse.ir.views import Shape, View

_serials = itertools.count()
_PART_BY_PART = ("add", "subtract", "negative", "where")

Step = View | Shape | str  # From an array to one that shares its memory. The strings are "real" and "imag".


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """An array. Its `kind` says what `value` and `operands` are.

    kind      value                 operands
    load      a buffer's number
    scalar    a number's position
    constant  a NumPy scalar
    iota                                            0, 1, 2 and so on
    apply     an operation's name   all of this shape
    view      a View                its source
    reshape                         its source, read in C order
    update    a View                an array, and the value that is assigned to the view
    fold      a Fold                its source
    scan      a Scan                its source
    gather                          its source, and an index of this shape for each axis of the source
    scatter   an operation or None  an array, values, and an index of their shape for each axis of the array
    product                         matrices (..., m, k) and (..., k, n)
    complex                         the real and the imaginary part
    real                            a complex array; and so for imag

    An index that is out of range stands for the last element, so no kernel strays.
    """

    kind: str
    shape: Shape
    dtype: np.dtype
    operands: tuple["Node", ...] = ()
    value: Any = None
    origin: str = ""  # The user's line.
    serial: int = field(default_factory=_serials.__next__)  # Larger than its operands'.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Fold:
    """One level of a reduction. Of each run of `lanes * trips` elements, lane l combines l, l + lanes, ..."""

    operation: str
    axis: int  # It becomes two axes: the run, and the lane.
    lanes: int
    trips: int


@dataclass(frozen=True)
class Scan:
    """The running total along an axis, taken strictly in order."""

    operation: str
    axis: int


@dataclass(frozen=True)
class Buffer:
    """An array in memory. Its role is "argument", "table" (a constant), "result" or "temporary"."""

    name: str
    role: str
    layout: Layout
    table: np.ndarray | None = None


@dataclass(frozen=True)
class Graph:
    buffers: tuple[Buffer, ...]
    scalars: tuple[np.dtype, ...]  # Each int64, uint64 or float64.
    # A stage gives buffers new values, all at once: its loads see memory as the stage before left it.
    stages: tuple[dict[int, Node], ...]
    overlaps: frozenset[tuple[int, int]] = frozenset()  # Arguments that share memory, both ways round.


def load(buffer: int, layout: Layout) -> Node:
    return Node("load", layout.shape, layout.dtype, value=buffer)


def constant(value: Any, dtype: Any) -> Node:
    with np.errstate(all="ignore"):
        return Node("constant", (), np.dtype(dtype), value=np.asarray(value, dtype)[()])


def full(shape: Shape, value: Any, dtype: Any) -> Node:
    return broadcast(constant(value, dtype), shape)


def iota(count: int) -> Node:
    return Node("iota", (count,), np.dtype(np.int64))


def apply(operation: str, *operands: Node) -> Node:
    """An element-wise operation of `ops.TABLE`, on operands that broadcast together."""
    if operands[-1].dtype.kind == "c" and operation in _PART_BY_PART:
        first = operation == "where"
        halves = ([*operands[:first], *map(half, operands[first:])] for half in (real, imag))
        return join(*(apply(operation, *half) for half in halves))
    dtype = ops.result_type(operation, [node.dtype for node in operands])
    shapes = {node.shape for node in operands} - {()} or {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*(node.shape for node in operands))
    return Node("apply", shape, dtype, tuple(broadcast(node, shape) for node in operands), operation)


def cast(node: Node, dtype: Any) -> Node:
    dtype = np.dtype(dtype)
    if dtype == node.dtype:
        return node
    if dtype.kind == "c":
        return join(*(cast(half(node), ops.part_type(dtype)) for half in (real, imag)))
    if node.dtype.kind != "c":
        return Node("apply", node.shape, dtype, (node,), "cast")
    if dtype == ops.BOOL:
        return apply("bitwise_or", cast(real(node), dtype), cast(imag(node), dtype))
    return cast(real(node), dtype)


def join(real_part: Node, imaginary_part: Node) -> Node:
    """Make a complex array of two parts of one type, float32 or float64, that broadcast together."""
    shape = np.broadcast_shapes(real_part.shape, imaginary_part.shape)
    parts = broadcast(real_part, shape), broadcast(imaginary_part, shape)
    return Node("complex", shape, np.dtype(f"c{2 * real_part.dtype.itemsize}"), parts)


def real(node: Node) -> Node:
    return _half(node, "real") if node.dtype.kind == "c" else node


def imag(node: Node) -> Node:
    return _half(node, "imag") if node.dtype.kind == "c" else full(node.shape, 0, node.dtype)


def _half(node: Node, name: str) -> Node:
    if node.kind == "complex":
        return node.operands[name == "imag"]
    return Node(name, node.shape, ops.part_type(node.dtype), (node,))


def view(node: Node, index_map: View) -> Node:
    if node.kind == "view":
        node, index_map = node.operands[0], node.value.then(index_map)
    if index_map.shape == node.shape and index_map == View.whole(node.shape):
        return node
    return Node("view", index_map.shape, node.dtype, (node,), index_map)


def broadcast(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else view(node, View.broadcasting(node.shape, shape))


def part(node: Node, axis: int, indices: range) -> Node:
    return view(node, View.slicing(node.shape, axis, indices))


def reshape(node: Node, shape: Shape) -> Node:
    if node.kind == "reshape":
        node = node.operands[0]
    if shape == node.shape:
        return node
    if not node.size:
        return full(shape, 0, node.dtype)
    return Node("reshape", shape, node.dtype, (node,))


def update(node: Node, index_map: View, value: Node) -> Node:
    """Return `node` with a view of it set to `value`, which has its type and broadcasts to the view."""
    value = broadcast(value, index_map.shape)
    if not value.size:
        return node
    if value.size == node.size:
        return view(value, index_map.inverse(node.shape))
    return Node("update", node.shape, node.dtype, (node, value), index_map)


def through(base: Node, step: Step) -> Node:
    """Read the array that a step leads to."""
    if isinstance(step, str):
        return _half(base, step)
    return view(base, step) if isinstance(step, View) else reshape(base, step)


def assigned(base: Node, step: Step, value: Node) -> Node:
    """Return `base` after the array that a step leads to has been set to `value`."""
    if isinstance(step, str):
        return join(value, imag(base)) if step == "real" else join(real(base), value)
    return update(base, step, value) if isinstance(step, View) else reshape(value, base.shape)


def gather(source: Node, indices: Sequence[Node]) -> Node:
    """Return `source[indices]`, for an int64 index on each of its axes. They broadcast together."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    if not source.size or 0 in shape:
        return full(shape, 0, source.dtype)
    return Node("gather", shape, source.dtype, (source, *(broadcast(index, shape) for index in indices)))


def scatter(node: Node, indices: Sequence[Node], values: Node, operation: str | None = None) -> Node:
    """Return `node` with `values` assigned at `indices`, or combined with what is there, in C order.

    Values that are combined may be of a wider type. Each step is then done in it, and cast back.
    """
    shape = np.broadcast_shapes(values.shape, *(index.shape for index in indices))
    if not node.size or 0 in shape:
        return node
    operands = (node, *(broadcast(operand, shape) for operand in (values, *indices)))
    return Node("scatter", node.shape, node.dtype, operands, operation)


def scan(operation: str, node: Node, axis: int) -> Node:
    return Node("scan", node.shape, node.dtype, (node,), Scan(operation, axis)) if node.size else node


def product(a: Node, b: Node) -> Node:
    """Multiply stacks of matrices of one type, in the order of `core.matmul`. The stacks broadcast."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if len(a.shape + b.shape) > 4 else ()
    shape = (*batch, a.shape[-2], b.shape[-1])
    if 0 in shape or not a.shape[-1]:
        return full(shape, 0, a.dtype)
    if a.dtype.kind == "c":
        (p, q), (r, s) = ((real(node), imag(node)) for node in (a, b))
        return join(
            apply("subtract", product(p, r), product(q, s)), apply("add", product(p, s), product(q, r))
        )
    if ops.kind_of(a.dtype) == "f" and a.dtype.itemsize < 4:
        return cast(product(cast(a, np.float32), cast(b, np.float32)), a.dtype)
    return Node("product", shape, a.dtype, tuple(broadcast(node, batch + node.shape[-2:]) for node in (a, b)))


def concatenate(nodes: Sequence[Node], axis: int) -> Node:
    """Join nodes that agree in type, and in shape on the other axes."""
    first, start = nodes[0], 0
    shape = (*first.shape[:axis], sum(node.shape[axis] for node in nodes), *first.shape[axis + 1 :])
    joined = full(shape, 0, first.dtype)
    for node in nodes:
        joined = update(joined, View.slicing(shape, axis, range(start, start + node.shape[axis])), node)
        start += node.shape[axis]
    return joined


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Return every node that the roots depend on, in topological order."""
    pending = list(roots)
    visited = set(pending)
    while pending:
        for operand in pending.pop().operands:
            if operand not in visited:
                visited.add(operand)
                pending.append(operand)
    return sorted(visited, key=lambda node: node.serial)
