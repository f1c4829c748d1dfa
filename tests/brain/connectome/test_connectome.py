import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bitforbit import Error
from bitforbit.brain import Connectome
from bitforbit.brain.connectome.annotations import descending_cells, motor_cells


@pytest.fixture
def cns():
    neurons = {
        "id": [50, 40, 30, 20, 10],
        "type": ["DNa01", "DNa02", "LB1a,LB1d", "KC[g]", None],
        "class": ["motor", "motor", "gustatory", "Kenyon_Cell", "gustatory"],
        "side": ["left", "right", "L", "R", None],
        "transmitter": ["ACh", "GABA", "acetylcholine", None, "glut"],
        "score": [0.8, 0.79, 1.0, None, 0.1],
        "Area (nm^2)": ["0,5", "1,5", "2,5", None, "10"],
    }
    return Connectome.from_frames(neurons, {"pre": [50, 20, 30], "post": [40, 50, 30], "weight": [1, 2, 4]})


@pytest.mark.parametrize("kind", [pd.DataFrame, pa.table, lambda frame: frame.to_dict("list")])
def test_frames_of_any_kind_build_it(neurons, edges, check, kind):
    check(pickle.loads(pickle.dumps(Connectome.from_frames(kind(neurons), kind(edges)))))


def test_its_own_neurons_build_it_again(neurons, edges, check):
    check(Connectome.from_frames(Connectome.from_frames(neurons).neurons.set_index("id"), edges))


def test_the_summary_counts_the_edges_of_mute_cells(cns):
    summary = cns.summary()
    assert (summary.edges, summary.synapses, summary.self_loops) == (3, 7, 1)
    assert (summary.isolated_cells, summary.mute_cells, summary.inhibitory_cells) == (1, 1, 2)
    assert summary.transmitters == {"acetylcholine": 2, "gaba": 1, "glutamate": 1, "missing": 1}


def test_it_cannot_be_changed(cns):
    frame = cns.neurons
    frame["class"] = "other"
    assert cns.select("class=motor").tolist() == [40, 50]
    with pytest.raises(ValueError, match="read-only"):
        cns.counts[0] = 9


def test_the_digest_follows_wiring_and_not_order_or_names(neurons, edges):
    digest = Connectome.from_frames(neurons, edges).digest
    assert Connectome.from_frames(neurons[::-1].assign(type="x"), edges[::-1]).digest == digest
    assert Connectome.from_frames(neurons.assign(transmitter="gaba"), edges).digest != digest
    assert Connectome.from_frames(neurons, edges[1:]).digest != digest


def test_a_cells_input_must_stay_below_2_to_the_31():
    def build(second):
        edges = {"pre": [1, 2], "post": [3, 3], "weight": [2**30, second]}
        return Connectome.from_frames({"id": [1, 2, 3], "sign": [1, -1, 1]}, edges)

    assert build(2**30 - 1).n_synapses == 2**31 - 1
    with pytest.raises(Error, match="Cell 3 receives 2,147,483,648"):
        build(2**30)


def test_heavy_edges_among_many_cells_are_kept_exactly(pairs_of):
    last, weight = 99_999, 2**31 - 1  # Together, too wide to sort as one 64-bit key.
    edges = {"pre": [last, 0], "post": [last - 1, 1], "weight": [weight, 2]}
    cns = Connectome.from_frames({"id": np.arange(last + 1), "sign": np.ones(last + 1, int)}, edges)
    assert pairs_of(cns) == {(0, 1): 2, (last, last - 1): weight}


@pytest.mark.parametrize(
    ("neurons", "cause"),
    [
        ({"id": [], "sign": []}, "no rows"),
        ({"id": [1, 2], "sign": [1]}, "differ in length"),
        ({"id": [1, 2], "sign": [1, 2]}, "row 1: sign is 2"),
        ({"id": [1], "sign": [1], "transmitter": ["gaba"]}, "against the cell's transmitter"),
        ([1, 2], "Give a data frame"),
    ],
)
def test_bad_frames_are_refused(neurons, cause):
    with pytest.raises(Error, match=cause):
        Connectome.from_frames(neurons)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["class=gustatory"], [10, 30]),
        ([" Class = GUSTATORY "], [10, 30]),
        (["class=motor", "side=L"], [50]),
        (["class=motor,side=left"], [50]),
        (["class=motor and side=R"], [40]),
        ([["class=motor", "side=L"]], [50]),
        (["class=motor|Kenyon_Cell"], [20, 40, 50]),
        (["type=DNa01,DNa02"], [40, 50]),
        (["type=LB1a,LB1d"], [30]),
        (["type=KC[g]"], [20]),
        (["type=DN*"], [40, 50]),
        (["type=DNa0?", "sign=-1"], [40]),
        (["side!=L"], [10, 20, 40]),
        (["transmitter="], [20]),
        (["transmitter=ACH"], [30, 50]),
        ([[50, 10, 50]], [10, 50]),
        ([["50", "10"]], [10, 50]),
        (["id=50,10"], [10, 50]),
        ([np.array([50, 30]), "class=motor"], [50]),
        (["score>=0.8"], [30, 50]),
        (["score > 0.8"], [30]),
        (["score<.8"], [10, 40]),
        (["sign<=0"], [10, 20, 40]),
        (["class=motor,score<=7.9e-1"], [40]),
        (["score>0.5 and score<1"], [40, 50]),
        (["id>30"], [40, 50]),
        (["Area (nm^2)>2"], [10, 30]),
        ([], [10, 20, 30, 40, 50]),
    ],
)
def test_selection_gives_ascending_int64_ids(cns, conditions, expected):
    ids = cns.select(*conditions)
    assert (ids.dtype, ids.tolist()) == (np.int64, expected)


@pytest.mark.parametrize(
    ("conditions", "advice"),
    [
        (["class=gustatroy"], "nearest values: gustatory"),
        (["class=motor|gustatroy"], "nearest values: gustatory"),
        (["clas=motor"], "Did you mean class"),
        (["class=motor", "type=KC*"], "have type DNa0"),
        (["subclass=x"], "column is blank"),
        (["gustatory"], "not a condition"),
        ([[10, 11]], "no cell with the id 11"),
        ([[10.0]], "64-bit integers"),
        (["score>2"], "Loosen the comparison"),
        (["class>1"], "holds text"),
        (["score>0,8"], "number such as 0.8"),
        *(
            ([text], "operators are")
            for text in ["~side=L", "-side=L", "!side=L", "side~=L", "side^=L", "side*=L"]
        ),
        *(
            ([text], "operators are")
            for text in ["side-=L", "side:=L", "side=~L", "side===L", "side=!L", "side~L"]
        ),
        *(
            ([text], "operators are")
            for text in ["score=>0.8", "score=<0.8", "score<>1", "score>>1", "score≥1"]
        ),
        (["score≥=1"], "operators are"),
        (["class=motor,~side=L"], "No cell"),
        ([[]], "at least one id"),
    ],
)
def test_an_empty_or_wrong_selection_says_what_to_do(cns, conditions, advice):
    with pytest.raises(Error, match=advice):
        cns.select(*conditions)


def test_long_ids_are_compared_exactly():
    cns = Connectome.from_frames({"id": [2**60 + 1, 2**60 + 2], "sign": [1, 1]})
    assert cns.select(f"id>{2**60 + 1}").tolist() == [2**60 + 2]


def test_edges_ascend_and_build_it_again(neurons, edges):
    cns = Connectome.from_frames(neurons, edges)
    expected = edges.groupby(["pre", "post"], as_index=False).sum().rename(columns={"weight": "synapses"})
    pd.testing.assert_frame_equal(cns.edges(), expected)
    assert Connectome.from_frames(cns.neurons, cns.edges()).digest == cns.digest


def test_annotating_joins_by_id_and_keeps_the_wiring(cns, tmp_path):
    table = pd.DataFrame({"root_id": [99, 20, 10], "cell_type": ["x", None, "MN9"], "size": [1, 2, 3]})
    table.assign(top_nt="gaba", sign=1).to_csv(tmp_path / "more.csv", index=False)
    for annotated in cns.annotate(table), cns.annotate(tmp_path / "more.csv"):
        assert annotated.neurons["type"].tolist() == ["MN9", "KC[g]", "LB1a,LB1d", "DNa02", "DNa01"]
        assert (annotated.select("size>=2").tolist(), annotated.digest) == ([10, 20], cns.digest)
        assert annotated.neurons["transmitter"].equals(cns.neurons["transmitter"])
    assert "size" not in cns.neurons
    for ids, cause in [([99], "none of the neurons"), ([10, 10], "duplicate")]:
        with pytest.raises(Error, match=cause):
            cns.annotate({"id": ids, "size": ids})


@pytest.mark.parametrize(
    ("column", "labels", "known"),
    [
        ("superclass", ["descending_neuron", "vnc_motor", "cb_motor", "sensory_descending"], True),
        ("superclass", ["descending", "motor", "Motor", "premotor"], True),
        ("class", ["descending neuron", "motor neuron", "leg_motor_neuron", "intrinsic neuron"], True),
        ("class", ["gustatory", "Kenyon_Cell", None, None], False),
        ("type", ["DNa01", "MN9", None, None], False),
    ],
)
def test_descending_and_motor_cells_under_each_publishers_spelling(column, labels, known):
    neurons = Connectome.from_frames({"id": [1, 2, 3, 4], column: labels}).neurons
    if known:
        assert np.flatnonzero(descending_cells(neurons)).tolist() == [0]
        assert np.flatnonzero(motor_cells(neurons)).tolist() == [1, 2]
    else:
        assert descending_cells(neurons) is None and motor_cells(neurons) is None
