import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from bitforbit import Error, brain
from bitforbit.brain.screens import statistics

DEVICES = [
    "cpu",
    pytest.param("reference", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
BY_TYPE = {"action": "silence", "candidates": "type!=motor", "by": "type"}


def motor_hz(run):
    counts = run.counts[run.counts["id"].isin([7, 8])].groupby("trial")["spikes"].sum()
    return counts.reindex(range(run.request.trials), fill_value=0).to_numpy() / 2 / 0.2


def first_ms(run):
    return run.spikes[run.spikes["id"].isin([7, 8])].groupby("trial")["time_ms"].min()


def test_a_silencing_screen_finds_what_the_circuit_was_built_to_do(on_relay):
    effects = brain.screen(on_relay(screen=BY_TYPE | {"exclude": "type=sense"}), device="cpu").effects
    assert effects["candidate"].tolist() == ["type=relay", "type=brake", "type=idler", "type=loner"]
    assert effects["rank"].tolist() == [1, 2, 3, 4]
    assert np.sign(effects["effect_hz"]).tolist() == [-1, 1, 0, 0]
    assert effects["significant"].tolist() == [True, True, False, False]
    assert effects["rate_hz"][0] == 0
    # The idler fires, and changes nothing in any trial: the draws are the control's.
    assert effects.loc[2, ["low_hz", "high_hz", "p"]].tolist() == [0, 0, 1]


@pytest.mark.parametrize("model", ["malecns", "shiu"])
def test_effects_equal_scipy_on_separate_simulations(relay, on_relay, model):
    grid = {"candidates": [3, 5], "rates_hz": [100, 200], "gains": [1, 1.25], "latencies": True}
    stimuli = {"cells": [1, 2], "hz": 1, "start_ms": 20}
    experiment = on_relay(model=model, seed=3, stimuli=stimuli, screen={"action": "silence", **grid})
    effects = brain.screen(experiment, device="cpu", alpha=0.1).effects
    assert len(effects) == 8
    p = []
    for row in effects.itertuples():
        control, run = (
            brain.simulate(
                relay, brain.Poisson([1, 2], row.stimulus_hz, 20), 200, model=model, trials=8, seed=3,
                parameters={"synapse_mv": 0.275 * row.gain}, silence=silence, device="cpu",
            )
            for silence in (None, [int(row.candidate[3:])])
        )  # fmt: skip
        test = stats.ttest_rel(motor_hz(run), motor_hz(control))
        p.append(test.pvalue)
        assert (row.control_hz, row.rate_hz) == pytest.approx(
            (motor_hz(control).mean(), motor_hz(run).mean())
        )
        assert (row.low_hz, row.high_hz) == pytest.approx(tuple(test.confidence_interval(0.9)))
        assert (row.joint_low_hz, row.joint_high_hz) == pytest.approx(
            tuple(test.confidence_interval(1 - 0.1 / 8))
        )
        shifts = (first_ms(run) - first_ms(control)).dropna()
        assert row.responded == len(first_ms(run))
        expected = first_ms(run).median() - 20, first_ms(control).median() - 20, shifts.mean()
        assert (row.latency_ms, row.control_latency_ms, row.shift_ms) == pytest.approx(expected, nan_ok=True)
        if shifts.std() > 1e-9:
            assert row.shift_p == pytest.approx(stats.ttest_1samp(shifts, 0).pvalue)
    assert effects["p"].tolist() == pytest.approx(p)
    assert effects["q"].tolist() == pytest.approx(stats.false_discovery_control(p))


def test_students_sleep_data_give_the_published_test():
    """Student 1908, in tenths of an hour: t = 4.0621, p = 0.002833, interval 0.70 to 2.46 hours."""
    test = statistics.paired(np.array([[12, 24, 13, 13, 0, 10, 18, 8, 46, 14]]))
    assert statistics.p_values(test)[0] == pytest.approx(0.002833, abs=1e-6)
    assert np.ravel(statistics.interval(test, 0.05)) == pytest.approx([7.001, 24.599], abs=1e-3)


def test_equal_differences_are_no_certainty_and_one_trial_is_no_test():
    assert statistics.p_values(statistics.paired(np.array([[3, 3, 3], [0, 0, 0]]))).tolist() == [0.25, 1]
    assert np.isnan(statistics.p_values(statistics.paired(np.array([[3]])))).all()
    q = statistics.q_values(np.array([0.01, np.nan, 0.04]))
    assert q == pytest.approx([0.02, np.nan, 0.04], nan_ok=True)


@pytest.mark.parametrize("model", ["malecns", "shiu"])
@pytest.mark.slow
def test_activation_adds_to_a_control_that_names_no_candidate(relay, on_relay, model):
    keys = {"action": "activate", "candidates": [3, 9], "rates_hz": [0, 300], "start_ms": 50, "stop_ms": 150}
    experiment = on_relay(model=model, screen=keys)
    screen = brain.screen(experiment, device="cpu")
    assert (
        screen.run(screen.find("control", hz=300), device="cpu").digest == experiment.run(device="cpu").digest
    )
    stimuli = [brain.Poisson([1, 2], 150), brain.Poisson([9], 300, 50, 150)]
    expected = brain.simulate(relay, stimuli, 200, model=model, trials=8, device="reference")
    number = screen.find("id=9", hz=300)
    assert screen.run(number, device="cpu").digest == expected.digest
    assert screen.trials(number)["spikes"].tolist() == pytest.approx(motor_hz(expected) * 0.4)
    assert screen.effects.set_index("condition").loc[number, "effect_hz"] > 10


def test_silencing_for_a_while_is_not_silencing_throughout(relay, on_relay):
    screen = brain.screen(on_relay(screen=BY_TYPE | {"start_ms": 100}), device="cpu")
    stimuli = [brain.Poisson([1, 2], 150), brain.Silence([3, 4], 100)]
    expected = motor_hz(brain.simulate(relay, stimuli, 200, trials=8, device="cpu"))
    assert expected.all()
    assert screen.trials("type=relay")["spikes"].tolist() == pytest.approx(expected * 0.4)


@pytest.mark.parametrize("device", DEVICES)
def test_every_condition_run_alone_has_its_counts_and_first_spikes(taste, device):
    keys = {"action": "silence", "most_active": 2, "matched": 1, "shuffles": 1, "latencies": True}
    screen = brain.screen(taste.changed(screen=keys, readouts="superclass=cb_motor"), device="cpu")
    motor = taste.connectome.select("superclass=cb_motor")
    assert screen.n_conditions == 8
    for number in range(8):
        run = screen.run(number, device=device)
        own, trials = run.spikes[run.spikes["id"].isin(motor)].groupby("trial"), screen.trials(number)
        assert own.size().reindex(range(3), fill_value=0).tolist() == trials["spikes"].tolist()
        assert own["time_ms"].min().tolist() == trials["first_spike_ms"].dropna().tolist()
        assert screen.agrees(number, run)
    assert not screen.agrees(1, screen.run(0, device="cpu"))


NUMBERS = ["rate_hz", "effect_hz", "low_hz", "high_hz", "joint_low_hz", "joint_high_hz", "p", "q"]


@pytest.mark.parametrize("action", [{"action": "silence"}, {"action": "activate", "rates_hz": 300}])
def test_a_mute_candidate_gets_no_number_and_a_partly_mute_one_says_so(on_relay, tmp_path, action):
    keys = action | {"candidates": [[3], [3, 4], [5]], "by": "entry", "latencies": True, "matched": 2}
    edits = {"cells": {"cells": 3, "sign": 0}}
    screen = brain.screen(on_relay(screen=keys, edits=edits), tmp_path / "s", device="cpu")
    effects = brain.Screen.load(screen.save()).effects.set_index("candidate")
    mute, partly = effects.loc["id=3"], effects.loc["id=3|4"]
    assert mute[[*NUMBERS, "matched_hz", "matched_p", "matched_q", "latency_ms", "shift_p"]].isna().all()
    assert (mute["rank"], mute["significant"]) == (3, False) and "no known transmitter" in mute["note"]
    assert partly[NUMBERS].notna().all() and partly["note"] == "1 of 2 cells mute"
    assert effects["mute_cells"].to_dict() == {"id=3": 1, "id=3|4": 1, "id=5": 0}
    assert "1 of 3 candidates are mute" in (tmp_path / "s" / "report.html").read_text("utf-8")
    # The mute candidate is no test, so it does not enter the corrections.
    others = brain.screen(on_relay(screen=keys | {"candidates": [[3, 4], [5]]}, edits=edits), device="cpu")
    assert np.array_equal(others.effects[NUMBERS], screen.effects[NUMBERS][:2])


@pytest.mark.slow
def test_a_screen_of_only_mute_candidates_can_be_reported(on_relay, tmp_path):
    keys = {"action": "silence", "candidates": 1, "gains": [1, 2], "latencies": True}
    screen = brain.screen(on_relay(screen=keys, edits={"cells": {"cells": 1, "sign": 0}}), device="cpu")
    page = (screen.save(tmp_path / "s") / "report.html").read_text("utf-8")
    assert "1 of 1 candidates are mute" in page and "1 of the 2 stimulated cells are mute" in page


EVENTS = brain.Events(np.repeat([1, 2], 40), np.tile(np.arange(40) * 50, 2))


@pytest.mark.parametrize(
    "stimuli",
    [
        EVENTS,
        [EVENTS, brain.Poisson([9], 0)],
        [EVENTS, brain.Poisson([6], 100)],  # The idler reaches no read-out.
        brain.Poisson([1, 2], 10_000),  # an event on every step
    ],
)
def test_identical_trials_give_an_effect_but_no_test(on_relay, stimuli):
    keys = {"action": "silence", "candidates": 3, "latencies": True}
    (row,) = brain.screen(on_relay(trials=30, stimuli=stimuli, screen=keys), device="cpu").effects.iloc
    assert row["effect_hz"] < 0 and row["shift_ms"] > 0
    assert row[[*NUMBERS[2:], "shift_low_ms", "shift_p", "shift_q"]].isna().all()
    assert not row["significant"] and "identical trials" in row["note"]


def test_random_activation_on_top_of_events_is_tested(on_relay):
    keys = {"action": "activate", "candidates": 9, "rates_hz": [0, 100]}
    effects = brain.screen(on_relay(stimuli=EVENTS, screen=keys), device="cpu").effects
    assert effects["p"].isna().tolist() == [True, False] and effects["significant"].tolist() == [False, True]


@pytest.mark.slow
def test_an_atlas_is_ranked_in_little_more_memory_than_its_table(monkeypatch):
    """1,305 candidates x 5 rates x 815 read-outs. Random counts replace the simulator's."""
    cns, rng = brain.Connectome.from_frames({"id": range(1305), "sign": [1] * 1305}), np.random.default_rng(0)

    def random_counts(cns, request, silencings, readouts, **_):
        totals = np.zeros((1, 2), np.int64)
        return SimpleNamespace(counts=rng.integers(0, 9, (1, 2, 815)), spikes=totals, active=totals)

    monkeypatch.setattr("bitforbit.brain.experiments.batched_silencing.tally_of", random_counts)
    keys = {"action": "activate", "candidates": cns.ids, "rates_hz": [10, 20, 50, 100, 200]}
    readouts = {"cells": cns.ids[:815], "by": "id"}
    atlas = brain.Experiment(cns, trials=2, readouts=readouts, screen=keys, ignition={"test": "none"})
    screen = brain.screen(atlas, device="cpu")
    tracemalloc.start()
    effects, peak = screen.effects, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(effects) == 1305 * 5 * 815 and peak < 1.6 * effects.memory_usage().sum()
    row = effects.iloc[4_000_000]
    numbers = row["condition"], screen.find("control", hz=row["stimulus_hz"])
    rate, control = (screen.trials(n).groupby("readout")["spikes"].mean()[row["readout"]] for n in numbers)
    assert row["effect_hz"] == rate - control


def test_most_active_takes_those_that_fire_most_and_none_that_is_silent(on_relay):
    experiment = on_relay(screen={"action": "silence", "most_active": 100})
    spikes = experiment.run(device="cpu").rates().set_index("id")["spikes"]
    expected = [f"id={cell}" for cell in spikes[spikes > 0].sort_values(ascending=False, kind="stable").index]
    assert "id=9" not in expected
    assert brain.screen(experiment, device="cpu").conditions["candidate"].tolist() == ["control", *expected]


def test_entries_are_candidates_and_only_the_named_stimulus_varies(relay, on_relay):
    stimuli = [{"cells": 1, "hz": 150}, {"cells": 2, "hz": 150, "name": "right"}]
    keys = {"action": "silence", "candidates": ["both", [5, 6]], "by": "entry", "rates_hz": 20}
    experiment = on_relay(stimuli=stimuli, groups={"both": [3, 4]}, screen=keys | {"stimulus": "right"})
    screen = brain.screen(experiment, device="cpu")
    stimuli = [brain.Poisson([1, 2], [150, 20])]
    expected = brain.simulate(relay, stimuli, 200, trials=8, silence=[5, 6], device="cpu")
    assert screen.agrees("id=5|6", expected)
    assert screen.cells("both").tolist() == [3, 4]
    with pytest.raises(Error, match=r"several stimuli.*id=1, right"):
        brain.screen(experiment.changed(screen=keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"screen": None}, "has no screen"),
        ({"readouts": None}, "needs read-outs"),
        ({"stimuli": None}, "No cell is stimulated"),
        ({"screen": {"action": "activate", "candidates": 1}}, "at no rate"),
        ({"screen": {"action": "inhibit", "candidates": 1}}, "'silence' or 'activate'"),
        ({"screen": BY_TYPE | {"rates_hz": [5, 5]}}, "each once"),
        ({"screen": BY_TYPE | {"rates_hz": 10_001}}, "more than one event a step"),
        ({"screen": BY_TYPE | {"start_ms": 200}}, "cover no step"),
        (
            {"stimuli": {"cells": 1, "hz": 9, "start_ms": 50}, "screen": BY_TYPE | {"stop_ms": 50}},
            "ends before",
        ),
        ({"edits": {"cells": [{"cells": "type=sense", "sign": 0}]}}, "Every stimulated cell is mute"),
        ({"screen": BY_TYPE | {"exclude": "type=*"}}, "leaves no cell"),
        ({"screen": BY_TYPE | {"by": "class"}}, "none of these cells has a class"),
        ({"screen": BY_TYPE | {"candidates": 9, "most_active": 1}}, "No candidate fires"),
        ({"screen": BY_TYPE | {"gains": np.arange(9000) / 10, "matched": 9000}}, "limit is 100,000,000"),
        ({"screen": BY_TYPE | {"gains": np.arange(999), "rates_hz": np.arange(999)}}, "levels"),
        ({"trials": 2**19, "readouts": [7, 8, 9]}, "trials x read-outs"),
        ({"trials": 2 * 10**6, "screen": {"action": "silence", "most_active": 1}}, "trials"),
    ],
)
def test_a_screen_that_cannot_be_run_is_refused_and_leaves_nothing(on_relay, tmp_path, keys, message):
    with pytest.raises(Error, match=message):
        brain.screen(on_relay(**{"screen": BY_TYPE} | keys), tmp_path / "out", device="cpu")
    assert not list(tmp_path.iterdir())


def test_a_stimulus_at_0_hz_may_get_its_rates_from_the_screen(on_relay):
    experiment = on_relay(stimuli={"cells": "type=sense", "hz": 0}, screen=BY_TYPE | {"rates_hz": [150]})
    assert brain.screen(experiment, device="cpu").effects["effect_hz"].any()


def test_cells_that_fire_by_themselves_can_be_silenced_without_a_stimulus(on_relay):
    experiment = on_relay(stimuli=None, parameters={"rest_mv": -44}, screen=BY_TYPE)
    assert brain.screen(experiment, device="cpu").effects["effect_hz"].any()
