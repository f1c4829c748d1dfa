"""A sweep's folder. Every later release must read it, so the keys are fixed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bitforbit.brain.results.format import REPORT
from bitforbit.brain.screens.design_file import decisive_in, decode_readouts, encode_readouts
from bitforbit.brain.screens.folders import OWN_FILES, ResumableFormat
from bitforbit.brain.sweeps.design import Design, Point

TABLE, EFFECTS, TRIALS = "table.csv", "effects.csv", "trials.parquet"
DERIVED = (TABLE, EFFECTS, TRIALS, REPORT)  # `Sweep.save` works these out from the rest.

_POINT = ("request", "wiring", "fixed_input", "note")


class _SweepFormat(ResumableFormat[Design]):
    def encode(self, design: Design, arrays: dict[str, Any]) -> dict[str, Any]:
        arrays.update(design.arrays)
        return {
            "axes": list(design.axes.items()),
            "points": [{name: getattr(point, name) for name in _POINT} for point in design.points],
            "wirings": design.wirings,
            "arrays": list(design.arrays),
            "ignition": design.ignition,
            "after_ms": design.after_ms,
            **encode_readouts(design.readouts, arrays),
        }

    def decode(self, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Design:
        design = Design(
            axes={key: tuple(labels) for key, labels in fields["axes"]},
            points=tuple(Point(**{name: point[name] for name in _POINT}) for point in fields["points"]),
            wirings=tuple(fields["wirings"]),
            arrays={name: arrays[name] for name in fields["arrays"]},
            readouts=decode_readouts(fields, arrays),
            ignition=fields["ignition"],
            after_ms=fields["after_ms"],
        )
        wirings = {point.wiring for point in design.points}
        if design.count != len(design.points) or wirings != set(range(len(design.wirings))):
            raise ValueError("its points do not fill its grid, or name other wirings")
        _ = design.recording.dtype, design.duration_ms
        return design

    def decisive(self, design: Design) -> dict[str, Any]:
        # Every key of a request counts, so that one which is added later cannot be passed over.
        requests = [point.request for point in design.points]
        names = dict.fromkeys(name for request in requests for name in request)
        parts = {name: [request.get(name) for request in requests] for name in names}
        if "definition" in parts:
            parts["parameters or equations"] = parts.pop("definition")
        edits = [
            [[edit[key] for key in ("kind", "value", "pre", "post")] for edit in each]
            for each in design.wirings
        ]
        return {
            "sweep": [list(design.axes.values()), design.order],
            **parts,
            "edits": edits,
            "readouts": decisive_in(design.readouts),
            "ignition": [design.recording.ignition, design.after_ms],
        }


FORMAT = _SweepFormat("sweep", 1, (*OWN_FILES, *DERIVED))
