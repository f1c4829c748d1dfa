"""Tensors while a graph is lowered. They have eager's strides, which decide if a reshape is a view."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import Shape, View
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.scalar import Scalar

Number = int | float | Scalar


@dataclass(eq=False)
class Tensor:
    """A traced array without NumPy's operators, whose promotion rules differ from PyTorch's."""

    array: Traced
    has_layout: bool = True  # False for a new result that has yet to be laid out like its operands.
    number: Number | None = None  # What prim::NumToTensor made it from.

    @staticmethod
    def of(node: Node, order: Sequence[int] | None = None) -> "Tensor":
        """Make a new tensor. `order` lists the axes from the slowest in memory to the fastest."""
        return Tensor(Traced.of(node, Layout.dense(node.dtype, node.shape, order).strides), order is not None)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def node(self) -> Node:
        return self.array.node

    def view(self, view: View) -> "Tensor":
        return Tensor(self.array.viewed(view))


Operand = Tensor | Number


def order_like(shape: Shape, operands: Sequence[Tensor]) -> list[int]:
    """Return eager's axis order for a result. For each pair of axes, the first operand with both decides."""
    aligned = [
        [0] * (len(shape) - len(operand.shape))
        + [abs(step) * (size > 1) for size, step in zip(operand.shape, operand.array.strides, strict=True)]
        for operand in operands
        if len(operand.shape) <= len(shape)
    ]
    order = list(range(len(shape)))[::-1]
    for start in range(1, len(order)):
        moving = start
        for other in range(start - 1, -1, -1):
            pairs = ((strides[order[other]], strides[order[moving]]) for strides in aligned)
            difference = next((a - b for a, b in pairs if a and b and a != b), 0)
            if difference < 0:
                break
            if difference > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order[::-1]
