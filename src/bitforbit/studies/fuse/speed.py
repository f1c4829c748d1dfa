"""The programs beside their rivals: the audit judges a call of each, and the same workers are then timed.

The audit's own timing copies and hashes every call's arrays. At a gigabyte a call, it would get few rounds,
and each would start on an idle GPU.
"""

import contextlib
import functools
import importlib.util
import math
import os
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import psutil

from bitforbit import audit
from bitforbit.audit.checks import confidence
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.studies.fuse import implementations as contenders
from bitforbit.studies.fuse.results import Findings, Lap, Layout
from bitforbit.studies.fuse.workloads import OURS, RIVALS, Race, Work
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.harness.study import label

TIMEOUT_S = 900
SEALED = ("fuse", "core", "studies/fuse")
_MIN_ROUNDS, _MAX_ROUNDS = 8, 20  # Eight are the fewest that give a 99% interval.
_TURN_S = 0.03
_COPIES = 3  # of the arguments in each worker: the last call's, this call's, and a rival's temporaries


def _inputs(work: Work, rng: np.random.Generator) -> tuple[str, tuple[Any, ...]]:
    return work.title, work.arguments(rng)


def _process_id(_: contenders.Contender) -> int:
    return os.getpid()


@contextlib.contextmanager
def _paused(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """A library's threads spin for a while after a call, and would slow the next one's turn."""
    with contextlib.ExitStack() as undo:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.suspend()
                undo.callback(_resume, process)
        yield


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.resume()


class _Track:
    """One session's workers. Each is known by its label, and is a contender on a device."""

    def __init__(
        self, session: audit.Session, entries: Mapping[str, tuple[str, str]], found: Findings, time_s: float
    ) -> None:
        self._session, self._entries, self._found, self._time_s = session, dict(entries), found, time_s
        self._processes: dict[str, psutil.Process] = {}

    def _retire(self, who: str, work: Work, why: str) -> None:
        if self._entries.pop(who)[0] == OURS:
            self._found.failures.append(f"{work.title}: {who}, {why}")
        else:
            self._found.skipped[f"{who} from {work.title} on"] = why

    def _judged(self, work: Work) -> audit.Report:
        report = self._found.reports[work.title] = self._session.check(
            functools.partial(_inputs, work), work.program.match,
            names=list(self._entries), only=["vacuity", "compiler"], time_s=0, seed=self._found.seed,
        )  # fmt: skip
        self._found.failures += [
            f"{work.title}: {each.summary}" for each in report.verdicts.values() if each.status == "fail"
        ]
        for who, result in report.results.items():
            if result.verdicts["structure"].status != "pass" or result.verdicts["compiler"].status == "fail":
                self._retire(who, work, result.findings[0])
            elif self._entries[who][0] == OURS:
                self._found.failures += [f"{work.title}: {who}, {line}" for line in result.findings]
        self._processes = {who: psutil.Process(self._session.ask(who, _process_id)) for who in self._entries}
        return report

    def _turns(self, work: Work, calls: Mapping[str, int]) -> dict[str, float]:
        """Each one's seconds a call, while all the others are paused."""
        times_s = {}
        for who in filter(self._entries.__contains__, calls):
            with _paused([process for other, process in self._processes.items() if other != who]):
                try:
                    times_s[who] = self._session.ask(who, methodcaller("seconds_a_call", calls[who]))
                except Error as error:
                    self._retire(who, work, str(error))
        return times_s

    def _rounds(self, work: Work, device: str) -> dict[str, list[float]]:
        calls = {who: 1 for who, (_, its) in self._entries.items() if its == device}
        for _ in range(2):  # One call alone says little about a quick one.
            calls = {who: math.ceil(_TURN_S / seconds) for who, seconds in self._turns(work, calls).items()}
        order, until = random.Random(self._found.seed), time.monotonic() + self._time_s
        rounds: list[dict[str, float]] = []
        while len(rounds) < (_MAX_ROUNDS if time.monotonic() < until else _MIN_ROUNDS):
            rounds.append(self._turns(work, dict(order.sample(list(calls.items()), len(calls)))))
        return {who: [each[who] for each in rounds] for who in calls if who in self._entries}

    def run(self, work: Work) -> None:
        if not self._entries:
            return
        report = self._judged(work)
        for device in self._found.devices:
            times_s = self._rounds(work, device)
            if ours := times_s.get(label(OURS, device)):
                figures = self._session.ask(label(OURS, device), contenders.Contender.layout)
                self._found.layouts.append(Layout(work.title, device, *figures))
            for who, own in times_s.items():
                lead = confidence.paired([own], [ours])[0] if ours and own is not ours else None
                self._found.laps.append(_lap(work, *self._entries[who], report, own, lead))


def _lap(
    work: Work, name: str, device: str, report: audit.Report, times_s: list[float], lead: audit.Speedup | None
) -> Lap:
    result = report[label(name, device)]
    values, timing = result.verdicts["values"], result.timing
    return Lap(
        work=work.title,
        contender=name,
        device=device,
        wall_s=statistics.median(times_s),
        samples_s=tuple(times_s),
        our_lead=lead,
        agrees=values.status == "pass",
        same_bits=result.digest == report.reference.digest,
        max_error=max(
            (float(each["max_error"]) for each in values.evidence.get("differences", ())), default=0
        ),
        extra_bytes=timing.host_bytes if device == "cpu" else timing.device_bytes,
        digest=result.digest or "",
    )


def _fitting(works: Sequence[Work], workers: int, found: Findings) -> Iterator[Work]:
    """All workers live at once, and the audit limits only each one's own memory."""
    for work in works:
        needed, free = _COPIES * workers * work.nbytes, psutil.virtual_memory().available
        if needed <= free:
            yield work
        else:
            found.skipped[work.title] = (
                f"{workers} contenders need {needed / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB "
                "is free; name fewer rivals"
            )


def run(race: Race, rivals: Sequence[str], time_s: float, found: Findings, progress: Progress) -> None:
    entries = {}
    for device in found.devices:
        chosen = [name for name in RIVALS[device.partition(":")[0]] if name in race.rivals and name in rivals]
        for name in OURS, *chosen:
            if importlib.util.find_spec(package := contenders.library(name, device)):
                entries[label(name, device)] = name, device
            else:
                wanted = "jax" if package == "jax" else '"bitforbit[rivals]"'
                found.skipped[label(name, device)] = f"{package} is not installed. Run: pip install {wanted}"
    if not (works := tuple(_fitting(race.works, len(entries), found))):
        return
    candidates = {who: contenders.candidate(*each, works) for who, each in entries.items()}
    reference = functools.partial(contenders.in_numpy, works)
    files = keeping.source_files(*SEALED)
    with audit.Session(reference, candidates, timeout_s=TIMEOUT_S, files=files) as session:
        track = _Track(session, entries, found, time_s)
        for work in works:
            progress(f"Timing {work.title}", 0, 0)
            track.run(work)
            digests = {lap.digest for lap in found.laps if (lap.work, lap.contender) == (work.title, OURS)}
            if len(digests) > 1:
                found.failures.append(f"{work.title}: our CPU and GPU results have different bits.")
