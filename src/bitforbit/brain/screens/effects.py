"""Each candidate's effect on each read-out, against its control and against the nulls."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bitforbit.brain.screens import statistics
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.records import UNTESTED, Records
from bitforbit.brain.screens.statistics import Paired

Columns = dict[str, np.ndarray]  # each [candidate, read-out]


def effects(design: Design, records: Records, alpha: float) -> pd.DataFrame:
    """A row for each read-out, level and candidate, in that order; the largest effects come first."""
    levels = [_level(design, records, level) for level in range(len(design.levels))]
    found = {name: np.stack([each[name] for each in levels]) for name in levels[0]}
    order = np.argsort(-np.abs(found["change"]), axis=1, kind="stable")  # on integers, so the same anywhere
    found = {
        name: np.take_along_axis(each, order, 1).transpose(2, 0, 1).ravel() for name, each in found.items()
    }
    readout, level, rank = np.indices((len(design.readouts), *order.shape[:2])).reshape(3, -1)
    candidate = order.transpose(2, 0, 1).ravel()

    trials = design.request.trials
    hz = 1000 / (design.readouts.sizes[readout] * design.request.duration_ms)  # of one spike in a trial
    rate = Paired(np.full(hz.size, trials), found["change"] / trials * hz, found["error"] * hz)
    p = statistics.p_values(rate)
    q = statistics.q_values(p)
    gains, rates = np.array(design.levels, float).T
    columns = {
        "readout": np.array(design.readouts.names, object)[readout],
        "gain": gains[level],
        "stimulus_hz": rates[level],
        "rank": rank + 1,
        "candidate": np.array(design.candidates.names, object)[candidate],
        "type": np.array(design.labels, object)[candidate],
        "cells": design.candidates.sizes[candidate],
        "condition": level * design.block_size(0) + 1 + candidate,
        "control_hz": found["control"] / trials * hz,
        "rate_hz": (found["control"] + found["change"]) / trials * hz,
        "effect_hz": rate.mean,
        **dict(zip(["low_hz", "high_hz"], statistics.interval(rate, alpha), strict=True)),
        **dict(
            zip(["joint_low_hz", "joint_high_hz"], statistics.interval(rate, alpha / hz.size), strict=True)
        ),
        "p": p,
        "q": q,
        "significant": q <= alpha,
        "ignited": found["ignited"],
        "control_ignited": found["control_ignited"],
    }
    if design.latencies:
        columns |= _latency_columns(design, found, alpha)
    for null, count in ("matched", design.matched), ("shuffled", design.shuffles):
        if count:
            columns[f"{null}_hz"] = found[f"{null}_change"] / (count * trials) * hz
            columns[f"{null}_p"] = (1 + found[f"{null}_as_large"]) / (1 + count)
            columns[f"{null}_q"] = statistics.q_values(columns[f"{null}_p"])
    return pd.DataFrame(columns)


def ignited_trials(records: np.ndarray) -> np.ndarray:
    """For each condition; NaN if it was not tested."""
    return np.where(records["late"][:, 0] == UNTESTED, np.nan, (records["late"] > 0).sum(axis=1))


def _series(design: Design, records: Records, control: int, draw: int = 0) -> Iterator[np.ndarray]:
    count = len(design.candidates)
    return (chunk for _, chunk in records.chunks(control + 1 + draw * count, count))


def _level(design: Design, records: Records, level: int) -> Columns:
    first = design.control(0, level)
    control = records.read(first)
    chunks = [_compared(chunk, control) for chunk in _series(design, records, first)]
    found = {name: np.concatenate([each[name] for each in chunks]) for name in chunks[0]}
    nulls = {
        "matched": ((first, draw + 1) for draw in range(design.matched)),
        "shuffled": ((design.control(shuffle + 1, level), 0) for shuffle in range(design.shuffles)),
    }
    for null, series in nulls.items():
        for number, draw in series:
            totals = np.concatenate(
                [each["counts"].sum(axis=1) for each in _series(design, records, number, draw)]
            )
            change = totals - records.read(number)["counts"].sum(axis=1)
            for name, term in ("change", change), ("as_large", np.abs(change) >= np.abs(found["change"])):
                found[f"{null}_{name}"] = found.get(f"{null}_{name}", 0) + term
    return found


def _compared(chunk: np.ndarray, control: np.ndarray) -> Columns:
    differences = chunk["counts"] - control["counts"]  # [condition, trial, read-out]
    found = {
        "change": differences.sum(axis=1),
        "error": statistics.paired(differences).error,
        "control": control["counts"].sum(axis=1),
        "ignited": ignited_trials(chunk)[:, None],
        "control_ignited": ignited_trials(control)[:, None],
    }
    if (steps := chunk["first_steps"]).size:
        before = control["first_steps"]
        shift = statistics.paired(steps - before, (steps >= 0) & (before >= 0))
        found |= {
            "responded": (steps >= 0).sum(axis=1),
            "first": statistics.median_where(steps, steps >= 0),
            "control_first": statistics.median_where(before, before >= 0),
            **{f"shift_{name}": values for name, values in shift._asdict().items()},
        }
    return {name: np.broadcast_to(values, found["change"].shape) for name, values in found.items()}


def _latency_columns(design: Design, found: Columns, alpha: float) -> Columns:
    time_ms = design.request.parameters.time_ms
    shift = Paired(found["shift_pairs"], time_ms(found["shift_mean"]), time_ms(found["shift_error"]))
    low, high = statistics.interval(shift, alpha)
    p = statistics.p_values(shift)
    return {
        "responded": found["responded"],
        "latency_ms": time_ms(found["first"] - design.onset_step),
        "control_latency_ms": time_ms(found["control_first"] - design.onset_step),
        "shift_ms": shift.mean,
        "shift_low_ms": low,
        "shift_high_ms": high,
        "shift_p": p,
        "shift_q": statistics.q_values(p),
    }
