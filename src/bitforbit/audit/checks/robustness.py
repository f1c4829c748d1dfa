"""Robustness: whether a candidate stays correct with other memory contents, addresses and streams."""

from dataclasses import replace

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.frameworks import as_bytes
from bitforbit.audit.data.trees import structural_difference
from bitforbit.audit.harness.candidate_run import ALREADY_WRONG, NO_TIME, CandidateRun
from bitforbit.audit.results.report import Verdict
from bitforbit.audit.worker.arguments import POISONS, has_streamed_inputs
from bitforbit.core.text import counted

_NO_OTHER = Verdict("inconclusive", "No other inputs of these shapes were found that change the answer.")


def inputs(run: CandidateRun) -> Verdict:
    if not run.changed:
        return Verdict("pass", f"Unchanged by {counted(run.calls, 'call')}.")
    path, label = next(iter(run.changed.items()))
    remedy = "" if path.startswith("memory") else " If it is meant to, declare that with in_place."
    if run.forward:
        remedy = " Other layers' backward passes may still need that."
    return Verdict("fail", f"It changed {path}, on {label}.{remedy}", {"changed": run.changed})


def outputs(run: CandidateRun) -> Verdict:
    """Check that the results kept from `values` survive one more call on other inputs."""
    if not run.settings.time_s:
        return NO_TIME
    if other := run.reference.other:
        run.call(other)
    if changed := run.pool[0].ask(4 * run.limit_s(run.reference.base), "release"):
        text = f"{changed[0]} changed after its call returned: a buffer is reused, or work was still running."
        return Verdict("fail", text, {"changed": changed})
    if other and other.inputs.backward is not None and not run.is_wrong:
        # A layer that is used twice runs two forward passes before the first one's backward pass.
        case = replace(run.reference.base, label="a backward pass after a second forward pass", between=other)
        usable = run.reference.output_for(case)
        if usable and (verdict := run.judge(case, run.call(case).output)).status != "pass":
            return verdict
    return Verdict("pass", "Earlier results survive later calls.") if other else _NO_OTHER


def addresses(run: CandidateRun) -> Verdict:
    base = run.reference.base
    if run.is_wrong or not run.has_time(6):
        return ALREADY_WRONG if run.is_wrong else NO_TIME
    if (other := run.reference.other) is None:
        return _NO_OTHER
    reused = False
    situations = {"held": "At a new address", "in old place": "With new values at an old address"}
    for mode, situation in situations.items():
        for case in base, other, base:
            record = run.call(case, mode)
            reused = record.arranged
            if (verdict := run.judge(case, record.output)).status == "fail":
                return replace(verdict, summary=f"{situation}. {verdict.summary}")
    run.pool[0].ask(4 * run.limit_s(base), "release")
    old = " and at old ones" if reused else "; its inputs cannot be changed in place"
    return Verdict("pass", f"Right on inputs A, B, A at new addresses{old}.")


def _unwritten(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """Count the elements that still hold each call's poison byte, and give the first one's flat index."""
    count, at = 0, 0
    for start, pair in floats.chunks(first, second):
        first_bytes, second_bytes = (as_bytes(chunk).reshape(chunk.size, -1) for chunk in pair)
        places = np.flatnonzero((first_bytes == POISONS[0]).all(1) & (second_bytes == POISONS[1]).all(1))
        count, at = count + places.size, start + int(places[0]) if places.size and not count else at
    return count, at


def poison(run: CandidateRun) -> Verdict:
    if not run.has_time(2):
        return NO_TIME
    base, store = run.reference.base, run.store
    sizes = [leaf.nbytes for leaf in (*run.first.output.leaves, *base.inputs.leaves)]
    records = [run.record(base, run.ask("call_poisoned", base, byte, sizes), False) for byte in POISONS]
    one, other = (record.output for record in records)
    if one != other and not structural_difference(one, other):
        for first, second in zip(one.leaves, other.leaves, strict=True):
            count, at = _unwritten(store.get(first), store.get(second))
            if count:
                index = list(map(int, np.unravel_index(at, first.shape)))
                evidence = {"path": first.path, "unwritten": count, "first": index}
                text = f"{count:,} of {first.size:,} elements of {first.path} are never written"
                return Verdict("fail", f"{text}, from {index} on.", evidence)
    if one != other:
        text, evidence = run.describe_difference(one, other)
        if run.is_deterministic and run.call(base).output == run.first.output:
            return Verdict("fail", f"Its result depends on what was in fresh memory. {text}", evidence)
        if not run.is_wrong and any(run.judge(base, output).status == "fail" for output in (one, other)):
            return Verdict("fail", f"It is wrong when fresh memory is poisoned. {text}", evidence)
        return Verdict("inconclusive", "Its bits change from call to call anyway.")
    if not all(record.arranged for record in records):
        return Verdict("inconclusive", "This allocator's fresh memory could not be poisoned.")
    return Verdict("pass", "The same bits with two patterns in fresh memory.")


def streams(run: CandidateRun) -> Verdict:
    reference = run.reference
    if not has_streamed_inputs(reference.base, run.candidate):
        return Verdict("not run", "It takes no PyTorch or CuPy arrays on a GPU.")
    if run.is_wrong or not run.has_time(4):
        return ALREADY_WRONG if run.is_wrong else NO_TIME
    if reference.other is None:
        return _NO_OTHER
    for byte in POISONS:
        if (record := run.ask("call_in_stream", reference.other, reference.base, byte)) is None:
            return Verdict("not run", "Its inputs cannot be changed in place.")
        if (verdict := run.judge(reference.base, record.output)).status == "fail":
            text = "It works on a stream that is not synchronised with the caller's."
            return replace(verdict, summary=f"{text} {verdict.summary}")
    return Verdict("pass", "Right when inputs and results pass in the order of the caller's stream.")
