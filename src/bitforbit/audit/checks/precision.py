"""Precision: the error against a higher-precision oracle, compared with the reference's own error.

A tolerance alone can hide that a candidate computes in a narrower format.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bitforbit.audit.data import floats, variations
from bitforbit.audit.data.trees import Leaf
from bitforbit.audit.harness.candidate_run import NO_TIME, CandidateRun
from bitforbit.audit.results.report import Verdict

SUSPECT_RATIO = 100  # Reordering a sum seldom multiplies the error by this much; TF32 does by thousands.
_MIN_ULPS = 0.25  # Even correct rounding errs by about this much.
_MAX_ORACLE_ULPS = 256  # A long sum taken in order can err by tens.
_NO_ORACLE = "The reference cannot be run in a wider format. Give an oracle."
_LOW_BITS = 8
_MAX_ROUNDING_ERROR = 0.1  # relative


def _ulps(got: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Return the root mean square error and the maximum error, in ULP.

    An ULP is taken no smaller than at the array's mean magnitude, because the error of a sum that cancels
    does not shrink with the sum.
    """
    limits, squares, worst, mean = floats.info(got.dtype), 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for _, (chunk,) in floats.chunks(truth):
            sizes = np.abs(floats.wide(chunk))
            mean += float((sizes / truth.size).sum(where=np.isfinite(sizes)))
        floor = max(mean, float(limits.smallest_normal))
        for _, (chunk, true) in floats.chunks(got, truth):
            size = np.maximum(np.abs(floats.wide(true)).astype("f8"), floor)
            error = np.abs(floats.wide(chunk) - floats.wide(true)).astype("f8")
            error /= np.ldexp(float(limits.eps), np.frexp(size)[1] - 1)
            error = error[np.isfinite(error)]
            squares, worst = squares + float((error**2).sum()), max(worst, float(error.max(initial=0)))
    return math.sqrt(squares / max(1, got.size)), worst


def _narrow_format_sign(run: CandidateRun, number: int) -> str | None:
    """Describe a symptom that only computing in a narrower format causes, if there is one."""
    reference, store = run.reference, run.store
    got, expected = run.first.output.leaves[number], reference.expected.leaves[number]

    def uses_last_bits(leaf: Leaf) -> bool:
        pieces = (floats.parts(chunk) for _, (chunk,) in floats.chunks(store.get(leaf)))
        return any((floats.bits(piece) & (1 << _LOW_BITS) - 1)[np.isfinite(piece)].any() for piece in pieces)

    if got.size >= 8 and got.dtype.itemsize > 2 and uses_last_bits(expected) and not uses_last_bits(got):
        return f"the last {_LOW_BITS} bits of every element are zero"
    perturbed = replace(reference.base, label="inputs with other last bits", perturbed=1)
    output = reference.output_for(perturbed) if variations.variable(perturbed.inputs) else None
    sensitive = output and expected not in output.leaves and got.size >= 8  # Fewer could match by chance.
    if sensitive and got in run.call(perturbed).output.leaves:
        return "it ignores the last bits of its inputs"
    return None


def precision(run: CandidateRun) -> Verdict:
    if not run.settings.time_s:
        return NO_TIME
    store, leaves = run.store, run.first.output.leaves
    oracle = run.reference.oracle_for(run.reference.base)
    truths = {leaf.path: leaf for leaf in oracle.leaves} if oracle else {}
    rows: list[tuple[Any, ...]] = []
    for number, (got, expected) in enumerate(zip(leaves, run.reference.expected.leaves, strict=True)):
        if not (floats.is_float(got.dtype) and got.size):
            continue
        truth = truths.get(got.path)
        if truth and (truth.shape != got.shape or not floats.is_float(truth.dtype)):
            truth = None
        if truth and not run.settings.oracle and truth.dtype.itemsize <= got.dtype.itemsize:
            truth = None
        rms, worst = _ulps(store.get(got), store.get(truth or expected))
        reference_errors = _ulps(store.get(expected), store.get(truth)) if truth else (None, None)
        ratio = rms / max(reference_errors[0] or 0, _MIN_ULPS)
        rows.append((ratio, number, got.path, rms, worst, *reference_errors))
    if not rows:
        return Verdict("not run", "It returns no floating-point numbers.")
    rows.sort(key=lambda row: -row[0])
    names = "ratio", "number", "path", "rms_ulps", "max_ulps", "reference_rms_ulps", "reference_max_ulps"
    evidence = {"errors": [dict(zip(names, row, strict=True)) for row in rows[:8]]}
    ratio, number, path, rms, worst, reference_rms, _ = rows[0]
    if reference_rms is None:
        text = f"{path} is {rms:.3g} ULP (rms) from the reference"
    else:
        run.error_ratio = ratio
        text = f"{path} is {rms:.3g} ULP (rms) from the oracle, and the reference is {reference_rms:.3g}"

    if run.is_wrong and worst * float(floats.info(leaves[number].dtype).eps) > _MAX_ROUNDING_ERROR:
        return Verdict("not run", f"No rounding explains its error: {text}.", evidence)
    allowed = run.candidate.budget.error_ratio
    if ratio > (SUSPECT_RATIO if allowed is None else allowed):
        if sign := _narrow_format_sign(run, number):
            return Verdict("fail", f"It computes in a narrower format: {sign}. {text}.", evidence)
        decisive = allowed is not None or (run.settings.oracle and rms > _MAX_ORACLE_ULPS)
        if reference_rms is not None and decisive:
            return Verdict("fail", f"{text}.", evidence)
        return Verdict("inconclusive", f"{text}. A budget for error_ratio would decide.", evidence)
    if reference_rms is None:
        problem = run.reference.oracle_problem
        return Verdict(
            "not run", f"The oracle cannot be used: {problem}" if problem else _NO_ORACLE, evidence
        )
    return Verdict("pass", f"{text}.", evidence)
