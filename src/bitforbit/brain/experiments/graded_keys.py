"""The keys of an experiment's `[graded]` and `[[light]]`. `Graded` and `Light` check their values."""

import inspect
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.cell_keys import Cells
from bitforbit.brain.experiments.groups import errors_about
from bitforbit.brain.experiments.validation import Table, Text
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.eyes import Eyes
from bitforbit.brain.graded.flyvis import Flyvis
from bitforbit.brain.graded.light import Light

if TYPE_CHECKING:
    from bitforbit.brain.experiments.groups import CellResolver

_OF_EYES = {"columns", "photoreceptors", "spacing_deg"}


class GradedTable(Table):
    cells: Cells | None = None
    bias: Any = None
    tau_ms: Any = None
    weights: Any = None
    step_ms: Any = None
    hz_per_unit: Any = None
    unit_per_hz: Any = None
    grey: Any = None
    settle_ms: Any = None
    columns: Text | None = None
    photoreceptors: Cells | None = None
    spacing_deg: Any = None
    flyvis: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("cells", "flyvis")
        if self.flyvis and (trained := {"bias", "tau_ms", "weights", "grey"} & self.model_fields_set):
            raise ValueError(f"takes {min(trained)} from flyvis. Remove the key.")
        return self

    def _eyes(self, resolver: "CellResolver") -> Eyes | None:
        given = {name: getattr(self, name) for name in _OF_EYES & self.model_fields_set}
        if self.photoreceptors:
            given["photoreceptors"] = resolver.ids(self.photoreceptors, "photoreceptors")
        if self.columns:
            given["columns"] = resolver.path(self.columns)
        return Eyes(resolver.connectome, **given) if given else None

    def trained(self, resolver: "CellResolver") -> tuple[Connectome, Graded]:
        """The connectome with its stand-ins, and the graded cells before any other key has changed them."""
        with errors_about("graded"):
            return Flyvis(resolver.path(self.flyvis or "")).on(resolver.connectome, self._eyes(resolver))

    def graded(self, resolver: "CellResolver") -> Graded:
        given = {name: getattr(self, name) for name in self.model_fields_set - _OF_EYES - {"flyvis"}}
        if isinstance(self.weights, str | os.PathLike):
            given["weights"] = resolver.path(os.fsdecode(self.weights))
        with errors_about("graded"):
            if resolver.trained and not self.cells:
                return replace(resolver.trained, **given)
            given["cells"] = resolver.ids(self.cells or [], "cells")
            return Graded(**given, eyes=self._eyes(resolver))


class LightTable(Table):
    movie: Text | None = None
    pattern: Literal["flash", "edge", "grating", "looming"] | None = None
    name: Text | None = None
    start_ms: Any = None
    stop_ms: Any = None
    fps: Any = None
    width_deg: Any = None
    centre_deg: Any = None
    intensity: Any = None
    radius_deg: Any = None
    direction_deg: Any = None
    speed_deg_s: Any = None
    period_deg: Any = None
    from_deg: Any = None
    to_deg: Any = None
    approach_ms: Any = None

    @property
    def _maker(self) -> Any:
        return getattr(Light, self.pattern) if self.pattern else Light

    @property
    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set - {"pattern", "name"}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("movie", "pattern")
        known = inspect.signature(self._maker).parameters
        if unused := self._given.keys() - known.keys():
            raise ValueError(f"has {min(unused)}, which means nothing for it. Its keys: {', '.join(known)}.")
        return self

    def light(self, resolver: "CellResolver") -> Light:
        return self._maker(**self._given | ({"movie": resolver.path(self.movie)} if self.movie else {}))
