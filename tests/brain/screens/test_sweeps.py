"""Every point of a sweep is checked against a plain call of `simulate`."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bitforbit import Error, brain
from bitforbit.brain.experiments import edits, sign_draws

SENSE, MOTOR = [1, 2], [7, 8]
NAMED = [{"name": "sense", "cells": "type=sense", "hz": 150}]


def plain_hz(cns, stimuli, **options):
    """The motor cells' mean rate in each trial."""
    counts = brain.simulate(cns, stimuli, 200, trials=8, device="cpu", **options).counts
    spikes = counts[counts["id"].isin(MOTOR)].groupby("trial")["spikes"].sum()
    return spikes.reindex(range(8), fill_value=0).to_numpy() / (2 * 0.2)


def swept_hz(sweep):
    return sweep.trials["rate_hz"].to_numpy().reshape(sweep.n_points, -1)


def rebuilt(cns, weights=lambda edges: edges["synapses"], **signs):
    neurons, edges = cns.neurons, cns.edges()
    neurons["sign"] = neurons["transmitter"].map(signs).fillna(neurons["sign"]).astype(int)
    edges["synapses"] = weights(edges)
    return brain.Connectome.from_frames(neurons[["id", "sign"]], edges)


def test_rates_edits_and_parameters_are_those_of_plain_runs(relay, on_relay):
    axes = {
        "stimuli.sense.hz": [40, 150],
        "parameters.threshold_mv": [-45, -47.5],
        "edits.gain": [1, 0.5],
        "edits.signs.gaba": [-1, 1],
        "edits.min_synapses": [None, 55],
    }
    sweep = brain.sweep(on_relay(stimuli=NAMED), axes, device="cpu")
    wirings = {
        (sign, least): rebuilt(
            relay, lambda e, least=least: e["synapses"] * (e["synapses"] >= (least or 0)), gaba=sign
        )
        for sign in (-1, 1)
        for least in (None, 55)
    }
    expected = [
        plain_hz(
            wirings[sign, least],
            brain.Poisson(SENSE, hz),
            parameters={"threshold_mv": mv, "synapse_mv": 0.275 * gain},
        )
        for hz, mv, gain, sign, least in itertools.product(*axes.values())
    ]
    np.testing.assert_allclose(swept_hz(sweep), expected)
    assert len({tuple(row) for row in expected}) > 16
    table = sweep.table
    assert table["point"].tolist() == list(range(32)) and table["edits.min_synapses"][:2].tolist() == [
        "none",
        55,
    ]
    assert table["stimuli.sense.hz"].tolist() == [40] * 16 + [150] * 16
    assert (table["readout_type"] == "motor").all() and (table["readout_side"] == "").all()
    row, hz = table.iloc[18], expected[18]
    interval = stats.ttest_1samp(hz, 0).confidence_interval()
    assert [row["rate_hz"], row["low_hz"], row["high_hz"]] == pytest.approx([hz.mean(), *interval])
    run = sweep.run(19, device="cpu")
    assert on_relay().readouts(run)["rate_hz"][0] == pytest.approx(expected[19].mean())


def test_effects_are_paired_with_the_first_value_of_one_key(relay, on_relay):
    axes = {"silence": [[], "type=brake", 3, [3, 4]], "stimuli.type=sense.hz": [0, 60, 150]}
    sweep = brain.sweep(on_relay(), axes, device="cpu")
    assert sweep.axes["silence"] == ("none", "type=brake", "id=3", "id=3 + id=4")
    effects = sweep.effects("silence").set_index(list(axes))
    control, hz = (plain_hz(relay, brain.Poisson(SENSE, 60), silence=ids) for ids in (None, [3]))
    row, test = effects.loc["id=3", 60], stats.ttest_rel(hz, control)
    expected = [control.mean(), (hz - control).mean(), hz.mean() / control.mean() - 1, test.pvalue]
    assert row[["control_hz", "effect_hz", "effect_share", "p"]].tolist() == pytest.approx(expected)
    assert [row["low_hz"], row["high_hz"]] == pytest.approx(test.confidence_interval()) and row["significant"]
    assert effects.loc["id=3 + id=4", 150]["effect_share"] == -1 and len(effects) == 9
    silent = effects.loc["id=3", 0]
    assert silent[["effect_share", "p"]].isna().all() and "identical" in silent["note"]
    assert sweep.effects("stimuli.type=sense.hz")["control_hz"].eq(0).all()
    with pytest.raises(Error, match="one of the sweep's keys: silence"):
        sweep.effects()


@pytest.mark.slow
def test_currents_pulses_objects_and_entries_of_edits(relay, on_relay):
    stimuli = [
        {"cells": SENSE, "mv": 20, "pulse_ms": 20, "period_ms": 50},
        brain.Poisson([9], 10, start_ms=50),
    ]
    keys = {"stimuli": stimuli, "edits": {"edges": [{"pre": 5, "post": MOTOR, "synapses": 1}]}}
    axes = {
        "stimuli.1.mv": [15, 90],
        "stimuli.1.pulse_ms": [10, 50],
        "stimuli.2.hz": [0, 50],
        "edits.edges.1.synapses": [50, 500],
    }
    wirings = {
        n: rebuilt(relay, lambda e, n=n: e["synapses"].mask(e["pre"] == 5, n), gaba=-1) for n in (50, 500)
    }
    expected = [
        plain_hz(
            wirings[n], [brain.Current(SENSE, mv, pulse_ms=ms, period_ms=50), brain.Poisson([9], hz, 50)]
        )
        for mv, ms, hz, n in itertools.product(*axes.values())
    ]
    sweep = brain.sweep(on_relay(**keys), axes, device="cpu")
    np.testing.assert_allclose(swept_hz(sweep), expected)
    steady = sweep.table.iloc[12]
    assert steady["rate_hz"] > 0 and np.isnan(steady["low_hz"]) and "identical" in steady["note"]


@pytest.mark.slow
def test_a_parameter_of_some_cells_leaves_the_others_their_own(relay, on_relay):
    experiment = on_relay(model=brain.LIF(threshold_mv=-48, noise_mv=1))
    axes = {"parameters.threshold_mv.type=motor": [-49, -40], "parameters.adaptation_mv": [0, 3]}
    expected = [
        plain_hz(
            relay,
            brain.Poisson(SENSE, 150),
            model=brain.LIF(threshold_mv={"*": -48, "type=motor": mv}, noise_mv=1, adaptation_mv=a),
        )
        for mv, a in itertools.product(*axes.values())
    ]
    np.testing.assert_allclose(swept_hz(brain.sweep(experiment, axes, device="cpu")), expected)


@pytest.mark.slow
def test_the_model_can_be_swept(relay, on_relay):
    sweep = brain.sweep(on_relay(), {"model": ["malecns", "shiu", "lif"]}, device="cpu")
    expected = [plain_hz(relay, brain.Poisson(SENSE, 150), model=name) for name in sweep.axes["model"]]
    np.testing.assert_allclose(swept_hz(sweep), expected)


def test_ignition_mute_cells_and_idle_keys_are_reported(small, on_relay):
    keys = {"duration_ms": 80, "trials": 2, "readouts": "superclass=descending_neuron"}
    sound = brain.Experiment(small, stimuli={"cells": "subclass=auditory", "hz": 200}, **keys)
    sweep = brain.sweep(sound, {"edits.gain": [0.1, 1]}, device="cpu")
    assert (
        sweep.table["ignited"].tolist()
        == [0, 2]
        == [sweep.run(n, device="cpu").ignited.sum() for n in (0, 1)]
    )
    assert sweep.table["note"][1].startswith("ignited") and not sweep.effects()["significant"].any()

    axes = {"edits.signs.gaba": [-1, 0], "edits.signs.histamine": [-1, 1]}
    sweep = brain.sweep(on_relay(silence="type=brake"), axes, device="cpu")
    assert sweep.table["note"].tolist() == ["", "", *["1 of 1 silenced cells mute"] * 2]
    assert sweep.table["ignited"].isna().all() and sweep.summary()["ignited_points"] is None
    assert sweep._provenance.notes[-1] == "The values of edits.signs.histamine all give the same simulation."


def test_times_in_a_file_hold_when_the_time_step_is_swept(on_relay, tmp_path):
    times_ms = np.arange(60, 90, 3)
    pd.DataFrame({"id": 9, "time_ms": times_ms}).to_csv(tmp_path / "events.csv", index=False)
    experiment = on_relay(
        stimuli={"events": tmp_path / "events.csv"}, readouts={"cells": [9], "start_ms": 60, "stop_ms": 90}
    )
    sweep = brain.sweep(experiment, {"parameters.dt_ms": [0.1, 0.2, 0.05]}, device="cpu")
    assert (sweep.trials["spikes"] == times_ms.size).all()


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (None, "has no sweep"),
        ({}, "lists of values by key"),
        ({"edits.gain": 1}, "Give a list of 1 to"),
        ({"edits.gain": []}, "Give a list of 1 to"),
        ({"edits.gain": [1, 1.0]}, "has 1 twice"),
        ({"edits.gain": [1], "edits": {"gain": [2]}}, "edits.gain twice"),
        ({"trials": [1, 2]}, "cannot vary 'trials'"),
        ({"stimulus.sense.hz": [1]}, "Did you mean stimuli"),
        ({"stimuli.sugar.hz": [1]}, "NAME is one of: sense"),
        ({"stimuli.hz": [1]}, "fits no entry"),
        ({"stimuli.sense.rate": [1]}, "has no key 'rate'"),
        ({"stimuli.sense.mv": [1]}, "exactly one of hz, mv"),
        ({"stimuli.sense.hz": [10, -1]}, "At stimuli.sense.hz = -1"),
        ({"stimuli.sense.hz": [10, 1e6]}, "At stimuli.sense.hz = 1000000"),
        ({"stimuli.sense.start_ms": [0, 300]}, "after the trial"),
        ({"stimuli.sense.hz": [1], "stimuli.1.hz": [2]}, "set the same thing"),
        ({"edits.signs": [{}], "edits.signs.gaba": [1]}, "set the same thing"),
        ({"edits.gain.more": [1]}, "no keys of its own"),
        ({"edits.cells.1.sign": [1]}, "has no edits.cells yet"),
        ({"edits.sign_draw": [0, 1]}, "with a confidence, so none"),
        ({"silence": ["type=nobody"]}, "nobody"),
        ({"parameters.treshold_mv": [1]}, "Did you mean threshold_mv"),
        ({"parameters.rest_mv.type=motor": [-60]}, 'use model = "lif"'),
        ({"edits.gain": range(200), "stimuli.1.hz": range(200)}, "40,000 points"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_stored(on_relay, tmp_path, axes, message):
    with pytest.raises(Error, match=message):
        brain.sweep(on_relay(stimuli=NAMED), axes, tmp_path / "s", device="cpu")
    assert not (tmp_path / "s").exists()


@pytest.fixture(scope="module")
def doses(taste):
    return taste.changed(sweep={"stimuli.1.hz": [50, 200], "edits": {"min_synapses": [1, 3, 9]}})


@pytest.fixture(scope="module")
def doses_digest(doses):
    return brain.sweep(doses, device="cpu").digest


def test_batches_and_workers_do_not_change_the_digest(doses, doses_digest, monkeypatch):
    applied, made = edits.applied, []
    monkeypatch.setattr(edits, "applied", lambda *arguments: made.append(1) or applied(*arguments))
    assert brain.sweep(doses, device="cpu", batch=4096, threads=1).digest == doses_digest
    assert len(made) == 3  # once for each wiring, though that key varies fastest
    with ThreadPoolExecutor(2) as pool:
        assert brain.sweep(doses, device="cpu", batch=1, executor=pool).digest == doses_digest


@pytest.mark.gpu
def test_a_gpu_gives_the_same_digest(doses, doses_digest):
    assert brain.sweep(doses, device="cuda").digest == doses_digest
    living = doses.changed(
        model=brain.LIF(noise_mv=1.5, bias_mv=3), readouts={"cells": "sign=1", "start_ms": 20}
    )
    assert brain.sweep(living, device="cuda").digest == brain.sweep(living, device="cpu").digest


def test_an_interrupted_sweep_resumes_and_is_saved_and_loaded(small, doses, doses_digest, tmp_path):
    def interrupt(label, done, total):
        if label == "Sweeping" and done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        brain.sweep(doses, out=tmp_path, device="cpu", batch=1, progress=interrupt)
    with pytest.raises(Error, match="unfinished, with 4 of 6"):
        brain.Sweep.load(tmp_path)
    for other, axes, what in [
        (doses.changed(seed=6), None, "seed"),
        (doses.changed(edits={"signs": {"gaba": 0}}), None, "edits"),
        (doses.changed(silence="sign=-1"), None, "stimuli"),
        (doses.changed(parameters={"rest_mv": -53}), None, "parameters"),
        (doses, {"stimuli.1.hz": [50, 100], "edits.min_synapses": [1, 3, 9]}, "sweep, stimuli"),
    ]:
        with pytest.raises(Error, match=rf"What differs: {what}\."):
            brain.sweep(other, axes, tmp_path, device="cpu")
    sweep = brain.sweep(doses, out=tmp_path, device="cpu")
    assert (sweep.computed, sweep.digest) == (2, doses_digest)

    rates = sweep.table["rate_hz"].tolist()
    sweep.table["rate_hz"] = 0
    assert pd.read_csv(sweep.save() / "table.csv")["rate_hz"].tolist() == pytest.approx(rates)
    loaded = brain.Sweep.load(tmp_path)
    assert (loaded.table["rate_hz"].tolist(), loaded.axes) == (rates, sweep.axes)
    assert doses.readouts(loaded.run(4, device="cpu"))["rate_hz"].tolist() == pytest.approx(rates[8:10])
    assert pickle.loads(pickle.dumps(loaded.design)).count == 6


def uncertain(count, **columns):
    neurons = {"id": np.arange(count) + 10**17, "transmitter": "acetylcholine", **columns}
    return brain.Connectome.from_frames(pd.DataFrame(neurons))


def shares(cns, draw=1):
    return pd.Series(sign_draws.drawn(cns, draw)).value_counts(normalize=True).to_dict()


def test_transmitters_are_drawn_by_their_scores_or_their_confidence():
    scored = uncertain(20_000, ach_avg=0.6, gaba_avg=0.1, glut_avg=0.3, da_avg=0.0)
    assert shares(scored) == pytest.approx({"acetylcholine": 0.6, "gaba": 0.1, "glutamate": 0.3}, abs=0.012)
    assert shares(scored, 0) == {"acetylcholine": 1}
    first, second = (sign_draws.drawn(scored, draw) for draw in (1, 2))
    assert (first == second).mean() == pytest.approx(0.6**2 + 0.1**2 + 0.3**2, abs=0.012)
    fewer = brain.Connectome.from_frames(scored.neurons[500:].drop(columns=["sign", "transmitter_source"]))
    assert (sign_draws.drawn(fewer, 1) == first[500:]).all()

    names = ["acetylcholine"] * 16_000 + ["gaba"] * 3000 + ["glutamate"] * 1000
    confident = uncertain(
        20_000, transmitter=names, predictedNtProb=[0.8] * 16_000 + [1] * 3000 + [None] * 1000
    )
    expected = {"acetylcholine": 0.8 * 0.8, "gaba": 0.15 + 0.16 * 0.75, "glutamate": 0.05 + 0.16 * 0.25}
    assert shares(confident) == pytest.approx(expected, abs=0.012)
    with pytest.raises(Error, match="from 0 to 1"):
        shares(uncertain(3, nt_confidence=80))


def test_known_and_mute_cells_are_not_drawn_and_sign_rules_follow_the_draw():
    known = {"known_nt": ["acetylcholine", None, None, None], "transmitter": ["ach", "unclear", "ach", "ach"]}
    cns = uncertain(4, ach_avg=0.0, gaba_avg=[1.0, 1.0, 1.0, 0.0], glut_avg=[0, 0, 0, 1.0], **known)

    def signs(**keys):
        return brain.Experiment(cns, edits=keys).connectome.signs.tolist()

    assert signs(sign_draw=0) == [1, 0, 1, 1] and signs(sign_draw=1) == [1, 0, -1, -1]
    assert signs(sign_draw=1, signs={"glutamate": 0}, cells={"cells": int(cns.ids[2]), "sign": 1}) == [
        1,
        0,
        1,
        0,
    ]


def test_an_effect_that_hangs_on_an_uncertain_sign_shows_it(relay, on_relay):
    scores = {"id": [5, 3], "ach_avg": [0.5, 1.0], "gaba_avg": [0.5, 0.0]}
    experiment = on_relay().changed(connectome=relay.annotate(scores))
    sweep = brain.sweep(
        experiment, {"edits.sign_draw": range(8), "silence": [[], "type=brake"]}, device="cpu"
    )
    brake = [sweep.run(2 * draw, device="cpu").connectome.signs[4] for draw in range(8)]
    assert np.sign(sweep.effects("silence")["effect_hz"]).tolist() == [-sign for sign in brake]
    assert brake[0] == -1 and 1 in brake
