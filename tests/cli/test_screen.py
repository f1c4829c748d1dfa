import contextlib
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
from support.mishaps import assert_verify_covers_every_file

from bitforbit import brain
from bitforbit.cli import console

EXAMPLES = Path(__file__).parents[2] / "examples"
FILE = """
connectome = { synthetic = { neurons = 1500 } }
duration_ms = 80
trials = 3
readouts = ["superclass=descending_neuron"]
stimuli = [{ cells = "SENSE", hz = 200 }]
edits.min_synapses = 2

[screen]
action = "silence"
by = "type"
most_active = 3
matched = 1
"""


@pytest.fixture
def files(bitforbit):
    Path("taste.toml").write_text(FILE.replace("SENSE", "class=gustatory"))
    Path("sound.toml").write_text(FILE.replace("SENSE", "subclass=auditory"))


@pytest.mark.slow
def test_a_screen_is_run_resumed_and_one_condition_saved_as_a_run(bitforbit, files):
    first = bitforbit("brain screen taste.toml --device cpu --json").json
    assert first["digest"] == brain.screen("taste.toml", device="cpu").digest
    assert (first["computed"], first["ignited_conditions"]) == (7, 0)
    assert Path(first["report"]) == Path("runs/screen-taste/report.html").absolute()
    assert "fewer than 2 synapses removed" in Path(first["report"]).read_text("utf-8")

    best = first["largest_effects"][0]
    again = bitforbit("brain screen taste.toml")
    assert "7 were stored already" in again.out and "matched (Hz)" in again.out
    assert best["candidate"] in again.out

    alone = bitforbit(
        f"brain condition runs/screen-taste {best['candidate']} --device reference -o one --json"
    )
    assert alone.status == 0 and alone.json["agrees_with_the_screen"]
    assert alone.json["readouts"][0]["rate_hz"] == pytest.approx(best["rate_hz"])
    assert (first["model"], alone.json["model"], alone.json["ignited_trials"]) == ("malecns", "malecns", 0)
    assert str(Path.cwd()) not in Path("one/report.html").read_text("utf-8")
    assert brain.replay("one", device="cpu")
    with mock.patch.object(brain.Screen, "agrees", return_value=False):
        assert bitforbit(f"brain condition runs/screen-taste {best['condition']}").status == 1

    for line, message in {
        "condition runs/screen-taste 7": "from 0 to 6",
        "condition runs/screen-taste type=nothing": "no candidate",
        "condition runs/screen-taste control --gain 2": "levels",
        "condition one 0": "not a screen",
        "screen sound.toml -o runs/screen-taste": "What differs",
        "ignition runs/screen-taste": "--condition N",
        "screen taste.toml -o one": "left alone",
        "screen runs/screen-taste": "TOML file",
        "screen taste.toml --device gpu": "no device 'gpu'",
        "screen taste.toml --alpha 5": "alpha is 5",
    }.items():
        refused = bitforbit(f"brain {line}")
        assert refused.status == 2 and message in refused.err


@pytest.mark.slow
def test_ignition_is_flagged_by_every_command_and_the_edge_is_found(bitforbit, files):
    plain = bitforbit("brain experiment sound.toml -o plain --json").json
    assert plain["digest"] == brain.Experiment.load("sound.toml").run().digest
    assert plain["ignition"]["ignited_trials"] == [0, 1, 2]
    sustainer = plain["ignition"]["quenchers"][0]

    screened = bitforbit("brain screen sound.toml")
    assert "outlasted the stimuli" in screened.err and f"Silencing {sustainer}" in screened.err
    control = bitforbit("brain ignition runs/screen-sound --condition 0 --gain 0.2 --gain 1 --json").json

    quiet, ignited = bitforbit("brain ignition sound.toml --gain 0.2 --gain 1 -o edge --json").json["edge"]
    assert 0.2 <= quiet < ignited <= 1 and control["edge"] == [quiet, ignited]
    assert f"up to {quiet:g}, and some did at {ignited:g}" in Path("edge/report.html").read_text("utf-8")
    Path("sound.toml").write_text(
        Path("sound.toml").read_text().replace("[screen]", f"edits.gain = {quiet}\n[screen]")
    )
    assert "In 0 of 3 trials" in bitforbit("brain ignition sound.toml --no-sweep").out


@pytest.mark.parametrize("command", ["experiment", "ignition --no-sweep", "screen"])
@pytest.mark.slow
def test_a_result_whose_folder_is_taken_meanwhile_is_saved_beside_it(bitforbit, files, monkeypatch, command):
    def take_the_folder(label, done, total):
        if label in ("Simulating", "Testing for ignition") or (label == "Screening" and done == total):
            shutil.rmtree("out", ignore_errors=True)
            if command != "screen" or label == "Screening":
                Path("out").mkdir()
                Path("out/mine.txt").write_text("mine")

    monkeypatch.setattr(console, "progress_bar", lambda: contextlib.nullcontext(take_the_folder))
    with warnings.catch_warnings(action="ignore"):
        outcome = bitforbit(f"brain {command} taste.toml -o out --json")
    assert outcome.status == 2 and Path(outcome.json["path"]).name.startswith("out-")
    assert Path(outcome.json["report"]).is_file() and bitforbit(f"verify {outcome.json['path']}").status == 0
    assert [path.name for path in Path("out").iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("synthetic-*.toml")), ids=lambda path: path.name)
def test_the_synthetic_examples_reach_their_read_outs(path):
    experiment = brain.Experiment.load(path).changed(trials=1, duration_ms=100)
    assert experiment.readouts(experiment.run(device="cpu"))["rate_hz"].all()


@pytest.mark.slow
def test_the_manuals_screen_runs_on_flywire(flywire):
    experiment = brain.Experiment.load(EXAMPLES / "sugar-screen.toml")
    keys = {"action": "silence", "exclude": ["sugar", "motor"], "most_active": 3}
    screen = brain.screen(experiment.changed(connectome=flywire, trials=2, duration_ms=200, screen=keys))
    assert screen.effects["control_hz"].all() and screen.effects["effect_hz"].any()


@pytest.mark.slow
def test_a_sweep_is_run_resumed_and_verified(bitforbit, files):
    grid = '\n[sweep]\nstimuli.1.hz = [0, 200]\nsilence = ["=1+1"]\n[groups]\n"=1+1" = "sign=-1"\n'
    Path("doses.toml").write_text(Path("taste.toml").read_text().replace("trials = 3", "trials = 1") + grid)
    first = bitforbit("brain sweep doses.toml --device cpu --json").json
    assert first["digest"] == brain.sweep("doses.toml", device="cpu").digest and first["computed"] == 2
    assert [row["rate_hz"] > 0 for row in first["table"]] == [False, True] and not first["table"][1]["low_hz"]
    again = bitforbit("brain sweep doses.toml")
    assert "2 were stored already" in again.out and "stimuli.1.hz" in again.out
    assert ",'=1+1," in Path("runs/sweep-doses/table.csv").read_text("utf-8")
    assert_verify_covers_every_file(Path("runs/sweep-doses"))
    assert "has no sweep" in bitforbit("brain sweep taste.toml").err
    assert "not a saved screen" in bitforbit("brain screen taste.toml -o runs/sweep-doses").err


@pytest.mark.slow
def test_shius_figures_run_on_flywire_and_bitter_suppresses_sugar(flywire):
    small = {"connectome": flywire, "trials": 3, "duration_ms": 300}
    one, three = (brain.Experiment.load(EXAMPLES / f"shiu-figure-{n}.toml").changed(**small) for n in (1, 3))
    rates = brain.sweep(one, {"stimuli.sugar.hz": [10, 50, 200]}).table.query("readout == 'motor'")["rate_hz"]
    assert rates.is_monotonic_increasing and rates.is_unique
    assert brain.sweep(three, {"stimuli.bitter.hz": [0, 200]}).effects()["effect_share"][0] < -0.3
