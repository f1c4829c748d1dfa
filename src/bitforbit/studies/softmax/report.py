"""The softmax study as tables, as JSON and as a page."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bitforbit.core import versions
from bitforbit.report import Facts, Page, Picture, Section, Table, Text
from bitforbit.studies import aims
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.softmax import plots, targets
from bitforbit.studies.softmax import ratios as leads
from bitforbit.studies.softmax import speed as racing
from bitforbit.studies.softmax import storage as reading
from bitforbit.studies.softmax.checks import required
from bitforbit.studies.softmax.results import COPY, INDUCTOR, OURS, PYTORCH, Check, Entry, Lap, Race, Study

QUESTION = "Does one persistent kernel still pay?"
_CLOCKS = {"GPU": "on the GPU", "CPU": "by the wall clock", "host": "on the host, without waiting"}
_MAX_NAMED = 3


def _us(lap: Lap | None) -> float | None:
    return leads.median_s(lap) * 1e6 if lap else None


def _counts(checks: Sequence[Check]) -> Table:
    rows = [
        (name, *required.counts(each for each in checks if each.name == name).values())
        for name in required.SUBJECTS
    ]
    rows.append(("all", *required.counts(checks).values()))
    return Table(["Check", *required.STATUSES], rows, "Required checks")


def _open(checks: Sequence[Check]) -> Table:
    """Those with one cause share a row."""
    causes: dict[tuple[str, str], list[Check]] = {}
    for each in checks:
        if each.status not in ("pass", "reduced"):
            causes.setdefault((each.status, each.detail), []).append(each)

    def named(names: list[str], noun: str) -> str:
        names = list(dict.fromkeys(names))
        return "; ".join(names) if len(names) <= _MAX_NAMED else f"{len(names)} {noun}"

    rows = [
        (
            named([each.name for each in own], "checks"),
            named([each.subject for each in own], "subjects"),
            *cause,
        )
        for cause, own in sorted(causes.items(), key=lambda each: each[0][0])
    ]
    return Table(["Check", "Of", "Status", "Why"], rows, "What did not pass, the rivals' checks included")


def _contender(entry: Entry, races: Sequence[Race]) -> Sequence[object]:
    laps = [race.lap(*entry) for race in races]
    lead = leads.ratio(races, lambda race: race.lap(*entry), leads.fastest([OURS]))
    judged = [each for each in laps if each and entry.contender != COPY]
    right = all(each.right for each in judged) if judged else None
    steady = len({each.row_digest for each in judged}) == 1 if len(judged) > 1 else None
    return str(entry), *map(_us, laps), str(lead) if lead and entry != Entry(OURS) else None, right, steady


def _times(hardware: str, races: Sequence[Race]) -> Iterator[Table]:
    """For each operator, a row a contender and a column a batch."""
    for operator in dict.fromkeys(each.work.operator for each in races):
        own = [each for each in races if each.work.operator == operator]
        rows = [
            _contender(each, own) for each in dict.fromkeys(lap.entry for race in own for lap in race.laps)
        ]
        work, batches = own[0].work, [each.work.batch for each in own]
        header = ["Contender", *batches, "Its time over ours (99%)", "Right", "Same bits in any batch"]
        caption = f"{operator} of {work.columns:,} columns: us a call {_CLOCKS[work.clock]}, {hardware}"
        yield Table(header, rows, caption)


def _gains(hardware: str, races: Sequence[Race]) -> Table:
    rows: list[Sequence[object]] = [
        (what, *(str(gain) if (gain := leads.ratio([race], *picks)) else None for race in races))
        for what, picks in leads.GAINS.items()
    ]
    for what, pick in ("The best persistent variant", leads.PERSISTENT), ("The best other", leads.OTHERS):
        rows.append((what, *(str(lap.entry) if (lap := pick(race)) else None for race in races)))
    header = ["Step", *(each.work.batch for each in races)]
    return Table(header, rows, f"What each step gains, with its 99% interval, {hardware}")


def _sweep(hardware: str, races: Sequence[Race]) -> Table:
    ours, rows = leads.fastest([OURS]), []
    for race in races:
        lead = leads.ratio([race], leads.fastest([PYTORCH, INDUCTOR]), ours)
        distance, own = leads.ratio([race], ours, leads.fastest([COPY])), ours(race)
        times = [_us(race.lap(name)) for name in (OURS, PYTORCH, INDUCTOR, COPY)]
        shape = race.work.dtype, race.work.rows, race.work.columns
        rows.append((*shape, *times, lead and lead.value, distance and distance.value, own and own.right))
    header = [
        "Type",
        "Rows",
        "Columns",
        OURS,
        PYTORCH,
        INDUCTOR,
        "Copy",
        "Our lead",
        "Ours over copy",
        "Right",
    ]
    return Table(header, rows, f"softmax at other sizes: us a call on the GPU, {hardware}")


def _speeds(study: Study) -> Iterator[Table]:
    for part, clock in (
        (racing.ROUNDS, "GPU"),
        (racing.SPEED, "GPU"),
        (racing.SPEED, "host"),
        (racing.CPU, "CPU"),
    ):
        for hardware, races in study.races(part, clock).items():
            yield from _times(hardware, races)
    yield from (_sweep(*each) for each in study.races(racing.SWEEP, "GPU").items())


def _measures(study: Study) -> list[Table]:
    errors: dict[str, list[Any]] = {}
    for each in (each for run in study.runs for each in run.outputs):
        errors.setdefault(each.subject, []).append(each.errors)
    worst = [
        (
            subject,
            len(own),
            *(max(getattr(each, name) for each in own) for name in ("element", "row_l1", "row_sum")),
        )
        for subject, own in errors.items()
    ]
    traffic = dict.fromkeys(
        (
            each.kernel,
            each.tile,
            f"sm_{each.capability}",
            each.wide_loads,
            each.wide_stores,
            each.loads,
            each.stores,
        )
        for run in study.runs
        for each in run.traffic
    )
    peaks = [
        (each.call, run.hardware(each.place), each.input_bytes / 1e6, each.extra_bytes / 1e6)
        for run in study.runs
        for each in run.peaks
    ]
    instructions = ["Kernel", "Tile", "For", "LDG of 16 bytes", "STG of 16 bytes", "All LDG", "All STG"]
    made = [
        Table(["Contender", "Outputs", "Element, of its bound", "Row L1", "Row sum"], worst, "Worst errors"),
        Table(["Call", "On", "Input MB", "MB beyond the result"], peaks, "Our peak memory"),
        Table(
            instructions, list(traffic), "Machine code. Narrow accesses serve ragged tiles and statistics."
        ),
    ]
    return [each for each in made if each.rows]


def answers(study: Study) -> dict[str, str]:
    """To the study's question, by hardware."""
    found = {hardware: leads.answer(races) for hardware, races in study.races(racing.ROUNDS, "GPU").items()}
    untimed = [run.gpu for run in study.runs if run.gpu] or ["no GPU"]
    return found or dict.fromkeys(untimed, "Not known: the variants were not timed.")


def tables(study: Study) -> list[Table]:
    """For a terminal. The page has more."""
    checks = required.standing(study)
    gains = [_gains(*each) for each in study.races(racing.ROUNDS, "GPU").items()]
    made = [*_speeds(study), *gains, _open(checks), _counts(checks), aims.table(targets.judged(study))]
    return [each for each in made if each.rows]


def runs(study: Study) -> Iterator[Facts]:
    for run in study.runs:
        yield Facts(
            {
                "run": f"{run.id}, started {run.started}, {'in full' if run.full else 'reduced'}",
                "machine": f"{run.machine}: {run.threads} threads of {run.cpu}, {run.gpu or 'no GPU'}",
                "software": versions.in_words(run.versions),
                "sources": run.sources,
                "inputs": f"synthetic, seed {run.seed}",
                "parts": ", ".join(f"{part} {seconds:.3g} s" for part, seconds in run.seconds.items()),
                **{f"skipped {name}": why for name, why in run.skipped.items()},
            }
        )


def printed(study: Study) -> list[Facts | Table | Text]:
    passed = required.all_passed(required.standing(study))
    answer = Facts({**answers(study), "required_checks_passed": passed})
    return [*runs(study), *tables(study), Text(QUESTION), answer]


def summary(study: Study) -> dict[str, Any]:
    checks = required.standing(study)
    failures = required.failures(checks)
    return {
        "ok": not failures,
        "required_checks_passed": required.all_passed(checks),
        "counts": required.counts(checks),
        "failures": failures,
        "persistence": answers(study),
        "targets": list(map(asdict, targets.judged(study))),
        "checks": [{**asdict(each), "required": required.is_required(each)} for each in checks],
        "runs": list(map(asdict, study.runs)),
    }


def save(study: Study, folder: Path, overwrite: bool) -> None:
    checks, found, rounds = required.standing(study), summary(study), study.races(racing.ROUNDS, "GPU")
    every = [
        (each.name, each.subject, each.status, each.detail) for each in checks if each.status != "not run"
    ]
    question: list[Text | Table | Picture] = [
        *(Text(f"{hardware}: {text}" if rounds else text) for hardware, text in found["persistence"].items()),
        *(_gains(*each) for each in rounds.items()),
        *(plots.variants(*each) for each in rounds.items()),
    ]
    sections = [
        Section(
            "Summary", [*map(Text, found["failures"]), aims.table(targets.judged(study)), _counts(checks)]
        ),
        Section(QUESTION, question),
        Section("Speed", [*plots.speeds(study), *_speeds(study)]),
        Section("Measurements", _measures(study)),
        Section(
            "Checks",
            [
                each
                for each in (_open(checks), Table(["Check", "Of", "Status", "Found"], every, "What ran"))
                if each.rows
            ],
        ),
        Section("Runs", list(runs(study))),
    ]
    headline = {"all required checks passed": found["required_checks_passed"], **found["counts"]}
    page = Page(
        "The softmax study",
        keeping.verdict(found["ok"]),
        headline,
        [each for each in sections if each.blocks],
    )
    keeping.save(reading.NAME, page, found, study.reports, folder, overwrite)
