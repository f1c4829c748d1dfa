"""PyTorch's rules for the type of a result, and for the type that it is computed in."""

import functools
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.torchscript.nodes import DTYPE_NAMED, DTYPE_NUMBERED
from bitforbit.fuse.torchscript.tensors import Number, Operand, Tensor
from bitforbit.fuse.tracer.scalar import node_of

BOOL, BYTE, LONG, FLOAT, DOUBLE = (DTYPE_NAMED[name] for name in ("Bool", "Byte", "Long", "Float", "Double"))
HALVES = DTYPE_NAMED["Half"], DTYPE_NAMED["BFloat16"]


def category(dtype: np.dtype) -> int:
    """0 for bool, 1 for integers and 2 for floats."""
    return 0 if dtype == BOOL else 1 if dtype.kind in "iu" else 2


def is_float(dtype: np.dtype) -> bool:
    return category(dtype) == 2


def numbered(number: int) -> np.dtype:
    if number not in DTYPE_NUMBERED:
        raise Error(f"element type {number} is not supported. Use {', '.join(DTYPE_NAMED)}.")
    return DTYPE_NUMBERED[number]


def promote(one: np.dtype, other: np.dtype) -> np.dtype:
    if one == other or category(one) != category(other):
        return max(one, other, key=category)
    if is_float(one):
        return max(FLOAT, one, other, key=lambda dtype: dtype.itemsize)
    return np.promote_types(one, other)


def exact_type(number: Number) -> np.dtype:
    return BOOL if isinstance(number, bool) else LONG if isinstance(number, int) else DOUBLE


def result_type(*operands: Operand) -> np.dtype:
    """Promote as PyTorch does: tensors outrank 0-dim tensors, and those numbers, within a category."""
    ranks: list[list[np.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Tensor):
            ranks[0 if operand.shape else 1].append(operand.dtype)
        else:
            ranks[2].append(FLOAT if is_float(exact_type(operand)) else exact_type(operand))
    return max((functools.reduce(promote, rank) for rank in ranks if rank), key=category)


def float_type(*operands: Operand) -> np.dtype:
    dtype = result_type(*operands)
    return dtype if is_float(dtype) else FLOAT


def opmath(dtype: np.dtype) -> np.dtype:
    return FLOAT if dtype in HALVES else dtype


def convert(node: Node, dtype: np.dtype) -> Node:
    """Cast through the same intermediate types as PyTorch, which round twice and let negative floats wrap."""
    if node.dtype != dtype and dtype in HALVES:
        node = graph.cast(node, FLOAT)
    elif dtype == BYTE and is_float(node.dtype):
        node = graph.cast(node, LONG)
    return graph.cast(node, dtype)


def node_as(operand: Operand, dtype: np.dtype) -> Node:
    if isinstance(operand, Tensor):
        return convert(operand.node, dtype)
    return convert(node_of(operand, exact_type(operand)), dtype)


def widened(operand: Operand, dtype: np.dtype) -> Node:
    """Convert an operand to the type that `dtype` is computed in. A number is never rounded to a half."""
    if isinstance(operand, Tensor):
        return graph.cast(node_as(operand, dtype), opmath(dtype))
    return node_as(operand, opmath(dtype))


def rounded(node: Node, dtype: np.dtype) -> Tensor:
    return Tensor.of(convert(node, dtype))


def do(operation: str, *operands: Node | float) -> Node:
    """`graph.apply`, with plain numbers taking the type of the last node."""
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    shapes: Any = [node.shape for node in nodes]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(shape) for shape in shapes if shape)
        raise Error(f"shapes {listed} do not broadcast. Check the sizes of the arguments.") from None
    dtype = nodes[-1].dtype
    return graph.apply(
        operation,
        *(operand if isinstance(operand, Node) else graph.constant(operand, dtype) for operand in operands),
    )


def expanded(node: Node, shape: tuple[int, ...]) -> Node:
    fits = all(size in (1, wanted) for size, wanted in zip(node.shape[::-1], shape[::-1], strict=False))
    if not fits or len(node.shape) > len(shape):
        raise Error(f"shape {node.shape} does not broadcast to {shape}. Check the sizes of the arguments.")
    return graph.broadcast(node, shape)


def write(target: Tensor, node: Node) -> Tensor:
    """Change a tensor in place."""
    if category(node.dtype) > category(target.dtype):
        raise Error(f"a {node.dtype} result cannot be written into {target.dtype}. Convert the tensor first.")
    array = target.array
    if not array.writable or any(
        size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)
    ):
        raise Error(
            "the tensor is read-only or expanded, and cannot be changed in place. Pass or make a copy."
        )
    array.assign(expanded(convert(node, target.dtype), target.shape))
    target.number = None
    return target
