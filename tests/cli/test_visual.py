import json
from pathlib import Path

import pytest

from bitforbit import brain
from bitforbit.brain.vision import visual_audit


@pytest.fixture
def tables(bitforbit):
    """A chain of four cells that no rule recognises."""
    Path("chain").mkdir()
    Path("chain/neurons.csv").write_text("id,type,transmitter\n1,R7,HIST\n2,Dm8,ACH\n3,Tm5,ACH\n4,DN,ACH\n")
    Path("chain/edges.csv").write_text("pre,post,weight\n1,2,3000\n2,3,3000\n3,4,3000\n")


def test_every_option_reaches_the_audit(bitforbit):
    cns = brain.synthetic(500, 4000)
    cns.save("fly")
    done = bitforbit(
        "brain visual fly --out eyes --duration-ms 20 --hz 80 --cap 30 --seed 4 --set synapse_mv=2 "
        "--no-relabel --model malecns --device cpu --threads 1 --json"
    )
    options = {"duration_ms": 20, "hz": 80, "cap": 30, "seed": 4, "parameters": {"synapse_mv": 2}}
    assert done.status == 0
    assert done.json["digest"] == visual_audit(cns, **options, relabel=False, device="reference").digest
    assert (done.json["execution"]["device"], done.json["execution"]["threads"]) == ("cpu", 1)
    assert json.loads(Path("eyes/visual.json").read_bytes()).items() <= done.json.items()
    assert "Visual audit of a synthetic brain" in Path(done.json["report"]).read_text()


def test_populations_can_be_named(bitforbit, tables):
    Path("ids.txt").write_text("4\n")
    done = bitforbit(
        "brain visual chain --out eyes --photoreceptors type=R7 --optic type=Dm8 --optic type=Tm* "
        "--projection 3 --descending ids.txt --motor 2,3 --hz 200 --device cpu"
    )
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    assert done.status == 0
    assert lines[1:6] == [
        "photoreceptors 1 type=R7",
        "optic interneurons 2 type=Dm8 or type=Tm*",
        "projection neurons 1 3",
        "descending neurons 1 ids.txt",
        "motor neurons 2 2,3",
    ]
    tests = json.loads(Path("eyes/visual.json").read_bytes())["tests"]
    assert f"A 1 {tests[0]['spikes']} 0 0 0 0" in lines
    assert "Warning: No photoreceptor excites (histamine 1)" in done.err
    assert "and depth 3, against 0 and 0 as labelled" in done.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chain", "Name them with --photoreceptors CELLS"),
        ("chain --photoreceptors type=R9", "--photoreceptors: No cell of chain has type=R9"),
        # The connectome is missing too, so these show that it was not loaded first.
        ("absent --cap 0", "cap is 0"),
        ("absent --device abacus", "abacus"),
        ("absent --out chain --overwrite", "not a saved visual audit"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(bitforbit, tables, line, message):
    done = bitforbit(f"brain visual {line} --json")
    assert done.status == 2
    assert message in done.json["error"]
    assert sorted(path.name for path in Path().rglob("*")) == ["chain", "edges.csv", "neurons.csv"]
