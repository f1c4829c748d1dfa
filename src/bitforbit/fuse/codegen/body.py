"""A kernel's terms as lane expressions, shared by both back ends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr
from bitforbit.fuse.ir import ops, reductions
from bitforbit.fuse.plan.statements import Routine
from bitforbit.fuse.plan.terms import Access, Kernel, Term

LEAVES = ("load", "guard", "index", "scalar")  # Steps that lanes do not know, and each back end writes.


class MemRef(NamedTuple):
    """An element in memory: the value of a load step."""

    access: Access
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Output:
    """A store. With a fold, `total` starts at `start` and becomes `following` at each trip."""

    ref: MemRef
    value: Expr  # In the lanes of `ops.stored_type`.
    when: Expr | None
    total: Expr | None = None
    start: Expr | None = None
    following: Expr | None = None


class Body:
    def __init__(self, kernel: Kernel) -> None:
        exprs: dict[Term, Expr] = {}
        self._loads: dict[tuple, list[Expr]] = {}
        for term in kernel.terms:
            exprs[term] = self._expanded(term, [exprs[operand] for operand in term.operands])
        self.outputs: list[Output] = []
        for access, value, when, combine in kernel.stores:
            dtype, lane = value.dtype, ops.lane_type(value.dtype)
            ref, condition = MemRef(access, dtype), None if when.kind == "constant" else exprs[when]
            if combine is None:
                self.outputs.append(Output(ref, ops.to_memory(exprs[value], dtype), condition))
                continue
            total = Expr("total", lane)
            start = lanes.constant(reductions.identity(combine, dtype).astype(lane), lane)
            following = ops.evaluate(combine, dtype, [total, exprs[value]])
            stored = ops.to_memory(following, dtype)
            self.outputs.append(Output(ref, stored, condition, total, start, following))

    def _expanded(self, term: Term, operands: list[Expr]) -> Expr:
        lane = ops.lane_type(term.dtype)
        if term.kind == "apply":
            return ops.evaluate(term.value, term.dtype, operands)
        if term.kind == "constant":
            return lanes.constant(term.value.astype(lane), lane)
        if term.kind == "gather":
            step = Expr(
                "gather", ops.stored_type(term.dtype), tuple(operands), MemRef(term.value, term.dtype)
            )
            return ops.from_memory(step, term.dtype)
        if term.kind != "load":
            return Expr(term.kind, lane, value=term.value)
        step = Expr("load", ops.stored_type(term.dtype), value=MemRef(term.value, term.dtype))
        self._loads.setdefault(term.value[:2], []).append(step)
        return ops.from_memory(step, term.dtype)

    def before(self, outputs: list[Output]) -> Iterator[Expr]:
        """Yield what must be computed before these stores: their values, and loads of what they overwrite."""
        for output in outputs:
            yield output.value
            yield from [output.when] if output.when is not None else []
            yield from self._loads.get(output.ref.access[:2], [])


class Leaf(NamedTuple):
    """The value of a routine's step that takes words: the first of them, and what lies in memory."""

    word: int
    dtype: np.dtype
    spacing: str


class RoutineBody:
    """A routine's `stored` value and its `target`. With trips, the other attributes are as in an `Output`."""

    def __init__(self, routine: Routine) -> None:
        self.words, exprs = routine.loops, list[Expr]()
        for kind, dtype, detail, positions in routine.instructions:
            operands = tuple(exprs[position] for position in positions)
            if kind == "apply":
                exprs.append(ops.evaluate(detail, dtype, operands))
                continue
            in_memory = kind in ("load", "gather")
            lane = ops.stored_type(dtype) if in_memory else ops.lane_type(dtype)
            self.target = Expr(kind, lane, operands, Leaf(self.words, dtype, detail))
            exprs.append(ops.from_memory(self.target, dtype) if in_memory else self.target)
            self.words += 1 + routine.loops * (kind in ("load", "index"))
        self.following, lane = exprs[routine.value], ops.lane_type(dtype)
        self.total = Expr("total", lane) if routine.loops > routine.rank else None
        if routine.combine and self.total is not None:
            start = reductions.scan_start if routine.mode == "scan" else reductions.identity
            self.start = lanes.constant(start(routine.combine, dtype).astype(lane), lane)
            self.following = ops.evaluate(routine.combine, dtype, [self.total, self.following])
        elif routine.combine:
            wide = routine.instructions[routine.value].dtype
            so_far = ops.evaluate("cast", wide, [exprs[-1]]) if wide != dtype else exprs[-1]
            combined = ops.evaluate(routine.combine, wide, [so_far, self.following])
            self.following = ops.evaluate("cast", dtype, [combined]) if wide != dtype else combined
        self.stored = ops.to_memory(self.following, dtype)


def neighbours(outputs: list[Output], reach: Callable[[Output], int]) -> list[list[Output]]:
    """Group the stores that lie within `reach` bytes of each other at every point, in ascending runs."""
    rows: dict[tuple, list[Output]] = {}
    for output in outputs:
        rows.setdefault((output.ref.access.buffer, output.ref.access.offset.terms), []).append(output)
    runs: list[list[Output]] = []
    for row in rows.values():
        first = None
        for output in sorted(row, key=lambda store: store.ref.access.offset.constant):
            offset, size = output.ref.access.offset.constant, output.ref.dtype.itemsize
            if first is None or offset + size - first > reach(output) or (offset - first) % size:
                first = offset
                runs.append([])
            runs[-1].append(output)
    return runs
