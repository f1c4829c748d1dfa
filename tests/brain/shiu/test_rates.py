"""`load_exps` and `get_rate`."""

import numpy as np
import pandas as pd
import pytest
from brain.shiu.experiments import FILES, IDS, SHORT, run

from bitforbit import Error
from bitforbit.brain.shiu import get_rate, load_exps, ms

pytestmark = pytest.mark.usefixtures("synthetic_files")


def test_rates_are_means_and_population_deviations_over_all_trials():
    five = SHORT | {"n_run": 5}
    paths = [run("weak", IDS[:1], params=five | {"r_poi": 20}), run("strong", params=five), run("none", [])]
    spikes = load_exps(iter(paths))
    rate, deviation = get_rate(spikes, 0.03, 5, {IDS[0]: "first", str(IDS[1]): "second", 5: "absent"})
    for frame in rate, deviation:
        assert (frame.index.name, frame.columns.tolist()) == ("flyid", ["name", "strong", "weak"])
        assert frame.index.tolist() == sorted(set(spikes["flywire_id"]))
        assert frame["name"][frame["name"] != ""].to_dict() == {IDS[0]: "first", IDS[1]: "second"}
    for name in "strong", "weak":
        trials = spikes[spikes["exp_name"] == name].groupby("flywire_id")["trial"].agg(list)
        counts = np.array([np.bincount(trials.get(cell, []), minlength=5) for cell in rate.index])
        np.testing.assert_allclose(rate[name], (counts / 0.03).mean(axis=1))
        np.testing.assert_allclose(deviation[name], (counts / 0.03).std(axis=1), atol=1e-9)
    assert get_rate(spikes, 0.03, 5)[0].equals(rate.drop(columns="name"))


def test_a_run_without_spikes_has_the_usual_columns_and_no_rates():
    spikes = load_exps(run("none", []))
    assert spikes.empty and spikes.dtypes.equals(load_exps([run()]).dtypes)
    assert all(frame.empty for frame in get_rate(spikes, 0.03, 2, {IDS[0]: "first"}))


@pytest.mark.parametrize(
    "resave",
    [
        lambda spikes: spikes.rename(columns={"flywire_id": "database_id"}).assign(brian_id=1),
        lambda spikes: spikes.astype({"exp_name": "category", "trial": "int8", "t": "float32"}),
        lambda spikes: spikes.astype({"flywire_id": str, "trial": float}),
        lambda spikes: spikes.astype({"flywire_id": "uint64"}).sample(frac=1, random_state=0),
        lambda spikes: spikes.astype({"flywire_id": "Int64"}),
    ],
)
def test_a_result_that_was_saved_again_gives_the_same_rates(resave):
    paths = run(), run("b", seed=1)
    expected = get_rate(load_exps(paths), 0.03, 2)[0]
    resave(pd.read_parquet(paths[0])).to_parquet(paths[0])
    assert get_rate(load_exps(paths), 0.03, 2)[0].equals(expected)


def test_results_that_would_give_wrong_rates_are_errors():
    spikes = load_exps([path := run()])
    with pytest.warns(UserWarning, match="both hold the experiment 'a'"):
        twice = load_exps([path, path])
    for frame, n_run, message in [
        (twice, 2, "holds 'a' twice"),
        (pd.read_parquet(path), 1, "trial 1, but n_run is 1"),
        (spikes.assign(trial=0.5), 2, "trial must hold whole numbers"),
        (spikes.astype({"flywire_id": float}), 2, "has been rounded"),
        (spikes.assign(exp_name=None), 2, "exp_name is blank"),
    ]:
        with pytest.raises(Error, match=message):
            get_rate(frame, 0.03, n_run)
    path.write_bytes(path.read_bytes()[:-100])
    for paths, message in [
        ([path], "damaged.*force_overwrite"),
        ([FILES[0]], "no Parquet file"),
        ([FILES[1]], "needs one column t"),
        (["missing.parquet"], "Cannot read missing.parquet"),
        ([], "l_pqt is empty"),
    ]:
        with pytest.raises(Error, match=message):
            load_exps(paths)


LONG = {"t_run": 0.3, "n_run": 6}
WRONG = [(0.3, 7), (0.3, 18), (0.3, 5), (3, 6), (300, 6), (0.03, 6), (0.6, 3), (0.15, 12)]


def without_record(path):
    """As the original program writes it."""
    pd.read_parquet(path).to_parquet(path)
    return path


@pytest.mark.parametrize(("t_run", "n_run"), [*WRONG, (0.3001, 6), (0.2999, 6)])
def test_other_trials_than_the_recorded_ones_are_an_error(t_run, n_run):
    spikes = load_exps([run(params=LONG | {"r_poi": 5})])
    assert not get_rate(spikes, 300 * ms, 6)[0].empty
    with pytest.raises(Error, match=r"(t_run|n_run) is .* but 'a' ran with (0.3|6)\."):
        get_rate(spikes, t_run, n_run)


@pytest.mark.parametrize("load", [load_exps, pd.read_parquet])
def test_without_a_record_the_spikes_contradict_other_trials(load):
    spikes = load(without_record(run(params=LONG)))
    assert get_rate(spikes, 0.3, 6)[0]["a"].sum() == pytest.approx(len(spikes) / 1.8)
    for t_run, n_run in WRONG:
        with pytest.raises(Error, match="Give the t_run and n_run that the experiment ran with"):
            get_rate(spikes, t_run, n_run)


def test_experiments_of_different_lengths_cannot_share_one_call():
    spikes = load_exps([run(), run("long", params=LONG)])
    with pytest.raises(Error, match=r"'a' ran with 0\.03"):
        get_rate(spikes, 0.3, 6)
    assert get_rate(spikes[spikes["exp_name"] == "long"], 0.3, 6)[0].columns.tolist() == ["long"]


@pytest.mark.slow
def test_sparse_input_and_bursts_are_no_contradiction():
    silent_at_the_end = 0
    for seed in range(40):
        params = LONG | {"r_poi": (0.2, 1, 5, 40)[seed % 4], "w_syn": 4e-4}
        spikes = pd.read_parquet(run(seed, IDS[:1], params=params, seed=seed))
        assert get_rate(spikes, 0.3, 6)[0].to_numpy().sum() == pytest.approx(len(spikes) / 1.8)
        silent_at_the_end += spikes["trial"].max() < 5
    assert silent_at_the_end > 5


@pytest.mark.parametrize("prepare", [str, without_record])
def test_spikes_may_be_narrowed_or_pooled(prepare):
    spikes = load_exps(prepare(run(params=LONG)))
    for part, t_run, n_run in [
        (spikes[spikes["t"] < 0.1], 0.1, 6),
        (spikes[spikes["t"] >= 0.1], 0.2, 6),
        (spikes[spikes["trial"] < 2], 0.3, 2),
        (spikes[spikes["flywire_id"] == IDS[0]], 0.3, 6),
        (pd.concat([spikes, spikes.assign(trial=spikes["trial"] + 6)]), 0.3, 12),
    ]:
        assert get_rate(part, t_run, n_run)[0]["a"].sum() == pytest.approx(len(part) / (t_run * n_run))
        with pytest.raises(Error):
            get_rate(part, t_run, 4 * n_run)
