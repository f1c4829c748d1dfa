import json

import pytest

from bitforbit import brain
from bitforbit.cli.main import main
from bitforbit.studies.brain.bench import screens


@pytest.mark.slow
def test_each_workload_of_many_trials_is_measured(capsys, tmp_path, monkeypatch):
    for name, value in {"SILENCED_CELLS": 3, "TRIALS": 2, "BUSY_TRIALS": 3}.items():
        monkeypatch.setattr(screens, name, value)
    cns = brain.synthetic(3000)
    line = "brain bench --screens --device cpu --duration-ms 30 --repeats 1 --seed 4 --no-rivals --json"
    assert main([*line.split(), str(cns.save(tmp_path / "synthetic"))]) == 0
    rows = json.loads(capsys.readouterr().out)["timings"]

    descending = cns.select("superclass=descending_neuron")
    activations = 5 * (1 + descending.size)
    assert [(row["load"], row["model"], row["trials"], row["duration_ms"]) for row in rows] == [
        ("descending", "malecns", activations, 30),
        ("descending", "lif", activations, 30),
        ("sparse", "malecns", 4 * (1 + 3) * 2, 30),
        ("sparse", "malecns", 20 * 2, 30),
        ("sparse, untested", "malecns", (1 + 3) * 2, 3),
        ("sparse, tested", "malecns", (1 + 3) * 2, 3),
        ("ignited", "malecns", 3, 30),
    ]
    hearing = brain.Poisson(cns.select("subclass=auditory"), 10)
    run = brain.simulate(cns, hearing, 30, trials=3, seed=4, device="reference")
    assert (rows[-1]["digest"], rows[-1]["spikes"]) == (run.digests["counts"], run.n_spikes)


def test_a_connectome_without_descending_cells_is_refused(capsys, tmp_path):
    cns = brain.Connectome.from_frames(
        {"id": [1, 2], "sign": [1, 1]}, {"pre": [1], "post": [2], "weight": [3]}
    )
    path = str(cns.save(tmp_path / "two"))
    assert main(["brain", "bench", "--screens", "--device", "cpu", "--no-rivals", path]) == 2
    assert "--screens needs descending cells" in capsys.readouterr().err
