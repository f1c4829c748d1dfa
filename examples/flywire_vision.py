"""Motion and looming on FlyWire's wiring and on a shuffle of it, with flyvis's parameters and nothing fitted.

    python flywire_vision.py flywire-783 column_assignment.csv.gz flyvis-0000

The shuffle keeps each cell's number of edges with each type, and loses only where its partners lie.
"""

import itertools
import sys

import numpy as np
import pandas as pd

from bitforbit import brain

READOUTS = {"LC4": "type=LC4", "LPLC2": "type=LPLC2", "descending": "superclass=descending"}
CENTRE_DEG, HOLD_MS = (64, 0), 1000


def shuffled(cns: brain.Connectome, seed: int = 0) -> brain.Connectome:
    """Swap the targets of edges that join the same two types on the same side."""
    edges, cells = cns.edges(), cns.neurons
    kinds = cells.groupby(["type", "side"], dropna=False, observed=True).ngroup().to_numpy()
    group = kinds[cns.indices(edges["pre"])] * kinds.size + kinds[cns.indices(edges["post"])]
    post, chance = edges["post"].to_numpy(copy=True), np.random.default_rng(seed).random(group.size)
    post[np.argsort(group, kind="stable")] = post[np.lexsort([chance, group])]
    columns = ["id", "type", "superclass", "class", "subclass", "side", "sign"]
    return brain.Connectome.from_frames(cells[columns], edges.assign(post=post), name="shuffled")


def discs(cns: brain.Connectome, lobes: brain.Graded) -> pd.DataFrame:
    """Spikes while a disc looms from 5 to 90 degrees, and while it recedes."""
    rows = []
    for (shade, intensity), ms, motion in itertools.product(
        {"dark": 0, "bright": 1}.items(), (500, 2000), ("looming", "receding")
    ):
        first, last = (5, 90) if motion == "looming" else (90, 5)
        lights = [
            brain.Light.flash(intensity, radius_deg=first / 2, centre_deg=CENTRE_DEG, stop_ms=HOLD_MS),
            brain.Light.looming(
                CENTRE_DEG, intensity, from_deg=first, to_deg=last, approach_ms=ms, start_ms=HOLD_MS
            ),
        ]
        spikes = brain.simulate(cns, lights, HOLD_MS + ms + 100, model=brain.LIF(), graded=lobes).spikes
        fired = spikes["id"][spikes["time_ms"] >= HOLD_MS]
        rows += [
            (shade, ms, name, motion, fired.isin(cns.select(cells)).sum()) for name, cells in READOUTS.items()
        ]
    table = pd.DataFrame(rows, columns=["disc", "ms", "cells", "motion", "spikes"])
    return table.pivot(index=["disc", "ms"], columns=["cells", "motion"], values="spikes").sort_index(axis=1)


def main(connectome: str, columns: str, network: str) -> None:
    real, trained = brain.load(connectome), brain.Flyvis(network)
    for wiring, settle_ms in (
        (real, None),
        (shuffled(real), 2000),
    ):  # The shuffle oscillates, and never settles.
        cns, lobes = trained.on(wiring, brain.Eyes(wiring, columns), settle_ms=settle_ms)
        audit = brain.visual_audit(cns, graded=lobes, model=brain.LIF(), duration_ms=1, cap=1, relabel=False)
        assert audit.graded
        detectors = (
            "type.str.match('T4[a-d]$') and edge == 'bright' or type.str.match('T5[a-d]$') and edge == 'dark'"
        )
        print(cns.name, audit.graded.selectivity.query(detectors).round(2), discs(cns, lobes), sep="\n\n")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
