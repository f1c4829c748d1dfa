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
    dtype = ops.result_type(operation, [node.dtype for node in operands])
    shapes = {node.shape for node in operands} - {()} or {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*(node.shape for node in operands))
    return Node("apply", shape, dtype, tuple(broadcast(node, shape) for node in operands), operation)


def cast(node: Node, dtype: Any) -> Node:
    dtype = np.dtype(dtype)
    return node if dtype == node.dtype else Node("apply", node.shape, dtype, (node,), "cast")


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
