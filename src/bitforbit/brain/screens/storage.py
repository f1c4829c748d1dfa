"""A screen's folder. Every later release must read it."""

import base64
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from bitforbit.brain.results.format import REPORT
from bitforbit.brain.screens import design_file, effects, tables
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.folders import OWN_FILES, ResumableFormat
from bitforbit.brain.screens.records import Records
from bitforbit.core import manifest
from bitforbit.core.errors import Error

EFFECTS, CONDITIONS, TRIALS, FIGURE = "effects.csv", "conditions.csv", "trials.parquet", "effects.png"
DERIVED = (EFFECTS, CONDITIONS, TRIALS, FIGURE, REPORT)  # `Screen.save` works these out from the rest.


class _ScreenFormat(ResumableFormat[Design]):
    encode = staticmethod(design_file.encode)
    decode = staticmethod(design_file.decode)
    decisive = staticmethod(design_file.decisive)

    def resumed(self, stored: Design, planned: Design) -> Design:
        """It keeps the rules that it began with, and gains what a folder cannot or did not hold."""
        known = {name: getattr(planned, name) for name in ("request", "readouts", "sides", "mute_cells")}
        return replace(stored, **known)

    def earlier_defaults(self, stored: Design, changed: list[str]) -> list[str]:
        return [f'model = "{stored.request.model}"'] * ("model" in changed and not stored.request.definition)

    def verify(self, folder: Path) -> None:
        super().verify(folder)
        if (folder / REPORT).is_file() and (changed := self._changed_without_hash(folder, DERIVED)):
            raise manifest.damaged(folder, f"{changed[0]} does not hold this screen's results")

    def edited(self, folder: Path) -> list[str]:
        paths = (folder / name for name in (EFFECTS, CONDITIONS, TRIALS))
        filled = tuple(path.name for path in paths if path.is_file() and path.stat().st_size)
        edited = super().edited(folder)
        with suppress(Error):  # Damaged records give nothing to compare with.
            edited += self._changed_without_hash(folder, filled)
        return edited

    def _changed_without_hash(self, folder: Path, names: tuple[str, ...]) -> list[str]:
        """Format 1 kept no hashes of the derived files, so they are compared with the records."""
        listed = self.read(folder).files
        if not (unhashed := [name for name in names if name not in listed]):
            return []
        stored, records, _ = self.open_finished(folder)
        return [name for name in unhashed if not _agrees(stored.design, records, folder / name)]


FORMAT = _ScreenFormat("screen", 3, (*OWN_FILES, *DERIVED))


def _agrees(design: Design, records: Records, path: Path) -> bool:
    try:
        return _CHECKS[path.name](design, records, path)
    except (OSError, *manifest.MALFORMED):
        return False


def _same(saved: pd.DataFrame, fresh: pd.DataFrame, columns: list[str]) -> bool:
    """Where either has no number, as for a mute candidate, there is nothing to compare."""
    old, new = (frame[columns].to_numpy(float) for frame in (saved, fresh))
    fits = old.shape == new.shape and set(saved) <= set(fresh)
    return fits and bool((np.isclose(old, new, 1e-9, 1e-300) | np.isnan(new)).all())


def _effects(design: Design, records: Records, path: Path) -> bool:
    # The intervals and q depend on an alpha and on rules that the folder does not record.
    columns = ["condition", "cells", "control_hz", "rate_hz", "effect_hz", "p"]
    return _same(pd.read_csv(path, low_memory=False), effects.effects(design, records, 0.05), columns)


def _conditions(design: Design, records: Records, path: Path) -> bool:
    fresh = pd.concat(tables.conditions(design, *chunk) for chunk in records.chunks())
    return _same(pd.read_csv(path), fresh, list(fresh.columns.drop("candidate")))


def _trials(design: Design, records: Records, path: Path) -> bool:
    size, row = design.request.trials * len(design.readouts), 0
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(columns=["spikes"]):
            first, last = row // size, (row + len(batch) - 1) // size
            counts = records.read(first, last - first + 1)["counts"].ravel()
            if not np.array_equal(batch["spikes"], counts[row % size :][: len(batch)]):
                return False
            row += len(batch)
    return row == size * design.count


def _report(_: Design, records: Records, path: Path) -> bool:
    page = path.read_bytes()
    return records.digest().encode() in page and page.rstrip().endswith(b"</html>")


def _figure(_: Design, __: Records, path: Path) -> bool:
    image = path.read_bytes()
    return (
        image.endswith(b"IEND\xaeB`\x82") and base64.b64encode(image) in path.with_name(REPORT).read_bytes()
    )


_CHECKS = {EFFECTS: _effects, CONDITIONS: _conditions, TRIALS: _trials, FIGURE: _figure, REPORT: _report}
