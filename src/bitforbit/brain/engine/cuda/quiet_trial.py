"""Decides whether a trial suits `kernels/step_quiet.cu`, and how that divides the cells."""

from typing import NamedTuple

from bitforbit.brain.engine.cuda.source import QUIET_THREADS, READERS
from bitforbit.brain.engine.plan import Plan
from bitforbit.core.sizes import ceil_div

_WORDS_BESIDE = 4  # of shared memory for each cell, beside its state and its input


class QuietLayout(NamedTuple):
    blocks: int
    block_cells: int
    shared_bytes: int
    mailbox_words: int


def quiet_layout(plan: Plan, multiprocessors: int, shared_bytes: int) -> QuietLayout | None:
    """None if the delay is not one window, or the brain does not fit on the chip."""
    model, size = plan.model, ceil_div(plan.cells, 32 * min(multiprocessors, QUIET_THREADS // READERS)) * 32
    cell_bytes = model.rows * model.dtype.itemsize + 4 * (plan.window + _WORDS_BESIDE)
    needed = size * cell_bytes + plan.tuning.max_quiet_spikes * model.record_dtype.itemsize
    if plan.delay != plan.window or needed > shared_bytes:
        return None
    free = min(size, plan.drive.cells.size) if model.driven_fire_freely else 0
    worst = (size - free) * ceil_div(plan.window, plan.refractory + 1) + free * plan.window
    words = ceil_div(1 + worst, READERS) * READERS
    return QuietLayout(ceil_div(plan.cells, size), size, needed, words)
