"""The kernel that proves a round's trials, and finds the cells that each condition should add.

Bounds are summed from the highest peaks of a condition's trials, and trial by trial only where that fails.
"""

from typing import NamedTuple

import numpy as np

from bitforbit.brain.engine.cohort.tables import PAD, Of, Task
from bitforbit.brain.engine.voltage_bound import LEVEL_BITS, THRESHOLD_LEVEL, UNIT_BITS
from bitforbit.core.jit import kernel
from bitforbit.core.machine import fetch_add

_UNIT = 1 << UNIT_BITS
_NEAR_LEVEL = THRESHOLD_LEVEL * 7 // 8  # of the cells that are added. Lower ones saved no second tries.
_LOWEST_LEVEL = THRESHOLD_LEVEL // 8  # of the cells that only fill up a vector
_MAX_BY_TRIAL = 1 << 18  # bounds. If there are more, all the trials count as failed.
_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Claims(NamedTuple):
    """What a round has found."""

    conditions: np.ndarray  # [condition, Of]
    cells: np.ndarray  # of all networks
    starts: np.ndarray  # [condition, and one more]: its first task
    tasks: np.ndarray
    peaks: np.ndarray
    scales: np.ndarray  # [condition]: `Bound.scale`


class Verdicts(NamedTuple):
    proved: np.ndarray  # [task] bool, which starts as true
    added: np.ndarray  # cells
    spans: np.ndarray  # [condition, 2]: where its own begin and end in `added`
    counters: np.ndarray  # the conditions that threads have taken, and the cells that they have added


class Scratch(NamedTuple):
    """One thread's."""

    sums: np.ndarray  # [cell] uint32: all 0, before and after
    reached: np.ndarray  # the skipped cells that have a bound
    levels: np.ndarray  # theirs
    at_least: np.ndarray  # [level]: how many have reached it
    highest: np.ndarray  # [position]: a simulated cell's peak in any trial, or 0 if it excites none
    by_trial: np.ndarray  # [cell at threshold, trial]: its bound

    @classmethod
    def of(cls, cells: int, max_cells: int) -> "Scratch":
        return cls(
            np.zeros(cells, np.uint32),
            np.empty(cells + 1, np.int32),
            np.empty(cells, np.uint8),
            np.empty(THRESHOLD_LEVEL + 1, np.int64),
            np.empty(max_cells, np.float32),
            np.empty(_MAX_BY_TRIAL),
        )


@kernel
def prove(
    rows: np.ndarray, edges: np.ndarray, shift: int, claims: Claims, verdicts: Verdicts, scratch: Scratch
) -> None:
    """No more cells are added than it takes to show that a set has outgrown the scratch."""
    conditions, cells, starts, tasks, peaks, scales = claims
    (proved, added, spans, counters), (sums, reached, levels, at_least, highest, by_trial) = verdicts, scratch
    mask, max_cells = (1 << shift) - 1, highest.size
    while True:
        condition = fetch_add(counters, 0, 1)
        if condition >= scales.size:
            return
        first, size = conditions[condition, Of.CELLS.value], conditions[condition, Of.CELL_COUNT.value]
        first_task, trials = starts[condition], starts[condition + 1] - starts[condition]
        own, scale, lowest = tasks[first_task, Task.PEAKS.value], scales[condition], _NEAR_LEVEL
        for trial in range(trials):
            for at in range(_u64(size)):
                peak = peaks[_u64(own + trial * size) + at]
                highest[at] = peak if not trial or peak > highest[at] else highest[at]

        count = 0
        for source in range(size):
            begin, end = rows[cells[first + source], 0], rows[cells[first + source], 1]
            if begin == end or edges[begin] < 0:  # A cell's edges all have its sign.
                highest[source] = 0
            units = np.int64(min(highest[source] * scale, float(_UNIT))) + 1
            for index in range(_u64(begin), _u64(end if highest[source] else 0)):
                target = _u64(edges[index] & mask)
                reached[_u64(count)] = target
                count += sums[target] == 0
                sums[target] = min(sums[target] + units * (edges[index] >> shift), _UNIT)
        for source in range(size):
            sums[cells[first + source]] = 0

        listed = over = 0
        for level in range(THRESHOLD_LEVEL + 1):
            at_least[level] = 0
        for i in range(count):
            cell = reached[i]
            level = sums[cell] >> UNIT_BITS - LEVEL_BITS
            reached[listed], levels[listed] = cell, level
            at_least[level] += 1
            listed += level >= _LOWEST_LEVEL
            over += level == THRESHOLD_LEVEL
            sums[cell] = over if level == THRESHOLD_LEVEL else 0  # Its row of `by_trial`, from 1.

        all_fail = over > 0 and (trials == 1 or over * trials > by_trial.size)
        if over and not all_fail:
            for i in range(over * trials):
                by_trial[i] = 0
            for source in range(size):
                cell = cells[first + source]
                for index in range(_u64(rows[cell, 0]), _u64(rows[cell, 1] if highest[source] else 0)):
                    row, weight = np.int64(sums[_u64(edges[index] & mask)]), edges[index] >> shift
                    for trial in range(trials if row else 0):
                        by_trial[(row - 1) * trials + trial] += (
                            peaks[own + trial * size + source] * scale * weight
                        )
            for i in range(over * trials):
                if by_trial[i] >= _UNIT:  # The scale's margin covers rounding.
                    proved[first_task + i % trials] = False
        for trial in range(trials if all_fail else 0):
            proved[first_task + trial] = False

        for level in range(THRESHOLD_LEVEL, 0, -1):
            at_least[level - 1] += at_least[level]
        # A set that stays as it is may go on sharing its network.
        room = at_least[lowest] + -(size + at_least[lowest]) % PAD if at_least[lowest] else 0
        while lowest > _LOWEST_LEVEL and at_least[lowest - 1] <= room:
            lowest -= 1
        wanted = min(at_least[lowest], max_cells + 1)
        spans[condition, 0] = end = fetch_add(counters, 1, wanted)
        spans[condition, 1] = end + wanted
        for i in range(listed):
            sums[reached[i]] = 0
            if levels[i] >= lowest and end < spans[condition, 1]:
                added[end] = reached[i]
                end += 1
