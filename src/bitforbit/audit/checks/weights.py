"""A model's state: whether the candidate uses its weights, buffers and mode as the reference does."""

from dataclasses import replace

from bitforbit.audit.data import floats
from bitforbit.audit.data.inputs import Case, Weight
from bitforbit.audit.harness.candidate_run import ALREADY_WRONG, NO_TIME, CandidateRun
from bitforbit.audit.harness.comparison import doubted
from bitforbit.audit.results.report import Verdict
from bitforbit.core.text import counted


def settle(run: CandidateRun) -> None:
    """Pair the candidate's weights with the reference's, and let it keep its own if only those are right.

    A model may hold a weight in another form under the same name, such as scaled in advance.
    """
    base = run.reference.base
    if not base.inputs.weights:
        return
    run.pairing = run.probe("pairing", base)
    if run.pairing and run.pairing.differed and run.judge(base, run.first.output).status == "fail":
        run.pool.begin(run.pool.max_yields, own_weights=True)
        if run.judge(base, (own := run.ask("call", base, "measured")).output).status == "fail":
            run.pool.begin(run.pool.max_yields)
        else:
            run.first, run.outputs[base] = (
                replace(run.first, output=own.output),
                {own.output.digest: own.output},
            )


def _with_other_signs(run: CandidateRun, case: Case, weights: list[Weight]) -> Case | None:
    """Negate some of each parameter that starts positive. A scale commutes with a maximum only until then."""
    names = [one.leaf for one in weights if one.trainable and one.leaf.path in case.inputs.moved]
    negated = tuple(leaf.path for leaf in names if leaf.dtype.kind != "c" and (run.store.get(leaf) > 0).all())
    case = replace(case, label="weights of mixed signs", negated=negated)
    output = run.reference.output_for(case) if negated else None
    return case if output and run.reference.is_finite(output) else None


def weights(run: CandidateRun) -> Verdict:
    base, pairing = run.reference.base, run.pairing
    if not pairing:
        return Verdict("not run", "The reference is no PyTorch model with weights.")
    if run.is_wrong or not run.settings.time_s:
        return ALREADY_WRONG if run.is_wrong else NO_TIME
    if run.pool.own_weights:
        return Verdict("inconclusive", "It is right with its own weights, and not with the reference's.")
    known = [
        weight for weight in base.inputs.weights if floats.is_float(weight.leaf.dtype) and weight.leaf.size
    ]
    moved = tuple(
        weight.leaf.path
        for weight in known
        if weight.leaf.path in pairing.paired or (pairing.is_model and not weight.is_table)
    )
    unfound = [weight.leaf.path for weight in known if weight.leaf.path not in moved and not weight.is_table]
    case = replace(base, label="perturbed weights", inputs=replace(base.inputs, moved=moved))
    after = replace(case, with_weights=True)
    if reason := run.reference.skip_reason(after):
        return Verdict("inconclusive", f"On perturbed weights, {reason}.")
    verdict = run.judge(after, run.call(after).output)
    if verdict.status == "pass" and (signed := _with_other_signs(run, case, known)):
        case, verdict = signed, run.judge(signed, run.call(signed).output)
    if verdict.status == "pass":
        run.moved_weights = moved
        if unfound:
            text = f"It refers directly to nothing like {', '.join(unfound[:4])}, and so may ignore that."
            return Verdict("inconclusive", f"{text} Make it a module, to have it checked.")
        copied = " Its own initial values differ, and were replaced." * pairing.differed
        return Verdict(
            "pass",
            f"Right with {counted(len(moved), 'weight')} perturbed, and so are they after the call.{copied}",
        )
    if lacking := [name for name in moved if name not in pairing.paired]:
        verdict = replace(verdict, summary=f"{verdict.summary} It has nothing like {', '.join(lacking[:4])}.")
    if verdict.status == "fail" and pairing.guessed:
        return doubted(
            verdict, "Its weights could be paired only by their order. Name them as the reference's."
        )
    if verdict.status == "fail" and run.is_deterministic and run.probe("uses_other_arrays", case, calls=2):
        return doubted(
            verdict, "It uses other arrays, perhaps copies of weights, which loading cannot reach."
        )
    return verdict


def eval_mode(run: CandidateRun) -> Verdict:
    """A model that is trained is evaluated too, with its running statistics and without dropout."""
    reference, base = run.reference, run.reference.base
    sides = reference.pool[0], run.pool[0]
    if not all(side.ask(run.limit_s(base), "probe", "has_eval_mode", base) for side in sides):
        return Verdict("not run", "It or the reference is no PyTorch model in training mode.")
    if run.is_wrong or not run.settings.time_s:
        return ALREADY_WRONG if run.is_wrong else NO_TIME
    case = replace(base, label="a call after eval()", evaluating=True)
    if reference.output_for(case) == reference.expected:
        return Verdict("not run", "The reference computes the same after eval().")
    verdict = run.sweep(
        [replace(case, inputs=replace(base.inputs, moved=run.moved_weights))], "Right after eval()."
    )
    if verdict.status == "fail" and not reference.pool[0].ask(
        run.limit_s(base), "probe", "is_training", base
    ):
        return doubted(verdict, "It may be meant for training mode only.")
    remedy = " Skip 'eval mode' if it is for training only." * (verdict.status == "fail")
    return replace(verdict, summary=verdict.summary + remedy)
