"""Runs NPBench kernel by kernel. Each implementation has a worker, and ours a new one with an empty cache."""

import contextlib
import importlib.util
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import psutil

from bitforbit.studies.fuse.npbench import worker
from bitforbit.studies.fuse.npbench.results import KernelRuns, KernelTiming
from bitforbit.studies.fuse.npbench.suite import Kernel
from bitforbit.studies.fuse.pausing import paused
from bitforbit.studies.fuse.workloads import NUMBA, NUMPY, XLA
from bitforbit.studies.harness.isolation import JobError, Process, Unavailable
from bitforbit.studies.harness.study import OURS, Study, label
from bitforbit.studies.harness.timing import rounds

LIMIT_S = 120  # of one call, with its compiling
_ROUNDS = 5
# How the names of NPBench's files end. Numba's last two are parallel.
_VERSIONS = {OURS: ("numpy",), NUMBA: ("numba_n", "numba_np", "numba_npr"), XLA: ("jax", "jax_lib")}

_Workers = Mapping[str, Process]  # by implementation


def compared(study: Study, kernels: Sequence[Kernel], wanted: Sequence[str]) -> Iterator[KernelRuns]:
    """Each kernel's runs on each device, beside NumPy and those of the `wanted` baselines."""
    names = [name for name in (NUMBA, XLA) if name in wanted]
    if XLA in names and not importlib.util.find_spec("jax"):
        names.remove(XLA)
        study.skipped[f"{XLA}, on NPBench"] = "jax is not installed. Run: pip install jax"
    with contextlib.ExitStack() as stack:
        case = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bitforbit-")), "case")
        numpy = stack.enter_context(Process(LIMIT_S))
        # The CPU always runs ours, since a GPU must have its bits.
        baselines = {
            device: {
                name: stack.enter_context(Process(LIMIT_S))
                for name in names
                if device in study.devices and (name == XLA or device == "cpu")
            }
            for device in ("cpu", *study.devices)
        }
        for kernel in kernels:
            study.announce(title := f"NPBench's {kernel.name}")
            try:
                defined = numpy.run(worker.define, kernel, case, study.seed)
            except JobError as error:
                study.skipped[title] = f"it does not run in NumPy. {error}"
                continue
            on_cpu = None
            for device, workers in baselines.items():
                with (
                    tempfile.TemporaryDirectory(prefix="bitforbit-") as cache,
                    Process(
                        LIMIT_S, environment={"BITFORBIT_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
                    ) as ours,
                ):
                    comparison = _Comparison(study, kernel, device, case, {OURS: ours, **workers})
                    if device == "cpu":
                        comparison.add(NUMPY, numpy, defined)
                    runs = comparison.timed(on_cpu)
                on_cpu = runs.timings.get(OURS)
                yield runs


class _Comparison:
    """One kernel on one device: checked as it is made, then timed."""

    def __init__(self, study: Study, kernel: Kernel, device: str, case: Path, workers: _Workers) -> None:
        self._study, self._kernel, self._device = study, kernel, device
        self._right: dict[str, tuple[Process, psutil.Process, worker.FirstCall]] = {}
        self._problems: dict[str, str] = {}
        for name, process in workers.items():
            versions = _VERSIONS[name][: 1 if name == NUMBA and study.threads == 1 else None]
            self._choose(name, process, case, [*filter(kernel.has, versions)])

    def _choose(self, name: str, process: Process, case: Path, versions: list[str]) -> None:
        """Keep the fastest of an implementation's versions that are right."""
        start = partial(process.run, worker.first_call, self._kernel, case, name, self._device)
        right, problem, wrong, last = (
            dict[worker.FirstCall, float](),
            "NPBench has no such version",
            False,
            None,
        )
        for version in versions:
            try:
                if (last := start(version)).agrees:
                    right[last] = process.run(worker.seconds, version) if len(versions) > 1 else 0
                else:
                    problem, wrong = f"its result is off by {last.error:.1e} of NumPy's.", True
            except JobError as error:
                problem, wrong, last = str(error), not isinstance(error, Unavailable), None
        if not right:
            self._stop(name, problem, wrong)
            return
        best = min(right, key=right.__getitem__)
        try:
            if best is not last:  # A failure since then has restarted the worker.
                start(best.version)
            self.add(name, process, best)
        except JobError as error:
            self._stop(name, str(error), True)

    def add(self, name: str, process: Process, first: worker.FirstCall) -> None:
        self._right[name] = process, psutil.Process(process.run(os.getpid)), first

    def _stop(self, name: str, problem: str, wrong: bool) -> None:
        self._right.pop(name, None)
        self._problems[name] = problem
        if wrong and name == OURS:
            self._fail(problem)

    def _fail(self, problem: str) -> None:
        self._study.fail(f"NPBench's {self._kernel.name}", f"{label(OURS, self._device)}, {problem}")

    def _sample(self, name: str) -> float:
        if name in self._right:
            process, _, first = self._right[name]
            with paused([other for each, (_, other, _) in self._right.items() if each != name]):
                try:
                    return process.run(worker.seconds, first.version)
                except JobError as error:
                    self._stop(name, str(error), True)
        return math.inf

    def timed(self, on_cpu: KernelTiming | None) -> KernelRuns:
        samples_s = rounds(self._sample, list(self._right), _ROUNDS, self._study.seed)
        timings = {
            name: KernelTiming(name, samples_s[name], first.version, first.seconds, first.error, first.digest)
            for name, (*_, first) in self._right.items()
        }
        cpu_bits = timings[OURS].digest == on_cpu.digest if on_cpu and OURS in timings else None
        if cpu_bits is False:
            self._fail("its bits are not the CPU's.")
        return KernelRuns(self._kernel.name, self._device, timings, self._problems, cpu_bits)
