"""Writes a visual audit's folder, whole or not at all."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit import report
from bitforbit.brain.vision import report as page
from bitforbit.brain.vision.result import FORMAT, VisualAudit
from bitforbit.core.progress import Progress, quiet

JSON = "visual.json"
REPORT = "report.html"


def save(
    audit: VisualAudit, path: str | os.PathLike[str], overwrite: bool, progress: Progress | None
) -> Path:
    with FORMAT.writing(path, overwrite) as draft:
        (progress or quiet)("Drawing the report", 0, 0)
        text = json.dumps(audit.to_dict(), indent=1, allow_nan=False)
        (draft.folder / JSON).write_bytes(f"{text}\n".encode())
        (draft.folder / REPORT).write_bytes(page.page_of(audit).html())
        _write_tables(audit, draft.folder)
        draft.body.update(digest=audit.digest)
    return draft.path


def _write_tables(audit: VisualAudit, folder: Path) -> None:
    with (folder / "cells.parquet").open("wb") as file:
        pq.write_table(pa.Table.from_pandas(audit.cells, preserve_index=False), file, compression="zstd")
    frames = {"tests": audit._tests, "layer_edges": audit.layer_edges, "region_edges": audit.region_edges}
    frames |= audit.graded._tables if audit.graded else {}
    for name, frame in frames.items():
        report.write_csv(folder / f"{name}.csv", list(frame.columns), frame.itertuples(index=False))
    rows = (
        (group, annotation, value, cells)
        for group, annotations in audit.breakdowns.items()
        for annotation, values in annotations.items()
        for value, cells in values.items()
    )
    report.write_csv(folder / "breakdowns.csv", ["group", "annotation", "value", "cells"], rows)
