"""The CPU kernel that steps cells, one window and one part of a group at a time.

A task sums its own part's input from the log of spikes, so threads share nothing else and need no atomics.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.cpu.delivery import AHEAD, QUEUE, RUN_ROOM, Fanout, delivery
from bitforbit.brain.engine.cpu.input_events import rank
from bitforbit.brain.engine.cpu.integration import SCRATCH, Inputs, integration
from bitforbit.brain.engine.spike_log import MAX_WINDOW
from bitforbit.brain.models.stepping import Model
from bitforbit.core.jit import kernel
from bitforbit.core.lanes.vectors import WIDTH
from bitforbit.core.machine import acquire, empty, fetch_add, fetch_max, zeros
from bitforbit.core.pool import wait_for

# A trial's counters. Those that threads use at different times lie a cache line apart, as do parts' CLAIMED.
LINE = 16
LOGGED, FINISHED, PUBLISHED, CLAIMED = 0, 1, LINE, 2 * LINE

_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Clock(NamedTuple):
    start: int
    stop: int
    window: int
    delay: int
    refractory: int


class Driven(NamedTuple):
    """The driven cells of one group."""

    local_indices: np.ndarray  # int32, ascending
    drive_indices: np.ndarray  # int32: among all driven cells


class Log(NamedTuple):
    """One trial's spikes."""

    starts: np.ndarray  # [windows + 1] int64
    records: np.ndarray


@functools.cache
def kernel_for(model: Model, many_parts: bool) -> Any:
    """`many_parts` adds the code for more than `FEW_PARTS`, which takes a tenth longer to compile."""
    integrate, deliver = integration(model), delivery(model.has_efficacy, many_parts)
    fire_freely = model.driven_fire_freely

    def work(
        state: np.ndarray,
        state_ints: np.ndarray,
        constants: tuple[Any, Any],
        inputs: Inputs,
        cells: np.ndarray,
        fanout: Fanout,
        driven: Driven,
        stimuli: np.ndarray,
        clock: Clock,
        before: Log,
        log: Log,
        counters: np.ndarray,
        home_part: int,
        traces: np.ndarray,
        variable: int,
    ) -> None:
        """Simulate a trial together with other threads; or, given no counters, replay a log to one part.

        A thread leaves a window only when all its parts are claimed, so whoever is waited for is already at
        work. It tries `home_part` first, which keeps that part's state in its own cache.
        """
        window, size, parts = clock.window, fanout.part, len(fanout.pieces)
        windows = log.starts.size - 1
        max_spikes = window if fire_freely else -(-window // (clock.refractory + 1))  # of one cell
        queue = zeros(MAX_WINDOW + 2 * min(QUEUE, fanout.pieces.shape[1] * max_spikes) + AHEAD, np.int64)
        run = empty(2 * RUN_ROOM, fanout.edges.dtype)
        sums = zeros(window * size + MAX_WINDOW * WIDTH, np.int32)
        events = zeros(size + WIDTH, np.uint32)
        spikes, scratch = empty(size * max_spikes, log.records.dtype), zeros(SCRATCH, state.dtype)
        traced = empty(window * size if traces.size else 0, state.dtype)

        back, ahead = divmod(clock.delay, window)  # Dividing in the loop would cost a quiet window much.
        windows_before, writes, index, part, parts_left = (
            before.starts.size - 1,
            counters.size > 0,
            -1,
            home_part,
            0,
        )
        while True:
            if parts_left:
                part, parts_left = part + 1 if part + 1 < parts else 0, parts_left - 1
            else:
                index, part, parts_left = index + 1, home_part, parts - 1 if writes else 0
            if index >= windows:
                return
            if writes:
                claim = CLAIMED + LINE * part
                if acquire(counters, claim) > index or fetch_max(counters, claim, index + 1) > index:
                    continue
                wait_for(counters, PUBLISHED, index)
            now, first = clock.start + index * window, part * size
            steps = min(window, clock.stop - now)

            for source in range(max(index - back - (ahead > 0), -windows_before), index - back + 1):
                starts, records = log if source >= 0 else before
                log_window = source if source >= 0 else source + starts.size - 1
                began = clock.start + source * window
                for at in range(starts[log_window], starts[log_window + 1], QUEUE):
                    spikes_here = records[at : min(at + QUEUE, starts[log_window + 1])]
                    deliver(
                        fanout, part, spikes_here, began, began + clock.delay - now, steps, queue, run, sums
                    )
            for i in range(
                _u64(rank(driven.local_indices, first)), _u64(rank(driven.local_indices, first + size))
            ):
                events[_u64(driven.local_indices[i] - first)] = stimuli[
                    _u64(index), _u64(driven.drive_indices[i])
                ]
            count = integrate(
                state, state_ints, constants, inputs, cells, first, size, now, steps, clock.refractory,
                sums, events, scratch, traced, variable, spikes,
            )  # fmt: skip

            if traces.size:
                for slot in range(steps):
                    for cell in range(first, min(first + size, cells.size)):
                        traces[now - clock.start + slot, cell] = traced[slot * size + cell - first]
            if writes:
                at = fetch_add(counters, LOGGED, count)
                for i in range(count):
                    log.records[_u64(at + i)] = spikes[_u64(i)]
                if fetch_add(counters, FINISHED, 1) + 1 == (index + 1) * parts:
                    log.starts[index + 1] = acquire(counters, LOGGED)
                    fetch_add(counters, PUBLISHED, 1)
                    parts_left = 0

    return kernel(work, f"{model.name}{many_parts:d}")
