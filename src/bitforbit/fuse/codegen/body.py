"""A kernel's terms as lanes, in the order in which both back ends write them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr
from bitforbit.fuse.ir import ops, reductions
from bitforbit.fuse.plan.terms import Access, Kernel, Term

LEAVES = ("load", "guard", "index", "scalar")  # Steps that lanes do not know, and each back end writes.


class Cell(NamedTuple):
    """An element of memory: the value of a load step."""

    access: Access
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Output:
    """A store. With a fold, `total` starts at `start` and becomes `following` at each turn."""

    cell: Cell
    value: Expr  # In the lanes of `operations.stored_type`.
    when: Expr | None
    total: Expr | None = None
    start: Expr | None = None
    following: Expr | None = None


class Body:
    def __init__(self, kernel: Kernel) -> None:
        made: dict[Term, Expr] = {}
        self._loads: dict[tuple, list[Expr]] = {}
        for term in kernel.terms:
            made[term] = self._expanded(term, [made[each] for each in term.operands])
        self.outputs: list[Output] = []
        for access, value, when, combine in kernel.stores:
            dtype, lane = value.dtype, ops.lane_type(value.dtype)
            cell, condition = Cell(access, dtype), None if when.kind == "constant" else made[when]
            if combine is None:
                self.outputs.append(Output(cell, ops.to_memory(made[value], dtype), condition))
                continue
            total, start = (
                Expr("total", lane),
                lanes.constant(reductions.identity(combine, dtype).astype(lane), lane),
            )
            following = ops.evaluate(combine, dtype, [total, made[value]])
            stored = ops.to_memory(following, dtype)
            self.outputs.append(Output(cell, stored, condition, total, start, following))

    def _expanded(self, term: Term, operands: list[Expr]) -> Expr:
        lane = ops.lane_type(term.dtype)
        if term.kind == "apply":
            return ops.evaluate(term.value, term.dtype, operands)
        if term.kind == "constant":
            return lanes.constant(term.value.astype(lane), lane)
        if term.kind != "load":
            return Expr(term.kind, lane, value=term.value)
        step = Expr("load", ops.stored_type(term.dtype), value=Cell(term.value, term.dtype))
        self._loads.setdefault(term.value[:2], []).append(step)
        return ops.from_memory(step, term.dtype)

    def before(self, outputs: list[Output]) -> Iterator[Expr]:
        """What must be known before these stores: their values, and whatever they overwrite."""
        for output in outputs:
            yield output.value
            yield from [output.when] if output.when is not None else []
            yield from self._loads.get(output.cell.access[:2], [])


def neighbours(outputs: list[Output], reach: Callable[[Output], int]) -> list[list[Output]]:
    """Stores that lie within `reach` bytes of each other at every point, in ascending runs."""
    rows: dict[tuple, list[Output]] = {}
    for output in outputs:
        rows.setdefault((output.cell.access.buffer, output.cell.access.offset.terms), []).append(output)
    runs: list[list[Output]] = []
    for row in rows.values():
        first = None
        for output in sorted(row, key=lambda each: each.cell.access.offset.constant):
            at, size = output.cell.access.offset.constant, output.cell.dtype.itemsize
            if first is None or at + size - first > reach(output) or (at - first) % size:
                first = at
                runs.append([])
            runs[-1].append(output)
    return runs
