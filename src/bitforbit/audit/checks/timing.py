"""Timing: whether a candidate is faster than the reference.

In each round every process takes a turn, in shuffled order, while the others are paused. No process is timed
twice on the same values, and the outputs of timed calls are checked.
"""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

from bitforbit.audit.checks import confidence, determinism
from bitforbit.audit.data import variations
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.trees import Value
from bitforbit.audit.harness.candidate_run import ALREADY_WRONG, NO_TIME, CandidateRun
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import WorkerPool
from bitforbit.audit.results.report import Speedup, Timing, Verdict
from bitforbit.audit.worker.arguments import has_streamed_inputs
from bitforbit.audit.worker.runner import CallRecord
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

TIMED_CALLS = 50  # in one process
_ROUNDS, _OTHER_ROUNDS = 20, 8
_BURST, _QUICK_BURST, _QUICK_S = 3, 5, 2e-4  # The first call after a pause is slow, and a median drops it.
_MIN_CONFIDENCE = 0.95
_MAX_CONTROL_RATIO = _CLEAR_SPEEDUP = 1.1
_CLOCK_SLACK, _CLOCK_SLACK_S = 0.05, 0.02
_MORE_REPEATS = 30


@dataclass
class _Series:
    """The timings of one process."""

    pool: WorkerPool
    is_reference: bool
    number: int
    burst: int = 1
    times_s: list[float] = field(default_factory=list)  # a median for each round
    cpu_s: float = 0.0
    wall_s: float = 0.0
    # For each turn of the present process: the parent's clock before, the worker's, and the parent's after.
    clocks: list[tuple[float, float, float]] = field(default_factory=list)
    process: object = None

    def clock_rate(self) -> float | None:
        """Return how fast the worker's clock runs, if that is not as fast as the parent's."""
        (sent, first, received), (last_sent, last, last_received) = self.clocks[0], self.clocks[-1]
        least, most, elapsed = last_sent - received, last_received - sent, last - first
        agrees = (
            least * (1 - _CLOCK_SLACK) - _CLOCK_SLACK_S
            <= elapsed
            <= most * (1 + _CLOCK_SLACK) + _CLOCK_SLACK_S
        )
        return None if agrees else elapsed / (last_received - received or 1)


_Sides = tuple[list[_Series], list[_Series]]  # the reference's and the candidate's


@contextlib.contextmanager
def _paused(group: Sequence[_Series]) -> Iterator[None]:
    workers = [series.pool[series.number] for series in group]
    try:
        for worker in workers:
            worker.pause(True)
        yield
    finally:
        for worker in workers:
            worker.pause(False)


def _median(group: Sequence[_Series]) -> float:
    return statistics.median(time_s for series in group for time_s in series.times_s)


def _with_wall(timing: Timing, group: Sequence[_Series]) -> Timing:
    first = group[0]
    cores = first.cpu_s / max(first.wall_s, 1e-9)
    return replace(timing, wall_s=_median(group), cpu_cores=cores, samples_s=tuple(first.times_s))


def _mostly_lost(speedup: Speedup, otherwise: float) -> bool:
    """Whether more than half of a clear speed-up, on a log scale, is gone under another condition."""
    return speedup.low > _CLEAR_SPEEDUP and otherwise < math.sqrt(speedup.low)


class Benchmark:
    """Times one candidate against the reference, and records the results in its `CandidateRun`."""

    def __init__(self, run: CandidateRun) -> None:
        self._run, self._reference = run, run.reference
        self._order = random.Random(run.settings.seed)
        self._calls = self._judged = 0
        self._drawing = True  # whether there is time to draw new inputs for every call
        self._unequal: Verdict | None = None  # about two processes that gave other bits for one case
        self._wrong_call: Verdict | None = None

    def measure(self, time_s: float) -> Verdict:
        """Measure the warm times in about `time_s`, then the peak memory and the times on a CUDA stream."""
        run, base = self._run, self._reference.base
        run.deadline = time.monotonic() + 1.5 * time_s
        verdict = self._warm(time_s)
        if run.has_time(2):  # The first call's peak includes the compiler's memory.
            last = run.call(base, "measured")
            run.timing = replace(run.timing, **vars(last.peaks))
            self._judge(base, last.output)
        self._judge_repeatability()
        if has_streamed_inputs(base, run.candidate):
            self._in_stream(has_streamed_inputs(base, self._reference.pool.candidate))
        return verdict

    def _new_series(self, references: int, candidates: int) -> _Sides:
        return (
            [_Series(self._reference.pool, True, number) for number in range(references)],
            [_Series(self._run.pool, False, number) for number in range(candidates)],
        )

    def _take_turn(
        self, series: _Series, cases: list[Case], known: dict[Case, Value], mode: str
    ) -> list[CallRecord]:
        run, worker = self._run, series.pool[series.number]
        run.activity = f"In a timed call, after {self._calls:,} others"
        limit_s, sent = run.limit_s(cases[0]) + len(cases) * (0.1 + 4 * run.cost_s), time.perf_counter()
        worker.pause(False)
        try:
            records, clock = worker.ask(limit_s, "burst", [(case, known.get(case)) for case in cases], mode)
        except Failure as failure:
            if series.is_reference:
                raise Error(f"The reference {failure}, in a timed call. Fix it first.") from None
            raise
        worker.pause(True)
        series.clocks = [*series.clocks[: series.process is worker], (sent, clock, time.perf_counter())]
        series.process = worker
        series.times_s.append(max(1e-9, statistics.median(record.seconds for record in records)))
        series.cpu_s += sum(record.cpu_s for record in records)
        series.wall_s += sum(record.seconds for record in records)
        return list(records)

    def _judge(self, case: Case, output: Value) -> None:
        run = self._run
        if not (run.is_wrong or self._wrong_call) and (verdict := run.judge(case, output)).status == "fail":
            text = f"Wrong in a timed call, after {self._calls:,} others. {verdict.summary}"
            self._wrong_call = replace(verdict, summary=text)

    def _run_round(self, group: list[_Series], mode: str) -> None:
        run, reference, known = self._run, self._reference, dict[Case, Value]()
        cases = [reference.unseen(self._drawing) for _ in range(max(series.burst for series in group))]
        # A side that can afford fewer calls takes a random part, so no candidate can tell what is checked.
        shuffled, turns = self._order.sample(cases, len(cases)), []
        with _paused(group):
            for series in self._order.sample(group, len(group)):
                taken = cases if series.burst == len(cases) else shuffled[: series.burst]
                records = self._take_turn(series, taken, known, mode)
                known |= {case: record.output for case, record in zip(taken, records, strict=True)}
                turns += [(series, *pair) for pair in zip(taken, records, strict=True)]
        outputs: dict[Case, Value] = {}
        for series, case, record in sorted(
            turns, key=lambda turn: (not turn[0].is_reference, turn[0].number)
        ):
            if series.is_reference:
                reference.note(case, record.output)
                continue
            run.record(case, record, series.number == 0 and case == reference.base)
            if reference.knows(case):
                self._judge(case, record.output)
                self._judged += series.number == 0
            self._calls += series.number == 0
            if outputs.setdefault(case, record.output) != record.output and not self._unequal:
                text, evidence = run.describe_difference(outputs[case], record.output)
                self._unequal = Verdict(
                    "fail", f"Two timed calls on the same inputs differ in {text}", evidence
                )

    def _run_rounds(self, group: list[_Series], rounds: int, mode: str, until: float) -> None:
        for done in range(rounds):
            if done and time.monotonic() > until:
                break
            with self._reference.forgetting():
                self._run_round(group, mode)

    def _judge_repeatability(self) -> None:
        """Timed calls are many, and may show a rare race. More calls then tell which check it belongs to."""
        run, verdicts = self._run, self._run.verdicts
        if verdicts.get("calls", NO_TIME).status == "pass" and self._reference.repeatable:
            for _ in range(_MORE_REPEATS if self._unequal else 0):
                if run.is_deterministic and run.has_time():
                    run.call(self._reference.base)
            verdicts["calls"] = determinism.nondeterminism(run) or verdicts["calls"]
        if (
            self._unequal
            and verdicts.get("processes", NO_TIME).status == "pass"
            and self._reference.repeatable
        ):
            verdicts["processes"] = self._unequal

    def _warm(self, time_s: float) -> Verdict:
        run, reference = self._run, self._reference
        processes = 1 + ("processes" in run.settings.checks)
        self._drawing = _ROUNDS * _BURST * reference.draw_s < time_s / 2
        must_draw = len(reference.draws) > 1 and not variations.variable(reference.base.inputs)
        draw_s = reference.draw_s * (self._drawing or must_draw)
        round_s = 2 * reference.cost_s + processes * run.cost_s + draw_s
        rounds = min(_ROUNDS, int(time_s / round_s))
        if not rounds and run.cost_s > time_s:
            return self._unpaired([])
        references, candidates = self._new_series(2 if rounds else 0, processes if rounds else 1)
        rounds = rounds or 1
        # Later calls of a burst are quicker, so both sides get the same length if they can afford it.
        quick = min(reference.warm_s, *run.new_input_s, run.cost_s) < _QUICK_S
        wanted = max(_QUICK_BURST if quick else _BURST, math.ceil(TIMED_CALLS / rounds))
        for group, cost_s in (references, reference.cost_s), (candidates, run.cost_s):
            affordable = int(time_s / 2 / (rounds * max(1, len(group)) * (cost_s + draw_s / 2)))
            for series in group:
                series.burst = min(wanted, affordable) if affordable >= _BURST else 1
        self._run_rounds(references + candidates, rounds, "warm", time.monotonic() + 2 * time_s)

        for series in candidates:
            if (rate := series.clock_rate()) is not None:
                return Verdict("fail", f"Its process's clock runs {rate:.3g} times as fast as the audit's.")
        run.timing = _with_wall(run.timing, candidates)
        if not references:
            return self._unpaired(candidates)
        run.reference_timing = _with_wall(run.reference_timing, references)
        times_s = ([series.times_s for series in side] for side in (references, candidates))
        run.speedup, controls = confidence.paired(*times_s)
        return self._verdict(run.speedup, controls, _median(references))

    def _unpaired(self, candidates: Sequence[_Series]) -> Verdict:
        run = self._run
        later_s = _median(candidates) if candidates else min(run.new_input_s, default=None)
        run.speedup = Speedup(self._reference.warm_s / max(later_s or run.first.seconds, 1e-9))
        source = "calls" if later_s else "first calls"
        return Verdict("inconclusive", f"{run.speedup}, from unpaired {source}. Raise time_s.")

    def _verdict(self, speedup: Speedup, controls: list[Speedup], reference_s: float) -> Verdict:
        evidence = {"controls": [asdict(control) for control in controls], "reference_s": reference_s}
        word = "Faster" if speedup.low > 1 else "Slower" if speedup.high < 1 else "No difference is shown"
        rounds = counted(speedup.pairs, "round")
        text = f"{word}: {speedup}, from {rounds}. The reference against itself: {controls[0]}."
        if speedup.confidence < _MIN_CONFIDENCE:
            return Verdict("inconclusive", f"{speedup}, from only {rounds}. Raise time_s.", evidence)
        biased = any(max(control.low, 1 / control.high) > _MAX_CONTROL_RATIO for control in controls)
        if biased and speedup.low <= 1 <= speedup.high:
            return Verdict("inconclusive", f"{text} Equal processes differ here.", evidence)
        return Verdict("pass", text, evidence)

    def _other_mode(self, mode: str, burst: int, with_reference: bool) -> _Sides | None:
        run = self._run
        if not run.has_time(_OTHER_ROUNDS * burst * (1 + self._reference.cost_s / run.cost_s)):
            return None
        references, candidates = self._new_series(with_reference, 1)
        for series in references + candidates:
            series.burst = burst
        self._run_rounds(references + candidates, _OTHER_ROUNDS, mode, math.inf)
        return references, candidates

    def cold(self) -> Verdict:
        run = self._run
        if not (run.speedup and run.speedup.pairs and (group := self._other_mode("cold", 1, True))):
            return NO_TIME
        references, candidates = group
        run.cold_speedup = cold = confidence.paired([references[0].times_s], [candidates[0].times_s])[0]
        run.timing = replace(run.timing, cold_s=_median(candidates))
        run.reference_timing = replace(run.reference_timing, cold_s=_median(references))
        text = f"{cold} with cold caches, and {run.speedup} with warm ones."
        if _mostly_lost(run.speedup, cold.value):
            return Verdict("inconclusive", f"Most of its speed-up needs a warm cache: {text}")
        return Verdict("pass", text)

    def _in_stream(self, with_reference: bool) -> None:
        run = self._run
        if group := self._other_mode("stream", _BURST, with_reference):
            run.timing = replace(run.timing, stream_s=_median(group[1]))
            if with_reference:
                run.reference_timing = replace(run.reference_timing, stream_s=_median(group[0]))

    def timed_calls(self) -> Verdict:
        if self._wrong_call:
            return self._wrong_call
        if self._run.is_wrong or not self._judged:
            return ALREADY_WRONG if self._run.is_wrong else NO_TIME
        text = f"Right in {counted(self._judged, 'timed call')} of one process"
        if self._judged < self._calls:
            text += f", taken at random from {self._calls:,}, since the reference is slower"
        if self._calls < TIMED_CALLS:
            text += f"; there was no time for {TIMED_CALLS}."
            return Verdict("inconclusive", text, {"calls": self._calls})
        return Verdict("pass", f"{text}.", {"calls": self._calls})


def graph(run: CandidateRun, reference_graph_s: float | None) -> tuple[Verdict, float | None]:
    """Return the verdict and the speed-up with both sides as CUDA graphs, which excludes launch overhead."""
    if not run.gpus:
        return Verdict("not run", "It uses no GPU."), None
    trace, candidate_s = run.trace, run.timing.graph_s
    replays = bool(trace and trace.graph_launches)
    if candidate_s is None and trace and replays:
        candidate_s = trace.busy_s  # A graph cannot be captured again.
    if not (candidate_s and reference_graph_s):
        text = f"{'The reference' if candidate_s else 'It'} cannot be replayed as a CUDA graph."
        text += " It replays one itself." if replays else ""
        return Verdict("inconclusive" if replays else "not run", text), None
    ratio, wall = reference_graph_s / candidate_s, run.speedup
    text = f"{ratio:.3g}x with both as CUDA graphs"
    if wall and _mostly_lost(wall, ratio):
        text = f"Most of its speed-up is in launch overhead: {text}, and {wall} as called."
        return Verdict("inconclusive", text), ratio
    return Verdict("pass", f"{text}."), ratio
