"""A synthetic connectome in the original program's files, and short experiments on it."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from bitforbit.brain.shiu import run_exp

IDS = (720575940600000000 + np.random.default_rng(1).choice(10**8, 60, replace=False)).tolist()  # unsorted
SHORT = {"t_run": 0.03, "n_run": 2}
FILES = "Completeness.csv", "Connectivity.parquet"


def write_edges(seed):
    rng = np.random.default_rng(seed)
    pre, post = rng.integers(0, len(IDS), (2, 700))
    weight = np.where(pre % 5 == 4, -1, 1) * rng.integers(1, 120, pre.size)
    edges = {"Presynaptic_Index": pre, "Postsynaptic_Index": post, "Excitatory x Connectivity": weight}
    pd.DataFrame(edges).groupby(list(edges)[:2], as_index=False).sum().to_parquet(FILES[1])


def run(name="a", cells=IDS[:6], **options):
    defaults = {"path_comp": FILES[0], "path_con": FILES[1], "params": SHORT, "seed": 0, "device": "cpu"}
    return run_exp(name, cells, "results", **defaults | options)


def spikes_in(path):
    return pd.read_parquet(path).drop(columns="exp_name")


def record_of(path):
    return json.loads(pq.read_schema(path).metadata[b"bitforbit"])
