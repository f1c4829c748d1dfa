"""Writes a finished sweep's tables. All can be written again from its records."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from bitforbit import report
from bitforbit.brain.screens.report import _without_folders
from bitforbit.brain.sweeps import storage, tables
from bitforbit.brain.sweeps.result import Sweep
from bitforbit.core.files import atomic_file
from bitforbit.core.progress import Progress


def write(sweep: Sweep, folder: Path, progress: Progress) -> None:
    """Write the derived files, each in one step. Raises OSError."""
    progress("Writing the tables", 0, 0)
    readouts, records = sweep.design.readouts, sweep._by_point
    design = replace(sweep.design, readouts=replace(readouts, names=_without_folders(readouts.names)))
    by_axis = {
        key: tables.effects(design, records, axis, sweep.alpha) for axis, key in enumerate(design.axes)
    }
    effects = pd.concat(by_axis, names=["axis"]).reset_index("axis")
    for name, frame in (
        (storage.TABLE, tables.rates(design, records, sweep.alpha)),
        (storage.EFFECTS, effects),
    ):
        with atomic_file(folder / name) as path:
            report.write_csv(path, list(frame), frame.itertuples(index=False, name=None))
    with atomic_file(folder / storage.TRIALS) as path, path.open("wb") as file:
        tables.trials(design, records).to_parquet(file, compression="zstd", index=False)
