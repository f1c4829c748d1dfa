"""Test E: light on graded optic lobes. Edges in eight directions, and a disc that looms or recedes."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain._simulate import run_request
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.eyes import Eyes
from bitforbit.brain.graded.flyvis import Flyvis
from bitforbit.brain.graded.light import Light, samples_of, showing_of
from bitforbit.brain.graded.network import NO_TYPE, Unsettled
from bitforbit.brain.graded.patterns import portable
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.brain.vision.populations import Population
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress

DIRECTIONS_DEG = tuple(range(0, 360, 45))
EDGES = {"bright": 1.0, "dark": 0.0}
PROBED_COLUMNS = 4  # from the eye's centre, within which cells count for tuning
RUN_UP_COLUMNS = 8  # from which an edge starts
COLUMNS_A_SECOND = 13
EDGE_MS = 1400
DISC_DEG = 5, 90
HOLD_MS, MOTION_MS, AFTER_MS = 1000, 500, 100  # The disc's coming on is a flash, which has to fade first.
SNAPSHOTS = 5
_UNSETTLED_MS = 2000
_LEAST_RISE = 1e-3  # of a cell whose own index counts


class Snapshots(NamedTuple):
    """One stimulus and the responses to it, on one eye's columns."""

    name: str
    times_ms: np.ndarray
    light: np.ndarray  # [time, column]
    responses: dict[str, np.ndarray]  # by type, [time, column]: the mean v above rest; NaN without a cell


@dataclass(frozen=True, eq=False, repr=False)
class GradedTest:
    """The findings of the visual audit's test E, in which light falls on graded cells.

    Attributes:
        tuning: `type`, `edge` (bright or dark), `direction_deg` and `response`: the mean peak rise in release
            of that type's cells near the eye's centre. 0 degrees is rightwards, and 90 upwards.
        selectivity: `type`, `edge`, `cells`, and the `direction_deg` and `index` of the mean direction,
            weighted by those responses. `median_index` is that of single cells.
        looming: `population` (projection or descending), `type`, `cells`, and their spikes while a disc was
            `looming` and while it was `receding`. Types that never fired are left out.
        centre_deg: The azimuth and elevation on which the stimuli were centred.
        facts: The graded cells and their parameters, in words.
        notes: What the parameters or the columns left out, and what was added to the wiring.
        digest: A SHA-256 of every run's spikes and traces. Device and threads never change it.
    """

    tuning: pd.DataFrame
    selectivity: pd.DataFrame
    looming: pd.DataFrame
    centre_deg: tuple[float, float]
    facts: dict[str, str]
    notes: tuple[str, ...]
    digest: str
    _directions: np.ndarray = field(repr=False)  # of the eye's columns
    _spacing_deg: float
    _snapshots: tuple[Snapshots, ...]

    @property
    def _tables(self) -> dict[str, pd.DataFrame]:
        return {"tuning": self.tuning, "selectivity": self.selectivity, "looming": self.looming}

    def _plain(self) -> dict[str, Any]:
        tables = {
            name: table.astype(object).where(table.notna(), None).to_dict("records")
            for name, table in self._tables.items()
        }
        return {
            "digest": self.digest,
            "centre_deg": self.centre_deg,
            "notes": self.notes,
            **self.facts,
            **tables,
        }

    def __repr__(self) -> str:
        looming, receding = (int(self.looming[name].sum()) for name in ("looming", "receding"))
        return f"GradedTest({looming:,} spikes looming, {receding:,} receding)"


def subject_of(
    cns: Connectome, graded: Graded | Flyvis | bool, columns: Any, populations: Mapping[str, Population]
) -> tuple[Connectome, Graded, Eyes]:
    """The wiring, the graded cells and the eyes of the test. It raises at once if any is missing."""
    if not isinstance(graded, Graded | Flyvis | bool):
        raise Error(
            f"graded is {graded!r:.60}. Give a brain.Graded, a brain.Flyvis, or True for untrained cells."
        )
    eyes = graded.eyes if isinstance(graded, Graded) and columns is None else None
    eyes = eyes or Eyes(cns, columns, photoreceptors=populations["photoreceptors"].ids)
    if isinstance(graded, Flyvis):
        cns, graded = graded.on(cns, eyes)
    elif isinstance(graded, bool):
        graded = Graded(np.union1d(populations["photoreceptors"].ids, populations["optic"].ids), eyes=eyes)
    else:
        graded = replace(graded, eyes=eyes)
    assert graded.eyes is not None
    return cns, graded, graded.eyes


class _Bench:
    """Shows stimuli to one eye: the right one, if there are two."""

    def __init__(
        self, cns: Connectome, request: Request, eyes: Eyes, progress: Progress, **where: Any
    ) -> None:
        self.cns, self.request, self.progress, self.where = cns, request, progress, where
        self.network, self.digest, self.done = request._network, hashlib.sha256(), 0
        sides = eyes.columns["side"].fillna("")
        self.columns = np.flatnonzero(sides == sides.max())
        self.directions = eyes._directions[self.columns]
        self.centre = (self.directions.min(axis=0) + self.directions.max(axis=0)) / 2
        cells = eyes.cells[eyes.cells["column"].isin(self.columns) & eyes.cells["id"].isin(self.network.ids)]
        self.cells = cells.assign(type=cells["type"].astype("string").fillna(NO_TYPE)).sort_values("id")
        across, up = (eyes._directions[self.cells["column"]] - self.centre).T
        self.is_probed = across * across + up * up <= (PROBED_COLUMNS * eyes.spacing_deg) ** 2
        self.spacing_deg = eyes.spacing_deg

    def whole_steps(self, ms: float) -> float:
        steps = round(ms / self.network.step_ms + 0.5 - 1e-9) * self.network.period(
            self.request.parameters.dt_ms
        )
        return self.request.parameters.time_ms(steps)

    def show(
        self,
        lights: list[Light],
        duration_ms: float,
        traced: pd.DataFrame,
        record: Literal["spikes", "counts"],
    ) -> tuple[Run, np.ndarray]:
        """The run, and its traces as [graded step, cell]."""
        self.progress("Test E", self.done, len(EDGES) * len(DIRECTIONS_DEG) + 2)
        request = replace(
            self.request,
            lights=tuple(lights),
            duration_ms=duration_ms,
            traces=traced["id"].to_numpy(),
            record=record,
        )
        run, self.done = run_request(self.cns, request, **self.where), self.done + 1
        self.digest.update("".join(run.digests.values()).encode())
        return run, run._batches[0].traces[0, 0]

    def snapshots(self, name: str, run: Run, v: np.ndarray, start_ms: float, stop_ms: float) -> Snapshots:
        request = run.request
        ends = np.linspace(start_ms, stop_ms, SNAPSHOTS) // self.network.step_ms
        rows = np.clip(ends - 1, 0, len(v) - 1).astype(int)
        steps = np.array(request.traced_steps)[rows]
        light = np.full((SNAPSHOTS, self.columns.size), self.network.grey)
        for each in request.lights:
            showing = showing_of(each, request.parameters, request.steps)
            for row in np.flatnonzero((showing.start <= steps) & (steps < showing.stop)):
                frame = showing.frame(steps[row])
                light[row] += samples_of(each).rows(frame, frame + 1)[0, self.columns] - self.network.grey
        changes = (
            pd.DataFrame((v[rows] - v[0]).T)
            .groupby([self.cells["type"].to_numpy(), self.cells["column"].to_numpy()])
            .mean()
        )
        by_type = {
            str(kind): part.droplevel(0).reindex(self.columns).to_numpy().T
            for kind, part in changes.groupby(level=0)
        }
        return Snapshots(name, request.parameters.time_ms(steps + 1), light, by_type)


def _unit_vectors() -> np.ndarray:
    angles = np.array(DIRECTIONS_DEG) * (np.pi / 180)
    return np.stack([portable("cos")(angles), portable("sin")(angles)], axis=1)


def _selectivity(rises: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The direction and the length of the mean direction, for responses as [direction, ...]."""
    x, y = (sum(rises.T[..., i] * unit for i, unit in enumerate(axis)) for axis in _unit_vectors().T)
    total = np.where(sum(rises) >= _LEAST_RISE, sum(rises), np.nan)
    return np.where(np.isnan(total), np.nan, np.degrees(np.arctan2(y, x)) % 360), np.sqrt(
        x * x + y * y
    ) / total


def _edges(bench: _Bench) -> tuple[pd.DataFrame, pd.DataFrame, Snapshots]:
    probed, start_ms, shown = bench.cells[bench.is_probed], bench.whole_steps(1), list[Snapshots]()
    tuning, selectivity, duration_ms = [], [], bench.whole_steps(EDGE_MS)
    for edge, intensity in EDGES.items():
        rises = []
        for direction, (x, y) in zip(DIRECTIONS_DEG, _unit_vectors(), strict=True):
            from_deg = bench.centre[0] * x + bench.centre[1] * y - RUN_UP_COLUMNS * bench.spacing_deg
            speed = COLUMNS_A_SECOND * bench.spacing_deg
            light = Light.edge(direction, speed, intensity, from_deg=from_deg, start_ms=start_ms)
            run, v = bench.show([light], duration_ms, probed if shown else bench.cells, "counts")
            if not shown:
                shown.append(
                    bench.snapshots("A bright edge moves right", run, v, 0.2 * EDGE_MS, 0.8 * EDGE_MS)
                )
                v = v[:, bench.is_probed]
            rises.append(np.maximum(v.max(axis=0), 0).astype(float) - np.maximum(v[0], 0))
        for kind, cells in probed.reset_index().groupby("type").indices.items():
            own = np.array(rises)[:, cells]
            means, single = own.mean(axis=1), _selectivity(own)[1]
            tuning += [(kind, edge, *pair) for pair in zip(DIRECTIONS_DEG, means, strict=True)]
            selectivity.append(
                (
                    kind,
                    edge,
                    cells.size,
                    *map(float, _selectivity(means)),
                    pd.Series(single).dropna().median(),
                )
            )
    return (
        pd.DataFrame(tuning, columns=["type", "edge", "direction_deg", "response"]),
        pd.DataFrame(
            selectivity, columns=["type", "edge", "cells", "direction_deg", "index", "median_index"]
        ),
        shown[0],
    )


def _discs(bench: _Bench, populations: Mapping[str, Population]) -> tuple[pd.DataFrame, Snapshots]:
    cns, centre, hold_ms = bench.cns, tuple(bench.centre), bench.whole_steps(HOLD_MS)
    duration_ms, spikes, shown = bench.whole_steps(hold_ms + MOTION_MS + AFTER_MS), {}, list[Snapshots]()
    for name, (first, last) in ("looming", DISC_DEG), ("receding", DISC_DEG[::-1]):
        lights = [
            Light.flash(
                0, radius_deg=first / 2, centre_deg=centre, start_ms=bench.whole_steps(1), stop_ms=hold_ms
            ),
            Light.looming(centre, from_deg=first, to_deg=last, approach_ms=MOTION_MS, start_ms=hold_ms),
        ]
        run, v = bench.show(lights, duration_ms, bench.cells[: 1 if shown else None], "spikes")
        shown = shown or [
            bench.snapshots("A dark disc looms", run, v, hold_ms + 0.8 * MOTION_MS, duration_ms)
        ]
        window = run._recording.window(hold_ms, duration_ms)
        spikes[name] = run._recording.totals(np.ones(cns.n_neurons, bool), window)
    cells = pd.DataFrame({"type": cns._frame["type"].astype("string").fillna(NO_TYPE), "cells": 1, **spikes})
    by_type = {
        name: cells[np.isin(cns.ids, populations[name].ids)].groupby("type").sum()
        for name in ("projection", "descending")
    }
    table = pd.concat(by_type, names=["population"]).reset_index()
    table = table[table["looming"] + table["receding"] > 0]
    return table.sort_values(
        ["population", "looming"], ascending=False, kind="stable", ignore_index=True
    ), shown[0]


def prepared(
    cns: Connectome,
    request: Request,
    graded: Graded | Flyvis | bool,
    columns: Any,
    populations: Mapping[str, Population],
) -> Callable[..., GradedTest]:
    """Check all that the test needs now. The result runs it, given `progress`, `device` and `threads`."""
    known = set(cns.source.notes)
    cns, graded, eyes = subject_of(cns, graded, columns, populations)
    arguments: dict[str, Any] = request.arguments | {"graded": graded}
    request = Request.checked(**arguments).on(cns)
    eyes = eyes._with_partners(cns, request._network.members(cns))
    added = [note for note in cns.source.notes[-1:] if note not in known]

    def test(progress: Progress, **where: Any) -> GradedTest:
        bench = _Bench(cns, request, eyes, progress, **where)
        if not bench.is_probed.any():
            raise Error(
                "No graded cell has a column near the eye's centre, so test E has nothing to measure."
            )
        try:
            tuning, selectivity, edge = _edges(bench)
        except Unsettled as error:  # That is a finding too, and tests A to D are not to be lost for it.
            note = f"{error.cause} So test E starts after {_UNSETTLED_MS:,} ms, amid that motion."
            network = replace(bench.network, settle_ms=_UNSETTLED_MS, notes=(note, *bench.network.notes))
            bench = _Bench(cns, replace(request, graded=network), eyes, progress, **where)
            tuning, selectivity, edge = _edges(bench)
        looming, disc = _discs(bench, populations)
        return GradedTest(
            tuning, selectivity, looming, (float(bench.centre[0]), float(bench.centre[1])),
            bench.network.described, (*added, *bench.network.notes), bench.digest.hexdigest(),
            bench.directions, eyes.spacing_deg, (edge, disc),
        )  # fmt: skip

    return test
