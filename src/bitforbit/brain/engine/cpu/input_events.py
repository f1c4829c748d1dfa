"""The CPU kernel that turns stimuli into events, a word for each window and driven cell."""

import numpy as np

from bitforbit.brain.engine.input_events import DRAW, Drive
from bitforbit.core import rng
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH, load, store, to_numba
from bitforbit.core.machine import zeros

_philox, _draw = to_numba(rng.PHILOX), to_numba(DRAW)


@routine
def rank(keys: np.ndarray, key: int) -> int:
    """How many of the ascending keys are below this one."""
    low, high = 0, keys.size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@kernel
def stimulate(
    drive: Drive, key: tuple[int, int], trial: int, start: int, stop: int, window: int, events: np.ndarray
) -> None:
    """Set a bit in events[window, driven] for each step that has one. Its rows hold whole vectors."""
    driven, row = drive.cells.size, events.shape[1]
    ids, limits = zeros(2 * WIDTH, np.uint32), zeros(WIDTH, np.int64)
    for block in range(0, driven, WIDTH):
        lanes = min(WIDTH, driven - block)
        for lane in range(lanes):
            ids[lane], ids[WIDTH + lane] = drive.id_low[block + lane], drive.id_high[block + lane]
        low, high = load(ids, 0), load(ids, WIDTH)
        segment, step = rank(drive.stops, start + 1), start
        while step < stop:
            end, any_rate = min(drive.stops[segment], stop), 0
            for lane in range(lanes):
                limits[lane] = drive.limits[segment, drive.columns[block + lane]]
                any_rate |= limits[lane]
            index = (step - start) // window
            while any_rate and step < end:
                now = start + index * window
                until, word = min(now + window, end), load(events, index * row + block)
                # Shifted by 3, since a counter's steps may begin before now.
                wanted = (1 << until - now) - (1 << step - now) << 3
                for quad in range(step >> 2, (until + 3) >> 2):
                    at = 4 * quad - now + 3
                    bits = (
                        (wanted & 1 << at) >> 3,
                        (wanted & 2 << at) >> 3,
                        (wanted & 4 << at) >> 3,
                        (wanted & 8 << at) >> 3,
                    )
                    (word,) = _draw(word, _philox((low, high, quad, trial), key), load(limits, 0), bits)
                store(events, index * row + block, word)
                index, step = index + 1, until
            segment, step = segment + 1, end

    for drive_index in range(driven if drive.events.size else 0):
        first = drive_index << 32 | start
        for at in range(rank(drive.events, first), rank(drive.events, drive_index << 32 | stop)):
            index, slot = divmod(drive.events[at] - first, window)
            events[index, drive_index] |= 1 << slot
