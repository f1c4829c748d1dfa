"""Many conditions on one wiring, reduced to the counts that a screen or a sweep needs.

They run in cohorts (engine/cohort/rounds.py). Those that cannot, or that outgrow one, take `tally_of`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.cohort import rounds, tables
from bitforbit.brain.engine.cohort.tables import Condition, Total
from bitforbit.brain.engine.input_events import silences_of, with_silenced
from bitforbit.brain.engine.plan import Plan, plan_of
from bitforbit.brain.experiments.batched_silencing import Rows, Tally, indices_of, membership_of
from bitforbit.brain.experiments.groups import NO_CELLS
from bitforbit.brain.experiments.readouts import Readouts
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Silence, Stimulus
from bitforbit.core import devices, pool
from bitforbit.core.progress import quiet


class Series(NamedTuple):
    """Conditions that add one action to a request, each on other cells. Without cells it is the request."""

    request: Request
    action: Callable[[np.ndarray], Stimulus] = Silence  # from ids
    ids: tuple[np.ndarray, ...] = (NO_CELLS,)

    def request_of(self, ids: np.ndarray) -> Request:
        return self.request.with_stimulus(self.action(ids)) if ids.size else self.request

    @property
    def silences_throughout(self) -> bool:
        action = self.action(NO_CELLS)
        return isinstance(action, Silence) and not action.start_ms and action.stop_ms is None


def tally_series(
    simulator: Simulator,
    series: Sequence[Series],
    readouts: Readouts,
    *,
    latencies: bool = False,
    test_ignition: bool = False,
    after_ms: float | None = None,
) -> Tally:
    """A row for each condition of each series, in order. All have the same number of trials."""
    with pool.default_float_mode():
        job = _Job(simulator, series, readouts, latencies, test_ignition, after_ms)
        starts = np.cumsum([0, *(len(each.ids) for each in series)]).tolist()
        if job.device.kind != "reference":
            for first, each in zip(starts, series, strict=False):
                job.add(first, each)
            job.finish_cohorts()
        for first, each in zip(starts, series, strict=False):
            job.run_the_rest(first, each)
    counts, first_steps, spikes, active, late = job.rows
    return Tally(
        counts, first_steps if latencies else None, spikes, active, job.device.name,
        late if test_ignition else None,
    )  # fmt: skip


class _Job:
    def __init__(
        self,
        simulator: Simulator,
        series: Sequence[Series],
        readouts: Readouts,
        latencies: bool,
        test_ignition: bool,
        after_ms: float | None,
    ) -> None:
        self._simulator, self._cns, self._readouts = simulator, simulator.connectome, readouts
        self._latencies, self._tested, self._after_ms = latencies, test_ignition, after_ms
        self.device, self._threads = devices.resolve(simulator.device), pool.thread_count(simulator.threads)
        self._groups = indices_of(self._cns, list(readouts), "A read-out")
        shape = sum(len(each.ids) for each in series), series[0].request.trials
        widths = len(readouts), len(readouts) * latencies
        counts, first_steps = (np.zeros((*shape, width), np.int64) for width in widths)
        self.rows = Rows(counts, first_steps, *np.zeros((3, *shape), np.int64))
        self._is_done = np.zeros(shape[0], bool)
        self._waiting: dict[tuple[Any, ...], dict[int, Condition]] = {}  # by shape, and then by row
        self._waiting_bytes = 0

    def _condition(self, request: Request) -> Condition | None:
        if not rounds.is_eligible(request := request.on(self._cns)):
            return None
        request = replace(request, record="counts", traces=None, final_state=False, all_cells=False)
        plan = plan_of(self._cns, request, self._tested, self._after_ms)
        return Condition.of(plan) if plan.bound else None

    def add(self, first: int, series: Series) -> None:
        if isinstance(series.action(NO_CELLS), Silence) and len(series.ids) > 1:
            return self._silence(first, series)
        last: Plan | None = None
        for row, condition in enumerate(self._conditions(series), first):
            if condition is None or condition.cells.size > condition.plan.tuning.max_cohort_cells:
                continue
            if condition.plan is not last:
                if self._waiting_bytes > condition.plan.tuning.cohort_table_bytes:
                    self.finish_cohorts()
                last, shape = condition.plan, tables.shape_of(condition.plan)
                self._waiting_bytes += tables.bytes_of(last)
            self._waiting.setdefault(shape, {})[row] = condition

    def _conditions(self, series: Series) -> Iterator[Condition | None]:
        """Planning costs more than most conditions do. So it is done once, for a cell that stands in."""
        template = None
        if len(series.ids) > 1 and (control := self._condition(series.request)):
            is_taken = np.zeros(self._cns.n_neurons, bool)
            is_taken[control.cells] = True
            if not is_taken[stand_in := int(is_taken.argmin())]:
                template = self._condition(series.request_of(self._cns.ids[[stand_in]]))
        if template is None:
            yield from (self._condition(series.request_of(ids)) for ids in series.ids)
            return
        position = int(np.flatnonzero(template.cells == stand_in)[0])
        for ids, cells in zip(series.ids, indices_of(self._cns, series.ids, "A candidate"), strict=True):
            if 0 < cells.size == ids.size and not is_taken[cells].any():
                yield template.substituted(position, cells)
            else:  # Its rates add to others, or it has none.
                yield self._condition(series.request_of(ids))

    def _simulate(
        self, conditions: Sequence[Condition], watched: Sequence[np.ndarray] = ()
    ) -> rounds.Outcome:
        """The spikes of `watched` cells are counted as further read-outs, in the test for ignition too."""
        plan = conditions[0].plan
        windows = np.zeros((len(self._groups) + len(watched), 2), np.int32)
        steps = self._readouts.steps(plan.request)
        windows[: len(self._groups)] = (0, plan.steps) if steps is None else steps
        windows[len(self._groups) :] = 0, plan.last_stop
        membership = membership_of(plan.cells, [*self._groups, *watched])
        starts, members = membership.indptr.astype(np.int32), membership.indices.astype(np.int32)
        readouts = tables.Readouts(starts, members, windows)
        progress = self._simulator.progress or quiet
        return rounds.simulate(
            self._cns, conditions, readouts, self._latencies, self.device, self._threads, progress
        )

    def _arrays(self, outcome: rounds.Outcome) -> Rows:
        width, totals = len(self._groups), outcome.totals
        return Rows(
            outcome.counts[..., :width], outcome.first_steps[..., :width],
            totals[..., Total.SPIKES], totals[..., Total.ACTIVE], totals[..., Total.LATE],
        )  # fmt: skip

    def finish_cohorts(self) -> None:
        for cohort in self._waiting.values():
            outcome, rows = self._simulate(list(cohort.values())), list(cohort)
            for kept, found in zip(self.rows, self._arrays(outcome), strict=True):
                kept[rows] = found
            self._is_done[rows] = outcome.finished
        self._waiting, self._waiting_bytes = {}, 0

    def _silence(self, first: int, series: Series) -> None:
        """Silencing cells that never fire changes nothing, so such a trial is a copy of the control's."""
        if (control := self._condition(series.request)) is None:
            return
        silenced = indices_of(self._cns, series.ids, "A silencing")
        rows = slice(first, first + len(series.ids))
        outcome = self._simulate([control], silenced)
        if not outcome.finished[0]:
            return
        for kept, found in zip(self.rows, self._arrays(outcome), strict=True):
            kept[rows] = found
        self._is_done[rows] = True
        differs = outcome.counts[0, :, len(self._groups) :].T > 0  # [silencing, trial]
        if not (needed := np.flatnonzero(differs.any(axis=1))).size:
            return

        throughout = series.silences_throughout
        seeded = replace(control, cells=outcome.sets[0], is_seeded=True)
        silences = (
            with_silenced(control.silences, silenced[index])
            if throughout
            else silences_of(self._cns, series.request_of(series.ids[index]))
            for index in needed
        )
        outcome = self._simulate(
            [
                replace(seeded, silences=keys, trials=differs[i])
                for i, keys in zip(needed, silences, strict=True)
            ]
        )
        condition, trial = np.nonzero(differs[needed])
        for kept, found in zip(self.rows, self._arrays(outcome), strict=True):
            kept[first + needed[condition], trial] = found[condition, trial]
        self._is_done[first + needed] = outcome.finished

    def run_the_rest(self, first: int, series: Series) -> None:
        if not (left := np.flatnonzero(~self._is_done[first : first + len(series.ids)])).size:
            return
        if series.silences_throughout:
            calls = [(left, series.request, [series.ids[index] for index in left])]
        else:
            calls = [(one, series.request_of(series.ids[one[0]]), [NO_CELLS]) for one in left[:, None]]
        for indices, request, silencings in calls:
            tally = self._simulator.tally(
                request, silencings, list(self._readouts), windows=self._readouts.steps(request),
                latencies=self._latencies, test_ignition=self._tested, after_ms=self._after_ms,
            )  # fmt: skip
            for name, kept in self.rows._asdict().items():
                if (found := getattr(tally, name)) is not None:
                    kept[first + indices] = found
