"""Records as data frames."""

import numpy as np
import pandas as pd

from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.effects import ignited_trials
from bitforbit.brain.screens.records import UNTESTED


def conditions(design: Design, first: int, records: np.ndarray) -> pd.DataFrame:
    rows = []
    for each in map(design.condition, range(first, first + len(records))):
        gain, hz = design.levels[each.level]
        name = "control" if each.candidate is None else design.candidates.names[each.candidate]
        rows.append((each.number, name, gain, np.nan if hz is None else hz, each.draw, each.shuffle))
    return pd.DataFrame(
        rows, columns=["condition", "candidate", "gain", "stimulus_hz", "draw", "shuffle"]
    ).assign(
        spikes=records["spikes"].sum(axis=1),
        most_active_cells=records["active"].max(axis=1),
        ignited=ignited_trials(records),
    )


def trials(design: Design, first: int, records: np.ndarray) -> pd.DataFrame:
    condition, trial, readout = np.indices(records["counts"].shape, np.int64).reshape(3, -1)
    late = records["late"][condition, trial]
    columns = {
        "condition": first + condition,
        "trial": trial,
        "readout": pd.Categorical.from_codes(readout, list(design.readouts.names)),
        "spikes": records["counts"].ravel(),
    }
    if design.latencies:
        steps = records["first_steps"].ravel()
        columns["first_spike_ms"] = np.where(steps < 0, np.nan, design.request.parameters.time_ms(steps))
    return pd.DataFrame(columns).assign(
        all_spikes=records["spikes"][condition, trial],
        active_cells=records["active"][condition, trial],
        ignited=pd.arrays.BooleanArray(late > 0, late == UNTESTED),
    )
