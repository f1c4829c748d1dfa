"""What stimuli mean, checked against the written model and not against the reference."""

import numpy as np
import pytest
from support.circuits import circuit

from bitforbit import brain
from bitforbit.core import rng

NO_REFRACTORY = {"refractory_ms": 0}


def steps_of(run, cell):
    return run.spikes.step[run.spikes.id == cell].tolist()


def test_an_event_falls_where_its_random_word_is_under_the_limit(device):
    cell, seed, trial = 2**40 + 3, 2**33 + 9, 1
    cns = brain.Connectome.from_frames({"id": [cell], "sign": [1]})
    run = brain.simulate(
        cns, brain.Poisson([cell], 700), 40, trials=2, seed=seed, parameters=NO_REFRACTORY, device=device
    )
    words = np.stack(rng.philox((3, 256, np.arange(100), trial), (9, 2)), axis=1).ravel()
    assert (
        run.spikes.step[run.spikes.trial == trial].tolist() == np.flatnonzero(words < 0.07 * 2**32).tolist()
    )


def test_rates_by_cell_and_over_time(fast):
    hz = np.array([[0, 2000, 500], [1000, 0, 500]])
    stimulus = brain.Poisson([2, 0, 1], hz, start_ms=100, bin_ms=200)
    spikes = brain.simulate(
        circuit([1] * 3), stimulus, 600, trials=20, parameters=NO_REFRACTORY, device=fast
    ).spikes
    assert (spikes.step.min(), spikes.step.max()) == (pytest.approx(1005, abs=5), pytest.approx(4995, abs=5))
    found = np.histogram2d(spikes.step, spikes.id, [[1000, 3000, 5000], [0, 1, 2, 3]])[0][:, [2, 0, 1]]
    expected = hz * 0.2 * 20
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected)).all()


def test_rates_add_and_cells_do_not_share_draws(device):
    def cell_1(*stimuli):
        return steps_of(brain.simulate(circuit([1] * 3), stimuli, 50, device=device), 1)

    alone = cell_1(brain.Poisson([1], 300))
    assert len(alone) > 3
    assert cell_1(brain.Poisson([1], 100), brain.Poisson([0, 1, 2], 200)) == alone
    assert cell_1(brain.Poisson([1, 1, 1], 100)) == alone


def test_events_count_once_and_a_refractory_cell_loses_them(device):
    run = brain.simulate(circuit([1]), brain.Events([0] * 5, [5, 5, 27, 28, 999]), 10, device=device)
    assert steps_of(run, 0) == [5, 28]
    assert run.spikes.time_ms.tolist() == [0.5, 2.8]


def test_silence_goes_by_the_step_on_which_a_spike_is_emitted(device):
    cns, parameters = circuit([1, 1], [(0, 1, 10**4)]), {"tau_synapse_ms": 0.1, **NO_REFRACTORY}
    stimuli = [brain.Events([0] * 4, [9, 10, 19, 20]), brain.Silence([0], 1, 1.5), brain.Silence([0], 1.2, 2)]
    run = brain.simulate(cns, stimuli, 10, parameters=parameters, device=device)
    assert (steps_of(run, 0), steps_of(run, 1)) == ([9, 10, 19, 20], [27, 38])
    assert steps_of(brain.simulate(cns, stimuli[0], 10, silence=[0], device=device), 1) == []


def test_a_stimulus_keeps_its_own_copy_of_the_arrays():
    ids = np.array([0])
    events = brain.Events(ids, [3])
    ids[0] = 1
    assert brain.simulate(circuit([1, 1]), events, 1, device="cpu").spikes.id.tolist() == [0]
