"""What `bitforbit verify` checks of a screen, beyond the hashes in its manifest."""

import base64
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from bitforbit.brain.results.format import REPORT
from bitforbit.brain.screens import storage
from bitforbit.brain.screens.result import Screen
from bitforbit.core import manifest
from bitforbit.core.errors import Error


def verify(folder: Path) -> None:
    """Raise an `Error` unless the screen is finished, and its records, tables and report are whole.

    Format 1 kept no hashes of the last three, so they are compared with each other.
    """
    screen = Screen.load(folder)
    if (folder / storage.RECORDS).stat().st_size != screen._records.count * screen._records.dtype.itemsize:
        raise manifest.damaged(folder, f"{storage.RECORDS} goes on after its last condition")
    missing = [name for name in storage.DERIVED if not (folder / name).is_file()]
    if len(missing) == len(storage.DERIVED):
        return  # `Screen.save` was never called.
    if missing:
        raise manifest.damaged(folder, f"{missing[0]} is missing")
    for name in _unhashed(folder, storage.DERIVED):
        if not _agrees(screen, folder / name):
            raise manifest.damaged(folder, f"{name} does not hold this screen's results")


def edited_tables(folder: Path) -> list[str]:
    """The tables that have no hash, as in format 1, and no longer hold just what the records say."""
    tables = _unhashed(folder, (storage.EFFECTS, storage.CONDITIONS, storage.TRIALS))
    if paths := [path for name in tables if (path := folder / name).is_file() and path.stat().st_size]:
        with suppress(Error):  # Damaged records give nothing to compare with.
            screen = Screen.load(folder)
            return [path.name for path in paths if not _agrees(screen, path)]
    return []


def _unhashed(folder: Path, names: tuple[str, ...]) -> list[str]:
    listed = storage.FORMAT.read(folder).files
    return [name for name in names if name not in listed]


def _agrees(screen: Screen, path: Path) -> bool:
    try:
        return _CHECKS[path.name](screen, path)
    except (OSError, *manifest.MALFORMED):
        return False


def _same(saved: pd.DataFrame, fresh: pd.DataFrame, columns: list[str]) -> bool:
    """Where either has no number, as for a mute candidate, there is nothing to compare."""
    old, new = (frame[columns].to_numpy(float) for frame in (saved, fresh))
    fits = old.shape == new.shape and set(saved) <= set(fresh)
    return fits and bool((np.isclose(old, new, 1e-9, 1e-300) | np.isnan(new)).all())


def _effects(screen: Screen, path: Path) -> bool:
    # The intervals and q depend on an alpha and on rules that the folder does not record.
    columns = ["condition", "cells", "control_hz", "rate_hz", "effect_hz", "p"]
    return _same(pd.read_csv(path, low_memory=False), screen._effects, columns)


def _conditions(screen: Screen, path: Path) -> bool:
    return _same(pd.read_csv(path), screen.conditions, list(screen.conditions.columns.drop("candidate")))


def _trials(screen: Screen, path: Path) -> bool:
    size, row = screen.design.request.trials * len(screen.design.readouts), 0
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(columns=["spikes"]):
            first, last = row // size, (row + len(batch) - 1) // size
            counts = screen._records.read(first, last - first + 1)["counts"].ravel()
            if not np.array_equal(batch["spikes"], counts[row % size :][: len(batch)]):
                return False
            row += len(batch)
    return row == size * screen.n_conditions


def _report(screen: Screen, path: Path) -> bool:
    page = path.read_bytes()
    return screen.digest.encode() in page and page.rstrip().endswith(b"</html>")


def _figure(_: Screen, path: Path) -> bool:
    image = path.read_bytes()
    return (
        image.endswith(b"IEND\xaeB`\x82") and base64.b64encode(image) in path.with_name(REPORT).read_bytes()
    )


_CHECKS = {
    storage.EFFECTS: _effects,
    storage.CONDITIONS: _conditions,
    storage.TRIALS: _trials,
    storage.FIGURE: _figure,
    REPORT: _report,
}
