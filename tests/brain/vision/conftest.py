import pytest

from bitforbit import brain
from bitforbit.brain.vision import visual_audit

ACH = "acetylcholine"
STRONG, WEAK = 3000, 1  # One strong spike fires its target within a millisecond; weak ones never do.

# id, type, superclass, side, transmitter
CELLS = [
    (1, "R1-R6", "ol_sensory", "L", "histamine"),
    (2, "R7", "ol_sensory", "R", "histamine"),
    (10, "L1", "ol_intrinsic", "L", ACH),
    (11, "L2", "ol_intrinsic", "R", None),
    (20, "Mi1", "ol_intrinsic", "L", ACH),
    (21, "TmY3", "ol_intrinsic", "R", ACH),
    (30, "T4a", "ol_intrinsic", "L", ACH),
    (31, "Li02", "ol_intrinsic", None, "gaba"),
    (32, "Lai", "visual_centrifugal", "R", ACH),
    (40, "LC4", "visual_projection", "L", ACH),
    (50, "DNp01", "descending_neuron", "L", ACH),
    (60, "MN1", "vnc_motor", "L", "glutamate"),
    (70, "CB1", "cb_intrinsic", "L", ACH),
    (80, "T12", "ol_intrinsic", "R", ACH),
]
CHAIN = [(1, 10), (10, 20), (20, 30), (30, 40), (40, 50), (50, 60), (2, 11), (11, 21)]
EDGES = [
    *((pre, post, STRONG) for pre, post in CHAIN),
    (1, 11, 4),
    (2, 10, 2),
    (21, 31, WEAK),
    (21, 32, WEAK),
    (60, 70, STRONG),
    (80, 10, 7),  # Nothing leads to 80.
]


@pytest.fixture(scope="session")
def build():
    """Makes a fourteen-cell visual system with MaleCNS's annotations. Keywords map ids to other values."""

    def built(edges=EDGES, name="eye", **changes):
        names = "id", "type", "superclass", "side", "transmitter"
        neurons = dict(zip(names, map(list, zip(*CELLS, strict=True)), strict=True))
        neurons["class"] = ["visual" if each < 10 else None for each in neurons["id"]]
        for column, values in changes.items():
            old = neurons.get(column, [None] * len(CELLS))
            neurons[column] = [values.get(cell, each) for cell, each in zip(neurons["id"], old, strict=True)]
        columns = dict(zip(("pre", "post", "weight"), map(list, zip(*edges, strict=True)), strict=False))
        return brain.Connectome.from_frames(neurons, columns or None, name=name)

    return built


@pytest.fixture(scope="session")
def eye(build):
    return visual_audit(build(), hz=200, device="cpu")


@pytest.fixture(scope="session")
def small():
    """A synthetic brain, sparse enough to have all five layers."""
    return brain.synthetic(3000, 30_000, seed=3)
