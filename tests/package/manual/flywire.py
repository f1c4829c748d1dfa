"""A small synthetic connectome, under the names that the manual's examples fetch and read."""

import shutil
from pathlib import Path

import numpy as np
from support import loopback

from bitforbit import brain
from bitforbit.brain.connectome import datasets

ROOT = Path(__file__).parents[3]


def _codex_files():
    """A synthetic brain with the annotations that the examples select by, as FlyWire's four files."""
    cns = brain.synthetic(3000, 60_000, seed=3)
    cells = cns.neurons
    ids = 720575940600000000 + cells["id"].to_numpy()
    kinds = cells["type"].astype(object).to_numpy(copy=True)
    kinds[:3] = "CB0393", "DNg13", "DNge031"
    superclass = cells["superclass"].astype(object).replace({"cb_motor": "motor", "vnc_motor": "motor"})
    subclass = cells["subclass"].astype(object).mask(cells["class"] == "gustatory", "sugar/water")
    classes = {
        "super_class": superclass,
        "class": cells["class"],
        "sub_class": subclass,
        "side": cells["side"],
    }
    pre = np.repeat(ids, np.diff(cns.row_starts))
    tables = [
        {"root_id": ids, "nt_type": cells["transmitter"]},
        {"root_id": ids, **classes},
        {"root_id": ids, "primary_type": kinds},
        {"pre_root_id": pre, "post_root_id": ids[cns.targets], "syn_count": cns.counts},
    ]
    names = datasets.DATASETS["flywire-783"].files
    return {name: loopback.saved(each, name) for name, each in zip(names, tables, strict=True)}


def publish(patch, server):
    loopback.publish(patch, server, "malecns")
    files = loopback.publish(patch, server, "flywire-783", _codex_files())
    Path("downloads/flywire").mkdir(parents=True)
    for name, content in files.items():
        Path("downloads/flywire", name).write_bytes(content)
    shutil.copytree(ROOT / "examples", "examples")
    brain.fetch("flywire-783")
