"""The tables of the softmax study."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple

from bitforbit.core import versions
from bitforbit.report import Block, Facts, Section, Table, Text
from bitforbit.studies.harness.report import Report, megabytes, non_empty, plain, table, text
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.softmax import models, plots, ratios
from bitforbit.studies.softmax.checks import required
from bitforbit.studies.softmax.ratios import fastest, ratio
from bitforbit.studies.softmax.results import COPY, Benchmark, Check, Entry, Run, Runs
from bitforbit.studies.softmax.workloads import CPU, ROUNDS, SPEED, SWEEP, TOKENS

_CLOCKS = {"GPU": "on the GPU", "CPU": "by the wall clock", "host": "on the host, without waiting"}
_MAX_NAMED = 3


def _named(names: Iterable[str], noun: str) -> str:
    names = list(dict.fromkeys(names))
    return "; ".join(names) if len(names) <= _MAX_NAMED else f"{len(names)} {noun}"


def _checks(checks: Sequence[Check]) -> Iterator[Table]:
    causes: dict[tuple[str, str], list[Check]] = {}  # Checks with one cause share a row.
    for check in sorted(checks, key=lambda check: check.status):
        if check.status not in ("pass", "reduced"):
            causes.setdefault((check.status, check.detail), []).append(check)
    yield table("What did not pass, the libraries' checks included", ({
        "Check": _named((check.name for check in group), "checks"),
        "Of": _named((check.subject for check in group), "subjects"), "Status": status, "Why": detail,
    } for (status, detail), group in causes.items()))  # fmt: skip
    groups = {name: [check for check in checks if check.name == name] for name in required.SUBJECTS}
    rows = ({"Check": name, **required.counts(group)} for name, group in {**groups, "all": checks}.items())
    yield table("Required checks", rows)


def _times(entry: Entry, benchmarks: Sequence[Benchmark]) -> dict[str, object]:
    timings = {b.workload.batch: timing for b in benchmarks if (timing := b.of(*entry))}
    checked = [] if entry.implementation == COPY else list(timings.values())
    over_ours = None if entry == Entry(OURS) else ratio(benchmarks, lambda b: b.of(*entry), fastest(OURS))
    return {
        "Implementation": str(entry), **{batch: timing.wall_s * 1e6 for batch, timing in timings.items()},
        "Its time over ours (99%)": text(over_ours),
        "Right": all(t.correct for t in checked) if checked else None,
        "Same bits in any batch": len({t.row_digest for t in checked}) == 1 if len(checked) > 1 else None,
    }  # fmt: skip


def _swept(benchmark: Benchmark) -> dict[str, object]:
    workload, ours = benchmark.workload, fastest(OURS)
    speedup, over_copy = ratio([benchmark], ratios.LIBRARIES, ours), ratio([benchmark], ours, fastest(COPY))
    return {
        "Type": workload.dtype, "Rows": workload.rows, "Columns": workload.columns,
        **{timing.implementation: timing.wall_s * 1e6 for timing in benchmark.timings},
        "Speed-up": speedup and speedup.value, "Ours over copy": over_copy and over_copy.value,
        "Right": (timing := ours(benchmark)) and timing.correct,
    }  # fmt: skip


def _tokens(benchmark: Benchmark) -> dict[str, object]:
    ours = fastest(OURS)
    return {
        "Work": str(benchmark.workload), **{t.implementation: t.wall_s * 1e6 for t in benchmark.timings},
        "Speed-up over the faster (99%)": text(ratio([benchmark], ratios.LIBRARIES, ours)),
        "Right": (timing := ours(benchmark)) and timing.correct,
    }  # fmt: skip


def _speed(study: Runs) -> Iterator[Block]:
    for part, clock in (ROUNDS, "GPU"), (SPEED, "GPU"), (SPEED, "host"), (CPU, "CPU"):
        for hardware, benchmarks in study.benchmarks(part, clock).items():
            for operator in dict.fromkeys(b.workload.operator for b in benchmarks):
                batches = [b for b in benchmarks if b.workload.operator == operator]
                entries = dict.fromkeys(timing.entry for b in batches for timing in b.timings)
                what = f"{operator} of {batches[0].workload.columns:,} columns: us a call {_CLOCKS[clock]}"
                yield table(f"{what}, {hardware}", (_times(entry, batches) for entry in entries))
                if part != ROUNDS and clock != "host":
                    yield plots.batches(hardware, batches)
    for hardware, benchmarks in study.benchmarks(SWEEP, "GPU").items():
        yield table(f"softmax at other sizes: us a call on the GPU, {hardware}", map(_swept, benchmarks))
        yield from plots.sweep(hardware, benchmarks)
    for clock in "GPU", "CPU":
        for hardware, benchmarks in study.benchmarks(TOKENS, clock).items():
            yield table(
                f"A language model's logits: us a call {_CLOCKS[clock]}, {hardware}", map(_tokens, benchmarks)
            )
    yield from models.tables(study)
    yield table("Our peak memory", ({
        "Call": peak.call, "On": run.hardware(peak.place), "Input MB": megabytes(peak.input_bytes),
        "MB beyond the result": megabytes(peak.extra_bytes),
    } for run in study.runs for peak in run.peaks))  # fmt: skip


def _gains(study: Runs) -> Iterator[Block]:
    for hardware, benchmarks in study.benchmarks(ROUNDS, "GPU").items():
        columns = {b.workload.batch: [b] for b in benchmarks} | {"All batches": benchmarks}
        rows = [
            {"Step": step, **{name: text(ratio(which, *picks)) for name, which in columns.items()}}
            for step, picks in ratios.GAINS.items()
        ]
        for kind, pick in ("persistent", ratios.PERSISTENT), ("other", ratios.OTHERS):
            best = {b.workload.batch: str(timing.entry) for b in benchmarks if (timing := pick(b))}
            rows.append({"Step": f"The best {kind} variant", **best})
        yield table(f"What each step gains, with its 99% interval, {hardware}", rows)
        yield plots.variants(hardware, benchmarks)


def _details(study: Runs, checks: Sequence[Check]) -> Iterator[Table]:
    errors: dict[str, list[tuple[float, ...]]] = {}
    for output in (output for run in study.runs for output in run.outputs):
        errors.setdefault(output.subject, []).append(astuple(output.errors))
    worst = [(subject, len(rows), *map(max, zip(*rows, strict=True))) for subject, rows in errors.items()]
    yield Table(["Of", "Outputs", "Element, of its bound", "Row L1", "Row sum"], worst, "Worst errors")
    traffic = list(dict.fromkeys(astuple(kernel) for run in study.runs for kernel in run.traffic))
    header = ["Kernel", "Tile", "sm", "LDG of 16 bytes", "STG of 16 bytes", "All LDG", "All STG"]
    yield Table(header, traffic, "Machine code. Narrow accesses serve ragged tiles and statistics.")
    ran = [astuple(check) for check in checks if check.status != "not run"]
    yield Table(["Check", "Of", "Status", "Found"], ran, "What ran")


def _facts(run: Run) -> Facts:
    return Facts({
        "run": f"{run.id}, started {run.started}, {'in full' if run.full else 'reduced'}",
        "machine": f"{run.machine}: {run.threads} threads of {run.cpu}, {run.gpu or 'no GPU'}",
        "software": versions.in_words(run.versions), "sources": run.sources,
        "inputs": f"synthetic; seed {run.seed}",
        "took": ", ".join(f"{part} {seconds:.3g} s" for part, seconds in run.seconds.items()),
        **{f"skipped {name}": reason for name, reason in run.skipped.items()},
    })  # fmt: skip


def answers(study: Runs) -> dict[str, str]:
    """The answer to the study's question, by hardware."""
    timed = {hardware: ratios.answer(found) for hardware, found in study.benchmarks(ROUNDS, "GPU").items()}
    untimed = [run.gpu for run in study.runs if run.gpu] or ["no GPU"]
    return timed or dict.fromkeys(untimed, "Not known: the variants were not timed.")


def report(study: Runs) -> Report:
    checks, answered = required.statuses(study), answers(study)
    failures, passed, counts = required.failures(checks), required.all_passed(checks), required.counts(checks)
    summary = {
        "ok": not failures, "failures": failures, "required_checks_passed": passed, "counts": counts,
        "persistence": answered, "runs": plain(study.runs),
        "checks": [plain(check) | {"required": required.is_required(check)} for check in checks],
    }  # fmt: skip
    question = "Does one persistent kernel still pay?"
    verdicts = [Text(f"{question} {hardware}: {answer}") for hardware, answer in answered.items()]
    sections = [
        Section("Runs", [*map(_facts, study.runs)]),
        Section("Speed and memory", non_empty(_speed(study))),
        Section("Persistence", [*_gains(study), *verdicts]),
        Section("Checks", [*non_empty(_checks(checks)), Facts({"required_checks_passed": passed})]),
    ]
    details = Section("Details", non_empty(_details(study, checks)))
    headline = {"all checks passed": passed, **counts}
    return Report("softmax", summary, sections, study.audits, [details], headline)
