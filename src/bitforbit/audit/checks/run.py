"""One check from start to end: the reference, each candidate in turn, the seal and the ranks."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import replace

from bitforbit.audit.checks import correctness, device, divergence, precision
from bitforbit.audit.checks import timing as faster
from bitforbit.audit.checks.sequence import examine
from bitforbit.audit.data.frameworks import slow_libraries_of
from bitforbit.audit.data.trees import NotAValue
from bitforbit.audit.harness import worker_pool
from bitforbit.audit.harness.candidate_run import Subject
from bitforbit.audit.harness.expected import Answers
from bitforbit.audit.harness.process import Failure
from bitforbit.audit.harness.worker_pool import Crew
from bitforbit.audit.results import provenance
from bitforbit.audit.results.report import REFERENCE, Report, Result, Seal, Snapshot, Timing, Verdict
from bitforbit.audit.settings import CHECKS, Settings
from bitforbit.core import versions
from bitforbit.core.progress import Progress

_MAX_AHEAD = 6  # candidates whose workers start together
_NOT_CHOSEN = Verdict("not run", "It was not chosen.")


class Auditor:
    def __init__(
        self, reference: Crew, crews: dict[str, Crew], settings: Settings, progress: Progress, keep: bool
    ) -> None:
        self._reference, self._crews, self._settings = reference, crews, settings
        self._progress, self._keep, self._place = progress, keep, reference.place

    def _start(self, crews: Iterable[Crew]) -> None:
        checks = self._settings.checks if self._settings.time_s else frozenset()
        wanted = [(self._reference, number) for number in range(1 + bool(checks & {"processes", "timing"}))]
        wanted += [(each, number) for each in crews for number in range(1 + ("processes" in checks))]
        worker_pool.start(wanted, slow_libraries_of(self._settings.factory))

    def report(self) -> Report:
        settings, ledger, checks = self._settings, self._place.ledger, self._settings.checks
        started, clock = versions.now(), time.monotonic()
        home, environment = ledger.home, provenance.environment()
        commit = provenance.commit_at(home)
        ahead = len(self._crews) if self._keep else max(1, min((os.cpu_count() or 1) // 2 - 1, _MAX_AHEAD))
        crews = list(self._crews.values())
        self._progress("Starting workers", 0, 0)
        for each in self._reference, *crews:
            each.begin(settings.steps or 0)
        self._start(crews[:ahead])

        self._progress("Running the reference", 0, 0)
        answers = Answers(self._reference, settings)
        for each in crews:
            answers.require_arguments(each)
        with worker_pool.opening_devices(crews, answers.base):
            inputs_repeat = (
                not settings.time_s or answers.drawn_afresh(0).inputs.digest == answers.base.inputs.digest
            )
            verdicts = {"vacuity": correctness.vacuity(answers) if "vacuity" in checks else _NOT_CHOSEN}
            oracle = precision.oracle_answer(answers) if "precision" in checks and settings.time_s else ""
        steps = (
            divergence.reference_steps(answers, settings.steps)
            if settings.steps and "steps" in checks
            else []
        )

        subjects = {name: Subject(each, answers) for name, each in self._crews.items()}

        def announce() -> None:
            done = sum(len(each.verdicts) for each in subjects.values())
            self._progress("Auditing", done, len(crews) * len(CHECKS))

        for done, subject in enumerate(subjects.values()):
            self._start(crews[done : done + (1 if done % ahead else ahead)])
            examine(subject, oracle, steps, announce)
            self._place.store.sweep()
            if not self._keep:
                subject.crew.drop()

        answers.await_twin()
        later = answers.again()
        reference = self._reference_result(answers, list(subjects.values()))
        gpus = {f"cuda:{index}": card for each in subjects.values() for index, card in each.gpus.items()}
        files, files_now = ledger.hashes()
        before = Snapshot(
            files, answers.base.inputs.digest, reference.digest, commit, str(home), environment | gpus
        )
        after = Snapshot(
            files_now, *later, provenance.commit_at(home), str(home), provenance.environment() | gpus
        )
        seal = Seal(dict(ledger.code), before, after)
        verdicts["seal"] = provenance.verdict(seal, ledger, inputs_repeat)
        results = {
            name: self._result(name, each, reference, verdicts["vacuity"]) for name, each in subjects.items()
        }
        if all(each.status != "fail" for each in verdicts.values()):
            results = _ranked(results)
        given = answers.base.inputs.arrays
        described = tuple(
            f"{each.leaf.path}: {each.leaf.dtype} {each.leaf.shape}, {each.framework} on {each.device}"
            for each in given
        )
        wall_s = time.monotonic() - clock
        return Report(
            verdicts,
            str(settings.match),
            settings.seed,
            described,
            started,
            wall_s,
            reference,
            results,
            seal,
        )

    def _reference_result(self, answers: Answers, subjects: list[Subject]) -> Result:
        first, checks, base = answers.first, self._settings.checks, answers.base
        timing = next((each.reference_timing for each in subjects if each.reference_timing.wall_s), Timing())
        timing = replace(
            timing, setup_s=self._reference.setup_s, first_call_s=first.seconds, **vars(first.peaks)
        )
        trace, limit_s = None, 30 + 40 * self._place.limit_s(base.nbytes)
        if checks & {"graph", "device"} and self._reference[0].ask(limit_s, "gpus"):
            if "graph" in checks and self._settings.time_s and (other := answers.other):
                with contextlib.suppress(Failure, NotAValue):
                    found = self._reference[1].ask(limit_s, "probe", "graph_times", base, other)
                    if found and Subject(self._reference, answers).judge(other, found[0]).status != "fail":
                        timing = replace(timing, graph_s=found[1], cold_graph_s=found[2])
            with contextlib.suppress(Failure, NotAValue):
                trace = (
                    self._reference[0].ask(limit_s, "probe", "trace", base) if "device" in checks else None
                )
            self._reference.drop()
        output = self._place.store.copies(answers.expected) if self._settings.keep_outputs else None
        return Result({}, REFERENCE, answers.expected.digest, timing, trace=trace, output=output)

    def _result(self, name: str, subject: Subject, reference: Result, vacuity: Verdict) -> Result:
        verdicts, checks, graph_speedup = subject.verdicts, self._settings.checks, None
        if not subject.stopped:
            if "graph" in checks:
                verdicts["graph"], graph_speedup = faster.graph(subject, reference.timing.graph_s)
            if "budget" in checks:
                verdicts["budget"] = device.budget(subject)
        if vacuity.status == "fail" and (values := verdicts.get("values")) and values.status == "pass":
            verdicts["values"] = replace(
                values, status="inconclusive", summary=f"{values.summary} But the test is vacuous."
            )
        missing = Verdict("not run", subject.stopped or "It needs the check 'timing'.")
        ordered = {
            check: verdicts.get(check, missing if check in checks else _NOT_CHOSEN)
            for check in CHECKS
            if check != "vacuity"
        }
        return Result(
            ordered, name, subject.digest, subject.timing, subject.speedup, subject.cold_speedup,
            graph_speedup, subject.trace, output=subject.output,
        )  # fmt: skip


def _ranked(results: dict[str, Result]) -> dict[str, Result]:
    """One more than the number of those that are surely faster."""
    speedups = {name: each.speedup for name, each in results.items() if each.ok and each.speedup}
    ranks = {
        name: 1 + sum(other.low > own.high for other in speedups.values()) for name, own in speedups.items()
    }
    return {name: replace(each, rank=ranks.get(name)) for name, each in results.items()}
