"""What sets `shiu` apart, against answers worked out by hand. Brian2 is compared in ../shiu."""

import decimal
import math

import numpy as np
import pytest
from support.circuits import agrees, circuit, random_circuit

from bitforbit import brain


def steps_of(run, cell):
    return run.spikes.step[run.spikes.id == cell].tolist()


def test_one_spike_gives_the_exact_response(device):
    run = brain.simulate(
        circuit([1, 1], [(0, 1, 20)]), brain.Events([0], [0]), 30, model="shiu", traces=[1], device=device
    )
    assert steps_of(run, 0) == [1]  # The kick is seen on the next step.
    since_ms = np.maximum(np.arange(300) - 19, 0) / 10
    expected = -52 + 20 * 0.275 / 3 * (np.exp(-since_ms / 20) - np.exp(-since_ms / 5))
    assert run.traces.v_mv.dtype == np.float64
    np.testing.assert_allclose(run.traces.v_mv, expected, rtol=1e-14)


def test_equal_time_constants_give_the_limit(device):
    options = {"model": "shiu", "parameters": {"tau_synapse_ms": 20}, "traces": [1], "device": device}
    run = brain.simulate(circuit([1, 1], [(0, 1, 20)]), brain.Events([0], [0]), 30, **options)
    since = np.maximum(np.arange(300) - 19, 0) / 200
    np.testing.assert_allclose(run.traces.v_mv, -52 + 20 * 0.275 * since * np.exp(-since), rtol=1e-14)


@pytest.mark.slow
def test_a_stimulated_cell_fires_on_every_second_step(fast):
    cns = random_circuit(1, 3000, degree=40)
    run = agrees(fast, cns, brain.Poisson(cns.ids, 10_000), 12, model="shiu", parameters={"synapse_mv": 0.05})
    assert run.n_spikes == 3000 * 60


def test_a_reset_over_threshold_fires_on_every_step(fast):
    run = agrees(
        fast,
        circuit([1] * 70),
        brain.Events(range(70), [0] * 70),
        12,
        model="shiu",
        parameters={"reset_mv": -40},
    )
    assert run.n_spikes == 70 * 119


@pytest.mark.parametrize(
    ("named", "gap"), [([], 23), ([brain.Silence([1])], 23), ([brain.Poisson([1], 0)], 2)]
)
def test_only_a_cell_named_in_a_stimulus_loses_its_refractory_period(device, named, gap):
    """Once free, the target needs one step to take input and one to cross threshold."""
    cns = circuit([1, 1, 1], [(0, 1, 9000), (2, 1, 9000)])
    both = [brain.Events([0] * 100, range(0, 200, 2)), brain.Events([2] * 100, range(1, 200, 2))]
    run = brain.simulate(cns, both + named, 20, model="shiu", device=device)
    assert set(np.diff(steps_of(run, 1))) == {gap}


def test_input_to_a_refractory_cell_is_lost(device):
    cns = circuit([1, 1], [(0, 1, 9000)])
    run = brain.simulate(
        cns, brain.Events([0, 0], [0, 10]), 50, model="shiu", final_state=True, device=device
    )
    assert steps_of(run, 1) == [20]
    assert run.final_state.v_mv.tolist() == [-52, -52]


def test_a_weak_kick_fires_only_in_company(device):
    events, parameters = brain.Events([0, 1, 1], [0, 0, 5]), {"kick_synapses": 20}
    run = brain.simulate(circuit([1, 1]), events, 5, model="shiu", parameters=parameters, device=device)
    assert (steps_of(run, 0), steps_of(run, 1)) == ([], [6])


@pytest.mark.parametrize("refractory_ms", [0, 0.1, 1.7, 1.8, 1.9])
@pytest.mark.slow
def test_a_refractory_period_of_about_a_window(fast, refractory_ms):
    cns = random_circuit(2, 700, heaviest=3000)
    parameters = {"refractory_ms": refractory_ms, "reset_mv": -40}
    run = agrees(fast, cns, brain.Poisson(cns.ids[:6], 300), 30, model="shiu", parameters=parameters)
    others = run.spikes[~run.spikes.id.isin(cns.ids[:6])]
    assert others.groupby("id").step.diff().min() == max(1, round(refractory_ms * 10))


def test_a_run_that_reaches_the_flush(fast):
    cns = circuit([1, 1, 1, 1], [(0, 1, 3), (3, 2, 3)])
    flushed, not_yet = agrees(fast, cns, brain.Events([0, 3], [0, 800]), 300, model="shiu").final_state.g_mv[
        [1, 2]
    ]
    assert flushed == 0 < not_yet < 1e-18


@pytest.mark.slow
def test_skipping_and_batches(fast):
    cns = random_circuit(4, 12_000, degree=6, heaviest=110)
    run = agrees(fast, cns, brain.Poisson(cns.ids[:12], 80), 120, model="shiu", trials=4)
    assert 100 < run.n_active < run.kept_cells < cns.n_neurons


def test_the_decays_ignore_the_callers_decimal_context():
    with decimal.localcontext(
        decimal.Context(3, decimal.ROUND_DOWN, traps=[decimal.Inexact, decimal.FloatOperation])
    ):
        a, _, b = brain.Parameters().exact_step
    assert (a, b) == pytest.approx((math.exp(-0.005), math.exp(-0.02)), rel=3e-16, abs=0)
    assert brain.Parameters(tau_membrane_ms=1e-9).exact_step[0] == 0


@pytest.mark.slow
def test_a_saved_run_replays(tmp_path):
    cns = random_circuit(3, 300, heaviest=200)
    options = {
        "model": "shiu",
        "parameters": {"kick_synapses": 22},
        "traces": cns.ids[:3],
        "final_state": True,
    }
    run = brain.simulate(cns, brain.Poisson(cns.ids[:9], 400), 40, **options, device="cpu")
    assert run.n_spikes
    assert brain.replay(run.save(tmp_path / "run"), device="reference").identical
