"""The thresholds that decide the simulator's speed and memory. None of them changes a result.

Tests override them to reach, with small circuits, the paths that only large runs would take.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bitforbit.brain.engine.voltage_bound import THRESHOLD_LEVEL


class LookAhead(NamedTuple):
    """Which cells to simulate before they come near threshold. Spare cells cost less than late ones."""

    firing_level: int  # Suppose that every cell whose bound is at this level fires once more,
    added_level: int  # add the cells that this would bring to this level,
    max_cells: int  # and stop at so many, summed over trials.


@dataclass(frozen=True)
class Tuning:
    memory_bytes: int = 256 << 20  # of recorded spikes, beyond which they go to disk

    # The scheduler.
    first_chunk_steps: int = 256
    near_level: int = THRESHOLD_LEVEL * 5 // 8  # Bounds creep up in a run, and adding cells replays it.
    max_simulated_share: float = 0.7  # of the cells; beyond it, skipping saves less than it costs
    max_expansions: int = 64  # of the simulated set, before all cells are simulated
    warm_up_chunk_steps: int = 1024
    max_warm_up_steps: int = 16_384  # Cells that are added later have to be replayed from the start.
    outgrown: float = 1.5  # times the control's cells, at which the next silencing starts from those again
    max_history_bytes: int = 256 << 20  # of spikes that are held only for replaying

    # The CPU.
    cpu_batch_cells: int = 1 << 17  # trials times cells that are worth simulating at once
    cpu_look_ahead: LookAhead = LookAhead(THRESHOLD_LEVEL, THRESHOLD_LEVEL * 3 // 4, 4096)  # noqa: RUF009
    max_shared_events: int = 1 << 24  # words of random input that are drawn once for all silencings

    # A GPU.
    cuda_batch_cells: int = 1 << 20
    cuda_look_ahead: LookAhead = LookAhead(THRESHOLD_LEVEL * 5 // 8, THRESHOLD_LEVEL // 2, 4096)  # noqa: RUF009
    cuda_warm_up: bool = True
    device_history_bytes: int = 64 << 20  # of spikes that stay on the GPU for replaying
    max_sparse_cells: int = 8192  # for `step_sparse`, in which every block reads every cell's spikes
    max_quiet_spikes: int = 1024  # in a window, for `step_quiet`, in which every block reads every spike
    quiet_blocks_in_part: int = 8  # that read the same edges; fewer need a larger table of cuts
    min_team_trials: int = 4  # busy ones, from which they run side by side
    log_records: int = 6 << 20  # spikes of one launch
    input_bytes: int = 48 << 20  # for the input of replayed cells, and for the stimuli's events
    event_threads: int = 1 << 20  # that fill a GPU; beyond them, each draws the events of several windows
    max_launch_windows: int = 2048  # A single sparse trial takes four times as many.
    check_windows: int = 256  # between two checks of the voltage bounds within a launch
    min_resident_windows: int = 128  # that repay building the lists of `step_resident`
    overflow_budget: int = 512  # overflow spikes that such a launch bears, beyond the usual few a window

    # Cohorts of small conditions.
    max_cohort_cells: int = 4096  # of a condition; one that needs more is left to the scheduler
    pilot_steps: int = 1000  # from the first stimulus, in which a condition finds most of its cells
    cohort_table_bytes: int = 32 << 20  # of the stimuli and parameters of the conditions that run together
    cohort_launch_words: int = 1 << 23  # of a round's networks, peaks and counts
    cohort_launch_cycles: int = 1 << 25  # of a GPU's clock, after which a launch begins no further trial

    # Runs with graded cells.
    graded_steps_in_call: int = 64
    graded_log_room: int = 1 << 20  # spikes of one call
    graded_work_for_a_thread: int = 1 << 17  # edges and cell steps in a graded step
    graded_work_for_a_block: int = 1 << 13  # edges
    graded_block_threads: int = 1024
    graded_tile: int = 52 << 10  # sources that a thread block holds in shared memory, if they fit

    # Closed loops.
    loop_max_simulated_share: float = (
        0.125  # More cells fire so much that the log grows by megabytes a second.
    )
    loop_cells_per_multiprocessor: int = 4096  # up to which a GPU skips none, so that no call has to wait
    loop_log_room: int = 1 << 16  # spikes
    loop_cells_per_thread: int = 8192  # Fewer do not repay waking a thread for each block of steps.
    loop_cell_steps: int = 1 << 28  # in one call of compiled code; Ctrl-C is noticed between calls
    loop_unsplit_cells: int = 2048  # One thread block steps them faster than several can synchronise.
    loop_launch_blocks: int = 2048  # blocks of steps in one launch


_current = ContextVar("tuning", default=Tuning())  # noqa: B039 (it is immutable)


def current() -> Tuning:
    return _current.get()


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change some thresholds for the runs that this thread starts within the block."""
    token = _current.set(replace(current(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
