import numpy as np
import pytest

from bitforbit import brain

LOOP, FOLLOWERS = range(2, 8), range(8, 20)


@pytest.fixture(scope="module")
def loop():
    """Synthetic: a sense (1) ignites six cells that excite each other, and twelve that only follow them."""
    edges = [(1, post, 250) for post in LOOP] + [(a, b, 60) for a in LOOP for b in LOOP if a != b]
    edges += [(pre, post, 200) for pre in LOOP for post in FOLLOWERS]
    pre, post, weight = zip(*edges, strict=True)
    neurons = {"id": range(1, 20), "type": ["sense"] + ["loop"] * 6 + ["follower"] * 12, "sign": [1] * 19}
    return brain.Connectome.from_frames(neurons, {"pre": pre, "post": post, "weight": weight})


def experiment_on(cns, hz=200, **keys):
    usual = {"duration_ms": 100, "trials": 4, "stimuli": {"cells": 1, "hz": hz}, "readouts": "type=follower"}
    return brain.Experiment(cns, **usual | keys)


def late_spikes(cns, hz=200, gain=1, trials=4, model="malecns", **parameters):
    """From the spike times of one long run."""
    parameters["synapse_mv"] = 0.275 * gain
    stimulus = brain.Poisson([1], hz, 0, 100)
    spikes = brain.simulate(
        cns, stimulus, 300, trials=trials, parameters=parameters, device="cpu", model=model
    ).spikes
    return np.bincount(spikes["trial"][spikes["time_ms"] >= 250], minlength=trials)


@pytest.mark.parametrize("model", ["malecns", "shiu"])
def test_only_the_trials_whose_activity_outlasts_the_stimulus_are_flagged(loop, model):
    # Under shiu the loop's spikes would otherwise arrive while it is refractory, and be lost.
    brief = {"refractory_ms": 1}
    experiment = experiment_on(loop, 6, trials=12, model=model, parameters=brief, edits={"gain": 1.5})
    result = brain.ignition(experiment, device="cpu")
    expected = late_spikes(loop, 6, 1.5, 12, model, **brief)
    assert 0 < np.count_nonzero(expected) < 12
    assert result.trials["late_spikes"].tolist() == expected.tolist()
    assert result.trials["ignited"].tolist() == (expected > 0).tolist()
    assert (result.stop_ms, result.window_ms) == (100, (250, 300))


def test_a_busy_network_that_follows_its_stimulus_has_not_ignited(loop):
    opened = experiment_on(
        loop, 2000, edits={"edges": {"pre": "type=loop", "post": "type=loop", "synapses": 0}}
    )
    run = opened.run(device="cpu")
    assert run.n_active == 19 and run.n_spikes > experiment_on(loop, 20).run(device="cpu").n_spikes
    result = brain.ignition(run, device="cpu")
    assert (result.n_ignited, result.quenchers, len(result.sustainers)) == (0, (), 0)


def test_the_loop_is_named_and_not_the_cells_that_fire_most(loop):
    experiment = experiment_on(loop)
    rates = experiment.run(device="cpu").rates("type").set_index("type")["spikes"]
    assert rates.idxmax() == "follower"
    result = brain.ignition(experiment, device="cpu")
    assert result.quenchers == ("loop",)
    assert result.sustainers[["type", "cells", "feedback_share", "left_if_silenced"]].to_numpy().tolist() == [
        ["loop", 6, 1, 0]
    ]


def test_two_loops_must_both_be_silenced_and_untyped_cells_go_by_id():
    edges = {"pre": [1, 1, 2, 3], "post": [2, 3, 2, 3], "weight": [400, 400, 500, 400]}
    cns = brain.Connectome.from_frames({"id": [1, 2, 3], "sign": [1] * 3, "type": ["s", "a", None]}, edges)
    result = brain.ignition(experiment_on(cns, readouts=2), device="cpu")
    assert result.quenchers == ("a", "id=3")
    assert result.sustainers["left_if_silenced"].sum() == pytest.approx(1)


def test_the_sweep_ends_on_two_neighbouring_gains_either_side_of_the_edge(loop):
    result = brain.ignition(experiment_on(loop), sweep=True, device="cpu")
    quiet, ignited = result.edge
    assert ignited - quiet == pytest.approx(0.01)
    assert not late_spikes(loop, gain=quiet).any() and late_spikes(loop, gain=ignited).any()
    assert brain.ignition(experiment_on(loop), sweep=[0.05, 0.1], device="cpu").edge == (0.1, None)
    assert brain.ignition(experiment_on(loop), sweep=[1], device="cpu").edge == result.edge


def test_stimuli_of_every_kind_end_with_the_trial_and_silence_goes_on(loop):
    beyond = [
        brain.Events([1, 1], [10, 2700]),
        brain.Poisson([1], [50] * 30, bin_ms=10),
        brain.Poisson([1], 99, 60, 280),
    ]
    assert brain.ignition(experiment_on(loop, stimuli=beyond), device="cpu").n_ignited == 4
    silenced = experiment_on(loop, stimuli=beyond, silence={"cells": "type=loop", "stop_ms": 100})
    assert brain.ignition(silenced, device="cpu").n_ignited == 0


@pytest.mark.parametrize("duration_ms", [100, 300])
def test_a_screen_flags_each_trial_of_each_condition(loop, duration_ms):
    keys = {"action": "silence", "candidates": "type!=sense", "by": "type"}
    stimulus = {"cells": 1, "hz": 6, "stop_ms": 100}
    experiment = experiment_on(loop, trials=12, screen=keys, stimuli=stimulus, duration_ms=duration_ms)
    screen, expected = brain.screen(experiment, device="cpu"), late_spikes(loop, 6, trials=12) > 0
    assert screen.trials("control")["ignited"].tolist() == expected.tolist()
    assert screen.conditions["ignited"].tolist() == [expected.sum(), expected.sum(), 0]
    assert screen.ignition("type=follower", device="cpu").quenchers == ("loop",)


def test_ignition_in_very_few_cells_is_found_and_is_no_ordinary_effect(tmp_path):
    """One cell in 300 keeps itself going."""
    edges = {"pre": [1, 1], "post": [1, 2], "weight": [500, 500]}
    cns = brain.Connectome.from_frames({"id": range(300), "sign": [1] * 300}, edges)
    experiment = experiment_on(cns, readouts=2, trials=8, screen={"action": "silence", "candidates": [1, 3]})
    screen = brain.screen(experiment, device="cpu")
    assert screen.conditions["ignited"].tolist() == [8, 0, 8]
    assert screen.trials("id=1")["ignited"].tolist() == [False] * 8
    assert screen.effects["q"][0] < 0.05 and not screen.effects["significant"].any()
    assert [note.split(";")[0] for note in screen.effects["note"]] == ["control ignited", "ignited"]
    assert "outlasted the stimuli in 2 of the 3" in (screen.save(tmp_path / "s") / "report.html").read_text(
        "utf-8"
    )
    assert screen.run(0, device="cpu").ignited.all() and not screen.run(1, device="cpu").ignited.any()
    untested = brain.screen(experiment.changed(ignition={"test": "none"}), device="cpu")
    assert untested.conditions["ignited"].isna().all()


@pytest.mark.parametrize(
    ("stimulus", "test", "digest"),
    [
        ("one cell", None, "2a95d9adb92aa3b324b167dc0d3a6b37373d2c800560707371aa39d34ca72d49"),
        ("one cell", "all", "2e3ae608f6302eb14e07b5feb93de5c499ca1066e74fb03a2dea5c5c77001d82"),
        ("class=gustatory", None, "d7f1db5f1a541de7bedb41ee08c402b392d3fcaf0fbc3e2f74056d372843bb16"),
        ("class=gustatory", "none", "d27cdbcaf83812f9ec3129cd9b56d961ff6778c7c224ef37baf6e8c6e8a5c138"),
        ("subclass=auditory", None, "2eee618e4a93c902b4da0528e8661c780f3784be412847c462f7b87d84fd423a"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quiet_busy_and_ignited_screens_keep_their_released_digests(
    small, taste, stimulus, test, digest, device
):
    cells = small.select("class=gustatory")[:1] if stimulus == "one cell" else stimulus
    keys = {"stimuli": {"cells": cells, "hz": 200}, "ignition": {"test": test}}
    experiment = taste.changed(screen={"action": "silence", "most_active": 4, "matched": 1}, **keys)
    screen = brain.screen(experiment, device=device)
    assert screen.digest == digest
    assert screen.ignited[:2] == (9 * (stimulus == "subclass=auditory"), 9 * (test != "none"))


def test_an_experiments_after_ms_reaches_its_runs(loop):
    run = experiment_on(loop, ignition={"after_ms": 40}).run(device="cpu")
    spikes = brain.simulate(loop, brain.Poisson([1], 200, 0, 100), 140, trials=4, device="cpu").spikes
    assert run.late_spikes.tolist() == np.bincount(spikes["trial"][spikes["time_ms"] >= 130]).tolist()


@pytest.mark.slow
def test_sugar_on_flywire_ignites_under_malecns_and_not_under_its_own_model(flywire):
    sugar = {"cells": "subclass=sugar/water", "hz": 100}
    keys = {"readouts": "superclass=motor", "screen": {"action": "silence", "most_active": 1}}
    experiment = brain.Experiment(flywire, trials=2, stimuli=sugar, **keys)
    assert brain.screen(experiment, device="cpu").conditions["ignited"].tolist() == [0, 0]
    assert brain.screen(experiment.changed(model="malecns"), device="cpu").conditions["ignited"][0] > 0
