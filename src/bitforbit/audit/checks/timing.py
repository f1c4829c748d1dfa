"""Is it really faster? Rounds in which every process takes a turn, in shuffled order, while the others are
paused. The output of every timed call is judged."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

from bitforbit.audit.checks import confidence, determinism
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.harness.candidate_run import ALREADY_WRONG, NO_TIME, Subject
from bitforbit.audit.harness.expected import DRAWS
from bitforbit.audit.harness.process import Failure, Worker
from bitforbit.audit.results.report import Speedup, Timing, Verdict
from bitforbit.audit.worker.runner import Outcome
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

TIMED_CALLS = 50  # in one process
_ROUNDS, _OTHER_ROUNDS = 20, 8
_BURST, _QUICK_BURST, _QUICK_S = 3, 9, 2e-4  # The first call after a pause is slow, and a median drops it.
_SURE = 0.95
_FAIR_CONTROL = _CLEAR_LEAD = 1.1
_MEMORY_RATIO = 10  # by which a repeated input must be faster than a new one, to suggest a remembered answer


@dataclass
class _Lane:
    """One process's part in the rounds."""

    worker: Worker
    is_reference: bool
    number: int
    burst: int = 1
    times_s: list[float] = field(default_factory=list)  # a median for each round
    cpu_s: float = 0.0
    wall_s: float = 0.0


@contextlib.contextmanager
def _paused(lanes: Sequence[_Lane]) -> Iterator[None]:
    try:
        for lane in lanes:
            lane.worker.pause(True)
        yield
    finally:
        for lane in lanes:
            lane.worker.pause(False)


def _median(lanes: Sequence[_Lane]) -> float:
    return statistics.median(each for lane in lanes for each in lane.times_s)


def _with_wall(timing: Timing, lanes: Sequence[_Lane]) -> Timing:
    first = lanes[0]
    cores = first.cpu_s / max(first.wall_s, 1e-9)
    return replace(timing, wall_s=_median(lanes), cpu_cores=cores, samples_s=tuple(first.times_s))


def _loses_most(lead: Speedup, otherwise: float) -> bool:
    return lead.low > _CLEAR_LEAD and otherwise < math.sqrt(lead.low)


class Race:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._answers = subject, subject.answers
        self._order = random.Random(subject.settings.seed)
        self._calls = 0
        self._wrong: Verdict | None = None

    def _lanes(self, references: int, candidates: int) -> tuple[list[_Lane], list[_Lane]]:
        return (
            [_Lane(self._answers.crew[number], True, number) for number in range(references)],
            [_Lane(self._subject.crew[number], False, number) for number in range(candidates)],
        )

    def _turn(self, lane: _Lane, case: Case, mode: str) -> None:
        subject = self._subject
        subject.doing = f"In a timed call, after {self._calls:,} others"
        lane.worker.pause(False)
        try:
            limit_s = subject.limit_s(case) + lane.burst * (0.1 + 4 * subject.cost_s)
            outcomes: list[Outcome] = lane.worker.ask(limit_s, "burst", case, lane.burst, mode)
        except Failure as failure:
            if lane.is_reference:
                raise Error(f"The reference {failure}, in a timed call. Mend it first.") from None
            raise
        lane.worker.pause(True)
        lane.times_s.append(max(1e-9, statistics.median(each.seconds for each in outcomes)))
        lane.cpu_s += sum(each.cpu_s for each in outcomes)
        lane.wall_s += sum(each.seconds for each in outcomes)
        if lane.is_reference:
            if "calls" in subject.settings.checks and any(
                each.output != self._answers.to(case) for each in outcomes
            ):
                raise Error(
                    "The reference is not repeatable: a timed call gave other bits. Use a deterministic one."
                )
            return
        for outcome in outcomes:
            subject.note(case, outcome, lane.number == 0)
            self._calls += lane.number == 0
            if (
                not (subject.is_wrong or self._wrong)
                and (verdict := subject.judge(case, outcome.output)).status == "fail"
            ):
                self._wrong = replace(
                    verdict,
                    summary=f"Wrong in a timed call, after {self._calls - 1:,} others. {verdict.summary}",
                )
        if subject.verdicts.get("calls", NO_TIME).status == "pass" and (
            unsteady := determinism.unsteadiness(subject)
        ):
            subject.verdicts["calls"] = unsteady
        if not subject.is_steady:
            subject.store.sweep()

    def _run(self, lanes: list[_Lane], rounds: int, mode: str, until: float) -> None:
        with _paused(lanes):
            for done in range(rounds):
                if done and time.monotonic() > until:
                    break
                case = self._answers.draws[done % len(self._answers.draws)]
                for lane in self._order.sample(lanes, len(lanes)):
                    self._turn(lane, case, mode)

    def warm(self, time_s: float) -> Verdict:
        subject, answers = self._subject, self._answers
        twins = 1 + ("processes" in subject.settings.checks)
        round_s = 2 * answers.cost_s + twins * subject.cost_s
        rounds = min(_ROUNDS, int(time_s / round_s))
        if not rounds and subject.cost_s > time_s:
            return self._unpaired([])
        references, candidates = self._lanes(2 if rounds else 0, twins if rounds else 1)
        rounds = rounds or 1
        # Later calls of a burst are quicker, so both sides get the same length if they can afford it.
        quick = min(answers.warm_s, *subject.unseen_s, subject.cost_s) < _QUICK_S
        wanted = max(_QUICK_BURST if quick else _BURST, math.ceil(TIMED_CALLS / rounds))
        for lanes, cost_s in (references, answers.cost_s), (candidates, subject.cost_s):
            affordable = int(time_s / 2 / (rounds * max(1, len(lanes)) * cost_s))
            for lane in lanes:
                lane.burst = min(wanted, affordable) if affordable >= _BURST else 1
        self._run(references + candidates, rounds, "warm", time.monotonic() + 2 * time_s)

        subject.timing = _with_wall(subject.timing, candidates)
        if not references:
            return self._unpaired(candidates)
        subject.reference_timing = _with_wall(subject.reference_timing, references)
        subject.speedup, controls = confidence.paired(
            *([each.times_s for each in side] for side in (references, candidates))
        )
        return self._verdict(subject.speedup, controls, _median(references), _median(candidates))

    def _unpaired(self, candidates: Sequence[_Lane]) -> Verdict:
        subject = self._subject
        later_s = _median(candidates) if candidates else min(subject.unseen_s, default=None)
        subject.speedup = Speedup(self._answers.warm_s / max(later_s or subject.first.seconds, 1e-9))
        source = "calls" if later_s else "first calls"
        return Verdict(
            "inconclusive", f"{subject.speedup}, from {source} that were not paired. Raise time_s."
        )

    def _new_values_s(self, reference_s: float, own_s: float) -> float | None:
        """The time of a call on new values, if it suggests that the timed answers were remembered."""
        new_s = min(self._subject.unseen_s, default=0)
        their_ratio = min(self._answers.unseen_s, default=math.inf) / reference_s
        slow = new_s > _MEMORY_RATIO * own_s + _QUICK_S and new_s / own_s > _MEMORY_RATIO / 2 * their_ratio
        return new_s if slow else None

    def _verdict(self, found: Speedup, controls: list[Speedup], reference_s: float, own_s: float) -> Verdict:
        subject = self._subject
        evidence = {"controls": [asdict(each) for each in controls], "reference_s": reference_s}
        word = "Faster" if found.low > 1 else "Slower" if found.high < 1 else "No difference is shown"
        text = (
            f"{word}: {found}, from {counted(found.pairs, 'round')}. The reference against "
            f"itself: {controls[0]}."
        )
        if self._new_values_s(reference_s, own_s):
            # Its earlier results were held, so those calls also paid for fresh pages.
            with contextlib.suppress(Error):
                subject.call(self._answers.draw(DRAWS))
        if new_s := self._new_values_s(reference_s, own_s):
            subject.speedup = replace(found, low=min(found.low, reference_s / new_s))
            text = (
                f"It takes {new_s:.3g} s on new values and {own_s:.3g} s on repeated ones, so it "
                "may remember answers."
            )
            return Verdict("inconclusive", text, evidence)
        if found.confidence < _SURE:
            return Verdict(
                "inconclusive", f"{found}, from only {counted(found.pairs, 'round')}. Raise time_s.", evidence
            )
        if found.low <= 1 <= found.high and any(
            each.low > _FAIR_CONTROL or each.high < 1 / _FAIR_CONTROL for each in controls
        ):
            return Verdict("inconclusive", f"{text} Equal processes differ here.", evidence)
        return Verdict("pass", text, evidence)

    def _other_mode(
        self, mode: str, burst: int, with_reference: bool
    ) -> tuple[list[_Lane], list[_Lane]] | None:
        subject = self._subject
        if not subject.has_time(_OTHER_ROUNDS * burst * (1 + self._answers.cost_s / subject.cost_s)):
            return None
        references, candidates = self._lanes(with_reference, 1)
        for lane in references + candidates:
            lane.burst = burst
        self._run(references + candidates, _OTHER_ROUNDS, mode, math.inf)
        return references, candidates

    def cold(self) -> Verdict:
        subject = self._subject
        if not (subject.speedup and subject.speedup.pairs and (lanes := self._other_mode("cold", 1, True))):
            return NO_TIME
        references, candidates = lanes
        subject.cold_speedup = cold = confidence.paired([references[0].times_s], [candidates[0].times_s])[0]
        subject.timing = replace(subject.timing, cold_s=_median(candidates))
        subject.reference_timing = replace(subject.reference_timing, cold_s=_median(references))
        text = f"{cold} with cold caches, and {subject.speedup} with warm ones."
        if _loses_most(subject.speedup, cold.value):
            return Verdict("inconclusive", f"Most of its lead needs a warm cache: {text}")
        return Verdict("pass", text)

    def stream(self, with_reference: bool) -> None:
        subject = self._subject
        if lanes := self._other_mode("stream", _BURST, with_reference):
            subject.timing = replace(subject.timing, stream_s=_median(lanes[1]))
            if with_reference:
                subject.reference_timing = replace(subject.reference_timing, stream_s=_median(lanes[0]))

    def timed_calls(self) -> Verdict:
        if self._subject.is_wrong or not self._calls:
            return ALREADY_WRONG if self._subject.is_wrong else NO_TIME
        if self._wrong:
            return self._wrong
        text = f"Right in {counted(self._calls, 'timed call')} of one process"
        if self._calls < TIMED_CALLS:
            return Verdict(
                "inconclusive", f"{text}; there was no time for {TIMED_CALLS}.", {"calls": self._calls}
            )
        return Verdict("pass", f"{text}.", {"calls": self._calls})


def graph(subject: Subject, reference_graph_s: float | None) -> tuple[Verdict, float | None]:
    """The verdict and the speed-up with both sides as CUDA graphs, which takes the cost of launching out."""
    if not subject.gpus:
        return Verdict("not run", "It uses no GPU."), None
    trace, own_s = subject.trace, subject.timing.graph_s
    replays = bool(trace and trace.graph_launches)
    if own_s is None and trace and replays:
        own_s = trace.busy_s  # A graph cannot be captured again.
    if not (own_s and reference_graph_s):
        text = f"{'The reference' if own_s else 'It'} cannot be replayed as a CUDA graph."
        return Verdict(
            "inconclusive" if replays else "not run", text + " It replays one itself." * replays
        ), None
    ratio, wall = reference_graph_s / own_s, subject.speedup
    text = f"{ratio:.3g}x with both as CUDA graphs"
    if wall and _loses_most(wall, ratio):
        return Verdict(
            "inconclusive", f"Most of its lead is in launching: {text}, and {wall} as called."
        ), ratio
    return Verdict("pass", f"{text}."), ratio
