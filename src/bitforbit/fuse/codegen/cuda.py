"""A kernel as CUDA C++. Neighbouring threads take neighbouring points."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitforbit.core.lanes import C_TYPES
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen import cuda_sweeps
from bitforbit.fuse.codegen.cuda_thread import Writer, braced, divisions
from bitforbit.fuse.plan import indices, loop_order
from bitforbit.fuse.plan.planner import Plan
from bitforbit.fuse.plan.rows import Run
from bitforbit.fuse.plan.statements import Product, Statement
from bitforbit.fuse.plan.sweeps import Pass
from bitforbit.fuse.plan.terms import Kernel

NAME = "kernel"

_HEAVY = 300  # A cost at which registers, and not memory, limit how many threads a multiprocessor holds.
_MANY_DIVISIONS = 8  # In float64. This many pay for a second copy of the code.
_RESIDENT_THREADS = 512  # Without branches, the compiler would take every register that it may.
_FEW_LOADS = 32  # This many fit in registers at once.
_IN_FLIGHT = 64  # Bytes that a thread should have asked for at once, to keep memory busy.
_FOLD_LOADS, _FOLD_LOADS_IF_FEW = 16, 64
_ENOUGH_THREADS = 1 << 17
_FEW_POINTS = 1024  # One block does this many in the time that the host takes for a launch.
_MAX_CHAIN, _MAX_ARGUMENTS = 32, 500  # A launch takes 4 KB of arguments.
_ROW_THREADS, _ROW_RESIDENT_THREADS = 256, 768
_SHARED_BYTES = 16 << 10  # For the temporaries of one row.
_STACK = 8  # Rows that a thread takes, if they cost at most `_SHARING` of what they would alone.
_SHARING, _STACKED_COSTS = 0.7, range(60, 1200)
_STACK_TILE = 2, 64  # The stacks and columns of a block, whose threads then find most loads in its cache.
_BOUNDS = ["Unsigned first", "Unsigned end"]
_MAX_BLOCKS = (1 << 31) - 1
KERNEL = f'extern "C" __global__ void __launch_bounds__({{}}) {NAME}'
_FOLLOW = "follow_earlier_kernels(true);"


@dataclass(frozen=True)
class Source:
    """It takes the address of each buffer, then each scalar."""

    text: str
    blocks: int
    threads: int
    buffers: list[int]
    scalars: list[int]
    early: bool  # It may be launched before the kernel ahead of it has ended.


def source(kernel: Kernel, aligned: frozenset[int], tile: tuple[int, int] | None = None) -> Source:
    """Generate one kernel. `aligned` holds the buffers that start at a multiple of the widest access.

    With a `tile`, a block takes so many points of the outermost loop by so many of the others.
    """
    code = _Code(kernel, aligned, tile=tile)
    needs_cap = code.branchless and kernel.cost > _HEAVY
    bounds = f"{code.threads}, {max(1, _RESIDENT_THREADS // code.threads)}" if needs_cap else code.threads
    start = [f"const Unsigned first = (Unsigned)blockIdx.x * {code.span} + threadIdx.x;"]
    if tile:
        (height, width), columns = tile, indices.volume(kernel.loops[1:])
        across = ceil_div(columns, width)
        code.blocks = across * ceil_div(len(kernel.loops[0]), height)
        start = [
            f"const Unsigned column = blockIdx.x % {across} * {width} + threadIdx.x % {width};",
            f"const Unsigned row = blockIdx.x / {across} * {height} + threadIdx.x / {width};",
            f"const Unsigned first = column < {columns} ? row * {columns} + column : end;",
        ]
    start.insert(0, f"const Unsigned end = {indices.volume(kernel.loops)};")
    start += [_FOLLOW] * code.early
    text = _headers([code]) + code.text(KERNEL.format(bounds), code.parameters, start)
    return Source(text, code.blocks, code.threads, kernel.buffers, list(kernel.scalars), code.early)


def steps(plan: Plan, aligned: frozenset[int]) -> list[Source | Statement | Product]:
    """Return a plan's steps, with launches in place of its fused kernels."""
    runs, result = {number: run for run in plan.row_runs for number in run.steps}, list[Any]()
    keys = ((isinstance(step, Kernel), runs.get(number)) for number, step in enumerate(plan.steps))
    for (fused, run), pairs in itertools.groupby(zip(keys, plan.steps, strict=True), lambda pair: pair[0]):
        alike: list[Any] = [step for _, step in pairs]
        result += launches(alike, aligned, run) if fused else alike
    return [sweeping(step, aligned) if isinstance(step, Pass) else step for step in result]


def sweeping(step: Pass, aligned: frozenset[int]) -> Source:
    parameters, lines, blocks, scalars = cuda_sweeps.code(step, aligned)
    text = (
        _headers([]) + cuda_sweeps.PREFETCH + _function(KERNEL.format(cuda_sweeps.THREADS), parameters, lines)
    )
    return Source(text, blocks, cuda_sweeps.THREADS, step.buffers, scalars, False)


def launches(kernels: Sequence[Kernel], aligned: frozenset[int], run: Run | None = None) -> list[Source]:
    """Generate the launches of consecutive kernels, which may be a `run` that goes row by row.

    Small kernels take less time than a launch, so one block runs them in turn.
    """
    points = sum(indices.volume(kernel.loops) for kernel in kernels)
    if _can_chain(kernels) and (run or points <= _FEW_POINTS * len(kernels)):
        return [_chain(kernels, aligned, run)]
    sources = []
    for small, group in itertools.groupby(
        kernels, lambda kernel: indices.volume(kernel.loops) <= _FEW_POINTS // 4
    ):
        alike = list(group)
        if small and _can_chain(alike):
            sources.append(_chain(alike, aligned, None))
        else:
            sources += [each for kernel in alike for each in _sharing_rows(kernel, aligned)]
    return sources


def _can_chain(kernels: Sequence[Kernel]) -> bool:
    arguments = {buffer for kernel in kernels for buffer in kernel.buffers}
    arguments |= {~position for kernel in kernels for position in kernel.scalars}
    return (
        1 < len(kernels) <= _MAX_CHAIN and all(map(_is_light, kernels)) and len(arguments) <= _MAX_ARGUMENTS
    )


def _chain(kernels: Sequence[Kernel], aligned: frozenset[int], run: Run | None) -> Source:
    """Give each row a block, which takes it through all the kernels."""
    rows, spans = (run.rows, run.private) if run else (1, {})
    on_chip = {k: span for k, span in spans.items() if span.high - span.low <= _SHARED_BYTES // len(spans)}
    buffers = list(dict.fromkeys(k for kernel in kernels for k in kernel.buffers if k not in on_chip))
    scalars = {position: dtype for kernel in kernels for position, dtype in kernel.scalars.items()}
    codes, lines = [_Code(kernel, aligned - on_chip.keys(), rows) for kernel in kernels], [_FOLLOW]
    for buffer, (stride, low, high) in on_chip.items():
        lines.append(f"__shared__ long long m{buffer}[{ceil_div(high - low, 8)}];")
        lines.append(f"char* b{buffer} = (char*)m{buffer} - ({stride}ll * blockIdx.x + {low});")
    text = _headers(codes)
    for number, (kernel, code) in enumerate(zip(kernels, codes, strict=True)):
        body = code.text("__device__ __forceinline__ void work", [*code.parameters, *_BOUNDS], [])
        text += f"namespace k{number} {{\n{body}}}\n\n"
        given = [*(f"b{buffer}" for buffer in kernel.buffers), *(f"s{scalar}" for scalar in kernel.scalars)]
        points = indices.volume(kernel.loops) // rows
        row = f"(k{number}::Unsigned)blockIdx.x * {points}"
        call = f"k{number}::work({', '.join(given)}, {row} + at + threadIdx.x, {row} + {points});"
        lines += ["#pragma unroll 1", *braced(f"for (int at = 0; at < {points}; at += {code.span})", [call])]
        lines.append("__syncthreads();")
    parameters = [f"char* b{buffer}" for buffer in buffers]
    parameters += [f"{C_TYPES[dtype]} s{position}" for position, dtype in scalars.items()]
    threads = codes[0].threads
    # Without a bound on blocks, the compiler saves registers, and waits for each load in turn.
    bounds = f"{threads}, {_ROW_RESIDENT_THREADS // threads}" if rows > 1 else f"{threads}, 1"
    text += _function(KERNEL.format(bounds), parameters, lines[:-1])
    return Source(text, rows, threads, buffers, list(scalars), True)


def _sharing_rows(kernel: Kernel, aligned: frozenset[int]) -> list[Source]:
    """Where several sweeps of a stencil are inlined, a thread with neighbouring rows repeats far less."""
    large = indices.volume(kernel.box) >= _STACK * _ENOUGH_THREADS and len(kernel.box[0]) >= 8 * _STACK
    if kernel.folds or len(kernel.box) < 2 or not large or kernel.cost not in _STACKED_COSTS:
        return [source(kernel, aligned)]
    main, *rest = loop_order.stacked(kernel, _STACK)
    if main.cost > _SHARING * _STACK * kernel.cost:
        return [source(kernel, aligned)]
    return [source(main, aligned, _STACK_TILE), *(source(part, aligned) for part in rest)]


def _is_light(kernel: Kernel) -> bool:
    """The gap between launches matters to a light kernel, and the compiler's freedom to a heavy one."""
    return kernel.cost <= _HEAVY and len(kernel.loads) <= _FEW_LOADS


class _Code:
    """A kernel's launch and its statements, which take a thread's `first` point and stop before `end`."""

    def __init__(
        self, kernel: Kernel, aligned: frozenset[int], rows: int = 1, tile: tuple[int, int] | None = None
    ) -> None:
        points, self.threads = indices.volume(kernel.loops), 128 if kernel.cost > _HEAVY else 256
        most = points // _ENOUGH_THREADS
        if rows > 1:
            self.threads, most = _ROW_THREADS, points // rows // _ROW_THREADS // 2
        elif tile:
            self.threads, most = tile[0] * tile[1], 1
        self._per_thread, count = _points_per_thread(kernel, most), 0 if kernel.folds else divisions(kernel)
        # The compiler moves loads down past a branch, and a thread would then wait for each point's in turn.
        self.branchless = count >= (1 if self._per_thread > 1 else _MANY_DIVISIONS)
        self.early, self.span = _is_light(kernel), self.threads * self._per_thread
        self.blocks = ceil_div(points, self.span)
        if self.blocks > _MAX_BLOCKS:
            raise ValueError(f"{points:,} points are too many for one launch")
        reach = max(self.blocks * self.span, *(index.magnitude(kernel.box) for index in kernel.indices()))
        # Where threads are few, each must keep more loads in flight.
        fold_loads = _FOLD_LOADS if rows == 1 and points >= _ENOUGH_THREADS else _FOLD_LOADS_IF_FEW
        index = "int" if reach < 1 << 30 else "long long"
        self._writer = writer = Writer(kernel, index, aligned, self.early, fold_loads)

        written = {store.access.buffer for store in kernel.stores}
        self.parameters = [
            f"{'' if buffer in written else 'const '}char* {'' if self.early else '__restrict__ '}{name}"
            for buffer, name in writer.bases.items()
        ]
        self.parameters += [
            f"{C_TYPES[dtype]} {writer.scalars[position]}" for position, dtype in kernel.scalars.items()
        ]

    def text(self, head: str, parameters: list[str], start: list[str]) -> str:
        writer = self._writer
        text = f"typedef {writer.index} Index;\ntypedef unsigned {writer.index} Unsigned;\n\n"
        fast = writer.fast_path(self.threads, self._per_thread, self.branchless)
        rest = writer.general_path(self.threads, self._per_thread)
        if self.branchless:
            # Inlined, it would share the first attempt's loads, and keep them all in registers.
            given = [*self.parameters, *_BOUNDS]
            text += _function("__device__ __noinline__ void slow_path", given, rest)
            rest = [f"slow_path({', '.join(parameter.split()[-1] for parameter in given)});"]
        return text + _function(head, parameters, [*start, *fast, *rest])


def _headers(codes: Sequence[_Code]) -> str:
    return (
        "template <class T, int N> struct alignas(sizeof(T) * N) Pack { T item[N]; };\n\n"
        + _header("core/overlap.cuh") * any(code.early for code in codes)
        + _header("fuse/codegen/division.cuh") * any(code.branchless for code in codes)
    )


@functools.cache
def _header(name: str) -> str:
    return (Path(__file__).parents[2] / name).read_text(encoding="utf-8") + "\n"


def _function(head: str, parameters: list[str], lines: list[str]) -> str:
    return "\n".join(braced(f"{head}({', '.join(parameters)})", lines)) + "\n"


def _points_per_thread(kernel: Kernel, most: int) -> int:
    """Give a light kernel several points a thread, so that their loads are in flight together."""
    full = [term for term in kernel.loads if len(set(term.value.offset.variables())) == len(kernel.loops)]
    loaded_bytes = sum(term.dtype.itemsize for term in full) or 8
    heavy = kernel.folds or kernel.cost > _HEAVY
    wanted = 1 if heavy else min(8, _IN_FLIGHT // loaded_bytes, most)
    return 1 << max(wanted, 1).bit_length() - 1
