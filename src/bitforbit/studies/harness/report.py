"""What every study's report shares: tables, the JSON summary, the page and the saved folder."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bitforbit import audit
from bitforbit.audit.results import storage
from bitforbit.core import versions
from bitforbit.core.folders import Format
from bitforbit.core.jsonable import jsonable
from bitforbit.report import Block, Facts, Page, Section, Table, Text, names_only
from bitforbit.studies.harness.study import Study

FORMAT = Format("study", 1)
PAGE, SUMMARY = "study.html", "study.json"

# The keys under which fields are stored, where those differ. A study may add or replace some.
STORED_KEYS = {
    "timings": "laps", "benchmarks": "races", "comparisons": "duels", "workload": "work", "correct": "right",
    "implementation": "contender", "baseline": "rival", "speedup": "our_lead", "deviation": "miss",
}  # fmt: skip


def table(caption: str, rows: Iterable[Mapping[str, object]]) -> Table:
    """A table from rows that map each column's header to a value. A column without values is left out."""
    rows = list(rows)
    header = [*dict.fromkeys(name for row in rows for name in row)]
    header = [name for name in header if any(row.get(name) is not None for row in rows)]
    return Table(header, [[row.get(name) for name in header] for row in rows], caption)


def non_empty(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if not isinstance(block, Table) or block.rows]


def megabytes(count: int | None) -> float | None:
    return None if count is None else count / 1e6


def text(value: object) -> str | None:
    """A table's cell for an interval, or for an id, which must not get thousands separators."""
    return None if value is None else str(value)


def plain(value: Any, **keys: str) -> Any:
    """Convert dataclasses to dictionaries for JSON, renaming fields by `STORED_KEYS` and `keys`.

    The properties listed in a class's `DERIVED` are included. Paths in strings are cut to their file names.
    """
    if isinstance(value, str):
        return names_only(value)
    if dataclasses.is_dataclass(value):
        names = [*(item.name for item in dataclasses.fields(value)), *getattr(value, "DERIVED", ())]
        return {(STORED_KEYS | keys).get(name, name): plain(getattr(value, name), **keys) for name in names}
    if isinstance(value, Mapping):
        return {name: plain(item, **keys) for name, item in value.items()}
    return [plain(item, **keys) for item in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Report:
    """A study as it is printed and saved.

    Attributes:
        engine: The study's name on the command line.
        summary: Everything that was measured, for `study.json`. It has the keys `ok` and `failures`.
        sections: What both the page and the terminal show. The terminal leaves pictures out.
        audits: The audit's reports, each of which is saved as JSON of its own.
        appendix: What only the page shows.
        headline: The figures at the top of the page.
    """

    engine: str
    summary: Mapping[str, Any]
    sections: Sequence[Section]
    audits: Mapping[str, audit.Report]
    appendix: Sequence[Section] = ()
    headline: Mapping[str, object] = field(default_factory=dict)

    def save(self, folder: Path, overwrite: bool) -> None:
        """Write the page, the summary and the audits."""
        failures = Section("Failures", [*map(Text, self.summary["failures"])])
        sections = [section for section in (failures, *self.sections, *self.appendix) if section.blocks]
        verdict = "One of our own results FAILED." if failures.blocks else "Our own results hold."
        page = Page(f"The {self.engine} study", verdict, self.headline, sections)
        with FORMAT.writing(folder, overwrite) as draft:
            (draft.folder / SUMMARY).write_text(json.dumps(jsonable(plain(self.summary)), indent=1) + "\n")
            (draft.folder / PAGE).write_bytes(page.html())
            for title, report in self.audits.items():
                path = draft.folder / "audits" / f"{re.sub('[^a-z0-9]+', '-', title.lower())}.json"
                path.parent.mkdir(exist_ok=True)  # An empty one would stop the folder being replaced.
                path.write_bytes(storage.as_json(report))
            draft.body.update(study=self.engine, ok=self.summary["ok"])


def report_on(study: Study, inputs: str, blocks: Iterable[Block], records: Mapping[str, Any]) -> Report:
    """Build a report: the machine and the audit's statuses, then the study's own `blocks` and `records`."""
    facts = {
        "devices": "; ".join(study.devices.values()),
        "CPU threads": str(study.threads),
        "software": versions.in_words(study.versions),
        "inputs": f"{inputs}; seed {study.seed}",
        "took": ", ".join(f"{part} {seconds:.0f} s" for part, seconds in study.seconds.items()),
        **{f"skipped {name}": reason for name, reason in study.skipped.items()},
    }
    statuses = ({"Run on": name, **row} for name, row in study.determinism.items())
    results = non_empty([table("The audit: ours against its reference, bit for bit", statuses), *blocks])
    shared = "failures", "skipped", "devices", "threads", "versions", "seed", "seconds"
    summary = {name: getattr(study, name) for name in shared} | {"sameness": study.determinism, **records}
    sections = Section("Setting", [Facts(facts)]), Section("Results", results)
    return Report(study.ENGINE, {"ok": not study.failures, **summary}, sections, study.audits)
