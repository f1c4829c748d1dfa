"""What a device hands back for some consecutive trials."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitforbit.brain import reference
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, MAX_WINDOW, Chunk, Span, Store
from bitforbit.core.progress import Progress

_COUNTED_AT_ONCE = 1 << 15  # Larger temporary arrays would be fresh memory, which costs more than the work.

# Reduces a batch's spike counts. It gets the trials, some cells, and their spikes as [trial, cell].
Counting = Callable[[range, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Batch:
    chunks: list[Chunk]  # the recorded spikes, in order of time
    counts: np.ndarray  # what its `Counting` gave
    traces: np.ndarray  # [trial, traced variable, step, traced cell]
    final_state: np.ndarray | None  # [trial, variable, cell]
    simulated: np.ndarray  # the cells that were being simulated at the end
    late_spikes: np.ndarray  # [trial] int64: those within the plan's `ignition_window`; see dispatch.py
    trial_bytes: int = 0  # of a mean trial's spikes, recorded or not
    recounts: np.ndarray | None = None  # `counts` with the spikes after the trial's end, if the plan asks


def counts_of(trials: range, cells: np.ndarray, spikes: np.ndarray) -> np.ndarray:
    """A run's `Counting`, as [3, rows] int64: trial, cell and spikes, for cells that fired."""
    is_active, width = spikes != 0, max(1, spikes.shape[1])  # NumPy scans flat booleans fastest.
    counts, done = np.empty((3, np.count_nonzero(is_active)), np.int64), 0
    for first in range(0, len(spikes), together := max(1, _COUNTED_AT_ONCE // width)):
        fired = np.flatnonzero(is_active[first : first + together])
        part, done = counts[:, done : done + fired.size], done + fired.size
        part[2], part[0] = spikes[first : first + together].take(fired), trials.start + first
        if min(together, len(spikes)) > 1:
            trial = fired // width  # `divmod` would be many times slower.
            part[0] += trial
            fired -= trial * width
        part[1] = fired if cells.size and cells[-1] == cells.size - 1 else cells.take(fired)  # They ascend.
    return counts


def recording(plan: Plan, store: Store, chunk: Chunk) -> list[Chunk]:
    """The part of a chunk that the request records, if any."""
    if plan.recorded is not None:
        return [store.keep(chunk.only(plan.recorded))]
    return [store.keep(chunk)] if plan.request.record == "spikes" else []


def by_reference(
    cns: Connectome, plan: Plan, store: Store, trial: int, progress: Progress, counting: Counting
) -> Batch:
    """One trial on the reference, in the form that the fast devices give."""
    trials = range(trial, trial + 1)
    spikes = np.zeros((1, plan.cells), np.int64)
    variables = plan.request.traced_variables
    traces = np.empty((1, len(variables), plan.steps, plan.traced.size), plan.model.dtype)
    chunks, window, final_state = [], [], None
    late_spikes = np.zeros(1, np.int64)
    for step, (fired, efficacies, state) in zip(
        range(plan.last_stop), reference.steps(cns, plan.request, trial), strict=False
    ):
        if step in plan.ignition_window:
            late_spikes += fired.size
        if step >= plan.steps:
            continue
        spikes[0, fired] += 1
        traces[0, :, step] = [state[variable][plan.traced] for variable in variables]
        window.append(
            (efficacies << 32 | step % MAX_WINDOW << CELL_BITS | fired).astype(plan.model.record_dtype)
        )
        if len(window) == MAX_WINDOW or step + 1 == plan.steps:
            span = Span(trials, step + 1 - len(window), step + 1, MAX_WINDOW)
            records = np.concatenate(window)
            chunks += recording(plan, store, Chunk(span, np.array([0, records.size]), records))
            window = []
            progress("Simulating", trial * plan.steps + step + 1, plan.request.trials * plan.steps)
        if plan.request.final_state and step + 1 == plan.steps:
            final_state = np.array([state])
    cells, rows = np.arange(plan.cells, dtype=np.int32), plan.request.traced_steps
    traces = traces[:, :, rows.start :: rows.step]
    return Batch(chunks, counting(trials, cells, spikes), traces, final_state, cells, late_spikes)
