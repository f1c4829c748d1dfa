"""One candidate under audit: calling it, comparing its outputs with the reference's, and its verdicts."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Bits, difference
from bitforbit.audit.data.trees import UnsupportedValue, Value, structural_difference
from bitforbit.audit.harness.comparison import compare
from bitforbit.audit.harness.derivatives import Suspect
from bitforbit.audit.harness.process import Failure, WorkerDied
from bitforbit.audit.harness.reference_run import ReferenceRun
from bitforbit.audit.harness.worker_pool import WorkerPool
from bitforbit.audit.results.report import Speedup, Timing, Verdict
from bitforbit.audit.tracing import Trace
from bitforbit.audit.worker.runner import CallRecord
from bitforbit.audit.worker.weights import Pairing
from bitforbit.core.text import counted

OUT_OF_TIME = "no time left"  # in the summary of every check that was cut short
NO_TIME = Verdict("not run", f"There was {OUT_OF_TIME}. Raise time_s.")
ALREADY_WRONG = Verdict("not run", "It is already wrong on plain inputs.")
UNREPEATABLE = Verdict("not run", "The reference's own bits change from call to call, within the tolerance.")
_SLOWDOWN_ALLOWED = 10  # for calls that the audit itself slows, with poisoned memory or CPU load


def failed(failure: Failure | UnsupportedValue, when: str = "") -> Verdict:
    """Turn a crash, a timeout or an exception into a failed verdict."""
    if isinstance(failure, UnsupportedValue):
        return Verdict("fail", f"{when}: {failure}" if when else str(failure))
    text = f"{when}, it {failure}." if when else f"It {failure}."
    return Verdict("fail", text, {"detail": failure.detail} if failure.detail else {})


def limited(text: str, verdict: Verdict | None = None) -> Verdict:
    """Add a limit of the candidate's to a verdict, or make a verdict of it."""
    verdict = verdict or Verdict("not run", "")
    evidence = {**verdict.evidence, "limits": [*verdict.evidence.get("limits", ()), text]}
    return Verdict(verdict.status, f"{verdict.summary} {text}".strip(), evidence)


def _likewise(text: str, labels: list[str]) -> str:
    others = "; ".join(labels[1:7]) + "; ..." * (len(labels) > 7)
    return text + (f" Likewise on {others}." if others else "")


class CandidateRun:
    """The state that one candidate's checks share."""

    first: CallRecord

    def __init__(
        self, pool: WorkerPool, reference: ReferenceRun, forward: "CandidateRun | None" = None
    ) -> None:
        """With `forward`, this is the audit of that run's backward pass."""
        self.pool, self.reference, self.forward = pool, reference, forward
        self.candidate, self.settings, self.store = pool.candidate, reference.settings, pool.workspace.store
        self.verdicts: dict[str, Verdict] = {}
        self.stopped: str | None = None  # why no further check can run
        self.deadline = self.cost_s = 0.0
        self.activity = ""  # what it is doing, as the start of a failure's message

        self.calls = 0
        self.changed: dict[str, str] = {}  # each input that it modified, and the first case in which it did
        self.outputs: dict[Case, dict[str, Value]] = defaultdict(dict)  # of its first process, by digest
        self.new_input_s: list[float] = []  # times of calls on values that it had not seen
        self.early_call: Callable[[], CallRecord] | None = None  # waits for the second process's first call
        self._verdict_cache: dict[tuple[Case, str], Verdict] = {}

        self.digest: str | None = None
        self.timing, self.reference_timing = Timing(), Timing()
        self.speedup: Speedup | None = None
        self.cold_speedup: Speedup | None = None
        self.trace: Trace | None = None
        self.error_ratio: float | None = None
        self.output: dict[str, Any] | None = None
        self.watched: dict[str, int] = {}
        self.gpus: dict[int, str] = {}
        self.pairing: Pairing | None = None
        self.moved_weights: tuple[str, ...] = ()  # that it has been right with
        self.backward: CandidateRun | None = None

    @property
    def is_wrong(self) -> bool:
        return self.verdicts["values"].status in ("fail", "not run")

    @property
    def is_deterministic(self) -> bool:
        """Whether equal inputs have always given equal bits so far."""
        return all(len(by_digest) == 1 for by_digest in self.outputs.values())

    def passed_forward(self, check: str) -> bool:
        """Whether this is a backward pass, and its forward pass has passed a check."""
        verdict = self.forward.verdicts.get(check) if self.forward else None
        return verdict is not None and verdict.status == "pass"

    def has_time(self, calls: float = 1) -> bool:
        return time.monotonic() + calls * self.cost_s < self.deadline

    def limit_s(self, case: Case) -> float:
        return self.pool.workspace.limit_s(case.nbytes + self.reference.expected.nbytes)

    def ask(self, method: str, case: Case, *arguments: Any, worker: int = 0) -> Any:
        self.activity = f"On {case.label}"
        slowdown = _SLOWDOWN_ALLOWED if method == "call_poisoned" or "under load" in arguments else 1
        return self.pool[worker].ask(self.limit_s(case) * slowdown, method, case, *arguments)

    def probe(self, name: str, *cases: Any, worker: int = 0, calls: int = 1) -> Any:
        return self.pool[worker].ask(calls * self.limit_s(self.reference.base) + 30, "probe", name, *cases)

    def record(self, case: Case, call_record: CallRecord, comparable: bool = True) -> CallRecord:
        """Count a call. Comparable calls, all in the first process, should give the same bits."""
        self.calls += 1
        for path in call_record.changed:
            self.changed.setdefault(path, case.label)
        is_usual = self.reference.first.changed_objects or self.candidate.in_place
        if call_record.changed_objects and not is_usual:
            self.changed.setdefault("an array within one of its arguments", case.label)
        if comparable:
            self.outputs[case].setdefault(call_record.output.digest, call_record.output)
        return call_record

    def call(self, case: Case, mode: str = "") -> CallRecord:
        self.pool[0]  # Start the worker first, so that its start-up is not counted in the call's cost.
        started, is_new = time.monotonic(), bool(self.outputs) and case not in self.outputs
        call_record = self.record(case, self.ask("call", case, mode))
        if case.shapes == self.reference.base.shapes and not case.layout:
            self.cost_s = time.monotonic() - started if mode != "under load" else self.cost_s
            self.new_input_s += [call_record.seconds] * is_new
        return call_record

    def judge(self, case: Case, output: Value) -> Verdict:
        """Compare an output with the reference's, which must exist for this case."""
        if (case, output.digest) not in self._verdict_cache:
            verdict = compare(self.reference, case, output)
            if verdict.status != "pass" and case.inputs.backward is not None:
                suspect = Suspect(self.reference, case, lambda one: self.ask("call", one).output)
                verdict = suspect.reviewed(output, verdict, self.passed_forward("ties"))
            self._verdict_cache[case, output.digest] = verdict
        return self._verdict_cache[case, output.digest]

    def is_refusal(self, failure: Exception, case: Case) -> bool:
        """Whether an exception is a check on an input of the audit's making, and not an accident."""
        intent = failure.intent if isinstance(failure, Failure) else ""
        clean = intent == "refusal" or (intent == "rejected" and case.layout is not None)
        return clean and not self.reference.is_given(case)

    def sweep(
        self, cases: Iterable[Case], pass_text: str, skip_reason: Callable[[Case], str | None] | None = None
    ) -> Verdict:
        """Run and compare every case that the reference can run. `pass_text` has a `{}` for their count."""
        if self.is_wrong:
            return ALREADY_WRONG
        verdicts: dict[str, Verdict] = {}
        skipped: dict[str, str] = {}
        refused: dict[str, str] = {}
        in_time = True
        for case in cases:
            if not (in_time := self.has_time(1 + self.reference.cost_s / self.cost_s)):
                break
            if reason := self.reference.skip_reason(case) or (skip_reason and skip_reason(case)):
                skipped[case.label] = reason
                continue
            try:
                verdicts[case.label] = self.judge(case, self.call(case).output)
            except WorkerDied:
                raise
            except (Failure, UnsupportedValue) as failure:
                if self.is_refusal(failure, case):
                    refused[case.label] = f"It refuses {case.label}: it {failure}."
                else:
                    verdicts[case.label] = failed(failure, f"On {case.label}")
            self.store.clear()
        if not refused:
            return self._summary(verdicts, skipped, in_time, pass_text)
        verdict = self._summary(verdicts, skipped, in_time, "Right on {}.") if verdicts else None
        return limited(_likewise(next(iter(refused.values())), list(refused)), verdict)

    def _summary(
        self, verdicts: dict[str, Verdict], skipped: dict[str, str], in_time: bool, pass_text: str
    ) -> Verdict:
        tried = {"cases": {label: verdict.status for label, verdict in verdicts.items()}, "skipped": skipped}
        for status in "fail", "inconclusive":
            if labels := [label for label, verdict in verdicts.items() if verdict.status == status]:
                first = verdicts[labels[0]]
                return Verdict(first.status, _likewise(first.summary, labels), {**first.evidence, **tried})
        if not in_time:
            text = f"Right on {counted(len(verdicts), 'case')}, and then there was {OUT_OF_TIME}."
            return Verdict("inconclusive", text, tried) if verdicts else NO_TIME
        if not verdicts:
            reason = next(iter(skipped.values()), "none was made")
            return Verdict("not run", f"No case applies: {reason}.", tried)
        return Verdict("pass", pass_text.format(counted(len(verdicts), "case")), tried)

    def describe_difference(self, one: Value, other: Value) -> tuple[str, dict[str, Any]]:
        """Describe how the bits of two of this candidate's outputs differ, as text and as evidence."""
        if text := structural_difference(one, other):
            return text, {}
        first, second = next((a, b) for a, b in zip(one.leaves, other.leaves, strict=True) if a != b)
        try:
            diff = difference(first.path, self.store.get(first), self.store.get(second), Bits())
        except FileNotFoundError:
            return f"{first.path} differs.", {}
        count = f"{diff.wrong:,} of {counted(diff.size, 'element')}"
        text = f"{count}: {diff.path}{list(diff.first) or ''} was {diff.expected}, then {diff.got}."
        return text, {"differences": [diff.evidence()]}
