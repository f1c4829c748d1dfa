"""Which races each part has, and who is left to run them."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from bitforbit.core import pool
from bitforbit.studies.harness.isolation import Bench, Trouble
from bitforbit.studies.softmax import samplers as timing
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.checks.outputs import Setting
from bitforbit.studies.softmax.results import (
    COPY,
    INDUCTOR,
    NUMPY,
    OURS,
    OURS_ON_CPU,
    OURS_ON_GPU,
    PYTORCH,
    Entry,
    Finding,
    Race,
    Run,
    Work,
)
from bitforbit.studies.softmax.workloads import PLAIN, RMS

ROUNDS, SPEED, SWEEP, CPU = "rounds", "speed", "sweep", "cpu"
SWEPT_TYPES = ("float32", "bfloat16")
_MAX_FAILURES = 2  # Each costs a new worker.
_MAX_COMPILERS, _WORKS_EACH = 12, 3
_SHARED_ELEMENTS = 1 << 27  # Larger inputs would not fit on the GPU side by side.


def works(part: str, setting: Setting) -> list[Work]:
    extent = setting.extent
    if part == SWEEP:
        shapes = [(rows, columns) for rows in extent.swept_rows for columns in extent.swept_columns]
        return [Work("GPU", PLAIN, *shape, dtype) for shape in shapes for dtype in SWEPT_TYPES]
    if part == CPU:
        operators = (PLAIN, RMS) if setting.device == "cpu" else (PLAIN,)
        return [Work("CPU", each, rows, extent.columns) for each in operators for rows in extent.rows]
    found = [Work("GPU", RMS if part == ROUNDS else PLAIN, rows, extent.columns) for rows in extent.rows]
    return found if part == ROUNDS else [*found, Work("host", PLAIN, 1, extent.columns)]


def rivals(on_cpu: bool, setting: Setting) -> list[str]:
    """Beside a GPU, the CPU's slow compiles are left out."""
    if on_cpu and setting.device != "cpu":
        return [PYTORCH]
    return [PYTORCH, *[INDUCTOR] * setting.extent.inductor, *[NUMPY] * on_cpu]


def _entries(part: str, setting: Setting) -> list[Entry]:
    variants = [Entry(name, tile) for name in VARIANTS for tile in setting.extent.tiles]
    return [*map(Entry, (OURS, *rivals(part == CPU, setting), COPY)), *variants * (part == ROUNDS)]


def _compile_ahead(setting: Setting, wanted: Sequence[Work]) -> None:
    """Side by side. What fails here is met again in its race, and reported there."""
    count = min(_MAX_COMPILERS, pool.thread_count() - 1, len(wanted) // _WORKS_EACH)
    if count < 3:
        return
    large = [each for each in wanted if each.rows * each.columns > _SHARED_ELEMENTS]
    small = [each for each in wanted if each not in large]

    def share(own: Sequence[Work]) -> None:
        with Bench(settings={"TORCHINDUCTOR_COMPILE_THREADS": "1"}) as bench, contextlib.suppress(Trouble):
            for work in own:
                bench.ask(timing.compile_ahead, setting, work)

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(share, [large, *(small[i :: count - 1] for i in range(count - 1))]))


def run(part: str, setting: Setting, bench: Bench, found: Run) -> Iterator[str]:
    """Yields the name of each race before it starts."""
    wanted, entries = works(part, setting), _entries(part, setting)
    troubles: dict[str, Finding] = {}
    failures: Counter[str] = Counter()

    def note(name: str, work: Work, finding: Finding) -> None:
        if name not in troubles or troubles[name][0] != "fail":
            troubles[name] = finding[0], f"On {work}: {finding[1]}"

    if part == SWEEP and setting.extent.inductor:
        yield "Compiling"
        _compile_ahead(setting, wanted)
    for work in wanted:
        yield f"Timing {work}"
        ready = []
        for entry in (each for each in entries if failures[each.contender] < _MAX_FAILURES):
            try:
                bench.ask(timing.enter, setting, work, entry)
                ready.append(entry)
            except Trouble as trouble:
                note(entry.contender, work, trouble.finding)
                failures[entry.contender] += trouble.finding[0] == "fail"
        try:
            laps = bench.ask(timing.rounds, setting, work, ready) if ready else ()
        except Trouble as trouble:
            laps = ()
            for entry in ready:
                note(entry.contender, work, ("inconclusive", f"The race broke off. {trouble}"))
        found.races += [Race(part, work, laps)] * bool(laps)
        for lap in laps:
            if not lap.right:
                note(lap.contender, work, ("fail", "The timed result is beyond the bounds."))

    passed: Finding = "pass", f"Right, and timed in {setting.extent.rounds} rounds on {len(wanted)} inputs."
    for name in dict.fromkeys(each.contender for each in entries):
        subject = (OURS_ON_CPU if part == CPU else OURS_ON_GPU) if name == OURS else name
        found.note(part, subject, *troubles.get(name, passed))
