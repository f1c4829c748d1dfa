"""Writes a visual audit's folder, whole or not at all."""

import json
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit import report
from bitforbit.brain.vision import page
from bitforbit.brain.vision.results import KIND, VERSION, VisualAudit
from bitforbit.core import folders, manifest
from bitforbit.core.files import atomic_folder
from bitforbit.core.progress import Progress, quiet

JSON = "visual.json"
REPORT = "report.html"


def free_folder(path: object, overwrite: bool) -> Path:
    folder = folders.folder_at(path, KIND)
    folders.check_free(folder, KIND, VERSION, overwrite)
    return folder


def save(
    audit: VisualAudit, path: str | os.PathLike[str], overwrite: bool, progress: Progress | None
) -> Path:
    folder = free_folder(path, overwrite)
    (progress or quiet)("Drawing the report", 0, 0)
    with atomic_folder(folder, replace=overwrite) as partial:
        (partial / JSON).write_bytes(json.dumps(audit.to_dict(), indent=1, allow_nan=False).encode() + b"\n")
        (partial / REPORT).write_bytes(page.page_of(audit).html())
        _write_tables(audit, partial)
        manifest.write(partial, KIND, VERSION, {"digest": audit.digest})
        free_folder(folder, overwrite)  # Writing takes a while, and something may have arrived.
    return folder


def _write_tables(audit: VisualAudit, folder: Path) -> None:
    with (folder / "cells.parquet").open("wb") as file:
        pq.write_table(pa.Table.from_pandas(audit.cells, preserve_index=False), file, compression="zstd")
    frames: dict[str, pd.DataFrame] = {
        "tests": audit.tests,
        "layer_edges": audit.layer_edges,
        "region_edges": audit.region_edges,
    }
    for name, frame in frames.items():
        report.write_csv(folder / f"{name}.csv", list(frame.columns), frame.itertuples(index=False))
    rows = (
        (group, annotation, value, cells)
        for group, annotations in audit.breakdowns.items()
        for annotation, values in annotations.items()
        for value, cells in values.items()
    )
    report.write_csv(folder / "breakdowns.csv", ["group", "annotation", "value", "cells"], rows)
