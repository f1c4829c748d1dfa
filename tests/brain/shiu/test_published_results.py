"""Against the spikes of published whole-brain Brian2 runs."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from bitforbit import Error, brain
from bitforbit.brain.shiu import default_params, get_rate, load_exps, run_exp

P9 = [720575940627652358, 720575940635872101]
MN9 = 720575940660219265
OUR_TRIALS, THEIR_TRIALS = 300, 30


@pytest.fixture
def p9(shared, tmp_path):
    folder = shared / "brain" / "shiu-630-p9"

    def p9(**changes):
        params = default_params | {"n_run": OUR_TRIALS} | changes
        files = folder / "completeness.csv", folder / "connectivity.parquet"
        return run_exp("ours", P9, tmp_path, *files, params, seed=0, device="cpu")

    return p9


def standard_errors_apart(path, shared):
    """For each cell, the difference of the two mean rates over its standard error."""
    ours, spread = (frame["ours"] for frame in get_rate(load_exps([path]), 1, OUR_TRIALS))
    published = load_exps([shared / "brain" / "shiu-630-p9" / "P9.parquet"])
    theirs, their_spread = (frame["P9"] for frame in get_rate(published, 1, THEIR_TRIALS))
    assert theirs.size == 196
    cells = pd.DataFrame({"a": ours, "sa": spread, "b": theirs, "sb": their_spread}).fillna(0)
    # Pooled, as if the model were right. One spike's worth is added: rare cells have no spread to go by.
    variance = (OUR_TRIALS * cells.sa**2 + THEIR_TRIALS * cells.sb**2) / (OUR_TRIALS + THEIR_TRIALS - 2)
    error = np.sqrt(variance * (1 / OUR_TRIALS + 1 / THEIR_TRIALS) + 1 / THEIR_TRIALS**2)
    return (cells.a - cells.b) / error


@pytest.mark.slow
def test_every_cells_rate_is_the_published_one_within_sampling_error(p9, shared):
    """Chance puts one of 196 cells beyond 4 standard errors about once in 80 comparisons."""
    assert standard_errors_apart(p9(), shared).abs().max() < 4


@pytest.mark.slow
def test_lif_gives_the_published_rates_too(shared, tmp_path):
    folder = shared / "brain" / "shiu-630-p9"
    cns = brain.load(folder / "completeness.csv", edges=folder / "connectivity.parquet")
    run = brain.simulate(
        cns, brain.Poisson(P9, default_params["r_poi"]), model="lif", trials=OUR_TRIALS, device="cpu"
    )
    spikes = run.spikes.assign(t=run.spikes["time_ms"] / 1000, flywire_id=run.spikes["id"], exp_name="ours")
    spikes[["t", "trial", "flywire_id", "exp_name"]].to_parquet(tmp_path / "ours.parquet")
    assert standard_errors_apart(tmp_path / "ours.parquet", shared).abs().max() < 4


@pytest.mark.parametrize("changes", [{"w_syn": 0.275e-3 * 1.05}, {"r_poi": 140}, {"t_rfc": 1e-3}])
@pytest.mark.slow
def test_that_comparison_tells_a_slightly_different_model(p9, shared, changes):
    assert standard_errors_apart(p9(**changes), shared).abs().max() > 4


def test_our_file_is_laid_out_as_the_originals(p9, shared):
    paths = p9(n_run=3), shared / "brain" / "shiu-sugarR_100Hz.parquet"
    assert pq.read_schema(paths[0]).equals(pq.read_schema(paths[1]))
    for spikes in map(pd.read_parquet, paths):
        assert spikes.equals(spikes.sort_values(["trial", "flywire_id", "t"]))
        assert spikes["t"].equals(np.rint(spikes["t"] * 10_000) * 1e-4) and spikes["trial"].min() == 0


def test_the_helpers_give_the_published_figures_for_the_originals_file(shared):
    spikes = load_exps([shared / "brain" / "shiu-sugarR_100Hz.parquet"])
    rate, deviation = get_rate(spikes, t_run=1, n_run=30, flyid2name={MN9: "MN9"})
    assert (len(spikes), len(rate)) == (289_073, 404)
    assert rate.loc[MN9].tolist() == ["MN9", pytest.approx(67.0, abs=0.05)]
    assert deviation.loc[MN9].tolist() == ["MN9", pytest.approx(6.6, abs=0.05)]


@pytest.mark.parametrize(("t_run", "n_run"), [(1, 90), (1, 31), (1, 10), (0.1, 30), (1.5, 30), (1000, 30)])
def test_the_originals_spikes_contradict_other_trials_than_its_own(shared, t_run, n_run):
    for name in "shiu-sugarR_100Hz.parquet", "shiu-630-p9/P9.parquet":
        with pytest.raises(Error, match="Give the t_run and n_run"):
            get_rate(load_exps(shared / "brain" / name), t_run, n_run)
