"""Each candidate's effect on each read-out, against its control and against the nulls."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.screens import statistics
from bitforbit.brain.screens.conditions import Conditions
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.records import Records, ignited_trials
from bitforbit.brain.screens.statistics import Paired

Columns = dict[str, np.ndarray]  # Each broadcasts to [candidate, read-out].

MUTE = "mute: no known transmitter or sign, so its spikes reach no cell"
PERHAPS_MUTE = "perhaps mute: run the screen again to find out"
IDENTICAL = "identical trials, so no test"


class _Nulls(NamedTuple):
    name: str
    draws: int
    change: np.ndarray  # [candidate, read-out], summed over the draws
    as_large: np.ndarray  # [candidate, read-out]: the draws whose change is as large as the candidate's
    ignited: np.ndarray  # [candidate]: the draws that ignited; for a shuffle, its own control counts too


def effects(design: Design, records: Records, alpha: float) -> pd.DataFrame:
    """A row for each read-out, level and candidate, in that order; the largest effects come first."""
    shape = len(design.readouts), design.n_levels, len(design.candidates)
    table: dict[str, np.ndarray] = {}
    for level in range(design.n_levels):  # An atlas has millions of rows, so only the result is held whole.
        order, columns = _level(design, records, level, alpha)
        for name, values in columns.items():
            if name not in table:
                table[name] = np.empty(shape, values.dtype)
            table[name][:, level] = np.take_along_axis(np.broadcast_to(values, order.shape), order, 0).T
    table["rank"][:] = np.arange(1, shape[2] + 1)
    table = {name: values.ravel() for name, values in table.items()}

    for name in "q", "shift_q", "matched_q", "shuffled_q":
        if name in table:
            table[name] = statistics.q_values(table[name])
    table["significant"] &= table["q"] <= alpha
    tests = int(np.count_nonzero(~np.isnan(table["p"]))) or 1
    rate = Paired(np.array([design.request.trials]), table["effect_hz"], table["joint_low_hz"])
    table["joint_low_hz"], table["joint_high_hz"] = statistics.interval(rate, alpha / tests)
    # With its dtype given, a column of text stays a pointer a row.
    series = {name: pd.Series(values, dtype=values.dtype, copy=False) for name, values in table.items()}
    return pd.DataFrame(series, copy=False)


def _level(design: Design, records: Records, level: int, alpha: float) -> tuple[np.ndarray, Columns]:
    """The candidates in order of rank, as [rank, read-out], and their columns.

    Those that depend on all levels hold what `effects` works them out from: each q holds its p, the joint
    interval the standard error, and `significant` whether the row is free of ignition.
    """
    first, trials, mute = design.control(0, level), design.request.trials, design.all_mute[:, None]
    control, fixed_input = records.read(first), design.has_fixed_input(level)
    chunks = [compare(design, chunk, control, fixed_input) for chunk in _candidates(design, records, first)]
    raw = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    control_spikes, control_ignited = control["counts"].sum(axis=1), ignited_trials(design, control)

    hz = design.readouts.hz_per_spike(design.request.duration_ms)
    measured_hz = np.where(mute, np.nan, hz)  # An effect of 0 would only show that the sign is unknown.
    error = np.where(raw["identical"], np.nan, raw["error"]) * measured_hz
    rate = Paired(np.array([[trials]]), raw["change"] / trials * measured_hz, error)
    (low, high), p = statistics.interval(rate, alpha), statistics.p_values(rate)
    gain, stimulus_hz = np.array(design.levels[level], float)
    columns = {
        "readout": np.array(design.readouts.names, object),
        "gain": gain,
        "stimulus_hz": stimulus_hz,
        "rank": np.zeros(1, np.int32),
        "candidate": np.array(design.candidates.names, object)[:, None],
        "type": np.array(design.labels, object)[:, None],
        "cells": design.candidates.sizes.astype(np.int32)[:, None],
        "condition": np.arange(first + 1, first + 1 + len(mute), dtype=np.int32)[:, None],
        "control_hz": control_spikes / trials * hz,
        "rate_hz": (control_spikes + raw["change"]) / trials * measured_hz,
        "effect_hz": rate.mean,
        "low_hz": low,
        "high_hz": high,
        "joint_low_hz": error,
        "joint_high_hz": error,
        "p": p,
        "q": p,
        "significant": ~((raw["ignited"] > 0) | (control_ignited > 0)),
        "ignited": raw["ignited"].astype(np.float32),
        "control_ignited": control_ignited.astype(np.float32),
    }
    if design.latencies:
        columns |= _latency_columns(design, raw, control, alpha)
    nulls = list(_nulls(design, records, level, raw["change"]))
    for null, count, change, as_large, _ in nulls:
        p = np.where(mute, np.nan, (1 + as_large) / (1 + count))
        columns |= {f"{null}_hz": change / (count * trials) * measured_hz, f"{null}_p": p, f"{null}_q": p}
    columns["mute_cells"] = design.mute_cells.astype(np.float32)[:, None]
    columns["note"] = _notes(design, raw, control_ignited[0], nulls)
    columns["effect_share"] = np.where(mute, np.nan, statistics.share(raw["change"], control_spikes))
    columns |= {"side": np.array(design.sides, object)[:, None], **design.readouts.annotations}
    # Ranked on integers, so that the order is the same on any machine.
    return np.argsort(np.where(mute, 1, -np.abs(raw["change"])), axis=0, kind="stable"), columns


def _candidates(design: Design, records: Records, control: int, draw: int = 0) -> Iterator[np.ndarray]:
    """The records of a block's candidates, or of one round of their matched draws, a few at a time."""
    count = len(design.candidates)
    return (chunk for _, chunk in records.chunks(control + 1 + draw * count, count))


def _nulls(design: Design, records: Records, level: int, observed: np.ndarray) -> Iterator[_Nulls]:
    rounds = {
        "matched": [(design.control(0, level), draw + 1) for draw in range(design.matched)],
        "shuffled": [(design.control(shuffle + 1, level), 0) for shuffle in range(design.shuffles)],
    }
    for null in filter(rounds.get, rounds):
        total, as_large = np.zeros((2, *observed.shape), np.int64)
        ignited = np.zeros(len(observed), np.int64)
        for first, draw in rounds[null]:
            control, spikes, trials = records.read(first), [], []
            for chunk in _candidates(design, records, first, draw):
                spikes.append(chunk["counts"].sum(axis=1))
                trials.append(ignited_trials(design, chunk))
            change = np.concatenate(spikes) - control["counts"].sum(axis=1)
            total += change
            as_large += np.abs(change) >= np.abs(observed)
            ignited += (np.concatenate(trials) > 0) | (not draw and ignited_trials(design, control)[0] > 0)
        yield _Nulls(null, len(rounds[null]), total, as_large, ignited)


def compare(
    design: Conditions, chunk: np.ndarray, control: np.ndarray, fixed_input: bool | np.ndarray
) -> Columns:
    """Records against their control, or each against its own. Changes are in spikes and steps."""

    def constant(field: str) -> np.ndarray:
        ours, theirs = ((side[field] == side[field][:, :1]).all(axis=1) for side in (chunk, control))
        return ours & theirs

    # Trials that repeat each other are one observation. Random input to other cells does not change that.
    repeats = ((constant("spikes") & constant("active")) | fixed_input)[:, None]
    differences = chunk["counts"] - control["counts"]  # [condition, trial, read-out]
    raw = {
        "change": differences.sum(axis=1),
        "error": statistics.paired(differences).error,
        "identical": repeats & constant("counts"),
        "ignited": ignited_trials(design, chunk)[:, None],
    }
    if design.recording.latencies:
        steps, before = chunk["first_steps"], control["first_steps"]
        shift = statistics.paired(steps - before, (steps >= 0) & (before >= 0))
        raw |= {
            "responded": (steps >= 0).sum(axis=1),
            "first_step": _median_step(steps),
            "shift_pairs": shift.pairs,
            "shift": shift.mean,
            "shift_error": np.where(repeats & constant("first_steps"), np.nan, shift.error),
        }
    return raw


def _median_step(steps: np.ndarray) -> np.ndarray:
    """Over the trials in which the read-out fired, or NaN."""
    return np.ma.median(np.ma.masked_less(steps, 0), axis=1).astype(float).filled(np.nan)


def _latency_columns(design: Design, raw: Columns, control: np.ndarray, alpha: float) -> Columns:
    time_ms, mute = design.request.parameters.time_ms, design.all_mute[:, None]

    def measured_ms(steps: np.ndarray) -> np.ndarray:
        return np.where(mute, np.nan, time_ms(steps))

    shift = Paired(raw["shift_pairs"], measured_ms(raw["shift"]), measured_ms(raw["shift_error"]))
    (low, high), p = statistics.interval(shift, alpha), statistics.p_values(shift)
    return {
        "responded": raw["responded"],
        "latency_ms": measured_ms(raw["first_step"] - design.onset_step),
        "control_latency_ms": time_ms(_median_step(control["first_steps"]) - design.onset_step),
        "shift_ms": shift.mean,
        "shift_low_ms": low,
        "shift_high_ms": high,
        "shift_p": p,
        "shift_q": p,
    }


def _notes(design: Design, raw: Columns, control_ignited: float, nulls: list[_Nulls]) -> np.ndarray:
    """Why a row has no number or no test, or is no ordinary effect."""
    notes = np.full((2, len(design.candidates), 1), MUTE, object)  # for varying and for identical trials
    sizes = design.candidates.sizes
    for index in np.flatnonzero(~design.all_mute):
        remarks = []
        if raw["ignited"][index, 0] > 0 or control_ignited > 0:
            remarks.append("ignited" if raw["ignited"][index, 0] > 0 else "control ignited")
        for null in nulls:
            if null.ignited[index]:
                remarks.append(f"{null.ignited[index]:,} of {null.draws:,} {null.name} nulls ignited")
        if design.mute_cells[index] > 0:
            remarks.append(f"{design.mute_cells[index]:,} of {sizes[index]:,} cells mute")
        elif np.isnan(design.mute_cells[index]) and not raw["change"][index].any():
            remarks.append(PERHAPS_MUTE)
        notes[:, index, 0] = "; ".join(remarks), "; ".join([*remarks, IDENTICAL])
    return np.where(raw["identical"] & (design.request.trials > 1), notes[1], notes[0])
