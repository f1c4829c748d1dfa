"""Splits the changed part of a buffer into pieces, each of which one loop nest can write efficiently."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.dependencies import Position
from bitforbit.fuse.plan.indices import Box, Index

_MAX_PERIOD = 4
_MAX_VISITED = 4096  # nodes


@dataclass(frozen=True, eq=False)
class Piece:
    """Elements of a buffer, and the node that they are set from. Each axis longer than one is a loop."""

    buffer: int
    node: Node
    ranges: tuple[range, ...]

    @cached_property
    def box(self) -> Box:
        """In the buffer's own coordinates, so that pieces of different buffers line up."""
        loops = [side for side in self.ranges if len(side) > 1]
        return tuple(range(loop[0] // loop.step, loop[-1] // loop.step + 1) for loop in loops)

    @cached_property
    def position(self) -> Position:
        numbers = itertools.count()
        return tuple(
            Index(side[0] % side.step, ((next(numbers), side.step),)) if len(side) > 1 else Index(side[0])
            for side in self.ranges
        )

    @property
    def trips(self) -> int:
        return self.node.value.trips if self.node.kind == "fold" else 0

    @property
    def combine(self) -> str | None:
        return self.node.value.operation if self.node.kind == "fold" else None


def cut(buffer: int, node: Node, wanted: Box | None = None) -> list[Piece]:
    """Return the pieces that give a buffer a node's value, or just its `wanted` part."""
    assigned, base = [], node
    while base.kind == "update":
        assigned.append(base.value.ranges())
        base = base.operands[0]
    kept = base.kind == "load" and base.value == buffer
    if not node.size or (kept and not assigned):
        return []
    if kept and len(assigned) == 1:
        return [Piece(buffer, node, tuple(assigned[0]))]
    box = indices.hull(assigned) if kept else wanted or tuple(map(range, node.shape))
    regions = _assignments_under(node)
    choices = [_split_axis(whole, [region[axis] for region in regions]) for axis, whole in enumerate(box)]
    while math.prod(map(len, choices)) > max(16, 4 * len(regions)):
        axis = max(range(len(box)), key=lambda axis: len(choices[axis]))
        choices[axis] = [box[axis]]
    pieces = [Piece(buffer, node, ranges) for ranges in itertools.product(*choices)]
    return [piece for piece in pieces if not kept or any(indices.may_meet(piece.ranges, r) for r in assigned)]


def _assignments_under(node: Node) -> list[list[range]]:
    """The regions of the updates that the node reads element for element."""
    regions, pending, seen = list[list[range]](), [node], {node}
    while pending and len(seen) < _MAX_VISITED + 2 * len(regions):
        current = pending.pop()
        if current.kind == "update":
            regions.append(current.value.ranges())
        below = {"update": current.operands[:1], "apply": current.operands}.get(current.kind, ())
        pending += [operand for operand in below if operand not in seen]
        seen.update(below)
    return regions


def _split_axis(whole: range, regions: list[range]) -> list[range]:
    """Unroll an axis that is assigned index by index, and split a strided one by remainder.

    Otherwise each point would compute every assignment's value and keep one.
    """
    if 3 * len({region[0] for region in regions if len(region) == 1}) >= len(whole):
        return [range(index, index + 1) for index in whole]
    period = math.lcm(*(region.step for region in regions if len(region) > 1))
    if period > _MAX_PERIOD:
        return [whole]
    return [whole[offset::period] for offset in range(min(period, len(whole)))]
