"""A pass of sweeps as CUDA C++.

A warp goes down a strip of the grid. Each thread has a few neighbouring columns, keeps their last rows in
registers, and gets the columns beside them by shuffles. Strips overlap by as much as the pass reaches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import C_TYPES, Expr
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen.cuda_thread import WIDEST_ACCESS, braced, element, expression
from bitforbit.fuse.ir import ops
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.plan.sweeps import Pass, Read, Window

THREADS, _WARP = 128, 32
_COLUMNS = 4  # Of a thread.
_STRIPS = 2048  # About as many warps as a large GPU holds at once. Each also computes its overlap.
_MIN_ROWS = 48
_AHEAD = 4  # Rows that are fetched into the cache.

PREFETCH = """__device__ __forceinline__ void prefetch(const char* address) {
#ifdef __CUDACC_RTC__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

"""


class Code(NamedTuple):
    parameters: list[str]
    lines: list[str]
    blocks: int
    scalars: list[int]


def code(step: Pass, aligned: frozenset[int]) -> Code:
    return _Writer(step, aligned).code()


class _Writer:
    def __init__(self, step: Pass, aligned: frozenset[int]) -> None:
        self._step, self._aligned, self._window = step, aligned, Window()
        for node, operands in step.operands.items():
            self._window.add(node, operands)
        self._numbers = {node: number for number, node in enumerate((*step.loads, *step.operands))}
        self._bases = {buffer: f"b{number}" for number, buffer in enumerate(step.buffers)}
        self._scalars: dict[int, np.dtype] = {}
        self._names: dict[Expr, str] = {}
        self._uniform: dict[Node, Expr] = {}

    def code(self) -> Code:
        step, window = self._step, self._window
        depth = max(window.reaches.values())
        halo = ceil_div(depth, _COLUMNS) * _COLUMNS
        width = _WARP * _COLUMNS - 2 * halo
        # Arrays may stick out of the grid.
        boxes = [
            (step.origin(layout.shape), layout.shape)
            for k, layout in step.layouts.items()
            if k in step.stores
        ]
        top, left = (min(origin[axis] for origin, _ in boxes) for axis in (0, 1))
        bottom, right = (max(origin[axis] + shape[axis] for origin, shape in boxes) for axis in (0, 1))
        left -= left % _COLUMNS
        across = ceil_div(right - left, width)
        height = max(_MIN_ROWS, ceil_div(bottom - top, max(1, _STRIPS // across)))
        strips = across * ceil_div(bottom - top, height)
        lag = max(window.lags.get(read.node, 0) for read in step.stores.values())
        turn = [line for node, buffer in step.loads.items() for line in self._load(node, buffer)]
        turn += [line for node in step.operands for line in self._computed(node)]
        turn += [line for buffer, read in step.stores.items() for line in self._store(buffer, read.node)]
        kept = [
            (node, age, k)
            for node, count in window.kept.items()
            for age in range(count, 0, -1)
            for k in range(_COLUMNS)
        ]
        turn += [f"{self._name(node, age, k)} = {self._name(node, age - 1, k)};" for node, age, k in kept]
        lines = [
            f"const int lane = threadIdx.x % {_WARP};",
            f"const int strip = blockIdx.x * {THREADS // _WARP} + threadIdx.x / {_WARP};",
            f"if (strip >= {strips}) return;",
            f"const int column = strip % {across} * {width} + lane * {_COLUMNS} + {left - halo};",
            f"const int first = strip / {across} * {height} + {top}, end = first + {height};",
            f"const bool is_inner = lane >= {halo // _COLUMNS} && lane < {_WARP - halo // _COLUMNS};",
            *(f"{_type(node)} {self._name(node, age, k)} = 1;" for node, age, k in kept),
            "#pragma unroll 1",  # Unrolled, it takes so many registers that fewer warps fit.
            *braced(f"for (int row = first - {depth}; row < end + {lag}; ++row)", turn),
        ]
        parameters = [
            f"{'' if buffer in step.stores else 'const '}char* __restrict__ {name}"
            for buffer, name in self._bases.items()
        ]
        parameters += [f"{C_TYPES[dtype]} s{number}" for number, dtype in enumerate(self._scalars.values())]
        return Code(parameters, lines, ceil_div(strips, THREADS // _WARP), list(self._scalars))

    def _name(self, node: Node, age: int, column: int) -> str:
        return f"v{self._numbers[node]}_{age}_{column}"

    def _written(self, result: Expr, lines: list[str]) -> str:
        for step in lanes.steps_of([result], self._names):
            text = (
                step.value
                if step.op == "text"
                else expression(step, *map(self._names.__getitem__, step.operands))
            )
            self._names[step] = name = f"t{len(self._names)}"
            lines.append(f"const {C_TYPES[step.dtype]} {name} = {text};")
        return self._names[result]

    def _same_everywhere(self, node: Node) -> Expr:
        if node not in self._uniform:
            lane = ops.lane_type(node.dtype)
            if node.kind == "constant":
                made = lanes.constant(node.value.astype(lane), lane)
            elif node.kind == "scalar":
                self._scalars.setdefault(node.value, node.dtype)
                made = Expr("text", lane, value=f"s{list(self._scalars).index(node.value)}")
            else:
                made = ops.evaluate(node.value, node.dtype, [*map(self._same_everywhere, node.operands)])
            self._uniform[node] = made
        return self._uniform[node]

    def _operand(self, read: Read, lag: int, column: int) -> Expr:
        if not read.node.shape:
            return self._same_everywhere(read.node)
        threads, own = divmod(column + read.right, _COLUMNS)
        text = self._name(read.node, lag - read.down - self._window.lags[read.node], own)
        if threads:
            text = f"__shfl_{'down' if threads > 0 else 'up'}_sync(~0u, {text}, {abs(threads)})"
        return Expr("text", ops.lane_type(read.node.dtype), value=text)

    def _computed(self, node: Node) -> list[str]:
        lines, lag = list[str](), self._window.lags[node]
        for column in range(_COLUMNS):
            operands = [self._operand(read, lag, column) for read in self._step.operands[node]]
            if node.kind == "apply":
                value = ops.evaluate(node.value, node.dtype, operands)
            else:
                (rows, columns), (top, left) = node.value.ranges(), self._step.origin(node.shape)
                tests = _within(f"row - {lag + top}", rows), _within(f"column + {column - left}", columns)
                value = lanes.where(Expr("text", ops.BOOL, value=" & ".join(tests)), operands[1], operands[0])
            result = self._written(value, lines)
            lines.append(f"const {_type(node)} {self._name(node, 0, column)} = {result};")
        return lines

    def _groups(self, buffer: int, lag: int) -> Iterator[tuple[range, str, str]]:
        """Yield the columns that are accessed at once, their address, and whether they lie in the array."""
        dtype, shape, strides = self._step.layouts[buffer]
        (top, left), count = self._step.origin(shape), min(_COLUMNS, WIDEST_ACCESS // dtype.itemsize)
        is_aligned = buffer in self._aligned and not strides[0] % WIDEST_ACCESS
        count = count if is_aligned and not left % count and not shape[1] % count else 1
        for column in range(0, _COLUMNS, count):
            row, across = f"row - {lag + top}", f"column + {column - left}"
            address = f"{self._bases[buffer]} + ({row}) * {strides[0]}ll + ({across}) * {strides[1]}ll"
            yield (
                range(column, column + count),
                address,
                f"{_within(row, range(shape[0]))} & {_within(across, range(shape[1]))}",
            )

    def _load(self, node: Node, buffer: int) -> list[str]:
        lines, kind = list[str](), element(node.dtype)
        for columns, address, inside in self._groups(buffer, 0):
            pack, name = f"Pack<{kind}, {len(columns)}>", f"p{self._name(node, 0, columns[0])}"
            # Zeros would send a division down its slow path.
            lines.append(f"{pack} {name} = {{{{{', '.join('1' * len(columns))}}}}};")
            lines.append(f"if ({inside}) {name} = *(const {pack}*)({address});")
            for number, column in enumerate(columns):
                stored = Expr("text", ops.stored_type(node.dtype), value=f"{name}.item[{number}]")
                value = self._written(ops.from_memory(stored, node.dtype), lines)
                lines.append(f"const {_type(node)} {self._name(node, 0, column)} = {value};")
        _, address, inside = next(self._groups(buffer, -_AHEAD))
        return [*lines, f"if ({inside}) prefetch({address});"]

    def _store(self, buffer: int, node: Node) -> list[str]:
        lines, kind, lag = list[str](), element(node.dtype), self._window.lags.get(node, 0)
        for columns, address, inside in self._groups(buffer, lag):
            values = (Expr("text", ops.lane_type(node.dtype), value=self._name(node, 0, k)) for k in columns)
            items = ", ".join(
                f"({kind}){self._written(ops.to_memory(value, node.dtype), lines)}" for value in values
            )
            pack, is_own = (
                f"Pack<{kind}, {len(columns)}>",
                f"is_inner & (row - {lag} >= first) & (row - {lag} < end)",
            )
            lines.append(f"if ({is_own} & {inside}) *({pack}*)({address}) = {pack}{{{{{items}}}}};")
        return lines


def _type(node: Node) -> str:
    return C_TYPES[ops.lane_type(node.dtype)]


def _within(position: str, indices: range) -> str:
    return f"((unsigned)({position} - {indices.start}) < {len(indices)}u)"
