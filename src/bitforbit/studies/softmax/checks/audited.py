"""Runs the audit on `rms_softmax`: the variants, ours, and those of PyTorch and NumPy."""

import functools

import numpy as np

from bitforbit import audit
from bitforbit.audit.harness.candidate_run import NO_TIME
from bitforbit.core.progress import Progress
from bitforbit.studies.harness.study import source_files
from bitforbit.studies.softmax import implementations, workloads
from bitforbit.studies.softmax.results import INDUCTOR, Finding
from bitforbit.studies.softmax.workloads import TIMEOUT_S, Setting

# Timing and tracing are the study's own parts.
_CHECKS = (
    "vacuity", "precision", "inputs", "outputs", "addresses", "poison", "streams", "signs and scales",
    "calls", "batches", "compiler",
)  # fmt: skip


def _reference(x: np.ndarray) -> np.ndarray:
    return workloads.expected(x).astype(x.dtype)


def _inputs(shape: workloads.Shape, rng: np.random.Generator) -> tuple[np.ndarray]:
    return (workloads.Case("normal", *shape).drawn(rng),)


def candidate(name: str, device: str, arrays: str) -> audit.Candidate:
    setup = functools.partial(implementations.function, name, workloads.RMS, device)
    # Inductor would compile for every split. The benchmarks show whether its bits depend on the batch.
    return audit.Candidate(setup=setup, device=device, arrays=arrays, batched=[0] * (name != INDUCTOR))


def check(setting: Setting, candidates: dict[str, audit.Candidate], progress: Progress) -> audit.Report:
    return audit.check(
        _reference, candidates, functools.partial(_inputs, setting.sizes.audited),
        audit.Close(rtol=workloads.RELATIVE, atol=workloads.ABSOLUTE), only=_CHECKS, seed=setting.seed,
        timeout_s=TIMEOUT_S, time_s=TIMEOUT_S, files=source_files("softmax"), progress=progress,
    )  # fmt: skip


def finding(report: audit.Report, result: audit.Result) -> Finding:
    if result.findings:
        return "fail", result.findings[0]
    doubts = [f"{name}: {v.summary}" for name, v in report.verdicts.items() if v.status != "pass"]
    doubts += result.doubts + [f"{name}: {v.summary}" for name, v in result.verdicts.items() if v == NO_TIME]
    passed = [name for name, verdict in result.verdicts.items() if verdict.status == "pass"]
    return ("inconclusive", doubts[0]) if doubts else ("pass", f"Passed {', '.join(passed)}.")
