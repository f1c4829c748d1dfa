"""Runs and checkpoints of any model: saving, replay, and the command line."""

import json
import shutil
from dataclasses import dataclass

import pandas as pd
import pytest
from package.released.samples import unpacked
from support.circuits import random_circuit
from support.neuron_models import EXAMPLES, AdEx, Izhikevich

from bitforbit import Error, brain
from bitforbit.cli.main import main


@pytest.fixture(scope="module")
def cns():
    return random_circuit(1, 30, heaviest=200)


@dataclass(frozen=True)
class Edited(Izhikevich):
    def threshold(self, s):
        return s.v >= 31


@pytest.mark.slow
def test_a_users_run_replays_only_with_its_own_equations_and_parameters(cns, tmp_path):
    model = Izhikevich(d={"sign=-1": 2}, a=0.03)
    stimulus = brain.Current(cns.ids[:4], 30, pulse_ms=3, period_ms=5)
    options = {
        "traces": cns.ids[:2],
        "trace_variables": ["u", "v"],
        "final_state": True,
        "device": "reference",
    }
    run = brain.simulate(cns, stimulus, 10, model=model, **options)
    folder = run.save(tmp_path / "run")
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "traces.parquet"), run.traces)
    assert list(pd.read_parquet(folder / "state.parquet")) == ["trial", "id", "v_mv", "u"]
    assert "sign=-1: 2" in (folder / "report.html").read_text("utf-8")
    for given in Izhikevich, model:
        assert brain.replay(folder, model=given, device="reference").identical
    for given, message in [
        (None, r"--model FILE\.py:Izhikevich"),
        (Izhikevich(), "has a = 0.02, and the saved Izhikevich has 0.03"),
        (Edited, "other equations"),
        (AdEx, "other equations|has refractory_ms"),
        ("shiu", "Give the class Izhikevich"),
    ]:
        with pytest.raises(Error, match=message):
            brain.replay(folder, model=given, device="reference")


def test_the_stored_run_of_lif_replays_and_needs_no_model(tmp_path):
    folder = unpacked("run-2", tmp_path)
    assert brain.replay(folder, device="reference").identical
    with pytest.raises(Error, match="built in"):
        brain.replay(folder, model=Izhikevich)


@pytest.mark.slow
def test_the_stored_checkpoint_of_lif_resumes(tmp_path):
    cns = brain.load(unpacked("run-2", tmp_path / "run") / "connectome")
    loop = brain.Simulation.resume(cns, unpacked("checkpoint-2", tmp_path / "checkpoint"), device="cpu")
    assert loop.step(200).tolist() == [5, 5, 5, 19, 20, 0, 0, 0] and loop.mv.tolist() == [80] * 3


@pytest.mark.slow
def test_the_commands_take_models_currents_and_pulses(cns, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cns.save("cns")
    shutil.copy(EXAMPLES / "izhikevich.py", ".")
    first, second = cns.ids[:2]

    def command(line):
        status = main(["brain", *line.split(), "--device", "reference", "--json"])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    common = f"run cns --duration-ms 10 --current {first}@40@1:9@2/3 --poisson {second}@900@1/4"
    stimuli = [
        brain.Current([first], 40, 1, 9, pulse_ms=2, period_ms=3),
        brain.Poisson([second], 900, pulse_ms=1, period_ms=4),
    ]
    lif = brain.LIF(noise_mv=2, tau_membrane_ms={"*": 2, "sign=-1": 3})
    settings = "--set noise_mv=2 --set tau_membrane_ms=sign=-1@3 --set tau_membrane_ms=2"
    for name, flags, model in (
        ("a", f"lif {settings}", lif),
        ("b", "izhikevich.py:Izhikevich --set d=2", Izhikevich(d=2)),
    ):
        expected = brain.simulate(cns, stimuli, 10, model=model, final_state=True, device="reference")
        assert command(f"{common} --model {flags} --final-state --out {name}")["digests"] == expected.digests
    assert (
        command("replay a")["identical"] and command("replay b --model izhikevich.py:Izhikevich")["identical"]
    )
    assert "folders hold no code" in command("replay b")
    assert "It has: Izhikevich" in command("run cns --model izhikevich.py:Izzy")
    assert "use the model lif" in command("run cns --set noise_mv=1")
    assert "Cannot read --current" in command(f"run cns --current {first}@40@100")
