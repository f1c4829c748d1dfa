"""A kernel as CUDA C++. Neighbouring threads take neighbouring points."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitforbit.core.lanes import C_TYPES
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen.cuda_thread import Writer, braced, divisions
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.terms import Kernel

NAME = "kernel"

_HEAVY = 300  # A cost at which registers, and not memory, limit how many threads a multiprocessor holds.
_MANY_DIVISIONS = 8  # In float64. This many pay for a second copy of the code.
_RESIDENT_THREADS = 512  # Without branches, the compiler would take every register that it may.
_FEW_LOADS = 32  # This many fit in registers at once.
_IN_FLIGHT = 64  # Bytes that a thread should have asked for at once, to keep memory busy.
_ENOUGH_THREADS = 1 << 17
_FEW_POINTS = 1024  # One block does this many in the time that the host takes for a launch.
_MAX_CHAIN, _MAX_ARGUMENTS = 32, 500  # A launch takes 4 KB of arguments.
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


def source(kernel: Kernel, aligned: frozenset[int]) -> Source:
    """Generate one kernel. `aligned` holds the buffers that start at a multiple of the widest access."""
    code = _Code(kernel, aligned)
    needs_cap = code.branchless and kernel.cost > _HEAVY
    bounds = f"{code.threads}, {_RESIDENT_THREADS // code.threads}" if needs_cap else code.threads
    start = [f"const Unsigned first = (Unsigned)blockIdx.x * {code.span} + threadIdx.x;"]
    start += [_FOLLOW] * code.early
    text = _headers([code]) + code.text(KERNEL.format(bounds), code.parameters, start)
    return Source(text, code.blocks, code.threads, kernel.buffers, list(kernel.scalars), code.early)


def launches(kernels: Sequence[Kernel], aligned: frozenset[int]) -> list[Source]:
    """Generate a plan's launches. Small kernels take less time than a launch, so one block runs them all."""
    buffers = list(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.buffers))
    scalars = {position: dtype for kernel in kernels for position, dtype in kernel.scalars.items()}
    if (
        not 1 < len(kernels) <= _MAX_CHAIN
        or not all(map(_is_light, kernels))
        or len(buffers) + len(scalars) > _MAX_ARGUMENTS
        or sum(indices.volume(kernel.loops) for kernel in kernels) > _FEW_POINTS * len(kernels)
    ):
        return [source(kernel, aligned) for kernel in kernels]
    codes, lines = [_Code(kernel, aligned) for kernel in kernels], [_FOLLOW]
    text = _headers(codes)
    for number, (kernel, code) in enumerate(zip(kernels, codes, strict=True)):
        body = code.text("__device__ __forceinline__ void work", [*code.parameters, "Unsigned first"], [])
        text += f"namespace k{number} {{\n{body}}}\n\n"
        given = [*(f"b{buffer}" for buffer in kernel.buffers), *(f"s{scalar}" for scalar in kernel.scalars)]
        call = f"k{number}::work({', '.join(given)}, block * {code.span} + threadIdx.x);"
        loop = braced(f"for (int block = 0; block < {code.blocks}; ++block)", [call])
        lines += ["#pragma unroll 1", *loop, "__syncthreads();"]
    parameters = [f"char* b{buffer}" for buffer in buffers]
    parameters += [f"{C_TYPES[dtype]} s{position}" for position, dtype in scalars.items()]
    text += _function(KERNEL.format(codes[0].threads), parameters, lines[:-1])
    return [Source(text, 1, codes[0].threads, buffers, list(scalars), True)]


def _is_light(kernel: Kernel) -> bool:
    """The gap between launches matters to a light kernel, and the compiler's freedom to a heavy one."""
    return kernel.cost <= _HEAVY and len(kernel.loads) <= _FEW_LOADS


class _Code:
    """A kernel's launch and its statements, which begin from a thread's `first` point."""

    def __init__(self, kernel: Kernel, aligned: frozenset[int]) -> None:
        points, self.threads = indices.volume(kernel.loops), 128 if kernel.cost > _HEAVY else 256
        self._per_thread, count = _points_per_thread(kernel, points), 0 if kernel.folds else divisions(kernel)
        # The compiler moves loads down past a branch, and a thread would then wait for each point's in turn.
        self.branchless = count >= (1 if self._per_thread > 1 else _MANY_DIVISIONS)
        self.early, self.span = _is_light(kernel), self.threads * self._per_thread
        self.blocks = ceil_div(points, self.span)
        if self.blocks > _MAX_BLOCKS:
            raise ValueError(f"{points:,} points are too many for one launch")
        reach = max(self.blocks * self.span, *(index.magnitude(kernel.box) for index in kernel.indices()))
        self._writer = writer = Writer(kernel, "int" if reach < 1 << 30 else "long long", aligned, self.early)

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
            given = [*self.parameters, "Unsigned first"]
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


def _points_per_thread(kernel: Kernel, points: int) -> int:
    """Give a light kernel several points a thread, so that their loads are in flight together."""
    full = [term for term in kernel.loads if len(set(term.value.offset.variables())) == len(kernel.loops)]
    loaded_bytes = sum(term.dtype.itemsize for term in full) or 8
    heavy = kernel.folds or kernel.cost > _HEAVY
    wanted = 1 if heavy else min(8, _IN_FLIGHT // loaded_bytes, points // _ENOUGH_THREADS)
    return 1 << max(wanted, 1).bit_length() - 1
