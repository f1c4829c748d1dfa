"""Stepped code: the first step, array and element that diverge, and how the error then grows."""

from collections.abc import Sequence
from typing import Any

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Bits, difference
from bitforbit.audit.data.trees import NotAValue, Value, structural_difference
from bitforbit.audit.harness.candidate_run import Subject
from bitforbit.audit.harness.expected import Answers
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import Crew
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_MAX_POINTS = 300


def _followed(
    crew: Crew,
    case: Case,
    steps: int,
    expected: Sequence[Value] | None = None,
    named: frozenset[int] = frozenset(),
) -> list[tuple[Value, bool]]:
    worker, limit_s, found = crew[0], crew.place.limit_s(4 * case.nbytes) + 1, []
    worker.ask(limit_s + steps / 10_000, "begin_steps", case, steps, expected, named)
    while more := worker.ask(limit_s, "more_steps"):
        found += more
    return found


def reference_steps(answers: Answers, steps: int, named: frozenset[int] = frozenset()) -> list[Value]:
    """The arrays of the named steps are stored."""
    try:
        return [value for value, _ in _followed(answers.crew, answers.base, steps, named=named)]
    except (Failure, NotAValue) as failure:
        raise Error(
            f"The reference cannot be stepped: it {failure}. With steps, a function returns its next "
            "arguments or changes them in place, or a generator yields its states."
        ) from None


def _thinned(points: list[Any]) -> list[Any]:
    return points[: -1 : len(points) // _MAX_POINTS + 1] + points[-1:]


def steps(subject: Subject, expected: Sequence[Value]) -> Verdict:
    """Steps count from 0."""
    if not expected:
        return Verdict("not run", "No steps were asked for.")
    answers, store, match = subject.answers, subject.store, subject.settings.match
    subject.doing = "While stepping"
    own = _followed(subject.crew, answers.base, subject.settings.steps or 0, expected)
    for step, (theirs, (value, _)) in enumerate(zip(expected, own, strict=False)):
        if value != theirs and (text := structural_difference(theirs, value)):
            return Verdict("fail", f"At step {step:,}: {text}", {"first_step": step})
    if len(own) != len(expected):
        return Verdict("fail", f"It takes {counted(len(own), 'step')}, and the reference {len(expected):,}.")
    if not (kept := [step for step, (_, stored) in enumerate(own) if stored]):
        return Verdict("pass", f"Equal bits at each of {counted(len(own), 'step')}.")
    again = reference_steps(answers, kept[-1] + 1, frozenset(kept))
    if any(again[step] != expected[step] for step in kept):
        raise Error("The reference is not repeatable: two runs of its steps differ. Use a deterministic one.")

    firsts: dict[str, dict[str, Any]] = {}  # by array: where its bits first differ
    growth: dict[str, list[tuple[int, float, int]]] = {}  # by array: step, greatest error, differing elements
    wrong: tuple[int, Any] | None = None
    for step in kept:
        for wanted, leaf in zip(expected[step].leaves, own[step][0].leaves, strict=True):
            if wanted == leaf:
                continue
            arrays = leaf.path, store.get(wanted), store.get(leaf)
            exact = difference(*arrays, Bits())
            firsts.setdefault(
                leaf.path,
                {"step": step, "element": exact.first, "got": exact.got, "expected": exact.expected},
            )
            growth.setdefault(leaf.path, []).append((step, exact.max_error, exact.wrong))
            if not wrong and (judged := exact if match == Bits() else difference(*arrays, match)).wrong:
                wrong = step, judged
    differing = sum(value != theirs for theirs, (value, _) in zip(expected, own, strict=True))
    path, first = next(iter(firsts.items()))
    evidence = {
        "first_step": first["step"], "first_array": path, "first_element": first["element"], "arrays": firsts,
        "growth": {name: _thinned(each) for name, each in growth.items()},
        "first_wrong_step": wrong and wrong[0], "differing_steps": differing, "judged_steps": len(kept),
    }  # fmt: skip
    last_step, last_error, _ = growth[path][-1]
    later = f"At step {last_step:,} the error in {path} is {last_error:.3g}."
    began = f"The bits first differ at step {first['step']:,}, in {path}{list(first['element']) or ''}."
    if wrong:
        text = f"At step {wrong[0]:,}: {wrong[1]}" + (f" {began}" if wrong[0] != first["step"] else "")
        return Verdict("fail", f"{text} {later}", evidence)
    if len(kept) < differing:
        text = f"{began} {len(kept):,} of the {differing:,} steps that differ were judged, and are {match}."
        return Verdict("inconclusive", f"{text} {later}", evidence)
    return Verdict("pass", f"All {counted(len(own), 'step')} are {match}. {began} {later}", evidence)
