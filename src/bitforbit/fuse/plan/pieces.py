"""The parts of a buffer that a new value changes, cut so that loops over them suit the assignments."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.dependencies import Position
from bitforbit.fuse.plan.indices import Box, Index

_LONGEST_PERIOD = 4
_LOOKED_AT = 4096  # nodes


@dataclass(frozen=True, eq=False)
class Piece:
    """Elements of a buffer, and the node that they are set from. Each axis longer than one is a loop."""

    buffer: int
    node: Node
    ranges: tuple[range, ...]

    @cached_property
    def box(self) -> Box:
        """In the buffer's own coordinates, so that pieces of different buffers line up."""
        loops = [each for each in self.ranges if len(each) > 1]
        return tuple(range(each[0] // each.step, each[-1] // each.step + 1) for each in loops)

    @cached_property
    def position(self) -> Position:
        numbers = itertools.count()
        return tuple(
            Index(each[0] % each.step, ((next(numbers), each.step),)) if len(each) > 1 else Index(each[0])
            for each in self.ranges
        )

    @property
    def turns(self) -> int:
        return self.node.value.turns if self.node.kind == "fold" else 0

    @property
    def combine(self) -> str | None:
        return self.node.value.operation if self.node.kind == "fold" else None


def cut(buffer: int, node: Node, wanted: Box | None = None) -> list[Piece]:
    """The pieces that give a buffer a node's value, or just its `wanted` part."""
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
    choices = [_choices(whole, [each[axis] for each in regions]) for axis, whole in enumerate(box)]
    while math.prod(map(len, choices)) > max(16, 4 * len(regions)):
        axis = max(range(len(box)), key=lambda axis: len(choices[axis]))
        choices[axis] = [box[axis]]
    pieces = [Piece(buffer, node, ranges) for ranges in itertools.product(*choices)]
    return [each for each in pieces if not kept or any(indices.may_meet(each.ranges, r) for r in assigned)]


def _assignments_under(node: Node) -> list[list[range]]:
    """The regions of the updates that the node reads element for element."""
    found, pending, seen = list[list[range]](), [node], {node}
    while pending and len(seen) < _LOOKED_AT + 2 * len(found):
        each = pending.pop()
        if each.kind == "update":
            found.append(each.value.ranges())
        below = {"update": each.operands[:1], "apply": each.operands}.get(each.kind, ())
        pending += [operand for operand in below if operand not in seen]
        seen.update(below)
    return found


def _choices(whole: range, regions: list[range]) -> list[range]:
    """An axis that is assigned index by index is written out, and a strided one split by remainder.

    Otherwise each point would compute every assignment's value and keep one.
    """
    if 3 * len({each[0] for each in regions if len(each) == 1}) >= len(whole):
        return [range(index, index + 1) for index in whole]
    period = math.lcm(*(each.step for each in regions if len(each) > 1))
    if period > _LONGEST_PERIOD:
        return [whole]
    return [whole[offset::period] for offset in range(min(period, len(whole)))]
