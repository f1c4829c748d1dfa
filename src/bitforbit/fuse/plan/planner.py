"""The planner: group, lower, copy what would be overwritten too early, and lay out the temporaries."""

from collections import defaultdict
from dataclasses import dataclass

from bitforbit.core.arrays import Layout
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.ir.graph import Buffer, Graph, Node, in_order
from bitforbit.fuse.ir.ops import INDEX
from bitforbit.fuse.plan import calls, hazards, indices, loop_order, lowering, rows, statements, sweeps
from bitforbit.fuse.plan.dependencies import Position
from bitforbit.fuse.plan.fusion import Grouping
from bitforbit.fuse.plan.indices import Box, Index
from bitforbit.fuse.plan.lowering import Draft, Read
from bitforbit.fuse.plan.parts import as_real
from bitforbit.fuse.plan.sequential import Sequence
from bitforbit.fuse.plan.statements import Product, Statement
from bitforbit.fuse.plan.terms import Access, Kernel, Store, Term, Terms
from bitforbit.fuse.plan.values import Value

_ALIGNMENT = 256  # bytes
_FEW_NODES = 300  # These compile quickly, whatever they are.
_MANY_NODES = 3000  # These take seconds to fuse, even if few kernels come of them.
_MANY_STEPS = 200  # As many kernels would take seconds to compile.
# How often the average routine must run for a graph to count as a loop. Fusion pays more on large arrays.
_TURNS, _TURNS_IF_LARGE, _LARGE = 16, 48, 1 << 17

Step = Kernel | Statement | Product | sweeps.Pass
Moved = dict[tuple[Draft, Read], tuple[int, Box]]  # The copy that a read goes to, and the part that it holds.


@dataclass(frozen=True)
class Plan:
    buffers: tuple[Buffer, ...]  # The graph's, then more temporaries.
    steps: tuple[Step, ...]
    reasons: dict[int, str]  # Why a buffer is written and then read back.
    offsets: dict[int, int]  # Of each temporary in the workspace.
    workspace_bytes: int
    row_runs: tuple[rows.Run, ...] = ()

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]


def plan(graph: Graph, general: bool = False, for_gpu: bool = False) -> Plan:
    """Plan a graph. With `general`, or for a long loop, its code depends on no length and no index."""
    graph = as_real(graph)
    if for_gpu and not general and (passes := sweeps.passes(graph, buffers := list(graph.buffers))):
        steps: list[Step] = [*passes]
        offsets, size = _lay_out(steps, buffers, ())
        reasons = dict.fromkeys(offsets, "the registers hold no more sweeps")
        return Plan(tuple(buffers), tuple(steps), reasons, offsets, size)
    nodes = [] if general else in_order(node for stage in graph.stages for node in stage.values())
    general = general or _scatters_few(nodes)
    if general or len(nodes) > _FEW_NODES:
        sequence = Sequence(graph)
        if general or _is_loop(sequence.steps, len(nodes)):
            return Plan(graph.buffers, tuple(sequence.steps), {}, {}, sequence.workspace_bytes)
    return _fused(graph)


def _scatters_few(nodes: list[Node]) -> bool:
    """A fused plan scatters into a copy. Test whether copying would outweigh all the arithmetic."""
    copied = sum(node.size for node in nodes if node.kind == "scatter")
    return copied > max(_LARGE, sum(node.size for node in nodes if node.kind == "apply"))


def _is_loop(steps: list[Statement | Product], nodes: int) -> bool:
    own = [step for step in steps if isinstance(step, Statement)]
    large = sum(map(statements.points, own)) > _LARGE * len(own)
    if (
        large
        and nodes <= _MANY_NODES
        and len({(step.routine, *step.numbers) for step in own}) * _TURNS <= len(own)
    ):
        return False  # Its turns repeat exactly, so their fused kernels do too.
    turns = _TURNS_IF_LARGE if large else _TURNS // 2 if len(steps) > _MANY_STEPS else _TURNS
    return len(steps) >= turns * max(1, len({step.routine for step in own}))


def _fused(graph: Graph) -> Plan:
    planner = _Planner(graph)
    steps: list[Step] = []
    read: set[int] = set()
    for stage in reversed(graph.stages):
        live = {k for k in stage if k in read or graph.buffers[k].role != "temporary"}
        needed = {buffer: node for buffer, node in stage.items() if node.size and buffer in live}
        steps[:0] = planned = planner.stage(needed)
        read |= {buffer for step in planned for buffer in step.buffers}
    temporaries = {number for number, buffer in enumerate(planner.buffers) if buffer.role == "temporary"}
    row_runs = () if graph.overlaps else tuple(rows.runs(steps, temporaries))
    offsets, size = _lay_out(steps, planner.buffers, row_runs)
    for number in offsets:
        planner.reasons.setdefault(number, "it is needed after an argument that shares memory is written")
    return Plan(tuple(planner.buffers), tuple(steps), planner.reasons, offsets, size, row_runs)


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.buffers, self.reasons = graph, list(graph.buffers), dict[int, str]()
        # Temporaries lie in memory as the largest argument of their rank does.
        arguments = (buffer.layout for buffer in graph.buffers if buffer.role == "argument")
        layouts = sorted(arguments, key=lambda layout: layout.nbytes)
        self._orders = {len(layout.shape): layout.order for layout in layouts if 0 not in layout.strides}

    def stage(self, outputs: dict[int, Node]) -> list[Step]:
        grouping = Grouping(outputs, self.buffers, self._temporary)
        self.reasons |= {spill.buffer: spill.reason for spill in grouping.spills.values()}
        drafts = [lowering.lower(group, grouping) for group in grouping.groups]
        drafts = hazards.ordered(drafts + [lowering.call(node, grouping) for node in grouping.calls])
        clobbered: dict[int, list[tuple[Draft, Read, Box]]] = defaultdict(list)
        for hazard in hazards.clobbered(drafts, self.graph):
            clobbered[hazard[1].buffer].append(hazard)

        copies: dict[tuple[int, ...], list[tuple[int, int, Box]]] = defaultdict(list)
        moved: Moved = {}
        for buffer, reads in clobbered.items():
            for part in hazards.parts_to_copy([covered for *_, covered in reads]):
                copy = self._snapshot(buffer, part)
                copies[tuple(len(side) for side in part if len(side) > 1)].append((copy, buffer, part))
                moved |= {(draft, read): (copy, part) for draft, read, box in reads if _contains(part, box)}
        steps: list[Step] = [loop_order.reordered(self._copy_kernel(*copy)) for copy in copies.items()]
        for draft in drafts:
            if draft.call:
                pairs = zip(draft.call.operands, draft.reads, strict=True)
                operands = [self._in_memory(operand, draft, read, moved, grouping) for operand, read in pairs]
                buffer = draft.writes[0].piece.buffer
                steps += calls.steps(
                    draft.call, calls.placed(draft.call, draft.call, buffer, self.buffers), operands
                )
            elif (kernel := self._addressed(draft, moved, grouping)).stores:
                steps.append(loop_order.reordered(kernel))
        return steps

    def _in_memory(self, operand: Node, draft: Draft, read: Read, moved: Moved, grouping: Grouping) -> Value:
        buffer = moved[draft, read][0] if (draft, read) in moved else read.buffer
        return calls.placed(operand, grouping.bases[operand], buffer, self.buffers)

    def _temporary(self, node: Node) -> int:
        order = None if node.kind in ("fold", "product") else self._orders.get(len(node.shape))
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

    def _addressed(self, draft: Draft, moved: Moved, grouping: Grouping) -> Kernel:
        terms = Terms()

        def leaf(term: Term, *operands: Term) -> Term:
            if term.kind == "gather":
                read, source = term.value
                place = self._in_memory(source, draft, read, moved, grouping)
                return _gather(terms, place, source.shape, operands)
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


def _gather(terms: Terms, source: Value, shape: tuple[int, ...], position: tuple[Term, ...]) -> Term:
    offset = terms.constant(source.offset, INDEX)
    for index, size, stride in zip(position, shape, source.strides, strict=True):
        part = terms.apply(
            "offset", INDEX, [index, terms.constant(size - 1, INDEX), terms.constant(stride, INDEX)]
        )
        offset = terms.apply("add", INDEX, [offset, part])
    return terms.make("gather", source.dtype, Access(source.block.source, Index(0)), offset)


def _contains(outer: Box, inner: Box) -> bool:
    return indices.hull([outer, inner]) == outer


def _lay_out(
    steps: list[Step], buffers: list[Buffer], row_runs: tuple[rows.Run, ...]
) -> tuple[dict[int, int], int]:
    """Allocate the temporaries in one workspace, first fit, freeing each after its last use."""
    together = {number: run.steps[-1] for run in row_runs for number in run.steps}  # These overlap in time.
    last = {
        buffer: together.get(number, number) for number, step in enumerate(steps) for buffer in step.buffers
    }
    offsets, live, size = dict[int, int](), dict[int, range](), 0
    for number, step in enumerate(steps):
        for buffer in step.buffers:
            if buffers[buffer].role == "temporary" and buffer not in offsets:
                start, length = 0, ceil_div(buffers[buffer].layout.nbytes, _ALIGNMENT) * _ALIGNMENT
                for other in sorted(live.values(), key=lambda span: span.start):
                    start = other.stop if other.start < start + length else start
                offsets[buffer], live[buffer] = start, range(start, start + length)
                size = max(size, start + length)
        live = {buffer: extent for buffer, extent in live.items() if last[buffer] > number}
    return offsets, size
