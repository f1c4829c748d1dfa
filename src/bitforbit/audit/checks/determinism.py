"""Do the same inputs give the same bits: call after call, in another process, and in another batch?"""

import contextlib
import itertools
from dataclasses import replace

from bitforbit.audit.data.frameworks import same_bytes
from bitforbit.audit.data.tolerances import Bits, difference
from bitforbit.audit.harness.candidate_run import NO_TIME, Subject
from bitforbit.audit.harness.expected import mostly_loads
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_REPEATS, _UNDER_LOAD = 3, 3


def unsteadiness(subject: Subject) -> Verdict | None:
    """Every ordinary call counts, the timed ones too."""
    for case, outputs in subject.outputs.items():
        if len(outputs) > 1:
            text, evidence = subject.between(*itertools.islice(outputs.values(), 2))
            summary = f"Calls on {case.label} gave {len(outputs)} different results. They differ in {text}"
            return Verdict("fail", summary, {**evidence, "digests": list(outputs)[:8]})
    return None


def calls(subject: Subject) -> Verdict:
    done: list[str] = []
    for how in [""] * _REPEATS + ["under load"] * _UNDER_LOAD:
        if subject.settings.time_s and (not done or subject.has_time(3)):
            subject.call(subject.answers.base, how)
            done.append(how)
    if not done:
        return NO_TIME
    load = ", also under load" if "under load" in done else ""
    return unsteadiness(subject) or Verdict("pass", f"The same bits in every call on the same inputs{load}.")


def start_twin(subject: Subject) -> None:
    """Loading a GPU's libraries and kernels takes longer than all the checks that come before `processes`."""
    base, first_s, settings = subject.answers.base, subject.first.seconds, subject.settings
    wanted = subject.gpus and not subject.stopped and settings.time_s and "processes" in settings.checks
    if wanted and mostly_loads(first_s, min(subject.unseen_s, default=first_s)):
        with contextlib.suppress(Failure):  # `processes` meets it again.
            subject.twins_first = subject.crew[1].ask_later(2 * subject.limit_s(base), "call", base)


def processes(subject: Subject) -> Verdict:
    if not subject.settings.time_s:
        return NO_TIME
    base = subject.answers.base
    subject.doing = "In a second process"
    early = [subject.twins_first()] if subject.twins_first else []
    workers = subject.crew[0], subject.crew[1]
    for worker in workers:  # At once, so that each is the other's load, on a GPU too.
        worker.send(2 * subject.limit_s(base), "call", base)
    replies = []
    try:
        replies.append(workers[0].receive())
    finally:
        replies.append(workers[1].receive())
    subject.note(base, replies[0])
    seconds = [subject.note(base, each, False).output for each in (*early, replies[1])]
    if (second := next((each for each in seconds if each != subject.first.output), None)) is None:
        return Verdict("pass", "The same bits in a second process.")
    text, evidence = subject.between(subject.first.output, second)
    return Verdict("fail", f"A second process gave another result. They differ in {text}", evidence)


def _stretches(rows: int) -> list[tuple[int, int]]:
    half = rows // 2
    wanted = (0, 1), (rows - 1, rows), (half, half + 1), (0, half), (half, rows), (1, min(4, rows)), (1, rows)
    return [each for each in dict.fromkeys(wanted) if each[0] < each[1]]


def batches(subject: Subject) -> Verdict:
    base, store = subject.answers.base, subject.store
    if not (batched := tuple(subject.candidate.batched or subject.answers.crew.candidate.batched)):
        return Verdict("not run", "No batch is declared.")
    lengths = {each.leaf.shape[:1] for each in base.inputs.arrays if each.argument in batched}
    if len(lengths) != 1 or not (shape := lengths.pop()):
        raise Error(
            f"batched names the arguments {batched}, which are not arrays with one first axis. Correct it."
        )
    rows, whole = shape[0], subject.first.output
    numbers = [i for i, each in enumerate(whole.leaves) if each.shape[:1] == shape]
    if rows < 2 or not numbers:
        return Verdict("inconclusive", "The batch has one row, or no result has a row for each of its rows.")
    if not subject.is_steady:
        return Verdict("not run", "Its bits change from call to call anyway.")
    done = 0
    for start, stop in _stretches(rows):
        if not subject.has_time():
            return Verdict("inconclusive", "There was no time for all splits.") if done else NO_TIME
        label = f"rows {start}:{stop} alone"
        part = subject.call(replace(base, label=label, rows=(batched, start, stop))).output
        for number in numbers:
            leaf = whole.leaves[number]
            expected = store.get(leaf)[start:stop]
            own = next((each for each in part.leaves if each.path == leaf.path), None)
            if own is None or (own.dtype, own.shape) != (expected.dtype, expected.shape):
                return Verdict("fail", f"On {label}, {leaf.path} has another shape or dtype.")
            got = store.get(own)
            if (
                not same_bytes(expected, got)
                and (found := difference(leaf.path, expected, got, Bits())).wrong
            ):
                text = f"A row depends on its batch. On {label}: {found}"
                return Verdict("fail", text, {"case": label, "differences": [found.evidence()]})
        done += 1
    return Verdict("pass", f"Rows have the same bits in {counted(done, 'split')} of the batch.")
