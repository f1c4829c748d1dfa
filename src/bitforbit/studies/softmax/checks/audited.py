"""Every variant, ours and the rivals through the audit, on the study's operator."""

import functools

import numpy as np

from bitforbit import audit
from bitforbit.audit.harness.candidate_run import NO_TIME
from bitforbit.core.progress import Progress
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.harness.isolation import TIMEOUT_S, Bench, Trouble
from bitforbit.studies.softmax import implementations as contenders
from bitforbit.studies.softmax import speed as racing
from bitforbit.studies.softmax import workloads as cases
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.checks.outputs import Setting
from bitforbit.studies.softmax.results import INDUCTOR, OURS, Finding, Run

NAME = "audit"
SEALED = ("softmax", "core", "studies/softmax")
# Timing and tracing are the study's own parts.
_CHECKS = (
    "vacuity", "precision", "inputs", "outputs", "addresses", "poison", "streams", "signs and scales",
    "calls", "batches", "compiler",
)  # fmt: skip


def _reference(x: np.ndarray) -> np.ndarray:
    return cases.expected(x).astype(x.dtype)


def _inputs(shape: cases.Shape, rng: np.random.Generator) -> tuple[np.ndarray]:
    return (cases.Case("normal", *shape).drawn(rng),)


def candidate(name: str, device: str, arrays: str) -> audit.Candidate:
    setup = functools.partial(contenders.function, name, cases.RMS, device)
    # Inductor would compile for every split. The races show whether its bits follow the batch.
    return audit.Candidate(setup=setup, device=device, arrays=arrays, batched=[0] * (name != INDUCTOR))


def _finding(report: audit.Report, result: audit.Result) -> Finding:
    if result.findings:
        return "fail", result.findings[0]
    doubts = [f"{name}: {each.summary}" for name, each in report.verdicts.items() if each.status != "pass"]
    doubts += result.doubts + [
        f"{name}: {each.summary}" for name, each in result.verdicts.items() if each == NO_TIME
    ]
    passed = [name for name, each in result.verdicts.items() if each.status == "pass"]
    return ("inconclusive", doubts[0]) if doubts else ("pass", f"Passed {', '.join(passed)}.")


def run(setting: Setting, bench: Bench, found: Run, progress: Progress) -> audit.Report:
    entered = {f"{name}, CPU": (name, "cpu") for name in (OURS, *racing.rivals(True, setting))}
    if (gpu := setting.device) != "cpu":
        entered |= {f"{name}, GPU": (name, gpu) for name in (OURS, *racing.rivals(False, setting))}
        entered |= {name: (name, gpu) for name in VARIANTS}
    candidates = {}
    for subject, (name, device) in entered.items():
        try:
            candidates[subject] = candidate(name, device, bench.ask(contenders.library, name, device))
        except Trouble as trouble:
            found.note(NAME, subject, *trouble.finding)
    report = audit.check(
        _reference, candidates, functools.partial(_inputs, setting.extent.audited),
        audit.Close(rtol=cases.RELATIVE, atol=cases.ABSOLUTE), only=_CHECKS, seed=setting.seed,
        timeout_s=TIMEOUT_S, time_s=TIMEOUT_S, files=keeping.source_files(*SEALED), progress=progress,
    )  # fmt: skip
    for subject, result in report.results.items():
        found.note(NAME, subject, *_finding(report, result))
    return report
