"""The order in which one candidate is put through the checks."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from bitforbit.audit.checks import correctness, determinism, device, divergence, precision, robustness, timing
from bitforbit.audit.data.trees import NotAValue, Value
from bitforbit.audit.harness.candidate_run import Subject, failed
from bitforbit.audit.harness.process import Died, Failure
from bitforbit.audit.results.report import Timing, Verdict
from bitforbit.audit.worker.arguments import has_streamed_inputs

_BEFORE_TIMING, _TIMING = 0.3, 0.4  # shares of time_s; what they leave goes to the varied inputs


def _attempt(
    subject: Subject, check: str, make: Callable[[Subject], Verdict], announce: Callable[[], None]
) -> None:
    if subject.stopped or check not in subject.settings.checks:
        return
    announce()
    subject.doing = ""
    try:
        subject.verdicts[check] = make(subject)
    except (Failure, NotAValue) as failure:
        subject.verdicts[check] = failed(failure, subject.doing if check != "runs" else "")
        if isinstance(failure, Died) or check in ("runs", "values"):
            subject.stopped = f"It stopped in the check {check!r}."


def examine(
    subject: Subject, oracle: Value | str, steps: Sequence[Value], announce: Callable[[], None]
) -> None:
    def attempt(*checks: tuple[str, Callable[[Subject], Verdict]]) -> None:
        for check, make in checks:
            _attempt(subject, check, make, announce)

    attempt(("runs", correctness.runs))
    if subject.stopped:
        return
    first, time_s, started = subject.first, subject.settings.time_s, time.monotonic()
    subject.timing = Timing(
        subject.crew.setup_s,
        first.seconds,
        cpu_cores=first.cpu_s / max(first.seconds, 1e-9),
        **vars(first.peaks),
    )
    subject.deadline = started + _BEFORE_TIMING * time_s
    attempt(
        ("structure", correctness.structure),
        ("values", correctness.values),
    )
    determinism.start_twin(subject)
    attempt(
        ("outputs", robustness.outputs),
        ("compiler", device.compiler),
        ("precision", lambda each: precision.precision(each, oracle)),
        ("calls", determinism.calls),
        ("addresses", robustness.addresses),
        ("poison", robustness.poison),
        ("streams", robustness.streams),
        ("processes", determinism.processes),
    )
    subject.answers.await_twin()
    # Timing comes before other shapes and layouts, which can make a compiler swap its code for good.
    _time(subject, _TIMING * time_s, announce)
    subject.deadline = max(started + time_s, time.monotonic() + (1 - _BEFORE_TIMING - _TIMING) * time_s)
    attempt(
        ("batches", determinism.batches),
        ("signs and scales", robustness.signs_and_scales),
        ("special values", robustness.special_values),
        ("views", robustness.views),
        ("steps", lambda each: divergence.steps(each, steps)),
        ("sizes", robustness.sizes),
        ("large", robustness.large),
    )
    if not subject.stopped:
        _probe(subject)
    attempt(("device", device.device), ("sanitizer", device.sanitizer), ("machine code", device.machine_code))
    if "inputs" in subject.settings.checks:
        subject.verdicts["inputs"] = robustness.inputs(subject)


def _time(subject: Subject, time_s: float, announce: Callable[[], None]) -> None:
    checks = subject.settings.checks
    if subject.stopped or "timing" not in checks:
        return
    race = timing.Race(subject)

    def warm(_: Subject) -> Verdict:
        subject.deadline = time.monotonic() + 1.5 * time_s
        verdict = race.warm(time_s)
        if subject.has_time(2):  # The first call's peak holds the compiler's.
            subject.timing = replace(
                subject.timing, **vars(subject.call(subject.answers.base, "measured").peaks)
            )
        if has_streamed_inputs(subject.answers.base, subject.candidate):
            race.stream(has_streamed_inputs(subject.answers.base, subject.answers.crew.candidate))
        return verdict

    _attempt(subject, "timing", warm, announce)
    _attempt(subject, "cache", lambda _: race.cold(), announce)
    if not subject.stopped:
        _attempt(subject, "timed calls", lambda _: race.timed_calls(), announce)


def _probe(subject: Subject) -> None:
    """These spoil a process, so they go to the second one if there is one, which is then dropped."""
    checks, answers, budget = subject.settings.checks, subject.answers, subject.candidate.budget
    traces = bool(subject.gpus and checks & {"device", "budget"})
    captures = bool(subject.gpus and "graph" in checks and subject.settings.time_s and answers.other)
    watches = bool(budget.calls and "budget" in checks)
    number = int("processes" in checks and bool(subject.settings.time_s))
    if captures and answers.other:
        try:
            found = subject.probe("graph_times", answers.base, answers.other, worker=number, calls=40)
        except (Failure, NotAValue):
            found = None
            subject.crew.drop(number)
            number = 0
        if found and (subject.is_wrong or subject.judge(answers.other, found[0]).status != "fail"):
            subject.timing = replace(subject.timing, graph_s=found[1], cold_graph_s=found[2])
    with contextlib.suppress(Failure, NotAValue):  # What is not known is reported as such.
        if watches:
            subject.watched = subject.probe("watched_calls", answers.base, list(budget.calls), worker=number)
        if traces:
            subject.trace = subject.probe("trace", answers.base, worker=number, calls=3)
    if traces or captures:
        subject.crew.drop(number)
