"""Tests A to D, and the other labellings."""

import hashlib

import numpy as np
import pytest
from brain.vision.conftest import EDGES, STRONG

from bitforbit import Error, brain
from bitforbit.brain.models.choice import PUBLISHED as MODELS
from bitforbit.brain.vision import protocols, visual_audit
from bitforbit.brain.vision.labellings import AS_LABELLED, EXCITE, INHIBIT, UNMUTED

# In so small a brain, activity spreads only through stronger synapses.
SETTINGS = {"duration_ms": 40, "hz": 120, "cap": 150, "parameters": {"synapse_mv": 1.5}, "seed": 2**40 + 1}
GOLDEN = "f43caa95389b3d3d7538b689c2285c17217ebd10ef5984c224dcb4f4274b7e60"
SINE = "68656057f6b8d1eeec160b668947f6461e4826412de287dbaf32040cbaea4e57"


@pytest.fixture(scope="module")
def audit(small):
    return visual_audit(small, **SETTINGS, device="cpu")


def repeated(cns, audit, test):
    settings = audit.settings
    options = {"parameters": settings.parameters, "seed": settings.seed, "device": "cpu"}
    return brain.simulate(cns, audit.stimuli[test], settings.duration_ms, **options)


def test_depth_in_a_known_circuit(eye):
    # The chain is 1, 10, 20, 30, 40, 50, 60. Histamine stops it at its start, and glutamate at its end.
    assert {test: eye.outcome(test).depth for test in eye.stimuli} == {
        "A": 0,
        "B": 0,
        "C first order": 5,
        "C second order": 4,
        "D sensory": 0,
        "D first order": 5,
        "D second order": 4,
        "D higher visual": 2,
        "D central brain": 0,
    }
    assert eye.outcome("A", EXCITE).depth == 6
    assert [activity.active for activity in eye.outcome("A", EXCITE).by_distance] == [2, 2, 1, 1, 1, 1, 1, 0]


def test_stimulated_cells_are_not_downstream(eye):
    central, first = eye.outcome("D central brain"), eye.outcome("C first order")
    assert central.descending.active == central.motor.active == 1
    assert central.downstream_descending.cells == central.downstream_motor.spikes == 0
    assert first.downstream_descending == first.descending
    assert first.stimulated.first_spike_ms < first.descending.first_spike_ms < first.motor.first_spike_ms


def test_histamine_and_mute_cells_are_warned_of_with_the_other_outcome(eye):
    assert eye.warnings.keys() == {"photoreceptors_inhibit", "mute_cells"}
    spikes = eye.outcome("A", EXCITE).downstream.spikes
    assert f"test A has {spikes:,} downstream spikes and depth 6, against 0 and 0" in "".join(
        eye.warnings.values()
    )
    assert eye.outcome("C first order").by_layer["second order"].active == 1
    assert eye.outcome("C first order", UNMUTED).by_layer["second order"].active == 2


def test_photoreceptors_that_excite_are_warned_of(build):
    cns = build(transmitter={1: "acetylcholine", 11: "gaba"})
    audit = visual_audit(cns, hz=200, device="cpu")
    assert audit.warnings.keys() == {"photoreceptors_not_histamine"}
    warning = audit.warnings["photoreceptors_not_histamine"]
    assert "1 excite and 0 are mute, of 2 (acetylcholine 1, histamine 1)" in warning
    assert "FlyWire" not in warning
    assert (audit.outcome("A").depth, audit.outcome("A", INHIBIT).depth) == (6, 0)


def test_without_relabelling_the_warnings_stay(build, eye):
    audit = visual_audit(build(), hz=200, relabel=False, device="cpu")
    assert audit.outcomes == tuple(outcome for outcome in eye.outcomes if outcome.labelling == AS_LABELLED)
    assert audit.warnings.keys() == eye.warnings.keys()
    with pytest.raises(Error, match="relabel=True"):
        audit.outcome("A", EXCITE)
    with pytest.raises(Error, match=r"no test 'C'\. Choose from A, B, C first order"):
        audit.outcome("C")


def test_a_loop_that_sustains_itself_is_reported_as_ignited(build, eye):
    assert not eye.tests["ignited"].any()
    audit = visual_audit(build([*EDGES, (40, 30, STRONG)]), hz=200, device="cpu")
    ignited = [test for test in audit.stimuli if audit.outcome(test).ignited]
    assert ignited == [
        "C first order",
        "C second order",
        "D first order",
        "D second order",
        "D higher visual",
    ]
    assert f"These tests ignited: {', '.join(ignited)}." in audit.warnings["ignited"]
    assert audit.outcome("A", EXCITE).ignited
    assert [test["ignited"] for test in audit.to_dict()["tests"]] == audit.tests["ignited"].tolist()


def test_a_connectome_without_signs_is_an_error():
    cns = brain.Connectome.from_frames(
        {"id": [1, 2], "transmitter": [None, None]}, {"pre": [1], "post": [2], "weight": [5]}
    )
    with pytest.raises(Error, match="sign"):
        visual_audit(cns, photoreceptors=[1])


def plain_search(cns, ids):
    found = dict.fromkeys(cns.indices(ids).tolist(), 0)
    queue = list(found)
    for cell in queue:
        for target in cns.targets[cns.row_starts[cell] : cns.row_starts[cell + 1]].tolist():
            if target not in found:
                found[target] = found[cell] + 1
                queue.append(target)
    return {int(cns.ids[cell]): distance for cell, distance in found.items()}


def test_every_figure_follows_from_the_spikes_of_the_test_run_alone(small, audit):
    assert len(audit.stimuli) == 9
    assert audit.tests["depth"].max() >= 3
    assert audit.tests["motor_spikes"].any()
    for test, stimulus in audit.stimuli.items():
        run, outcome = repeated(small, audit, test), audit.outcome(test)
        spikes = run.spikes.merge(audit.cells, on="id")
        distance = spikes["id"].map(plain_search(small, stimulus.ids))
        beyond = spikes[distance > 0]
        assert (outcome.digest, outcome.spikes, outcome.depth) == (run.digest, run.n_spikes, distance.max())
        assert outcome.ignited == run.ignited[0]
        assert (outcome.descending.spikes, outcome.motor.spikes) == (
            run.n_descending_spikes,
            run.n_motor_spikes,
        )
        assert (outcome.downstream.spikes, outcome.downstream.active) == (len(beyond), beyond["id"].nunique())
        assert outcome.downstream.first_spike_ms == min(beyond["time_ms"], default=None)
        assert outcome.downstream_motor.spikes == beyond["superclass"].str.endswith("motor").sum()
        assert [activity.spikes for activity in outcome.by_distance[: outcome.depth + 1]] == np.bincount(
            distance
        ).tolist()
        types = beyond["type"].value_counts()
        assert list(outcome.downstream_types.values()) == types.head(20).tolist()
        assert outcome.downstream_types.items() <= types.to_dict().items()
        edges = outcome.bin_edges_ms
        assert (
            outcome.stimulated_over_time == np.histogram(spikes["time_ms"][distance == 0], edges)[0].tolist()
        )
        for layer, course in outcome.downstream_over_time.items():
            assert course == np.histogram(beyond["time_ms"][beyond["layer"] == layer], edges)[0].tolist()
            assert outcome.by_layer[layer].spikes == (spikes["layer"] == layer).sum()


@pytest.mark.parametrize("labelling", [INHIBIT, EXCITE, UNMUTED])
@pytest.mark.slow
def test_a_labelling_equals_a_connectome_built_with_those_signs(small, audit, labelling):
    """Also in the tests that the audit did not repeat."""
    receptors = audit.cells["photoreceptors"]
    cells, sign = {INHIBIT: (receptors, -1), EXCITE: (receptors, 1), UNMUTED: (small.signs == 0, 1)}[
        labelling
    ]
    edges = {"pre": np.repeat(small.ids, np.diff(small.row_starts)), "post": small.ids[small.targets]}
    other = brain.Connectome.from_frames(
        {"id": small.ids, "sign": np.where(cells, sign, small.signs)}, edges | {"weight": small.counts}
    )
    for test in audit.stimuli:
        assert audit.outcome(test, labelling).digest == repeated(other, audit, test).digest


def test_c_takes_whole_layers_and_d_at_most_the_cap(audit):
    assert audit.layers["second order"] > SETTINGS["cap"] > audit.layers["sensory"]
    for test, stimulus in audit.stimuli.items():
        layer = test[2:] or "sensory"
        ids = audit.cells["id"][audit.cells["layer"] == layer]
        assert set(stimulus.ids) <= set(ids)
        assert stimulus.ids.size == (min(len(ids), SETTINGS["cap"]) if test[0] == "D" else len(ids))
        if test[0] == "D":
            assert stimulus.ids.tolist() == ids[audit.cells["in_test_d"]].tolist()
    assert audit.stimuli["A"].hz == SETTINGS["hz"]


def test_the_cap_chooses_by_seed_and_ids_alone():
    ids = 720575940600000000 + 7 * np.arange(4000)
    chosen = protocols.capped(ids, 1000, 5)
    np.testing.assert_array_equal(protocols.capped(ids[::-1], 1000, 5), chosen)
    assert set(protocols.capped(ids, 300, 5)) < set(chosen)
    assert set(chosen) & set(ids[::2]) < set(protocols.capped(ids[::2], 1000, 5))
    for seed in 6, 2**32 + 5:
        assert 190 < np.isin(protocols.capped(ids, 1000, seed), chosen).sum() < 310  # 250 by chance
    assert all(200 < np.isin(quarter, chosen).sum() < 300 for quarter in np.split(ids, 4))


def test_the_flicker_is_a_sine_with_fixed_bits():
    hz = protocols.flicker_hz(2500, 0.1)
    np.testing.assert_allclose(hz, 30 + 20 * np.sin(2 * np.pi * 10 * np.arange(2500) / 10_000), rtol=1e-13)
    assert hashlib.sha256(hz.astype("<f8").tobytes()).hexdigest() == SINE


@pytest.mark.parametrize(
    ("device", "threads"),
    [
        pytest.param("reference", None, marks=pytest.mark.slow),
        ("cpu", 1),
        ("cpu", 3),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
    ],
)
def test_every_device_gives_the_same_audit(small, device, threads):
    audit = visual_audit(small, **SETTINGS, device=device, threads=threads)
    assert audit.device.startswith(device)
    assert audit.digest == GOLDEN


@pytest.mark.parametrize("model", MODELS)
def test_model_and_seed_reach_the_runs(build, model):
    cns, options = build(), {"duration_ms": 10, "model": model, "device": "reference"}
    audit = visual_audit(cns, hz=900, seed=1, relabel=False, **options)
    same, other = (brain.simulate(cns, brain.Poisson([10, 11], 900), seed=seed, **options) for seed in (1, 2))
    assert audit.outcome("C first order").digest == same.digest != other.digest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hz": 0}, "hz is 0. Give more than 0"),
        ({"hz": 10_001}, "at most 10,000"),
        ({"hz": float("nan")}, "finite number"),
        ({"cap": 0}, "cap is 0"),
        ({"cap": 2.5}, "cap is 2.5"),
        ({"duration_ms": 0.05}, "whole number of 0.1 ms steps"),
        ({"duration_ms": 10**6}, "at most 100,000"),
        (
            {"parameters": {"dt_ms": 25, "delay_ms": 25, "refractory_ms": 0}, "hz": 1, "model": "shiu"},
            "rates of test B",
        ),
        ({"seed": -1}, "seed is -1"),
        ({"model": "hh"}, "no model 'hh'"),
        ({"threads": 0}, "threads is 0"),
    ],
)
def test_bad_settings_are_errors(build, options, message):
    with pytest.raises(Error, match=message):
        visual_audit(build(), **options)


def test_a_path_is_not_a_connectome():
    with pytest.raises(Error, match=r"brain\.load"):
        visual_audit("flywire")
