"""Graded cells in experiment files, screens, sweeps and saved runs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from package.released.samples import unpacked
from support.lobes import every_stimulus, graded_in, movie, seeing_circuit, write_network

from bitforbit import Error, brain

pytestmark = pytest.mark.slow

FILE = """
connectome = "cns"
duration_ms = 40
readouts = ["type=DN"]

[graded]
cells = "type!=DN"
bias = { "type=Mi1" = 0.1 }
tau_ms = 8
weights = "pairs.csv"
hz_per_unit = 3000
settle_ms = 20

[[light]]
movie = "movie.npy"
fps = 400
stop_ms = 30

[[light]]
pattern = "edge"
direction_deg = 90
speed_deg_s = 900

[screen]
action = "silence"
candidates = "type!=DN"
by = "type"
matched = 1
shuffles = 1
"""
PAIRS = {("R1-6", "L1"): -0.01, ("L1", "Mi1"): -0.01, ("Mi1", "T4a"): 0.01}


@pytest.fixture
def folder(tmp_path):
    seeing_circuit(0).save(tmp_path / "cns")
    np.save(tmp_path / "movie.npy", movie())
    rows = "".join(f"{a},{b},{weight}\n" for (a, b), weight in PAIRS.items())
    (tmp_path / "pairs.csv").write_text(f"source,target,weight\n{rows}")
    (tmp_path / "eye.toml").write_text(FILE)
    return tmp_path


def by_hand(silence=None, direction_deg=90, bias=0.1):
    cns = seeing_circuit(0)
    graded = brain.Graded("type!=DN", {"type=Mi1": bias}, 8, PAIRS, hz_per_unit=3000, settle_ms=20)
    lights = [brain.Light(movie(), 400, stop_ms=30), brain.Light.edge(direction_deg, 900)]
    return brain.simulate(
        cns, lights, 40, graded=graded, silence=silence and cns.select(silence), device="cpu"
    )


def test_a_file_gives_the_run_that_python_does(folder):
    experiment = brain.Experiment.load(folder / "eye.toml")
    assert experiment.run(device="cpu").digest == by_hand().digest
    assert any("The weights lack 13 pairs" in note for note in experiment.setup().notes)


def test_a_screen_silences_graded_types_though_they_never_fire(folder):
    screen = brain.screen(folder / "eye.toml", device="cpu", out=folder / "out")
    (folder / "movie.npy").unlink()
    screen, control = brain.Screen.load(folder / "out"), by_hand().n_spikes
    for number, kind in enumerate(["L1", "Mi1", "R1-6", "T4a"], 1):
        expected = by_hand(f"type={kind}")
        assert screen.run(number, device="cpu").digest == expected.digest
        assert screen.conditions["spikes"][number] == expected.n_spikes != control


def test_a_sweep_varies_the_light_and_the_graded_cells(folder):
    axes = {"light.edge.direction_deg": [90, 200], "graded.bias": [{"type=Mi1": 0.1}, {"type=Mi1": 0.9}]}
    sweep = brain.sweep(brain.Experiment.load(folder / "eye.toml"), axes, device="cpu")
    spikes = [by_hand(None, direction, bias).n_spikes for direction in (90, 200) for bias in (0.1, 0.9)]
    cells = seeing_circuit(0).select("type=DN").size
    assert np.allclose(sweep.table["rate_hz"], np.array(spikes) / cells / 0.04)
    assert len(set(spikes)) == 4


def test_an_edit_that_the_weights_would_undo_is_refused(tmp_path):
    keys = {"graded": {"flyvis": str(write_network(tmp_path / "net"))}, "readouts": ["type=DN"]}
    plain = brain.Experiment(seeing_circuit(0), duration_ms=10, **keys)
    for edits, message in (
        ({"cells": [{"cells": "type=Mi1", "output_gain": 2}]}, "total input"),
        ({"edges": [{"pre": "type=Mi1", "post": "type=T4a", "synapses": 9}]}, "total input"),
        ({"cells": [{"cells": "type=Mi1", "sign": -1}]}, "signs of their own"),
        ({"min_synapses": 2}, "added edges"),
    ):
        with pytest.raises(Error, match=message):
            plain.changed(edits=edits).setup()
        with pytest.raises(Error, match=message):
            brain.sweep(plain, {"edits": [{}, edits]}, device="cpu")
    cuts = [{"pre": "type=Mi1", "post": f"type={kind}", "gain": x} for kind, x in (("T4a", 0), ("DN", 2))]
    assert all(change.edges for change in plain.changed(edits={"edges": cuts}).setup().changes)


def test_a_saved_screen_or_sweep_keeps_the_stand_ins_of_a_trained_network(tmp_path):
    experiment = brain.Experiment(
        seeing_circuit(0), duration_ms=30, readouts=["type=DN"], light=[{"pattern": "flash"}],
        graded={"flyvis": str(write_network(tmp_path / "net")), "hz_per_unit": 3000, "settle_ms": 20},
        screen={"action": "silence", "candidates": "type=Mi1", "by": "type"},
        edits={"cells": [{"cells": "type=DN", "output_gain": 2}]},
    )  # fmt: skip
    brain.screen(experiment, tmp_path / "screen", device="cpu")
    sweep = brain.sweep(experiment, {"edits.gain": [1, 2]}, tmp_path / "sweep", device="cpu")
    expected = experiment.run(device="cpu")
    assert expected.n_spikes
    for saved in brain.Screen.load(tmp_path / "screen"), sweep, brain.Sweep.load(tmp_path / "sweep"):
        assert saved.run(0, device="cpu").digest == expected.digest


@pytest.mark.parametrize("by_edge", [False, True])
def test_a_saved_run_replays_without_its_movie(tmp_path, by_edge):
    cns = seeing_circuit(0)
    weights = np.random.default_rng(0).normal(0, 0.02, cns.n_edges) if by_edge else PAIRS
    run = brain.simulate(
        cns, every_stimulus(cns), 40, graded=graded_in(cns, weights=weights), traces=cns.select("type=T4a"),
        final_state=True, device="cpu",
    )  # fmt: skip
    saved = run.save(tmp_path / "run")
    assert brain.replay(saved, device="reference").identical
    pd.testing.assert_frame_equal(pd.read_parquet(saved / "traces.parquet"), run.traces)
    assert run.traces["time_ms"].unique().tolist() == pytest.approx(np.arange(4.9, 40, 5))
    assert "looming" in (saved / "report.html").read_text()


def test_the_stored_run_replays_and_the_stored_loop_resumes(tmp_path):
    folder = unpacked("run-2.graded", tmp_path / "run")
    assert brain.replay(folder, device="cpu").identical
    cns, stored = brain.load(folder / "connectome"), unpacked("checkpoint-2.graded", tmp_path / "loop")
    graded, outputs = graded_in(cns, weights=PAIRS), cns.select("type=DN")
    fresh = brain.Simulation(cns, outputs=outputs, graded=replace(graded, eyes=brain.Eyes(cns)), device="cpu")
    fresh.step(125, light=1.0)
    expected = fresh.step(200, light=0.9).tolist()
    assert any(expected)
    assert brain.Simulation.resume(cns, stored, device="cpu").step(200, light=0.9).tolist() == expected


def test_a_run_keeps_what_its_eyes_saw(tmp_path):
    cns, frames = seeing_circuit(0), movie()
    run = brain.simulate(
        cns, brain.Light(frames, 300), 40, graded=graded_in(cns), final_state=True, device="cpu"
    )
    frames[:] = 0
    assert brain.replay(run.save(tmp_path / "run"), device="cpu").identical


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("has_loop", [False, True])
def test_silencing_a_graded_cell_ignites_only_what_sustains_itself(device, has_loop):
    """Graded cell 1 inhibits graded cell 2, which excites cell 3."""
    edges = {"pre": [1, 2, 3, 4], "post": [2, 3, 4, 3], "weight": [400, 400, 900, 900 if has_loop else 1]}
    cns = brain.Connectome.from_frames({"id": [1, 2, 3, 4], "sign": [-1, 1, 1, 1]}, edges)
    graded = brain.Graded([1, 2], bias=1, tau_ms=5, hz_per_unit=500)
    run = brain.simulate(cns, (), 50, graded=graded, silence=[1], device=device, test_ignition=True)
    assert run.n_spikes and run.ignited.tolist() == [has_loop]
    assert brain.ignition(run, device="cpu").stop_ms == 50


def test_the_analysis_of_ignition_ends_the_light_with_the_trial(folder):
    assert brain.ignition(by_hand(), device="cpu").stop_ms == 40


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('readouts = ["type=DN"]', 'readouts = ["type=L1"]', "all graded"),
        ("direction_deg = 90", "period_deg = 90", "light #2 has period_deg, which means nothing"),
        ("stop_ms = 30", "", "light.*12 frames, which last 30 ms.*stop_ms=30"),
        ("tau_ms = 8", "tau = 8", "graded has no key 'tau'. Did you mean tau_ms"),
        ("tau_ms = 8", "tau_ms = -8", "graded: tau_ms is -8"),
        ("matched = 1", "most_active = 2", "candidates are graded"),
    ],
)
def test_mistakes_in_a_file_are_named(folder, old, new, message):
    (folder / "eye.toml").write_text(FILE.replace(old, new))
    with pytest.raises(Error, match=f"(?i){message}"):
        brain.screen(folder / "eye.toml", device="cpu")


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("tau_ms = 8", "tau_ms = 9", "graded"),
        ("hz_per_unit = 3000", "hz_per_unit = 300", "graded"),
        ("direction_deg = 90", "direction_deg = 270", "lights"),
    ],
)
def test_a_sweep_is_not_resumed_with_other_graded_cells_or_light(folder, old, new, what):
    def run():
        return brain.sweep(folder / "eye.toml", {"edits.gain": [1, 2]}, folder / "out", device="cpu")

    assert (run().computed, run().computed) == (2, 0)
    (folder / "eye.toml").write_text(FILE.replace(old, new))
    with pytest.raises(Error, match=rf"What differs: {what}\."):
        run()


def test_a_sweep_cannot_make_some_cells_of_a_readout_graded(folder):
    experiment = brain.Experiment.load(folder / "eye.toml").changed(readouts="type=DN|T4a")
    with pytest.raises(Error, match="graded at only some points"):
        brain.sweep(experiment, {"graded.cells": ["type!=DN", "type=R*|L1|Mi1"]}, device="cpu")


def test_trials_that_only_light_decides_count_as_identical():
    """The eye (1) drives the read-out (2). The random input to cell 3 reaches neither."""
    cells = {"id": [1, 2, 3], "type": ["R7", "DN", "other"], "sign": [1] * 3, "u": [0] * 3, "v": [0] * 3}
    experiment = brain.Experiment(
        brain.Connectome.from_frames(cells, {"pre": [1], "post": [2], "weight": [300]}),
        duration_ms=100, trials=8, readouts="type=DN", graded={"cells": [1], "tau_ms": 5},
        light={"pattern": "flash"}, stimuli={"cells": [3], "hz": 200},
        screen={"action": "silence", "candidates": [1]},
    )  # fmt: skip
    row = brain.screen(experiment, device="cpu").effects.iloc[0]
    assert row["effect_hz"] < 0 and np.isnan(row["p"]) and row["note"].startswith("identical trials")


@pytest.mark.parametrize(("weights", "is_mute"), [(0.01, True), ({("A", "B"): 0.01}, False)])
def test_a_graded_cell_without_a_sign_is_mute_unless_its_weights_have_one(weights, is_mute):
    cells = {"id": [1, 2, 3], "type": ["A", "B", "DN"], "sign": [0, 1, 1]}
    experiment = brain.Experiment(
        brain.Connectome.from_frames(cells, {"pre": [1, 2], "post": [2, 3], "weight": [100, 300]}),
        duration_ms=100, readouts="type=DN", graded=brain.Graded([1, 2], tau_ms=5, weights=weights),
        stimuli={"cells": [1], "mv": 1}, screen={"action": "silence", "candidates": [1]},
    )  # fmt: skip
    assert (experiment.run(device="cpu").n_spikes == 0) == is_mute
    assert brain.screen(experiment, device="cpu").effects["note"][0].startswith("mute") == is_mute
    assert ("mute" in brain.sweep(experiment, {"edits.gain": [1]}, device="cpu").table["note"][0]) == is_mute
