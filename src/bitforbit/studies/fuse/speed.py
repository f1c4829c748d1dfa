"""Call times beside the baselines, and compile times.

The audit checks one call of each implementation, and its workers are then timed here. Its own timing copies
and hashes every call's arrays: at a gigabyte a call it would get few rounds, each starting on an idle GPU.
"""

import importlib.util
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import psutil

from bitforbit.audit import Session
from bitforbit.core import devices
from bitforbit.core.errors import Error, to_install
from bitforbit.studies.fuse import implementations
from bitforbit.studies.fuse.pausing import paused
from bitforbit.studies.fuse.programs import isoneutral, passes
from bitforbit.studies.fuse.results import Compilation, FuseStudy, Layout, ProgramTiming
from bitforbit.studies.fuse.workloads import BASELINES, EAGER, NUMPY, Shape, Workload
from bitforbit.studies.harness.isolation import isolated
from bitforbit.studies.harness.study import OURS, TIMEOUT_S, label, source_files
from bitforbit.studies.harness.timing import rounds, speedup, timed

_ROUNDS, _SAMPLE_S = 20, 0.03
_COPIES = 3  # of the arguments in each worker: the last call's, this call's, and a baseline's temporaries

_Running = dict[str, tuple[str, str]]  # each worker's implementation and device, by its label


def _inputs(workload: Workload, rng: np.random.Generator) -> tuple[str, tuple[Any, ...]]:
    return workload.title, workload.arguments(rng)


class _Comparison:
    """One workload in a session: checked as it is made, then timed on each device."""

    def __init__(self, study: FuseStudy, session: Session, running: _Running, workload: Workload) -> None:
        self._study, self._session, self._running, self._title = study, session, running, workload.title
        self._report = session.check(
            partial(_inputs, workload), workload.program.match,
            names=list(running), only=["vacuity", "compiler"], time_s=0, seed=study.seed,
        )  # fmt: skip
        study.keep(self._title, self._report)
        for worker, result in self._report.results.items():
            if result.verdicts["structure"].status != "pass" or result.verdicts["compiler"].status == "fail":
                self._stop(worker, result.findings[0])
            elif running[worker][0] == OURS:
                study.fail(self._title, *(f"{worker}, {line}" for line in result.findings))
        self._processes = {name: psutil.Process(session.ask(name, lambda _: os.getpid())) for name in running}

    def _stop(self, worker: str, reason: str) -> None:
        if self._running.pop(worker)[0] == OURS:
            self._study.fail(self._title, f"{worker}, {reason}")
        else:
            self._study.skipped[f"{worker} from {self._title} on"] = reason

    def _sample(self, calls: Mapping[str, int], worker: str) -> float:
        """A worker's seconds a call, while all the others are paused."""
        if worker in self._running:
            with paused([process for name, process in self._processes.items() if name != worker]):
                try:
                    return self._session.ask(worker, methodcaller("seconds_per_call", calls[worker]))
                except Error as error:
                    self._stop(worker, str(error))
        return math.inf

    def time_on(self, device: str) -> None:
        study, ours = self._study, label(OURS, device)
        calls = {worker: 1 for worker, (_, where) in self._running.items() if where == device}
        for _ in range(2):  # One call alone says little about a quick one.
            calls = {worker: math.ceil(_SAMPLE_S / self._sample(calls, worker)) for worker in calls}
        times_s = rounds(partial(self._sample, calls), [*calls], _ROUNDS, study.seed, study.sizes.budget_s)
        if ours in self._running:
            figures = self._session.ask(ours, methodcaller("layout"))
            study.layouts.append(Layout(self._title, device, *figures))
        for worker in filter(self._running.__contains__, times_s):
            result, compared = self._report[worker], worker != ours and ours in self._running
            values = result.verdicts["values"]
            errors = [float(difference["max_error"]) for difference in values.evidence.get("differences", ())]
            timing = ProgramTiming(
                self._running[worker][0], times_s[worker], self._title, device,
                speedup(times_s[worker], times_s[ours]) if compared else None,
                agrees=values.status == "pass", same_bits=result.digest == self._report.reference.digest,
                max_error=max(errors, default=0), digest=result.digest or "",
                extra_bytes=result.timing.host_bytes if device == "cpu" else result.timing.device_bytes,
            )  # fmt: skip
            study.timings.append(timing)


def _fitting(study: FuseStudy, part: str, workers: int) -> Iterator[Workload]:
    """All workers live at once, and the audit limits only each one's own memory."""
    for workload in study.sizes.workloads.get(part, ()):
        needed_gb = _COPIES * workers * workload.nbytes / 1e9
        free_gb = psutil.virtual_memory().available / 1e9
        if needed_gb <= free_gb:
            yield workload
        else:
            need = f"{workers} workers need {needed_gb:.3g} GB of memory, and {free_gb:.3g} GB is free"
            study.skipped[workload.title] = f"{need}; name fewer baselines with --rival"


def calls(part: str, study: FuseStudy) -> None:
    """Check and time a part's workloads. On tiny arrays, only the baselines that do not compile are run."""
    wanted = {OURS, *({NUMPY, EAGER} & {*study.baselines} if part == "calls" else study.baselines)}
    running = {}
    for device in study.devices:
        for name in filter(wanted.__contains__, (OURS, *BASELINES[device.partition(":")[0]])):
            if importlib.util.find_spec(package := implementations.library(name, device)):
                running[label(name, device)] = name, device
            else:
                remedy = "pip install jax" if package == "jax" else to_install("rivals")
                study.skipped[label(name, device)] = f"{package} is not installed. Run: {remedy}"
    if not (workloads := tuple(_fitting(study, part, len(running)))):
        return
    candidates = {worker: implementations.candidate(*where, workloads) for worker, where in running.items()}
    reference, files = partial(implementations.in_numpy, workloads), source_files(study.ENGINE)
    with Session(reference, candidates, timeout_s=TIMEOUT_S, files=files) as session:
        for workload in workloads:
            if not running:
                break
            study.announce(f"Timing {workload.title}")
            comparison, first = _Comparison(study, session, running, workload), len(study.timings)
            for device in study.devices:
                comparison.time_on(device)
            if len({timing.digest for timing in study.timings[first:] if timing.implementation == OURS}) > 1:
                study.fail(workload.title, "our CPU and GPU results have different bits.")


def from_empty_cache(measure: Callable[..., Compilation], device: str, *arguments: Any) -> Compilation:
    """Run in a new process. NVRTC and the driver keep a cache of their own, which is turned off."""
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as cache:
        environment = {"BITFORBIT_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
        return isolated(measure, device, *arguments, environment=environment)


def first_call(device: str, shape: Shape, count: int | None = None) -> Compilation:
    """From `fuse.jit` to the end of the first call: of isoneutral mixing itself, or of `count` passes."""
    from bitforbit import fuse

    importlib.import_module(f"bitforbit.fuse.runtime.{devices.resolve(device).kind}")  # These load compilers.
    host = isoneutral.stratified_inputs(np.random.default_rng(0), shape)
    ocean = implementations.uploaded(host, OURS, device)
    implementations.wait(None)
    fast, wrapping_s = timed(fuse.jit, passes.repeated(count) if count else isoneutral.mix)
    seconds = wrapping_s + timed(lambda: implementations.wait(fast(*ocean)))[1]
    distinct = {kernel.source: kernel.operations for kernel in fast.explain(*ocean).kernels}
    name = "passes" if count else "the whole function"
    return Compilation(name, count or 1, device, seconds, len(distinct), sum(distinct.values()))
