"""Each source's folder, against pandas or the source's published totals."""

import hashlib
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from bitforbit import Error, brain
from bitforbit.brain.connectome.load import reopen

COLUMNS = ["id", "type", "instance", "superclass", "class", "subclass", "side", "transmitter", "sign"]


def totals(cns):
    return cns.n_neurons, cns.n_edges, cns.n_synapses


@pytest.mark.slow
def test_flywire_has_its_known_totals_and_annotations(flywire):
    cells = flywire.neurons
    assert totals(flywire) == (139_255, 2_309_630, 28_363_450)
    assert (flywire.source.format, flywire.model) == ("flywire", "shiu")
    assert ["has 139,255 neurons, 2,700,513 edges" in note for note in flywire.source.notes] == [True]
    assert flywire.select("nt_type_score>=0.8").size == 45_342
    assert list(cells.columns[:9]) == COLUMNS
    assert set(cells["side"].dropna()) == {"L", "R", "M"}
    assert flywire.summary().mute_cells == 19_658
    assert flywire.select("class=gustatory").size == 408
    assert flywire.select("subclass=photo_receptor", "transmitter=acetylcholine").size == 3_695


@pytest.mark.slow
def test_the_benchmark_graph_has_malecns_totals(standin):
    assert totals(standin) == (166_700, 25_582_938, 124_177_617)
    assert standin.summary().self_loops == 101
    assert standin.summary().transmitters["missing"] == 178
    assert standin.select("subclass=auditory").size == 114
    assert not any("MaleCNS v1.0 has" in note for note in standin.source.notes)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
def test_importing_the_full_size_graph_peaks_under_2_gb(standin_folder, tmp_path):
    # A child starts with its parent's peak, so a small process stands between.
    watch = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-m", "bitforbit", "brain", "import", standin_folder, tmp_path / "stored"]
    output = subprocess.run([sys.executable, "-c", watch, *command], capture_output=True, check=True).stdout
    assert 200e6 < int(output.split()[-1]) * 1024 < 2e9


def test_real_shiu_files_match_pandas(shared, pairs_of):
    folder = shared / "brain" / "shiu-630-p9"
    ids = pd.read_csv(folder / "completeness.csv", index_col=0).index.to_numpy()
    rows = pd.read_parquet(folder / "connectivity.parquet")
    cns = brain.load(folder)
    signs = dict(zip(cns.ids, cns.signs.tolist(), strict=True))
    ends = zip(ids[rows["Presynaptic_Index"]], ids[rows["Postsynaptic_Index"]], strict=True)
    assert totals(cns)[:2] == (196, 4_715)
    assert {pair: signs[pair[0]] * count for pair, count in pairs_of(cns).items()} == dict(
        zip(ends, rows["Excitatory x Connectivity"], strict=True)
    )


def test_malecns_keeps_bodies_with_a_superclass(tmp_path, pairs_of):
    annotations = {
        "bodyId": [40, 10, 20, 30, 50],
        "superclass": ["cb_motor", "cb_sensory", None, "vnc_motor", "cb_intrinsic"],
        "statusLabel": pd.Categorical(["Traced", None, "Traced", "Orphan", "Traced"]),
        "somaSide": ["M", None, "L", None, None],
        "rootSide": ["L", "R", None, "unknown", None],
        "instance": ["a_R", "b_L", None, "c_L", "d"],
        "somaLocation": [[1, 2, 3], None, None, [4, 5, 6], None],
    }
    transmitters = {"body": [99, 40, 10, 30], "predicted_nt": "gaba", "consensus_nt": "acetylcholine"}
    weights = {"body_pre": [10, 20, 40, 99], "body_post": [40, 10, 50, 10], "weight": [9, 8, 7, 6]}
    for name, columns in {
        "body-annotations-male-cns-v1.0-minconf-0.5": annotations,
        "body-neurotransmitters-male-cns-v1.0": transmitters,
        "connectome-weights-male-cns-v1.0-minconf-0.5": weights,
    }.items():
        pd.DataFrame(columns).to_feather(tmp_path / f"{name}.feather")
    cns = brain.load(tmp_path)
    assert pairs_of(cns) == {(10, 40): 9, (40, 50): 7}
    assert cns.ids.tolist() == [10, 30, 40, 50]
    assert cns.signs.tolist() == [1, 1, 1, 0]
    assert cns.neurons["side"].fillna("").tolist() == ["R", "L", "M", ""]
    assert cns.source.dropped_edges == 2
    assert "MaleCNS v1.0 has 166,700 neurons" in cns.source.notes[-1]
    assert list(brain.load(cns.save(tmp_path / "stored")).neurons["somaLocation"][1]) == [4, 5, 6]


def test_codex_joins_its_tables_and_sums_neuropils(tmp_path, neurons, edges, check):
    cells = neurons.rename(columns={"id": "root_id", "superclass": "super_class", "type": "primary_type"})
    short = {"acetylcholine": "ACH", "gaba": "GABA", "glutamate": "GLUT", "dopamine": "DA"}
    cells["nt_type"] = cells["transmitter"].map(short)
    cells["side"] = cells["side"].map({"L": "left", "R": "right", "M": "center"})
    rows = edges.set_axis(["pre_root_id", "post_root_id", "syn_count"], axis=1)
    for name, frame in {
        "neurons": cells[["root_id", "nt_type"]],
        "classification": cells[["root_id", "super_class", "side"]][::-1],
        "consolidated_cell_types": cells[["root_id", "primary_type"]].sort_values("root_id"),
        "connections": rows.assign(neuropil="GNG", nt_type="GABA"),
    }.items():
        frame.to_csv(tmp_path / f"{name}.csv.gz", index=False)
    check(cns := brain.load(tmp_path), ["type", "superclass", "side"])
    assert set(cns.neurons["transmitter"].dropna()) == set(short)
    assert (cns.source.format, cns.source.notes) == ("flywire", ())


@pytest.mark.parametrize("files", [["total"], ["roi"], ["total", "roi"]])
def test_neuprint_counts_each_synapse_once(tmp_path, neurons, edges, check, files):
    cells = neurons.rename(columns={"id": "bodyId", "transmitter": "consensusNt"})
    cells.assign(predictedNt="gaba").to_csv(tmp_path / "neurons.csv", index=False)
    rows = edges.rename(columns={"pre": "bodyId_pre", "post": "bodyId_post"})
    frames = {"total": rows.groupby(["bodyId_pre", "bodyId_post"]).sum(), "roi": rows.assign(roi="AL(R)")}
    for name in files:
        frames[name].to_csv(tmp_path / f"{name}-connections.csv")
    check(cns := brain.load(tmp_path))
    assert cns.source.format == "neuprint"


def test_an_export_without_transmitters_cannot_be_simulated_until_they_are_added(tmp_path):
    (tmp_path / "traced-neurons.csv").write_text("bodyId,type,instance\n1,KC,KC_R\n2,APL,APL_L\n")
    (tmp_path / "traced-total-connections.csv").write_text("bodyId_pre,bodyId_post,weight\n1,2,5\n")
    cns = brain.load(tmp_path)
    assert "transmitters.csv" in cns.why_not_simulable
    assert (totals(cns), cns.signs.tolist(), cns.neurons["side"].tolist()) == ((2, 1, 5), [0, 0], ["R", "L"])
    (tmp_path / "transmitters.csv").write_text("id,transmitter\n2,GABA\n1,ACh\n")
    assert brain.load(tmp_path).signs.tolist() == [1, -1]


def write_shiu(folder, cells_name, edges_name, ids, rows):
    pd.DataFrame({"Completed": True}, index=ids).to_csv(folder / cells_name)
    columns = ["Presynaptic_Index", "Postsynaptic_Index", "Excitatory x Connectivity"]
    pd.DataFrame(rows, columns=columns).to_parquet(folder / edges_name)


def test_a_shiu_clone_with_two_releases_needs_a_choice(tmp_path, pairs_of):
    old = ["2023_03_23_completeness_630_final.csv", "2023_03_23_connectivity_630_final.parquet"]
    new = ["Completeness_783.csv", "Connectivity_783.parquet"]
    write_shiu(tmp_path, *old, [30, 10, 20], [(0, 1, -4), (1, 2, 5)])
    write_shiu(tmp_path, *new, [7, 8], [(1, 0, 3)])
    with pytest.raises(Error, match=r"several releases.*630.*783"):
        brain.load(tmp_path)
    for name in old:
        cns = brain.load(tmp_path / name)
        assert (pairs_of(cns), cns.signs.tolist()) == ({(10, 20): 5, (30, 10): 4}, [1, 0, -1])
    assert pairs_of(reopen(brain.load(tmp_path / new[0]).source)) == {(8, 7): 3}
    (tmp_path / old[1]).unlink()
    assert pairs_of(brain.load(tmp_path)) == {(8, 7): 3}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([(0, 1, 2), (1, 3, 2)], "row 2: .*has 3 cells"), ([(0, 1, 2), (0, 2, -2)], "opposite sign")],
)
def test_shiu_edges_that_cannot_belong_are_refused(tmp_path, rows, cause):
    write_shiu(tmp_path, "completeness.csv", "connectivity.parquet", [1, 2, 3], rows)
    with pytest.raises(Error, match=f"connectivity.parquet.*{cause}"):
        brain.load(tmp_path)


def test_two_tables_of_a_kind_need_a_choice(folder, edges, check):
    edges[:5].to_csv(folder / "edges_old.csv")
    with pytest.raises(Error, match="several tables of edges"):
        brain.load(folder)
    check(brain.load(folder / "edges.csv"))
    check(reopen(brain.load(folder / "neurons.csv", edges=folder / "edges.csv").source))


def test_a_wrong_path_is_explained(folder):
    with pytest.raises(Error, match="Did you mean tables"):
        brain.load(folder.with_name("tabels"))
    with pytest.raises(Error, match="no table of neurons"):
        brain.load(folder.parent)
    with pytest.raises(Error, match="not a path"):
        brain.load(np.zeros(3))


def test_loading_records_hashes_and_reports_progress(folder):
    calls = []
    cns = brain.load(folder, lambda *call: calls.append(call))
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    assert cns.source.files == hashes
    assert ("Reading edges", 1000, 1000) in calls


def test_a_saved_index_holds_the_ids_unless_it_only_counts_rows(write):
    folder = write(neurons=",name,sign\n70,post neuron,1\n29,KC,-1\n", edges="pre,post,weight 29,70,3")
    cns = brain.load(folder)
    assert cns.neurons[["id", "name"]].values.tolist() == [[29, "KC"], [70, "post neuron"]]
    assert cns.edges().values.tolist() == [[29, 70, 3]]
    with pytest.raises(Error, match="not among the neurons"):
        brain.load(write(neurons=",name,sign 0,a,1 1,b,1 2,c,1", edges="pre,post,weight 1,2,3"))


def test_words_in_a_value_are_no_header(write):
    folder = write(
        neurons="name,size\nKC,1\nBLP post ven neuron 1,2\nMBON,3\n", edges="pre,post,weight KC,MBON,3"
    )
    assert brain.load(folder).neurons["size"].tolist() == [2, 1, 3]


def test_a_cell_whose_row_and_column_are_spelt_differently_is_not_made_two(write):
    with pytest.raises(Error, match="a row VA1 and a column VA01"):
        brain.load(write(matrix=",AVAL,VA01 AVAL,0,2 VA1,3,0") / "matrix.csv")
    decomposed = "Mu\u0308ller"
    path = write() / "matrix.csv"
    path.write_text(f",a,{decomposed}\na,0,2\n{decomposed},3,0\n", encoding="utf-8")
    assert brain.load(path).n_neurons == 2


def test_a_matrix_takes_caves_root_ids_and_not_its_row_keys():
    cells = {"id": [7, 8], "pt_root_id": [648518346459693061, 648518346459693060], "sign": [1, 1]}
    edges = brain.Connectome.from_frames(cells, np.array([[0, 5], [0, 0]])).edges()
    assert edges.values.tolist() == [[*cells["pt_root_id"], 5]]


def test_a_file_of_edges_without_rows_is_refused(write):
    with pytest.raises(Error, match="has no rows"):
        brain.load(write(neurons="id,sign 1,1", edges="pre,post,weight"))
