"""One experiment under many silencings, reduced to the counts that a screen needs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.batch import Batch
from bitforbit.brain.engine.dispatch import execute
from bitforbit.brain.engine.input_events import with_silenced
from bitforbit.brain.engine.plan import Plan, Variants, plan_of
from bitforbit.brain.engine.spike_log import Store, in_order
from bitforbit.brain.models.parameters import MAX_STEPS
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Silence, whole_numbers
from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.jit import kernel
from bitforbit.core.progress import Progress, quiet

MAX_COUNTS = 1 << 28  # silencings times trials times read-outs


@dataclass(frozen=True, eq=False)
class Tally:
    """The spike counts of some trials under each of some silencings."""

    counts: np.ndarray  # [silencing, trial, read-out] int64: spikes of all its cells
    first_steps: np.ndarray | None  # the same shape: the step of its first spike, or -1
    spikes: np.ndarray  # [silencing, trial] int64, of all cells
    active: np.ndarray  # [silencing, trial] int64: cells that fired
    device: str
    late_spikes: np.ndarray | None = None  # [silencing, trial] int64: see `Request.ignition_window`

    @property
    def ignited(self) -> np.ndarray | None:
        """[silencing, trial] bool, or None if the trials were not tested."""
        return None if self.late_spikes is None else self.late_spikes > 0


class Rows(NamedTuple):
    """The arrays of a `Tally`, for the trials of one plan or with a leading axis of silencings."""

    counts: np.ndarray
    first_steps: np.ndarray
    spikes: np.ndarray
    active: np.ndarray
    late_spikes: np.ndarray


def indices_of(cns: Connectome, groups: Sequence[ArrayLike], name: str) -> list[np.ndarray]:
    """Each group's distinct cells. An atlas has hundreds of groups, so they are looked up in one call."""
    ids = [
        group
        if isinstance(group, np.ndarray) and group.dtype == np.int64 and group.ndim == 1
        else whole_numbers(group, name)
        for group in groups
    ]
    cells = cns.indices(np.concatenate([np.zeros(0, np.int64), *ids]))
    sizes = np.array([group.size for group in ids], np.int64)
    keys = np.repeat(np.arange(sizes.size) << 32, sizes) | cells
    if not (keys[1:] > keys[:-1]).all():  # Most are in order already, which `np.unique` is slow to notice.
        keys = np.unique(keys)
    starts, cells = np.searchsorted(keys, np.arange(sizes.size + 1) << 32).tolist(), keys & 0xFFFFFFFF
    return [cells[start:stop] for start, stop in itertools.pairwise(starts)]


def membership_of(cells: int, groups: Sequence[np.ndarray]) -> Any:
    """A sparse matrix [cell, group] of ones."""
    from scipy import sparse  # It would add a tenth of a second to importing `brain`.

    members, starts = np.concatenate([np.zeros(0, np.int64), *groups]), np.cumsum([0, *map(len, groups)])
    return sparse.csc_array((np.ones(members.size, np.int64), members, starts), (cells, len(groups))).tocsr()


def _totals(membership: Any, _: range, cells: np.ndarray, spikes: np.ndarray) -> np.ndarray:
    """A row for each trial: the spikes of each group, those of all cells, and the cells that fired."""
    totals = np.zeros((len(spikes), membership.shape[1] + 2), np.int64)
    _add_up(spikes, membership.indptr[cells], membership.indptr[cells + 1], membership.indices, totals)
    return totals


@kernel
def _add_up(
    spikes: np.ndarray, begins: np.ndarray, ends: np.ndarray, groups: np.ndarray, totals: np.ndarray
) -> None:
    members = np.flatnonzero(ends > begins)
    for trial in range(len(spikes)):
        row, total, active = spikes[trial], np.int64(0), 0
        for cell in range(row.size):
            total += row[cell]
            active += row[cell] != 0
        for member in members:
            for at in range(begins[member], ends[member]):
                totals[trial, groups[at]] += row[member]
        totals[trial, -2], totals[trial, -1] = total, active


def _first_steps(batch: Batch, first_trial: int, membership: Any) -> np.ndarray:
    firsts = np.full((len(batch.counts), membership.shape[1]), MAX_STEPS)
    for trial, step, cell in in_order(batch.chunks):
        earliest = np.unique(trial << 32 | cell, return_index=True)[1]
        spike, readout = membership[cell[earliest]].nonzero()
        np.minimum.at(firsts, (trial[earliest[spike]] - first_trial, readout), step[earliest[spike]])
    return np.where(firsts < MAX_STEPS, firsts, -1)


def _in_windows(
    batch: Batch, first_trial: int, membership: Any, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each read-out's spikes within its window, and the step of the first of them."""
    counts = np.zeros((len(batch.counts), len(windows)), np.int64)
    firsts = np.full(counts.shape, MAX_STEPS)
    for trial, step, cell in in_order(batch.chunks):
        spike, readout = membership[cell].nonzero()
        inside = (windows[readout, 0] <= step[spike]) & (step[spike] < windows[readout, 1])
        place = trial[spike[inside]] - first_trial, readout[inside]
        np.add.at(counts, place, 1)
        np.minimum.at(firsts, place, step[spike[inside]])
    return counts, np.where(firsts < MAX_STEPS, firsts, -1)


def _simulated(
    run: Callable[..., tuple[list[Batch], int]],
    plan: Plan,
    groups: Sequence[np.ndarray],
    windows: np.ndarray | None,
    control: Batch | None = None,
) -> tuple[Rows, list[Batch]]:
    membership, parts, done = membership_of(plan.cells, groups), [], 0
    batches, _ = run(
        plan, store=Store(None), counting=functools.partial(_totals, membership), control=control
    )
    for batch in batches:
        totals = batch.counts
        if windows is None:
            counts, first_steps = totals[:, :-2], _first_steps(batch, done, membership)
        else:
            counts, first_steps = _in_windows(batch, done, membership[:, : len(windows)], windows)
        parts.append((counts, first_steps, totals[:, -2], totals[:, -1], batch.late_spikes))
        done += len(totals)
    return Rows(*map(np.concatenate, zip(*parts, strict=True))), batches


def _together(
    run: Callable[..., tuple[list[Batch], int]],
    plan: Plan,
    silenced: list[np.ndarray],
    readouts: list[np.ndarray],
    windows: np.ndarray | None,
) -> Rows:
    """Silencing cells that never fire changes nothing, so such a trial is a copy of the control's."""
    width = len(readouts)
    control, batches = _simulated(run, replace(plan, recount=True), readouts + silenced, windows)
    control = control._replace(counts=control.counts[:, :width], first_steps=control.first_steps[:, :width])
    rows = Rows(*(np.repeat(array[None], len(silenced), 0) for array in control))
    # A cell may fire for the first time during the test for ignition.
    totals = np.concatenate([batch.counts if batch.recounts is None else batch.recounts for batch in batches])
    silencing, trial = np.nonzero(totals[:, width:-2].T)
    if trial.size:
        needed, number = np.unique(silencing, return_inverse=True)
        keys = [with_silenced(plan.silences, silenced[index]) for index in needed]
        ends = np.cumsum([0, *map(len, keys)])
        variants = Variants(trial, np.stack([ends[number], ends[number + 1]], axis=1))
        plan = replace(plan, silences=np.concatenate(keys), variants=variants)
        for array, varied in zip(rows, _simulated(run, plan, readouts, windows, batches[-1])[0], strict=True):
            array[silencing, trial] = varied
    return rows


def tally_of(
    cns: Connectome,
    request: Request,
    silencings: Sequence[ArrayLike],
    readouts: Sequence[ArrayLike] = (),
    *,
    windows: np.ndarray | None = None,
    latencies: bool = False,
    test_ignition: bool = False,
    after_ms: float | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Tally:
    """What `simulate(..., silence=ids)` gives for each silencing. A read-out is some ids.

    `windows` has a row for each read-out: the first step that counts, and the one after the last.
    """
    silenced, groups = indices_of(cns, silencings, "A silencing"), indices_of(cns, readouts, "A read-out")
    if not 0 < len(silenced) * request.trials * (len(groups) + 1) <= MAX_COUNTS:
        raise Error(
            f"There are {len(silenced):,} silencings, {request.trials:,} trials and {len(groups):,} "
            f"read-outs. Give at least one silencing, empty or not, and at most {MAX_COUNTS:,} counts at a "
            "time."
        )
    timed = latencies or windows is not None
    recorded = cns.ids[np.unique(np.concatenate(groups))] if timed and groups else "counts"
    request = replace(request, record=recorded, traces=None, final_state=False, all_cells=False)  # type: ignore[arg-type]
    with pool.default_float_mode():
        chosen, threads = devices.resolve(device), pool.thread_count(threads)
        run = functools.partial(execute, cns, device=chosen, threads=threads, progress=progress or quiet)
        if len(silenced) > 1 and chosen.kind != "reference" and not request.graded:
            rows = _together(run, plan_of(cns, request, test_ignition, after_ms), silenced, groups, windows)
        else:
            requests = (request.with_stimulus(Silence(cns.ids[cells])) for cells in silenced)
            parts = [
                _simulated(run, plan_of(cns, one, test_ignition, after_ms), groups, windows)[0]
                for one in requests
            ]
            rows = Rows(*map(np.stack, zip(*parts, strict=True)))
    first_steps = rows.first_steps if latencies else None
    late_spikes = rows.late_spikes if test_ignition else None
    return Tally(rows.counts, first_steps, rows.spikes, rows.active, chosen.name, late_spikes)


def spikes_by_cell(
    cns: Connectome,
    request: Request,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """Each cell's spikes, summed over all trials, in memory that does not grow with their number."""
    totals = np.zeros(cns.n_neurons, np.int64)

    def add(_: range, cells: np.ndarray, spikes: np.ndarray) -> np.ndarray:
        totals[cells] += spikes.sum(axis=0, dtype=np.int64)
        return totals[:0]

    with pool.default_float_mode():
        plan = plan_of(cns, replace(request, record="counts", traces=None, final_state=False))
        execute(
            cns,
            plan,
            devices.resolve(device),
            pool.thread_count(threads),
            Store(None),
            progress or quiet,
            add,
        )
    return totals
