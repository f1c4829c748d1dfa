from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pytest
from support.circuits import random_circuit

from bitforbit import Error, brain


def edges(cns):
    pre = np.repeat(cns.ids, np.diff(cns.row_starts))
    return dict(
        zip(zip(pre.tolist(), cns.ids[cns.targets].tolist(), strict=True), cns.counts.tolist(), strict=True)
    )


def scaled(count, gain):
    return int((count * Decimal(gain)).to_integral_value(ROUND_HALF_UP))


@pytest.mark.parametrize("seed", range(4))
def test_edits_equal_the_same_changes_to_a_dict(seed):
    cns, rng = random_circuit(seed, 40), np.random.default_rng(seed)
    a, b, c, d, e, f = (rng.choice(cns.ids, 9, replace=False).tolist() for _ in range(6))
    edits = {
        "min_synapses": 2,
        "cells": [{"cells": a, "output_gain": 0.35, "sign": -1}, {"cells": b, "input_gain": 2.5}],
        "edges": [
            {"pre": c, "post": d, "synapses": 10},
            {"pre": c + e, "post": f, "gain": 1.15},
            {"pre": e, "post": d, "synapses": 0},
        ],
    }
    experiment = brain.Experiment(cns, edits=edits)

    steps = [{pair: n for pair, n in edges(cns).items() if n >= 2}]
    for change in (
        lambda old: old,
        lambda old: {pair: scaled(n, "0.35") if pair[0] in a else n for pair, n in old.items()},
        lambda old: {pair: scaled(n, "2.5") if pair[1] in b else n for pair, n in old.items()},
        lambda old: old | {(pre, post): 10 for pre in c for post in d},
        lambda old: {(x, y): scaled(n, "1.15") if x in c + e and y in f else n for (x, y), n in old.items()},
        lambda old: {(x, y): n for (x, y), n in old.items() if not (x in e and y in d)},
    ):
        steps.append({pair: n for pair, n in change(steps[-1]).items() if n})
    assert edges(experiment.connectome) == steps[-1]
    assert (experiment.connectome.signs == np.where(np.isin(cns.ids, a), -1, cns.signs)).all()
    for record, old, new in zip(experiment.edits, [edges(cns), *steps], steps, strict=False):
        assert record.edges == sum(old.get(pair) != new.get(pair) for pair in old.keys() | new.keys())
        assert record.synapses == sum(new.values()) - sum(old.values())


def test_sign_rules_go_by_transmitter_and_cells_override_them():
    neurons = {"id": [1, 2, 3, 4], "transmitter": ["glutamate", "glutamate", None, "gaba"]}
    edits = {"signs": {"GLUT": 1, "missing": 1, "dopamine": 0}, "cells": {"cells": 2, "sign": 0}}
    experiment = brain.Experiment(brain.Connectome.from_frames(neurons), edits=edits)
    assert experiment.connectome.signs.tolist() == [1, 0, 1, -1]
    assert [change.cells for change in experiment.edits] == [2, 1, 0, 1]
    assert experiment.setup().notes == ["Edit: sign 0 for transmitter dopamine: nothing changed."]


@pytest.mark.slow
def test_a_run_of_an_edited_connectome_records_the_edits_and_replays(on_relay, tmp_path):
    run = on_relay(edits={"edges": {"pre": "type=relay", "post": 7, "synapses": 0}}).run(device="cpu")
    assert 8 in set(run.counts["id"]) and 7 not in set(run.counts["id"])
    run.save(tmp_path / "run")
    assert "2 edges changed, -180 synapses" in (tmp_path / "run" / "manifest.json").read_text()
    assert brain.replay(tmp_path / "run", device="reference")


def test_edits_beyond_the_limits_are_refused(relay):
    huge = [{"pre": 1, "post": 3, "synapses": 2**30}, {"pre": 1, "post": 3, "gain": 4}]
    with pytest.raises(Error, match="below 2\\^31"):
        brain.Experiment(relay, edits={"edges": huge}).setup()
    many = brain.Connectome.from_frames({"id": range(5000), "sign": [1] * 5000})
    with pytest.raises(Error, match="25,000,000 pairs"):
        brain.Experiment(many, edits={"edges": {"pre": "sign=1", "post": "sign=1", "synapses": 1}}).setup()
