"""The sequential planner: one statement after another, in place, in time linear in the graph.

It fuses within an expression, and no further. In return nothing that it compiles depends on a length or an
index, so it serves long loops, and calls whose shapes keep changing.
"""

import math
from collections import Counter, defaultdict

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph, reductions
from bitforbit.fuse.ir.graph import Graph, Node
from bitforbit.fuse.ir.views import Axis, Shape, View
from bitforbit.fuse.plan import statements, values
from bitforbit.fuse.plan.statements import Product, Statement
from bitforbit.fuse.plan.values import WORKSPACE, Block, Value

_MAX_TERMS, _MAX_STRIDES = 96, 256  # Of a statement. A launch takes 500 words.
_CHEAP = 4  # additions
_MAX_READERS = 16  # Of a block that is written. More are moved away, so that no write checks many.
_LINE = 64  # bytes


class Sequence:
    def __init__(self, whole: Graph) -> None:
        self.steps: list[Statement | Product] = []
        self.workspace_bytes = 0
        self._graph = whole
        self._free: dict[int, list[int]] = defaultdict(list)  # Starts, by size.
        self._idle: list[Block] = []  # Blocks to free after this node, unless it reads them.
        self._values: dict[Node, Value] = {}
        self._uses: Counter[Node] = Counter()
        self._homes: dict[Node, Value] = {}  # Products that are results, and so need no copy.
        self._blocks = {k: Block(k) for k, buffer in enumerate(whole.buffers) if buffer.role != "temporary"}
        self._shared = {first for first, _ in whole.overlaps}
        stages, last_read = [], dict[int, int]()
        for number, stage in reversed(list(enumerate(whole.stages))):
            outputs = {
                k: node for k, node in stage.items() if node.size and (k in self._blocks or k in last_read)
            }
            stages.append((number, outputs, nodes := graph.in_order(outputs.values())))
            last_read |= {
                node.value: number for node in nodes if node.kind == "load" and node.value not in last_read
            }
        for number, outputs, nodes in reversed(stages):
            for buffer in sorted(outputs.keys() - self._blocks.keys()):
                self._blocks[buffer] = self._allocate(whole.buffers[buffer].layout.nbytes)
                self._blocks[buffer].readers[buffer] = None  # It is kept for later stages.
            self._stage(outputs, nodes)
            for node in nodes:
                if node.kind == "load" and last_read[node.value] == number:
                    self._blocks[node.value].readers.pop(node.value, None)
                    self._idle.append(self._blocks[node.value])

    def _stage(self, outputs: dict[int, Node], nodes: list[Node]) -> None:
        self._uses = Counter([*outputs.values(), *(each for node in nodes for each in set(node.operands))])
        for number in [*(node.value for node in nodes if node.kind == "load"), *outputs]:
            self._blocks[number].writable = number in outputs and number not in self._shared
        for number, node in outputs.items():
            made, buffer = node.operands[0] if node.kind == "reshape" else node, self._graph.buffers[number]
            if (
                made.kind == "product"
                and buffer.role == "result"
                and buffer.layout == Layout.dense(node.dtype, node.shape)
            ):
                self._homes[made] = values.load(self._blocks[number], Layout.dense(made.dtype, made.shape))
        # Loads are of memory as the stage found it, so they must be known before anything is written.
        for node in sorted(nodes, key=lambda node: node.kind != "load"):
            operands = set(node.operands)
            self._uses.subtract(operands)
            value = self._value(node)
            if value.operands and self._uses[node] > 1:
                value = self._stored(value, node.shape)
            self._hold(node, value)
            self._release(operands)
        for node in outputs.values() if not self._shared.isdisjoint(outputs) else ():
            self._hold(node, self._stored(self._values[node], node.shape))
        for number, node in outputs.items():
            self._uses[node] -= 1
            self._write(
                node.shape, values.load(self._blocks[number], self._graph.buffers[number].layout), node
            )
            self._release({node})

    def _value(self, node: Node) -> Value:
        operands = node.operands
        match node.kind:
            case "apply":
                self._shorten(node, operands)
                return values.apply(node.value, node.dtype, [self._values[each] for each in operands])
            case "view":
                value = self._values[operands[0]]
                if value.cost > _CHEAP and node.size > operands[0].size:
                    value = self._in_memory(operands[0])
                return values.viewed(value, node.value)
            case "constant":
                return values.constant(node.value)
            case "update":
                base = self._changeable(operands[0], node.value)
                self._write(node.value.shape, values.viewed(base, node.value), operands[1])
                return base
            case "load":
                return values.load(self._blocks[node.value], self._graph.buffers[node.value].layout)
            case "scalar":
                return values.scalar(node.value, node.dtype)
            case "iota":
                return values.iota(node.size)
            case "reshape":
                old, value = operands[0].shape, self._values[operands[0]]
                reshaped = values.reshaped(value, old, node.shape)
                return reshaped or values.reshaped(self._stored(value, old, True), old, node.shape)  # type: ignore[return-value]
            case "gather":
                self._shorten(node, operands[1:])
                source = self._in_memory(operands[0])
                return values.gather(source, operands[0].shape, [self._values[each] for each in operands[1:]])
            case "scatter":
                return self._scatter(node)
        result = self._homes.pop(node, None) or self._new(node.dtype, node.shape)
        if node.kind == "product":
            matrices = [result, *map(self._in_memory, operands)]
            self.steps.append(statements.product(matrices, [each.shape for each in (node, *operands)]))
        elif node.kind == "scan":
            source, scan = self._values[operands[0]], node.value
            self.steps.append(statements.scan(node.shape, result, source, scan.operation, scan.axis))
        else:
            self._fold(node, result)
        return result

    def _shorten(self, node: Node, operands: tuple[Node, ...]) -> None:
        """Store operands until an expression of them is short enough to compile quickly, and to launch."""
        most = min(_MAX_TERMS, 2 * _MAX_STRIDES // (len(operands[0].shape) + 3))
        while sum([self._values[each].terms for each in operands]) > max(most, len(operands)):
            self._in_memory(max(operands, key=lambda each: self._values[each].terms))

    def _fold(self, node: Node, result: Value) -> None:
        """The last run may be short, and so may its last trip. Each is a statement, so none has a guard."""
        fold, source = node.value, self._values[node.operands[0]]
        axis, lanes, span = fold.axis, fold.lanes, fold.lanes * fold.trips
        runs, rest = divmod(node.operands[0].shape[axis], span)
        (trips, longer), last = divmod(rest, lanes), range(runs, node.shape[axis])

        def part(some_runs: range, count: int, first: int, trips: int) -> tuple[Shape, Value, Value]:
            shape = (*node.shape[:axis], len(some_runs), count, *node.shape[axis + 2 :], trips)
            axes = [Axis(some_runs.start * (i == axis), 1, i) for i in range(len(node.shape))]
            value = values.spread(source, axis, some_runs.start * span + first, (span, 1, lanes))
            return shape, values.viewed(result, View.of(shape, axes)), value

        if runs:
            self.steps.append(
                statements.statement(*part(range(runs), lanes, 0, fold.trips), "fold", fold.operation)
            )
        if rest:
            shape, totals, value = part(last, lanes, 0, trips or 1)
            value = value if trips else values.constant(reductions.identity(fold.operation, node.dtype))
            self.steps.append(statements.statement(shape, totals, value, "fold", fold.operation))
        if longer:
            shape, totals, value = part(last, longer, trips * lanes, 1)
            self.steps.append(
                statements.statement(shape, totals, values.apply(fold.operation, node.dtype, [totals, value]))
            )

    def _scatter(self, node: Node) -> Value:
        array, *operands = node.operands
        base = self._changeable(array, View.whole(node.shape))
        self._shorten(node, tuple(operands))
        self._evacuate(base, node.shape)
        for each in operands:
            if any(read.block is base.block for read in self._values[each].reads):
                self._hold(each, self._stored(self._values[each], each.shape))
        value, *indices = (self._values[each] for each in operands)
        target = values.gather(base, node.shape, indices)
        self.steps.append(statements.statement(operands[0].shape, target, value, "scatter", node.value))
        return base

    def _changeable(self, node: Node, view: View) -> Value:
        """Return memory with a node's value, of which a view may be written: its own, or else a copy."""
        value = self._values[node]
        if value.kind == "load" and value.block.writable and not self._uses[node]:
            repeats = any(size > 1 and not step for size, step in zip(node.shape, value.strides, strict=True))
            if (
                not repeats
                and sum(each.size for each in self._spoiled(values.viewed(value, view), view.shape))
                <= node.size
            ):
                return value
        return self._stored(value, node.shape)

    def _spoiled(self, target: Value, shape: Shape) -> list[Node]:
        """Return the nodes that are needed later, and read what is about to be written."""
        waiting = [node for node in target.block.readers if self._uses[node]]
        if len(waiting) > _MAX_READERS:
            return waiting
        return [
            node
            for node in waiting
            if any(values.may_overlap(read, node.shape, target, shape) for read in self._values[node].reads)
        ]

    def _evacuate(self, target: Value, shape: Shape) -> None:
        for node in self._spoiled(target, shape):
            self._hold(node, self._stored(self._values[node], node.shape))

    def _write(self, shape: Shape, target: Value, node: Node) -> None:
        if values.is_same(self._values[node], target):
            return
        self._evacuate(target, shape)
        value = self._values[node]
        # A point may read the very element that it then writes.
        others = (read for read in value.reads if not values.is_same(read, target))
        if math.prod(shape) > 1 and any(values.may_overlap(read, shape, target, shape) for read in others):
            value = self._stored(value, shape)
        self.steps.append(statements.statement(shape, target, value))

    def _in_memory(self, node: Node) -> Value:
        if self._values[node].kind != "load":
            self._hold(node, self._stored(self._values[node], node.shape))
        return self._values[node]

    def _stored(self, value: Value, shape: Shape, c_order: bool = False) -> Value:
        """Compute a value into new memory, which lies as its fullest operand does."""
        order = None
        if len(shape) > 1 and not c_order:
            loads = (read.strides for read in value.reads if read.kind == "load")
            full = next((steps for steps in loads if steps.count(0) == shape.count(1)), None)
            order = Layout(value.dtype, shape, full).order if full else None
        result = self._new(value.dtype, shape, order)
        if 0 not in shape:
            self.steps.append(statements.statement(shape, result, value))
        return result

    def _new(self, dtype: object, shape: Shape, order: list[int] | None = None) -> Value:
        layout = Layout.dense(dtype, shape, order)
        return values.load(self._allocate(layout.nbytes), layout)

    def _allocate(self, nbytes: int) -> Block:
        """Sizes are rounded up by at most a quarter, so that arrays of changing length share memory."""
        unit = max(_LINE, 1 << max(nbytes.bit_length() - 3, 0))
        size = max(unit, -(-nbytes // unit) * unit)
        if not self._free[size]:
            self._free[size].append(self.workspace_bytes)
            self.workspace_bytes += size
        self._idle.append(block := Block(WORKSPACE, self._free[size].pop(), size, True))
        return block

    def _hold(self, node: Node, value: Value) -> None:
        if node in self._values:
            self._drop(node)
        self._values[node] = value
        for read in value.reads:
            read.block.readers[node] = None

    def _drop(self, node: Node) -> None:
        for read in self._values.pop(node).reads:
            read.block.readers.pop(node, None)
            self._idle.append(read.block)

    def _release(self, nodes: set[Node]) -> None:
        for node in sorted(nodes, key=lambda node: node.serial):
            if not self._uses[node]:
                self._drop(node)
        for block in self._idle:
            if block.nbytes and not block.readers:
                self._free[block.nbytes].append(block.start)
                block.nbytes = 0
        self._idle.clear()
