"""Read-outs' windows, currents, pulses and neuron models in experiments and screens, against plain runs."""

import numpy as np
import pytest

from bitforbit import Error, brain
from bitforbit.brain.models import choice
from bitforbit.cli.main import main

SENSE, MOTOR = [1, 2], [7, 8]
MODEL = """
from dataclasses import dataclass
from pathlib import Path

from bitforbit import brain

Path(__file__).with_suffix(".ran").touch()


@dataclass(frozen=True)
class Leaky(brain.NeuronModel):
    tau_ms: float = 10.0

    def initial_state(self):
        return {"v": 0}

    def update(self, s, inputs, dt):
        return {"v": s.v + dt * (inputs.current - s.v) / self.tau_ms + 0.05 * inputs.synapses}

    def threshold(self, s):
        return s.v > 7

    def reset(self, s):
        return {"v": 0}
"""
FILE = """
connectome = "relay"
model = "leaky.py:Leaky"
duration_ms = 200
trials = 8
readouts = ["type=motor"]
parameters.tau_ms = { "type=motor" = 30 }
stimuli = [{ cells = "type=sense", hz = 150 }, { cells = 9, mv = 9, pulse_ms = 30, period_ms = 60 }]
screen = { action = "silence", candidates = [3, 5] }
sweep."parameters.tau_ms.type=motor" = [30, 5]
"""


def motor_spikes(cns, stimuli, start_ms=0, stop_ms=200, **options):
    spikes = brain.simulate(cns, stimuli, 200, trials=8, device="cpu", **options).spikes
    return spikes[spikes["id"].isin(MOTOR) & spikes["time_ms"].between(start_ms, stop_ms, "left")]


def motor_hz(*arguments, **options):
    return len(motor_spikes(*arguments, **options)) / (8 * 2 * 0.2)


@pytest.mark.parametrize("times", [{}, {"start_ms": 0.1}], ids=["batched", "alone"])
def test_a_read_out_counts_only_within_its_window(relay, on_relay, times):
    poisson = brain.Poisson(SENSE, 150)
    start, stop = np.sort(motor_spikes(relay, poisson)["time_ms"])[[40, -40]]  # A spike lies on each edge.
    readouts = ["type=motor", {"cells": "type=motor", "start_ms": start, "stop_ms": stop}]
    keys = {"action": "silence", "candidates": [5, 9], "latencies": True, **times}
    experiment = on_relay(readouts=readouts, screen=keys, ignition={"test": "all"})
    control, silenced = (motor_spikes(relay, poisson, start, stop, silence=ids) for ids in (None, [5]))
    hz = np.array([len(control), len(silenced)]) / (8 * 2 * (stop - start) / 1000)

    for record in "spikes", "counts", [7]:
        rates = experiment.readouts(experiment.run(device="cpu", record=record))
        assert rates["rate_hz"].tolist() == pytest.approx([motor_hz(relay, poisson), hz[0]])
    screen = brain.screen(experiment, device="cpu")
    row = screen.effects.iloc[2]
    assert (row["readout"], row["readout_type"]) == (f"type=motor, {start:g}-{stop:g} ms", "motor")
    assert row[["control_hz", "rate_hz", "effect_share"]].tolist() == pytest.approx([*hz, hz[1] / hz[0] - 1])
    assert row["latency_ms"] == pytest.approx(silenced.groupby("trial")["time_ms"].min().median())
    assert screen.agrees("id=5", screen.run("id=5", device="cpu"))


@pytest.mark.gpu
def test_a_gpu_gives_the_same_screen_with_windows_pulses_and_lif(taste):
    readouts = [{"cells": "superclass=cb_motor", "start_ms": 20, "stop_ms": 50}, "sign=-1"]
    living = taste.changed(
        readouts=readouts, model=brain.LIF(noise_mv=1.5, bias_mv=3), ignition={"test": "all"}
    )
    pulsed = {"action": "activate", "most_active": 3, "mv": 40, "pulse_ms": 5, "period_ms": 20}
    for experiment in taste.changed(readouts=readouts), living, living.changed(screen=pulsed):
        assert brain.screen(experiment, device="cuda").digest == brain.screen(experiment, device="cpu").digest


def test_activation_can_be_pulsed_or_a_current_and_is_stored_so(relay, on_relay, tmp_path):
    times = {"start_ms": 20, "pulse_ms": 10, "period_ms": 50}
    for kind, amount, keys in (brain.Poisson, 300, {"rates_hz": 300}), (brain.Current, 60, {"mv": 60}):
        keys = {"action": "activate", "candidates": 9, **times, **keys}
        brain.screen(on_relay(stimuli=[], screen=keys), folder := tmp_path / kind.__name__, device="cpu")
        screen = brain.Screen.load(folder, connectome=relay)
        assert 0 < screen.effects["rate_hz"][0] == pytest.approx(motor_hz(relay, kind([9], amount, **times)))
        assert np.isnan(screen.effects["effect_share"][0]) and screen.agrees(1, screen.run(1, device="cpu"))
        with pytest.raises(Error, match="What differs: period_ms"):
            brain.screen(on_relay(stimuli=[], screen=keys | {"period_ms": 40}), folder, device="cpu")


def test_a_run_with_other_parameters_keeps_the_gain(relay, on_relay):
    run = on_relay(edits={"gain": 0.5}).run(device="cpu", parameters={"threshold_mv": -48})
    parameters = {"threshold_mv": -48, "synapse_mv": 0.275 / 2}
    plain = brain.simulate(
        relay, brain.Poisson(SENSE, 150), 200, trials=8, parameters=parameters, device="cpu"
    )
    assert run.digest == plain.digest


def test_a_silencing_screens_rates_keep_the_stimulus_pulsed(relay, on_relay):
    pulses, keys = {"pulse_ms": 20, "period_ms": 50}, {"action": "silence", "candidates": 3, "rates_hz": 250}
    effects = brain.screen(
        on_relay(stimuli={"cells": SENSE, "hz": 1, **pulses}, screen=keys), device="cpu"
    ).effects
    assert effects["control_hz"][0] == pytest.approx(motor_hz(relay, brain.Poisson(SENSE, 250, **pulses)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"readouts": {"cells": 7, "start_ms": 50, "stop_ms": 50}}, "window, from 50 to 50 ms, is empty"),
        ({"readouts": {"cells": 7, "start_ms": 200}}, "is empty"),
        ({"readouts": {"cells": 7, "stop_ms": 201}}, "goes past the trial's 200 ms"),
        ({"readouts": {"cells": 7, "start_ms": 0.05}}, "not a whole number"),
        ({"stimuli": {"cells": 1, "hz": 1, "mv": 1}}, "exactly one of hz, mv"),
        ({"stimuli": {"cells": 1, "mv": "12"}}, r"stimuli #1\.mv"),
        ({"stimuli": {"cells": 1, "mv": [1, 2]}}, "a list as mv and bin_ms"),
        ({"stimuli": {"cells": 1, "mv": [0, 2], "bin_ms": 200}}, "no input within the trial"),
        ({"stimuli": {"cells": 1, "mv": 1, "pulse_ms": 5}}, "only one of pulse_ms and period_ms"),
        ({"stimuli": {"events": "e.csv", "pulse_ms": 5, "period_ms": 9}}, "Remove the key"),
        ({"screen": {"action": "silence", "candidates": 3, "pulse_ms": 5, "period_ms": 9}}, "only serves to"),
        ({"screen": {"action": "activate", "candidates": 3, "mv": 5, "rates_hz": 9}}, "both rates_hz and mv"),
        (
            {"screen": {"action": "activate", "candidates": 3, "mv": 5, "pulse_ms": 9, "period_ms": 5}},
            "overlap",
        ),
        ({"model": "nowhere.py:Leaky"}, "nowhere.py"),
        ({"model": "lif", "parameters": {"rest_mv": [-52, -53]}}, "has 2 values"),
        ({"model": "lif", "parameters": {"rest_mv": {"type=nobody": -60}}}, "nobody"),
    ],
)
def test_bad_keys_are_explained(on_relay, keys, message):
    with pytest.raises(Error, match=message):
        brain.screen(on_relay(**{"screen": {"action": "silence", "candidates": 3}} | keys), device="cpu")


@pytest.mark.slow
def test_a_screen_under_lif_resumes_only_with_the_same_parameters(relay, on_relay, tmp_path):
    parameters = {"noise_mv": 2, "bias_mv": {"type=motor|brake": 7}}
    keys = {"model": "lif", "stimuli": [], "screen": {"action": "silence", "candidates": 5, "gains": [1, 2]}}
    effects = brain.screen(on_relay(parameters=parameters, **keys), tmp_path, device="cpu").effects
    model = brain.LIF(**parameters)
    expected = [motor_hz(relay, [], model=model, silence=ids) for ids in (None, [5])]
    assert effects[["control_hz", "rate_hz"]].iloc[0].tolist() == pytest.approx(expected)
    assert effects["control_hz"][1] < expected[0] < expected[1] == pytest.approx(effects["rate_hz"][1])
    assert brain.screen(on_relay(**keys | {"model": model}), tmp_path, device="cpu").computed == 0
    screen = brain.Screen.load(tmp_path, connectome=relay)
    assert screen.agrees(2, screen.run(2, device="cpu"))
    with pytest.raises(Error, match="What differs: parameters"):
        brain.screen(on_relay(parameters=parameters | {"bias_mv": {"type=motor": 7}}, **keys), tmp_path)


@pytest.mark.slow
def test_a_noisy_baseline_is_no_ignition_and_a_loop_on_top_of_it_is():
    types = ["sense", "loop", "loop", "hum", "hum"]
    edges = {"pre": [1, 2, 3, 4, 5], "post": [2, 3, 2, 5, 4], "weight": [400, 900, 900, 5, 5]}
    cns = brain.Connectome.from_frames({"id": range(1, 6), "type": types, "sign": [1] * 5}, edges)
    model = brain.LIF(noise_mv={"type=hum": 2}, bias_mv={"type=hum": 9})
    stimuli = {"cells": 1, "mv": 80, "pulse_ms": 10, "period_ms": 30}
    experiment = brain.Experiment(cns, model=model, duration_ms=100, trials=3, stimuli=stimuli)
    for gain, ignited in (0.1, False), (1, True):
        changed = experiment.changed(edits={"gain": gain})
        result, run = brain.ignition(changed, device="cpu"), changed.run(device="cpu")
        assert result.trials["ignited"].tolist() == [ignited] * 3 and run.counts["id"].isin([4, 5]).any()
        assert result.trials["late_spikes"].tolist() == run.late_spikes.tolist()
        assert result.quenchers == ("loop",) * ignited


@pytest.fixture
def own_model(relay, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relay.save("relay")
    (tmp_path / "leaky.py").write_text(MODEL)
    (tmp_path / "e.toml").write_text(FILE)
    return tmp_path / "e.toml"


@pytest.mark.slow
def test_a_users_model_is_screened_and_swept_and_no_saved_folder_runs_it(relay, own_model, tmp_path):
    leaky = choice.named("leaky.py:Leaky")
    stimuli = [brain.Poisson(SENSE, 150), brain.Current([9], 9, pulse_ms=30, period_ms=60)]
    expected = [motor_hz(relay, stimuli, model=leaky(tau_ms={"type=motor": ms})) for ms in (30, 5)]
    for _ in range(2):  # The second time they are resumed.
        assert (
            main(["brain", "screen", "e.toml", "-o", "screen"])
            == 0
            == main(["brain", "sweep", "e.toml", "-o", "sweep"])
        )

    (ran := tmp_path / "leaky.ran").unlink()
    screen, sweep = brain.Screen.load("screen"), brain.Sweep.load("sweep")
    assert screen.effects["control_hz"][0] == pytest.approx(expected[0]) != expected[1]
    assert sweep.table["rate_hz"].tolist() == pytest.approx(expected)
    assert main(["verify", str(screen.save("copy"))]) == 0 == main(["verify", str(sweep.save())])
    for rerun in screen.run, screen.ignition, sweep.run:
        with pytest.raises(Error, match="saved folders hold no code"):
            rerun(1, device="cpu")
    assert main(["brain", "condition", "screen", "1"]) != 0 and not ran.exists()

    assert screen.agrees(1, screen.run(1, device="cpu", model=leaky))  # with the saved parameters
    with pytest.raises(Error, match="Change them there"):
        screen.run(1, model=leaky, parameters={"tau_ms": 3})
    assert main(["brain", "condition", "screen", "1", "--model", "leaky.py:Leaky"]) == 0
    assert (
        main(["brain", "ignition", "screen", "--condition", "1", "--model", "leaky.py:Leaky", "--no-sweep"])
        == 0
    )
    run = brain.Sweep.load("sweep", model=leaky).run(1, device="cpu")
    assert run.spikes["id"].isin(MOTOR).sum() / 3.2 == pytest.approx(expected[1])
    (tmp_path / "leaky.py").write_text(
        MODEL.replace("0.05 * inputs.synapses", "0.05 * inputs.synapses - s.v * dt")
    )
    for call, folder in (brain.screen, "screen"), (brain.sweep, "sweep"):
        with pytest.raises(Error, match="What differs: parameters"):
            call(own_model, out=folder, device="cpu")
