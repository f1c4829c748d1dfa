import numpy as np
import pandas as pd
import pytest

TRANSMITTERS = ["acetylcholine", "gaba", "glutamate", "dopamine", "unclear", None]
SIGNS = [1, -1, -1, 1, 0, 0]


@pytest.fixture
def neurons():
    """Sixty cells out of order, with ids that no float can hold."""
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "id": 720575940600000000 + rng.choice(10**8, 60, replace=False),
            "type": ["DNa01", "LB1a,LB1d", "Müller", '5" cell', "#7"] * 12,
            "superclass": ["sensory", "central", "motor"] * 20,
            "side": ["L", "R", "M", None] * 15,
            "transmitter": TRANSMITTERS * 10,
        }
    )


@pytest.fixture
def edges(neurons):
    """Four hundred rows, among them repeated pairs and self loops."""
    rng = np.random.default_rng(2)
    pre, post = rng.choice(neurons["id"].to_numpy(), (2, 400))
    return pd.DataFrame({"pre": pre, "post": post, "weight": rng.integers(1, 900, 400)})


@pytest.fixture
def folder(tmp_path, neurons, edges):
    (path := tmp_path / "tables").mkdir()
    neurons.to_csv(path / "neurons.csv", index=False, lineterminator="\n")
    edges.to_csv(path / "edges.csv", index=False, lineterminator="\n")
    return path


@pytest.fixture(scope="session")
def pairs_of():
    def pairs(cns):
        sources = np.repeat(cns.ids, np.diff(cns.row_starts))
        return dict(zip(zip(sources, cns.ids[cns.targets], strict=True), cns.counts, strict=True))

    return pairs


@pytest.fixture
def check(neurons, edges, pairs_of):
    """Asserts that a connectome is what pandas makes of the two frames."""

    def check(cns, columns=("type", "superclass", "side", "transmitter")):
        expected = neurons.sort_values("id")
        assert cns.ids.tolist() == expected["id"].tolist()
        assert cns.signs.tolist() == [SIGNS[row % 6] for row in expected.index]
        assert pairs_of(cns) == edges.groupby(["pre", "post"])["weight"].sum().to_dict()
        for column in columns:
            assert cns.neurons[column].fillna("").tolist() == expected[column].fillna("").tolist()

    return check


@pytest.fixture
def write(tmp_path):
    """Writes NAME.csv for each keyword, with a space for a line break, and returns their folder."""

    def write(**tables):
        for name, text in tables.items():
            (tmp_path / f"{name}.csv").write_text(text if "\n" in text else text.replace(" ", "\n") + "\n")
        return tmp_path

    return write
