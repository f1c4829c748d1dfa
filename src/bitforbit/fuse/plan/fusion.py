"""Which nodes are written to memory, and which share a kernel. Everything else is computed where it is used.

Nodes are visited from the results back. By then each knows every position that it is wanted at, and so
what inlining it would cost.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.plan import indices, pieces
from bitforbit.fuse.plan.dependencies import Position, exists, needs
from bitforbit.fuse.plan.indices import Box
from bitforbit.fuse.plan.pieces import Piece

# Costs count additions. A GPU does about this many while a float64 is written and read back.
_ROUND_TRIP = 128
_LAUNCH = 1 << 22
_CHEAP = 16
_LARGEST_KERNEL = 4000  # Past this, compilers take more than linear time.
_MAX_COPIES = 1500  # Of one value, as the cost of its copies in one kernel's code.
_MAX_PIECES = 128
_SLACK = 1.3  # A kernel's box may be this much larger than a piece's.


@dataclass(eq=False)
class Group:
    """The pieces of one kernel. A higher phase runs earlier."""

    phase: int
    box: Box  # It holds every piece's. A fold's turns come last.
    turns: int
    pieces: list[Piece] = field(default_factory=list)
    cost: int = 0


@dataclass(frozen=True)
class Home:
    """Where a node is written, for later kernels to read."""

    buffer: int
    reason: str


Wanted = dict[tuple[Group, Position], None]


class Grouping:
    def __init__(self, stage: dict[int, Node], in_place: set[int], temporary: Callable[[Node], int]) -> None:
        self.groups: list[Group] = []
        self.homes: dict[Node, Home] = {}
        self._in_place, self._temporary = in_place, temporary
        self._boxes: list[Box] = []
        self._open: dict[tuple[int, Box, int], Group] = {}
        self._wanted: dict[Node, Wanted] = defaultdict(dict)

        nodes = graph.in_order(stage.values())
        self._shifted = _read_at_several_shifts(nodes)
        outputs: dict[Node, dict[int, list[Piece]]] = defaultdict(dict)
        for buffer, node in stage.items():
            outputs[node][buffer] = pieces.cut(buffer, node)
        self._gather([piece.box for each in outputs.values() for cut in each.values() for piece in cut])
        for node in reversed(nodes):
            if node in self._wanted or node in outputs:
                self._visit(node, outputs.get(node, {}))
        self.groups = [group for group in self.groups if group.pieces]

    def _gather(self, boxes: list[Box]) -> None:
        """Boxes that are nearly the same become one. It never grows later: guards are settled against it."""
        smallest: list[int] = []
        for box in sorted(dict.fromkeys(boxes), key=indices.volume, reverse=True):
            for number, other in enumerate(self._boxes):
                least = min(smallest[number], indices.volume(box))
                if len(other) == len(box) and _snug(joined := indices.hull([other, box]), least):
                    self._boxes[number], smallest[number] = joined, least
                    break
            else:
                self._boxes.append(box)
                smallest.append(indices.volume(box))

    def _group(self, piece: Piece, phase: int) -> Group:
        fitting = (
            box
            for box in self._boxes
            if len(box) == len(piece.box)
            and indices.hull([box, piece.box]) == box
            and _snug(box, indices.volume(piece.box))
        )
        if (box := None if piece.turns else next(fitting, None)) is None:
            box = piece.box
            self._boxes += [] if piece.turns else [box]
        group = self._open.get(key := (phase, box, piece.turns))
        if group is None or group.cost > _LARGEST_KERNEL // 2 or len(group.pieces) >= _MAX_PIECES:
            turns = (range(piece.turns),) if piece.turns else ()
            group = self._open[key] = Group(phase, box + turns, piece.turns)
            self.groups.append(group)
        return group

    def _place(self, cut: list[Piece], phase: int) -> Wanted:
        wanted: Wanted = {}
        for piece in cut:
            group = self._group(piece, phase)
            group.pieces.append(piece)
            wanted[group, piece.position] = None
        return wanted

    def _visit(self, node: Node, outputs: dict[int, list[Piece]]) -> None:
        wanted = self._wanted.pop(node, {})
        own = min(outputs, key=lambda buffer: buffer not in self._in_place, default=None)
        for buffer, cut in outputs.items():
            if buffer != own:
                wanted |= self._place(cut, 0)
        found = {key: needs(node, key[1], key[0].box) for key in wanted if node.kind != "fold"}
        if own is None:
            # An update that the box settles only passes the question on, as a view does.
            reason = self._reason(node, [key for key in wanted if node.kind != "update" or found[key][1]])
        else:
            reason = self._output_reason(node, wanted, outputs[own], own)
        if reason and wanted:
            buffer = self._temporary(node) if own is None else own
            self.homes[node] = Home(buffer, reason)
            cut = pieces.cut(buffer, node, _reach(node, wanted)) if own is None else outputs[own]
            wanted = self._place(cut, 1 + max(group.phase for group, _ in wanted))
        elif own is not None:
            wanted |= self._place(outputs[own], 0)

        for group, position in wanted:
            elements, guards = found.get((group, position)) or needs(node, position, group.box)
            group.cost += _cost(node) if node.kind != "update" or guards else 0
            for operand, at in elements:
                if at is position or exists(operand, at, group.box):
                    self._wanted[operand][group, at] = None

    def _output_reason(self, node: Node, wanted: Wanted, cut: list[Piece], buffer: int) -> str | None:
        """An output is written anyway, so other kernels may as well read it."""
        own = {(self._group(piece, 0), piece.position) for piece in cut} if wanted else set()
        others = [key for key in wanted if key not in own]
        if _repeats(node, others) >= 0.5 and (buffer in self._in_place or self._cone(node) >= _CHEAP // 2):
            return "it is an output, and is read at other positions" if cut else None
        return self._reason(node, others)

    def _reason(self, node: Node, wanted: list[tuple[Group, Position]]) -> str | None:
        if node.kind == "fold":
            return "it is a reduction"
        if node.kind not in ("apply", "update") or not wanted:
            return None
        if any(group.cost > _LARGEST_KERNEL for group, _ in wanted) and self._cone(node, whole=True) > _CHEAP:
            return "the kernel would be too large to compile quickly"
        points = sum(indices.volume(group.box) for group in {group for group, _ in wanted})
        if len(wanted) == 1 and points < 4 * node.size:
            return None
        cost, repeats = self._cone(node), _repeats(node, wanted)
        if (repeats - 1) * cost > _ROUND_TRIP or (len(wanted) > 2 and len(wanted) * cost > _MAX_COPIES):
            return f"inlining would compute it at {len(wanted)} positions, each {cost} operations or more"
        saved = (points - node.size) * cost - node.size * _ROUND_TRIP
        if cost > _CHEAP and points >= 4 * node.size and saved > _LAUNCH and _broadcast(wanted):
            return f"it is broadcast, and inlining would compute each element {points // node.size:,} times"
        return None

    def _cone(self, node: Node, whole: bool = False) -> int:
        """The cost of one element, down to nodes that are judged on their own. It stops once it is high."""
        cost, pending, seen = 0, [node], {node}
        while pending and cost <= 2 * _ROUND_TRIP:
            each = pending.pop()
            cost += _cost(each)
            for operand in each.operands:
                if operand not in seen:
                    seen.add(operand)
                    if operand.kind == "fold" or (not whole and operand in self._shifted):
                        cost += 1
                    else:
                        pending.append(operand)
        return cost


def _snug(box: Box, points: int) -> bool:
    return indices.volume(box) <= _SLACK * points + 64


def _cost(node: Node) -> int:
    return ops.cost(node.value) if node.kind == "apply" else int(node.kind in ("load", "update"))


def _broadcast(wanted: list[tuple[Group, Position]]) -> bool:
    """Some loop leaves the position as it is, and the position is no mere edge of the node."""
    return any(
        len({variable for index in position for variable in index.variables()}) < len(group.box)
        for group, position in wanted
    )


def _ranges(node: Node, group: Group, position: Position) -> list[range]:
    pairs = zip(position, node.shape, strict=True)
    return [indices.clipped(index.values(group.box), size) for index, size in pairs]


def _repeats(node: Node, wanted: list[tuple[Group, Position]]) -> float:
    """How often the average element is wanted. An edge counts for little: the inside has its own code."""
    return math.fsum(indices.volume(_ranges(node, *key)) for key in wanted) / node.size


def _reach(node: Node, wanted: Wanted) -> Box | None:
    boxes = [ranges for key in wanted if all(ranges := _ranges(node, *key))]
    return indices.hull(boxes) if boxes else None


def _read_at_several_shifts(nodes: list[Node]) -> set[Node]:
    ways: dict[Node, set[object]] = defaultdict(set)
    for node in nodes:
        for operand in node.operands[node.kind == "update" :]:
            if node.kind != "window" or node.size <= operand.size:
                ways[operand].add(node.value if node.kind in ("window", "update") else None)
    return {node for node, seen in ways.items() if len(seen) > 1}
