"""One experiment under many silencings, reduced to the counts that a screen needs."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain._simulate import check_connectome, engine_for
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine import scheduler
from bitforbit.brain.engine.batch import Batch, Counting, by_reference
from bitforbit.brain.engine.input_events import with_muted
from bitforbit.brain.engine.plan import Plan, Variants, plan_of
from bitforbit.brain.engine.spike_log import Store, in_order
from bitforbit.brain.models.parameters import MAX_STEPS, Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Silence, Stimulus, whole_numbers
from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.jit import kernel
from bitforbit.core.progress import Progress, quiet

MAX_COUNTS = 1 << 28  # silencings times trials times read-outs


@dataclass(frozen=True, eq=False)
class Tally:
    counts: np.ndarray  # [silencing, trial, read-out] int64: spikes of all its cells
    first_steps: np.ndarray | None  # the same shape: the step of its first spike, or -1
    spikes: np.ndarray  # [silencing, trial] int64, of all cells
    active: np.ndarray  # [silencing, trial] int64: cells that fired
    device: str


def _distinct(cells: np.ndarray) -> np.ndarray:
    """Most come in order already, which `np.unique` is slow to find."""
    return cells if (cells[1:] > cells[:-1]).all() else np.unique(cells)


def _members(cells: int, groups: Sequence[np.ndarray]) -> Any:
    """A sparse matrix [cell, group] of ones."""
    from scipy import sparse  # It would add a tenth of a second to importing `brain`.

    members, starts = np.concatenate([np.zeros(0, np.int64), *groups]), np.cumsum([0, *map(len, groups)])
    return sparse.csc_array((np.ones(members.size, np.int64), members, starts), (cells, len(groups))).tocsr()


def _totals(members: Any, _: range, cells: np.ndarray, spikes: np.ndarray) -> np.ndarray:
    """A row for each trial: the spikes of each group, those of all cells, and the cells that fired."""
    totals = np.zeros((len(spikes), members.shape[1] + 2), np.int64)
    _add_up(spikes, members.indptr[cells], members.indptr[cells + 1], members.indices, totals)
    return totals


@kernel
def _add_up(
    spikes: np.ndarray, begins: np.ndarray, ends: np.ndarray, groups: np.ndarray, totals: np.ndarray
) -> None:
    counted = np.flatnonzero(ends > begins)
    for trial in range(len(spikes)):
        own, total, active = spikes[trial], np.int64(0), 0
        for place in range(own.size):
            total += own[place]
            active += own[place] != 0
        for cell in counted:
            for at in range(begins[cell], ends[cell]):
                totals[trial, groups[at]] += own[cell]
        totals[trial, -2], totals[trial, -1] = total, active


def _firsts(batch: Batch, first_trial: int, members: Any) -> np.ndarray:
    firsts = np.full((len(batch.traces), members.shape[1]), MAX_STEPS)
    for trial, step, cell in in_order(batch.chunks):
        earliest = np.unique(trial << 32 | cell, return_index=True)[1]
        spike, readout = members[cell[earliest]].nonzero()
        np.minimum.at(firsts, (trial[earliest[spike]] - first_trial, readout), step[earliest[spike]])
    return np.where(firsts < MAX_STEPS, firsts, -1)


class _Counter:
    """Simulates plans, and keeps a few numbers of each trial."""

    def __init__(self, cns: Connectome, device: devices.Device, threads: int, progress: Progress) -> None:
        self._cns, self._device, self._threads, self._progress = cns, device, threads, progress
        self._usual: Batch | None = None

    def _batches(self, plan: Plan, counting: Counting) -> Iterator[Batch]:
        store, progress = Store(None), self._progress
        if self._device.kind == "reference":
            for trial in range(plan.trials):
                yield by_reference(self._cns, plan, store, trial, progress, counting)
            return
        engine = engine_for(self._cns, plan, self._device, self._threads)
        with engine.running():
            for batch in scheduler.batches(
                engine, plan, store, progress, plan.variants and self._usual, counting
            ):
                yield batch
        self._usual = batch

    def rows(self, plan: Plan, groups: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The arrays of a `Tally`, with a row for each of the plan's trials."""
        members, parts, done = _members(plan.cells, groups), [], 0
        for batch in self._batches(plan, functools.partial(_totals, members)):
            parts.append((batch.counts[:, :-2], _firsts(batch, done, members), *batch.counts[:, -2:].T))
            done += len(batch.counts)
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def apart(self, request: Request, muted: list[np.ndarray], groups: list[np.ndarray]) -> list[np.ndarray]:
        requests = (request.with_stimulus(Silence(self._cns.ids[each])) for each in muted)
        parts = [self.rows(plan_of(self._cns, each), groups) for each in requests]
        return [np.stack(each) for each in zip(*parts, strict=True)]

    def together(
        self, request: Request, muted: list[np.ndarray], groups: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Silencing cells that never fire changes nothing, so such a trial is a copy of the one without."""
        plan, width = plan_of(self._cns, request), len(groups)
        counts, firsts, *totals = self.rows(plan, groups + muted)
        found = [
            np.repeat(each[None], len(muted), 0) for each in (counts[:, :width], firsts[:, :width], *totals)
        ]
        silencing, trial = np.nonzero(counts[:, width:].T)
        if trial.size:
            needed, number = np.unique(silencing, return_inverse=True)
            keys = [with_muted(plan.silences, muted[each], plan.steps) for each in needed]
            ends = np.cumsum([0, *map(len, keys)])
            variants = Variants(trial, np.stack([ends[number], ends[number + 1]], axis=1))
            varied = self.rows(replace(plan, silences=np.concatenate(keys), variants=variants), groups)
            for whole, rows in zip(found, varied, strict=True):
                whole[silencing, trial] = rows
        return found


def tally(
    connectome: Connectome,
    stimuli: Stimulus | Iterable[Stimulus] | None,
    duration_ms: float,
    silencings: Sequence[ArrayLike],
    readouts: Sequence[ArrayLike],
    *,
    latencies: bool = False,
    model: str = "malecns",
    parameters: Parameters | Mapping[str, float] | None = None,
    trials: int = 1,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Tally:
    """What `simulate(..., silence=each)` gives for each silencing. A read-out is some ids."""
    check_connectome(connectome)
    muted, groups = (
        [_distinct(connectome.indices(whole_numbers(each, name))) for each in given]
        for name, given in (("A silencing", silencings), ("A read-out", readouts))
    )
    with pool.default_float_mode():
        record = connectome.ids[np.concatenate(groups)] if latencies and groups else "counts"
        request = Request.checked(
            stimuli, duration_ms, model, parameters, trials, seed, None, record, None, False, False
        )
        if not 0 < len(muted) * trials * (len(groups) + 1) <= MAX_COUNTS:
            raise Error(
                f"There are {len(muted):,} silencings, {trials:,} trials and {len(groups):,} read-outs. "
                f"Give at least one silencing, empty or not, and at most {MAX_COUNTS:,} counts at a time."
            )
        chosen = devices.resolve(device)
        counter = _Counter(connectome, chosen, pool.thread_count(threads), progress or quiet)
        way = counter.apart if len(muted) == 1 or chosen.kind == "reference" else counter.together
        counts, firsts, spikes, active = way(request, muted, groups)
    return Tally(counts, firsts if latencies else None, spikes, active, chosen.name)
