"""The CPU kernel that takes cells through time, a window and a part of them at a time.

A task sums its own part's input from the log of spikes, so threads share nothing else and need no atomics.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine import voltage_bound
from bitforbit.brain.engine.cpu.input_events import rank
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW
from bitforbit.brain.models import EFFECT_G, EFFECT_V, PEAK, READY, SPIKES, G, Model, V
from bitforbit.core import lanes
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH, load, nonzero, splat, store, to_numba
from bitforbit.core.machine import acquire, fetch_add, fetch_max, lowest_bit, prefetch
from bitforbit.core.pool import wait_for

# A trial's counters. What threads want at different times is a LINE apart, as is each part's CLAIMED.
LINE = 16
LOGGED, FINISHED, PUBLISHED, CLAIMED = 0, 1, LINE, 2 * LINE

_LINES = 8  # of a piece that are prefetched; the processor sees for itself that a longer one goes on
_AHEAD = 5  # Pieces of rows between a prefetch and its use: about the latency of the last cache.
_FEW, _QUEUE = 64, 1 << 16  # the fewest spikes that are sorted, and the most at a time
_LOW = 0xFFFFFFFF
_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Clock(NamedTuple):
    start: int
    stop: int
    window: int
    delay: int
    refractory: int


class Wires(NamedTuple):
    place: np.ndarray  # [cell] int32: its number among the sources
    cuts: np.ndarray  # [parts + 1, source] int32: where its edges into each part begin
    edges: np.ndarray
    shift: int
    part: int  # cells, a multiple of WIDTH
    silences: np.ndarray


class Driven(NamedTuple):
    """The driven cells of one group."""

    places: np.ndarray  # int32, ascending
    numbers: np.ndarray  # int32: in the whole drive


class Log(NamedTuple):
    """One trial's spikes."""

    starts: np.ndarray  # [windows + 1] int64
    records: np.ndarray


@routine
def _piece(wires: Wires, part: int, cell: int, step: int) -> int:
    """The edges that a spike sends into a part, as `end << 32 | begin`."""
    if wires.silences.size and rank(wires.silences, (cell << 32 | step) + 1) & 1:
        return 0
    source = _u64(wires.place[_u64(cell)])
    return np.int64(wires.cuts[_u64(part + 1), source]) << 32 | wires.cuts[_u64(part), source]


@routine
def _add(wires: Wires, piece: int, row: int, sums: np.ndarray) -> None:
    edges, shift = wires.edges, wires.shift
    for at in range(_u64(piece & _LOW), _u64(piece >> 32)):
        edge = edges[at]
        sums[_u64(row + (edge & (1 << shift) - 1))] += edge >> shift


@routine
def _deliver(
    wires: Wires, part: int, records: np.ndarray, step: int, lag: int, steps: int, queue: Any, sums: Any
) -> None:
    """Add to sums[slot, cell] the spikes of the window that began on `step`. They arrive `lag` slots on."""
    if records.size < _FEW:
        for record in records:
            slot = np.int64(record >> CELL_BITS)
            if 0 <= slot + lag < steps:
                piece = _piece(wires, part, np.int64(record & CELL_MASK), step + slot)
                _add(wires, piece, (slot + lag - part) * wires.part, sums)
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
        pieces[_u64(fill[_u64(slot)])] = _piece(wires, part, np.int64(record & CELL_MASK), step + slot)
        fill[_u64(slot)] += 1

    for i in range(max(0, -lag), min(MAX_WINDOW, steps - lag)):
        for at in range(_u64(fill[i - 1] if i else 0), _u64(fill[i])):
            coming = pieces[at + _u64(_AHEAD)]
            for line in range(_LINES):
                prefetch(wires.edges, min((coming & _LOW) + 16 * line, coming >> 32))
            _add(wires, pieces[at], (i + lag - part) * wires.part, sums)


@functools.cache
def kernel_for(model: Model) -> Any:
    step, drift, settle, track = map(
        to_numba, (model.step, model.drift, model.settle, voltage_bound.track(model.dtype))
    )
    narrow = to_numba(lanes.trace(lambda x: x.astype(np.int32), x=model.whole))
    widen = to_numba(lanes.trace(lambda x: x.astype(model.whole), x=np.int32))
    unbarred = bool(model.stimulated)  # Driven cells may then fire on every step.

    @routine
    def integrate(
        state: np.ndarray,
        whole: np.ndarray,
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
        """Step a part through a window, clearing its input. `whole` is the state's view as integers."""
        count, row, spare = 0, state.shape[1], events.size - WIDTH
        for offset in range(0, min(part, row - first), WIDTH):
            at = first + offset
            v, g = load(state, V * row + at), load(state, G * row + at)
            (ready,) = narrow(load(whole, READY * row + at))
            fired, stimuli = splat(np.uint32(0)), load(events, offset)
            store(events, offset, fired)
            if steps <= refractory + 1 and not voltages.size and not (unbarred and nonzero(stimuli)):
                slot, bit = 0, 1
                while bit != 1 << steps:  # LLVM would unroll a counted loop, and then spill v and g.
                    arriving = load(sums, slot * part + offset)
                    store(sums, slot * part + offset, splat(np.int32(0)))
                    v, g, stimuli = drift(v, g, ready, stimuli, arriving, now + slot, bit, constants[0])
                    slot, bit = slot + 1, 2 * bit
                v, g, ready, fired = settle(v, g, ready, stimuli, now, refractory, constants[0])
            else:
                for slot in range(steps):
                    arriving, then = load(sums, slot * part + offset), now + slot
                    store(sums, slot * part + offset, splat(np.int32(0)))
                    v, g, ready, fired = step(
                        v, g, ready, fired, arriving, stimuli,
                        then, then + refractory + 1, 1 << slot, constants[0],
                    )  # fmt: skip
                    if voltages.size:
                        store(voltages, slot * part + offset, v)
            store(state, V * row + at, v)
            store(state, G * row + at, g)

            effect_v, effect_g = load(state, EFFECT_V * row + at), load(state, EFFECT_G * row + at)
            peak, total = load(state, PEAK * row + at), narrow(load(whole, SPIKES * row + at))[0]
            effect_v, effect_g, peak, total = track(effect_v, effect_g, peak, total, fired, constants[1])
            store(state, EFFECT_V * row + at, effect_v)
            store(state, EFFECT_G * row + at, effect_g)

            firing = nonzero(fired)
            if firing:
                store(whole, READY * row + at, widen(ready)[0])
                store(state, PEAK * row + at, peak)
                store(whole, SPIKES * row + at, widen(total)[0])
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
        whole: np.ndarray,
        constants: tuple[Any, Any],
        cells: np.ndarray,
        wires: Wires,
        driven: Driven,
        stimuli: np.ndarray,
        clock: Clock,
        before: Log,
        log: Log,
        counters: np.ndarray,
        home: int,
        traces: np.ndarray,
    ) -> None:
        """Share in writing the log; or, given no counters, take the part `home` through a finished one.

        A thread leaves a window only when all its parts are claimed, so whoever is waited for is already at
        work. It tries `home` first, which keeps that part's state in its own cache.
        """
        window, size, parts = clock.window, wires.part, len(wires.cuts) - 1
        windows = log.starts.size - 1
        most_spikes = window if unbarred else -(-window // (clock.refractory + 1))  # of one cell
        queue = np.zeros(MAX_WINDOW + min(_QUEUE, wires.cuts.shape[1] * most_spikes) + _AHEAD, np.int64)
        sums = np.zeros(window * size + 16, np.int32)
        sums = sums[-np.int64(sums.ctypes.data) % 64 // 4 :]  # A vector then takes whole cache lines.
        events = np.zeros(size + WIDTH, np.uint32)
        spikes = np.empty(size * most_spikes, np.uint32)
        voltages = np.empty(window * size if traces.size else 0, state.dtype)

        back, ahead = divmod(clock.delay, window)  # Dividing in the loop would cost a quiet window much.
        opening, writes, index, part, untried = before.starts.size - 1, counters.size > 0, -1, home, 0
        while True:
            if untried:
                part, untried = part + 1 if part + 1 < parts else 0, untried - 1
            else:
                index, part, untried = index + 1, home, parts - 1 if writes else 0
            if index >= windows:
                return
            if writes:
                claim = CLAIMED + LINE * part
                if acquire(counters, claim) > index or fetch_max(counters, claim, index + 1) > index:
                    continue
                wait_for(counters, PUBLISHED, index)
            now, first = clock.start + index * window, part * size
            steps = min(window, clock.stop - now)

            for source in range(max(index - back - (ahead > 0), -opening), index - back + 1):
                starts, records = log if source >= 0 else before
                own = source if source >= 0 else source + starts.size - 1
                began = clock.start + source * window
                for at in range(starts[own], starts[own + 1], _QUEUE):
                    some = records[at : min(at + _QUEUE, starts[own + 1])]
                    _deliver(wires, part, some, began, began + clock.delay - now, steps, queue, sums)
            for i in range(_u64(rank(driven.places, first)), _u64(rank(driven.places, first + size))):
                events[_u64(driven.places[i] - first)] = stimuli[_u64(index), _u64(driven.numbers[i])]
            count = integrate(
                state, whole, constants, cells, first, size, now, steps, clock.refractory,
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
                    untried = 0

    return kernel(work, model.name)
