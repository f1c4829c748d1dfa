"""Cells are skipped only where the model's own equations prove that safe."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.circuits import circuit, random_circuit
from support.neuron_models import AdEx, Izhikevich

from bitforbit import brain
from bitforbit.brain.engine.plan import plan_of
from bitforbit.brain.engine.voltage_bound import UNIT_BITS


@dataclass(frozen=True)
class Affine(brain.NeuronModel):
    decay: float = 0.99
    g_to_v: float = 0.01
    direct: float = 0.0
    decay_g: float = 0.98
    synapse: float = 0.3
    tonic: float = 0.0
    tonic_g: float = 0.0
    start: float = 0.0
    start_g: float = 0.0
    offset: float = 0.0
    square: float = 0.0

    def initial_state(self):
        return {"v": self.start, "g": self.start_g}

    def update(self, s, inputs, dt):
        v = self.decay * s.v + self.g_to_v * s.g + self.direct * inputs.synapses + self.tonic
        return {
            "v": (v + self.offset) - self.offset + self.square * s.v * s.v,
            "g": self.decay_g * s.g + self.synapse * inputs.synapses + self.tonic_g,
        }

    def threshold(self, s):
        return s.v > 7

    def reset(self, s):
        return {"v": 0}


def plan(model, cns=None):
    return plan_of(cns or circuit([1] * 4), brain.Request.checked((), 1, model))


@pytest.mark.parametrize(
    "model",
    [
        Izhikevich(),
        AdEx(),
        brain.LIF(noise_mv=1e-3),
        brain.LIF(bias_mv=7),
        brain.LIF(synapse_mv=-0.1),
        *(Affine(**{name: -0.1}) for name in ("decay", "g_to_v", "direct", "decay_g", "synapse")),
        *(Affine(**{name: 1}) for name in ("decay", "decay_g", "tonic_g", "start_g", "square")),
        Affine(tonic=0.0701),
        Affine(start=7),
        Affine(offset=1e7),  # Exact arithmetic would allow it, but v is rounded to whole numbers.
    ],
    ids=repr,
)
def test_no_cell_is_skipped_without_a_proof(model):
    assert plan(model).bound is None


def test_only_the_cells_without_a_proof_are_always_simulated():
    model = brain.LIF(noise_mv=[0, 1, 0, 0], bias_mv=[0, 0, 9, -3], adaptation_mv=-2, depression=0.5)
    assert plan(model).required.tolist() == [1, 2]


@pytest.mark.parametrize("seed", range(6))
def test_a_single_spike_that_the_bound_clears_fires_no_cell_and_the_bound_is_tight(seed):
    rng = np.random.default_rng(seed)
    values = {"decay": rng.uniform(0.5, 0.97), "decay_g": rng.uniform(0, 0.95), "direct": seed % 2 * 1e-4}
    values |= {
        "synapse": rng.uniform(0.01, 0.02),
        "tonic": rng.uniform(-0.1, 0.1),
        "start": rng.uniform(-3, 3),
    }
    bound = plan(model := Affine(**values)).bound
    clears = int(2**UNIT_BITS / (bound.scale * bound.single_spike_peak))
    cns = circuit([1, 1, 1], [(0, 1, clears), (0, 2, 6 * clears)])
    for step in 0, 150:
        run = brain.simulate(cns, brain.Events([0], [step]), 25, model=model, device="reference")
        assert set(run.counts["id"]) == {0, 2}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_skipping_changes_nothing_under_random_parameters_by_cell(fast, seed):
    cns, rng = random_circuit(seed, 3000, degree=5, heaviest=70), np.random.default_rng(seed)
    ranges = {
        "rest_mv": (-56, -50), "reset_mv": (-60, -48), "threshold_mv": (-46, -44), "bias_mv": (-3, 3),
        "tau_membrane_ms": (15, 25), "tau_synapse_ms": (3, 7), "synapse_mv": (0.1, 0.4),
        "adaptation_mv": (-0.2, 2), "depression": (0, 0.3),
    }  # fmt: skip
    given = {name: rng.uniform(*limits, cns.n_neurons) for name, limits in ranges.items()}
    given["bias_mv"][::97] = 15
    options = {
        "model": brain.LIF(**given),
        "trials": 3,
        "final_state": True,
        "test_ignition": True,
        "device": fast,
    }
    skipping, whole = (
        brain.simulate(cns, brain.Poisson(cns.ids[:5], 200), 300, all_cells=all_cells, **options)
        for all_cells in (False, True)
    )
    assert skipping.digests == whole.digests and skipping.late_spikes.tolist() == whole.late_spikes.tolist()
    assert 40 < skipping.n_active < skipping.kept_cells < cns.n_neurons
