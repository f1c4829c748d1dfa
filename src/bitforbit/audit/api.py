"""The audit's entry points: `check`, and `assert_ok` for tests."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitforbit.audit.data.tolerances import Match
from bitforbit.audit.harness.candidate_run import OUT_OF_TIME
from bitforbit.audit.results.report import Report
from bitforbit.audit.session import Candidates, Implementation, SingleUseSession
from bitforbit.audit.settings import GROUPS, one_or_many
from bitforbit.core.progress import Progress

_TIMED = (*GROUPS["faster"], "timed calls")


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
    size: int | Mapping[str, int] | None = None,
    shapes: Sequence[Any] | None = None,
    gradients: bool = False,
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
    """Audit candidates against a reference, each in its own worker processes.

    A candidate that crashes, hangs or exceeds a limit fails, and the others are still audited.

    Args:
        reference: The implementation that defines the right result: a callable or a `Candidate`.
        candidates: The implementations to audit, by name. A single one is named "candidate".
        inputs: A function that takes a NumPy generator and returns a tuple of arguments. A further
            parameter is a size if it has no default, or is named `size` or `n`, or `m`, `n` and `k`.
        match: When an element counts as right: "bits", `Bits`, `Ulps` or `Close`.
        timeout_s: The limit for one call or one set-up, in seconds.
        memory_bytes: The limit on one worker's host memory, not counting the audit's own copies. By default
            half of the free memory.
        time_s: Roughly how many seconds to spend on each candidate. Checks that do not fit are "not run" or
            "inconclusive".
        seed: The seed of the inputs and of the order of timed calls.
        size: The size passed to `inputs`, or several by name. By default each parameter's default; without
            one 4,099, or 67 for each of several.
        shapes: The sizes to try in place of awkward ones, each as a dict, a tuple or one value. The first is
            the usual size, which is timed.
        gradients: Require the gradient of every floating-point input, as if it had `requires_grad`.
        steps: Iterate the code for this many steps, at most 1,000,000, and compare every state.
        oracle: A more exact implementation, called on float64. By default the
            reference on wider inputs.
        only: The checks or groups to run, as one name or several. "timed calls" and "cache" bring "timing"
            with them.
        skip: The checks or groups to leave out.
        large: Also try a very large size: True for 2^31 + 4,099, or the size.
        sanitize: Run compute-sanitizer: True for "memcheck" and "racecheck", or tool names, which may also be
            "initcheck" and "synccheck".
        machine_code: Count the loads and stores of each kernel that is launched.
        keep_outputs: Keep the arrays of each first output in `Result.output`.
        files: Data files to hash for the provenance record, beyond those that are found automatically.
        progress: A function called with a stage's name, the work done and the total.

    Returns:
        The verdicts, times and provenance of the audit.

    Raises:
        Error: If an argument is invalid, or the reference fails or is not repeatable.

    Examples:
        >>> from bitforbit import audit
        >>> report = audit.check(
        ...     lambda x: 2 * x,
        ...     {"sum": lambda x: x + x, "square": lambda x: x * x},
        ...     inputs=lambda rng: (rng.standard_normal(1000),),
        ...     only="values",
        ... )
        >>> report["sum"].ok, report["square"].ok
        (True, False)
    """
    shared: dict[str, Any] = {"timeout_s": timeout_s, "memory_bytes": memory_bytes, "files": files}
    with SingleUseSession(reference, candidates, progress=progress, **shared) as session:
        return session.check(
            inputs, match, time_s=time_s, seed=seed, size=size, shapes=shapes, steps=steps,
            oracle=oracle, only=only, skip=skip, large=large, sanitize=sanitize, machine_code=machine_code,
            keep_outputs=keep_outputs, gradients=gradients,
        )  # fmt: skip


def _ran_out_of_time(report: Report) -> bool:
    return any(
        OUT_OF_TIME in verdict.summary
        for result in report.results.values()
        for side in (result, result.backward)
        for name, verdict in (side.verdicts.items() if side is not None else ())
        if name not in _TIMED
    )


def assert_ok(
    reference: Implementation,
    candidates: Candidates,
    inputs: Callable[..., Any],
    match: Match | str = "bits",
    **options: Any,
) -> Report:
    """Run `check` in a test, and raise if any check fails.

    A test shows no doubts, and should not pass because its machine is slow. So if time ran out for a check
    and you gave no `time_s`, the audit is repeated without timing and without a limit.

    Args:
        reference: The implementation that defines the right result.
        candidates: One implementation, or several by name.
        inputs: A function that takes a NumPy generator and returns a tuple of arguments.
        match: When an element counts as right: "bits", `Bits`, `Ulps` or `Close`.
        **options: The keyword arguments of `check`.

    Returns:
        The report, in which no check failed.

    Raises:
        AssertionError: If a check failed. The message lists the findings.
        Error: If an argument is invalid, or the reference fails or is not repeatable.

    Examples:
        >>> from bitforbit import audit
        >>> inputs = lambda rng: (rng.standard_normal(1000),)
        >>> audit.assert_ok(lambda x: 2 * x, lambda x: x + x, inputs, only="values").ok
        True
    """
    __tracebackhide__ = True
    latest = report = check(reference, candidates, inputs, match, **options)
    if report.ok and "time_s" not in options and _ran_out_of_time(report):
        patient: dict[str, Any] = {
            "skip": [*one_or_many(options.get("skip", ())), *_TIMED],
            "time_s": math.inf,
        }
        latest = check(reference, candidates, inputs, match, **options | patient)
    if not latest.ok:
        raise AssertionError(repr(latest))
    return report
