"""The CUDA statements of one thread's points."""

import math

import numpy as np

from bitforbit.core import lanes, pool
from bitforbit.core.lanes import C_TYPES, Expr, cuda
from bitforbit.fuse.codegen import body as bodies
from bitforbit.fuse.codegen.body import Body, MemRef, Output
from bitforbit.fuse.ir import ops
from bitforbit.fuse.plan import indices, loop_order
from bitforbit.fuse.plan.indices import Box, Division, Guard, Index
from bitforbit.fuse.plan.terms import Kernel

WIDEST_ACCESS = 16  # bytes
_FOLD_STEPS = 1500  # Of the trips that are unrolled together, so that their loads overlap.

# From Hopper on, several versions of the assembler join an integer minimum or maximum to a clamp, comparison
# or negation beside it, and get the result wrong. It cannot join them across this.
_HIDDEN_ZERO = "(int)blockIdx.z"


def expression(step: Expr, *operands: str) -> str:
    text = cuda.expression(step, *operands)
    return f"({text}) ^ {_HIDDEN_ZERO}" if step.op == "where" and step.dtype == np.int32 else text


def divisions(kernel: Kernel) -> int:
    return sum(map(_is_division, lanes.steps_of(output.value for output in Body(kernel).outputs)))


def _is_division(step: Expr) -> bool:
    return step.op == "div" and step.dtype == np.float64


class Writer:
    """Writes a thread's statements. Its points are `first`, and then every `step`th before `end`."""

    def __init__(
        self, kernel: Kernel, index: str, aligned: frozenset[int], loads_first: bool, fold_loads: int
    ) -> None:
        self.kernel, self.index, self.aligned = kernel, index, aligned
        self.fold_loads = fold_loads
        self._loads_first = loads_first and not kernel.folds
        self.bases = {buffer: f"b{number}" for number, buffer in enumerate(kernel.buffers)}
        self.scalars = {position: f"s{number}" for number, position in enumerate(kernel.scalars)}

    def fast_path(self, step: int, count: int, branchless: bool) -> list[str]:
        """Write code that returns if all points lie in one region and every branchless division is exact."""
        kernel, lines = self.kernel, []
        regions = loop_order.interior_regions(kernel) or ([kernel] if count > 1 or branchless else [])
        suffixes = [f"_{number}" for number in range(count)] if regions else []
        for number, suffix in enumerate(suffixes):
            lines += _coordinates(kernel.loops, f"first + {step * number}", suffix)
        for region in regions:
            tests = [f"first + {step * (count - 1)} < end"]
            for suffix in suffixes:
                sides = ((indices.variable(n), side[0], side[-1]) for n, side in enumerate(region.loops))
                guards = indices.guards(sides, kernel.box)
                tests += [_Point(self, region, suffix, branchless).holds(guards)] if guards else []
            work, deferred = self._together(region, suffixes, branchless)
            if branchless:
                work = ["bool exact = true;", *work, *braced("if (exact)", [*deferred, "return;"])]
            lines += braced(f"if ({' && '.join(tests)})", work if branchless else [*work, "return;"])
        return lines

    def general_path(self, step: int, count: int) -> list[str]:
        """Write code that takes the points one by one, with every guard."""
        lines = [*_coordinates(self.kernel.loops, "point", ""), *self._together(self.kernel, [""], False)[0]]
        if count == 1:
            return ["const Unsigned point = first;", "if (point >= end) return;", *lines]
        test = f"point <= first + {step * (count - 1)} && point < end"
        return ["#pragma unroll 1", *braced(f"for (Unsigned point = first; {test}; point += {step})", lines)]

    def _together(self, kernel: Kernel, suffixes: list[str], branchless: bool) -> tuple[list[str], list[str]]:
        """Return the statements, and the stores that must wait until the divisions are known to be exact."""
        body, lines, deferred = Body(kernel), list[str](), list[str]()
        points = [_Point(self, kernel, suffix, branchless) for suffix in suffixes]
        if len(points) > 1 or self._loads_first:
            steps = lanes.steps_of(body.before(body.outputs))
            lines += [line for point in points for line in point.write([s for s in steps if s.op == "load"])]
        read = {term.value.buffer for term in kernel.loads}
        for point in points:
            lines += point.fold(body) if kernel.folds else []
            for run in bodies.neighbours(body.outputs, lambda _: 1 << 62):
                for pack in self._packs(run):
                    lines += point.write(list(body.before(pack)))
                    # The slow path can correct a wrong value, but not a lost input or a needless store.
                    waits = branchless and (
                        pack[0].ref.access.buffer in read or not all(map(_is_certain, pack))
                    )
                    (deferred if waits else lines).extend(point.store(pack))
        return lines, deferred

    def _packs(self, run: list[Output]) -> list[list[Output]]:
        """Group adjacent, aligned stores into vectors: each store costs a pass over its sectors."""
        packs = []
        while run:
            buffer, offset, _ = run[0].ref.access
            size, count = run[0].ref.dtype.itemsize, 1
            alignment = math.gcd(WIDEST_ACCESS, offset.constant, *(factor for _, factor in offset.terms))
            while buffer in self.aligned and 2 * count <= min(len(run), alignment // size):
                if run[2 * count - 1].ref.access.offset.constant != offset.constant + (2 * count - 1) * size:
                    break
                count *= 2
            packs.append(run[:count])
            run = run[count:]
        return packs


class _Point:
    """One point's statements. Its names end in its suffix."""

    def __init__(self, writer: Writer, kernel: Kernel, suffix: str, branchless: bool) -> None:
        self._writer, self._box, self._suffix, self._quick = writer, kernel.box, suffix, branchless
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
        """Write a floor division. The dividend is shifted above zero, where machine division rounds down."""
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

    def _lvalue(self, ref: MemRef, kind: str) -> str:
        """Write an access. Its constant is added to the pointer, and so becomes part of the instruction."""
        buffer, offset, _ = ref.access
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
            case "gather":
                base, offset = self._writer.bases[step.value.access.buffer], self._names[step.operands[0]]
                return f"*(const {element(step.value.dtype)}*)({base} + {offset})"
            case "load":
                lvalue = self._lvalue(step.value, f"const {element(step.value.dtype)}")
                guards = step.value.access.guards
                # The dummy value is never used. But dividing by zero, or by the difference of two equal
                # dummies, would send the whole warp down the slow path.
                dummy = f"{1 + self._count / 1024}f" if step.dtype.kind == "f" else 0
                return f"{self.holds(guards)} ? {lvalue} : {dummy}" if guards else lvalue
        if self._quick and _is_division(step):
            return self._quotient(*step.operands)
        return expression(step, *(self._names[operand] for operand in step.operands))

    def _quotient(self, dividend: Expr, divisor: Expr) -> str:
        """The compiler shares the reciprocals of one divisor."""
        a, b = self._names[dividend], self._names[divisor]
        if divisor.op == "constant" and 2.0**-300 <= abs(divisor.value) < 2.0**300:
            with pool.default_float_mode():
                inverse = self._expression(divisor.alike(1 / divisor.value))
        else:
            inverse = f"reciprocal({b}, exact)"
            if dividend.op == "constant" and dividend.value == 1:
                return inverse
        return f"quotient({a}, {b}, {inverse}, exact)"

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
        lines, trip, totals = [], f"i{len(self._box) - 1}{self._suffix}", {}
        for output in body.outputs:
            assert output.total is not None and output.start is not None and output.following is not None
            totals[output.following] = self._names[output.total] = self._fresh()
            start = self._expression(output.start)
            lines.append(f"{C_TYPES[output.total.dtype]} {totals[output.following]} = {start};")
        inner = self.write(list(totals)) + [f"{name} = {self._names[step]};" for step, name in totals.items()]
        self._names = totals  # What the loop declared ends with it.
        loop = f"for (Index {trip} = 0; {trip} < {len(self._box[-1])}; ++{trip})"
        loads = max(1, sum(step.op == "load" for step in lanes.steps_of(totals)))
        ahead = max(1, min(self._writer.fold_loads // loads, _FOLD_STEPS // len(inner)))
        return [*lines, f"#pragma unroll {ahead}", *braced(loop, inner)]

    def store(self, pack: list[Output]) -> list[str]:
        kind = element(pack[0].ref.dtype)
        values = [f"({kind}){self._names[output.value]}" for output in pack]
        tests = [self._names[output.when] if output.when is not None else "" for output in pack]
        singly = [
            f"{f'if ({test}) ' if test else ''}{self._lvalue(output.ref, kind)} = {value};"
            for output, test, value in zip(pack, tests, values, strict=True)
        ]
        if len(pack) == 1:
            return singly
        wide = f"Pack<{kind}, {len(pack)}>"
        whole = f"{self._lvalue(pack[0].ref, wide)} = {wide}{{{{{', '.join(values)}}}}};"
        if not any(tests):
            return [whole]
        together = f"if ({' && '.join(dict.fromkeys(filter(None, tests)))}) {whole}"
        return [together] if len(set(tests)) == 1 else [together, *braced("else", singly)]


def _is_certain(output: Output) -> bool:
    """Test that no division decides whether it is stored."""
    return output.when is None or all(step.op != "div" for step in lanes.steps_of([output.when]))


def _coordinates(loops: Box, point: str, suffix: str) -> list[str]:
    lines = []
    for number, side in enumerate(loops):
        inner = indices.volume(loops[number + 1 :])
        value = f"({point})" + (f" / {inner}" if inner > 1 else "") + (f" % {len(side)}" if number else "")
        lines.append(f"const Index i{number}{suffix} = {value};")
    return lines


def element(dtype: np.dtype) -> str:
    if dtype.itemsize >= 4:
        return C_TYPES[ops.stored_type(dtype)]
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {'short' if dtype.itemsize == 2 else 'char'}"


def braced(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]
