import numpy as np
import pytest

from bitforbit import Error, brain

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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
        ("gain = 0.5", "gain = 0,5", "decimal point"),
        ("gain = 0.5", "gain = nan", "edits.gain is nan"),
        ("gain = 0.5", "edges = { pre = 1, post = 2 }", "exactly one of synapses, gain"),
        ('"wiring"', '"C:\\Users\\me"', "forward slashes"),
        ('"wiring"', "\u201cwiring\u201d", "straight quotes"),
        ('"wiring"', '"wirng"', "wirng does not exist"),
        ("seed = 7", "seed = 7\nseed = 8", "once"),
        ("trials = 2", "trials = 2.5", "trials is 2.5"),
        ("hz = 150", "hz = 150 Hz", "without a unit"),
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
def test_a_slip_is_refused_with_its_place_and_remedy(folder, old, new, message):
    assert old in FILE
    (folder / "e.toml").write_text(FILE.replace(old, new), "utf-8")
    with pytest.raises(Error, match=rf"e\.toml.*{message}"):
        brain.Experiment.load(folder / "e.toml").setup()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "lacks the key connectome"),
        ("# Süß".encode("cp1252"), "Save it as UTF-8"),
        (b"#" * 2**23, "over 4 MB"),
    ],
    ids=["empty", "legacy", "huge"],
)
def test_what_is_no_experiment_is_refused(tmp_path, data, message):
    (tmp_path / "e.toml").write_bytes(data)
    with pytest.raises(Error, match=message):
        brain.Experiment.load(tmp_path / "e.toml")


def test_a_misspelt_keyword_is_refused_before_anything_is_loaded():
    with pytest.raises(Error, match="Did you mean stimuli"):
        brain.Experiment("nowhere", stimulus=[])
