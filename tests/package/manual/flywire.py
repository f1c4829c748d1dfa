"""A small synthetic connectome, under the names that the manual's examples fetch and read."""

import shutil
from pathlib import Path

import numpy as np
from support import loopback

from bitforbit import brain
from bitforbit.brain.connectome import datasets

ROOT = Path(__file__).parents[3]


def _synthetic():
    """Cells with the annotations that the examples select by, and each edge's ends and synapses."""
    cns = brain.synthetic(3000, 60_000, seed=3)
    cells = cns.neurons
    ids = 720575940600000000 + cells["id"].to_numpy()
    kinds = cells["type"].astype(object).to_numpy(copy=True)
    kinds[:3] = "CB0393", "DNg13", "DNge031"
    superclass = cells["superclass"].astype(object).replace({"cb_motor": "motor", "vnc_motor": "motor"})
    subclass = cells["subclass"].astype(object).mask(cells["class"] == "gustatory", "sugar/water")
    cells = cells.assign(id=ids, type=kinds, superclass=superclass, subclass=subclass)
    return cells, np.repeat(ids, np.diff(cns.row_starts)), ids[cns.targets], cns.counts


def _codex_files(cells, pre, post, synapses):
    ids = cells["id"]
    classes = {
        "super_class": cells["superclass"],
        "class": cells["class"],
        "sub_class": cells["subclass"],
        "side": cells["side"],
    }
    tables = [
        {"root_id": ids, "nt_type": cells["transmitter"]},
        {"root_id": ids, **classes},
        {"root_id": ids, "primary_type": cells["type"]},
        {"pre_root_id": pre, "post_root_id": post, "syn_count": synapses},
    ]
    names = datasets.DATASETS["flywire-783"].files
    return {name: loopback.saved(each, name) for name, each in zip(names, tables, strict=True)}


def publish(patch, server, own=None):
    loopback.publish(patch, server, "malecns")
    files = loopback.publish(patch, server, "flywire-783", _codex_files(*own or _synthetic()))
    Path("downloads/flywire").mkdir(parents=True)
    for name, content in files.items():
        Path("downloads/flywire", name).write_bytes(content)
    shutil.copytree(ROOT / "examples", "examples")
    brain.fetch("flywire-783")
