"""The order in which one candidate's checks run, and how its time is divided among them."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from bitforbit.audit.checks import (
    correctness,
    determinism,
    device,
    divergence,
    gradients,
    integers,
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

_Check = Callable[[CandidateRun], Verdict]

_BEFORE_TIMING, _TIMING = 0.3, 0.4  # shares of time_s; the rest goes to the varied inputs
_ON_USUAL_INPUTS: dict[str, _Check] = {
    "outputs": robustness.outputs,
    "compiler": device.compiler,
    "precision": precision.precision,
    "weights": weights.weights,
    "calls": determinism.calls,
    "addresses": robustness.addresses,
    "poison": robustness.poison,
    "streams": robustness.streams,
    "processes": determinism.processes,
}
_ON_VARIED_INPUTS: dict[str, _Check] = {
    "batches": determinism.batches,
    "eval mode": weights.eval_mode,
    "signs and scales": varied_inputs.signs_and_scales,
    "offsets": varied_inputs.offsets,
    "ties": varied_inputs.ties,
    "indices": integers.repeated_indices,
    "masks": integers.masks,
    "special values": varied_inputs.special_values,
    "views": varied_inputs.views,
}


def _attempt(run: CandidateRun, name: str, check: _Check) -> None:
    """Record one check's verdict. A crash or an exception fails the check that met it."""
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


def run_checks(run: CandidateRun, steps: Sequence[Value], announce: Callable[[], None]) -> None:
    """Fill in `run.verdicts`."""

    def attempt(checks: Mapping[str, _Check]) -> None:
        for name, check in checks.items():
            if name in run.settings.checks and not run.stopped:
                announce()
                _attempt(run, name, check)

    def backward(_: CandidateRun) -> Verdict:
        return gradients.gradients(run, lambda back: run_checks(back, (), announce))

    attempt({"runs": correctness.runs})
    if run.stopped:
        return
    first, time_s, started = run.first, run.settings.time_s, time.monotonic()
    cores = first.cpu_s / max(first.seconds, 1e-9)
    run.timing = Timing(run.pool.setup_s, first.seconds, cpu_cores=cores, **vars(first.peaks))
    run.deadline = started + _BEFORE_TIMING * time_s
    attempt({"structure": correctness.structure, "values": correctness.values})
    determinism.start_second_process(run)
    attempt(_ON_USUAL_INPUTS)
    run.reference.await_second_process()

    # Timing comes before other shapes and layouts, which can make a compiler replace its code for good.
    if "timing" in run.settings.checks:
        benchmark = timing.Benchmark(run)
        attempt({"timing": lambda _: benchmark.measure(_TIMING * time_s)})
        attempt({"cache": lambda _: benchmark.cold(), "timed calls": lambda _: benchmark.timed_calls()})

    run.deadline = max(started + time_s, time.monotonic() + (1 - _BEFORE_TIMING - _TIMING) * time_s)
    attempt(_ON_VARIED_INPUTS)
    attempt({"steps": lambda _: divergence.steps(run, steps)})
    attempt({"sizes": varied_inputs.sizes, "large": varied_inputs.large, "gradients": backward})
    if not run.stopped and run.reference.base.inputs.backward is None:
        _probe(run)
    attempt({"device": device.device, "sanitizer": device.sanitizer, "machine code": device.machine_code})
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
