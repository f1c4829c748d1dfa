"""The tables of a screen's conditions and trials, from their records."""

import numpy as np
import pandas as pd

from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.records import ignited_trials


def conditions(design: Design, first: int, records: np.ndarray) -> pd.DataFrame:
    rows = []
    for condition in map(design.condition, range(first, first + len(records))):
        gain, hz = design.levels[condition.level]
        name = "control" if condition.candidate is None else design.candidates.names[condition.candidate]
        rows.append(
            (condition.number, name, gain, np.nan if hz is None else hz, condition.draw, condition.shuffle)
        )
    return pd.DataFrame(
        rows, columns=["condition", "candidate", "gain", "stimulus_hz", "draw", "shuffle"]
    ).assign(
        spikes=records["spikes"].sum(axis=1),
        most_active_cells=records["active"].max(axis=1),
        ignited=ignited_trials(design, records),
    )


def trials(design: Design, first: int, records: np.ndarray) -> pd.DataFrame:
    condition, trial, readout = np.indices(records["counts"].shape, np.int64).reshape(3, -1)
    untested = np.isnan(ignited_trials(design, records))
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
        ignited=pd.arrays.BooleanArray(records["late"][condition, trial] > 0, untested[condition]),
    )
