"""The two ways in: one audit, and one assertion."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bitforbit.audit.data.tolerances import Match
from bitforbit.audit.results.report import Report
from bitforbit.audit.session import Candidates, Implementation, OneCheck
from bitforbit.core.progress import Progress


def check(
    reference: Implementation,
    candidates: Candidates,
    inputs: Callable[..., Any],
    match: Match | str = "bits",
    *,
    timeout_s: float = 60,
    memory_bytes: float | None = None,
    time_s: float = 30,
    seed: int = 0,
    size: int | None = None,
    steps: int | None = None,
    oracle: Implementation | None = None,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    large: bool | int = False,
    sanitize: bool | str | Iterable[str] = False,
    machine_code: bool = False,
    keep_outputs: bool = False,
    files: Iterable[str | Path] = (),
    progress: Progress | None = None,
) -> Report:
    """Judge candidates against a reference, each in worker processes of its own.

    `inputs` takes a NumPy generator, and perhaps a size, and returns the arguments. `timeout_s` limits one
    call and `memory_bytes` one worker; going over is a finding. `time_s` is about how long one candidate may
    take, and checks that do not fit are not run. A reference that fails or is not repeatable is an `Error`.
    """
    with OneCheck(
        reference, candidates, timeout_s=timeout_s, memory_bytes=memory_bytes, files=files, progress=progress
    ) as session:
        return session.check(
            inputs, match, time_s=time_s, seed=seed, size=size, steps=steps, oracle=oracle,
            only=only, skip=skip, large=large, sanitize=sanitize, machine_code=machine_code,
            keep_outputs=keep_outputs,
        )  # fmt: skip


def assert_ok(
    reference: Implementation,
    candidates: Candidates,
    inputs: Callable[..., Any],
    match: Match | str = "bits",
    **options: Any,
) -> Report:
    """`check`, for a test: raises AssertionError with the findings."""
    __tracebackhide__ = True
    if not (report := check(reference, candidates, inputs, match, **options)).ok:
        raise AssertionError(repr(report))
    return report
