"""Error against a wider oracle, beside the reference's own. A tolerance can hide a narrow format."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from bitforbit.audit.data import floats, inputs
from bitforbit.audit.data.trees import Leaf, NotAValue, Value
from bitforbit.audit.harness.candidate_run import NO_TIME, Subject
from bitforbit.audit.harness.expected import Answers
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import Crew
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error

SUSPECT_RATIO = 100  # of errors. Another order of summing seldom costs so much, and TF32 costs thousands.
_LEAST_ULPS = 0.25  # Even correct rounding errs by about this much.
_QUICK_S = 0.005  # Long doubles have no BLAS and can be a thousand times slower.
_LOST_ULPS = 256  # A long sum taken in order can err by tens.
_NO_ORACLE = "The reference cannot be run in a wider format. Give an oracle."
_SPARE_BITS = 8
_GROSS = 0.1  # a relative error


def oracle_answer(answers: Answers) -> Value | str:
    """The given oracle's, or else the reference's own on wider inputs; or why there is none."""
    base, oracle = answers.base, answers.settings.oracle
    if oracle is None:
        kinds = {(each.framework, each.leaf.dtype.name) for each in base.inputs.arrays}
        if not any(floats.is_float(each.leaf.dtype) for each in base.inputs.arrays):
            return _NO_ORACLE
        doubles = any(name in ("float64", "complex128") for _, name in kinds)
        in_numpy = {library for library, _ in kinds} == {"numpy"} and not answers.crew.candidate.device
        longer = doubles and in_numpy and answers.warm_s < _QUICK_S
        with contextlib.suppress(Error):  # JAX may refuse 64 bits.
            wider = replace(base, label="wider inputs", variation="widest" if longer else "wide")
            return answers.to(wider) or _NO_ORACLE
        return _NO_ORACLE
    crew = Crew("oracle", oracle, answers.place, lasting=True)
    crew.begin(answers.crew.most_yields)
    try:
        return (
            crew[0]
            .ask(answers.place.limit_s(4 * base.nbytes), "call", replace(base, variation="wide"))
            .output
        )
    except (Failure, NotAValue) as failure:
        return f"The oracle cannot be used: {'it ' * isinstance(failure, Failure)}{failure}"
    finally:
        crew.drop()


def _ulps(got: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """The root mean square and the greatest error. An ULP is no smaller than at the typical magnitude,
    since the error of a sum that cancels does not shrink with it."""
    limits, squares, most, typical = floats.info(got.dtype), 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for _, (some,) in floats.chunks(truth):
            sizes = np.abs(floats.wide(some))
            typical += float((sizes / truth.size).sum(where=np.isfinite(sizes)))
        for _, (some, true) in floats.chunks(got, truth):
            size = np.maximum(
                np.abs(floats.wide(true)).astype("f8"), max(typical, float(limits.smallest_normal))
            )
            error = np.abs(floats.wide(some) - floats.wide(true)).astype("f8")
            error /= np.ldexp(float(limits.eps), np.frexp(size)[1] - 1)
            error = error[np.isfinite(error)]
            squares, most = squares + float((error**2).sum()), max(most, float(error.max(initial=0)))
    return math.sqrt(squares / max(1, got.size)), most


def _narrowness(subject: Subject, number: int) -> str | None:
    """A sign that only a narrower format leaves."""
    answers, store = subject.answers, subject.store
    own, theirs = subject.first.output.leaves[number], answers.expected.leaves[number]

    def uses_last_bits(leaf: Leaf) -> bool:
        pieces = (floats.parts(some) for _, (some,) in floats.chunks(store.get(leaf)))
        return any((floats.bits(each) & (1 << _SPARE_BITS) - 1)[np.isfinite(each)].any() for each in pieces)

    if own.size >= 8 and own.dtype.itemsize > 2 and uses_last_bits(theirs) and not uses_last_bits(own):
        return f"the last {_SPARE_BITS} bits of every element are zero"
    nudged = replace(answers.base, label="inputs with other last bits", nudged=True)
    if inputs.variable(nudged.inputs) and (moved := answers.to(nudged)) and theirs not in moved.leaves:
        enough = own.size >= 8  # Fewer could stay the same by chance.
        if enough and own in subject.call(nudged).output.leaves:
            return "it ignores the last bits of its inputs"
    return None


def precision(subject: Subject, oracle: Value | str) -> Verdict:
    if not subject.settings.time_s:
        return NO_TIME
    store, truths = (
        subject.store,
        {each.path: each for each in oracle.leaves} if isinstance(oracle, Value) else {},
    )
    rows: list[tuple[Any, ...]] = []
    for number, (own, theirs) in enumerate(
        zip(subject.first.output.leaves, subject.answers.expected.leaves, strict=True)
    ):
        if not (floats.is_float(own.dtype) and own.size):
            continue
        truth = truths.get(own.path)
        if truth and (truth.shape != own.shape or not floats.is_float(truth.dtype)):
            truth = None
        if truth and not subject.settings.oracle and truth.dtype.itemsize <= own.dtype.itemsize:
            truth = None
        rms, most = _ulps(store.get(own), store.get(truth or theirs))
        reference = _ulps(store.get(theirs), store.get(truth)) if truth else (None, None)
        ratio = rms / max(reference[0] or 0, _LEAST_ULPS)
        rows.append((ratio, number, own.path, rms, most, *reference))
    if not rows:
        return Verdict("not run", "It returns no floating-point numbers.")
    rows.sort(key=lambda row: -row[0])
    names = "ratio", "number", "path", "rms_ulps", "max_ulps", "reference_rms_ulps", "reference_max_ulps"
    evidence = {"errors": [dict(zip(names, row, strict=True)) for row in rows[:8]]}
    ratio, number, path, rms, most, reference_rms, _ = rows[0]
    if reference_rms is None:
        text = f"{path} is {rms:.3g} ULP (rms) from the reference"
    else:
        subject.error_ratio = ratio
        text = (
            f"{path} errs by {rms:.3g} ULP (rms) against the oracle, and the reference by {reference_rms:.3g}"
        )

    if subject.is_wrong and most * float(floats.info(subject.first.output.leaves[number].dtype).eps) > _GROSS:
        return Verdict("not run", f"No rounding explains its error: {text}.", evidence)
    allowed = subject.candidate.budget.error_ratio
    if ratio > (SUSPECT_RATIO if allowed is None else allowed):
        if sign := _narrowness(subject, number):
            return Verdict("fail", f"It computes in a narrower format: {sign}. {text}.", evidence)
        if reference_rms is not None and (
            allowed is not None or (subject.settings.oracle and rms > _LOST_ULPS)
        ):
            return Verdict("fail", f"{text}.", evidence)
        return Verdict("inconclusive", f"{text}. A budget for error_ratio would decide.", evidence)
    if reference_rms is None:
        return Verdict("not run", oracle if isinstance(oracle, str) else _NO_ORACLE, evidence)
    return Verdict("pass", f"{text}.", evidence)
