"""One audit from start to end: the reference, each candidate in turn, provenance and ranks."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bitforbit.audit.checks import correctness, device, divergence, timing
from bitforbit.audit.checks.sequence import run_checks
from bitforbit.audit.data.frameworks import slow_libraries_of
from bitforbit.audit.data.trees import UnsupportedValue
from bitforbit.audit.harness import worker_pool
from bitforbit.audit.harness.candidate_run import CandidateRun
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.reference_run import ReferenceRun
from bitforbit.audit.harness.worker_pool import WorkerPool
from bitforbit.audit.results import provenance
from bitforbit.audit.results.report import REFERENCE, Provenance, Report, Result, Snapshot, Timing, Verdict
from bitforbit.audit.settings import CHECKS, Settings
from bitforbit.core import versions
from bitforbit.core.progress import Progress

_Pools = dict[str, WorkerPool]
_Opening = tuple[str, float, Path, str | None, dict[str, str]]  # the date, clock, folder, commit, environment
_MAX_STARTED_TOGETHER = 6  # candidates
_NOT_CHOSEN = Verdict("not run", "It was not chosen.")


def run_audit(
    reference_pool: WorkerPool, pools: _Pools, settings: Settings, progress: Progress, keep: bool
) -> Report:
    """Audit every candidate. With `keep`, a candidate's workers outlive its turn, for a session."""
    folder, queue = reference_pool.workspace.file_hashes.folder, list(pools.values())
    opening = versions.now(), time.monotonic(), folder, provenance.commit_at(folder), provenance.environment()
    together = len(pools) if keep else max(1, min((os.cpu_count() or 1) // 2 - 1, _MAX_STARTED_TOGETHER))
    progress("Starting workers", 0, 0)
    for pool in reference_pool, *queue:
        pool.begin(settings.steps or 0)
    _start_workers(reference_pool, queue[:together], settings)

    progress("Running the reference", 0, 0)
    outputs = [position for pool in (reference_pool, *queue) for position in pool.candidate.outputs]
    reference = ReferenceRun(reference_pool, settings, outputs)
    try:
        return _audit(reference, pools, progress, keep, together, opening)
    finally:
        if reference.oracle_pool:
            reference.oracle_pool.drop()


def _audit(
    reference: ReferenceRun, pools: _Pools, progress: Progress, keep: bool, together: int, opening: _Opening
) -> Report:
    reference_pool, settings, workspace = reference.pool, reference.settings, reference.workspace
    started, clock, folder, commit, environment = opening
    checks, queue, digest = settings.checks, list(pools.values()), reference.base.inputs.digest
    for pool in queue:
        reference.require_arguments(pool)
    with worker_pool.opening_devices(queue, reference.base):
        inputs_repeat = not settings.time_s or reference.redraw(0).inputs.digest == digest
        verdicts = {"vacuity": correctness.vacuity(reference) if "vacuity" in checks else _NOT_CHOSEN}
        if "precision" in settings.extra_checks:
            reference.oracle_for(reference.base)
    step_count = settings.steps if "steps" in checks else None
    steps = divergence.reference_steps(reference, step_count) if step_count else []

    runs = {name: CandidateRun(pool, reference) for name, pool in pools.items()}

    def announce() -> None:
        progress("Auditing", sum(len(run.verdicts) for run in runs.values()), len(runs) * len(CHECKS))

    for done, run in enumerate(runs.values()):
        _start_workers(reference_pool, queue[done : done + (1 if done % together else together)], settings)
        run_checks(run, steps, announce)
        workspace.store.clear()
        if not keep:
            run.pool.drop()

    reference.await_second_process()
    final_digests = reference.recompute_digests()
    baseline = _reference_result(reference, runs.values())
    gpus = {f"cuda:{index}": card for run in runs.values() for index, card in run.gpus.items()}
    files, files_now = workspace.file_hashes.before_and_after()
    before = Snapshot(files, digest, baseline.digest, commit, str(folder), environment | gpus)
    commit, environment = provenance.commit_at(folder), provenance.environment()
    after = Snapshot(files_now, *final_digests, commit, str(folder), environment | gpus)
    hashes = Provenance(dict(workspace.file_hashes.code), before, after)
    verdicts["seal"] = provenance.verdict(hashes, workspace.file_hashes, inputs_repeat)
    results = {name: _result(name, run, baseline, verdicts["vacuity"]) for name, run in runs.items()}
    if all(verdict.status != "fail" for verdict in verdicts.values()):
        results = _ranked(results)
    match, inputs = str(settings.match), tuple(map(str, reference.base.inputs.arrays))
    wall_s = time.monotonic() - clock
    return Report(verdicts, match, settings.seed, inputs, started, wall_s, baseline, results, hashes)


def _start_workers(reference_pool: WorkerPool, pools: Iterable[WorkerPool], settings: Settings) -> None:
    checks = settings.extra_checks
    wanted = [(reference_pool, number) for number in range(1 + bool(checks & {"processes", "timing"}))]
    wanted += [(pool, number) for pool in pools for number in range(1 + ("processes" in checks))]
    worker_pool.start(wanted, slow_libraries_of(settings.factory))


def _reference_result(reference: ReferenceRun, runs: Iterable[CandidateRun]) -> Result:
    pool, settings, first, base = reference.pool, reference.settings, reference.first, reference.base
    times = next((run.reference_timing for run in runs if run.reference_timing.wall_s), Timing())
    times = replace(times, setup_s=pool.setup_s, first_call_s=first.seconds, **vars(first.peaks))
    trace, limit_s = None, 30 + 40 * pool.workspace.limit_s(base.nbytes)
    if settings.checks & {"graph", "device"} and pool[0].ask(limit_s, "gpus"):
        if "graph" in settings.extra_checks and (other := reference.other):
            with contextlib.suppress(Failure, UnsupportedValue):
                replay = pool[1].ask(limit_s, "probe", "graph_times", base, other)
                if replay and CandidateRun(pool, reference).judge(other, replay[0]).status != "fail":
                    times = replace(times, graph_s=replay[1], cold_graph_s=replay[2])
        with contextlib.suppress(Failure, UnsupportedValue):
            trace = pool[0].ask(limit_s, "probe", "trace", base) if "device" in settings.checks else None
        pool.drop()
    output = pool.workspace.store.copies(reference.expected) if settings.keep_outputs else None
    backward = next(
        (
            Result({}, REFERENCE, run.backward.reference.expected.digest, run.backward.reference_timing)
            for run in runs
            if run.backward
        ),
        None,
    )
    return Result(
        {}, REFERENCE, reference.expected.digest, times, trace=trace, output=output, backward=backward
    )


def _result(name: str, run: CandidateRun, baseline: Result, vacuity: Verdict) -> Result:
    verdicts, checks, graph_speedup = run.verdicts, run.settings.checks, None
    if "graph" in checks and not run.stopped:
        verdicts["graph"], graph_speedup = timing.graph(run, baseline.timing.graph_s)
    if "budget" in checks and not run.stopped:
        verdicts["budget"] = device.budget(run)
    if vacuity.status == "fail" and (values := verdicts.get("values")) and values.status == "pass":
        text = f"{values.summary} But the test is vacuous."
        verdicts["values"] = replace(values, status="inconclusive", summary=text)
    missing = Verdict("not run", run.stopped or "It needs the check 'timing'.")
    ordered = {check: verdicts.get(check, missing if check in checks else _NOT_CHOSEN) for check in CHECKS}
    del ordered["vacuity"]  # It belongs to the report.
    speedups = run.speedup, run.cold_speedup, graph_speedup
    backward = _backward_result(name, run.backward) if run.backward else None
    return Result(ordered, name, run.digest, run.timing, *speedups, run.trace, None, run.output, backward)


def _backward_result(name: str, run: CandidateRun) -> Result:
    ordered = {check: run.verdicts[check] for check in CHECKS if check in run.verdicts}
    return Result(ordered, name, run.digest, run.timing, run.speedup)


def _ranked(results: dict[str, Result]) -> dict[str, Result]:
    """A candidate's rank is one more than the number whose intervals lie wholly above its own."""
    timed = {name: result.speedup for name, result in results.items() if result.ok and result.speedup}
    ranks = {name: 1 + sum(other.low > timed[name].high for other in timed.values()) for name in timed}
    return {name: replace(result, rank=ranks.get(name)) for name, result in results.items()}
