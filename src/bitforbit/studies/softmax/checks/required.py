"""The checks that the study requires, and the status of each over all its runs."""

from collections import Counter
from collections.abc import Iterable
from typing import get_args

from bitforbit.studies.softmax.baselines.variants import FAMILIES, VARIANTS
from bitforbit.studies.softmax.checks import sanitizers
from bitforbit.studies.softmax.checks.outputs import GPU_SUBJECTS
from bitforbit.studies.softmax.results import OURS_ON_CPU, OURS_ON_GPU, Check, Finding, Runs, Status
from bitforbit.studies.softmax.workloads import ROUNDS, TILES

OUTPUTS, INTERMEDIATES, GROUPS, TRACES = "outputs", "intermediates", "bitwise groups", "traces"
STRESS, KERNELS, TRAFFIC, AUDIT = "stress replays", "kernel counts", "loads and stores", "audit"
SECOND_GPU, SAME_BITS, ONE_SOURCE = "second GPU", "our bits in every run", "one source"
_WHOLE = "the study"

SUBJECTS = {
    OUTPUTS: (*GPU_SUBJECTS, OURS_ON_CPU),
    INTERMEDIATES: tuple(VARIANTS),
    GROUPS: (*(name for name, v in VARIANTS.items() if v.shares_order), OURS_ON_GPU),
    TRACES: tuple(VARIANTS),
    STRESS: (*(variant.name for variant in FAMILIES), OURS_ON_GPU),
    **dict.fromkeys((*sanitizers.TOOLS, KERNELS), GPU_SUBJECTS),
    TRAFFIC: tuple(f"tiles of {tile:,}" for tile in TILES),
    AUDIT: (*GPU_SUBJECTS, OURS_ON_CPU),
    ROUNDS: GPU_SUBJECTS,
    **dict.fromkeys((SECOND_GPU, SAME_BITS, ONE_SOURCE), (_WHOLE,)),
}
STATUSES: tuple[Status, ...] = get_args(Status)
_PRECEDENCE = ("fail", "pass", "reduced", "inconclusive", "not run")  # Among runs, the first of these wins.


def _second_gpu(study: Runs) -> Finding:
    def machines(*wanted: Status) -> int:
        """How many machines timed every subject, with one of these statuses."""
        timed: dict[str, set[str]] = {run.machine: set() for run in study.runs}
        for run in study.runs:
            timed[run.machine] |= {c.subject for c in run.checks if c.name == ROUNDS and c.status in wanted}
        return sum(subjects >= set(GPU_SUBJECTS) for subjects in timed.values())

    if (count := machines("pass", "reduced")) < 2:
        return "not run", f"All rounds ran on {count} of 2 GPUs. Use --merge to add a study from another."
    return "pass" if machines("pass") > 1 else "reduced", f"All rounds ran on {count} GPUs."


def _same_bits(study: Runs) -> Finding:
    seen: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for run in study.runs:
        for out in run.outputs:
            if out.subject in (OURS_ON_CPU, OURS_ON_GPU):
                seen.setdefault((out.case, out.input_digest), {})[run.id, out.subject] = out.digest
    if differing := [case for (case, _), digests in seen.items() if len(set(digests.values())) > 1]:
        return "fail", f"On {differing[0]}, our bits differ between devices or runs."
    if not (compared := sum(len(digests) > 1 for digests in seen.values())):
        return "not run", "No input ran on two devices or two runs."
    return "pass", f"The same on each of {compared} inputs that ran on two devices or two runs."


def _one_source(study: Runs) -> Finding:
    if (count := len({run.sources for run in study.runs})) > 1:
        return "inconclusive", f"The runs studied {count} versions of the code. Repeat the older ones."
    return "pass", "Every run studied the same code."


def statuses(study: Runs) -> list[Check]:
    """The status over all runs of every required check and subject, and then of any other checks."""
    no_gpu = not any(run.gpu for run in study.runs)
    latest = {}
    for name, subjects in SUBJECTS.items():
        for subject in subjects:
            reason = "There was no GPU." if no_gpu and subject in GPU_SUBJECTS else "It was not chosen."
            latest[name, subject] = Check(name, subject, "not run", reason)
    across = {SECOND_GPU: _second_gpu, SAME_BITS: _same_bits, ONE_SOURCE: _one_source}
    checks = [check for run in study.runs for check in run.checks if check.name not in across]
    checks += [Check(name, _WHOLE, *compare(study)) for name, compare in across.items()]
    for check in sorted(checks, key=lambda check: -_PRECEDENCE.index(check.status)):
        latest[check.name, check.subject] = check
    return list(latest.values())


def is_required(check: Check) -> bool:
    return check.subject in SUBJECTS.get(check.name, ())


def counts(checks: Iterable[Check]) -> dict[str, int]:
    found = Counter(check.status for check in checks if is_required(check))
    return {status: found[status] for status in STATUSES}


def all_passed(checks: Iterable[Check]) -> bool:
    return counts(checks)["pass"] == sum(map(len, SUBJECTS.values()))


def failures(checks: Iterable[Check]) -> list[str]:
    """The failures of our softmax and of the variants. Those of PyTorch and NumPy never count."""
    return [f"{c.name}, {c.subject}: {c.detail}" for c in checks if c.status == "fail" and c.is_ours]
