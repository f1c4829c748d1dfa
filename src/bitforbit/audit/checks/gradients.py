"""The backward pass: it is audited as a function of the inputs and cotangents that returns gradients."""

from collections.abc import Callable
from dataclasses import replace

from bitforbit.audit.candidate import written_arguments
from bitforbit.audit.data import floats
from bitforbit.audit.data.inputs import Inputs
from bitforbit.audit.harness.backward_run import BackwardRun
from bitforbit.audit.harness.candidate_run import ALREADY_WRONG, NO_TIME, CandidateRun, limited
from bitforbit.audit.harness.comparison import doubted
from bitforbit.audit.harness.process import Failure, WorkerDied
from bitforbit.audit.results.report import Verdict
from bitforbit.audit.settings import ALWAYS, GROUPS
from bitforbit.audit.worker.arguments import destination
from bitforbit.audit.worker.backward import Derivatives
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

CHECKS = frozenset({*ALWAYS, *GROUPS["robust"], "precision", "calls", "processes", "timing", "sanitizer"})
# What autograd derives for a model that is run without gradients holds no kernel of the candidate's.
_DERIVED_CHECKS = frozenset({*ALWAYS, "timing"})
_NOT_NEEDED = Verdict("not run", "No input or parameter needs a gradient, and it defines no backward pass.")


def _offered(run: CandidateRun) -> Inputs | None:
    """Return the usual draw with all that both sides could differentiate, or None if that is nothing."""
    reference, inputs = run.reference, run.reference.base.inputs
    sides = run.candidate, reference.pool.candidate
    numbers = [
        number
        for number, array in enumerate(inputs.arrays)
        if floats.is_float(array.leaf.dtype)
        and not array.is_output
        and all(destination(array, side)[0].name in ("torch", "jax") for side in sides)
    ]
    paired = run.pairing.paired if run.pairing and not run.pool.own_weights else ()
    parameters = [
        weight.leaf.path for weight in inputs.weights if weight.trainable and weight.leaf.path in paired
    ]
    returns_floats = any(floats.is_float(leaf.dtype) for leaf in reference.expected.leaves)
    if written_arguments(sides[1]) or not (returns_floats and inputs.arrays and (numbers or parameters)):
        return None
    if marked := [number for number in numbers if inputs.arrays[number].needs_gradient]:
        numbers = numbers if run.settings.gradients else marked
    return replace(inputs.differentiating(numbers, parameters), moved=run.moved_weights)


def _required(run: CandidateRun, offered: Inputs) -> set[str]:
    """Name what must get a gradient. The rest is checked only if the candidate gives it one."""
    base, everything = run.reference.base, run.settings.gradients
    pairs = zip(base.inputs.arrays, offered.arrays, strict=True)
    names = {
        drawn.leaf.path for drawn, one in pairs if one.needs_gradient and (drawn.needs_gradient or everything)
    }
    if offered.backward and (
        everything or run.reference.pool[0].ask(run.limit_s(base), "probe", "is_training", base)
    ):
        names |= set(offered.backward)
    return names


def _wanted(run: CandidateRun, offered: Inputs) -> tuple[Inputs, bool, frozenset[str]] | Verdict:
    """Return what to differentiate, whether the candidate answers for it, and what it omits; or a verdict."""
    required, case = _required(run, offered), replace(run.reference.base, inputs=offered)
    needed, failure = bool(required or offered.backward), None
    try:
        theirs: Derivatives = run.probe("derivatives", case, needed, calls=2)
    except WorkerDied:
        raise
    except Failure as raised:
        theirs, failure = Derivatives(), raised
    if not (needed or theirs.handwritten):
        return _NOT_NEEDED
    try:
        ours: Derivatives = run.reference.pool[0].ask(
            2 * run.limit_s(case), "probe", "derivatives", case, True
        )
    except Failure as raised:
        return Verdict("not run", f"In its backward pass the reference {raised}.")
    if ours.inside or theirs.inside:
        return Verdict("not run", "It or the reference runs a backward pass itself.")
    # A straight-through estimator differs from a gradient of zero on purpose.
    ours = replace(ours, reached=ours.reached - (ours.flat - required))
    if not ours.reached:
        return Verdict("not run", "The reference gives no gradient.")
    required &= ours.reached
    if required and failure:
        raise Failure(f"{failure}, in its backward pass", failure.detail)
    if required and not theirs.reached:
        text = f"Its result is detached, so {min(required)} gets no gradient."
        return Verdict("fail", f"{text} If it is meant to be, declare Limits(forward_only=True).")
    answers = bool(required) or theirs.handwritten
    if not (names := ours.reached & (required | theirs.reached)) or not (answers or names == ours.reached):
        return limited(f"It gives {min(ours.reached - names)} no gradient, so it is forward only.")
    numbers = [number for number, array in enumerate(offered.arrays) if array.leaf.path in names]
    parameters = [name for name in offered.backward or () if name in names]
    return offered.differentiating(numbers, parameters), answers, ours.reached - names


def gradients(run: CandidateRun, run_checks: Callable[[CandidateRun], None]) -> Verdict:
    """Give the backward pass the checks of the forward one, and keep their verdicts in `run.backward`."""
    if (offered := _offered(run)) is None:
        return _NOT_NEEDED
    if run.candidate.limits.forward_only:
        return limited("It is declared forward only.")
    if run.is_wrong or not run.settings.time_s:
        return ALREADY_WRONG if run.is_wrong else NO_TIME
    if isinstance(found := _wanted(run, offered), Verdict):
        return found
    wanted, answers, omitted = found
    chosen = run.settings.checks & (CHECKS if answers else _DERIVED_CHECKS)
    try:
        reference = BackwardRun(run.reference, wanted, chosen)
        backward = CandidateRun(run.pool, reference, run)
        run_checks(backward)
        reference.await_second_process()
    except Error as error:
        return Verdict("inconclusive", f"In the backward pass: {error}")
    for status in "fail", "inconclusive":
        problems = [name for name, verdict in backward.verdicts.items() if verdict.status == status]
        if problems := [
            name for name in problems if status == "fail" or name not in ("timing", "timed calls")
        ]:
            first, others = backward.verdicts[problems[0]], ", ".join(problems[1:])
            text = f"Backward, {problems[0]}: {first.summary}" + (f" Likewise {others}." if others else "")
            if status == "fail" and not answers:
                return doubted(replace(first, summary=text), "It may be meant to be forward only.")
            run.backward = backward
            return replace(first, summary=text)
    run.backward, count = backward, len(reference.expected.leaves)
    passed = sum(verdict.status == "pass" for verdict in backward.verdicts.values())
    speed = f" Its speed-up is {backward.speedup}." if backward.speedup else ""
    verdict = Verdict("pass", f"{counted(count, 'gradient')} passed {counted(passed, 'check')}.{speed}")
    return limited(f"It gives {', '.join(sorted(omitted)[:4])} no gradient.", verdict) if omitted else verdict
