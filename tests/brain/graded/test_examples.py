"""The examples that need real data, on a synthetic eye."""

import runpy
from pathlib import Path

import pytest
from package.manual.pages import seeing
from support.lobes import write_network

from bitforbit import brain

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
def test_the_shuffle_keeps_degrees_and_both_wirings_are_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cells, pre, post, synapses = seeing.connectome()
    cns = brain.Connectome.from_frames(cells, {"pre": pre, "post": post, "weight": synapses})
    example = runpy.run_path(str(EXAMPLES / "flywire_vision.py"))
    before, after = cns.edges(), example["shuffled"](cns).edges()
    assert not before.equals(after)
    for end in "pre", "post":
        assert before.groupby(end)["synapses"].sum().equals(after.groupby(end)["synapses"].sum())

    example["READOUTS"].update(dict.fromkeys(example["READOUTS"], "superclass=motor"))
    example["main"](cns.save("eye"), "column_assignment.csv.gz", write_network(tmp_path / "network"))
    assert capsys.readouterr().out.count("T4a") == 2
