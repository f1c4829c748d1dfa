"""Determinism: whether equal inputs give equal bits across calls, processes and batch sizes."""

import contextlib
import itertools
from dataclasses import replace

from bitforbit.audit.data.frameworks import same_bytes
from bitforbit.audit.data.tolerances import Bits, difference
from bitforbit.audit.harness.candidate_run import NO_TIME, OUT_OF_TIME, UNREPEATABLE, CandidateRun, limited
from bitforbit.audit.harness.process import Failure, WorkerDied
from bitforbit.audit.harness.reference_run import is_mostly_loading
from bitforbit.audit.results.report import Verdict
from bitforbit.core.errors import Error

_REPEATS, _UNDER_LOAD = 3, 3
_GROWN_ROWS, _MAX_GROWN_BYTES = (300, 1100, 4200, 17_000), 32 << 20  # past the usual thresholds of libraries


def nondeterminism(run: CandidateRun) -> Verdict | None:
    """Return a failure if any two comparable calls so far gave different bits."""
    for case, outputs in run.outputs.items():
        if len(outputs) > 1:
            text, evidence = run.describe_difference(*itertools.islice(outputs.values(), 2))
            summary = f"Calls on {case.label} gave {len(outputs)} different results. They differ in {text}"
            return Verdict("fail", summary, {**evidence, "digests": list(outputs)[:8]})
    return None


def calls(run: CandidateRun) -> Verdict:
    if not run.reference.repeatable:
        return UNREPEATABLE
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
    run.reference.await_second_process()
    if not (run.settings.time_s and run.reference.repeatable):
        return UNREPEATABLE if run.settings.time_s else NO_TIME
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


def _row_ranges(rows: int, nbytes: int) -> list[tuple[int, int]]:
    """Return parts of the batch, and then ranges that run past its end and so repeat its rows."""
    half = rows // 2
    ranges = (0, 1), (rows - 1, rows), (half, half + 1), (0, half), (half, rows), (1, min(4, rows)), (1, rows)
    grown = [count for count in _GROWN_ROWS if count > 2 * rows and count * nbytes <= _MAX_GROWN_BYTES * rows]
    chosen = dict.fromkeys([*ranges, *((0, count) for count in (2 * rows, *grown))])
    return [(start, stop) for start, stop in chosen if start < stop and (start, stop) != (0, rows)]


def batches(run: CandidateRun) -> Verdict:
    base, store = run.reference.base, run.store
    if not (batched := tuple(run.candidate.batched or run.reference.pool.candidate.batched)):
        return Verdict("not run", "No batch is declared.")
    lengths = {array.leaf.shape[:1] for array in base.inputs.arrays if array.argument in batched}
    if len(lengths) != 1 or not (shape := lengths.pop()):
        raise Error(f"The batched arguments {batched} are not arrays with one first axis. Correct batched.")
    rows, whole = shape[0], run.first.output
    numbers = [i for i, whole_leaf in enumerate(whole.leaves) if whole_leaf.shape[:1] == shape]
    if not (rows and numbers):
        return Verdict("inconclusive", "The batch is empty, or no result has a row for each of its rows.")
    if not run.is_deterministic:
        return Verdict("not run", "Its bits change from call to call anyway.")
    if (limits := run.candidate.limits).fixed is True:
        return limited("Its sizes are declared fixed.")
    done, refusal = 0, None
    for start, stop in _row_ranges(rows, base.nbytes + whole.nbytes):
        if not run.has_time(max(1, (stop - start) / rows)):
            return Verdict("inconclusive", f"There was {OUT_OF_TIME} for some batches.") if done else NO_TIME
        stop += -(stop - start) % limits.multiple_of
        label = f"rows {start}:{stop} alone" if stop <= rows else f"a batch of {stop - start:,} rows"
        case = replace(base, label=label, rows=(batched, start, stop))
        try:
            part = run.call(case).output
        except Failure as failure:
            if isinstance(failure, WorkerDied) or not run.is_refusal(failure, case):
                raise
            refusal = refusal or f"It refuses {label}: it {failure}."
            continue
        for number in numbers:
            leaf = whole.leaves[number]
            expected = store.get(leaf).take(range(start, stop), 0, mode="wrap")
            part_leaf = next((row_leaf for row_leaf in part.leaves if row_leaf.path == leaf.path), None)
            if part_leaf is None or (part_leaf.dtype, part_leaf.shape) != (expected.dtype, expected.shape):
                return Verdict("fail", f"On {label}, {leaf.path} has another shape or dtype.")
            got = store.get(part_leaf)
            if not same_bytes(expected, got) and (diff := difference(leaf.path, expected, got, Bits())).wrong:
                text = f"A row depends on its batch. On {label}: {diff}"
                return Verdict("fail", text, {"case": label, "differences": [diff.evidence()]})
        done += 1
    verdict = Verdict("pass", f"Rows have the same bits in {done} smaller and larger batches.")
    return limited(refusal, verdict if done else None) if refusal else verdict
