"""Decides which nodes are materialised and which share a kernel. The rest are inlined where they are used.

Nodes are visited from the results back. By then all of a node's uses are known, and so the cost of inlining
it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Buffer, Node
from bitforbit.fuse.plan import calls, indices, pieces
from bitforbit.fuse.plan.dependencies import Position, exists, operands_at
from bitforbit.fuse.plan.indices import Box
from bitforbit.fuse.plan.pieces import Piece

# Costs count additions. A GPU does about this many while a float64 is written and read back.
_ROUND_TRIP = 128
_LAUNCH = 1 << 22
_CHEAP = 16
_MAX_COST = 4000  # Past this, compilers take more than linear time.
_MAX_COPIES = 1500  # Of one value, as the cost of its copies in one kernel's code.
_MAX_PIECES = 128
_SLACK = 1.3  # A kernel's box may be this much larger than a piece's.


@dataclass(eq=False)
class Group:
    """The pieces of one kernel. A higher phase runs earlier."""

    phase: int
    box: Box  # It holds every piece's box. A fold's trips come last.
    trips: int
    pieces: list[Piece] = field(default_factory=list)
    cost: int = 0


@dataclass(frozen=True)
class Spill:
    """The buffer that a node is materialised in, for later kernels to read."""

    buffer: int
    reason: str


Uses = dict[tuple[Group, Position], None]


class Grouping:
    def __init__(
        self, stage: dict[int, Node], buffers: Sequence[Buffer], temporary: Callable[[Node], int]
    ) -> None:
        self.groups: list[Group] = []
        self.spills: dict[Node, Spill] = {}
        self.calls: dict[Node, int] = {}  # The phase of each node that is a step of its own.
        self.bases: dict[
            Node, Node
        ] = {}  # For an operand that is read from memory, the node that lies there.
        self._buffers, self._temporary = buffers, temporary
        self._in_place = {number for number in stage if buffers[number].role == "argument"}
        self._whole: dict[Node, int] = {}  # The bases, with the earliest phase that reads each.
        self._boxes: list[Box] = []
        self._open: dict[tuple[int, Box, int], Group] = {}
        self._uses: dict[Node, Uses] = defaultdict(dict)

        nodes = graph.in_order(stage.values())
        self._shifted = _read_at_several_shifts(nodes)
        outputs: dict[Node, dict[int, list[Piece]]] = defaultdict(dict)
        for buffer, node in stage.items():
            outputs[node][buffer] = pieces.cut(buffer, node)
        self._merge_boxes([piece.box for cuts in outputs.values() for cut in cuts.values() for piece in cut])
        for node in reversed(nodes):
            if node in self._uses or node in outputs or node in self._whole:
                self._visit(node, outputs.get(node, {}))
        self.groups = [group for group in self.groups if group.pieces]

    def _merge_boxes(self, boxes: list[Box]) -> None:
        """Merge boxes that are nearly the same. They never grow later: guards are simplified in them."""
        smallest: list[int] = []
        for box in sorted(dict.fromkeys(boxes), key=indices.volume, reverse=True):
            for number, other in enumerate(self._boxes):
                points = min(smallest[number], indices.volume(box))
                if len(other) == len(box) and _wastes_little(joined := indices.hull([other, box]), points):
                    self._boxes[number], smallest[number] = joined, points
                    break
            else:
                self._boxes.append(box)
                smallest.append(indices.volume(box))

    def _group(self, piece: Piece, phase: int) -> Group:
        same_rank = (box for box in self._boxes if len(box) == len(piece.box))
        enclosing = (box for box in same_rank if indices.hull([box, piece.box]) == box)
        tight = (box for box in enclosing if _wastes_little(box, indices.volume(piece.box)))
        if (box := None if piece.trips else next(tight, None)) is None:
            box = piece.box
            self._boxes += [] if piece.trips else [box]
        group = self._open.get(key := (phase, box, piece.trips))
        if group is None or group.cost > _MAX_COST // 2 or len(group.pieces) >= _MAX_PIECES:
            trips = (range(piece.trips),) if piece.trips else ()
            group = self._open[key] = Group(phase, box + trips, piece.trips)
            self.groups.append(group)
        return group

    def _place(self, cut: list[Piece], phase: int) -> Uses:
        uses: Uses = {}
        for piece in cut:
            group = self._group(piece, phase)
            group.pieces.append(piece)
            uses[group, piece.position] = None
        return uses

    def _visit(self, node: Node, outputs: dict[int, list[Piece]]) -> None:
        uses = self._uses.pop(node, {})
        main = min(outputs, key=lambda buffer: buffer not in self._in_place, default=None)
        if node.kind in calls.KINDS and main in self._in_place:
            main = None
        for buffer, cut in outputs.items():
            if buffer != main:
                uses |= self._place(cut, 0)
        is_base = node in self._whole and node.kind != "load"
        phase = 1 + max([self._whole[node] if is_base else -1, *(group.phase for group, _ in uses)])
        if node.kind in calls.KINDS:
            self.spills[node] = Spill(self._temporary(node) if main is None else main, calls.KINDS[node.kind])
            self.calls[node] = phase
            for operand in node.operands:
                self._need_whole(operand, phase)
            return
        reads = {key: operands_at(node, key[1], key[0].box) for key in uses if node.kind != "fold"}
        if main is None:
            # An update without guards in this box only forwards its operand, as a view does.
            reason = self._reason(node, [key for key in uses if node.kind != "update" or reads[key][1]])
        else:
            reason = self._output_reason(node, uses, outputs[main], main)
        if is_base or (reason and uses):
            buffer = self._temporary(node) if main is None else main
            self.spills[node] = Spill(buffer, reason or "a product, a scan or an index array reads it")
            wanted = None if is_base else _used_box(node, uses)
            uses = self._place(pieces.cut(buffer, node, wanted) if main is None else outputs[main], phase)
        elif main is not None:
            uses |= self._place(outputs[main], 0)

        for group, position in uses:
            elements, guards = reads.get((group, position)) or operands_at(node, position, group.box)
            group.cost += _cost(node) if node.kind != "update" or guards else 0
            for operand, index in elements:
                if index is position or exists(operand, index, group.box):
                    self._uses[operand][group, index] = None
            if node.kind == "gather":
                self._need_whole(node.operands[0], group.phase)

    def _need_whole(self, operand: Node, phase: int) -> None:
        base = self.bases[operand] = calls.base_of(operand, self._buffers)
        self._whole[base] = max(phase, self._whole.get(base, 0))

    def _output_reason(self, node: Node, uses: Uses, cut: list[Piece], buffer: int) -> str | None:
        """Say why an output should be read back and not recomputed, if it should."""
        own = {(self._group(piece, 0), piece.position) for piece in cut} if uses else set()
        others = [key for key in uses if key not in own]
        if _repeats(node, others) >= 0.5 and (
            buffer in self._in_place or self._inline_cost(node) >= _CHEAP // 2
        ):
            return "it is an output, and is read at other positions" if cut else None
        return self._reason(node, others)

    def _reason(self, node: Node, uses: list[tuple[Group, Position]]) -> str | None:
        if node.kind == "fold":
            return "it is a reduction"
        if node.kind not in ("apply", "update", "gather") or not uses:
            return None
        if any(group.cost > _MAX_COST for group, _ in uses) and self._inline_cost(node, deep=True) > _CHEAP:
            return "the kernel would be too large to compile quickly"
        points = sum(indices.volume(group.box) for group in {group for group, _ in uses})
        if len(uses) == 1 and points < 4 * node.size:
            return None
        cost, repeats = self._inline_cost(node), _repeats(node, uses)
        if (repeats - 1) * cost > _ROUND_TRIP or (len(uses) > 2 and len(uses) * cost > _MAX_COPIES):
            return f"inlining would compute it at {len(uses)} positions, each {cost} operations or more"
        saved = (points - node.size) * cost - node.size * _ROUND_TRIP
        if cost > _CHEAP and points >= 4 * node.size and saved > _LAUNCH and _is_broadcast(uses):
            return f"it is broadcast, and inlining would compute each element {points // node.size:,} times"
        return None

    def _inline_cost(self, node: Node, deep: bool = False) -> int:
        """Estimate the cost of one element, down to nodes that are decided separately, up to a cap."""
        cost, pending, seen = 0, [node], {node}
        while pending and cost <= 2 * _ROUND_TRIP:
            current = pending.pop()
            cost += _cost(current)
            for operand in current.operands:
                if operand not in seen:
                    seen.add(operand)
                    if operand.kind in ("fold", *calls.KINDS) or (not deep and operand in self._shifted):
                        cost += 1
                    else:
                        pending.append(operand)
        return cost


def _wastes_little(box: Box, points: int) -> bool:
    return indices.volume(box) <= _SLACK * points + 64


def _cost(node: Node) -> int:
    return ops.cost(node.value) if node.kind == "apply" else int(node.kind in ("load", "update", "gather"))


def _is_broadcast(uses: list[tuple[Group, Position]]) -> bool:
    """Test whether some use's position ignores one of its kernel's loops."""
    return any(
        len({variable for index in position for variable in index.variables()}) < len(group.box)
        for group, position in uses
    )


def _ranges(node: Node, group: Group, position: Position) -> list[range]:
    pairs = zip(position, node.shape, strict=True)
    return [indices.clipped(index.values(group.box), size) for index, size in pairs]


def _repeats(node: Node, uses: list[tuple[Group, Position]]) -> float:
    """Return how often the average element is used. Edges count little: the interior has its own code."""
    return math.fsum(indices.volume(_ranges(node, *key)) for key in uses) / node.size


def _used_box(node: Node, uses: Uses) -> Box | None:
    boxes = [ranges for key in uses if all(ranges := _ranges(node, *key))]
    return indices.hull(boxes) if boxes else None


def _read_at_several_shifts(nodes: list[Node]) -> set[Node]:
    ways: dict[Node, set[object]] = defaultdict(set)
    for node in nodes:
        for operand in node.operands[node.kind == "update" :]:
            if node.kind != "view" or node.size <= operand.size:
                ways[operand].add(node.value if node.kind in ("view", "update") else None)
    return {node for node, seen in ways.items() if len(seen) > 1}
