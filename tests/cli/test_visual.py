import json
from pathlib import Path

import pytest

from bitforbit import brain
from bitforbit.brain.vision import report, visual_audit


@pytest.fixture
def tables(bitforbit):
    """A chain of four cells that no rule recognises."""
    Path("chain").mkdir()
    Path("chain/neurons.csv").write_text("id,type,transmitter\n1,R7,HIST\n2,Dm8,ACH\n3,Tm5,ACH\n4,DN,ACH\n")
    Path("chain/edges.csv").write_text("pre,post,weight\n1,2,3000\n2,3,3000\n3,4,3000\n")


@pytest.mark.slow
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


def test_populations_can_be_named(bitforbit, tables, monkeypatch):
    monkeypatch.setattr(report, "page_of", lambda audit: report.Page("blank"))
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
    assert f"A 1 {tests[0]['spikes']} 0 0 0 0 no" in lines
    assert "model malecns" in lines
    assert "Warning: No photoreceptor excites (histamine 1)" in done.err
    assert "and depth 3, against 0 and 0 as labelled" in done.err


@pytest.fixture
def flywire_tables(bitforbit, monkeypatch):
    """A synthetic photoreceptor, labelled as FlyWire's classifier would, and two cells behind it."""
    monkeypatch.setattr(report, "page_of", lambda audit: report.Page("blank"))  # Drawing is slow.
    first, second, third = (720575940600000001 + i for i in range(3))
    Path("fly").mkdir()
    Path("fly/neurons.csv").write_text(f"root_id,nt_type\n{first},ACH\n{second},ACH\n{third},ACH\n")
    Path("fly/classification.csv").write_text(
        f"root_id,super_class,sub_class\n{first},sensory,photo_receptor\n{second},optic,\n{third},optic,\n"
    )
    Path("fly/connections.csv").write_text(
        f"pre_root_id,post_root_id,syn_count\n{first},{second},3000\n{second},{third},3000\n"
    )


@pytest.mark.parametrize(
    ("flags", "model", "depths", "warning"),
    [
        ("", "shiu", [0, 2], "photoreceptors_inhibit"),
        ("--transmitters labelled --model malecns", "malecns", [2, 0], "photoreceptors_not_histamine"),
    ],
)
def test_flywire_gets_its_own_model_and_histamine(bitforbit, flywire_tables, flags, model, depths, warning):
    audit = bitforbit(f"brain visual fly --out eyes --hz 200 --device cpu --json {flags}").json
    assert (audit["settings"]["model"], list(audit["warnings"])) == (model, [warning])
    assert [test["depth"] for test in audit["tests"] if test["test"] == "A"] == depths
    assert any("were given histamine" in note for note in audit["notes"]) == (not flags)


@pytest.mark.slow
def test_no_saved_file_holds_an_absolute_path(bitforbit, tables):
    Path("ids.txt").write_text("1\n")
    here = Path.cwd()
    files = f"{here}/chain/neurons.csv --edges {here}/chain/edges.csv --photoreceptors {here}/ids.txt"
    assert bitforbit(f"brain visual {files} --out eyes --device cpu").status == 0
    assert [path.name for path in Path("eyes").iterdir() if here.name.encode() in path.read_bytes()] == []
    assert (
        json.loads(Path("eyes/visual.json").read_bytes())["populations"]["photoreceptors"]["rule"]
        == "ids.txt"
    )


def test_an_audit_whose_folder_is_taken_meanwhile_is_saved_beside_it(bitforbit, flywire_tables, monkeypatch):
    def audit_and_take_the_folder(*arguments, **options):
        Path("eyes").mkdir()
        Path("eyes/mine.txt").write_text("kept")
        return visual_audit(*arguments, **options)

    monkeypatch.setattr("bitforbit.brain.vision.visual_audit", audit_and_take_the_folder)
    done = bitforbit("brain visual fly --out eyes --device cpu --json")
    saved = Path(done.json["path"])
    assert done.status == 2 and saved.name.startswith("eyes-") and saved.name in done.err
    assert json.loads((saved / "visual.json").read_bytes())["digest"] == done.json["digest"]
    assert [path.name for path in Path("eyes").iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chain", "Name them with --photoreceptors CELLS"),
        ("chain --photoreceptors type=R9", "--photoreceptors: No cell of chain has type=R9"),
        ("chain --transmitters guessed", "guessed"),
        # The connectome is missing too, so these show that it was not loaded first.
        ("absent --cap 0", "cap is 0"),
        ("absent --device abacus", "abacus"),
        ("absent --out chain --overwrite", "not a saved visual audit"),
    ],
)
def test_bad_input_is_an_error_and_nothing_is_written(bitforbit, tables, line, message):
    done = bitforbit(f"brain visual {line} --json")
    assert done.status == 2
    assert message in done.json["error"]
    assert sorted(path.name for path in Path().rglob("*")) == ["chain", "edges.csv", "neurons.csv"]
