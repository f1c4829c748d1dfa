"""What a finished screen and a finished sweep have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from bitforbit.brain.screens.folders import D, ResumableFormat
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.statistics import checked_alpha


@dataclass(frozen=True, eq=False, repr=False)
class Finished(Generic[D]):
    """`Screen` and `Sweep` describe these fields, and are made from an instance's `vars`."""

    design: D
    digest: str
    alpha: float
    path: Path | None
    computed: int
    devices: tuple[str, ...]
    wall_s: float
    _records: Records

    def _effort(self) -> dict[str, Any]:
        return {"computed": self.computed, "devices": self.devices, "wall_s": self.wall_s}


def opened(format: ResumableFormat[D], path: object, alpha: float) -> tuple[Finished[D], Provenance]:
    alpha = checked_alpha(alpha)
    stored, records, digest = format.open_finished(format.at(path))
    return Finished(stored.design, digest, alpha, stored.folder, 0, (), 0.0, records), stored.provenance
