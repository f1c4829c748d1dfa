"""Runs the benchmarks of a timed part, and carries on when an implementation fails."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from bitforbit.core import pool
from bitforbit.studies.harness.isolation import JobError, Process
from bitforbit.studies.harness.study import OURS, label
from bitforbit.studies.softmax import implementations, language, samplers
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.results import COPY, Benchmark, Entry, Finding, Run, Workload
from bitforbit.studies.softmax.workloads import CPU, PLAIN, RMS, ROUNDS, SWEEP, TIMEOUT_S, TOKENS, Setting

SWEPT_TYPES = ("float32", "bfloat16")
_MAX_FAILURES = 2  # Of one implementation, before it is dropped. Each restarts the worker.
_MAX_COMPILERS, _WORKLOADS_PER_COMPILER = 12, 3
_SHARED_ELEMENTS = 1 << 27  # Larger inputs would not fit on the GPU together.


def workloads_of(part: str, setting: Setting) -> list[Workload]:
    sizes = setting.sizes
    if part == SWEEP:
        shapes = [(rows, columns) for rows in sizes.swept_rows for columns in sizes.swept_columns]
        return [Workload("GPU", PLAIN, *shape, dtype) for shape in shapes for dtype in SWEPT_TYPES]
    if part == TOKENS:
        clock: Literal["CPU", "GPU"] = "CPU" if setting.device == "cpu" else "GPU"
        scored, sampled = sizes.token_rows_on_cpu if clock == "CPU" else sizes.token_rows
        return [
            Workload(clock, language.LOGPROBS, scored, sizes.vocabulary, "bfloat16"),
            Workload(clock, language.TOP_P, sampled, sizes.vocabulary),
        ]
    if part == CPU:
        operators = (PLAIN, RMS) if setting.device == "cpu" else (PLAIN,)
        return [Workload("CPU", name, rows, sizes.columns) for name in operators for rows in sizes.rows]
    batches = [Workload("GPU", RMS if part == ROUNDS else PLAIN, rows, sizes.columns) for rows in sizes.rows]
    return batches if part == ROUNDS else [*batches, Workload("host", PLAIN, 1, sizes.columns)]


def compile_ahead(setting: Setting, workloads: Sequence[Workload]) -> None:
    """Compile in parallel. What fails here fails again in its benchmark, and is reported there."""
    count = min(_MAX_COMPILERS, pool.thread_count() - 1, len(workloads) // _WORKLOADS_PER_COMPILER)
    if count < 3:
        return
    large = [workload for workload in workloads if workload.rows * workload.columns > _SHARED_ELEMENTS]
    small = [workload for workload in workloads if workload not in large]

    def compile_all(share: Sequence[Workload]) -> None:
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with Process(TIMEOUT_S, environment=environment) as process, contextlib.suppress(JobError):
            for workload in share:
                process.run(samplers.compile_ahead, setting, workload)

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(compile_all, [large, *(small[i :: count - 1] for i in range(count - 1))]))


def measure(part: str, setting: Setting, process: Process, run: Run, announce: Callable[[str], None]) -> None:
    """Add a part's benchmarks to the run, with a check of each implementation."""
    workloads = workloads_of(part, setting)
    names = OURS, *implementations.baselines(part == CPU, setting), *[COPY] * (part != TOKENS)
    variants = [Entry(name, tile) for name in VARIANTS for tile in setting.sizes.tiles if part == ROUNDS]
    entries, problems, failures = [*map(Entry, names), *variants], dict[str, Finding](), Counter[str]()

    def note(name: str, workload: Workload, finding: Finding) -> None:
        if name not in problems or problems[name][0] != "fail":
            problems[name] = finding[0], f"On {workload}: {finding[1]}"

    if part == SWEEP and setting.sizes.inductor:
        compile_ahead(setting, workloads)
    for workload in workloads:
        announce(f"Timing {workload}")
        ready = []
        for entry in (entry for entry in entries if failures[entry.implementation] < _MAX_FAILURES):
            try:
                process.run(samplers.prepare, setting, workload, entry)
                ready.append(entry)
            except JobError as error:
                note(entry.implementation, workload, (error.status, str(error)))
                failures[entry.implementation] += error.status == "fail"
        try:
            if ready:
                timings = process.run(samplers.timings, setting, workload, ready)
                run.benchmarks.append(Benchmark(part, workload, timings))
                for wrong in (timing for timing in timings if not timing.correct):
                    note(wrong.implementation, workload, ("fail", "The timed result is beyond the bounds."))
        except JobError as error:
            for entry in ready:
                note(entry.implementation, workload, ("inconclusive", f"The rounds broke off. {error}"))

    passed: Finding = "pass", f"Right, and timed in {setting.sizes.rounds} rounds on {len(workloads)} inputs."
    for name in dict.fromkeys(entry.implementation for entry in entries):
        subject = label(OURS, "cpu" if part == CPU else setting.device) if name == OURS else name
        run.note(part, subject, *problems.get(name, passed))
