import numpy as np
import pandas as pd
import pytest

from bitforbit import brain

FIRST_ID = 720575940600000001  # A float cannot hold it.
CELLS = 40


@pytest.fixture(scope="session")
def frames():
    """A synthetic circuit in which driving the class `in` makes most other cells fire."""
    random = np.random.default_rng(7)
    ids = FIRST_ID + 7 * np.arange(CELLS)
    neurons = pd.DataFrame(
        {
            "id": ids,
            "type": [f"T{cell % 9}" for cell in range(CELLS)],
            "class": ["in"] * 8 + ["out"] * (CELLS - 8),
            "superclass": ["sensory"] * 8 + ["central", "descending", "motor", None] * 8,
            "transmitter": ["acetylcholine"] * (CELLS - 6) + ["gaba"] * 6,
        }
    )
    pairs = random.choice(CELLS * CELLS, 300, replace=False)
    edges = {"pre": ids[pairs // CELLS], "post": ids[pairs % CELLS], "weight": random.integers(5, 60, 300)}
    return neurons, pd.DataFrame(edges)


@pytest.fixture(scope="session")
def cns(frames):
    return brain.Connectome.from_frames(*frames)


@pytest.fixture
def wiring(frames, tmp_path):
    """The same circuit as a folder of plain tables."""
    folder = tmp_path / "project" / "wiring"
    folder.mkdir(parents=True)
    for name, frame in zip(["neurons", "edges"], frames, strict=True):
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def simulate(cns):
    def simulate(connectome=cns, stimuli=None, duration_ms=40, **options):
        stimuli = brain.Poisson(connectome.ids[:8], 200) if stimuli is None else stimuli
        return brain.simulate(connectome, stimuli, duration_ms, **{"device": "reference", **options})

    return simulate


@pytest.fixture(scope="session")
def run(simulate, cns):
    """It uses every kind of stimulus, and records everything."""
    ids, random = cns.ids, np.random.default_rng(1)
    stimuli = [
        brain.Poisson(ids[:8], 100 / 3, start_ms=np.float32(2), stop_ms=np.int64(30)),
        brain.Poisson(ids[7::-1], random.uniform(0, 300, 8)),
        brain.Poisson(ids[:3], random.uniform(0, 500, (4, 3)), start_ms=0.3, bin_ms=5),
        brain.Events(random.choice(ids, 50), random.integers(0, 500, 50)),
        brain.Silence(ids[10:14], 10, 20.1),
    ]
    options = {"trials": 2, "seed": 2**64 - 3, "silence": ids[-1:], "traces": ids[9:12], "final_state": True}
    return simulate(stimuli=stimuli, parameters={"threshold_mv": -45.3, "delay_ms": 0.7}, **options)


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes most of a small save's time, and test_report.py covers it."""
    from bitforbit.brain.results import report
    from bitforbit.report import Page

    monkeypatch.setattr(report, "page", lambda *_: Page("no report"))


@pytest.fixture(scope="session")
def relay_run():
    """sense (1, 2) -> relay (3, 4) -> motor (7) |- brake (5). The loner (6) is wired best, but is silent."""
    neurons = {
        "id": range(1, 8),
        "type": ["sense", "sense", "relay", "relay", "brake", "loner", "motor"],
        "side": ["L", "R", "L", "R", None, None, None],
        "sign": [1, 1, 1, 1, -1, 1, 1],
        "somaLocation": [[10 * cell, cell % 3, 5] for cell in range(1, 7)] + [None],
    }
    edges = [(pre, post, 40 + 10 * post) for pre in (1, 2) for post in (3, 4, 5)]
    edges += [(1, 6, 1), (3, 7, 150), (4, 7, 90), (5, 7, 20), (6, 7, 900)]
    cns = brain.Connectome.from_frames(
        neurons, dict(zip(["pre", "post", "weight"], zip(*edges, strict=True), strict=True))
    )
    return brain.simulate(
        cns, brain.Poisson([1, 2], 300, 10, 50), 60, trials=3, traces=[3, 7], device="reference"
    )
