"""The CPU kernel that takes cells through time, a window and a part of them at a time.

A task sums its own part's input from the log of spikes, so threads share nothing else and need no atomics.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain import bound
from bitforbit.brain.drive import DRAW
from bitforbit.brain.log import CELL_BITS, CELL_MASK, MOST_WINDOW
from bitforbit.brain.models import EFFECT_G, EFFECT_V, PEAK, READY, SPIKES, G, Model, V
from bitforbit.core import rng
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH, load, nonzero, splat, store, to_numba
from bitforbit.core.machine import acquire, fetch_add, lowest_bit, prefetch
from bitforbit.core.pool import wait_for

# A trial's counters, each on a cache line of its own.
CLAIMED, FINISHED, PUBLISHED, LOGGED = 0, 16, 32, 48
COUNTERS = 64

_AHEAD = 12  # Pieces of rows between a prefetch and its use: about the latency of the last cache.
_QUEUE = 1 << 13  # Spikes that are sorted at a time.
_u64 = np.uint64  # An unsigned index spares the test for a negative one.

_philox, _draw = to_numba(rng.PHILOX), to_numba(DRAW)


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
    """The part of a `Drive` that falls on one group."""

    places: np.ndarray  # int32, ascending
    numbers: np.ndarray  # int32: in the whole drive
    id_low: np.ndarray  # these three have WIDTH spare elements
    id_high: np.ndarray
    columns: np.ndarray
    stops: np.ndarray
    limits: np.ndarray
    events: np.ndarray
    key: tuple[int, int]


class Log(NamedTuple):
    """One trial's spikes."""

    starts: np.ndarray  # [windows + 1] int64
    records: np.ndarray


@routine
def _rank(keys: np.ndarray, key: int) -> int:
    """How many of the ascending keys are below this one."""
    low, high = 0, keys.size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@routine
def _deliver(
    wires: Wires, part: int, records: np.ndarray, step: int, lag: int, steps: int, queue: Any, sums: Any
) -> None:
    """Add to sums[slot, cell] the spikes of the window that began on `step`. They arrive `lag` slots on."""
    begins, ends, edges, shift = wires.cuts[part], wires.cuts[part + 1], wires.edges, wires.shift
    fill, pieces = queue[:MOST_WINDOW], queue[MOST_WINDOW:]

    # Sorted by slot, the spikes add to one row of the sums at a time, which stays in the first cache.
    fill[:] = 0
    for record in records:
        fill[_u64(record >> CELL_BITS)] += 1
    size = 0
    for slot in range(MOST_WINDOW):
        count, fill[slot] = fill[slot], size
        size += count
    for record in records:
        slot, cell = np.int64(record >> CELL_BITS), np.int64(record & CELL_MASK)
        source = _u64(wires.place[_u64(cell)])
        begin, end = np.int64(begins[source]), np.int64(ends[source])
        if wires.silences.size and _rank(wires.silences, (cell << 32 | step + slot) + 1) & 1:
            end = begin
        pieces[_u64(fill[_u64(slot)])] = end << 32 | begin
        fill[_u64(slot)] += 1

    mask, low = (1 << shift) - 1, 0xFFFFFFFF
    for slot in range(max(0, -lag), min(MOST_WINDOW, steps - lag)):
        row = (slot + lag - part) * wires.part
        for piece in range(_u64(fill[slot - 1] if slot else 0), _u64(fill[slot])):
            coming = pieces[piece + _u64(_AHEAD)]
            prefetch(edges, coming & low)
            prefetch(edges, min((coming & low) + 16, coming >> 32))
            prefetch(edges, coming >> 32)
            for at in range(_u64(pieces[piece] & low), _u64(pieces[piece] >> 32)):
                edge = edges[at]
                sums[_u64(row + (edge & mask))] += edge >> shift


@routine
def _stimulate(
    driven: Driven, trial: int, now: int, steps: int, first: int, events: np.ndarray, limits: np.ndarray
) -> None:
    """Set a bit in events[cell - first] for each step of the window on which it has an event."""
    opening, spare = _rank(driven.stops, now + 1), events.size - WIDTH
    low, high = _rank(driven.places, first), _rank(driven.places, first + spare)
    for block in range(low, high, WIDTH):
        id_low, id_high = load(driven.id_low, block), load(driven.id_high, block)
        found = splat(np.uint32(0))
        segment, step = opening, now
        while step < now + steps:
            stop, any_rate = min(driven.stops[segment], now + steps), 0
            for lane in range(WIDTH):
                limits[lane] = driven.limits[segment, driven.columns[block + lane]]
                any_rate |= limits[lane]
            if any_rate:
                wanted = (1 << stop - now) - (1 << step - now) << 3  # A counter's steps may begin before now.
                for quad in range(step >> 2, (stop + 3) >> 2):
                    words = _philox((id_low, id_high, quad, trial), driven.key)
                    at = 4 * quad - now + 3
                    bits = (
                        (wanted & 1 << at) >> 3,
                        (wanted & 2 << at) >> 3,
                        (wanted & 4 << at) >> 3,
                        (wanted & 8 << at) >> 3,
                    )
                    (found,) = _draw(found, words, load(limits, 0), bits)
            segment, step = segment + 1, stop
        store(events, spare, found)
        for lane in range(min(WIDTH, high - block)):
            events[driven.places[block + lane] - first] = events[spare + lane]

    if driven.events.size:
        for i in range(low, high):
            key = np.int64(driven.numbers[i]) << 32 | now
            at = _rank(driven.events, key)
            while at < driven.events.size and driven.events[at] < key + steps:
                events[driven.places[i] - first] |= 1 << driven.events[at] - key
                at += 1


@functools.cache
def kernel_for(model: Model) -> Any:
    step, track = to_numba(model.step), to_numba(bound.track(model.dtype))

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
            v, g, ready = load(state, V * row + at), load(state, G * row + at), load(whole, READY * row + at)
            fired, stimuli = splat(np.uint32(0)), load(events, offset)
            store(events, offset, fired)
            for slot in range(steps):
                arriving, then = load(sums, slot * part + offset), now + slot
                store(sums, slot * part + offset, splat(np.int32(0)))
                v, g, ready, fired = step(
                    v, g, ready, fired, arriving, stimuli, then, then + refractory + 1, 1 << slot, constants[0]
                )
                if voltages.size:
                    store(voltages, slot * part + offset, v)
            store(state, V * row + at, v)
            store(state, G * row + at, g)

            effect_v, effect_g = load(state, EFFECT_V * row + at), load(state, EFFECT_G * row + at)
            peak, total = load(state, PEAK * row + at), load(whole, SPIKES * row + at)
            effect_v, effect_g, peak, total = track(effect_v, effect_g, peak, total, fired, constants[1])
            store(state, EFFECT_V * row + at, effect_v)
            store(state, EFFECT_G * row + at, effect_g)

            lanes = nonzero(fired)
            if lanes:
                store(whole, READY * row + at, ready)
                store(state, PEAK * row + at, peak)
                store(whole, SPIKES * row + at, total)
                store(events, spare, fired)
                while lanes:
                    lane = lowest_bit(lanes)
                    lanes &= lanes - 1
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
        clock: Clock,
        trial: int,
        before: Log,
        log: Log,
        counters: np.ndarray,
        only_part: int,
        traces: np.ndarray,
    ) -> None:
        """Take one part through a finished log; or, if `only_part` is -1, share in writing the log.

        Threads claim tasks in order of time, so whoever is waited for is already at work.
        """
        window, size, parts = clock.window, wires.part, len(wires.cuts) - 1
        windows = log.starts.size - 1
        sums, queue = np.zeros(window * size, np.int32), np.zeros(MOST_WINDOW + _QUEUE + _AHEAD, np.int64)
        events, limits = np.zeros(size + WIDTH, np.uint32), np.zeros(WIDTH, np.int64)
        spikes = np.empty(size * -(-window // (clock.refractory + 1)), np.uint32)
        voltages = np.empty(window * size if traces.size else 0, state.dtype)

        index, part = -1, only_part
        while True:
            if only_part < 0:
                index, part = divmod(fetch_add(counters, CLAIMED, 1), parts)
            else:
                index += 1
            if index >= windows:
                return
            if only_part < 0:
                wait_for(counters, PUBLISHED, index)
            now, first = clock.start + index * window, part * size
            steps = min(window, clock.stop - now)

            for source in range((now - clock.delay) // window, (now + steps - 1 - clock.delay) // window + 1):
                if source >= 0:
                    own = source - clock.start // window
                    starts, records = log if own >= 0 else before
                    own += 0 if own >= 0 else starts.size - 1
                    lag = source * window + clock.delay - now
                    for at in range(starts[own], starts[own + 1], _QUEUE):
                        some = records[at : min(at + _QUEUE, starts[own + 1])]
                        _deliver(wires, part, some, source * window, lag, steps, queue, sums)
            _stimulate(driven, trial, now, steps, first, events, limits)
            count = integrate(
                state, whole, constants, cells, first, size, now, steps, clock.refractory, sums, events, voltages, spikes
            )  # fmt: skip

            if traces.size:
                for slot in range(steps):
                    for cell in range(first, min(first + size, cells.size)):
                        traces[now - clock.start + slot, cell] = voltages[slot * size + cell - first]
            if only_part < 0:
                at = fetch_add(counters, LOGGED, count)
                for i in range(count):
                    log.records[_u64(at + i)] = spikes[_u64(i)]
                if fetch_add(counters, FINISHED, 1) + 1 == (index + 1) * parts:
                    log.starts[index + 1] = acquire(counters, LOGGED)
                    fetch_add(counters, PUBLISHED, 1)

    return kernel(work, model.name)
