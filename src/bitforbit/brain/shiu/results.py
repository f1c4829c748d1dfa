"""The original's result files: a row for each spike, and the rates that they give."""

import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit.brain.connectome.io import ids
from bitforbit.brain.connectome.io.table import Column
from bitforbit.brain.connectome.load import PathLike
from bitforbit.brain.results.run import Run
from bitforbit.brain.shiu.params import STEP_S, duration_s, trial_count
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable

_SCHEMA = pa.schema(
    {"t": pa.float64(), "trial": pa.int64(), "flywire_id": pa.int64(), "exp_name": pa.string()}
)
_OTHER_ID = "database_id"  # as later versions of the original call it


def parquet_of(run: Run, exp_name: str, record: str) -> bytes:
    """Rows go by trial, cell and time. Only one trial's are in memory uncompressed."""
    schema, sink = _SCHEMA.with_metadata({"bitforbit": record}), pa.BufferOutputStream()
    pieces = (piece for block in run.iter_spikes() for piece in block.groupby("trial"))
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for _, of_trial in itertools.groupby(pieces, lambda piece: piece[0]):
            spikes = pd.concat(block for _, block in of_trial).sort_values("id", kind="stable")
            # Multiplied, as Brian2 does: dividing by 10,000 gives a third of the times another last bit.
            t, names = spikes["step"] * STEP_S, pa.repeat(exp_name, len(spikes))
            writer.write_table(pa.table([t, spikes["trial"], spikes["id"], names], schema=schema))
    return sink.getvalue().to_pybytes()


def load_exps(l_pqt: Iterable[PathLike] | PathLike) -> pd.DataFrame:
    """The spikes of these result files, ours or the original's, in one frame."""
    paths = list(l_pqt) if isinstance(l_pqt, Iterable) and not isinstance(l_pqt, str) else [l_pqt]
    if not paths:
        raise Error("l_pqt is empty. Give the paths of the .parquet files that run_exp wrote.")
    frames = [_read(path) for path in paths]
    first_file: dict[str, object] = {}
    for path, frame in zip(paths, frames, strict=True):
        for name in frame["exp_name"].unique():
            if name in first_file:
                warnings.warn(
                    f"{first_file[name]} and {path} both hold the experiment {name!r}, so get_rate will add "
                    "their spikes up. Load one, or give them different values of exp_name.",
                    stacklevel=2,
                )
            first_file.setdefault(name, path)
    return pd.concat(frames, ignore_index=True)


def _read(path: object) -> pd.DataFrame:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"l_pqt holds {path!r:.60}. Give the paths of the .parquet files that run_exp wrote.")
    try:
        file = Path(path).expanduser().open("rb")
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(path, error, "Give the path of a result file.") from error
    try:
        with file:
            frame = _checked(pq.ParquetFile(file).read().to_pandas(), str(path), _SCHEMA.names)
        return frame.astype({"t": np.float64})
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        raise Error(
            f"{path} is no Parquet file of spikes, or is damaged ({error}). If its run was cut short, run it "
            "again with force_overwrite=True."
        ) from error


def _checked(frame: pd.DataFrame, name: str, needed: list[str]) -> pd.DataFrame:
    """With exact integers for ids and trials, and a name in every row."""
    if "flywire_id" not in frame:
        frame = frame.rename(columns={_OTHER_ID: "flywire_id"})
    if missing := [column for column in needed if list(frame.columns).count(column) != 1]:
        raise Error(
            f"{name} needs one column {missing[0]}. Give the results of run_exp, which have "
            f"{', '.join(_SCHEMA.names)}. Its columns: {', '.join(map(str, frame.columns[:40])) or 'none'}."
        )
    if (blank := frame["exp_name"].isna().to_numpy()).any():
        raise Error(f"{name}, row {blank.argmax()}: exp_name is blank. Fill it in, or remove the row.")

    def column(label: str) -> Column:
        values = frame[label] if frame[label].dtype.kind in "iuf" else frame[label].astype(str)
        array = pa.chunked_array(pa.array(values, from_pandas=True)).combine_chunks()
        text = pa.types.is_large_string(array.type)
        return Column(name, label, array.cast(pa.string()) if text else array, np.arange(len(frame)))

    return frame.assign(trial=ids.integers(column("trial")), flywire_id=ids.ids(column("flywire_id")))


def get_rate(
    df: pd.DataFrame, t_run: Any, n_run: int, flyid2name: Mapping[int, str] | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each cell's mean rate in Hz over the trials, and the population deviation of that rate.

    Both frames have a row for each cell that fired in any experiment, a column for each experiment and, given
    `flyid2name`, a first column `name`. A trial in which a cell was silent counts as 0.
    """
    seconds, trials = duration_s(t_run), trial_count(n_run)
    if not isinstance(df, pd.DataFrame):
        raise Error(f"df is a {type(df).__name__}. Give the result of load_exps.")
    if not isinstance(flyid2name, Mapping | pd.Series | None):
        raise Error(f"flyid2name is a {type(flyid2name).__name__}. Give a dict from ids to names.")
    spikes = _checked(df, "df", _SCHEMA.names[1:])
    if (outside := ~spikes["trial"].between(0, trials - 1)).any():
        raise Error(
            f"df has spikes of trial {spikes['trial'][outside].max()}, but n_run is {trials} and trials "
            "count from 0. Give the n_run that the experiments ran with."
        )
    counts = spikes.groupby(["flywire_id", "exp_name", "trial"], observed=True).size()
    total, squares = (
        each.groupby(level=[0, 1], observed=True).sum().unstack(fill_value=0).rename_axis(index="flyid")
        for each in (counts, counts**2)
    )
    # Whole numbers up to the root, so that equal trials give a deviation of exactly 0.
    frames = total / (trials * seconds), (trials * squares - total**2) ** 0.5 / (trials * seconds)
    if flyid2name is not None and len(flyid2name):
        if "name" in total:
            raise Error("An experiment is called 'name', as the column of names is. Rename it in df.")
        names = {str(each): name for each, name in flyid2name.items()}  # JSON's keys are text.
        for frame in frames:
            frame.insert(0, "name", [names.get(str(each), "") for each in frame.index])
    return frames
