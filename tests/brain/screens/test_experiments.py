import subprocess
import sys

import numpy as np
import pytest

from bitforbit import Error, brain
from bitforbit.brain.experiments import groups

FILE = """\
# Süßes
connectome = "wiring"
duration_ms = 100
trials = 2
seed = 7
readouts = ["motor", { cells = "type=relay", by = "id" }, { cells = [5, 6], name = "others" }]
silence = [{ cells = "type=brake", start_ms = 50 }]

[parameters]
threshold_mv = -46

[groups]
motor = "type=motor"
left = "ids.txt"
senses = ["left", 2]

[[stimuli]]
cells = "senses"
hz = 150
stop_ms = 80

[[stimuli]]
events = "events.csv"

[edits]
gain = 0.5
"""


@pytest.fixture
def folder(relay, tmp_path):
    relay.save(tmp_path / "wiring")
    (tmp_path / "ids.txt").write_text("1\n")
    (tmp_path / "events.csv").write_text("id,step\n9,10\n9,300\n")
    return tmp_path


@pytest.fixture(scope="module")
def by_hand(relay):
    stimuli = [brain.Poisson([1, 2], 150, 0, 80), brain.Events([9, 9], [10, 300]), brain.Silence([5], 50)]
    parameters = {"threshold_mv": -46, "synapse_mv": 0.1375}
    return brain.simulate(relay, stimuli, 100, trials=2, seed=7, parameters=parameters, device="reference")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_gives_the_run_that_it_declares(folder, by_hand, encoding, newline):
    (folder / "e.toml").write_text(FILE, encoding, newline=newline)
    experiment = brain.Experiment.load(folder / "e.toml")
    run = experiment.run(device="cpu")
    assert run.digest == by_hand.digest
    rates = experiment.readouts(run).set_index("readout")["rate_hz"]
    expected = by_hand.rates().set_index("id")["rate_hz"]
    assert expected[7] > 0
    assert rates.to_dict() == pytest.approx(
        {"motor": expected[[7, 8]].mean(), "id=3": expected[3], "id=4": expected[4]}
        | {"others": expected[[5, 6]].mean()}
    )


def test_python_takes_the_same_keys_and_also_objects(relay, by_hand):
    experiment = brain.Experiment(
        relay,
        duration_ms=100,
        trials=2,
        parameters={"threshold_mv": -46},
        stimuli=[{"cells": np.array([2, 1]), "hz": 150, "stop_ms": 80}, brain.Events([9, 9], [10, 300])],
        silence=brain.Silence([5], 50),
        edits={"gain": 0.5},
    )
    assert experiment.changed(seed=7).run(device="cpu").digest == by_hand.digest
    assert experiment.run(device="cpu").digest != by_hand.digest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials", "trails", "no key 'trails'. Did you mean trials?"),
        ("stop_ms", "stop", "stimuli #1 has no key 'stop'. Did you mean stop_ms?"),
        ("[edits]", "[edit]", "Did you mean edits?"),
        ("gain =", "gian =", "edits has no key 'gian'. Did you mean gain?"),
        ("threshold_mv", "treshold_mv", "Did you mean threshold_mv"),
        ("seed = 7", "self = 7", "no key 'self'"),
        ("gain = 0.5", "model = 'shiu'", "move model above the first table"),
        ("left =", "trials =", "move trials above the first table"),
        ("gain = 0.5", "signs = { dopamin = 0 }", "Did you mean dopamine?"),
        ("gain = 0.5", "gain = 0,5", "not valid TOML.*line 26"),
        ("gain = 0.5", "gain = nan", "edits.gain is nan"),
        ("gain = 0.5", "edges = { pre = 1, post = 2 }", "exactly one of synapses, gain"),
        ('"wiring"', '"C:\\Users\\me"', "not valid TOML.*line 2,"),
        ('"wiring"', "\u201cwiring\u201d", "not valid TOML.*line 2,"),
        ('"wiring"', '"wirng"', "wirng does not exist"),
        ("seed = 7", "seed = 7\nseed = 8", "Cannot overwrite a value"),
        ("gain = 0.5", "gain = '2'", "edits.gain is '2'"),
        ("gain = 0.5", "gain = true", "edits.gain is True"),
        ("gain = 0.5", "cells = [{ cells = 1, sign = 2 }]", "edits.cells #1.sign is 2"),
        ("gain = 0.5", "cells = [{ sign = 1 }]", "edits.cells #1 lacks the key cells"),
        ("seed = 7", "transmitters = 'all'", "'best' or 'labelled'"),
        ("trials = 2", "trials = 2.5", "trials is 2.5"),
        ("hz = 150", "hz = 150 Hz", "not valid TOML.*line 19"),
        ("hz = 150\nstop_ms = 80", "hz = '150 Hz'", "stimuli #1: hz is '150 Hz'"),
        ("hz = 150", "hz = [1, 2]", "bin_ms"),
        ("stop_ms = 80", "stop_ms = 80.05", "stimuli #1: .*not a whole number"),
        ('cells = "senses"', 'cells = "sensse"', "Did you mean senses?"),
        ('"left", 2', '"left", 2.0', "groups.senses holds float64"),
        ('"left", 2', '"left", 77', "groups.senses: .* no cell with the id 77"),
        ('by = "id"', 'by = "tpye"', "no annotation 'tpye'"),
        ('name = "others"', 'name = "motor"', "readouts has motor twice"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_remedy(folder, old, new, message):
    assert old in FILE
    (folder / "e.toml").write_text(FILE.replace(old, new), "utf-8")
    with pytest.raises(Error, match=rf"e\.toml.*{message}"):
        brain.Experiment.load(folder / "e.toml").setup()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "lacks the key connectome"),
        (b"\x81\x8d\x90", "Save it as UTF-8"),
        (b"a" + b".a" * 30_000 + b" = 1", "dotted key of over 16 parts"),
        (b"[a" + b' . \'a.b\' ."\\""' * 10_000 + b"]", "dotted key of over 16 parts"),
        (b"".join(b"[%d.a.b.c]\n" % n for n in range(50_000)), "over 100,000 keys"),
        (b"seed = 0x" + b"f" * 5000, "over 100 digits"),
        (b"a = " + b"[" * 10_000, "not valid TOML"),
        (b'connectome = "nowhere"\ntrials = 1_000_000_000', "trials is 1000000000"),
        (b"#" * 2**23, "over 4 MB"),
    ],
    ids=["empty", "binary", "dotted", "quoted", "tables", "digits", "nested", "trials", "huge"],
)
def test_what_is_no_experiment_is_refused(tmp_path, data, message):
    (tmp_path / "e.toml").write_bytes(data)
    with pytest.raises(Error, match=message):
        brain.Experiment.load(tmp_path / "e.toml")


def test_a_misspelt_keyword_is_refused_before_anything_is_loaded():
    with pytest.raises(Error, match="Did you mean stimuli"):
        brain.Experiment("nowhere", stimulus=[])


@pytest.mark.slow
def test_numpy_scalars_paths_and_long_lists_of_rates_are_taken(relay, folder):
    plain = brain.Experiment(
        relay, duration_ms=50, stimuli={"cells": 1, "hz": 300}, edits={"min_synapses": 61}
    )
    stimulus = {"cells": folder / "ids.txt", "hz": np.float32(300), "stop_ms": None}
    other = plain.changed(connectome=folder / "wiring", stimuli=stimulus, edits={"min_synapses": np.int8(61)})
    assert other.run(device="cpu").digest == plain.run(device="cpu").digest
    rates = ", ".join(["300.0"] * 150_000)
    text = 'connectome = "wiring"\nduration_ms = 50\nedits.min_synapses = 61\n'
    text += f"[[stimuli]]\ncells = 1\nbin_ms = 1\nhz = [{rates}]"
    (folder / "e.toml").write_text(text)
    assert brain.Experiment.load(folder / "e.toml").run(device="cpu").digest == plain.run(device="cpu").digest


@pytest.mark.parametrize(
    "keys",
    [
        {"stimuli": {"cells": 1, "hz": 100, "start_ms": 200}},
        {"stimuli": {"cells": 1, "hz": 100, "start_ms": 50, "stop_ms": 50}},
        {"stimuli": {"cells": 1, "hz": [0, 0, 100], "bin_ms": 100}},
        {"stimuli": brain.Events([1], [2000])},
        {"silence": {"cells": 3, "start_ms": 5000}},
    ],
)
def test_a_stimulus_that_misses_the_trial_is_refused(on_relay, keys):
    with pytest.raises(Error, match=r"#1: .*(after|within) the trial"):
        on_relay(**keys).run(device="cpu")


def test_naming_too_many_cells_is_refused(relay, monkeypatch):
    monkeypatch.setattr(groups, "MAX_NAMED_CELLS", 100)
    with pytest.raises(Error, match="names over 100 cells"):
        brain.Experiment(relay, groups={"all": "type=*", "again": ["all"] * 20}).run()


def test_a_selection_may_compare_numbers(relay):
    experiment = brain.Experiment(relay, duration_ms=1, readouts=["sign<0", "sign>=1"])
    assert experiment.readouts(experiment.run(device="cpu"))["cells"].tolist() == [1, 8]


@pytest.fixture
def codex(tmp_path):
    """Synthetic rows under FlyWire's headers. Cell 2 has no label, and scores as cholinergic."""
    scores = "da_avg,ser_avg,gaba_avg,glut_avg,ach_avg,oct_avg"
    rows = [f"{cell},{label},0,0,0,0.1,0.9,0" for cell, label in [(1, "ACH"), (2, ""), (3, "ACH")]]
    (tmp_path / "neurons.csv").write_text("\n".join([f"root_id,nt_type,{scores}", *rows]))
    (tmp_path / "connections.csv").write_text("pre_root_id,post_root_id,syn_count\n1,2,300\n2,3,300\n")
    return brain.Experiment(tmp_path, duration_ms=50, stimuli={"cells": 1, "hz": 200}, readouts=3)


def test_the_model_and_transmitters_left_out_are_the_connectomes_own_and_its_best(codex, relay):
    run = codex.run(device="cpu")
    assert (run.request.model, run.n_active) == ("shiu", 3) and "shiu" in repr(codex)
    assert codex.changed(transmitters="labelled").run(device="cpu").n_active == 2
    assert codex.changed(model="malecns").run(device="cpu").request.model == "malecns"
    assert codex.changed(connectome=relay).run(device="cpu").request.model == "malecns"
    screen = brain.screen(codex.changed(screen={"action": "silence", "candidates": 2}), device="cpu")
    assert screen.summary()["model"] == brain.ignition(codex, device="cpu").summary()["model"] == "shiu"
    with pytest.raises(Error, match="loaded already"):
        codex.changed(connectome=codex.connectome, transmitters="labelled").run()


def test_resuming_under_other_defaults_says_which_keys_to_add(codex, tmp_path):
    codex = codex.changed(screen={"action": "silence", "candidates": 1})
    before = codex.changed(model="malecns", transmitters="labelled")
    expected = brain.screen(before, tmp_path / "s", device="cpu").run(0, device="cpu").digest
    with pytest.raises(Error, match='model = "malecns" and transmitters = "labelled": to resume'):
        brain.screen(codex, tmp_path / "s", device="cpu")
    for connectome in None, tmp_path:
        assert (
            brain.Screen.load(tmp_path / "s", connectome=connectome).run(0, device="cpu").digest == expected
        )


@pytest.mark.slow
def test_importing_the_simulator_does_not_import_pydantic():
    code = "import sys, bitforbit.brain; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
