"""The results of a suite: one table, with KernelBench's fast_p, and its saved folder."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from bitforbit.audit.results import storage
from bitforbit.audit.results.report import Report, in_notebook
from bitforbit.core.folders import Format
from bitforbit.report import Facts, Page, Section, Table, Text, names_only, write_csv

FORMAT = Format("suite", 1)
THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
TABLE = "table.csv"


@dataclass(frozen=True)
class Row:
    """One solution of a suite, or a problem without one.

    Attributes:
        problem: The problem's path from its folder, or "" if none fits the solution.
        solution: The solution's path from its folder, or "" if there is none.
        status: "pass"; "fail"; "vacuous", if nothing failed but a trivial answer would pass too; "broken", if
            the pair could not be audited; or "missing".
        reason: The first finding or the error, or "" for a pass.
        speedup: Its speed-up over the reference, if it passed and was timed.
        doubts: A sentence for each check that was inconclusive.
        limits: A sentence for each limit of the solution's.
        report: The audit's report, if there is one.
    """

    problem: str
    solution: str
    status: Literal["pass", "fail", "vacuous", "broken", "missing"]
    reason: str = ""
    speedup: float | None = None
    doubts: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    report: Report | None = field(default=None, repr=False, compare=False)

    def judged(self, report: Report) -> list["Row"]:
        """Fill the row in from an audit.

        Args:
            report: The audit of this row's files.

        Returns:
            A row for each of its candidates.
        """
        rows, vacuity, seal = [], report.verdicts["vacuity"], report.verdicts["seal"]
        for name, result in report.results.items():
            findings = result.findings + [f"seal: {seal.summary}"] * (seal.status == "fail")
            row = replace(
                self, solution=self.solution + f": {name}" * (len(report.results) > 1), report=report,
                doubts=tuple(result.doubts), limits=tuple(result.limits),
            )  # fmt: skip
            if findings:
                rows.append(replace(row, status="fail", reason=findings[0]))
            elif vacuity.status == "fail":
                rows.append(replace(row, status="vacuous", reason=vacuity.summary))
            else:
                speedup = result.speedup.value if result.speedup else None
                rows.append(replace(row, status="pass", reason="", speedup=speedup))
        return rows


@dataclass(frozen=True, repr=False)
class Suite:
    """The outcome of `check_suite`. It is true if every solution passed.

    Attributes:
        rows: A row for each solution, and for each problem without one.
        started: When it started, in UTC.
    """

    rows: tuple[Row, ...]
    started: str

    @property
    def counts(self) -> dict[str, int]:
        """The number of rows with each status."""
        return dict(Counter(row.status for row in self.rows).most_common())

    @property
    def ok(self) -> bool:
        """Whether every solution passed. A problem without a solution leaves it true."""
        return all(row.status in ("pass", "missing") for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def fast_p(self, p: float) -> float:
        """KernelBench's score: the share of rows that pass with a speed-up above `p`.

        Args:
            p: The threshold. At 0 every solution that passes counts, timed or not.

        Returns:
            The share among all rows, so that a missing, broken or vacuous one counts against it.
        """
        fast = [row for row in self.rows if row.status == "pass" and (p <= 0 or (row.speedup or 0) > p)]
        return len(fast) / len(self.rows)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write table.csv, report.html, each audit's JSON and a manifest into a folder.

        Args:
            path: A new or empty folder.
            overwrite: Whether to replace a suite that is already there.

        Returns:
            The folder.

        Raises:
            Error: If the folder cannot be written, or writing would lose something.
        """
        with FORMAT.writing(path, overwrite) as draft:
            lines = table(self)
            (draft.folder / "audits").mkdir()
            for row, line in zip(self.rows, lines, strict=True):
                if row.report is not None:
                    (draft.folder / line["report"]).write_bytes(storage.as_json(row.report))
            write_csv(draft.folder / TABLE, list(lines[0]), (line.values() for line in lines))
            (draft.folder / storage.PAGE).write_bytes(_page(self).html())
            draft.body.update(summary(self))
        return draft.path

    def _repr_html_(self) -> str:
        return in_notebook(_page(self).html())

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        return f"Suite({counts}; fast_1 {self.fast_p(1):.3g})"


def summary(suite: Suite) -> dict[str, Any]:
    scores = {f"fast_{p:g}": suite.fast_p(p) for p in THRESHOLDS}
    return {"ok": suite.ok, "started": suite.started, "counts": suite.counts, "fast_p": scores}


def table(suite: Suite) -> list[dict[str, Any]]:
    return [
        {
            "problem": row.problem,
            "solution": row.solution,
            "status": row.status,
            "speedup": row.speedup,
            "reason": names_only(row.reason),
            "doubts": names_only("\n".join(row.doubts)),
            "limits": names_only("\n".join(row.limits)),
            "report": "" if row.report is None else f"audits/{number}.json",
        }
        for number, row in enumerate(suite.rows, 1)
    ]


def _page(suite: Suite) -> Page:
    scores = summary(suite)["fast_p"]
    rows = [
        (
            number,
            row.problem,
            row.solution,
            row.status,
            row.speedup,
            len(row.doubts),
            len(row.limits),
            row.reason,
        )
        for number, row in enumerate(suite.rows, 1)
    ]
    meaning = Text("fast_p is the share of all rows that pass the audit with a speed-up above p.")
    header = ["", "Problem", "Solution", "Result", "Speed-up", "Doubts", "Limits", "Reason"]
    sections = [
        Section("Scores", [Table(list(scores), [list(scores.values())]), meaning]),
        Section("Solutions", [Table(header, rows)]),
    ]
    for number, row in enumerate(suite.rows, 1):
        findings = row.report.findings if row.report is not None else []
        notes = {"Findings": findings, "Doubts": row.doubts, "Limits": row.limits}
        if facts := {name: "\n".join(lines) for name, lines in notes.items() if lines}:
            sections.append(Section(f"{number}. {row.solution}", [Facts(facts)]))
    return Page(
        "Audit of a suite", suite.started, {key.capitalize(): n for key, n in suite.counts.items()}, sections
    )
