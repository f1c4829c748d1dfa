"""A statement's routine as CUDA C++. It takes its first point, the one past its last, and then its words."""

import math

from bitforbit.core import lanes
from bitforbit.core.lanes import C_TYPES, Expr
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen import cuda_thread
from bitforbit.fuse.codegen.body import RoutineBody
from bitforbit.fuse.codegen.cuda import KERNEL
from bitforbit.fuse.codegen.cuda_thread import braced
from bitforbit.fuse.plan.statements import Routine, Statement

THREADS = 256
_MAX_POINTS = 1 << 30  # Of a launch.
_MAX_SCATTERED = 1 << 17  # Even if they all go to one element, they take under 100 ms.
_MAX_SCATTER_BLOCKS = 64


def launches(step: Statement) -> list[tuple[int, int, int]]:
    """Return the blocks of each launch, its first point and the one past its last."""
    points, scatters = math.prod(step.numbers[: step.routine.rank]), step.routine.mode == "scatter"
    most, found = _MAX_SCATTERED if scatters else _MAX_POINTS, []
    for first in range(0, points, most):
        blocks = ceil_div(min(most, points - first), THREADS)
        found.append(
            (min(blocks, _MAX_SCATTER_BLOCKS) if scatters else blocks, first, min(first + most, points))
        )
    return found


def source(routine: Routine) -> str:
    writer = _Writer(routine)
    words = ", ".join(f"long long w{number}" for number in range(writer.body.words))
    head = f"{KERNEL.format(THREADS)}(long long first, long long last, {words})"
    return "\n".join(braced(head, writer.scatter() if routine.mode == "scatter" else writer.point())) + "\n"


class _Writer:
    def __init__(self, routine: Routine) -> None:
        self._routine, self.body, self._names = routine, RoutineBody(routine), dict[Expr, str]()

    def point(self) -> list[str]:
        body, rank = self.body, self._routine.rank
        lines = [f"const long long point = first + {THREADS}ll * blockIdx.x + threadIdx.x;"]
        lines += ["if (point >= last) return;", *self._coordinates()]
        if body.total is None:
            return [*lines, *self._write([body.stored]), self._store(rank)]
        self._names[body.total] = "total"
        lines.append(f"{C_TYPES[body.total.dtype]} total = {cuda_thread.expression(body.start)};")
        trip = self._write([body.following])
        trip.append(f"total = {self._names[body.following]};")
        self._names[body.following] = "total"
        scans = self._routine.mode == "scan"
        store = [*self._write([body.stored]), self._store(rank + scans)]
        loop = braced(f"for (long long i{rank} = 0; i{rank} < w{rank}; ++i{rank})", trip + store * scans)
        return [*lines, f"#pragma unroll {8 if len(trip) < 64 else 1}", *loop, *store * (not scans)]

    def scatter(self) -> list[str]:
        """Every warp goes through all the points, and does those whose target it owns, in order."""
        turn = ["const long long point = start + lane < last ? start + lane : start;", *self._coordinates()]
        turn += self._write(list(self.body.target.operands))
        turn += [
            f"const unsigned hash = ({self._address(self.body.target, 0)}) * 0x9E3779B97F4A7C15ull >> 32;",
            "unsigned waiting = __ballot_sync(~0u, start + lane < last && __umulhi(hash, warps) == warp);",
        ]
        work = braced("if (lane == __ffs(waiting) - 1)", [*self._write([self.body.stored]), self._store(0)])
        turn += braced("for (; waiting; waiting &= waiting - 1)", [*work, "__syncwarp();"])
        return [
            "const int lane = threadIdx.x % 32;",
            f"const unsigned warps = gridDim.x * {THREADS // 32};",
            f"const unsigned warp = (blockIdx.x * {THREADS} + threadIdx.x) / 32;",
            *braced("for (long long start = first; start < last; start += 32)", turn),
        ]

    def _coordinates(self) -> list[str]:
        lines = ["unsigned long long rest = point;"]
        for axis in range(self._routine.rank - 1, 0, -1):
            lines += [f"const long long i{axis} = rest % w{axis};", f"rest /= w{axis};"]
        return [*lines, "const long long i0 = rest;"]

    def _address(self, step: Expr, loops: int) -> str:
        word = step.value.word
        if step.op == "gather":
            return f"w{word} + {self._names[step.operands[0]]}"
        return " + ".join([f"w{word}", *(f"i{axis} * w{word + 1 + axis}" for axis in range(loops))])

    def _expression(self, step: Expr) -> str:
        if step.op == "word":
            word, kind = f"w{step.value.word}", step.dtype.char
            return {"d": f"__longlong_as_double({word})", "f": f"__uint_as_float({word})"}.get(kind, word)
        if step.op == "index":
            return self._address(step, self._routine.loops)
        if step.op in ("load", "gather"):
            address = self._address(step, self._routine.loops)
            pointer = f"(const {cuda_thread.element(step.value.dtype)}*)({address})"
            # A scan writes new memory. Told so, the compiler loads several trips ahead of the stores.
            return f"__ldg({pointer})" if self._routine.mode == "scan" else f"*{pointer}"
        return cuda_thread.expression(step, *(self._names[operand] for operand in step.operands))

    def _write(self, results: list[Expr]) -> list[str]:
        lines = []
        for step in lanes.steps_of(results, self._names):
            name = f"t{len(self._names)}"
            lines.append(f"const {C_TYPES[step.dtype]} {name} = {self._expression(step)};")
            self._names[step] = name
        return lines

    def _store(self, loops: int) -> str:
        kind = cuda_thread.element(self.body.target.value.dtype)
        return (
            f"*({kind}*)({self._address(self.body.target, loops)}) = ({kind}){self._names[self.body.stored]};"
        )
