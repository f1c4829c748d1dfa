"""A sweep's tables. `records` has one for each point, in order of number."""

import numpy as np
import pandas as pd

from bitforbit.brain.screens import statistics
from bitforbit.brain.screens.effects import IDENTICAL, compare
from bitforbit.brain.screens.records import NOT_COUNTED, ignited_trials
from bitforbit.brain.screens.statistics import Paired
from bitforbit.brain.sweeps.design import Design

_NO_INTERVAL = "identical trials, so no interval"


def rates(design: Design, records: np.ndarray, alpha: float) -> pd.DataFrame:
    points, hz = np.arange(design.count), design.readouts.hz_per_spike(design.duration_ms)
    own = compare(design, records, records, _fixed_input(design))  # for which trials are identical
    spikes = statistics.paired(records["counts"])
    rate = Paired(spikes.pairs, spikes.mean * hz, np.where(own["identical"], np.nan, spikes.error) * hz)
    low, high = statistics.interval(rate, alpha)
    remarks = ["ignited" * bool(count > 0) for count in own["ignited"][:, 0]]
    columns = {"rate_hz": rate.mean, "low_hz": np.maximum(low, 0), "high_hz": high, "ignited": own["ignited"]}
    note = _notes(design, [remarks, [point.note for point in design.points]], own["identical"], _NO_INTERVAL)
    return _frame(design, points, columns | {"note": note})


def effects(design: Design, records: np.ndarray, axis: int, alpha: float) -> pd.DataFrame:
    """Each point against the one that differs from it only in having the axis's first value."""
    grid = np.arange(design.count).reshape(design.shape)
    controls = np.broadcast_to(grid.take([0], axis), grid.shape).ravel()
    points = np.flatnonzero(controls != grid.ravel())
    controls, fixed_input, trials = controls[points], _fixed_input(design), design.trials
    raw = compare(design, records[points], records[controls], fixed_input[points] | fixed_input[controls])
    before = records["counts"].sum(axis=1)[controls]
    control_ignited = ignited_trials(design, records)[controls, None]

    hz = design.readouts.hz_per_spike(design.duration_ms)
    error = np.where(raw["identical"], np.nan, raw["error"]) * hz
    effect = Paired(np.array([[trials]]), raw["change"] / trials * hz, error)
    (low, high), p = statistics.interval(effect, alpha), statistics.p_values(effect)
    q, ignited = statistics.q_values(p), (raw["ignited"] > 0, control_ignited > 0)
    remarks = np.select(ignited, ["ignited", "control ignited"], "")[:, 0].tolist()
    columns = {
        "control_hz": before / trials * hz,
        "rate_hz": (before + raw["change"]) / trials * hz,
        "effect_hz": effect.mean,
        "effect_share": statistics.share(raw["change"], before),
        "low_hz": low,
        "high_hz": high,
        "p": p,
        "q": q,
        "significant": (q <= alpha) & ~(ignited[0] | ignited[1]),
        "ignited": raw["ignited"],
        "control_ignited": control_ignited,
        "note": _notes(
            design, [remarks, [design.points[at].note for at in points]], raw["identical"], IDENTICAL
        ),
    }
    return _frame(design, points, columns)


def trials(design: Design, records: np.ndarray) -> pd.DataFrame:
    point, trial, readout = np.indices(records["counts"].shape, np.int32).reshape(3, -1)
    late = records["late"][point, trial]
    return pd.DataFrame(
        {
            "point": point,
            "trial": trial,
            "readout": pd.Categorical.from_codes(readout, list(design.readouts.names)),
            "spikes": records["counts"].ravel(),
            "rate_hz": (records["counts"] * design.readouts.hz_per_spike(design.duration_ms)).ravel(),
            "ignited": pd.arrays.BooleanArray(late > 0, late == NOT_COUNTED),
        }
    )


def _fixed_input(design: Design) -> np.ndarray:
    return np.array([point.fixed_input for point in design.points], bool)


def _notes(design: Design, remarks: list[list[str]], identical: np.ndarray, if_identical: str) -> np.ndarray:
    """[point, read-out]. Each list of `remarks` has one for each point, which may be empty."""
    usual, alike = (
        np.array(["; ".join(filter(None, [*parts, last])) for parts in zip(*remarks, strict=True)], object)
        for last in ("", if_identical)
    )
    return np.where(identical & (design.trials > 1), alike[:, None], usual[:, None])


def _frame(design: Design, points: np.ndarray, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """A row for each of these points and each read-out. The columns broadcast to [point, read-out]."""
    readouts, leading = design.readouts, {"point": points[:, None]}
    for (key, labels), indices in zip(
        design.axes.items(), np.unravel_index(points, design.shape), strict=True
    ):
        has_text = any(isinstance(label, str) for label in labels)
        leading[key] = np.array(labels, object if has_text else None)[indices, None]
    leading |= {"readout": np.array(readouts.names, object), **readouts.annotations, "cells": readouts.sizes}
    shape = len(points), len(readouts)
    return pd.DataFrame(
        {name: np.broadcast_to(values, shape).ravel() for name, values in (leading | columns).items()}
    )
