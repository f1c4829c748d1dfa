"""Trained networks: on flyvis's lattice, on other wiring, and in the visual audit."""

import json

import numpy as np
import pandas as pd
import pytest
from support.lobes import write_network

from bitforbit import Error, brain

pytestmark = pytest.mark.slow

# From a plain NumPy run of the first trained network: direction, index, and v after 1 s of grey.
EXPECTED = {
    "T4a": (176, 0.50, 0.0224), "T4b": (352, 0.55, -0.0002), "T4c": (61, 0.66, 0.0213),
    "T4d": (277, 0.72, -0.0325), "T5a": (185, 0.79, -0.0021), "T5b": (349, 0.79, -0.0294),
    "T5c": (100, 0.57, 0.0225), "T5d": (254, 0.51, -0.0014),
}  # fmt: skip


def test_the_trained_lattice_has_its_known_rest_and_tuning(shared):
    cns, graded = brain.Flyvis(shared / "brain" / "flyvis-0000").lattice(settle_ms=1000)
    assert (cns.n_neurons, cns.n_edges) == (45_669, 1_513_231)
    angles, rises = np.arange(0, 360, 45), {}
    for kinds, intensity in ("T4*", 1), ("T5*", 0):
        centre = cns.select(f"type={kinds}", "u=0", "v=0")
        for angle in angles:
            edge = brain.Light.edge(angle, 65, intensity, start_ms=5)
            traces = brain.simulate(cns, edge, 2500, graded=graded, traces=centre, device="cpu").traces
            for cell, v in traces.groupby("id")["v_mv"]:
                kind = cns.neurons["type"][cell]
                assert v.iloc[0] == pytest.approx(EXPECTED[kind][2], abs=1e-4)
                rises.setdefault(kind, []).append(max(v.max(), 0) - max(v.iloc[0], 0))
    for kind, (direction, index, _) in EXPECTED.items():
        mean = np.average(np.exp(1j * np.radians(angles)), weights=rises[kind])
        assert np.degrees(np.angle(mean)) % 360 == pytest.approx(direction, abs=3), kind
        assert abs(mean) == pytest.approx(index, abs=0.05), kind


@pytest.fixture
def network(tmp_path):
    return brain.Flyvis(write_network(tmp_path / "network"))


def test_cells_and_edges_that_a_connectome_lacks_are_made_up_for(network):
    whole, trained = network.lattice(3)
    lost = whole.select("type=R1", "u=0")
    edges = whole.edges().query("pre not in @lost").assign(synapses=lambda edges: 1 + edges["post"] % 5)
    edges = edges[~edges["post"].isin(whole.select("type=Mi1", "v=1"))]
    cns, graded = network.on(brain.Connectome.from_frames(whole.neurons.query("id not in @lost"), edges))
    assert cns.neurons["stand_in"].sum() == lost.size == 7
    assert cns.source.notes[-1].startswith("Added: 7 stand-ins")

    probed, light = whole.select("type=T4a", "v>-2", "u>-2"), brain.Light.edge(180, 200)
    ours, theirs = (
        brain.simulate(each, light, 200, graded=cells, traces=probed, device="cpu").traces["v_mv"]
        for each, cells in ((cns, graded), (whole, trained))
    )
    assert np.ptp(theirs) > 0.2 and np.allclose(ours, theirs, atol=1e-4)


def test_the_audit_finds_the_direction_that_the_wiring_prefers(network, tmp_path):
    cns, graded = network.lattice(5)
    options = {"photoreceptors": "type=R1", "duration_ms": 5, "relabel": False, "device": "cpu"}
    audit = brain.visual_audit(cns, graded=graded, **options)
    found = audit.graded.selectivity.set_index(["type", "edge"])
    assert found.loc[("T4a", "bright"), "direction_deg"] == pytest.approx(150, abs=8)  # towards its inhibitor
    assert found.loc[("T4a", "bright"), "index"] > 0.2 > 0.02 > found.loc[("Mi1", "bright"), "index"]
    assert audit.digest == brain.visual_audit(cns, **options).digest
    folder = audit.save(tmp_path / "audit")
    assert json.loads((folder / "visual.json").read_text())["graded"]["digest"] == audit.graded.digest
    assert (folder / "report.html").read_text().count("type&#39;s v on the eye") >= 1


def test_the_audit_says_so_if_the_cells_never_settle(network):
    cns, _ = network.lattice(1)
    edges = pd.concat([cns.edges(), pd.DataFrame({"pre": [14], "post": [14], "synapses": [1]})])
    cns = brain.Connectome.from_frames(cns.neurons, edges)
    restless = brain.Graded(cns.ids, tau_ms=1, weights={("Mi1", "Mi1"): -1}, step_ms=20)
    audit = brain.visual_audit(cns, photoreceptors="type=R1", graded=restless, duration_ms=1, device="cpu")
    assert "ms: Mi1 (1 cell)" in audit.graded.notes[0]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("types", "Mi4,", "Mi5,", "types.csv lacks Mi4"),
        ("types", "Mi4,", "Mi1,", "Mi1 twice"),
        ("pairs", "R1,L1", "R1,L2", "pairs.csv lacks R1 to L1"),
        ("offsets", "synapses", "count", "no column synapses"),
    ],
)
def test_tables_that_disagree_are_refused(tmp_path, name, old, new, message):
    file = write_network(tmp_path / "network") / f"{name}.csv"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(Error, match=message):
        brain.Flyvis(file.parent)
