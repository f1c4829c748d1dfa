"""Firing rates from spikes, after checking that the spikes fit the length and number of trials."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.shiu import results
from bitforbit.brain.shiu.params import STEP_S, duration_s, trial_count
from bitforbit.core.errors import Error

# Input is constant through an experiment, so its pauses are alike throughout. Among N independent spikes,
# a last pause five times the longest before it has a chance of about N^-5. One burst could pass for a whole
# trial, so some cell must have fired more often than a burst explains.
_PAUSE_RATIO, _MIN_SPIKES = 5, 50
_REMEDY = "Give the t_run and n_run that the experiment ran with."


def get_rate(
    df: pd.DataFrame, t_run: Any, n_run: int, flyid2name: Mapping[int, str] | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compute each cell's mean firing rate over the trials, and its standard deviation.

    Args:
        df: Spikes, from `load_exps`. They may be narrowed to some cells, the first trials or a span of time.
        t_run: The length of a trial, or of that span: a quantity, or a number of seconds.
        n_run: The number of trials. One in which a cell was silent counts as 0 Hz.
        flyid2name: Names of cells by id, which become a first column `name`.

    Returns:
        The mean rates and their population standard deviations, in Hz. Each frame has a row for each cell
            that fired (index `flyid`), and a column for each experiment that has any spike.

    Raises:
        bitforbit.Error: `t_run` or `n_run` contradicts an experiment's recorded settings or its spikes, or
            an experiment was loaded twice.

    Examples:
        >>> from bitforbit import brain
        >>> from bitforbit.brain.shiu import get_rate, load_exps, ms, run_exp
        >>> cns, params = brain.synthetic(500, 4000), {"t_run": 100 * ms, "n_run": 5}
        >>> spikes = load_exps([run_exp("one", cns.ids[:3], "results", cns, params=params)])
        >>> rate, deviation = get_rate(spikes, **params)
        >>> bool(100 < rate.loc[cns.ids[0], "one"] < 200)  # The input is 150 Hz.
        True
    """
    seconds, trials = duration_s(t_run), trial_count(n_run)
    if not isinstance(df, pd.DataFrame):
        raise Error(f"df is a {type(df).__name__}. Give the result of load_exps.")
    if not isinstance(flyid2name, Mapping | pd.Series | None):
        raise Error(f"flyid2name is a {type(flyid2name).__name__}. Give a dict from ids to names.")
    spikes = results.checked(df, "df", results.SCHEMA.names[1:])
    _check_experiments(spikes, df.attrs.get(results.KEY, {}), seconds, trials)
    counts = spikes.groupby(["flywire_id", "exp_name", "trial"], observed=True).size()
    total, squares = (
        powers.groupby(level=[0, 1], observed=True).sum().unstack(fill_value=0).rename_axis(index="flyid")
        for powers in (counts, counts**2)
    )
    # Integer arithmetic up to the square root, so that equal trials give a deviation of exactly 0.
    frames = total / (trials * seconds), (trials * squares - total**2) ** 0.5 / (trials * seconds)
    if flyid2name is not None and len(flyid2name):
        if "name" in total:
            raise Error("An experiment is called 'name', as the column of names is. Rename it in df.")
        names = {str(cell): name for cell, name in flyid2name.items()}  # JSON's keys are text.
        for frame in frames:
            frame.insert(0, "name", [names.get(str(cell), "") for cell in frame.index])
    return frames


def _check_experiments(spikes: pd.DataFrame, records: Mapping[str, Any], seconds: float, trials: int) -> None:
    by_name = spikes.groupby("exp_name", observed=True)
    sizes = {str(name): size for name, size in by_name.size().items()}
    # A frame that has lost rows may have been narrowed to fewer trials or a shorter time.
    narrowed = any(size < records.get(name, {}).get("spikes", 0) for name, size in sizes.items())
    for label, experiment in by_name:
        name = str(label)
        record, first, last = records.get(name, {}), experiment["trial"].min(), experiment["trial"].max()
        if record.get("doubled"):
            raise Error(f"df holds {name!r} twice, so its rates would add up. Load only one of its files.")
        is_recorded = len(experiment) <= record.get("spikes", 0)  # With more rows, trials have been pooled.
        for key, given in (("t_run", seconds), ("n_run", trials)) if is_recorded else ():
            if not math.isclose(given, record[key]) and (given > record[key] or not narrowed):
                raise Error(f"{key} is {given:.10g}, but {name!r} ran with {record[key]:.10g}. {_REMEDY}")
        if first < 0 or last >= trials:
            trial = first if first < 0 else last
            raise Error(
                f"{name!r} has spikes of trial {trial}, but n_run is {trials}, and trials count from 0. "
                + _REMEDY
            )
        if "t" in experiment and experiment["t"].dtype.kind == "f":
            if (span := experiment["t"].max() - experiment["t"].min()) > seconds + STEP_S / 2:
                raise Error(f"t_run is {seconds:g} s, but the spikes of {name!r} span {span:g} s. {_REMEDY}")
            if not is_recorded:
                _check_silence(name, experiment, seconds, trials)


def _check_silence(name: str, spikes: pd.DataFrame, seconds: float, trials: int) -> None:
    """Without a record, too large a `t_run` or `n_run` shows as a silence that the spikes make unlikely."""
    end, active_trials = spikes["t"].max() + STEP_S, spikes["trial"].max() + 1
    silence = max(seconds - end, (trials - active_trials) * seconds)
    if silence <= _PAUSE_RATIO * STEP_S or spikes["flywire_id"].value_counts().max() < _MIN_SPIKES:
        return
    end_to_end = np.sort(spikes["trial"].to_numpy() * end + spikes["t"].to_numpy())
    longest_pause = np.diff(end_to_end, prepend=0, append=active_trials * end).max()
    if silence > _PAUSE_RATIO * longest_pause:
        raise Error(
            f"t_run is {seconds:g} s and n_run is {trials}, but {name!r} fires steadily for {end:.4g} s in "
            f"each of {active_trials} trials, and never after. {_REMEDY}"
        )
