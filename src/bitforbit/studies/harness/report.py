"""What every study seals, and the folder that it saves."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitforbit import audit
from bitforbit.audit.results import storage
from bitforbit.core.folders import Format
from bitforbit.report import Page

FORMAT = Format("study", 1)
PAGE = "study.html"


def source_files(*packages: str) -> list[Path]:
    """The audit does not seal installed code unless it is named."""
    top = Path(__file__).parents[2]
    found = (each for package in packages for each in (top / package).rglob("*.*"))
    return [each for each in found if each.suffix in (".py", ".cu", ".cuh")]


def verdict(ok: bool) -> str:
    return "Our own results hold." if ok else "One of our own results FAILED."


def save(
    name: str,
    page: Page,
    summary: Mapping[str, Any],
    reports: Mapping[str, audit.Report],
    folder: Path,
    overwrite: bool,
) -> None:
    """Each audit's report goes along as sealed JSON."""
    with FORMAT.writing(folder, overwrite) as draft:
        partial = draft.folder
        strict = json.loads(json.dumps(summary), parse_constant=lambda _: None)  # JSON has no infinity.
        (partial / "study.json").write_text(json.dumps(strict, indent=1) + "\n")
        (partial / PAGE).write_bytes(page.html())
        for title, report in reports.items():
            (partial / "audits").mkdir(exist_ok=True)  # An empty one would stop the folder being replaced.
            (partial / "audits" / f"{re.sub('[^a-z0-9]+', '-', title.lower())}.json").write_bytes(
                storage.as_json(report)
            )
        draft.body.update(study=name, ok=summary["ok"])
