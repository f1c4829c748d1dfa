"""One thorough audit of all the programs, on small arrays: every device must give the interpreter's bits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bitforbit import audit
from bitforbit.studies.fuse.workloads import ISONEUTRAL, SEAWATER, SHALLOW_WATER, STENCIL, Workload
from bitforbit.studies.harness.study import OURS, Study, label

# No length is a whole number of vectors, and the arrays are large enough for a second thread.
WORKLOADS = (
    Workload(ISONEUTRAL, (41, 37, 19), "stratified"), Workload(SHALLOW_WATER, (501, 463)),
    Workload(STENCIL, (701, 563)), Workload(SEAWATER, (140_001,)),
)  # fmt: skip
_CHECKS = ("values", "outputs", "addresses", "poison", "streams", "calls", "processes")


def _inputs(workloads: Sequence[Workload], rng: np.random.Generator) -> list[tuple[Any, ...]]:
    return [workload.arguments(rng) for workload in workloads]


def _all_programs(workloads: Sequence[Workload], threads: int | None, reference: bool) -> Callable[..., Any]:
    from bitforbit import fuse

    fused = [fuse.jit(workload.program.function, threads=threads) for workload in workloads]
    functions = [function.reference if reference else function for function in fused]
    return lambda *arguments: [function(*args) for function, args in zip(functions, arguments, strict=True)]


def bits(study: Study) -> None:
    def candidate(device: str, threads: int | None = None, reference: bool = False) -> audit.Candidate:
        setup = partial(_all_programs, WORKLOADS, threads, reference)
        return audit.Candidate(setup=setup, device=device, in_place=range(len(WORKLOADS)))

    candidates = {label(OURS, device): candidate(device) for device in study.devices}
    if "cpu" in study.devices:
        candidates[f"{label(OURS, 'cpu')}, one thread"] = candidate("cpu", 1)
    study.audit_bits(candidate("cpu", reference=True), candidates, partial(_inputs, WORKLOADS), _CHECKS)
