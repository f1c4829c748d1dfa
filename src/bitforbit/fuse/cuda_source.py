"""A kernel as CUDA C++. Neighbouring threads take neighbouring points, and no thread waits for another."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitforbit.core import lanes, pool
from bitforbit.core.lanes import C_TYPES, Expr, cuda
from bitforbit.fuse import bodies, operations
from bitforbit.fuse.bodies import Body, Cell, Output
from bitforbit.fuse.plan import indices, nests
from bitforbit.fuse.plan.indices import Box, Division, Guard, Index
from bitforbit.fuse.plan.terms import Kernel

NAME = "kernel"
WIDEST_ACCESS = 16  # bytes

_HEAVY = 300  # A cost at which registers, and not memory, limit how many threads a multiprocessor holds.
_MANY_DIVISIONS = 8  # In float64. So many pay for a second copy of the code.
_RESIDENT_THREADS = 512  # Without branches, the compiler would take every register that it may.
_FEW_LOADS = 32  # So many fit in registers at once.
_IN_FLIGHT = 64  # Bytes that a thread should have asked for at once, to keep memory busy.
_ENOUGH_THREADS = 1 << 17
_MOST_BLOCKS = (1 << 31) - 1
# From Hopper on, several versions of the assembler join an integer minimum or maximum to a clamp, comparison
# or negation beside it, and get the result wrong. It cannot join them across this.
_HIDDEN_ZERO = "(int)blockIdx.z"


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
    """`aligned` holds the buffers that start at a multiple of the widest access."""
    points, threads = indices.volume(kernel.loops), 128 if kernel.cost > _HEAVY else 256
    each, divisions = _points_each(kernel, points), 0 if kernel.folds else _divisions(kernel)
    # The compiler moves loads down past a branch, and a thread would then wait for each point's in turn.
    quick = divisions >= (1 if each > 1 else _MANY_DIVISIONS)
    blocks = -(-points // (threads * each))
    if blocks > _MOST_BLOCKS:
        raise ValueError(f"{points:,} points are too many for one launch")
    reach = max(blocks * threads * each, *(index.magnitude(kernel.box) for index in kernel.indices()))
    # The gap between launches matters to a light kernel, and the compiler's freedom to a heavy one.
    early = kernel.cost <= _HEAVY and len(kernel.loads) <= _FEW_LOADS
    writer = _Writer(kernel, "int" if reach < 1 << 30 else "long long", aligned, early)

    written = {store.access.buffer for store in kernel.stores}
    parameters = [
        f"{'' if buffer in written else 'const '}char* {'' if early else '__restrict__ '}{name}"
        for buffer, name in writer.bases.items()
    ]
    parameters += [
        f"{C_TYPES[dtype]} {writer.scalars[position]}" for position, dtype in kernel.scalars.items()
    ]
    text = (
        f"typedef {writer.index} Index;\ntypedef unsigned {writer.index} Unsigned;\n"
        "template <class T, int N> struct alignas(sizeof(T) * N) Pack { T item[N]; };\n\n"
    )
    first = f"const Unsigned first = (Unsigned)blockIdx.x * {threads * each} + threadIdx.x;"
    usual, rest = writer.at_once(threads, each, quick), writer.one_by_one(threads, each)
    if early:
        text += _header("core/overlap.cuh")
        usual = ["follow_earlier_kernels(true);", *usual]
    if quick:
        text += _header("fuse/division.cuh")
        # Inlined, it would share the first attempt's loads, and keep them all in registers.
        text += _function("__device__ __noinline__ void carefully", parameters, [first, *rest])
        rest = [f"carefully({', '.join(parameter.split()[-1] for parameter in parameters)});"]
    bounds = f"{threads}, {_RESIDENT_THREADS // threads}" if quick and kernel.cost > _HEAVY else threads
    head = f'extern "C" __global__ void __launch_bounds__({bounds}) {NAME}'
    text += _function(head, parameters, [first, *usual, *rest])
    return Source(text, blocks, threads, kernel.buffers, list(kernel.scalars), early)


@functools.cache
def _header(name: str) -> str:
    return (Path(__file__).parents[1] / name).read_text(encoding="utf-8") + "\n"


def _function(head: str, parameters: list[str], lines: list[str]) -> str:
    return "\n".join(_block(f"{head}({', '.join(parameters)})", lines)) + "\n"


def _divisions(kernel: Kernel) -> int:
    return sum(map(_is_division, lanes.steps_of(output.value for output in Body(kernel).outputs)))


def _is_division(step: Expr) -> bool:
    return step.op == "div" and step.dtype == np.float64


def _points_each(kernel: Kernel, points: int) -> int:
    """A light kernel does several points a thread, with all their loads under way together."""
    full = [term for term in kernel.loads if len(set(term.value.offset.variables())) == len(kernel.loops)]
    asked = sum(term.dtype.itemsize for term in full) or 8
    wanted = (
        1 if kernel.folds or kernel.cost > _HEAVY else min(8, _IN_FLIGHT // asked, points // _ENOUGH_THREADS)
    )
    return 1 << max(wanted, 1).bit_length() - 1


class _Writer:
    """A thread's points are `first`, and then every `step`th."""

    def __init__(self, kernel: Kernel, index: str, aligned: frozenset[int], loads_first: bool) -> None:
        self.kernel, self.index, self.aligned = kernel, index, aligned
        self._loads_first = loads_first and not kernel.folds
        self.bases = {buffer: f"b{number}" for number, buffer in enumerate(kernel.buffers)}
        self.scalars = {position: f"s{number}" for number, position in enumerate(kernel.scalars)}
        self._count = indices.volume(kernel.loops)

    def at_once(self, step: int, each: int, quick: bool) -> list[str]:
        """It returns if all the points lie in one cell, and no `quick` division is in doubt."""
        kernel, lines = self.kernel, []
        cells = nests.cells(kernel) or ([kernel] if each > 1 or quick else [])
        suffixes = [f"_{number}" for number in range(each)] if cells else []
        for number, suffix in enumerate(suffixes):
            lines += _coordinates(kernel.loops, f"first + {step * number}", suffix)
        for cell in cells:
            tests = [f"first + {step * (each - 1)} < {self._count}"]
            for suffix in suffixes:
                sides = ((indices.variable(n), side[0], side[-1]) for n, side in enumerate(cell.loops))
                guards = indices.guards(sides, kernel.box)
                tests += [_Point(self, cell, suffix, quick).holds(guards)] if guards else []
            work, final = self._together(cell, suffixes, quick)
            if quick:
                work = ["bool sure = true;", *work, *_block("if (sure)", [*final, "return;"])]
            lines += _block(f"if ({' && '.join(tests)})", work if quick else [*work, "return;"])
        return lines

    def one_by_one(self, step: int, each: int) -> list[str]:
        """With every guard."""
        lines = [*_coordinates(self.kernel.loops, "point", ""), *self._together(self.kernel, [""], False)[0]]
        if each == 1:
            return ["const Unsigned point = first;", f"if (point >= {self._count}) return;", *lines]
        going = f"point <= first + {step * (each - 1)} && point < {self._count}"
        return ["#pragma unroll 1", *_block(f"for (Unsigned point = first; {going}; point += {step})", lines)]

    def _together(self, kernel: Kernel, suffixes: list[str], quick: bool) -> tuple[list[str], list[str]]:
        """The work, and the stores that must wait until it is sure."""
        body, lines, final = Body(kernel), list[str](), list[str]()
        points = [_Point(self, kernel, suffix, quick) for suffix in suffixes]
        if len(points) > 1 or self._loads_first:
            steps = lanes.steps_of(body.before(body.outputs))
            lines += [line for point in points for line in point.write([s for s in steps if s.op == "load"])]
        read = {term.value.buffer for term in kernel.loads}
        for point in points:
            lines += point.fold(body) if kernel.folds else []
            for run in bodies.neighbours(body.outputs, lambda _: 1 << 62):
                for pack in self._packs(run):
                    lines += point.write(list(body.before(pack)))
                    # A second attempt mends a wrong value, but not a lost input or a needless store.
                    waits = quick and (pack[0].cell.access.buffer in read or not all(map(_is_certain, pack)))
                    (final if waits else lines).extend(point.store(pack))
        return lines, final

    def _packs(self, run: list[Output]) -> list[list[Output]]:
        """Adjacent stores go as one where they are aligned: each store costs a pass over its sectors."""
        packs = []
        while run:
            buffer, offset, _ = run[0].cell.access
            size, count = run[0].cell.dtype.itemsize, 1
            room = math.gcd(WIDEST_ACCESS, offset.constant, *(factor for _, factor in offset.terms))
            while buffer in self.aligned and 2 * count <= min(len(run), room // size):
                if run[2 * count - 1].cell.access.offset.constant != offset.constant + (2 * count - 1) * size:
                    break
                count *= 2
            packs.append(run[:count])
            run = run[count:]
        return packs


class _Point:
    """One point's statements. Its names end in its suffix."""

    def __init__(self, writer: _Writer, kernel: Kernel, suffix: str, quick: bool) -> None:
        self._writer, self._box, self._suffix, self._quick = writer, kernel.box, suffix, quick
        self._names: dict[Expr, str] = {}
        self._count = 0

    def _fresh(self) -> str:
        self._count += 1
        return f"t{self._count}{self._suffix}"

    def _index(self, index: Index) -> str:
        parts = []
        for atom, factor in index.terms:
            name = self._divided(atom) if isinstance(atom, Division) else f"i{atom}{self._suffix}"
            parts.append(name if factor == 1 else f"{name} * {factor}")
        return " + ".join([*parts, *([str(index.constant)] if index.constant or not parts else [])])

    def _divided(self, division: Division) -> str:
        """Raised above zero first, where machine division rounds down."""
        raised = max(0, -(division.dividend.bounds(self._box)[0] // division.divisor))
        value = f"(Unsigned)({self._index(division.dividend.scaled(1, raised * division.divisor))})"
        if division.remainder:
            return f"(Index)({value} % {division.divisor})"
        return f"((Index)({value} / {division.divisor}) - {raised})"

    def holds(self, guards: tuple[Guard, ...]) -> str:
        sides = (
            (index, sign, bound)
            for index, *ends in guards
            for sign, bound in zip((">=", "<="), ends, strict=True)
        )
        return " && ".join(
            f"{self._index(index)} {sign} {bound}" for index, sign, bound in sides if bound is not None
        )

    def _place(self, cell: Cell, kind: str) -> str:
        """The constant is added to the pointer, where it becomes part of the instruction."""
        buffer, offset, _ = cell.access
        moving = self._index(Index(0, offset.terms))
        return f"*({kind}*)({self._writer.bases[buffer]} + ({moving}) + {offset.constant})"

    def _expression(self, step: Expr) -> str:
        match step.op:
            case "scalar":
                return self._writer.scalars[step.value]
            case "index":
                return self._index(step.value)
            case "guard":
                return self.holds(step.value)
            case "load":
                place, guards = (
                    self._place(step.value, f"const {_element(step.value.dtype)}"),
                    step.value.access.guards,
                )
                # The stand-in is never used, but dividing by a zero, or by the difference of two equal
                # stand-ins, would send the whole warp down the slow path.
                stand_in = f"{1 + self._count / 1024}f" if step.dtype.kind == "f" else 0
                return f"{self.holds(guards)} ? {place} : {stand_in}" if guards else place
        if self._quick and _is_division(step):
            return self._quotient(*step.operands)
        text = cuda.expression(step, *(self._names[each] for each in step.operands))
        return f"({text}) ^ {_HIDDEN_ZERO}" if step.op == "where" and step.dtype == np.int32 else text

    def _quotient(self, dividend: Expr, divisor: Expr) -> str:
        """The compiler shares the reciprocals of one divisor."""
        a, b = self._names[dividend], self._names[divisor]
        if divisor.op == "constant" and 2.0**-300 <= abs(divisor.value) < 2.0**300:
            with pool.default_float_mode():
                inverse = self._expression(divisor.alike(1 / divisor.value))
        else:
            inverse = f"reciprocal({b}, sure)"
            if dividend.op == "constant" and dividend.value == 1:
                return inverse
        return f"quotient({a}, {b}, {inverse}, sure)"

    def write(self, results: list[Expr]) -> list[str]:
        lines = []
        for step in lanes.steps_of(results, self._names):
            if step.op == "constant":
                self._names[step] = f"({self._expression(step)})"
            else:
                self._names[step] = self._fresh()
                lines.append(f"const {C_TYPES[step.dtype]} {self._names[step]} = {self._expression(step)};")
        return lines

    def fold(self, body: Body) -> list[str]:
        lines, turn, totals = [], f"i{len(self._box) - 1}{self._suffix}", {}
        for output in body.outputs:
            assert output.total is not None and output.start is not None and output.following is not None
            totals[output.following] = self._names[output.total] = self._fresh()
            start = self._expression(output.start)
            lines.append(f"{C_TYPES[output.total.dtype]} {totals[output.following]} = {start};")
        inner = self.write(list(totals)) + [f"{name} = {self._names[step]};" for step, name in totals.items()]
        self._names = totals  # What the loop declared ends with it.
        loop = f"for (Index {turn} = 0; {turn} < {len(self._box[-1])}; ++{turn})"
        return [*lines, f"#pragma unroll {8 if len(inner) < 64 else 1}", *_block(loop, inner)]

    def store(self, pack: list[Output]) -> list[str]:
        kind = _element(pack[0].cell.dtype)
        values = [f"({kind}){self._names[output.value]}" for output in pack]
        tests = [self._names[output.when] if output.when is not None else "" for output in pack]
        singly = [
            f"{f'if ({test}) ' if test else ''}{self._place(output.cell, kind)} = {value};"
            for output, test, value in zip(pack, tests, values, strict=True)
        ]
        if len(pack) == 1:
            return singly
        wide = f"Pack<{kind}, {len(pack)}>"
        whole = f"{self._place(pack[0].cell, wide)} = {wide}{{{{{', '.join(values)}}}}};"
        if not any(tests):
            return [whole]
        together = f"if ({' && '.join(dict.fromkeys(filter(None, tests)))}) {whole}"
        return [together] if len(set(tests)) == 1 else [together, *_block("else", singly)]


def _is_certain(output: Output) -> bool:
    """No division decides whether it is stored."""
    return output.when is None or all(step.op != "div" for step in lanes.steps_of([output.when]))


def _coordinates(loops: Box, point: str, suffix: str) -> list[str]:
    lines = []
    for number, side in enumerate(loops):
        inner = indices.volume(loops[number + 1 :])
        value = f"({point})" + (f" / {inner}" if inner > 1 else "") + (f" % {len(side)}" if number else "")
        lines.append(f"const Index i{number}{suffix} = {value};")
    return lines


def _element(dtype: np.dtype) -> str:
    if dtype.itemsize >= 4:
        return C_TYPES[operations.stored_type(dtype)]
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {'short' if dtype.itemsize == 2 else 'char'}"


def _block(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]
