"""Small synthetic tables under publishers' headers: each keeps its meaning, or is refused."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from bitforbit import Error, brain
from bitforbit.brain import Connectome
from bitforbit.brain.connectome.load import reopen

TWO = "id,transmitter 1,glutamate 2,acetylcholine"
A, B = 648518346400000001, 648518346400000002
CAVE = f"id,valid,cell_type,pt_root_id,sign 1,t,a,{B},-1 2,t,b,{A},1 3,t,c,0,1 4,t,d,0,1"
NEUPRINT = "bodyId,type,predictedNt 1,KCg,acetylcholine 2,MBON01,glutamate"
SHIU = "Presynaptic_Index,Postsynaptic_Index,Excitatory x Connectivity\n"
MATRIX = pd.DataFrame([[0, 3, 0], [0, 0, 5], [1, 0, 0]], ["DA1", "ASHL", "AVAL"], ["DA1", "ASHL", "AVAL"])
NAMED_EDGES = [["ASHL", "AVAL", 5], ["AVAL", "DA1", 1], ["DA1", "ASHL", 3]]


def edges_of(cns):
    """By name, where the cells have names."""
    edges, neurons = cns.edges(), cns.neurons.set_index("id")
    if "name" in neurons:
        edges = edges.assign(pre=edges["pre"].map(neurons["name"]), post=edges["post"].map(neurons["name"]))
    return edges.to_numpy().tolist()


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"neurons": TWO, "edges": "pre,post,neuropil,syn_count 1,2,GNG,5 1,2,AL_L,5 1,2,,5"}, [[1, 2, 15]]),
        ({"neurons": TWO, "edges": "pre,post,roi,part,weight 1,2,EB,axon,5 1,2,EB,dendrite,5"}, [[1, 2, 10]]),
        ({"neurons": TWO, "edges": "pre,post,weight 1,2,5 1,2,5"}, [[1, 2, 10]]),
        (
            {"neurons": TWO, "edges": "pre,post,weight,syn_count,sign 1,2,5,5,inhibitory 2,1,1,1,"},
            [[1, 2, 5], [2, 1, 1]],
        ),
        ({"neurons": TWO, "edges": "pre,post,weight 1,2,5 1,3,5"}, [[1, 2, 5]]),
        (
            {
                "neurons": NEUPRINT,
                "roi_connections": "bodyId_pre,bodyId_post,roi,weight 1,2,gL(R),30 1,2,aL(R),30",
            },
            [[1, 2, 60]],
        ),
        ({"neurons": CAVE, "edges": f"pre_pt_root_id,post_pt_root_id,syn_count {A},{B},31"}, [[A, B, 31]]),
        (
            {
                "neurons": CAVE,
                "edges": f"id,pre_pt_root_id,post_pt_root_id,size 7,{A},{B},31 8,{A},{B},31 "
                f"1,0,{A},2 2,5,{A},2 3,6,{A},2",
            },
            [[A, B, 2]],
        ),
        ({"synapses": f"id,pre_pt_root_id,post_pt_root_id 7,{A},{B} 8,0,{B}"}, [[A, B, 1]]),
        (
            {
                "traced-neurons": "bodyId,type 1,DNp01 2,TTMn",
                "traced-connections": "bodyId_pre,bodyId_post,weight 1,2,70",
                "traced-connections-per-roi": "bodyId_pre,bodyId_post,roi,weight 1,2,LTct,60 1,2,Ov,10",
            },
            [[1, 2, 70]],
        ),
        (
            {
                "Neuprint_Neurons": ":ID(Body-ID),bodyId:long,pre:int,post:int,type:string 1,1,9,0, 2,2,0,9,",
                "Neuprint_Neuron_Connections": ":START_ID(Body-ID),weight:int,:END_ID(Body-ID) 1,9,2",
            },
            [[1, 2, 9]],
        ),
        (
            {
                "banc_746_meta": "banc_746_id,root_626,neurotransmitter_predicted 11,1,gaba 12,2,gaba",
                "banc_746_simple_edgelist": "pre,post,count,norm,total_input 11,12,9,1.0,9",
            },
            [[11, 12, 9]],
        ),
        ({"worm": "Neuron 1,Neuron 2,Type,Nbr\nA,B,S,2\nB,A,R,2\nA,B,Sp,1\nB,A,Rp,1\n"}, [["A", "B", 3]]),
        ({"edges": "from,to,weight,type,etype 1,2,3,aa, 2,1,4,aa,gap 1,1,5,neuropeptide,"}, [[1, 2, 3]]),
        ({"edges": "pre,post,weight,dataset 1,2,3,L1 1,2,4,L1"}, [[1, 2, 7]]),
        ({"edges": '"pre" "post" "weight"\n"1" 7 8 3\n"4" 8 7 2\n'}, [[7, 8, 3], [8, 7, 2]]),
        ({"matrix": ",X10,X20 10,0,5 20,2,0"}, [[10, 20, 5], [20, 10, 2]]),
        ({"matrix": ",Ser.h1,MN Ser-h1,0,5 MN,2,0"}, [["MN", "Ser-h1", 2], ["Ser-h1", "MN", 5]]),
        ({"edges": "pre,post,weight 1,2,5 2,3,1", "stimulus": "id,hz 1,10"}, [[1, 2, 5], [2, 3, 1]]),
        (
            {"neurons": "id,name,sign 7,AVAL,1 9,DA1,1", "edges": "pre,post,weight DA1,AVAL,2"},
            [["DA1", "AVAL", 2]],
        ),
    ],
)
def test_each_synapse_counts_once(write, tables, expected):
    assert edges_of(brain.load(write(**tables))) == expected


@pytest.mark.parametrize(
    ("tables", "cause", "synapses_before"),
    [
        (
            {"neurons": TWO, "edges": ",pre,post,neuropil,weight 0,1,2,GNG,5 1,2,1,GNG,5 2,1,2,GNG,5"},
            "same row twice, from 1 to 2",
            15,
        ),
        ({"neurons": TWO, "edges": "pre,post,neuropil,weight 1,2,,5 1,2,,5"}, "same row twice", 10),
        (
            {"completeness": ",Completed 7,True 8,True", "connectivity": SHIU + "1,0,-4\n1,0,-4\n"},
            "twice, from 8 to 7",
            8,
        ),
        (
            {"neurons": NEUPRINT, "total_connections": "bodyId_pre,bodyId_post,weight 1,2,3 1,2,3"},
            "same row twice",
            6,
        ),
        (
            {
                "neurons": NEUPRINT,
                "roi_connections": "bodyId_pre,bodyId_post,roi,weight 1,2,MB(R),30 1,2,gL(R),30 1,2,g5(R),30",
            },
            "total-connections.csv",
            90,
        ),
        (
            {
                "neurons": NEUPRINT,
                "roi_connections": "bodyId_pre,bodyId_post,roi,weight 1,2,FB,30 1,2,FBl3,20",
            },
            "total-connections.csv",
            50,
        ),
        ({"neurons": TWO, "edges": "pre,post,weight,Dataset 1,2,3,L1 1,2,4,adult"}, "values of Dataset", 7),
        ({"neurons": TWO, "edges": "pre,post,weight,type 1,2,3,Receive"}, "without the sent ones", 3),
        ({"neurons": TWO, "edges": "pre,post,weight,sign 1,2,40,1"}, "row 2: sign is '1', but", 40),
        (
            {"neurons": TWO, "edges": "pre,post,weight,syn_count 1,2,4,4 2,1,4,9"},
            "row 3: syn_count is '9', but weight is 4",
            8,
        ),
        ({"neurons": TWO, "edges": "pre,post,weight 1,2,5 1,3,5 4,2,5"}, "2 of 3 edges", 5),
    ],
)
def test_a_table_that_would_change_its_meaning_is_refused(write, tables, cause, synapses_before):
    with pytest.raises(Error, match=re.escape(cause)):
        brain.load(folder := write(**tables))
    # A run that was saved under the first reader's rules still finds its wiring.
    source = replace(
        brain.synthetic(100, 0).source, format="tables", path=str(folder), arguments={}, reader_version=1
    )
    assert reopen(source).n_synapses == synapses_before


def test_a_plain_table_that_was_appended_to_itself_is_refused(neurons, edges):
    with pytest.raises(Error, match="same row twice"):
        Connectome.from_frames(neurons, pd.concat([edges, edges]))
    assert Connectome.from_frames(neurons, pd.concat([edges, edges]).assign(weight=1)).n_synapses == 800


def test_nested_regions_of_an_unknown_hierarchy_show_in_their_counts():
    rng = np.random.default_rng(0)
    left, right = (
        pd.DataFrame({"pre": range(20), "post": 0, "roi": roi, "weight": rng.integers(1, 40, 20)})
        for roi in ("left", "right")
    )
    whole = left.assign(roi="lobe", weight=left["weight"] + right["weight"])
    assert Connectome.from_frames(pd.concat([left, right])).n_synapses == whole["weight"].sum()
    with pytest.raises(Error, match="several levels"):
        Connectome.from_frames(pd.concat([left, whole, right]))


def test_counts_under_an_unknown_name_are_not_taken_for_single_synapses():
    with pytest.raises(Error, match="no column weight"):
        Connectome.from_frames({"pre": [1], "post": [2], "syn_cnt": [30], "size": [900]})


@pytest.mark.parametrize("spelling", ["VA01", "va1", "VA_1"])
def test_a_name_that_is_spelt_otherwise_is_not_passed_over(spelling):
    edges = {"pre": ["AVAL", "VA1"], "post": ["VA1", "VA10"], "weight": [3, 4]}
    assert Connectome.from_frames(edges, signs={"AVAL": 1, "VA11": -1}).signs.tolist() == [1, 0, 0]
    with pytest.raises(Error, match="the neurons have VA1\\."):
        Connectome.from_frames(edges, signs={"AVAL": 1, spelling: -1})


@pytest.mark.parametrize("ids", [[1, 2, 3], [70, 80, 90], [3, 1, 2]])
def test_a_table_with_a_numbering_of_its_own_is_joined_by_name(ids):
    table = {"id": ids, "name": ["DA1", "ASHL", "AVAL"], "sign": [1, -1, 0]}
    for cns in Connectome.from_frames(MATRIX, signs=table), Connectome.from_frames(MATRIX).annotate(table):
        assert cns.neurons[["name", "sign"]].to_numpy().tolist() == [["ASHL", -1], ["AVAL", 0], ["DA1", 1]]


def test_an_id_and_a_name_of_different_cells_are_refused():
    cns = Connectome.from_frames({"id": [7, 9], "name": ["AVAL", "DA1"]})
    assert cns.annotate({"id": [7], "name": ["AVA left"]}).neurons["name"].tolist() == ["AVA left", "DA1"]
    with pytest.raises(Error, match="'DA1', but its id is another cell's"):
        cns.annotate({"id": [7], "name": ["DA1"], "class": ["motor"]})


def test_annotating_some_cells_keeps_the_others_values_of_another_type():
    cns = Connectome.from_frames({"id": [1, 2], "score": [0.5, 0.9], "group": ["ME", "LO"]})
    cns = cns.annotate({"id": [1], "score": [1], "group": [A]})
    assert cns.neurons[["score", "group"]].to_numpy().tolist() == [[1.0, str(A)], [0.9, "LO"]]


def test_a_synapse_that_is_listed_twice_is_refused(write):
    with pytest.raises(Error, match="same row twice"):
        brain.load(write(synapses=f"id,pre_pt_root_id,post_pt_root_id,size 7,{A},{B},3 7,{A},{B},3"))


@pytest.mark.parametrize("kind", ["electrical", "Gap_Junction", "EJ"])
def test_gap_junctions_are_left_out_and_counted(write, kind):
    cns = brain.load(write(neurons=TWO, edges=f"pre,post,type,synapses 1,2,{kind},40 2,1,chemical,3"))
    assert (edges_of(cns), cns.source.dropped_edges) == ([[2, 1, 3]], 1)
    assert cns.source.notes == ("edges.csv: dropped 1 of 2 edges as gap junctions.",)
    assert brain.load(write(edges=f"pre,post,type,synapses 1,2,{kind},40")).n_edges == 0


def test_codexs_present_export(write):
    neurons = (
        "Root ID,Predicted NT type,Predicted NT confidence,Verified NT type,Super Class,Soma side,"
        "Primary Cell Type\n"
        "11,ACH,0.8,gaba,sensory,left,LB3\n12,TYR,0.7,,motor,right,MN9\n13,unk,0.1,,motor,left,MN8\n"
        "14,NO,0.6,,central,left,GNG2\n15,ACH,0.5,,glia,,\n16,,,,trachea,,\n17,,,,not_a_neuron,,\n"
    )
    connections = (
        "pre_root_id,post_root_id,neuropil,syn_count,nt_type 11,12,GNG,40, 11,15,GNG,1, 16,12,GNG,2,"
    )
    cns = brain.load(write(neurons=neurons, connections_princeton=connections))
    assert cns.neurons[["type", "side", "transmitter", "sign"]].to_numpy().tolist() == [
        ["LB3", "L", "gaba", -1],
        ["MN9", "R", "tyramine", 1],
        ["MN8", "L", "unclear", 0],
        ["GNG2", "L", "nitric oxide", 0],
    ]
    assert (edges_of(cns), cns.source.format, cns.source.dropped_edges) == ([[11, 12, 40]], "codex", 2)


@pytest.mark.parametrize("label", ["nt_type", "Predicted NT type", "top_nt"])
@pytest.mark.parametrize(("cell", "model"), [(720575940600000001, "shiu"), (720575941350000001, "malecns")])
def test_flywire_is_told_from_banc_by_its_ids(write, label, cell, model):
    folder = write(
        neurons=f"root_id,{label}\n{cell},ACH\n",
        connections=f"pre_root_id,post_root_id,syn_count {cell},{cell},5",
    )
    assert brain.load(folder).model == model


def test_mancs_properties_give_classes_and_transmitters(write):
    tables = {
        "traced-neurons": "bodyId,type 1,DNp01 2,TTMn",
        "traced-connections": "bodyId_pre,bodyId_post,weight 1,2,70",
        "manc-v1.0-neuron-properties": "bodyId,class,predictedNt,somaSide\n2,motor neuron,glu,RHS\n",
    }
    cns = brain.load(write(**tables))
    assert (cns.signs.tolist(), cns.select("class=motor neuron", "side=R").tolist()) == ([0, -1], [2])


def test_annotations_beside_shius_files_are_joined_and_leave_the_signs(write):
    folder = write(completeness=",Completed 8,True 7,True", connectivity=SHIU + "1,0,4\n")
    before = brain.load(folder)
    write(
        classification="root_id,super_class,sub_class 7,sensory,photo_receptor",
        transmitters="id,transmitter 8,gaba",
    )
    cns = brain.load(folder)
    assert (cns.select("superclass=sensory").tolist(), cns.digest, cns.model) == ([7], before.digest, "shiu")


def test_an_edge_list_alone_gives_what_it_says_of_its_cells(write):
    header = "bodyId_pre,bodyId_post,weight,type_pre,type_post,instance_pre,instance_post,nt_type"
    cns = brain.load(
        write(connections=f"{header} 1,2,30,KCg,MBON01,KCg_R,MBON01_L,ACH 1,1,2,KCg,KCg,KCg_R,KCg_R,ACH")
    )
    assert cns.neurons[["id", "type", "side", "sign"]].to_numpy().tolist() == [
        [1, "KCg", "R", 1],
        [2, "MBON01", "L", 0],
    ]
    doubtful = brain.load(write(connections="pre,post,weight,nt_type 1,2,3,ACH 1,3,3,GABA"))
    assert doubtful.why_not_simulable and "more than one transmitter" in doubtful.source.notes[0]


def test_named_cells_are_numbered_by_name_and_stay_selectable(write):
    folder = write(worm="Source,Target,Weight\nDA1 , ASHL ,3\nAVAL,DA1,1\nASHL,AVAL,5\n")
    cns = brain.load(brain.load(folder).save(folder / "stored"))
    assert edges_of(cns) == NAMED_EDGES
    for condition in "name=AVAL|DA1", "id=DA1,AVAL", "name!=AS*", ["DA1", "AVAL"], "DA1|aval":
        assert cns.select(condition).tolist() == [2, 3]
    assert cns.annotate({"neuron": ["DA1"], "class": ["motor"]}).select("class=motor").tolist() == [3]
    write(neurons="Neuron,Neurotransmitter DA1,ACh AVAL,ACh ASHL,Glu RIS,GABA")
    assert brain.load(folder).signs.tolist() == [-1, 1, 1, -1]


@pytest.mark.parametrize(
    "save",
    [
        lambda path: MATRIX.to_csv(path),
        lambda path: MATRIX.astype(float).to_csv(path, sep=";", decimal=",", index_label="cell"),
        lambda path: MATRIX.to_csv(path, sep=" ", index_label=False),
        lambda path: MATRIX[MATRIX > 0].to_csv(path, sep="\t"),
        lambda path: path.write_text("Chemical synapses,,,\n\n" + MATRIX.iloc[::-1].to_csv()),
        lambda path: MATRIX.T.to_csv(path, index_label="post\\pre"),
        lambda path: MATRIX.T.to_csv(path, index_label="To / From"),
        lambda path: MATRIX.T.to_csv(path, index_label="bodyId_post"),
        lambda path: MATRIX.to_csv(path, index_label="pre/post"),
        lambda path: MATRIX.to_parquet(path),
    ],
)
def test_a_labelled_matrix_in_a_file(tmp_path, save):
    save(tmp_path / "worm.txt")
    assert edges_of(brain.load(tmp_path)) == NAMED_EDGES


def test_matrices_in_memory_and_scipys_files(tmp_path):
    neurons = {"name": list(MATRIX.index), "sign": [1, -1, 1]}
    for matrix in (
        MATRIX,
        MATRIX.reset_index(),
        MATRIX.rename_axis(index="pre", columns="post"),
        MATRIX.T.rename_axis(index="type_post"),
        MATRIX.T.rename_axis(columns="source"),
        MATRIX.to_numpy(),
        sparse.csc_matrix(MATRIX),
        sparse.coo_array(MATRIX),
    ):
        assert edges_of(Connectome.from_frames(neurons, matrix)) == NAMED_EDGES
    assert edges_of(Connectome.from_frames(MATRIX)) == NAMED_EDGES
    sparse.save_npz(tmp_path / "wiring.npz", matrix := sparse.csr_array(MATRIX.to_numpy(np.float32)))
    for cns in brain.load(tmp_path / "wiring.npz"), Connectome.from_frames(matrix):
        assert edges_of(cns) == [[0, 1, 3], [1, 2, 5], [2, 0, 1]]
    pd.DataFrame(neurons).to_csv(tmp_path / "neurons.csv", index=False)
    assert edges_of(brain.load(tmp_path)) == NAMED_EDGES


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (np.ones((3, 2)), "square matrix"),
        (np.ones((2, 2)), "has 2 rows and the neurons frame has 3"),
        (np.full((3, 3), 0.5), "not a whole number"),
        (-MATRIX, 'signs="weights"'),
        (MATRIX.rename(index={"DA1": "AVAL"}), "label AVAL twice"),
        (MATRIX.assign(Total=MATRIX.sum(axis=1)), "sums 'Total'"),
    ],
)
def test_a_doubtful_matrix_is_refused(matrix, cause):
    with pytest.raises(Error, match=cause):
        Connectome.from_frames({"name": list(MATRIX.index)}, matrix)


def test_signs_come_from_a_table_or_an_argument(tmp_path):
    MATRIX.to_csv(path := tmp_path / "worm.csv")
    (table := tmp_path / "mine.dat").write_text("name,transmitter\nASHL,glutamate\nAVAL,ACh\n")
    unsigned = brain.load(path)
    with pytest.raises(Error, match=r"transmitters\.csv.*signs="):
        brain.simulate(unsigned, brain.Poisson([1], 10), 1, device="reference")
    by_cell = {"ASHL": "glutamate", "AVAL": 1}
    signed = [
        brain.load(path, signs=signs) for signs in (table, by_cell, pd.Series(by_cell), pd.read_csv(table))
    ]
    for cns in *signed, unsigned.annotate(table):
        assert (cns.signs.tolist(), cns.why_not_simulable, cns.source.path) == ([-1, 1, 0], None, None)
    assert brain.load(signed[0].save(tmp_path / "stored"), signs=-1).signs.tolist() == [-1, 1, -1]
    MATRIX.mul([1, -1, 1], axis=0).to_csv(path)
    assert reopen(brain.load(path, signs="weights").source).signs.tolist() == [-1, 1, 1]
    assert Connectome.from_frames({"pre": [1], "post": [2], "weight": [3], "sign": [-1]}).signs.tolist() == [
        -1,
        0,
    ]
    for signs in 2, 1.0, [1, -1, 1], {"AVAL": "glycine"}, {"name": ["AVAL"]}:
        with pytest.raises(Error):
            Connectome.from_frames(MATRIX, signs=signs)
