"""Writes and reads result files in the original program's format: Parquet, with a row for each spike."""

import itertools
import json
import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit.brain.connectome.load import PathLike
from bitforbit.brain.results.run import Run
from bitforbit.brain.shiu.params import STEP_S
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable, user_path

KEY = "bitforbit"  # of the record in a file's metadata, and of the experiments in a frame's attrs
SCHEMA = pa.schema(
    {"t": pa.float64(), "trial": pa.int64(), "flywire_id": pa.int64(), "exp_name": pa.string()}
)


def parquet_of(run: Run, exp_name: str, record: dict[str, Any]) -> bytes:
    """The file's bytes, sorted by trial, cell and time. Only one trial is in memory uncompressed."""
    schema, sink = SCHEMA.with_metadata({KEY: json.dumps(record)}), pa.BufferOutputStream()
    pieces = (piece for block in run.iter_spikes() for piece in block.groupby("trial"))
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for _, of_trial in itertools.groupby(pieces, lambda piece: piece[0]):
            spikes = pd.concat(block for _, block in of_trial).sort_values("id", kind="stable")
            # Multiplied, as in Brian2: dividing by 10,000 changes the last bit of a third of the times.
            t, names = spikes["step"] * STEP_S, pa.repeat(exp_name, len(spikes))
            writer.write_table(pa.table([t, spikes["trial"], spikes["id"], names], schema=schema))
    return sink.getvalue().to_pybytes()


def load_exps(l_pqt: Iterable[PathLike] | PathLike) -> pd.DataFrame:
    """Read result files of `run_exp`, or of the original program, into one frame of spikes.

    Args:
        l_pqt: The paths of the Parquet files, or one path.

    Returns:
        A row for each spike: `t` in seconds, `trial`, `flywire_id` (which later versions of the original
            call `database_id`) and `exp_name`. The frame's `attrs` hold each experiment's recorded `t_run`
            and `n_run`, which `get_rate` checks.

    Raises:
        bitforbit.Error: A file is missing, damaged, or no table of spikes.

    Warns:
        UserWarning: Two files hold the same trials of one `exp_name`.

    Examples:
        >>> from bitforbit import brain
        >>> from bitforbit.brain.shiu import load_exps, run_exp
        >>> cns = brain.synthetic(500, 4000)
        >>> path = run_exp("one", cns.ids[:3], "results", cns, params={"t_run": 0.05, "n_run": 2})
        >>> load_exps([path]).columns.tolist()
        ['t', 'trial', 'flywire_id', 'exp_name']
    """
    paths = list(l_pqt) if isinstance(l_pqt, Iterable) and not isinstance(l_pqt, str) else [l_pqt]
    if not paths:
        raise Error("l_pqt is empty. Give the paths of the .parquet files that run_exp wrote.")
    frames, experiments = [], dict[str, dict[str, Any]]()
    first_file: dict[tuple[str, int], int] = {}  # by experiment and trial
    for number, path in enumerate(paths):
        spikes, record = read(path)
        frames.append(spikes)
        for label, trials in spikes.groupby("exp_name", observed=True)["trial"]:
            name = str(label)
            earlier = min(first_file.setdefault((name, trial), number) for trial in trials.unique())
            if earlier < number:
                experiments[name] = {"doubled": True}
                warnings.warn(
                    f"{paths[earlier]} and {path} both hold the experiment {name!r}, so get_rate cannot tell "
                    "their spikes apart. Load one, or give them different values of exp_name.",
                    stacklevel=2,
                )
            elif name in experiments:  # Further trials, so one file's record no longer describes it.
                experiments[name].pop("spikes", None)
            else:
                experiments[name] = record and {
                    "t_run": record["duration_ms"] / 1000,
                    "n_run": record["n_run"],
                    "spikes": len(trials),
                }
    joined = pd.concat(frames, ignore_index=True)
    joined.attrs = {KEY: experiments}
    return joined


def read(path: object) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A file's spikes, and its record of settings, which is empty for the original program's files."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"l_pqt holds {path!r:.60}. Give the paths of the .parquet files that run_exp wrote.")
    try:
        file = user_path(path).open("rb")
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(path, error, "Give the path of a result file.") from error
    try:
        with file:
            table = pq.ParquetFile(file).read()
        record = dict(json.loads((table.schema.metadata or {}).get(KEY.encode(), "{}")))
        if record:
            record |= {"duration_ms": float(record["duration_ms"]), "n_run": int(record["n_run"])}
        return checked(table.to_pandas(), str(path), SCHEMA.names).astype({"t": np.float64}), record
    except (pa.ArrowException, OSError, ValueError, TypeError, KeyError) as error:
        raise Error(
            f"{path} is no Parquet file of spikes, or is damaged ({error}). If its run was cut short, delete "
            "it, or run it again with force_overwrite=True."
        ) from error


def checked(frame: pd.DataFrame, source: str, needed: list[str]) -> pd.DataFrame:
    """The spikes with exact integer ids and trials, and an experiment's name in every row."""
    if "flywire_id" not in frame:
        frame = frame.rename(columns={"database_id": "flywire_id"})
    if missing := [column for column in needed if list(frame.columns).count(column) != 1]:
        raise Error(
            f"{source} needs one column {missing[0]}. Give the results of run_exp, which have "
            f"{', '.join(SCHEMA.names)}. Its columns: {', '.join(map(str, frame.columns[:40])) or 'none'}."
        )
    for column in needed:
        if (blank := frame[column].isna().to_numpy()).any():
            raise Error(f"{source}, row {blank.argmax()}: {column} is blank. Fill it in, or remove the row.")
    return frame.assign(**{column: _integers(frame[column], source) for column in ("trial", "flywire_id")})


def _integers(column: pd.Series, source: str) -> np.ndarray:
    values = np.asarray(column)
    if values.dtype.kind == "f" and (abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        raise Error(
            f"{source}: {column.name} is {values.dtype}, and has been rounded. Load the result files again, "
            "and keep the column as integers."
        )
    try:
        return pa.array(values.astype(str) if values.dtype == object else values).cast(pa.int64()).to_numpy()
    except pa.ArrowException as error:
        raise Error(f"{source}: {column.name} must hold whole numbers ({error}). Correct it.") from None
