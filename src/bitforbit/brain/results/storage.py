"""Writes a run's folder, whole or not at all."""

import os
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit import report
from bitforbit.brain.connectome.annotations import ANNOTATIONS
from bitforbit.brain.results import format, tables
from bitforbit.brain.results import report as run_report
from bitforbit.brain.results.run import Run
from bitforbit.core.progress import Progress, quiet

_CONNECTOME = "connectome"
_GROUPS = ("superclass", "class", "subclass", "type", "side", "transmitter")


def save(
    run: Run,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
    notes: Mapping[str, str] | None = None,
) -> Path:
    """`overwrite` replaces an earlier run, and nothing else. `notes` go into the manifest and the report."""
    progress, notes = progress or quiet, notes or {}
    with format.FORMAT.writing(path, overwrite) as draft:
        for table in tables.tables_of(run).values():
            table.write(draft.folder, progress)
        _write_rates(run, draft.folder)
        progress("Working out digests", 0, 1)
        page = run_report.page(run, notes, progress)
        (draft.folder / format.REPORT).write_bytes(page.html())
        format.write(draft, run, _path_to_connectome(run, draft.folder, draft.path.resolve()), notes)
    return draft.path


def _write_rates(run: Run, folder: Path) -> None:
    cells = run.rates()
    cells = cells.loc[cells["spikes"] > 0, ["id", *ANNOTATIONS, "spikes", "rate_hz"]]
    with (folder / "cell_rates.parquet").open("wb") as file:
        pq.write_table(pa.Table.from_pandas(cells, preserve_index=False), file, compression="zstd")
    rows = ((name, *row) for name in _GROUPS for row in run.rates(name).itertuples(index=False))
    header = ["annotation", "value", "cells", "active", "spikes", "rate_hz"]
    report.write_csv(folder / "group_rates.csv", header, rows)


def _path_to_connectome(run: Run, partial: Path, folder: Path) -> str | None:
    """The relative path from the run to its connectome, which still holds when both are moved together."""
    source = run.connectome.source
    if source.format == "synthetic":
        return None
    if source.path is None or Path(source.path).resolve().is_relative_to(folder):
        run.connectome.save(partial / _CONNECTOME)  # No other file holds it, or this save replaces that file.
        return _CONNECTOME
    if source.arguments:
        return None
    try:
        return Path(os.path.relpath(Path(source.path).resolve(), folder)).as_posix()
    except ValueError:  # another drive
        return None
