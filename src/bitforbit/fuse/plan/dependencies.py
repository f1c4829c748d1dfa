"""Which elements of its operands one element of a node is made from."""

import math

from bitforbit.fuse.ir.graph import Fold, Node
from bitforbit.fuse.ir.views import Shape, Window
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.indices import Box, Guard, Index

Position = tuple[Index, ...]
Element = tuple[Node, Position]

_ZERO = Index(0)


def needs(node: Node, position: Position, box: Box) -> tuple[list[Element], tuple[Guard, ...]]:
    """The elements, and guards that choose between them.

    An update that the box does not settle needs its value, for where the guards hold, and then its base.
    A fold's turn is the box's last variable, and counts where the guards hold.
    """
    match node.kind:
        case "apply":
            return [(operand, position) for operand in node.operands], ()
        case "window":
            return [(node.operands[0], _through(node.value, position))], ()
        case "reshape":
            return [(node.operands[0], _reshaped(position, node.shape, node.operands[0].shape, box))], ()
        case "update":
            base, value = node.operands
            within, guards = _back_through(node.value, position, node.shape, box)
            if guards is None:
                return [(base, position)], ()
            return [(value, within), *([(base, position)] if guards else [])], guards
        case "fold":
            return _folded(node.operands[0], node.value, position, box)
    return [], ()


def exists(node: Node, position: Position, box: Box) -> bool:
    """False if the position is outside the node all over the box, so that some guard discards it."""
    return indices.inside(position, node.shape, box) is not None


def _through(window: Window, position: Position) -> Position:
    return tuple(
        Index(start) if along is None else position[along].scaled(step, start)
        for start, step, along in window.axes
    )


def _back_through(
    window: Window, position: Position, shape: Shape, box: Box
) -> tuple[Position, tuple[Guard, ...] | None]:
    within, wanted = [_ZERO] * len(window.shape), []
    for (start, step, along), covered, index, size in zip(
        window.axes, window.ranges(), position, shape, strict=True
    ):
        least, most = index.bounds(box)
        if most < covered[0] or least > covered[-1]:
            return position, None
        # An element outside the array is never chosen, so the array's own edges need no guard.
        wanted.append((index, covered[0] or None, covered[-1] if covered[-1] < size - 1 else None))
        if along is not None:
            sign = 1 if step > 0 else -1
            within[along] = index.scaled(sign, -sign * start)
            if abs(step) > 1:
                within[along], rest = indices.divide(within[along], abs(step), box)
                wanted.append((rest, 0, 0))
    return tuple(within), indices.guards(wanted, box)


def _reshaped(position: Position, shape: Shape, source: Shape, box: Box) -> Position:
    """Runs of axes that hold equally many elements on both sides are independent of each other."""
    found, ours = [_ZERO] * len(source), [axis for axis, size in enumerate(shape) if size > 1]
    theirs = [axis for axis, size in enumerate(source) if size > 1]
    while ours:
        mine, its = [ours.pop()], [theirs.pop()]
        while (have := math.prod(shape[i] for i in mine)) != (need := math.prod(source[i] for i in its)):
            mine.append(ours.pop()) if have < need else its.append(theirs.pop())
        flat = indices.total((position[i], math.prod(shape[i + 1 : mine[0] + 1])) for i in mine)
        for axis in its[:-1]:
            flat, found[axis] = indices.divide(flat, source[axis], box)
        found[its[-1]] = flat
    return tuple(found)


def _folded(
    source: Node, fold: Fold, position: Position, box: Box
) -> tuple[list[Element], tuple[Guard, ...]]:
    run, lane = position[fold.axis : fold.axis + 2]
    turn = indices.variable(len(box) - 1)
    index = indices.total([(run, fold.lanes * fold.turns), (turn, fold.lanes), (lane, 1)])
    element = (source, (*position[: fold.axis], index, *position[fold.axis + 2 :]))
    return [element], indices.guards([(index, None, source.shape[fold.axis] - 1)], box) or ()
