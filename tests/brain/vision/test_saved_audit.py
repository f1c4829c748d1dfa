"""The folder and its report."""

import dataclasses
import json

import pandas as pd
import pytest

from bitforbit import Error, brain
from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.vision import report, visual_audit
from bitforbit.core import manifest

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def blank_page(monkeypatch):
    """Drawing takes most of the time."""
    monkeypatch.setattr(report, "page_of", lambda audit: report.Page("blank"))


@pytest.mark.slow
def test_the_folder_holds_the_audit(eye, tmp_path):
    folder = eye.save(tmp_path / "eye")
    contents = manifest.read(folder, "visual audit", 1)
    manifest.verify(folder, contents)
    saved = json.loads((folder / "visual.json").read_bytes())
    assert saved == json.loads(json.dumps(eye.to_dict()))
    assert (saved["format_version"], saved["digest"], contents.body["digest"]) == (1, eye.digest, eye.digest)
    assert saved["layers"]["higher visual"] == 4
    assert saved["populations"]["motor"] == {"cells": 1, "rule": "superclass=vnc_motor", "named": False}
    assert pd.read_parquet(folder / "cells.parquet")["layer"].tolist() == eye.cells["layer"].tolist()
    for name in "tests", "layer_edges", "region_edges":
        pd.testing.assert_frame_equal(pd.read_csv(folder / f"{name}.csv"), getattr(eye, name))
    html = (folder / "report.html").read_text()
    texts = [eye.digest, *eye.tests["digest"], *eye.warnings.values(), "class=visual,superclass=ol_sensory"]
    assert [text for text in texts if text not in html] == []
    assert html.count("data:image/png") == 6
    assert "published" not in html


@pytest.mark.slow
def test_names_stay_text(build, tmp_path):
    cns = build(type={20: "<script>$x^$", 30: "=1+1"}, name="<b>eye")
    folder = visual_audit(cns, photoreceptors="type=R*|<script>*", device="cpu").save(tmp_path / "eye")
    html = (folder / "report.html").read_text()
    assert "<script>" not in html
    assert "<b>" not in html
    assert "&lt;script&gt;$x^$ (1)" in html
    assert "optic,type,'=1+1,1" in (folder / "breakdowns.csv").read_text(encoding="utf-8-sig").splitlines()
    assert json.loads((folder / "visual.json").read_bytes())["breakdowns"]["optic"]["type"]["=1+1"] == 1


@pytest.mark.slow
def test_a_bare_connectome_without_edges_or_spikes_has_a_report(tmp_path):
    cns = brain.Connectome.from_frames({"id": [1, 2], "sign": [1, 0]})
    audit = visual_audit(cns, photoreceptors=[1], duration_ms=0.1, device="cpu")
    assert audit.tests[["test", "spikes", "depth"]].to_numpy().tolist() == [
        [test, 0, 0] for test in ("A", "B", "D sensory")
    ]
    html = (audit.save(tmp_path / "bare") / "report.html").read_text()
    assert "Layers without cells have no test: first order, second order" in html
    assert "No edge joins these layers" in html


@pytest.mark.slow
def test_files_of_malecns_are_set_beside_the_published_counts(build, eye):
    cns = build()
    cns.source = Source("stored", origin=Source("malecns"))
    page = report.page_of(dataclasses.replace(eye, connectome=cns))
    sections = {section.title: section for section in page.sections}
    assert sections["Layers"].blocks[0].rows[1][:3] == ("first order", 2, 23_707)


def test_only_an_earlier_audit_is_replaced_and_only_if_asked(eye, tmp_path, blank_page):
    folder = eye.save(tmp_path / "eye")
    with pytest.raises(Error, match="already holds a visual audit"):
        eye.save(folder)
    (folder / "tests.csv").unlink()
    assert (eye.save(folder, overwrite=True) / "tests.csv").exists()
    (folder / "mine.txt").write_text("kept")
    with pytest.raises(Error, match=r"holds mine\.txt"):
        eye.save(folder, overwrite=True)
    assert (folder / "mine.txt").read_text() == "kept"


def test_a_full_disk_leaves_the_earlier_audit_and_nothing_else(eye, tmp_path, monkeypatch, blank_page):
    folder = eye.save(tmp_path / "eye")
    before = {path: path.read_bytes() for path in folder.iterdir()}

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("bitforbit.report.write_csv", full)
    with pytest.raises(Error, match="No space left"):
        eye.save(folder, overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_editing_the_table_of_tests_does_not_change_what_is_saved(eye, blank_page, tmp_path):
    audit = dataclasses.replace(eye)
    audit.tests["spikes"] = -1
    pd.testing.assert_frame_equal(pd.read_csv(audit.save(tmp_path / "eye") / "tests.csv"), eye.tests)
