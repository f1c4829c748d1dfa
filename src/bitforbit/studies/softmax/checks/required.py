"""The checks that the study requires, and where each stands over all its runs."""

from collections import Counter
from collections.abc import Iterable
from typing import get_args

from bitforbit.studies.softmax import speed as racing
from bitforbit.studies.softmax.baselines.variants import FAMILIES, TILES, VARIANTS
from bitforbit.studies.softmax.checks import audited as auditing
from bitforbit.studies.softmax.checks import sanitizers as sanitizing
from bitforbit.studies.softmax.checks.outputs import GPU_SUBJECTS
from bitforbit.studies.softmax.results import OURS_ON_CPU, OURS_ON_GPU, Check, Finding, Status, Study

OUTPUTS, INTERMEDIATES, GROUPS, TRACES = "outputs", "intermediates", "bitwise groups", "traces"
STRESS, KERNELS, TRAFFIC = "stress replays", "kernel counts", "loads and stores"
SECOND_GPU, SAME_BITS, ONE_SOURCE = "second GPU", "our bits in every run", "one source"
_WHOLE = "the study"

SUBJECTS = {
    OUTPUTS: (*GPU_SUBJECTS, OURS_ON_CPU),
    INTERMEDIATES: tuple(VARIANTS),
    GROUPS: (*(name for name, each in VARIANTS.items() if each.shares_order), OURS_ON_GPU),
    TRACES: tuple(VARIANTS),
    STRESS: (*(each.name for each in FAMILIES), OURS_ON_GPU),
    **dict.fromkeys((*sanitizing.TOOLS, KERNELS), GPU_SUBJECTS),
    TRAFFIC: tuple(f"tiles of {tile:,}" for tile in TILES),
    auditing.NAME: (*GPU_SUBJECTS, OURS_ON_CPU),
    racing.ROUNDS: GPU_SUBJECTS,
    **dict.fromkeys((SECOND_GPU, SAME_BITS, ONE_SOURCE), (_WHOLE,)),
}
STATUSES: tuple[Status, ...] = get_args(Status)
_PRECEDENCE = ("fail", "pass", "reduced", "inconclusive", "not run")  # No other run makes up for a failure.


def _second_gpu(study: Study) -> Finding:
    def machines(*statuses: Status) -> int:
        timed = {
            (run.machine, each.subject)
            for run in study.runs
            for each in run.checks
            if each.name == racing.ROUNDS and each.subject in GPU_SUBJECTS and each.status in statuses
        }
        return list(Counter(machine for machine, _ in timed).values()).count(len(GPU_SUBJECTS))

    if (count := machines("pass", "reduced")) < 2:
        return "not run", f"All rounds ran on {count} of 2 GPU allocations. Merge the study of another."
    return "pass" if machines("pass") > 1 else "reduced", f"All rounds ran on {count} GPU allocations."


def _same_bits(study: Study) -> Finding:
    seen: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for run in study.runs:
        for each in run.outputs:
            if each.subject in (OURS_ON_CPU, OURS_ON_GPU):
                seen.setdefault((each.case, each.input_digest), {})[run.id, each.subject] = each.digest
    if odd := [case for (case, _), digests in seen.items() if len(set(digests.values())) > 1]:
        return "fail", f"On {odd[0]}, our bits differ between devices or runs."
    if not (compared := sum(len(each) > 1 for each in seen.values())):
        return "not run", "No input met two devices or two runs."
    return "pass", f"The same on each of {compared} inputs that met two devices or two runs."


def _one_source(study: Study) -> Finding:
    if (count := len({run.sources for run in study.runs})) > 1:
        return "inconclusive", f"The runs studied {count} versions of the code. Repeat the older ones."
    return "pass", "Every run studied the same code."


def standing(study: Study) -> list[Check]:
    """One for each required check and subject, then whatever else was checked."""
    no_gpu = not any(run.gpu for run in study.runs)
    found = {
        (name, subject): Check(
            name, subject, "not run", "There was no GPU." if needs else "It was not chosen."
        )
        for name, subjects in SUBJECTS.items()
        for subject in subjects
        for needs in [no_gpu and subject in GPU_SUBJECTS]
    }
    across = {SECOND_GPU: _second_gpu, SAME_BITS: _same_bits, ONE_SOURCE: _one_source}
    checks = [each for run in study.runs for each in run.checks if each.name not in across]
    checks += [Check(name, _WHOLE, *judge(study)) for name, judge in across.items()]
    for each in sorted(checks, key=lambda each: -_PRECEDENCE.index(each.status)):
        found[each.name, each.subject] = each
    return list(found.values())


def is_required(check: Check) -> bool:
    return check.subject in SUBJECTS.get(check.name, ())


def counts(checks: Iterable[Check]) -> dict[str, int]:
    found = Counter(each.status for each in checks if is_required(each))
    return {status: found[status] for status in STATUSES}


def all_passed(checks: Iterable[Check]) -> bool:
    return counts(checks)["pass"] == sum(map(len, SUBJECTS.values()))


def failures(checks: Iterable[Check]) -> list[str]:
    """Of ours and the variants, and never a rival's."""
    return [
        f"{each.name}, {each.subject}: {each.detail}"
        for each in checks
        if each.status == "fail" and each.is_ours
    ]
