import itertools
import math

import numpy as np
import pandas as pd
import pytest

from bitforbit import Error, brain
from bitforbit.brain.connectome import csr, path_search
from bitforbit.brain.connectome.positions import positions_of

FIRST_ID = 720575940600000001  # A float cannot hold it.


def random_wiring(seed, cells=14, edges=50, most=9):
    """With self-loops, cells without edges, signs of 0 and blank types."""
    random = np.random.default_rng(seed)
    ids = FIRST_ID + 3 * np.arange(cells)
    pairs = random.choice((cells - 1) ** 2, edges, replace=False)
    neurons = {
        "id": ids,
        "sign": random.choice([1, 1, -1, 0], cells),
        "side": random.choice(["L", "R"], cells),
    }
    neurons["type"] = random.choice(["A", "B", "C", None], cells).tolist()
    pre, post = np.divmod(pairs, cells - 1)
    weights = random.integers(1, most + 1, edges)
    return brain.Connectome.from_frames(neurons, {"pre": ids[pre], "post": ids[post], "weight": weights})


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(csr, "_PIECE", 7)
    monkeypatch.setattr(path_search, "_PIECE", 7)


@pytest.mark.parametrize(("direction", "ours", "theirs"), [("out", "pre", "post"), ("in", "post", "pre")])
def test_partners_are_those_that_pandas_finds(direction, ours, theirs):
    cns = random_wiring(0)
    edges = cns.edges()[cns.edges()[ours].isin(cns.select("type=A"))]
    expected = edges.groupby(theirs)["synapses"].sum()
    found = cns.partners("type=A", direction)
    assert found.set_index("id")["synapses"].to_dict() == expected.to_dict()
    assert found["synapses"].is_monotonic_decreasing and found["share"].sum() == pytest.approx(1)

    strong = expected[expected >= 4].reset_index().merge(cns.neurons, left_on=theirs, right_on="id")
    groups = strong.fillna({"type": ""}).groupby(["type", "side"])["synapses"].agg(["size", "sum"])
    found = cns.partners("type=A", direction, by=["type", "side"], min_synapses=4).fillna({"type": ""})
    found = found.set_index(["type", "side"]).sort_index()
    assert found[["cells", "synapses"]].values.tolist() == groups.values.tolist()
    assert found["share"].tolist() == (groups["sum"] / expected.sum()).tolist()


def test_a_cell_without_partners_gives_empty_tables():
    cns = random_wiring(0)
    for table in (
        cns.partners(cns.ids[-1]),
        cns.partners(cns.ids[-1], by="type"),
        cns.paths(cns.ids[-1], "type=A"),
    ):
        assert table.empty and "synapses" in table


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_paths_are_the_strongest_of_those_that_networkx_lists(seed):
    nx = pytest.importorskip("networkx")
    cns, random = random_wiring(seed, most=1 if seed == 5 else 9), np.random.default_rng(seed)
    sources, targets = (
        random.choice(cns.ids[:-1], size, replace=False).tolist() for size in (seed % 3 + 1, seed % 2 + 1)
    )
    hops, least = 2 + seed % 4, 3 if seed % 5 == 4 else 1
    whole = nx.from_pandas_edgelist(cns.edges(), "pre", "post", "synapses", nx.DiGraph)
    graph = nx.restricted_view(
        whole, [], [edge[:2] for edge in whole.edges(data="synapses") if edge[2] < least]
    )
    expected = {
        tuple(path): math.prod(
            whole[a][b]["synapses"] / whole.in_degree(b, "synapses") for a, b in itertools.pairwise(path)
        )
        for source in sources
        for path in nx.all_simple_paths(graph, source, targets, hops)
        if len(path) > 1
    }
    found = cns.paths(sources, targets, hops, top=10_000, min_synapses=least)
    assert dict(zip(found["path"], found["strength"], strict=True)) == pytest.approx(expected)
    best = cns.paths(sources, targets, hops, top=3, min_synapses=least)
    assert best["strength"].tolist() == pytest.approx(sorted(expected.values(), reverse=True)[:3])
    for row in best.itertuples():
        assert row.signs == tuple(cns.signs[cns.indices(row.path[:-1])]) and row.sign == math.prod(row.signs)
        assert row.synapses == tuple(whole[a][b]["synapses"] for a, b in itertools.pairwise(row.path))


def test_a_search_that_would_explode_is_stopped(monkeypatch):
    """The only way on from a dense clique leads back through the cell by which it was entered."""
    clique = [(a, b) for a in range(2, 30) for b in range(2, 30) if a != b]
    pre, post = zip((1, 2), (2, 99), *clique, strict=True)
    cns = brain.Connectome.from_frames(edges={"pre": pre, "post": post, "weight": [5] * len(pre)}, signs=1)
    monkeypatch.setattr(path_search, "MAX_TRIED", 500)
    with pytest.raises(
        Error, match=r"stopped after 500 partial paths, with the 1 strongest of 20 .* top=1\."
    ):
        cns.paths(1, 99, 8)
    assert cns.paths(1, 99, 8, top=1)["path"].tolist() == [(1, 2, 99)]


def test_a_subgraph_is_the_connectome_of_its_rows(tmp_path):
    cns = random_wiring(1)
    ids, edges, part = cns.select("side=L"), cns.edges(), cns.subgraph("side=L")
    neurons = cns.neurons[cns.neurons["id"].isin(ids)].reset_index(drop=True)
    inside = edges[edges["pre"].isin(ids) & edges["post"].isin(ids)]
    assert len(inside) and part.digest == brain.Connectome.from_frames(neurons[["id", "sign"]], inside).digest
    pd.testing.assert_frame_equal(part.neurons, neurons)
    assert part.model == cns.model and brain.load(part.save(tmp_path / "part")).digest == part.digest
    assert cns.subgraph(cns.ids[-1]).n_edges == 0


@pytest.mark.slow
def test_the_exports_hold_every_edge():
    nx = pytest.importorskip("networkx")
    cns = random_wiring(2)
    dense = np.zeros((cns.n_neurons,) * 2, int)
    dense[cns.indices(cns.edges()["pre"]), cns.indices(cns.edges()["post"])] = cns.edges()["synapses"]
    assert np.array_equal(cns.to_scipy().toarray(), dense)
    signed = cns.to_scipy(signed=True)
    assert np.array_equal(signed.toarray(), dense * cns.signs[:, None]) and signed.data.all()
    graph = cns.to_networkx(min_synapses=3)
    assert np.array_equal(nx.to_numpy_array(graph, cns.ids.tolist()), dense * (dense >= 3))
    assert [graph.nodes[cell].get("type") for cell in cns.ids] == [
        kind if isinstance(kind, str) else None for kind in cns.neurons["type"]
    ]
    assert all(sign == graph.nodes[pre]["sign"] for pre, _, sign in graph.edges(data="sign"))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda cns: cns.partners(5), "no cell with the id 5"),
        (lambda cns: cns.partners(float(FIRST_ID)), "64-bit integers"),
        (lambda cns: cns.partners("type=A", "down"), "'out'"),
        (lambda cns: cns.partners("type=A", by="typ"), "no annotation 'typ'. Choose from type"),
        (lambda cns: cns.partners("type=A", by="class"), "No cell has a class"),
        (lambda cns: cns.paths("type=A", "type=Z"), "type=Z"),
        (lambda cns: cns.paths("type=A", "type=B", 11), "max_hops is 11"),
        (lambda cns: cns.subgraph([]), "at least one id"),
        (lambda cns: cns.to_networkx(max_edges=49), "50 edges"),
        (positions_of, "no soma positions"),
    ],
)
def test_bad_questions_are_refused(ask, message):
    with pytest.raises(Error, match=message):
        ask(random_wiring(0))


@pytest.mark.parametrize(
    "columns",
    [
        {"soma_x": [1, None], "Soma Y": [20, None], "soma_z": [3.5, None], "pos_x": [0, 0]},
        {"x": ["1", "NA"], "y": ["20", "NA"], "z": ["3,5", "NA"]},
        {"somaLocation": [[1, 20, 3.5], None]},
        {"somaLocation": ["1,20,3.5", None]},
        {"somaLocation": ["{'coordinates': [1, 20, 3.5], 'crs': {'srid': 9157}}", ""]},
        {"position": ["[ 1 20  3.5]", "[0 0 0]"]},
    ],
)
def test_positions_are_found_as_publishers_write_them(columns):
    points, in_um = positions_of(brain.Connectome.from_frames({"id": [1, 2], "sign": [1, 1], **columns}))
    assert points[0].tolist() == [1, 20, 3.5] and np.isnan(points[1]).all() and not in_um


@pytest.mark.parametrize("point", [(100_000, 50_000, 3_000), (400_000, 200_000, 120_000)])
def test_flywires_voxels_and_nanometres_give_the_same_place(point):
    columns = {f"soma_{axis}": [value] for axis, value in zip("xyz", point, strict=True)}
    points, in_um = positions_of(brain.Connectome.from_frames({"id": [FIRST_ID], "sign": [1], **columns}))
    assert points[0].tolist() == pytest.approx([400, 200, 120]) and in_um
