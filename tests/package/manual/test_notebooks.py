"""The tutorial notebooks are stored without outputs, and run from top to bottom."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
# Each with its pictures, and its displays of a connectome, run, screen or sweep.
NOTEBOOKS = {"first-simulation": (3, 2), "screen": (6, 2)}


def test_notebooks_are_stored_without_outputs():
    stored = {path.stem: json.loads(path.read_bytes()) for path in ROOT.glob("examples/notebooks/*.ipynb")}
    assert stored.keys() == NOTEBOOKS.keys()
    assert not any(cell.get("outputs") for notebook in stored.values() for cell in notebook["cells"])


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_shows_each_result_once(name, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "examples" / "notebooks" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.output_type == "stream"] == []  # no warning
    pictures = sum("image/png" in output.data for output in outputs)
    displays = sum('class="bitforbit' in output.data.get("text/html", "") for output in outputs)
    assert (pictures, displays) == NOTEBOOKS[name]
    nbformat.write(notebook, tmp_path / "executed.ipynb")  # to look at, after a change
