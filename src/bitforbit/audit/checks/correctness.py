"""Correctness on the user's own inputs, and whether the test could detect a wrong result at all."""

from dataclasses import replace

import numpy as np

from bitforbit.audit.checks import weights
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Bits, Close, Match, Ulps, accepts
from bitforbit.audit.data.trees import structural_difference
from bitforbit.audit.harness.candidate_run import CandidateRun
from bitforbit.audit.harness.reference_run import DRAWS, ReferenceRun
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_MAX_DRAWS = 24  # A one-bit result is then constant by chance once in eight million audits.


def runs(run: CandidateRun) -> Verdict:
    run.first = run.call(run.reference.base, "measured")
    printed = run.pool[0].log().strip()
    if run.reference.base.inputs.backward is None:
        weights.settle(run)
    run.digest = run.first.output.digest
    if run.settings.keep_outputs:
        run.output = run.store.copies(run.first.output)
    run.gpus = run.pool[0].ask(run.pool.workspace.timeout_s, "gpus")
    return Verdict("pass", "It loaded, and its first call returned.", {"printed": printed} if printed else {})


def structure(run: CandidateRun) -> Verdict:
    if text := structural_difference(run.reference.expected, run.first.output):
        run.stopped = "Its result has another structure."
        return Verdict("fail", text)
    arrays = counted(len(run.first.output.leaves), "array")
    return Verdict("pass", f"{arrays}, with the reference's nesting, shapes and dtypes.")


def values(run: CandidateRun) -> Verdict:
    """Compare the outputs of all draws. The worker keeps them, so that `outputs` can recheck them later."""
    reference = run.reference
    verdicts = [run.judge(reference.base, run.first.output)]
    verdicts += [run.judge(case, run.call(case, "held").output) for case in reference.draws[1:]]
    for status in "fail", "inconclusive":
        if wrong := next((verdict for verdict in verdicts if verdict.status == status), None):
            hint = (
                " The reference draws random numbers: draw the same, or use eval()." * reference.first.random
            )
            return replace(wrong, summary=wrong.summary + hint)
    elements = counted(sum(leaf.size for leaf in reference.expected.leaves), "element")
    exact = not any(verdict.evidence for verdict in verdicts)
    relation = "Equal bits" if exact else str(run.settings.match).capitalize().replace("ulp", "ULP")
    text = f"{relation} in {elements}, on {counted(len(verdicts), 'draw')}."
    if nearer := [verdict for verdict in verdicts if verdict.evidence.get("nearer_the_oracle")]:
        text += " Where it is further than that from the reference, it is nearer the oracle."
    return Verdict("pass", text, (nearer or verdicts)[0].evidence)


def _trivial_passes(reference: ReferenceRun, case: Case, number: int, match: Match) -> set[str]:
    """Name the trivial outputs (zeros, an input, another draw's output) that pass for one output array."""
    output, base_leaves = reference.output_for(case), reference.expected.leaves
    if output is None or [leaf.path for leaf in output.leaves] != [leaf.path for leaf in base_leaves]:
        return set()
    leaf, store = output.leaves[number], reference.workspace.store
    trivial = {
        f"a copy of {array.leaf.path}": array.leaf for array in case.inputs.arrays if not array.is_output
    }
    trivial["another seed's answer"] = base_leaves[number]
    expected = store.get(leaf)
    passing = {
        name
        for name, other in trivial.items()
        if (other.dtype, other.shape) == (leaf.dtype, leaf.shape)
        and (other.digest == leaf.digest or accepts(expected, store.get(other), match))
    }
    return passing | {"zeros"} if accepts(expected, np.zeros(leaf.shape, leaf.dtype), match) else passing


def _tighter(reference: ReferenceRun, numbers: list[int]) -> str:
    """Name a tolerance with a tenfold margin below the widest at which no trivial output would pass."""
    match, case = reference.settings.match, reference.draws[-1]
    allowed = set() if len(reference.draws) > 1 else {"another seed's answer"}

    def is_vacuous(tried: Match) -> bool:
        return any(_trivial_passes(reference, case, number, tried) - allowed for number in numbers)

    for power in range(40):
        if isinstance(match, Ulps) and not is_vacuous(Ulps(match.n // 10**power)):
            return f"Ulps({match.n // 10 ** (power + 1)}) would do."
        if isinstance(match, Close):
            relative = is_vacuous(replace(match, atol=0))  # Otherwise atol alone is too wide.
            rtol, atol = match.rtol / 10 ** (power * relative), match.atol / 10**power
            if not is_vacuous(Close(rtol, atol)):
                return f"rtol {rtol / 10**relative:.2g} and atol {atol / 10:.2g} would do."
    return "Equal bits would do."


def vacuity(reference: ReferenceRun) -> Verdict:
    """Fail the test if a trivial output would pass it.

    One array that is exactly trivial, such as a constant, is accepted if other arrays are not.
    """
    match, leaves = reference.settings.match, reference.expected.leaves
    varies = len(reference.draws) > 1
    trivial: dict[str, set[str]] = {}
    by_tolerance = []
    for number, leaf in enumerate(leaves):
        passing = _trivial_passes(reference, reference.base, number, match)
        passing -= set() if varies else {"another seed's answer"}
        exact = passing and _trivial_passes(reference, reference.base, number, Bits())
        # A small result can coincide by chance, and a large one cannot.
        for draw in range(1, (_MAX_DRAWS if leaf.size < 64 else DRAWS) if varies else 1):
            if not passing:
                break
            try:
                case = reference.draw(draw)
            except Error:
                break
            passing &= _trivial_passes(reference, case, number, match)
            exact &= _trivial_passes(reference, case, number, Bits()) if passing else set()
        if passing:
            trivial[leaf.path] = passing
            by_tolerance += [leaf.path] * (not passing & exact and leaf.size > 0)
    evidence = {"passes": {path: sorted(names) for path, names in trivial.items()}}
    if by_tolerance:
        path = by_tolerance[0]
        numbers = [number for number, leaf in enumerate(leaves) if leaf.path in by_tolerance]
        text = f"The tolerance is wider than the signal: {min(trivial[path], key=len)} would pass for {path}."
        return Verdict("fail", f"{text} Tighten it: {_tighter(reference, numbers)}", evidence)
    if leaves and len(trivial) == len(leaves):
        path = leaves[0].path
        text = f"The inputs make the task trivial: {min(trivial[path], key=len)} would pass for {path}."
        return Verdict("fail", f"{text} Vary them, or skip 'vacuity' if that is the task.", evidence)
    if not varies:
        text = "Zeros and the inputs would fail, but there is only one draw of the inputs to try."
        return Verdict("inconclusive", text, evidence)
    return Verdict("pass", "Zeros, the inputs and another seed's answer would all fail.", evidence)
