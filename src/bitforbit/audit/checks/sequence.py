"""The order in which one candidate's checks run, and how its time is divided among them."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from bitforbit.audit.checks import (
    correctness,
    determinism,
    device,
    divergence,
    gradients,
    precision,
    robustness,
    timing,
    varied_inputs,
    weights,
)
from bitforbit.audit.data.trees import UnsupportedValue, Value
from bitforbit.audit.harness.candidate_run import NO_TIME, CandidateRun, failed
from bitforbit.audit.harness.process import Failure, WorkerDied
from bitforbit.audit.results.report import Timing, Verdict
from bitforbit.audit.settings import GROUPS

_BEFORE_TIMING, _TIMING = 0.3, 0.4  # shares of time_s; the rest goes to the varied inputs


def run_checks(run: CandidateRun, steps: Sequence[Value], announce: Callable[[], None]) -> None:
    """Fill in `run.verdicts`. A crash or an exception fails the check that met it."""

    def attempt(name: str, check: Callable[[CandidateRun], Verdict]) -> None:
        if run.stopped or name not in run.settings.checks:
            return
        announce()
        run.activity = ""
        try:
            verdict = check(run)
            # A check that was crowded out leaves a doubt, or slow code would pass more easily than fast code.
            crowded_out = verdict is NO_TIME and run.settings.time_s and name not in GROUPS["faster"]
            run.verdicts[name] = replace(verdict, status="inconclusive") if crowded_out else verdict
        except (Failure, UnsupportedValue) as failure:
            run.verdicts[name] = failed(failure, run.activity if name != "runs" else "")
            if isinstance(failure, WorkerDied) or name in ("runs", "values"):
                run.stopped = f"It stopped in the check {name!r}."

    attempt("runs", correctness.runs)
    if run.stopped:
        return
    first, time_s, started = run.first, run.settings.time_s, time.monotonic()
    cores = first.cpu_s / max(first.seconds, 1e-9)
    run.timing = Timing(run.pool.setup_s, first.seconds, cpu_cores=cores, **vars(first.peaks))
    run.deadline = started + _BEFORE_TIMING * time_s
    attempt("structure", correctness.structure)
    attempt("values", correctness.values)
    determinism.start_second_process(run)
    attempt("outputs", robustness.outputs)
    attempt("compiler", device.compiler)
    attempt("precision", precision.precision)
    attempt("weights", weights.weights)
    attempt("calls", determinism.calls)
    attempt("addresses", robustness.addresses)
    attempt("poison", robustness.poison)
    attempt("streams", robustness.streams)
    attempt("processes", determinism.processes)
    run.reference.await_second_process()

    # Timing comes before other shapes and layouts, which can make a compiler replace its code for good.
    if "timing" in run.settings.checks:
        benchmark = timing.Benchmark(run)
        attempt("timing", lambda _: benchmark.measure(_TIMING * time_s))
        attempt("cache", lambda _: benchmark.cold())
        attempt("timed calls", lambda _: benchmark.timed_calls())

    run.deadline = max(started + time_s, time.monotonic() + (1 - _BEFORE_TIMING - _TIMING) * time_s)
    attempt("batches", determinism.batches)
    attempt("eval mode", weights.eval_mode)
    attempt("signs and scales", varied_inputs.signs_and_scales)
    attempt("offsets", varied_inputs.offsets)
    attempt("ties", varied_inputs.ties)
    attempt("indices", varied_inputs.repeated_indices)
    attempt("special values", varied_inputs.special_values)
    attempt("views", varied_inputs.views)
    attempt("steps", lambda _: divergence.steps(run, steps))
    attempt("sizes", varied_inputs.sizes)
    attempt("large", varied_inputs.large)
    attempt("gradients", lambda _: gradients.gradients(run, lambda back: run_checks(back, (), announce)))
    if not run.stopped and run.reference.base.inputs.backward is None:
        _probe(run)
    attempt("device", device.device)
    attempt("sanitizer", device.sanitizer)
    attempt("machine code", device.machine_code)
    if "inputs" in run.settings.checks:
        run.verdicts["inputs"] = robustness.inputs(run)


def _probe(run: CandidateRun) -> None:
    """Capture a CUDA graph, count calls and trace the GPU.

    These leave a process slower or broken, so they use the second worker if there is one, and then drop it.
    """
    settings, reference, budget = run.settings, run.reference, run.candidate.budget
    needs_trace = bool(run.gpus and settings.checks & {"device", "budget"})
    other = reference.other if run.gpus and "graph" in settings.extra_checks else None
    number = int("processes" in settings.extra_checks)
    if other:
        try:
            replay = run.probe("graph_times", reference.base, other, worker=number, calls=40)
        except (Failure, UnsupportedValue):
            run.pool.drop(number)
            replay, number = None, 0
        if replay and (run.is_wrong or run.judge(other, replay[0]).status != "fail"):
            run.timing = replace(run.timing, graph_s=replay[1], cold_graph_s=replay[2])
    with contextlib.suppress(Failure, UnsupportedValue):  # The checks report missing figures as unknown.
        if budget.calls and "budget" in settings.checks:
            run.watched = run.probe("watched_calls", reference.base, list(budget.calls), worker=number)
        if needs_trace:
            run.trace = run.probe("trace", reference.base, worker=number, calls=3)
    if needs_trace or other:
        run.pool.drop(number)
