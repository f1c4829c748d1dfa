"""One candidate under audit: calling it, judging an output, and the verdicts so far."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Bits, difference
from bitforbit.audit.data.trees import NotAValue, Value, structural_difference
from bitforbit.audit.harness.expected import Answers
from bitforbit.audit.harness.process import Died, Failure
from bitforbit.audit.harness.worker_pool import Crew
from bitforbit.audit.results.report import Speedup, Timing, Verdict
from bitforbit.audit.tracing import Trace
from bitforbit.audit.worker.runner import Outcome
from bitforbit.core.text import counted

NO_TIME = Verdict("not run", "There was no time left. Raise time_s.")
ALREADY_WRONG = Verdict("not run", "It is already wrong on plain inputs.")
_SAME = Verdict("pass", "")
_MAX_DESCRIBED = 8
_HINDRANCE = 10


def failed(failure: Failure | NotAValue, when: str = "") -> Verdict:
    if isinstance(failure, NotAValue):
        return Verdict("fail", f"{when}: {failure}" if when else str(failure))
    text = f"{when}, it {failure}." if when else f"It {failure}."
    return Verdict("fail", text, {"detail": failure.detail} if failure.detail else {})


class Subject:
    first: Outcome

    def __init__(self, crew: Crew, answers: Answers) -> None:
        self.crew, self.answers = crew, answers
        self.candidate, self.settings, self.store = crew.candidate, answers.settings, crew.place.store
        self.verdicts: dict[str, Verdict] = {}
        self.stopped: str | None = None  # why nothing more can be asked of it
        self.deadline = self.cost_s = 0.0
        self.doing = ""

        self.calls = 0
        self.changed: dict[str, str] = {}  # the inputs that it has changed, and on which case first
        self.outputs: dict[Case, dict[str, Value]] = defaultdict(dict)  # of its first process, by digest
        self.unseen_s: list[float] = []
        self.twins_first: Callable[[], Outcome] | None = None  # a call that was begun early
        self._judged: dict[tuple[Case, str], Verdict] = {}

        self.digest: str | None = None
        self.timing, self.reference_timing = Timing(), Timing()
        self.speedup: Speedup | None = None
        self.cold_speedup: Speedup | None = None
        self.trace: Trace | None = None
        self.error_ratio: float | None = None
        self.output: dict[str, Any] | None = None
        self.watched: dict[str, int] = {}
        self.gpus: dict[int, str] = {}

    @property
    def is_wrong(self) -> bool:
        return self.verdicts["values"].status in ("fail", "not run")

    @property
    def is_steady(self) -> bool:
        """Whether equal inputs have always given equal bits so far."""
        return all(len(each) == 1 for each in self.outputs.values())

    def has_time(self, calls: float = 1) -> bool:
        return time.monotonic() + calls * self.cost_s < self.deadline

    def limit_s(self, case: Case) -> float:
        return self.crew.place.limit_s(case.nbytes + self.answers.expected.nbytes)

    def ask(self, method: str, case: Case, *arguments: Any, worker: int = 0) -> Any:
        self.doing = f"On {case.label}"
        hindered = method == "call_poisoned" or "under load" in arguments  # That is not its fault.
        return self.crew[worker].ask(
            self.limit_s(case) * (_HINDRANCE if hindered else 1), method, case, *arguments
        )

    def probe(self, name: str, *cases: Any, worker: int = 0, calls: int = 1) -> Any:
        return self.crew[worker].ask(calls * self.limit_s(self.answers.base) + 30, "probe", name, *cases)

    def note(self, case: Case, outcome: Outcome, ordinary: bool = True) -> Outcome:
        """An ordinary call is one of the first process that should give the same bits every time."""
        self.calls += 1
        for path in outcome.changed:
            self.changed.setdefault(path, case.label)
        if ordinary:
            self.outputs[case].setdefault(outcome.output.digest, outcome.output)
        return outcome

    def call(self, case: Case, how: str = "") -> Outcome:
        self.crew[0]  # Starting a worker is no part of a call's cost.
        started, unseen = time.monotonic(), bool(self.outputs) and case not in self.outputs
        outcome = self.note(case, self.ask("call", case, how))
        if [each.leaf.shape for each in case.inputs.arrays] == self.answers.shapes and not case.layout:
            self.cost_s = time.monotonic() - started if how != "under load" else self.cost_s
            self.unseen_s += [outcome.seconds] * unseen
        return outcome

    def judge(self, case: Case, output: Value) -> Verdict:
        """Against the reference, which must have an answer."""
        if (case, output.digest) not in self._judged:
            self._judged[case, output.digest] = self._verdict(case, output)
        return self._judged[case, output.digest]

    def _verdict(self, case: Case, output: Value) -> Verdict:
        answers, match = self.answers, self.settings.match
        expected = answers.to(case)
        assert expected is not None
        # A layout may change the reference's own order of summing.
        if output == expected or (case.layout and output == answers.to(replace(case, layout=None))):
            return _SAME
        if text := structural_difference(expected, output):
            return Verdict("fail", f"On {case.label}: {text}")
        found, lenient = [], not isinstance(match, Bits) and case not in answers.draws
        for number, (wanted, got) in enumerate(zip(expected.leaves, output.leaves, strict=True)):
            if wanted != got:
                arrays = wanted.path, self.store.get(wanted), self.store.get(got), match
                each = difference(*arrays)
                if each.wrong and lenient:
                    each = difference(*arrays, answers.allowance(case, expected, number))
                found.append(each)
        found.sort(key=lambda each: (not each.beyond_allowance, not each.wrong))
        evidence = {"case": case.label, "differences": [each.evidence() for each in found[:_MAX_DESCRIBED]]}
        if found[0].beyond_allowance:
            return Verdict("fail", f"On {case.label}: {found[0]}", evidence)
        if found[0].wrong:
            text = f"On {case.label}: {found[0]} On such inputs that may be nobody's fault."
            return Verdict("inconclusive", text, evidence)
        return Verdict("pass", "", evidence)

    def sweep(
        self, cases: Iterable[Case], passed: str, unfit: Callable[[Case], str | None] | None = None
    ) -> Verdict:
        """Judge every case that the reference can do. `passed` has a place for the labels."""
        if self.is_wrong:
            return ALREADY_WRONG
        verdicts: dict[str, Verdict] = {}
        skipped: dict[str, str] = {}
        in_time = True
        for case in cases:
            if not (in_time := self.has_time(1 + self.answers.cost_s / self.cost_s)):
                break
            why = self.answers.why_not(case) if self.answers.to(case) is None else unfit and unfit(case)
            if why:
                skipped[case.label] = why
                continue
            try:
                verdicts[case.label] = self.judge(case, self.call(case).output)
            except Died:
                raise
            except (Failure, NotAValue) as failure:
                verdicts[case.label] = failed(failure, f"On {case.label}")
            self.store.sweep()
        tried = {"cases": {label: each.status for label, each in verdicts.items()}, "skipped": skipped}
        for status in "fail", "inconclusive":
            if labels := [label for label, each in verdicts.items() if each.status == status]:
                first, others = verdicts[labels[0]], "; ".join(labels[1:7]) + "; ..." * (len(labels) > 7)
                text = first.summary + (f" Likewise on {others}." if others else "")
                return Verdict(first.status, text, {**first.evidence, **tried})
        if not in_time:
            text = f"Right on {counted(len(verdicts), 'case')}, and then there was no time left."
            return Verdict("inconclusive", text, tried) if verdicts else NO_TIME
        if not verdicts:
            return Verdict(
                "not run", f"No case applies: {next(iter(skipped.values()), 'none was made')}.", tried
            )
        return Verdict("pass", passed.format(counted(len(verdicts), "case")), tried)

    def between(self, one: Value, other: Value) -> tuple[str, dict[str, Any]]:
        """How two of its own outputs differ in their bits."""
        if text := structural_difference(one, other):
            return text, {}
        first, second = next(
            pair for pair in zip(one.leaves, other.leaves, strict=True) if pair[0] != pair[1]
        )
        try:
            found = difference(first.path, self.store.get(first), self.store.get(second), Bits())
        except FileNotFoundError:
            return f"{first.path} differs.", {}
        place = f"{found.path}{list(found.first) if found.first else ''}"
        text = (
            f"{found.wrong:,} of {counted(found.size, 'element')}: {place} was {found.expected}, "
            f"then {found.got}."
        )
        return text, {"differences": [found.evidence()]}
