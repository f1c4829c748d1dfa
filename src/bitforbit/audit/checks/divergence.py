"""Iterated code: find the first step, array and element that diverge, and how the error then grows."""

from collections.abc import Collection, Sequence
from typing import Any

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Bits, difference
from bitforbit.audit.data.trees import UnsupportedValue, Value, structural_difference
from bitforbit.audit.harness.candidate_run import CandidateRun
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.reference_run import ReferenceRun
from bitforbit.audit.harness.worker_pool import WorkerPool
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_MAX_POINTS = 300


def _run_steps(
    pool: WorkerPool, case: Case, steps: int, expected: Sequence[Value] | None, keep: Collection[int] = ()
) -> list[tuple[Value, bool]]:
    """Return each step's state, and whether its arrays were stored."""
    worker, limit_s, states = pool[0], pool.workspace.limit_s(4 * case.nbytes) + 1, []
    worker.ask(limit_s + steps / 10_000, "begin_steps", case, steps, expected, frozenset(keep))
    while more := worker.ask(limit_s, "more_steps"):
        states += more
    return states


def reference_steps(reference: ReferenceRun, steps: int, keep: Collection[int] = ()) -> list[Value]:
    """Return the reference's state at each step, storing the arrays of the steps in `keep`."""
    try:
        return [value for value, _ in _run_steps(reference.pool, reference.base, steps, None, keep)]
    except (Failure, UnsupportedValue) as failure:
        raise Error(
            f"The reference cannot be stepped: it {failure}. With steps, a function returns its next "
            "arguments or changes them in place, or a generator yields its states."
        ) from None


def _downsampled(points: list[Any]) -> list[Any]:
    return points[: -1 : len(points) // _MAX_POINTS + 1] + points[-1:]


def steps(run: CandidateRun, expected: Sequence[Value]) -> Verdict:
    """Compare the candidate's state with the reference's after every step. Steps count from 0."""
    if not expected:
        return Verdict("not run", "No steps were asked for.")
    reference, store, match = run.reference, run.store, run.settings.match
    run.activity = "While stepping"
    states = _run_steps(run.pool, reference.base, run.settings.steps or 0, expected)
    for step, (wanted, (value, _)) in enumerate(zip(expected, states, strict=False)):
        if value != wanted and (text := structural_difference(wanted, value)):
            return Verdict("fail", f"At step {step:,}: {text}", {"first_step": step})
    steps_taken = counted(len(states), "step")
    if len(states) != len(expected):
        return Verdict("fail", f"It takes {steps_taken}, and the reference {len(expected):,}.")
    if not (kept := [step for step, (_, stored) in enumerate(states) if stored]):
        return Verdict("pass", f"Equal bits at each of {steps_taken}.")
    rerun = reference_steps(reference, kept[-1] + 1, kept)
    if any(rerun[step] != expected[step] for step in kept):
        raise Error("The reference is not repeatable: two runs of its steps differ. Use a deterministic one.")

    first_diffs: dict[str, dict[str, Any]] = {}  # by array
    growth: dict[str, list[tuple[int, float, int]]] = {}  # by array: step, greatest error, differing elements
    wrong: tuple[int, Any] | None = None
    for step in kept:
        for expected_leaf, leaf in zip(expected[step].leaves, states[step][0].leaves, strict=True):
            if expected_leaf == leaf:
                continue
            arrays = leaf.path, store.get(expected_leaf), store.get(leaf)
            exact = difference(*arrays, Bits())
            here = {"step": step, "element": exact.first, "got": exact.got, "expected": exact.expected}
            first_diffs.setdefault(leaf.path, here)
            growth.setdefault(leaf.path, []).append((step, exact.max_error, exact.wrong))
            if not wrong and (diff := exact if match == Bits() else difference(*arrays, match)).wrong:
                wrong = step, diff
    differing = sum(value != wanted for wanted, (value, _) in zip(expected, states, strict=True))
    path, first = next(iter(first_diffs.items()))
    evidence = {
        "first_step": first["step"], "first_array": path, "first_element": first["element"],
        "arrays": first_diffs, "growth": {name: _downsampled(points) for name, points in growth.items()},
        "first_wrong_step": wrong and wrong[0], "differing_steps": differing, "judged_steps": len(kept),
    }  # fmt: skip
    last_step, last_error, _ = growth[path][-1]
    later = f"At step {last_step:,} the error in {path} is {last_error:.3g}."
    onset = f"The bits first differ at step {first['step']:,}, in {path}{list(first['element']) or ''}."
    if wrong:
        text = f"At step {wrong[0]:,}: {wrong[1]}" + (f" {onset}" if wrong[0] != first["step"] else "")
        return Verdict("fail", f"{text} {later}", evidence)
    if len(kept) < differing:
        text = f"{onset} {len(kept):,} of the {differing:,} steps that differ were judged, and are {match}."
        return Verdict("inconclusive", f"{text} {later}", evidence)
    return Verdict("pass", f"All {steps_taken} are {match}. {onset} {later}", evidence)
