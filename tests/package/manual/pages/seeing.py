"""A synthetic eye of 25 columns, wired as the synthetic network of the tests, with one motor neuron."""

from pathlib import Path

import numpy as np
import pandas as pd
from support import lobes


def connectome():
    """The cells, and each edge's ends and synapses. It also writes their table of columns."""
    kinds = np.repeat(["R1-6", "L1", "Mi1", "Mi4", "T4a", "DNp01"], [25] * 5 + [1])
    ids, columns = 720575940600000001 + 7 * np.arange(kinds.size), np.arange(25)
    cells = pd.DataFrame({"id": ids, "type": kinds, "side": "right", "class": "visual"})
    cells["superclass"] = np.select([kinds == "R1-6", kinds == "DNp01"], ["sensory", "motor"], "optic")
    cells["subclass"] = np.where(kinds == "R1-6", "photo_receptor", None)
    cells["transmitter"] = np.where(np.isin(kinds, ["L1", "Mi4"]), "GABA", "ACH")
    pre = np.concatenate([columns + 25 * kind for kind in (0, 1, 1, 2, 3, 3)])
    post = np.concatenate([*(columns + 25 * kind for kind in (1, 2, 3, 4, 4)), np.full(25, 125)])
    table = {
        "root_id": ids[25:125],
        "hemisphere": "right",
        "p": np.tile(columns // 5, 4),
        "q": np.tile(columns % 5, 4),
    }
    pd.DataFrame(table).to_csv("column_assignment.csv.gz", index=False)
    return cells, ids[pre], ids[post], np.full(pre.size, 20)


def prepare():
    lobes.write_network(Path("flyvis-0000"))


def check(names, out):
    assert names["fly"].time_ms == 200
    assert "T4a" in out and Path("graded/selectivity.csv").exists()
