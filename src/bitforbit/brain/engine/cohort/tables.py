"""A cohort's conditions as the flat tables that its kernels read, on either device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.plan import Plan

PAD = 32  # A warp, or the widest vector, steps so many cells for the price of one.

# The columns of `Tables.conditions`. A plural names where an array begins: in `reals` for PARAMETERS and
# CURRENTS, in `Networks.cells` for CELLS, and otherwise in `integers`.
Of = IntEnum(
    "Of",
    "STOPS SEGMENT_COUNT LIMITS COLUMN_COUNT EVENTS EVENT_COUNT CURRENT_STOPS CURRENT_SEGMENT_COUNT CURRENTS "
    "CURRENT_COLUMN_COUNT PARAMETERS REFRACTORY STIMULUS_STOP LATE_START LAST_STOP "
    "DRIVEN_COUNT SILENCES SILENCE_COUNT CELLS CELL_COUNT",
    start=0,
)
# The rows of `Networks.cells`: a cell's index, its column of rates, its id, its edges and its read-outs.
Row = IntEnum("Row", "CELL COLUMN ID_LOW ID_HIGH FIRST_EDGE LAST_EDGE FIRST_READOUT LAST_READOUT", start=0)
# The columns of `Launch.tasks`. A task is a trial of a condition, up to a step. PEAKS is where its own begin.
Task = IntEnum("Task", "CONDITION TRIAL STOP PEAKS", start=0)
# The columns of `Results.totals`. A trial is ABANDONED if its spikes overflow, or its state is not finite.
Total = IntEnum("Total", "SPIKES ACTIVE LATE ABANDONED", start=0)


@dataclass(frozen=True, eq=False)
class Condition:
    """Some trials of a plan, with other cells stimulated or silenced. Many may share the plan's tables."""

    plan: Plan
    cells: np.ndarray  # int32: those to simulate at first, from the driven ones on in the order of the plan's
    columns: np.ndarray  # [2, some first cells] int32: their columns of the plan's rates, and of its currents
    driven: int
    silences: np.ndarray
    trials: np.ndarray | None = None  # [trial] bool: those that are wanted, if not all
    is_seeded: bool = False  # whether `cells` are those that a similar condition has needed

    @classmethod
    def of(cls, plan: Plan) -> "Condition":
        driven, injected = plan.drive.cells, plan.currents.cells
        cells = driven
        if plan.required.size > driven.size:
            cells = np.concatenate([driven, np.setdiff1d(plan.required, driven)])
        columns = np.zeros((2, cells.size), np.int32)
        columns[0, : driven.size] = plan.drive.columns
        if injected.size:
            order = np.argsort(cells)
            columns[1, order[np.searchsorted(cells, injected, sorter=order)]] = plan.currents.columns
        return cls(plan, cells, columns, driven.size, plan.silences)

    def substituted(self, at: int, cells: np.ndarray) -> "Condition":
        """With these cells, which it does not have yet, all stimulated as the one at a position was."""
        is_driven = at < self.driven
        end = self.driven if is_driven else self.cells.size  # Timed events go by position, so none may move.
        order = np.arange(self.cells.size + cells.size - 1)
        order[end:] -= cells.size - 1
        order[end : end + cells.size - 1] = at
        taken = self.cells[order]
        taken[order == at] = cells
        driven = self.driven + is_driven * (cells.size - 1)
        return replace(self, cells=taken, columns=self.columns[:, order], driven=driven)


def shape_of(plan: Plan) -> tuple[Any, ...]:
    """What all plans of a cohort have in common."""
    return plan.model, plan.delay, plan.steps, plan.trials, plan.key, plan.request.parameters.dt_ms


def bytes_of(plan: Plan) -> int:
    """Of the tables that a cohort holds for a plan."""
    return sum(array.nbytes for array in (plan.initial, *plan.drive, *plan.currents, plan.silences))


class Tables(NamedTuple):
    conditions: np.ndarray  # [condition, Of] int64
    integers: np.ndarray  # int64
    reals: np.ndarray  # in the model's type. The plan's constants are followed by its safe level of g.


class Readouts(NamedTuple):
    """Sets of cells whose spikes are counted."""

    starts: np.ndarray  # [cell, and one more] int32: where its own begin in `members`
    members: np.ndarray  # int32: the read-outs of each cell
    windows: np.ndarray  # [read-out, 2] int32: the first step that counts, and the one after the last


class Networks(NamedTuple):
    """Sets of cells, one after another, each with the edges among its own. Their targets are positions."""

    cells: np.ndarray  # [Row, position] int32
    initial: np.ndarray  # [row, position]: as `Plan.initial`
    edges: np.ndarray


class Launch(NamedTuple):
    conditions: np.ndarray  # some rows of `Tables.conditions`, with CELLS and CELL_COUNT
    tasks: np.ndarray  # [task, Task] int64, by condition
    networks: Networks
    costs: np.ndarray  # [task] int64: its steps of cells and its deliveries, if all cells keep firing


class Results(NamedTuple):
    totals: np.ndarray  # [task, Total] int32
    counts: np.ndarray  # [task, read-out] int32
    first_steps: np.ndarray  # the same, as uint32: all ones without a spike. No columns unless asked for.
    peaks: np.ndarray  # float32, for each cell of each task; see voltage_bound.py


class _Joined:
    """Collects arrays, and tells where each will begin."""

    def __init__(self, dtype: np.dtype) -> None:
        self._arrays, self._size = [np.zeros(0, dtype)], 0

    def add(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        self._size += array.size
        return self._size - array.size

    def array(self) -> np.ndarray:
        return np.concatenate(self._arrays, axis=None, dtype=self._arrays[0].dtype)


def tables_of(conditions: Sequence[Condition]) -> Tables:
    integers, reals = _Joined(np.dtype(np.int64)), _Joined(conditions[0].plan.model.dtype)

    def shared(plan: Plan) -> tuple[int, ...]:
        drive, currents, late = plan.drive, plan.currents, plan.ignition_window
        safe_g = plan.safe_g[1] if plan.safe_g else -np.inf
        return (
            integers.add(drive.stops), drive.stops.size, integers.add(drive.limits), drive.limits.shape[1],
            integers.add(drive.events), drive.events.size, integers.add(currents.stops), currents.stops.size,
            reals.add(currents.table), currents.table.shape[1], reals.add(np.append(plan.constants, safe_g)),
            plan.refractory, plan.request.stimulus_stop, late.start if late else plan.last_stop,
            plan.last_stop,
        )  # fmt: skip

    of_plans = {plan: shared(plan) for plan in dict.fromkeys(each.plan for each in conditions)}
    rows = [
        (*of_plans[each.plan], each.driven, integers.add(each.silences), each.silences.size, 0, 0)
        for each in conditions
    ]
    return Tables(np.array(rows, np.int64), integers.array(), reals.array())
