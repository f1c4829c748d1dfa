"""The planner: group, lower, copy what would be overwritten too early, and lay out the temporaries."""

from collections import defaultdict
from dataclasses import dataclass

from bitforbit.core.arrays import Layout
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.ir.graph import Buffer, Graph, Node
from bitforbit.fuse.plan import hazards, indices, loop_order, lowering
from bitforbit.fuse.plan.dependencies import Position
from bitforbit.fuse.plan.fusion import Grouping
from bitforbit.fuse.plan.indices import Box, Index
from bitforbit.fuse.plan.lowering import Draft, Read
from bitforbit.fuse.plan.terms import Access, Kernel, Store, Term, Terms

_ALIGNMENT = 256  # bytes


@dataclass(frozen=True)
class Plan:
    buffers: tuple[Buffer, ...]  # The graph's, then more temporaries.
    kernels: tuple[Kernel, ...]
    reasons: dict[int, str]  # Why a buffer is written and then read back.
    offsets: dict[int, int]  # Of each temporary in the workspace.
    workspace_bytes: int


def plan(graph: Graph) -> Plan:
    planner = _Planner(graph)
    kernels: list[Kernel] = []
    read: set[int] = set()
    for stage in reversed(graph.stages):
        live = {k for k in stage if k in read or graph.buffers[k].role != "temporary"}
        needed = {buffer: node for buffer, node in stage.items() if node.size and buffer in live}
        kernels[:0] = planned = planner.stage(needed)
        read |= {term.value.buffer for kernel in planned for term in kernel.loads}
    offsets, size = _lay_out(kernels, planner.buffers)
    for number in offsets:
        planner.reasons.setdefault(number, "it is needed after an argument that shares memory is written")
    return Plan(tuple(planner.buffers), tuple(kernels), planner.reasons, offsets, size)


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.buffers, self.reasons = graph, list(graph.buffers), dict[int, str]()
        self._in_place = {number for number, buffer in enumerate(graph.buffers) if buffer.role == "argument"}
        # Temporaries lie in memory as the largest argument of their rank does.
        layouts = sorted(
            (graph.buffers[number].layout for number in self._in_place), key=lambda layout: layout.nbytes
        )
        self._orders = {len(layout.shape): layout.order for layout in layouts if 0 not in layout.strides}

    def stage(self, outputs: dict[int, Node]) -> list[Kernel]:
        grouping = Grouping(outputs, self._in_place, self._temporary)
        self.reasons |= {spill.buffer: spill.reason for spill in grouping.spills.values()}
        drafts = hazards.ordered([lowering.lower(group, grouping.spills) for group in grouping.groups])
        clobbered: dict[int, list[tuple[Draft, Read, Box]]] = defaultdict(list)
        for hazard in hazards.clobbered(drafts, self.graph):
            clobbered[hazard[1].buffer].append(hazard)

        copies: dict[tuple[int, ...], list[tuple[int, int, Box]]] = defaultdict(list)
        moved: dict[tuple[Draft, Read], tuple[int, Box]] = {}
        for buffer, reads in clobbered.items():
            for part in hazards.parts_to_copy([covered for *_, covered in reads]):
                copy = self._snapshot(buffer, part)
                copies[tuple(len(side) for side in part if len(side) > 1)].append((copy, buffer, part))
                moved |= {(draft, read): (copy, part) for draft, read, box in reads if _contains(part, box)}
        kernels = [self._copy_kernel(shape, parts) for shape, parts in copies.items()]
        kernels += [self._addressed(draft, moved) for draft in drafts]
        return [loop_order.reordered(kernel) for kernel in kernels if kernel.stores]

    def _temporary(self, node: Node) -> int:
        order = None if node.kind == "fold" else self._orders.get(len(node.shape))
        name = f"the value from {node.origin}" if node.origin else "a value"
        self.buffers.append(Buffer(name, "temporary", Layout.dense(node.dtype, node.shape, order)))
        return len(self.buffers) - 1

    def _snapshot(self, buffer: int, part: Box) -> int:
        source, number = self.buffers[buffer], len(self.buffers)
        layout = Layout.dense(source.layout.dtype, [len(side) for side in part], source.layout.order)
        self.buffers.append(Buffer(f"a copy from {source.name}", "temporary", layout))
        self.reasons[number] = "it is updated in place, and its old values are read at other positions"
        return number

    def _access(self, buffer: int, position: Position) -> Access:
        return Access(buffer, indices.total(zip(position, self.buffers[buffer].layout.strides, strict=True)))

    def _copy_kernel(self, shape: tuple[int, ...], parts: list[tuple[int, int, Box]]) -> Kernel:
        terms, stores = Terms(), []
        for copy, source, part in parts:
            numbers = iter(range(len(shape)))
            position = tuple(indices.variable(next(numbers)) if len(side) > 1 else Index(0) for side in part)
            origin = tuple(i.scaled(1, side.start) for i, side in zip(position, part, strict=True))
            value = terms.make("load", self.buffers[source].layout.dtype, self._access(source, origin))
            stores.append(Store(self._access(copy, position), value, terms.true))
        return Kernel(tuple(map(range, shape)), tuple(stores))

    def _addressed(self, draft: Draft, moved: dict[tuple[Draft, Read], tuple[int, Box]]) -> Kernel:
        terms = Terms()

        def leaf(term: Term) -> Term:
            if term.kind != "load":
                return terms.make(term.kind, term.dtype, term.value)
            buffer, position, _ = term.value
            if (draft, term.value) in moved:
                buffer, part = moved[draft, term.value]
                position = tuple(i.scaled(1, -side.start) for i, side in zip(position, part, strict=True))
            guards = indices.inside(position, self.buffers[buffer].layout.shape, draft.box)
            if guards is None:
                return terms.constant(0, term.dtype)
            return terms.make("load", term.dtype, self._access(buffer, position)._replace(guards=guards))

        stores = tuple(
            Store(self._access(piece.buffer, piece.position), value, when, piece.combine)
            for piece, value, when in draft.writes
        )
        return Kernel(draft.box, Kernel(draft.box, stores).with_leaves(leaf, terms)).over(draft.box)


def _contains(outer: Box, inner: Box) -> bool:
    return indices.hull([outer, inner]) == outer


def _lay_out(kernels: list[Kernel], buffers: list[Buffer]) -> tuple[dict[int, int], int]:
    """Allocate the temporaries in one workspace, first fit, freeing each after its last use."""
    last = {buffer: number for number, kernel in enumerate(kernels) for buffer in kernel.buffers}
    offsets, live, size = dict[int, int](), dict[int, range](), 0
    for number, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if buffers[buffer].role == "temporary" and buffer not in offsets:
                start, length = 0, ceil_div(buffers[buffer].layout.nbytes, _ALIGNMENT) * _ALIGNMENT
                for other in sorted(live.values(), key=lambda span: span.start):
                    start = other.stop if other.start < start + length else start
                offsets[buffer], live[buffer] = start, range(start, start + length)
                size = max(size, start + length)
        live = {buffer: extent for buffer, extent in live.items() if last[buffer] > number}
    return offsets, size
