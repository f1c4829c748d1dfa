"""Draws tokens on the CPU. Threads take whole rows, and find thresholds by radix selection."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitforbit.core import machine, pool
from bitforbit.core.arrays import Layout, Library
from bitforbit.core.errors import Error
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH, load, store, to_numba
from bitforbit.softmax.arithmetic import COMPUTED_IN
from bitforbit.softmax.geometry import Geometry
from bitforbit.softmax.sampling import arithmetic
from bitforbit.softmax.sampling.arithmetic import NO_TOKEN
from bitforbit.softmax.sampling.settings import SETTINGS

# Work is counted in elements. This many take about 100 us, the time to wake a thread.
_THREAD_WORK = 100_000
_ROW_WORK = 200  # What a row costs beyond its elements.
_DIGIT_BITS = 11
_BLOCK = 256  # Searches skip this many elements at a time.


@routine
def _threshold(
    ranks: np.ndarray, masses: np.ndarray, target: int, left: np.ndarray, bins: np.ndarray, bits: int
) -> Any:
    """The first rank at which the running sum of masses, in order of rank, exceeds the target.

    Each step sums the candidates' masses by their next digit, and keeps those of one digit in `left`.
    """
    count, shift, is_first = len(ranks), 8 * ranks.itemsize, True
    lowest = shift - bits
    while is_first or (count > 1 and shift > lowest):
        digit_bits = min(_DIGIT_BITS if count > 4096 else 8 if count > 128 else 4, shift - lowest)
        shift -= digit_bits
        by, mask = np.uint64(shift), np.uint64((1 << digit_bits) - 1)
        for digit in range(1 << digit_bits):
            bins[digit] = 0
        for i in range(count):
            at = np.uint64(i) if is_first else np.uint64(left[i])
            bins[np.uint64(ranks[at]) >> by & mask] += masses[at]
        digit = 0
        while target >= bins[digit]:
            target -= bins[digit]
            digit += 1
        kept = np.uint64(0)
        for i in range(count):
            at = np.uint64(i) if is_first else np.uint64(left[i])
            left[kept] = at
            kept += np.uint64(np.uint64(ranks[at]) >> by & mask == np.uint64(digit))
        count, is_first = int(np.int64(kept)), False
    return ranks[left[0]]


@routine
def _least(ranks: np.ndarray) -> Any:
    least = ranks[0]
    for i in range(len(ranks)):
        least = min(least, ranks[i])
    return least


@routine
def _shortlist(ranks: np.ndarray, k: int, places: np.ndarray) -> int:
    """Move a few ranks that include the k best to the front, in order, and note their places. Counts them.

    Each of k parts of the row has a rank as good as the worst of their bests. About k ln k ranks are.
    """
    bound, size, count = ranks[0], len(ranks) // k, 0
    for part in range(k):
        least = _least(ranks[part * size : (part + 1) * size])
        bound = max(bound, least) if part else least
    for start in range(0, len(ranks), _BLOCK):
        if _least(ranks[start : start + _BLOCK]) <= bound:
            for i in range(start, min(start + _BLOCK, len(ranks))):
                if ranks[i] <= bound:
                    ranks[count], places[count] = ranks[i], i
                    count += 1
    return count


@routine
def _kept_total(ranks: np.ndarray, masses: np.ndarray, limit: Any, least: int) -> int:
    """Set the masses that the filters remove to 0, and sum the rest."""
    total = 0
    for i in range(len(ranks)):
        masses[i] = masses[i] if (ranks[i] <= limit) & (masses[i] >= least) else 0
        total += masses[i]
    return total


@routine
def _first_beyond(masses: np.ndarray, target: int) -> int:
    at = 0
    while True:
        block, total = masses[at : at + _BLOCK], 0
        for i in range(len(block)):
            total += block[i]
        if target < total:
            break
        target, at = target - total, at + _BLOCK
    while target >= masses[at]:
        target, at = target - masses[at], at + 1
    return at


@routine
def _read(x: np.ndarray, start: int, step: int, words: np.ndarray) -> None:
    if step == 1:
        row = x[start:]
        for i in range(len(words)):
            words[i] = row[i]
    else:
        for i in range(len(words)):
            words[i] = x[start + i * step]


@functools.cache
def _compiled(dtype: np.dtype) -> Any:
    _, rank_of_stored, row_constants, mass, nucleus, draw = map(to_numba, arithmetic.programs(dtype))
    infinite, masked = arithmetic.infinite_ranks(dtype)
    unsigned, bits = np.dtype(f"u{COMPUTED_IN[dtype].itemsize}").type, arithmetic.RANK_BITS[dtype]

    def sample_rows(
        x: np.ndarray, plan: np.ndarray, taken: np.ndarray, out: np.ndarray, settings: Any
    ) -> None:
        """One thread's share of a call. `x` holds the logits' bits, and `plan` counts in its elements."""
        seed, position, temperature, top_k, top_p, min_p = settings
        origin, width, step, per_task = plan[0]
        padded = (width + WIDTH - 1) // WIDTH * WIDTH
        all_ranks, all_masses = np.empty(padded, unsigned), np.empty(padded, np.int64)
        left, places = np.empty(width, np.uint32), np.empty(width, np.uint32)
        bins, lane = np.empty(1 << _DIGIT_BITS, np.int64), np.empty(WIDTH, np.int64)
        callers_mode = machine.exchange_float_mode(machine.DEFAULT_FLOAT_MODE)
        first = machine.fetch_add(taken, 0, per_task)
        while first < len(out):
            for number in range(first, min(first + per_task, len(out))):
                start, row, rest = origin, 0, number
                for axis in range(1, len(plan)):
                    index, rest = rest % plan[axis, 0], rest // plan[axis, 0]
                    start, row = start + index * plan[axis, 1], row + index * plan[axis, 2]
                ranks, masses = all_ranks[:width], all_masses[:width]
                _read(x, start, step, ranks)
                for i in range(0, width, WIDTH):
                    store(all_ranks, i, rank_of_stored(load(all_ranks, i))[0])
                best, limit, is_short = _least(ranks), masked, 0 < top_k[row] < width
                if not infinite < best < masked:
                    out[row] = NO_TOKEN
                    continue
                if temperature[row] == 0:
                    _shortlist(ranks, 1, places)
                    out[row] = places[0]
                    continue
                if is_short:
                    count = _shortlist(ranks, top_k[row], places)
                    ranks, masses = all_ranks[:count], all_masses[:count]
                    masses[:] = 1
                    limit = _threshold(ranks, masses, top_k[row] - 1, left, bins, bits)
                log2_scale, cutoff, least = row_constants(temperature[row], min_p[row])
                for i in range(0, len(ranks), WIDTH):
                    store(all_masses, i, mass(load(all_ranks, i), best, log2_scale, cutoff)[0])
                if top_p[row] < 1:
                    store(lane, 0, nucleus(_kept_total(ranks, masses, limit, 0), top_p[row])[0])
                    limit = _threshold(ranks, masses, lane[0], left, bins, bits)
                store(lane, 0, least)
                store(lane, 0, draw(_kept_total(ranks, masses, limit, lane[0]), seed[row], position[row])[0])
                drawn = _first_beyond(masses, lane[0])
                out[row] = places[drawn] if is_short else drawn
            first = machine.fetch_add(taken, 0, per_task)
        machine.exchange_float_mode(callers_mode)

    return kernel(sample_rows, dtype.name)


class Kernel:
    """One plan's compiled function, and how its rows are divided among threads."""

    def __init__(self, rows: Geometry, library: Library, device: str, threads: int | None) -> None:
        self._rows, self._library, self._function = rows, library, _compiled(rows.dtypes[0])
        size, row_work = rows.itemsizes[0], rows.width + _ROW_WORK
        self._threads = max(
            1, min(pool.thread_count(threads), rows.rows, rows.rows * row_work // _THREAD_WORK)
        )
        steps = (*(strides.x for strides in rows.strides), rows.steps.x)
        self._lowest, end = Layout(rows.dtypes[0], (*rows.sizes, rows.width), steps).span
        self._words = Layout.dense(f"u{size}", [(end - self._lowest) // size])
        whole = -self._lowest // size, rows.width, rows.steps.x // size, max(1, _THREAD_WORK // 8 // row_work)
        axes = [
            (count, axis.x // size, axis.per_row, 0)
            for count, axis in zip(rows.sizes, rows.strides, strict=True)
        ]
        self._plan = np.array([whole, *reversed(axes)], np.int64)

    def __call__(self, source: int, out: Any, settings: Sequence[Any]) -> None:
        rows, tokens = self._rows, self._library.download(out)
        with pool.default_float_mode():
            arrays = tuple(
                np.full(rows.rows, np.ravel(given), np.int64 if setting.whole else rows.real)
                for setting, given in zip(SETTINGS, settings, strict=True)
            )
        x, taken = self._words.ghost(source + self._lowest), np.zeros(1, np.int64)
        arguments = x, self._plan, taken, tokens.reshape(-1), arrays
        pool.for_each(lambda _: self._function(*arguments), self._threads, self._threads)
        if tokens.min() == NO_TOKEN:
            row = [int(index) for index in np.unravel_index(tokens.argmin(), tokens.shape)]
            raise Error(
                f"The row of x at {row} holds NaN or +inf, or only -inf, so it has no distribution. Leave "
                "one token unmasked, and check the model for overflow."
            )
