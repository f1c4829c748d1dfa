"""Determinism: whether equal inputs give equal bits across calls, processes and batch sizes."""

import contextlib
import itertools
from dataclasses import replace

from bitforbit.audit.data.frameworks import same_bytes
from bitforbit.audit.data.tolerances import Bits, difference
from bitforbit.audit.harness.candidate_run import NO_TIME, CandidateRun
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.reference_run import is_mostly_loading
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

_REPEATS, _UNDER_LOAD = 3, 3


def nondeterminism(run: CandidateRun) -> Verdict | None:
    """Return a failure if any two comparable calls so far, timed ones included, gave different bits."""
    for case, outputs in run.outputs.items():
        if len(outputs) > 1:
            text, evidence = run.describe_difference(*itertools.islice(outputs.values(), 2))
            summary = f"Calls on {case.label} gave {len(outputs)} different results. They differ in {text}"
            return Verdict("fail", summary, {**evidence, "digests": list(outputs)[:8]})
    return None


def calls(run: CandidateRun) -> Verdict:
    modes: list[str] = []
    for mode in [""] * _REPEATS + ["under load"] * _UNDER_LOAD:
        if run.settings.time_s and (not modes or run.has_time(3)):
            run.call(run.reference.base, mode)
            modes.append(mode)
    if not modes:
        return NO_TIME
    load = ", also under load" if "under load" in modes else ""
    return nondeterminism(run) or Verdict("pass", f"The same bits in every call on the same inputs{load}.")


def start_second_process(run: CandidateRun) -> None:
    """Start the second process's first call early: loading GPU libraries outlasts the earlier checks."""
    base, first_s, settings = run.reference.base, run.first.seconds, run.settings
    wanted = run.gpus and not run.stopped and settings.time_s and "processes" in settings.checks
    if wanted and is_mostly_loading(first_s, min(run.new_input_s, default=first_s)):
        with contextlib.suppress(Failure):  # `processes` will hit the same failure and report it.
            run.early_call = run.pool[1].ask_later(2 * run.limit_s(base), "call", base)


def processes(run: CandidateRun) -> Verdict:
    if not run.settings.time_s:
        return NO_TIME
    base = run.reference.base
    run.activity = "In a second process"
    early = [run.early_call()] if run.early_call else []
    workers = run.pool[0], run.pool[1]
    for worker in workers:  # Concurrently, so that each puts load on the other, on a GPU too.
        worker.send(2 * run.limit_s(base), "call", base)
    replies = []
    try:
        replies.append(workers[0].receive())
    finally:
        replies.append(workers[1].receive())
    run.record(base, replies[0])
    outputs = [run.record(base, reply, False).output for reply in (*early, replies[1])]
    if (second := next((output for output in outputs if output != run.first.output), None)) is None:
        return Verdict("pass", "The same bits in a second process.")
    text, evidence = run.describe_difference(run.first.output, second)
    return Verdict("fail", f"A second process gave another result. They differ in {text}", evidence)


def _row_ranges(rows: int) -> list[tuple[int, int]]:
    half = rows // 2
    ranges = (0, 1), (rows - 1, rows), (half, half + 1), (0, half), (half, rows), (1, min(4, rows)), (1, rows)
    return [(start, stop) for start, stop in dict.fromkeys(ranges) if start < stop]


def batches(run: CandidateRun) -> Verdict:
    base, store = run.reference.base, run.store
    if not (batched := tuple(run.candidate.batched or run.reference.pool.candidate.batched)):
        return Verdict("not run", "No batch is declared.")
    lengths = {array.leaf.shape[:1] for array in base.inputs.arrays if array.argument in batched}
    if len(lengths) != 1 or not (shape := lengths.pop()):
        raise Error(f"The batched arguments {batched} are not arrays with one first axis. Correct batched.")
    rows, whole = shape[0], run.first.output
    numbers = [i for i, whole_leaf in enumerate(whole.leaves) if whole_leaf.shape[:1] == shape]
    if rows < 2 or not numbers:
        return Verdict("inconclusive", "The batch has one row, or no result has a row for each of its rows.")
    if not run.is_deterministic:
        return Verdict("not run", "Its bits change from call to call anyway.")
    done = 0
    for start, stop in _row_ranges(rows):
        if not run.has_time():
            return Verdict("inconclusive", "There was no time for all splits.") if done else NO_TIME
        label = f"rows {start}:{stop} alone"
        part = run.call(replace(base, label=label, rows=(batched, start, stop))).output
        for number in numbers:
            leaf = whole.leaves[number]
            expected = store.get(leaf)[start:stop]
            part_leaf = next((row_leaf for row_leaf in part.leaves if row_leaf.path == leaf.path), None)
            if part_leaf is None or (part_leaf.dtype, part_leaf.shape) != (expected.dtype, expected.shape):
                return Verdict("fail", f"On {label}, {leaf.path} has another shape or dtype.")
            got = store.get(part_leaf)
            if not same_bytes(expected, got) and (diff := difference(leaf.path, expected, got, Bits())).wrong:
                text = f"A row depends on its batch. On {label}: {diff}"
                return Verdict("fail", text, {"case": label, "differences": [diff.evidence()]})
        done += 1
    return Verdict("pass", f"Rows have the same bits in {counted(done, 'split')} of the batch.")
