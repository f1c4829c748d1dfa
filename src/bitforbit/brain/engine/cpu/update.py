"""The CPU kernel that steps cells, one window and one part of a group at a time.

A task sums its own part's input from the log of spikes, so threads share nothing else and need no atomics.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine import voltage_bound
from bitforbit.brain.engine.cpu.input_events import rank
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW
from bitforbit.brain.models import PEAK, PSP_G, PSP_V, REFRACTORY_END, SPIKES, G, Model, V
from bitforbit.core import lanes
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH, load, nonzero, splat, store, to_numba
from bitforbit.core.machine import acquire, fetch_add, fetch_max, lowest_bit, prefetch
from bitforbit.core.pool import wait_for

# A trial's counters. Those that threads use at different times lie a cache line apart, as do parts' CLAIMED.
LINE = 16
LOGGED, FINISHED, PUBLISHED, CLAIMED = 0, 1, LINE, 2 * LINE

_LINES = 8  # A piece is a row's edges into one part. The hardware prefetches beyond so many cache lines.
_AHEAD = 5  # pieces between a prefetch and its use: about the latency of the last-level cache
_FEW, _QUEUE = 64, 1 << 16  # the fewest spikes that are sorted, and the most at a time
_LOW = 0xFFFFFFFF
_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Clock(NamedTuple):
    start: int
    stop: int
    window: int
    delay: int
    refractory: int


class Fanout(NamedTuple):
    """The edges that a spike of each source sends into each part of the targets."""

    local: np.ndarray  # [cell] int32: its index among the sources
    cuts: np.ndarray  # [parts + 1, source] int32: where its edges into each part begin
    edges: np.ndarray
    shift: int
    part: int  # cells, a multiple of WIDTH
    silences: np.ndarray


class Driven(NamedTuple):
    """The driven cells of one group."""

    local_indices: np.ndarray  # int32, ascending
    drive_indices: np.ndarray  # int32: among all driven cells


class Log(NamedTuple):
    """One trial's spikes."""

    starts: np.ndarray  # [windows + 1] int64
    records: np.ndarray


@routine
def _piece(fanout: Fanout, part: int, cell: int, step: int) -> int:
    """The edges that a spike sends into a part, as `end << 32 | begin`."""
    if fanout.silences.size and rank(fanout.silences, (cell << 32 | step) + 1) & 1:
        return 0
    source = _u64(fanout.local[_u64(cell)])
    return np.int64(fanout.cuts[_u64(part + 1), source]) << 32 | fanout.cuts[_u64(part), source]


@routine
def _add(fanout: Fanout, piece: int, row: int, sums: np.ndarray) -> None:
    edges, shift = fanout.edges, fanout.shift
    for at in range(_u64(piece & _LOW), _u64(piece >> 32)):
        edge = edges[at]
        sums[_u64(row + (edge & (1 << shift) - 1))] += edge >> shift


@routine
def _deliver(
    fanout: Fanout, part: int, records: np.ndarray, step: int, lag: int, steps: int, queue: Any, sums: Any
) -> None:
    """Add to sums[slot, cell] the spikes of the window that began on `step`. They arrive `lag` slots on."""
    if records.size < _FEW:
        for record in records:
            slot = np.int64(record >> CELL_BITS)
            if 0 <= slot + lag < steps:
                piece = _piece(fanout, part, np.int64(record & CELL_MASK), step + slot)
                _add(fanout, piece, (slot + lag - part) * fanout.part, sums)
        return

    # Sorted by slot, the spikes add to one row of the sums at a time, which stays in cache.
    fill, pieces = queue[:MAX_WINDOW], queue[MAX_WINDOW:]
    fill[:] = 0
    for record in records:
        fill[_u64(record >> CELL_BITS)] += 1
    size = 0
    for i in range(MAX_WINDOW):
        count, fill[i] = fill[i], size
        size += count
    for record in records:
        slot = np.int64(record >> CELL_BITS)
        pieces[_u64(fill[_u64(slot)])] = _piece(fanout, part, np.int64(record & CELL_MASK), step + slot)
        fill[_u64(slot)] += 1

    for i in range(max(0, -lag), min(MAX_WINDOW, steps - lag)):
        for at in range(_u64(fill[i - 1] if i else 0), _u64(fill[i])):
            upcoming = pieces[at + _u64(_AHEAD)]
            for line in range(_LINES):
                prefetch(fanout.edges, min((upcoming & _LOW) + 16 * line, upcoming >> 32))
            _add(fanout, pieces[at], (i + lag - part) * fanout.part, sums)


@functools.cache
def kernel_for(model: Model) -> Any:
    step, subthreshold, apply_reset, track = map(
        to_numba, (model.step, model.subthreshold, model.apply_reset, voltage_bound.track(model.dtype))
    )
    narrow = to_numba(lanes.trace(lambda x: x.astype(np.int32), x=model.int_dtype))
    widen = to_numba(lanes.trace(lambda x: x.astype(model.int_dtype), x=np.int32))
    no_refractory = bool(model.stimulated)  # Driven cells may then fire on every step.

    @routine
    def integrate(
        state: np.ndarray,
        state_ints: np.ndarray,
        constants: tuple[Any, Any],
        cells: np.ndarray,
        first: int,
        part: int,
        now: int,
        steps: int,
        refractory: int,
        sums: np.ndarray,
        events: np.ndarray,
        voltages: np.ndarray,
        spikes: np.ndarray,
    ) -> int:
        """Step a part through a window, clearing its input. `state_ints` is the state's view as integers."""
        count, row, spare = 0, state.shape[1], events.size - WIDTH
        for offset in range(0, min(part, row - first), WIDTH):
            at = first + offset
            v, g = load(state, V * row + at), load(state, G * row + at)
            (refractory_end,) = narrow(load(state_ints, REFRACTORY_END * row + at))
            fired, stimuli = splat(np.uint32(0)), load(events, offset)
            store(events, offset, fired)
            if steps <= refractory + 1 and not voltages.size and not (no_refractory and nonzero(stimuli)):
                slot, bit = 0, 1
                while bit != 1 << steps:  # LLVM would unroll a counted loop, and then spill v and g.
                    arriving = load(sums, slot * part + offset)
                    store(sums, slot * part + offset, splat(np.int32(0)))
                    v, g, stimuli = subthreshold(
                        v, g, refractory_end, stimuli, arriving, now + slot, bit, constants[0]
                    )
                    slot, bit = slot + 1, 2 * bit
                v, g, refractory_end, fired = apply_reset(
                    v, g, refractory_end, stimuli, now, refractory, constants[0]
                )
            else:
                for slot in range(steps):
                    arriving, then = load(sums, slot * part + offset), now + slot
                    store(sums, slot * part + offset, splat(np.int32(0)))
                    v, g, refractory_end, fired = step(
                        v, g, refractory_end, fired, arriving, stimuli,
                        then, then + refractory + 1, 1 << slot, constants[0],
                    )  # fmt: skip
                    if voltages.size:
                        store(voltages, slot * part + offset, v)
            store(state, V * row + at, v)
            store(state, G * row + at, g)

            psp_v, psp_g = load(state, PSP_V * row + at), load(state, PSP_G * row + at)
            peak, total = load(state, PEAK * row + at), narrow(load(state_ints, SPIKES * row + at))[0]
            psp_v, psp_g, peak, total = track(psp_v, psp_g, peak, total, fired, constants[1])
            store(state, PSP_V * row + at, psp_v)
            store(state, PSP_G * row + at, psp_g)

            firing = nonzero(fired)
            if firing:
                store(state_ints, REFRACTORY_END * row + at, widen(refractory_end)[0])
                store(state, PEAK * row + at, peak)
                store(state_ints, SPIKES * row + at, widen(total)[0])
                store(events, spare, fired)
                while firing:
                    lane = lowest_bit(firing)
                    firing &= firing - 1
                    slots = np.int64(events[_u64(spare + lane)])
                    while slots:
                        spikes[_u64(count)] = lowest_bit(slots) << CELL_BITS | cells[_u64(at + lane)]
                        count += 1
                        slots &= slots - 1
        return count

    def work(
        state: np.ndarray,
        state_ints: np.ndarray,
        constants: tuple[Any, Any],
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
    ) -> None:
        """Simulate a trial together with other threads; or, given no counters, replay a log to one part.

        A thread leaves a window only when all its parts are claimed, so whoever is waited for is already at
        work. It tries `home_part` first, which keeps that part's state in its own cache.
        """
        window, size, parts = clock.window, fanout.part, len(fanout.cuts) - 1
        windows = log.starts.size - 1
        max_spikes = window if no_refractory else -(-window // (clock.refractory + 1))  # of one cell
        queue = np.zeros(MAX_WINDOW + min(_QUEUE, fanout.cuts.shape[1] * max_spikes) + _AHEAD, np.int64)
        sums = np.zeros(window * size + 16, np.int32)
        sums = sums[-np.int64(sums.ctypes.data) % 64 // 4 :]  # A vector then takes whole cache lines.
        events = np.zeros(size + WIDTH, np.uint32)
        spikes = np.empty(size * max_spikes, np.uint32)
        voltages = np.empty(window * size if traces.size else 0, state.dtype)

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
                for at in range(starts[log_window], starts[log_window + 1], _QUEUE):
                    spikes_here = records[at : min(at + _QUEUE, starts[log_window + 1])]
                    _deliver(fanout, part, spikes_here, began, began + clock.delay - now, steps, queue, sums)
            for i in range(
                _u64(rank(driven.local_indices, first)), _u64(rank(driven.local_indices, first + size))
            ):
                events[_u64(driven.local_indices[i] - first)] = stimuli[
                    _u64(index), _u64(driven.drive_indices[i])
                ]
            count = integrate(
                state, state_ints, constants, cells, first, size, now, steps, clock.refractory,
                sums, events, voltages, spikes,
            )  # fmt: skip

            if traces.size:
                for slot in range(steps):
                    for cell in range(first, min(first + size, cells.size)):
                        traces[now - clock.start + slot, cell] = voltages[slot * size + cell - first]
            if writes:
                at = fetch_add(counters, LOGGED, count)
                for i in range(count):
                    log.records[_u64(at + i)] = spikes[_u64(i)]
                if fetch_add(counters, FINISHED, 1) + 1 == (index + 1) * parts:
                    log.starts[index + 1] = acquire(counters, LOGGED)
                    fetch_add(counters, PUBLISHED, 1)
                    parts_left = 0

    return kernel(work, model.name)
