"""One thorough audit of all the programs, on small arrays: every device must give the interpreter's bits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bitforbit import audit
from bitforbit.studies.fuse import speed as racing
from bitforbit.studies.fuse.results import Findings
from bitforbit.studies.fuse.workloads import ISONEUTRAL, OURS, SEAWATER, SHALLOW_WATER, STENCIL, Work
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.harness.study import label

TITLE = "The interpreter's bits"
# No length is a whole number of vectors, and the arrays are large enough for a second thread.
WORKS = (
    Work(ISONEUTRAL, (41, 37, 19), "stratified"),
    Work(SHALLOW_WATER, (501, 463)),
    Work(STENCIL, (701, 563)),
    Work(SEAWATER, (140_001,)),
)
_CHECKS = ("vacuity", "outputs", "addresses", "poison", "streams", "calls", "processes")


def _inputs(works: Sequence[Work], rng: np.random.Generator) -> list[tuple[Any, ...]]:
    return [each.arguments(rng) for each in works]


def _all_programs(works: Sequence[Work], threads: int | None, interpreted: bool) -> Callable[..., Any]:
    from bitforbit import fuse

    fused = [fuse.jit(each.program.function, threads=threads) for each in works]
    functions = [each.reference if interpreted else each for each in fused]
    return lambda *arguments: [function(*own) for function, own in zip(functions, arguments, strict=True)]


def run(found: Findings) -> None:
    def candidate(device: str, threads: int | None = None, interpreted: bool = False) -> audit.Candidate:
        setup = partial(_all_programs, WORKS, threads, interpreted)
        return audit.Candidate(setup=setup, device=device, in_place=range(len(WORKS)))

    candidates = {label(OURS, each): candidate(each) for each in found.devices}
    if "cpu" in found.devices:
        candidates[f"{label(OURS, 'cpu')}, one thread"] = candidate("cpu", 1)
    report = found.reports[TITLE] = audit.check(
        candidate("cpu", interpreted=True), candidates, partial(_inputs, WORKS),
        only=_CHECKS, seed=found.seed, time_s=racing.TIMEOUT_S, timeout_s=racing.TIMEOUT_S,
        files=keeping.source_files(*racing.SEALED),
    )  # fmt: skip
    found.failures += [f"{TITLE}: {line}" for line in report.findings]
    found.sameness = {
        who: {check: result.verdicts[check].status for check in ("values", *_CHECKS[1:])}
        for who, result in report.results.items()
    }
