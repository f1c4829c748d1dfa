"""Does it stay right when its memory, its addresses and its inputs are not the easy ones?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data import inputs as cases
from bitforbit.audit.data.frameworks import as_bytes
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Bits
from bitforbit.audit.data.trees import structural_difference
from bitforbit.audit.harness.candidate_run import ALREADY_WRONG, NO_TIME, Subject
from bitforbit.audit.results.report import Verdict
from bitforbit.audit.worker.arguments import POISONS, destination, has_streamed_inputs
from bitforbit.audit.worker.runner import Outcome
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

SIZES = (1, 2, 3, 7, 31, 32, 33, 63, 65, 127, 129, 255, 256, 257, 509, 1023, 1025, 4099, 65_537)
_MAX_TARGETS = 4
_NO_OTHER = Verdict("inconclusive", "No other inputs of these shapes were found that change the answer.")
_NO_FLOATS = Verdict("not run", "It takes no floating-point arrays.")


def inputs(subject: Subject) -> Verdict:
    if not subject.changed:
        return Verdict("pass", f"Unchanged by {counted(subject.calls, 'call')}.")
    path, label = next(iter(subject.changed.items()))
    remedy = "" if path.startswith("memory") else " If it is meant to, declare that with in_place."
    return Verdict("fail", f"It changed {path}, on {label}.{remedy}", {"changed": subject.changed})


def outputs(subject: Subject) -> Verdict:
    """The results that `values` has held, after one more call on other inputs."""
    if not subject.settings.time_s:
        return NO_TIME
    if other := subject.answers.other:
        subject.call(other)
    if changed := subject.crew[0].ask(4 * subject.limit_s(subject.answers.base), "release"):
        text = (
            f"{changed[0]} changed after its call had returned: a buffer is reused, or work was "
            "still going on."
        )
        return Verdict("fail", text, {"changed": changed})
    return Verdict("pass", "Earlier results survive later calls.") if other else _NO_OTHER


def addresses(subject: Subject) -> Verdict:
    base = subject.answers.base
    if subject.is_wrong or not subject.has_time(6):
        return ALREADY_WRONG if subject.is_wrong else NO_TIME
    if (other := subject.answers.other) is None:
        return _NO_OTHER
    reused = False
    for how, trouble in ("held", "At a new address"), ("in old place", "With new values at an old address"):
        for case in base, other, base:
            outcome = subject.call(case, how)
            reused = outcome.as_asked
            if (verdict := subject.judge(case, outcome.output)).status == "fail":
                return replace(verdict, summary=f"{trouble}. {verdict.summary}")
    subject.crew[0].ask(4 * subject.limit_s(base), "release")
    old = " and at old ones" if reused else "; its inputs cannot be changed in place"
    return Verdict("pass", f"Right on inputs A, B, A at new addresses{old}.")


def _unwritten(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """How many elements hold each run's own pattern, and the flat index of the first."""
    count, at = 0, 0
    for start, pair in floats.chunks(first, second):
        held = [
            (as_bytes(some).reshape(some.size, -1) == byte).all(1)
            for some, byte in zip(pair, POISONS, strict=True)
        ]
        places = np.flatnonzero(held[0] & held[1])
        count, at = count + places.size, start + int(places[0]) if places.size and not count else at
    return count, at


def poison(subject: Subject) -> Verdict:
    if not subject.has_time(2):
        return NO_TIME
    base, store = subject.answers.base, subject.store
    sizes = [
        each.nbytes for each in (*subject.first.output.leaves, *(each.leaf for each in base.inputs.arrays))
    ]
    runs: list[Outcome] = [
        subject.note(base, subject.ask("call_poisoned", base, byte, sizes), False) for byte in POISONS
    ]
    one, other = (each.output for each in runs)
    if one != other and not structural_difference(one, other):
        for first, second in zip(one.leaves, other.leaves, strict=True):
            count, at = _unwritten(store.get(first), store.get(second))
            if count:
                index = list(map(int, np.unravel_index(at, first.shape)))
                text = (
                    f"{count:,} of {first.size:,} elements of {first.path} are never written, "
                    f"from {index} on."
                )
                return Verdict("fail", text, {"path": first.path, "unwritten": count, "first": index})
    if one != other:
        text, evidence = subject.between(one, other)
        if subject.is_steady and subject.call(base).output == subject.first.output:
            return Verdict("fail", f"Its result depends on what was in fresh memory. {text}", evidence)
        if not subject.is_wrong and any(subject.judge(base, each).status == "fail" for each in (one, other)):
            return Verdict("fail", f"It is wrong when fresh memory is poisoned. {text}", evidence)
        return Verdict("inconclusive", "Its bits change from call to call anyway.")
    if not all(each.as_asked for each in runs):
        return Verdict("inconclusive", "This allocator's fresh memory could not be poisoned.")
    return Verdict("pass", "The same bits with two patterns in fresh memory.")


def streams(subject: Subject) -> Verdict:
    answers = subject.answers
    if not has_streamed_inputs(answers.base, subject.candidate):
        return Verdict("not run", "It takes no PyTorch or CuPy arrays on a GPU.")
    if subject.is_wrong or not subject.has_time(4):
        return ALREADY_WRONG if subject.is_wrong else NO_TIME
    if answers.other is None:
        return _NO_OTHER
    for byte in POISONS:
        if (outcome := subject.ask("call_in_stream", answers.other, answers.base, byte)) is None:
            return Verdict("not run", "Its inputs cannot be changed in place.")
        if (verdict := subject.judge(answers.base, outcome.output)).status == "fail":
            text = (
                "It works on a stream that does not wait for the caller's, or that the caller's "
                "does not wait for."
            )
            return replace(verdict, summary=f"{text} {verdict.summary}")
    return Verdict("pass", "Right when inputs and results pass in the order of the caller's stream.")


def signs_and_scales(subject: Subject) -> Verdict:
    answers = subject.answers
    if not cases.variable(answers.base.inputs):
        return _NO_FLOATS
    strict = isinstance(subject.settings.match, Bits) or not answers.is_finite(answers.expected)

    def unfit(case: Case) -> str | None:
        answer = answers.to(case)
        return (
            None if strict or not answer or answers.is_finite(answer) else "the reference is not finite there"
        )

    varied = [
        Case(f"inputs {each}".replace("inputs mixed", "mixed"), answers.base.inputs, each)
        for each in (*cases.SIGNS, *cases.SCALES)
    ]
    return subject.sweep(varied, "Right on {} of other signs and scales.", unfit)


def special_values(subject: Subject) -> Verdict:
    given = subject.answers.base.inputs
    if not (targets := cases.variable(given)[:_MAX_TARGETS]):
        return _NO_FLOATS
    # Whether the largest numbers overflow depends on the order of summing, which a tolerance leaves free.
    specials = cases.SPECIALS if isinstance(subject.settings.match, Bits) else cases.SPECIALS[:-1]
    varied = [
        Case(f"{each} in {given.arrays[target].leaf.path}", given, each, target)
        for target in targets
        for each in specials
    ]
    return subject.sweep(varied, "Right on {} with NaN, infinities, zeros and subnormals.")


def views(subject: Subject) -> Verdict:
    given = subject.answers.base.inputs
    ranks = [len(each.leaf.shape) for each in given.arrays if destination(each, subject.candidate)[0].mutable]
    if not any(ranks):
        return Verdict("not run", "It takes no arrays that can be views.")
    layouts = [each for each in cases.LAYOUTS if each != "transposed" or max(ranks) > 1]
    varied = [Case(f"{each} views", given, layout=each) for each in layouts]
    return subject.sweep(varied, f"Right on {', '.join(layouts[:-1])} and {layouts[-1]} views.")


def sizes(subject: Subject) -> Verdict:
    if (usual := subject.settings.size) is None:
        return Verdict("not run", "The inputs take no size.")

    def drawn() -> Iterator[Case]:
        # Empty inputs come last, since they are the likeliest to end the process.
        for size in (
            *sorted({each for each in (*SIZES, usual - 1, usual + 1) if 0 < each <= max(2 * usual, 33)}),
            0,
        ):
            try:
                yield subject.answers.draw(0, size)
            except Error:
                continue

    return subject.sweep(drawn(), "Right on {} of awkward sizes.")


def large(subject: Subject) -> Verdict:
    """Having been asked for, it is run whatever the time."""
    if (size := subject.settings.large) is None:
        return Verdict("not run", "Not asked for. Pass large=True.")
    if subject.is_wrong:
        return ALREADY_WRONG
    try:
        case = subject.answers.draw(0, size)
    except Error as error:
        return Verdict("inconclusive", str(error))
    memory = subject.crew.place.memory
    memory.copied_bytes = max(memory.copied_bytes, case.nbytes // 2)  # Nothing is held beside it.
    if (answer := subject.answers.to(case)) is None:
        return Verdict("inconclusive", f"On {case.label}, {subject.answers.why_not(case)}.")
    most = max(
        (each.size for each in (*answer.leaves, *(each.leaf for each in case.inputs.arrays))), default=0
    )
    verdict = subject.judge(case, subject.call(case).output)
    if verdict.status == "pass" and most <= 2**31:
        return Verdict("inconclusive", f"Right, but the largest array has only {most:,} elements.")
    return (
        Verdict("pass", f"Right with an array of {most:,} elements.") if verdict.status == "pass" else verdict
    )
