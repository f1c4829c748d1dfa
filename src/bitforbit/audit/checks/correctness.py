"""Is it right on the user's own inputs, and could the test have told if it were not?"""

import numpy as np

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.tolerances import Bits, Match, accepts
from bitforbit.audit.data.trees import structural_difference
from bitforbit.audit.harness.candidate_run import Subject
from bitforbit.audit.harness.expected import DRAWS, Answers
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_MAX_DRAWS = 24  # A result of one bit is then the same in all by chance once in eight million audits.


def runs(subject: Subject) -> Verdict:
    subject.first = subject.call(subject.answers.base, "measured")
    subject.digest = subject.first.output.digest
    if subject.settings.keep_outputs:
        subject.output = subject.store.copies(subject.first.output)
    subject.gpus = subject.crew[0].ask(subject.crew.place.timeout_s, "gpus")
    return Verdict("pass", "It loaded, and its first call returned.")


def structure(subject: Subject) -> Verdict:
    if text := structural_difference(subject.answers.expected, subject.first.output):
        subject.stopped = "Its result has another structure."
        return Verdict("fail", text)
    arrays = counted(len(subject.first.output.leaves), "array")
    return Verdict("pass", f"{arrays}, with the reference's nesting, shapes and dtypes.")


def values(subject: Subject) -> Verdict:
    """The first call, and then other draws. Their results are held, for the check of outputs."""
    answers = subject.answers
    verdicts = [subject.judge(answers.base, subject.first.output)]
    verdicts += [subject.judge(case, subject.call(case, "held").output) for case in answers.draws[1:]]
    if wrong := next((each for each in verdicts if each.status == "fail"), None):
        return wrong
    elements = counted(sum(each.size for each in answers.expected.leaves), "element")
    exact = not any(each.evidence for each in verdicts)
    how = "Equal bits" if exact else str(subject.settings.match).capitalize().replace("ulp", "ULP")
    return Verdict("pass", f"{how} in {elements}, on {counted(len(verdicts), 'draw')}.", verdicts[0].evidence)


def _impostors(answers: Answers, case: Case, number: int, match: Match, store: Store) -> set[str]:
    """What passes for one array of the answer to a case, without computing it."""
    answer = answers.to(case)
    if answer is None or [each.path for each in answer.leaves] != [
        each.path for each in answers.expected.leaves
    ]:
        return set()
    leaf = answer.leaves[number]
    stand_ins = {f"a copy of {each.leaf.path}": each.leaf for each in case.inputs.arrays}
    stand_ins["another seed's answer"] = answers.expected.leaves[number]
    expected = store.get(leaf)
    found = {
        name
        for name, each in stand_ins.items()
        if (each.dtype, each.shape) == (leaf.dtype, leaf.shape)
        and (each.digest == leaf.digest or accepts(expected, store.get(each), match))
    }
    return found | {"zeros"} if accepts(expected, np.zeros(leaf.shape, leaf.dtype), match) else found


def vacuity(answers: Answers) -> Verdict:
    """An array that is trivial bit for bit, beside others that are not, is the task's own business."""
    match, store, leaves = answers.settings.match, answers.place.store, answers.expected.leaves
    varies = len(answers.draws) > 1
    fooled: dict[str, set[str]] = {}
    by_tolerance = []
    for number, leaf in enumerate(leaves):
        passing = _impostors(answers, answers.base, number, match, store)
        passing -= set() if varies else {"another seed's answer"}
        exact = passing and _impostors(answers, answers.base, number, Bits(), store)
        # A small result can coincide by chance, and a large one cannot.
        for draw in range(1, (_MAX_DRAWS if leaf.size < 64 else DRAWS) if varies else 1):
            if not passing:
                break
            try:
                case = answers.draw(draw)
            except Error:
                break
            passing &= _impostors(answers, case, number, match, store)
            exact &= _impostors(answers, case, number, Bits(), store) if passing else set()
        if passing:
            fooled[leaf.path] = passing
            by_tolerance += [leaf.path] * (not passing & exact and leaf.size > 0)
    evidence = {"passes": {path: sorted(each) for path, each in fooled.items()}}
    if by_tolerance:
        path = by_tolerance[0]
        text = f"The tolerance is wider than the signal: {min(fooled[path], key=len)} would pass for {path}."
        return Verdict("fail", f"{text} Tighten it.", evidence)
    if leaves and len(fooled) == len(leaves):
        path = leaves[0].path
        text = f"The inputs make the task trivial: {min(fooled[path], key=len)} would pass for {path}."
        return Verdict("fail", f"{text} Vary them, or skip 'vacuity' if that is the task.", evidence)
    if not varies:
        text = "Zeros and the inputs would fail, but there is only one draw of the inputs to try."
        return Verdict("inconclusive", text, evidence)
    return Verdict("pass", "Zeros, the inputs and another seed's answer would all fail.", evidence)
