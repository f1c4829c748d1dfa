"""Tensors while a graph is lowered. They have eager's strides, which decide if a reshape is a view."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import Shape, Window
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.scalar import Scalar

Number = int | float | Scalar


@dataclass(eq=False)
class Tensor:
    """A stand-in array without NumPy's operators, whose rules of promotion are not PyTorch's."""

    array: Traced
    settled: bool = True  # If not, it is a new result that has yet to be laid out like its operands.
    number: Number | None = None  # What prim::NumToTensor made it from.

    @staticmethod
    def of(node: Node, order: Sequence[int] | None = None) -> "Tensor":
        """`order` lists the axes from the slowest in memory to the fastest."""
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

    def window(self, seen: Window) -> "Tensor":
        return Tensor(self.array.seen(seen))


Operand = Tensor | Number


def order_like(shape: Shape, operands: Sequence[Tensor]) -> list[int]:
    """Eager's order for a result: for each pair of axes, the first operand that goes along both decides."""
    aligned = [
        [0] * (len(shape) - len(each.shape))
        + [abs(step) * (size > 1) for size, step in zip(each.shape, each.array.strides, strict=True)]
        for each in operands
        if len(each.shape) <= len(shape)
    ]
    order = list(range(len(shape)))[::-1]
    for start in range(1, len(order)):
        moving = start
        for other in range(start - 1, -1, -1):
            pairs = ((strides[order[other]], strides[order[moving]]) for strides in aligned)
            verdict = next((a - b for a, b in pairs if a and b and a != b), 0)
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order[::-1]
