import numpy as np
import pytest

from bitforbit import brain

LOOP, FOLLOWERS = range(2, 8), range(8, 20)


@pytest.fixture(scope="module")
def loop():
    """Synthetic: a sense (1) lights six cells that excite each other, and twelve that only follow them."""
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
    found = brain.ignition(experiment, device="cpu")
    expected = late_spikes(loop, 6, 1.5, 12, model, **brief)
    assert 0 < np.count_nonzero(expected) < 12
    assert found.trials["late_spikes"].tolist() == expected.tolist()
    assert found.trials["ignited"].tolist() == (expected > 0).tolist()
    assert (found.stop_ms, found.window_ms) == (100, (250, 300))


def test_a_busy_network_that_follows_its_stimulus_has_not_ignited(loop):
    opened = experiment_on(
        loop, 2000, edits={"edges": {"pre": "type=loop", "post": "type=loop", "synapses": 0}}
    )
    run = opened.run(device="cpu")
    assert run.n_active == 19 and run.n_spikes > experiment_on(loop, 20).run(device="cpu").n_spikes
    found = brain.ignition(run, device="cpu")
    assert (found.n_ignited, found.quenchers, len(found.sustainers)) == (0, (), 0)


def test_the_loop_is_named_and_not_the_cells_that_fire_most(loop):
    experiment = experiment_on(loop)
    rates = experiment.run(device="cpu").rates("type").set_index("type")["spikes"]
    assert rates.idxmax() == "follower"
    found = brain.ignition(experiment, device="cpu")
    assert found.quenchers == ("loop",)
    assert found.sustainers[["type", "cells", "feedback_share", "left_if_silenced"]].to_numpy().tolist() == [
        ["loop", 6, 1, 0]
    ]


def test_two_loops_must_both_be_silenced_and_untyped_cells_go_by_id():
    edges = {"pre": [1, 1, 2, 3], "post": [2, 3, 2, 3], "weight": [400, 400, 500, 400]}
    cns = brain.Connectome.from_frames({"id": [1, 2, 3], "sign": [1] * 3, "type": ["s", "a", None]}, edges)
    found = brain.ignition(experiment_on(cns, readouts=2), device="cpu")
    assert found.quenchers == ("a", "id=3")
    assert found.sustainers["left_if_silenced"].sum() == pytest.approx(1)


def test_the_sweep_ends_on_two_neighbouring_gains_either_side_of_the_edge(loop):
    found = brain.ignition(experiment_on(loop), sweep=True, device="cpu")
    quiet, lit = found.edge
    assert lit - quiet == pytest.approx(0.01)
    assert not late_spikes(loop, gain=quiet).any() and late_spikes(loop, gain=lit).any()
    assert brain.ignition(experiment_on(loop), sweep=[0.05, 0.1], device="cpu").edge == (0.1, None)
    assert brain.ignition(experiment_on(loop), sweep=[1], device="cpu").edge == found.edge


def test_stimuli_of_every_kind_end_with_the_trial_and_silence_goes_on(loop):
    beyond = [
        brain.Events([1, 1], [10, 2700]),
        brain.Poisson([1], [50] * 30, bin_ms=10),
        brain.Poisson([1], 99, 260),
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


def test_quiet_conditions_are_untested_and_not_called_quiet():
    """One cell in 300 keeps itself going, which only test = "all" looks for."""
    edges = {"pre": [1], "post": [1], "weight": [500]}
    cns = brain.Connectome.from_frames({"id": range(300), "sign": [1] * 300}, edges)
    experiment = experiment_on(cns, readouts=1, screen={"action": "silence", "candidates": 1})
    assert brain.screen(experiment, device="cpu").conditions["ignited"].isna().all()
    everything = brain.screen(experiment.changed(ignition={"test": "all"}), device="cpu")
    assert everything.conditions["ignited"].tolist() == [4, 0]
