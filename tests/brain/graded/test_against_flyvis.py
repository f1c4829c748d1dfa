"""The real flyvis package, with the same parameters and the same light."""

import runpy
from pathlib import Path

import pandas as pd
import pytest

from bitforbit import brain

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(shared):
    pytest.importorskip("flyvis")
    return shared / "brain" / "flyvis-0000"


def test_every_cell_agrees_at_every_step(folder, monkeypatch):
    from bitforbit.studies.brain.bench import results, vision

    monkeypatch.setattr(vision, "BATCH", 2)
    bench = results.Bench(["cpu"], durations_ms=[150], repeats=1, threads=1)
    vision.beside_flyvis(bench, folder)
    apart = [row.details[results.LARGEST_DIFFERENCE] for row in bench.rows if row.implementation == "flyvis"]
    assert len(apart) == 2 and 0 < max(apart) < 1e-4


def test_the_example_exports_what_flyvis_was_given(folder, tmp_path):
    from bitforbit.studies.brain.baselines.flyvis_network import Network

    export = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "export_flyvis.py"))["export"]
    export(Network(trained := brain.Flyvis(folder), "cpu", 5).network, tmp_path / "again")
    again = brain.Flyvis(tmp_path / "again")
    pd.testing.assert_frame_equal(again.types, trained.types, rtol=1e-6)
    ours, theirs = (
        each.offsets.set_index(["source", "target", "du", "dv"]).sort_index() for each in (again, trained)
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-5)
