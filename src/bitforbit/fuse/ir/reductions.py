"""Reductions, in a tree that the reduced lengths alone decide.

Axes are reduced one by one, from the first. Up to 32 elements are combined in order. More are spread over
lanes, each of which combines up to 32, and the lanes' results are reduced in the same way. Neighbouring
lanes read neighbouring elements, which suits vectors and warps alike.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.ir import graph, ops, source_lines
from bitforbit.fuse.ir.graph import Fold, Node

_MAX_TRIPS, _FEW_LANES, _LANES = 32, 8, 32
_UNROLLED = 8  # This many need no loop, and so fuse with what follows.


def identity(operation: str, dtype: np.dtype) -> Any:
    kind = ops.kind_of(dtype)
    if operation in ("add", "multiply"):
        return dtype.type(operation == "multiply")
    if kind == "b":
        return np.bool_(operation == "minimum")
    low, high = (-np.inf, np.inf) if kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(high if operation == "minimum" else low)


def scan_start(operation: str, dtype: np.dtype) -> Any:
    """Return what leaves a scan's first element as it is. Adding 0.0 would change -0.0."""
    return dtype.type(-0.0) if operation == "add" else identity(operation, dtype)


def reduce(operation: str, node: Node, axes: Iterable[int]) -> Node:
    """Reduce with add, multiply, minimum or maximum. The reduced axes stay, at size 1."""
    axes = sorted(axes)
    if node.dtype.kind == "c" and operation == "add":
        return graph.join(reduce("add", graph.real(node), axes), reduce("add", graph.imag(node), axes))
    start = graph.constant(identity(operation, node.dtype), node.dtype)
    if not node.size:
        return graph.broadcast(start, tuple(1 if i in axes else size for i, size in enumerate(node.shape)))
    for axis in axes:
        before, after = node.shape[:axis], node.shape[axis + 1 :]
        while (count := node.shape[axis]) > _UNROLLED:
            lanes = 1 if count <= _MAX_TRIPS else _FEW_LANES if count <= _MAX_TRIPS * _FEW_LANES else _LANES
            fold = Fold(operation, axis, lanes, min(_MAX_TRIPS, ceil_div(count, lanes)))
            runs = ceil_div(count, lanes * fold.trips)
            node = Node(
                "fold", (*before, runs, lanes, *after), node.dtype, (node,), fold, source_lines.line()
            )
            node = graph.reshape(node, (*before, runs * lanes, *after))
        total = start
        for index in range(count):
            total = graph.apply(operation, total, graph.part(node, axis, range(index, index + 1)))
        node = total
    return node
