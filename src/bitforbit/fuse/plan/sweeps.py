"""Plans many sweeps of a stencil over a large grid as a few passes, which keep their sweeps in registers.

Every array is laid over the middle of one grid, so that an operand is another array at a small shift. A pass
goes down the grid row by row, and each array is computed some rows behind those that it reads.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Buffer, Graph, Node
from bitforbit.fuse.ir.views import Shape, View

MIN_POINTS, MIN_SIDE = 1 << 20, 256  # A smaller grid stays in the cache.
_MAX_MARGIN, _MAX_SHIFT = 16, 2
_MIN_DEPTH, _MAX_DEPTH = 4, 8  # How far a pass reaches. Shallower sweeps do as well inlined.
_MAX_KEPT_BYTES = 128  # Of earlier rows, for one column.
_MAX_COST = 160


class Read(NamedTuple):
    """An array, so many rows and columns further on. A node without axes is the same everywhere."""

    node: Node
    down: int = 0
    right: int = 0


class Window:
    """What a pass knows of each array: how many rows it `lags`, and how many earlier rows are `kept`."""

    def __init__(self) -> None:
        self.lags, self.kept = dict[Node, int](), Counter[Node]()
        self.reaches: dict[Node, int] = {}  # How far away the elements in memory are that it depends on.
        self.cost = self.kept_bytes = 0

    def add(self, node: Node, operands: list[Read]) -> None:
        arrays = [read for read in operands if read.node.shape]
        self.lags[node] = lag = max((self.lags.setdefault(n, 0) + down for n, down, _ in arrays), default=0)
        reaches = (self.reaches.get(n, 0) + max(abs(down), abs(right)) for n, down, right in arrays)
        self.reaches[node] = max(reaches, default=0)
        self.cost += ops.cost(node.value) if node.kind == "apply" else 1
        for source, down, _ in arrays:
            more = max(0, lag - down - self.lags[source] - self.kept[source])
            self.kept[source] += more
            self.kept_bytes += more * max(source.dtype.itemsize, 4)


@dataclass(frozen=True, eq=False)
class Pass:
    grid: Shape
    operands: dict[Node, list[Read]]  # Of each array that it computes, in order.
    loads: dict[Node, int]
    stores: dict[int, Read]
    layouts: dict[int, Layout]

    @property
    def buffers(self) -> list[int]:
        return list(self.layouts)

    def origin(self, shape: Shape) -> Shape:
        return _origin(self.grid, shape)


class _UnsuitableError(Exception):
    pass


def passes(whole: Graph, buffers: list[Buffer]) -> list[Pass] | None:
    """Return a graph's passes and add their temporaries to `buffers`, or None if it is no such stencil."""
    if len(whole.stages) != 1 or whole.overlaps or not (outputs := whole.stages[0]):
        return None
    grid = max((node.shape for node in outputs.values()), key=sum)
    if len(grid) != 2 or grid[0] * grid[1] < MIN_POINTS or min(grid) < MIN_SIDE:
        return None
    try:
        operands = dict(_arrays(graph.in_order(outputs.values()), grid, buffers))
        results = {k: _read(node, node.shape, View.whole(node.shape), grid) for k, node in outputs.items()}
        return list(_cut(operands, results, grid, buffers))
    except _UnsuitableError:
        return None


def _origin(grid: Shape, shape: Shape) -> Shape:
    if len(shape) != 2 or any(abs(side - size) > _MAX_MARGIN for side, size in zip(grid, shape, strict=True)):
        raise _UnsuitableError
    return tuple((side - size) // 2 for side, size in zip(grid, shape, strict=True))


def _arrays(nodes: list[Node], grid: Shape, buffers: list[Buffer]) -> Iterator[tuple[Node, list[Read]]]:
    for node in nodes:
        if node.kind == "view" or (not node.shape and node.kind in ("constant", "scalar")):
            continue
        if node.kind == "apply" and not node.shape:
            if any(operand.kind not in ("constant", "scalar", "apply") for operand in node.operands):
                raise _UnsuitableError
            continue
        _origin(grid, node.shape)
        whole = View.whole(node.shape)
        if node.kind in ("apply", "update"):
            places = [whole, node.value] if node.kind == "update" else [whole] * len(node.operands)
            pairs = zip(node.operands, places, strict=True)
            yield node, [_read(operand, node.shape, place, grid) for operand, place in pairs]
        elif node.kind != "load" or buffers[node.value].layout.strides[1] != node.dtype.itemsize:
            raise _UnsuitableError


def _read(operand: Node, shape: Shape, place: View, grid: Shape) -> Read:
    """Say where the operand is that goes to a `place` in an array of this shape."""
    source, view = (operand.operands[0], operand.value) if operand.kind == "view" else (operand, None)
    if any(axis.step not in (0, 1) for axis in place.axes):
        raise _UnsuitableError
    if not source.shape:
        return Read(source)
    origins, axes = (
        (_origin(grid, source.shape), _origin(grid, shape)),
        (view or View.whole(source.shape)).axes,
    )
    shifts = [
        axis.start + at - own.start - here
        for axis, own, at, here in zip(axes, place.axes, *origins, strict=True)
    ]
    if [axis[1:] for axis in axes] != [axis[1:] for axis in place.axes] or max(map(abs, shifts)) > _MAX_SHIFT:
        raise _UnsuitableError
    return Read(source, *shifts)


def _cut(
    operands: dict[Node, list[Read]], results: dict[int, Read], grid: Shape, buffers: list[Buffer]
) -> Iterator[Pass]:
    """The last pass stores all results, so that every other may read the arguments as they were."""
    nodes, placed, start = list(operands), dict[Node, int](), 0
    last_use = {read.node: number for number, node in enumerate(nodes) for read in operands[node]}
    last_use |= {read.node: len(nodes) for read in results.values()}
    if any(read.node not in operands or read[1:] != (0, 0) for read in results.values()):
        raise _UnsuitableError
    if any(buffers[k].layout.strides[1] != read.node.dtype.itemsize for k, read in results.items()):
        raise _UnsuitableError
    ending = Counter(last_use[node] for node in nodes)
    while start < len(nodes):
        window, live, ends = Window(), 0, list[tuple[int, int]]()
        for number in range(start, len(nodes)):
            window.add(node := nodes[number], operands[node])
            if (
                window.reaches[node] > _MAX_DEPTH
                or window.kept_bytes > _MAX_KEPT_BYTES
                or window.cost > _MAX_COST
            ):
                break
            live += 1 - ending[number]
            ends.append((live, number + 1))
        if ends and ends[-1][1] == len(nodes):
            reads_result = any(node.kind == "load" and node.value in results for node in window.lags)
            ends = ends[: len(ends) * 3 // 5] if reads_result else ends[-1:]
        # Of the later places, end at the one where the fewest arrays are still needed.
        stop = min(ends[len(ends) * 2 // 3 :], key=lambda end: (end[0], -end[1]), default=(0, start))[1]
        own = {node: operands[node] for node in nodes[start:stop]}
        depth = max(map(window.reaches.__getitem__, own), default=0)
        if not own or (depth < _MIN_DEPTH and (stop < len(nodes) or not start)):
            raise _UnsuitableError
        stores = dict(results) if stop == len(nodes) else {}
        for node in own if stop < len(nodes) else ():
            if last_use[node] >= stop:
                placed[node] = len(buffers)
                stores[len(buffers)] = Read(node)
                name = f"the value from {node.origin}" if node.origin else "a value"
                buffers.append(Buffer(name, "temporary", Layout.dense(node.dtype, node.shape)))
        read = [each.node for each in (*(each for reads in own.values() for each in reads), *stores.values())]
        loads = {node: placed.get(node, node.value) for node in read if node.shape and node not in own}
        yield Pass(grid, own, loads, stores, {k: buffers[k].layout for k in (*loads.values(), *stores)})
        start = stop
