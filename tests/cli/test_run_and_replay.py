import json
from pathlib import Path

import pandas as pd
import pytest

from bitforbit import brain
from bitforbit.brain import _simulate
from bitforbit.brain.results import report
from bitforbit.report import Page

PAGE = report.page
RUN = "brain run wiring --device reference --duration-ms 30"


@pytest.fixture(autouse=True)
def cns(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "page", lambda *_: Page("Drawing is slow, and tested elsewhere."))
    folder = tmp_path / "wiring"
    folder.mkdir()
    (folder / "neurons.csv").write_text(
        "id,type,class,transmitter\n1,A,in,ach\n2,A@b,in,ach\n3,\x1b[2J,mid,ach\n4,,out,gaba\n5,E,out,ach\n"
    )
    (folder / "edges.csv").write_text("pre,post,weight\n1,3,150\n2,3,90\n3,4,200\n3,5,120\n4,5,30\n")
    return brain.load(folder)


def test_every_option_reaches_the_simulation(bitforbit, cns):
    Path("rates.csv").write_text("id,hz,start_ms\n5,400,20\n")
    Path("events.csv").write_text("id,time_ms\n4,0.5\n")
    Path("course.csv").write_text("time_ms,hz\n0,0\n10,900\n")
    Path("cells.txt").write_text("3\n5\n")
    result = bitforbit(
        "brain run wiring --poisson class=in@300Hz@2:25ms --poisson type=A@b@50@:9 --poisson 1@course.csv "
        "--rates rates.csv --events events.csv --silence 3@10:15 --silence type=A@b "
        "--duration-ms 30 --trials 2 --seed 9 --set delay_ms=0.5 --set threshold_mv=-46 "
        "--record class=out --record 1,3 --traces cells.txt "
        "--final-state --all-cells --model malecns --device cpu --threads 1 --spill-dir . --out run --json"
    )
    stimuli = [
        brain.Poisson([1, 2], 300, 2, 25),
        brain.Poisson([2], 50, 0, 9),
        brain.Poisson([1], [0, 900], bin_ms=10),
        brain.Poisson([5], 400, 20),
        brain.Events([4], [5]),
        brain.Silence([3], 10, 15),
        brain.Silence([2]),
    ]
    parameters = {"delay_ms": 0.5, "threshold_mv": -46}
    options = {"trials": 2, "seed": 9, "record": [1, 3, 4, 5], "traces": [3, 5], "final_state": True}
    expected = brain.simulate(cns, stimuli, 30, parameters=parameters, device="reference", **options)
    assert (result.status, result.json["digests"], result.json["notes"]) == (0, expected.digests, [])
    assert (result.json["device"], result.json["threads"], result.json["kept_cells"]) == ("cpu", 1, 5)
    assert "events.csv" in Path("run/manifest.json").read_text()

    for name in ("rates.csv", "events.csv", "course.csv", "cells.txt"):
        Path(name).unlink()
    again = bitforbit("brain replay run --device reference --json")
    assert (again.status, again.json["identical"], again.json["digest"]) == (0, True, expected.digest)


def test_the_summary_shows_the_digest_and_rates_as_plain_text(bitforbit, cns):
    result = bitforbit(f"{RUN} --poisson class=in@300 --rates-by type")
    assert brain.simulate(cns, brain.Poisson([1, 2], 300), 30, device="reference").digest in result.out
    assert "\\x1b[2J" in result.out and "\x1b" not in result.out and "(blank)" in result.out
    assert "Simulating" in result.err


def test_the_summary_names_the_model_and_says_whether_the_run_ignited(bitforbit):
    quiet = bitforbit(f"{RUN} --poisson class=in@300")
    assert all(words in quiet.out for words in ("malecns", "no, 0 of 1 trial", "unknown"))
    with Path("wiring/edges.csv").open("a") as edges, Path("wiring/neurons.csv").open("a") as neurons:
        edges.write("5,3,900\n3,3,900\n")
        neurons.write("6,F,in,\n")
    line = "brain run wiring --duration-ms 30 --trials 2 --poisson class=in@300"
    text, data = bitforbit(line), bitforbit(f"{line} --json").json
    assert "YES, 2 of 2 trials" in text.out and "Mute among the 3 stimulated cells: 1" in text.err
    assert (data["ignited"], data["mute_driven_cells"], data["descending_spikes"]) == ([True] * 2, 1, None)


def test_a_run_whose_folder_is_taken_meanwhile_says_where_it_went(bitforbit, monkeypatch):
    simulate = _simulate.simulate

    def overtaken(*arguments, **options):
        Path("run").mkdir()
        Path("run/notes.txt").write_text("mine")
        return simulate(*arguments, **options)

    monkeypatch.setattr(_simulate, "simulate", overtaken)
    folder = Path(bitforbit(f"{RUN} --poisson 1@300 --out run --json").json["path"])
    assert folder.name != "run" and brain.replay(folder)
    assert [path.name for path in Path("run").iterdir()] == ["notes.txt"]


def test_a_report_holds_no_absolute_path(bitforbit, monkeypatch, tmp_path):
    monkeypatch.setattr(report, "page", PAGE)
    (cells := tmp_path / "cells.txt").write_text("1\n2\n")
    (course := tmp_path / "course.csv").write_text("time_ms,hz\n0,0\n10,900\n")
    line = f"brain run {tmp_path}/wiring --duration-ms 30 --poisson {cells}@{course} --silence {cells}@9:"
    assert bitforbit(f"{line} --out run").status == 0
    page = Path("run/report.html").read_text("utf-8")
    assert "cells.txt@course.csv" in page and tmp_path.name not in page
    assert tmp_path.name not in str(json.loads(Path("run/manifest.json").read_text())["body"]["notes"])


def test_without_out_each_run_gets_a_folder(bitforbit):
    results = [
        bitforbit(f"{RUN} --poisson 1@300 --record counts --rates-by class --json").json for _ in range(2)
    ]
    assert {Path(result["path"]) for result in results} == set(Path("runs").absolute().iterdir())
    assert results[0]["path"] != results[1]["path"] and results[0]["digest"] is None
    assert sum(row["spikes"] for row in results[0]["rates"]) == results[0]["spikes"] > 0


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ("", "No cell was stimulated"),
        ("--poisson 1@10@20:20", "covers no step"),
        ("--events late.csv", "did nothing: 1"),
    ],
)
def test_stimuli_that_do_nothing_are_pointed_out(bitforbit, options, note):
    Path("late.csv").write_text("id,step\n1,299\n1,300\n")
    result = bitforbit(f"{RUN} {options}")
    assert result.status == 0 and note in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--poisson class=in", "CELLS@HZ"),
        ("--poisson class=in@fast", "CELLS@HZ"),
        ("--poisson class=in@100@200", "CELLS@HZ"),
        ("--poisson class=in@100@200-300", "CELLS@HZ"),
        ("--poisson class=in@1kHz", "CELLS@HZ"),
        ("--poisson class=in@-5", "rates of 0 or more"),
        ("--poisson class=in@20000", "at most 10,000 Hz"),
        ("--poisson class=in@10@9:3", "stops before it starts"),
        ("--poisson class=inn@10", "nearest values: in"),
        ("--poisson gustatory@10", "class=gustatory"),
        ("--poisson @10", "class=gustatory"),
        ("--poisson 99@10", "no cell with the id 99"),
        ("--silence 1@5-9", "CELLS@START:STOP"),
        ("--events none.csv", "Cannot read none.csv"),
        ("--events ~nobody-here/none.csv", "Cannot read"),
        ("--rates wiring", "not a regular file"),
        ("--set treshold_mv=1", "Did you mean threshold_mv"),
        ("--set dt_ms", "NAME=NUMBER"),
        ("--set dt_ms=1 --set dt_ms=2", "twice"),
        ("--record counts --record 1", "several answers"),
        ("--rates-by typ", "Choose from type"),
        ("--duration-ms nan", "finite"),
        ("--poisson 1@10@40:50", "after the trial"),
        ("--silence 1@30:", "after the trial"),
        ("--set tau_membrane_ms=0.02 --poisson 1@9", "seconds"),
        ("--transmitters newest", "labelled"),
        ("--trials 1000000000", "1,000,000"),
        ("--trials 0", "trials is 0"),
        ("--trials many", "--trials"),
        ("--model other", "no model"),
        ("--device tpu", "no device"),
        ("--threads 0", "threads is 0"),
        ("--spill-dir none", "not a folder"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(bitforbit, options, message):
    result = bitforbit(f"{RUN} {options} --json")
    assert (result.status, [path.name for path in Path().iterdir()]) == (2, ["wiring"])
    assert message in result.json["error"] and message in result.err and "Traceback" not in result.err


def test_a_taken_place_is_an_error_before_simulating(bitforbit, monkeypatch):
    assert bitforbit(f"{RUN} --out run").status == 0
    assert bitforbit(f"{RUN} --out run --overwrite").status == 0
    monkeypatch.setattr(_simulate, "simulate", lambda *_, **__: pytest.fail("it simulated"))
    for options in ("run", "wiring --overwrite", ". --overwrite", "wiring/edges.csv/run"):
        assert bitforbit(f"{RUN} --out {options}").status == 2


def test_replay_exits_with_1_and_says_where(bitforbit):
    bitforbit(f"{RUN} --poisson class=in@300 --out run")
    assert "identical" in bitforbit("brain replay run").out
    spikes = pd.read_parquet("run/spikes.parquet")
    spikes[1:].to_parquet("run/spikes.parquet")
    text, data = bitforbit("brain replay run"), bitforbit("brain replay run --json")
    assert (text.status, data.status, data.json["identical"]) == (1, 1, False)
    assert f"step {spikes['step'][0]} " in text.out and "only the folder is at fault" in text.out
    assert data.json["differences"][-1]["id"] == spikes["id"][0]


def test_replay_takes_a_moved_connectome(bitforbit):
    bitforbit(f"{RUN} --poisson class=in@300 --out run")
    Path("wiring").rename("moved")
    lines = [
        "run",
        "moved",
        "none",
        "run --connectome moved",
        "run --connectome moved/neurons.csv --edges moved/edges.csv",
    ]
    assert [bitforbit(f"brain replay {line}").status for line in lines] == [2, 2, 2, 0, 0]
