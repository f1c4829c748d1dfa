"""Populations, layers, regions and edge statistics."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.sparse import csgraph
from support.circuits import random_circuit

from bitforbit import Error
from bitforbit.brain.connectome import csr
from bitforbit.brain.vision import connectivity, layers, visual_audit
from bitforbit.core.progress import quiet


def short_audit(cns, **options):
    return visual_audit(cns, duration_ms=1, relabel=False, device="cpu", **options)


def by_scipy(cns, ids):
    graph = sparse.csr_array(
        (cns.counts, cns.targets.astype("i4"), cns.row_starts.astype("i4")), (cns.n_neurons,) * 2
    )
    actual = csgraph.dijkstra(graph, indices=cns.indices(ids), unweighted=True, min_only=True)
    return np.where(np.isinf(actual), -1, actual).astype(int)


def members(audit, column):
    return {name: ids.tolist() for name, ids in audit.cells.groupby(column, observed=True)["id"]}


def test_layers_of_a_known_circuit(eye):
    assert members(eye, "layer") == {
        "sensory": [1, 2],
        "first order": [10, 11],
        "second order": [20, 21],
        "higher visual": [30, 31, 32, 40],
        "central brain": [50, 60, 70],
        "unreachable": [80],
    }
    assert list(eye.layers.values()) == [2, 2, 2, 4, 3, 1]
    assert eye.distances == [2, 2, 2, 3, 1, 1, 1, 1]


def test_only_optic_interneurons_have_regions_and_a_number_in_a_prefix_is_whole(eye):
    assert members(eye, "region") == {
        "lamina": [10, 11],
        "medulla": [20, 21],
        "lobula": [31],
        "lobula plate": [30],
        "unassigned": [80],
    }


def test_each_population_names_a_rule_that_selects_it(eye):
    assert {name: (group.ids.tolist(), group.rule) for name, group in eye.populations.items()} == {
        "photoreceptors": ([1, 2], "class=visual,superclass=ol_sensory"),
        "optic": ([10, 11, 20, 21, 30, 31, 80], "superclass=ol_intrinsic"),
        "projection": ([40], "superclass=visual_projection"),
        "descending": ([50], "superclass=descending_neuron"),
        "motor": ([60], "superclass=vnc_motor"),
        "other_visual": ([32], "superclass=visual_centrifugal"),
    }


def test_flywires_annotations_give_the_same_layers(build, eye):
    superclass = {1: "sensory", 2: "sensory", 50: "descending", 60: "motor", 70: "central"}
    superclass |= dict.fromkeys([10, 11, 20, 21, 30, 31, 80], "optic")
    audit = short_audit(build(superclass=superclass, subclass={1: "photo_receptor", 2: "photo_receptor"}))
    assert audit.populations["photoreceptors"].rule == "subclass=photo_receptor"
    columns = [*audit.populations, "layer", "region"]
    pd.testing.assert_frame_equal(audit.cells[columns], eye.cells[columns])


def test_descending_and_motor_neurons_are_found_under_mancs_spelling(build):
    cns = build(
        superclass=dict.fromkeys(range(100)), **{"class": {50: "descending neuron", 60: "motor neuron"}}
    )
    populations = short_audit(cns, photoreceptors=[1]).populations
    for name, cell in ("descending", 50), ("motor", 60):
        assert populations[name].ids.tolist() == cns.select(populations[name].rule).tolist() == [cell]


def test_a_connectome_without_photoreceptors_is_told_how_to_name_them(build):
    blind = build(superclass=dict.fromkeys(range(100)))
    with pytest.raises(Error, match=r"eye has no photoreceptors.*--photoreceptors CELLS \(photoreceptors="):
        short_audit(blind)
    audit = short_audit(blind, photoreceptors="type=R*", projection=[40])
    assert [(group.rule, group.named) for group in audit.populations.values()][:3] == [
        ("type=R*", True),
        (None, False),
        ("a list of ids", True),
    ]
    assert members(audit, "layer")["higher visual"] == [40]
    assert sum("No rule found" in note for note in audit.notes) == 3


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"photoreceptors": []}, "Cannot find the photoreceptors.*at least one id"),
        ({"optic": "type=Mi7"}, "Cannot find the optic interneurons.*nearest values: Mi1"),
        ({"motor": [61]}, "Cannot find the motor neurons.*no cell with the id 61"),
    ],
)
def test_a_population_that_is_named_wrongly_is_an_error(build, named, message):
    with pytest.raises(Error, match=message):
        short_audit(build(), **named)


def test_breakdowns_count_blanks_and_put_the_commonest_first(eye):
    assert list(eye.breakdowns["higher visual"]["side"].items()) == [("L", 2), ("", 1), ("R", 1)]
    assert eye.breakdowns["lamina"]["transmitter"] == {"": 1, "acetylcholine": 1}
    assert eye.breakdowns["photoreceptors"]["type"] == {"R1-R6": 1, "R7": 1}
    assert eye.breakdowns["optic"]["instance"] == {"": 7}


def test_edges_of_a_known_circuit(eye):
    edges = eye.layer_edges.set_index(["source", "target"])
    assert edges.loc["sensory", "first order"].tolist() == [4, 6006, 2, 2, 1501.5, 1502, 3000, 6006, 0, 0]
    assert edges.loc["first order", "second order"].tolist() == [
        2,
        6000,
        2,
        2,
        3000,
        3000,
        3000,
        0,
        3000,
        3000,
    ]
    assert edges["edges"].sum() == eye.connectome.n_edges


@pytest.mark.parametrize(("seed", "degree"), [(0, 0.8), (1, 1.5), (2, 3), (3, 20)])
def test_distances_equal_scipys(seed, degree):
    cns = random_circuit(seed, 700, degree)
    sources = np.random.default_rng(seed).choice(cns.ids[:100], 9)
    expected = by_scipy(cns, sources)
    assert expected.max() >= 2
    np.testing.assert_array_equal(layers.distances(cns, sources), expected)


def by_pandas(cns, groups):
    sources = np.repeat(np.arange(cns.n_neurons), np.diff(cns.row_starts))
    edges = pd.DataFrame({"pre": sources, "post": cns.targets, "count": cns.counts.astype(np.int64)})
    edges = edges.assign(source=groups[sources], target=groups[cns.targets])
    signed = {"inhibitory_synapses": -1, "mute_synapses": 0, "excitatory_synapses": 1}
    edges = edges.assign(
        **{name: edges["count"] * (cns.signs[sources] == sign) for name, sign in signed.items()}
    )
    actual = edges.groupby(["source", "target"], observed=True).agg(
        edges=("count", "size"),
        synapses=("count", "sum"),
        source_cells=("pre", "nunique"),
        target_cells=("post", "nunique"),
        mean_synapses=("count", "mean"),
        median_synapses=("count", "median"),
        most_synapses=("count", "max"),
        **{name: (name, "sum") for name in signed},
    )
    return actual.reset_index().astype({"source": str, "target": str})


@pytest.mark.parametrize("heaviest", [5, 10**8])
def test_edge_statistics_equal_those_of_pandas_across_pieces(heaviest, monkeypatch):
    monkeypatch.setattr(csr, "_PIECE", 257)
    cns = random_circuit(5, 400, heaviest=heaviest)
    groups = pd.Categorical.from_codes(np.random.default_rng(5).integers(-1, 6, cns.n_neurons), layers.GROUPS)
    pd.testing.assert_frame_equal(connectivity.edges_between(cns, groups, quiet), by_pandas(cns, groups))


@pytest.mark.slow
def test_flywire_agrees_with_scipy_and_pandas_and_warns_of_its_labels(flywire):
    audit = visual_audit(flywire, duration_ms=30, relabel=False, device="cpu")
    for name in "photoreceptors", "optic", "projection", "descending", "motor":
        np.testing.assert_array_equal(
            flywire.select(audit.populations[name].rule), audit.populations[name].ids
        )
    distance = by_scipy(flywire, flywire.select("subclass=photo_receptor"))
    np.testing.assert_array_equal(audit.cells["distance"], distance)
    visual = flywire.neurons["superclass"].isin(["optic", "visual_projection", "visual_centrifugal"])
    assert audit.layers["higher visual"] == ((distance > 2) & visual).sum()
    assert audit.layers["central brain"] == ((distance > 2) & ~visual).sum()
    pd.testing.assert_frame_equal(audit.layer_edges, by_pandas(flywire, audit.cells["layer"].array))

    from_layer = by_scipy(flywire, audit.stimuli["D higher visual"].ids)
    outcome = audit.outcome("D higher visual")
    assert outcome.stimulated.cells == 25_000
    assert [activity.cells for activity in outcome.by_distance] == [
        (from_layer == hops).sum() for hops in range(outcome.depth + 2)
    ]
    assert audit.settings.model == "shiu"
    assert audit.warnings.keys() - {"ignited"} == {"photoreceptors_not_histamine", "mute_cells"}
    assert "acetylcholine 3,695" in audit.warnings["photoreceptors_not_histamine"]
    assert "classifier knows no histamine" in audit.warnings["photoreceptors_not_histamine"]
