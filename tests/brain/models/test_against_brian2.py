"""`LIF` and the two examples against real Brian2, on the same wiring, events and currents."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.circuits import random_circuit
from support.neuron_models import AdEx, Izhikevich, by_cell

from bitforbit import brain

PYTHON = os.environ.get("BITFORBIT_BRIAN2_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="no Brian2; set BITFORBIT_BRIAN2_PYTHON"),
]

STEPS = 1500
# Each model has one parameter that goes by cell.
MODELS = {
    "lif": (
        (-46, -44),
        lambda own: brain.LIF(
            threshold_mv=own,
            bias_mv=2,
            adaptation_mv=1.5,
            tau_adaptation_ms=60,
            depression=0.2,
            tau_depression_ms=40,
        ),
    ),
    "izhikevich": ((2, 8), lambda own: Izhikevich(d=own)),
    "adex": ((1, 4), lambda own: AdEx(adaptation_mv=own)),
}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """The connectome, the stimuli, and the folder with Brian2's results."""
    cns, folder = random_circuit(3, 200, degree=8, heaviest=110), tmp_path_factory.mktemp("brian2")
    currents, events = np.zeros((2, STEPS, cns.n_neurons))
    currents[:, :12] = 25 + 25 * np.sin(np.arange(STEPS)[:, None] / np.linspace(40, 200, 12))
    lonely = np.setdiff1d(
        np.arange(12, cns.n_neurons), cns.targets[np.repeat(cns.signs, np.diff(cns.row_starts)) > 0]
    )
    events[5::70, lonely] = 1  # Brian2 cannot fire a refractory cell, so these get no other excitation.
    pre = np.repeat(np.arange(cns.n_neurons), np.diff(cns.row_starts))
    job = {
        "pre": pre,
        "post": cns.targets,
        "weight": cns.signs[pre] * cns.counts,
        "currents": currents,
        "events": events,
    }
    for name, (limits, _) in MODELS.items():
        np.savez(folder / f"{name}.npz", own=by_cell(cns, *limits), **job)
    subprocess.run([PYTHON, Path(__file__).with_name("in_brian2.py"), folder], check=True)
    steps, cells = np.nonzero(events)
    assert steps.size
    return cns, [brain.Current(cns.ids, currents, bin_ms=0.1), brain.Events(cns.ids[cells], steps)], folder


@pytest.mark.parametrize("name", MODELS)
def test_the_spikes_are_brian2s(compared, name):
    """Ours is float32 and theirs float64, so in a longer run a spike would sooner or later move."""
    (cns, stimuli, folder), (limits, model) = compared, MODELS[name]
    run = brain.simulate(
        cns, stimuli, STEPS / 10, model=model(by_cell(cns, *limits)), final_state=True, device="reference"
    )
    result = np.load(folder / f"{name}-result.npz")
    ours = set(zip(run.spikes["step"], cns.indices(run.spikes["id"]), strict=True))
    theirs = set(zip(result["step"], result["cell"], strict=True))
    assert len(ours) > 250 and run.n_active > 30
    assert ours == theirs
    assert abs(run.final_state["v_mv"] - result["v"]).max() < 2e-3
