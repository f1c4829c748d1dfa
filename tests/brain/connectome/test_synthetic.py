import hashlib

import numpy as np
import pytest

from bitforbit import Error, brain
from bitforbit.brain.connectome import synthetic as generator
from bitforbit.brain.connectome.load import reopen
from bitforbit.brain.connectome.synthetic import synthetic


@pytest.fixture(scope="module")
def full():
    return synthetic()


def spikes(cns, ids, hz, **when):
    return brain.simulate(cns, [brain.Poisson(ids, hz=hz, **when)], duration_ms=200, device="cpu").spikes


@pytest.mark.slow
def test_the_golden_digest_at_full_size(full):
    assert (full.n_neurons, full.n_edges) == (166_700, 25_582_938)
    assert full.digest == "d2ba7049b5edfbc8c72b8c2f48f4b15d638357e160a9fbb93948e337216d5913"


def test_golden_digests():
    small = synthetic(1001, 20_003, seed=2**63 + 5)
    annotations, somata = small.neurons.iloc[:, :-3], small.neurons[["soma_x", "soma_y", "soma_z"]]
    names = "\n".join(",".join(map(str, row)) for row in annotations.fillna("").itertuples(index=False))
    assert small.digest == "46f87817942baa51e7e22896d93092480796ec2dfa051cac2f33e26cfbc6fbb1"
    digest = hashlib.sha256(names.encode()).hexdigest()
    assert digest == "8d19c2aa5f039f5b71f01ccaf021657e5ec3caf1cc9e56924bbfd29d4e8a3185"
    assert (somata * 10).round().astype(int).abs().sum().tolist() == [1_927_449, 1_130_360, 343_244]
    assert ((somata["soma_x"] >= 0) == (small.neurons["side"] == "R")).mean() > 0.99


def test_split_mix_gives_the_words_of_its_definition():
    state, expected = 2**64 - 3, []
    for _ in range(6):
        word = state = (state + 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(word ^ word >> 31)
    assert generator._split_mix(2**64 - 3, 2, 6).view(np.uint64).tolist() == expected[2:]


def test_the_seed_decides_and_the_size_of_a_batch_does_not(monkeypatch):
    first = synthetic(700, seed=3)
    monkeypatch.setattr(generator, "_BATCH_EDGES", 77)
    assert reopen(first.source).digest == first.digest != synthetic(700, seed=2**32 + 3).digest


@pytest.mark.parametrize(
    ("neurons", "edges"), [(100, 0), (100, 1), (100, 3333), (131, 5720), (1500, 750_000), (4001, 90_001)]
)
def test_sizes_are_exact_and_every_kind_of_cell_is_there(neurons, edges):
    cns = synthetic(neurons, edges)
    assert (cns.n_neurons, cns.n_edges, cns.source.format) == (neurons, edges, "synthetic")
    assert {"descending_neuron", "vnc_motor", "cb_motor"} <= set(cns.neurons["superclass"])
    assert cns.select("subclass=auditory", "side=L").size
    assert cns.select("class=gustatory", "side=R").size


@pytest.mark.slow
def test_hearing_ignites_a_tenth_and_the_activity_outlasts_it(full):
    late = spikes(full, full.select("subclass=auditory"), 10, stop_ms=80).query("step >= 1000")
    assert 1e6 < len(late) / 0.1 < 3e6
    assert 0.07 < late["id"].nunique() / full.n_neurons < 0.13


@pytest.mark.slow
def test_taste_stays_sparse_yet_reaches_motor_cells(full):
    active = spikes(full, full.select("class=gustatory")[:100], 100)["id"].unique()
    assert 100 < active.size < 1000
    assert np.isin(full.select("superclass=cb_motor"), active).any()


@pytest.mark.slow
@pytest.mark.parametrize(("neurons", "edges"), [(300, None), (500, 5000), (3000, None)])
@pytest.mark.parametrize("seed", range(3))
def test_small_brains_are_active(neurons, edges, seed):
    cns = synthetic(neurons, edges, seed)
    late = spikes(cns, cns.select("subclass=auditory"), 50).query("step >= 1000")
    assert 0.03 < late["id"].nunique() / neurons < 0.3


@pytest.mark.parametrize(
    "arguments",
    [{"neurons": 99}, {"neurons": 1e3}, {"neurons": 100, "edges": 3334}, {"edges": -1}, {"seed": 2**64}],
)
def test_impossible_arguments_are_refused(arguments):
    with pytest.raises(Error, match=f"{list(arguments)[-1]} is .* Give a whole number from"):
        synthetic(**arguments)
