"""Which elements of its operands one element of a node is made from."""

import math

from bitforbit.fuse.ir.graph import Fold, Node
from bitforbit.fuse.ir.views import Shape, View
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.indices import Box, Guard, Index

Position = tuple[Index, ...]
Element = tuple[Node, Position]

_ZERO = Index(0)


def operands_at(node: Node, position: Position, box: Box) -> tuple[list[Element], tuple[Guard, ...]]:
    """Return the operands' elements that one element reads, and the guards that choose between them.

    An update whose guards can go either way in the box needs its value, then its base. A fold's trip is the
    box's last variable, and counts only where the guards hold.
    """
    match node.kind:
        case "apply":
            return [(operand, position) for operand in node.operands], ()
        case "gather":  # Its source is read from memory.
            return [(operand, position) for operand in node.operands[1:]], ()
        case "view":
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
    """Test whether the position can lie inside the node. If not, some guard discards the element."""
    return indices.inside(position, node.shape, box) is not None


def _through(view: View, position: Position) -> Position:
    return tuple(
        Index(start) if along is None else position[along].scaled(step, start)
        for start, step, along in view.axes
    )


def _back_through(
    view: View, position: Position, shape: Shape, box: Box
) -> tuple[Position, tuple[Guard, ...] | None]:
    within, conditions = [_ZERO] * len(view.shape), []
    for (start, step, along), covered, index, size in zip(
        view.axes, view.ranges(), position, shape, strict=True
    ):
        low, high = index.bounds(box)
        if high < covered[0] or low > covered[-1]:
            return position, None
        # An element outside the array is never chosen, so the array's own edges need no guard.
        conditions.append((index, covered[0] or None, covered[-1] if covered[-1] < size - 1 else None))
        if along is not None:
            sign = 1 if step > 0 else -1
            within[along] = index.scaled(sign, -sign * start)
            if abs(step) > 1:
                within[along], rest = indices.divide(within[along], abs(step), box)
                conditions.append((rest, 0, 0))
    return tuple(within), indices.guards(conditions, box)


def _reshaped(position: Position, shape: Shape, source: Shape, box: Box) -> Position:
    """Map a position through a reshape, group by group of axes that hold equally many elements."""
    result, new_axes = [_ZERO] * len(source), [axis for axis, size in enumerate(shape) if size > 1]
    old_axes = [axis for axis, size in enumerate(source) if size > 1]
    while new_axes:
        new, old = [new_axes.pop()], [old_axes.pop()]
        while (have := math.prod(shape[i] for i in new)) != (need := math.prod(source[i] for i in old)):
            new.append(new_axes.pop()) if have < need else old.append(old_axes.pop())
        flat = indices.total((position[i], math.prod(shape[i + 1 : new[0] + 1])) for i in new)
        for axis in old[:-1]:
            flat, result[axis] = indices.divide(flat, source[axis], box)
        result[old[-1]] = flat
    return tuple(result)


def _folded(
    source: Node, fold: Fold, position: Position, box: Box
) -> tuple[list[Element], tuple[Guard, ...]]:
    run, lane = position[fold.axis : fold.axis + 2]
    trip = indices.variable(len(box) - 1)
    index = indices.total([(run, fold.lanes * fold.trips), (trip, fold.lanes), (lane, 1)])
    element = (source, (*position[: fold.axis], index, *position[fold.axis + 2 :]))
    return [element], indices.guards([(index, None, source.shape[fold.axis] - 1)], box) or ()
