"""Carrying a trial on from its last state counts the late spikes that one longer run has."""

import contextlib
import pickle

import numpy as np
import pytest
from support.circuits import also_emulated, assert_same, circuit, cuda_paths, random_circuit

from bitforbit import brain
from bitforbit.brain._simulate import run_request
from bitforbit.brain.engine.cpu.backend import Cpu
from bitforbit.brain.experiments.batched_silencing import spikes_by_cell, tally_of

LOOP = [(0, 1, 400), (1, 2, 900), (2, 1, 900)]  # Cell 0 lights two cells that keep each other firing.


def test_a_loop_ignites_and_a_chain_does_not(device):
    for edges, expected in (LOOP, True), (LOOP[:2], False):
        run = brain.simulate(circuit([1] * 9, edges), brain.Events([0], [95]), 10, trials=2, device=device)
        assert run.ignited.dtype == bool
        assert run.ignited.tolist() == [expected] * 2
        assert run.summary()["ignited_trials"] == 2 * expected
        assert pickle.loads(pickle.dumps(run)).ignited.tolist() == [expected] * 2


def test_a_cell_that_is_silenced_at_the_end_stays_so(device):
    def ignited(**times):
        stimuli = [brain.Events([0], [95]), brain.Silence([2], **times)]
        return brain.simulate(circuit([1] * 9, LOOP), stimuli, 10, device=device, test_ignition=True).ignited[
            0
        ]

    assert (ignited(), ignited(stop_ms=10), ignited(stop_ms=9.9)) == (False, False, True)


@also_emulated(pytest.mark.slow)
@pytest.mark.parametrize("model", ["malecns", "shiu"])
def test_a_pause_is_not_taken_for_the_end(fast, model):
    """With slow time constants, cell 1 takes over 30 ms to reach threshold. Then it lights a loop."""
    cns = circuit([1] * 9, [(0, 1, 100), (1, 2, 9000), (2, 1, 9000)])
    stimuli, parameters = brain.Events([0], [0]), {"tau_membrane_ms": 100, "tau_synapse_ms": 100}
    options = {"model": model, "parameters": parameters, "test_ignition": True}
    assert brain.simulate(cns, stimuli, 30, device=fast, **options).n_active == 1
    run = brain.simulate(cns, stimuli, 1, device=fast, **options)
    expected = brain.simulate(cns, stimuli, 1, device="reference", **options)
    assert run.late_spikes.tolist() == expected.late_spikes.tolist() != [0]


def random_request(seed, model):
    rng = np.random.default_rng(seed)
    cns = random_circuit(seed, int(rng.choice([70, 400])), 8, rng.choice([150, 400, 900]), 0.75)
    duration_ms = int(rng.choice([3, 36, 55, 301, 420])) / 10
    stimuli = [
        brain.Poisson(cns.ids[:5], 300, stop_ms=rng.choice([0.2, 12, 500])),
        brain.Silence(cns.ids[5:12], stop_ms=rng.choice([0.2, 500])),
    ]
    parameters = {"delay_ms": [1.8, 1.8, 3.5][seed % 3], "reset_mv": rng.choice([-52, -52, -60, -44])}
    request = brain.Request.checked(
        stimuli, duration_ms, model, parameters, int(rng.choice([1, 3])), seed,
        traces=cns.ids[-2:], final_state=True, all_cells=seed % 5 == 4,
    )  # fmt: skip
    return cns, request, int(rng.choice([9, 250, 610])) / 10


def late_spikes_of_one_long_run(cns, request, after_ms):
    poisson, silence = request.stimuli
    window = request.ignition_window(after_ms)
    stimuli = [
        brain.Poisson(poisson.ids, poisson.hz, stop_ms=min(poisson.stop_ms, request.duration_ms)),
        silence,
    ]
    spikes = brain.simulate(
        cns, stimuli, window.stop / 10,
        model=request.model, parameters=request.parameters, trials=request.trials, seed=request.seed,
        device="cpu",
    ).spikes  # fmt: skip
    return np.bincount(spikes.trial[spikes.step >= window.start], minlength=request.trials).tolist()


@pytest.mark.parametrize("model", ["malecns", pytest.param("shiu", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_random_requests_keep_their_bits_and_count_what_a_long_run_does(device, model):
    outcomes = set()
    for seed in range(30 if device != "reference" else 12):
        cns, request, after_ms = random_request(seed, model)
        run = run_request(cns, request, device=device, test_ignition=True, after_ms=after_ms)
        assert_same(run, run_request(cns, request, device="cpu"))
        assert run.late_spikes.tolist() == late_spikes_of_one_long_run(cns, request, after_ms), seed
        outcomes |= set(run.ignited.tolist())
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "fast",
    [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
@pytest.mark.parametrize("model", ["malecns", "shiu"])
@pytest.mark.parametrize("seed", range(9))
def test_every_cuda_kernel_carries_on_as_the_cpu_does(fast, model, seed):
    cns, request, after_ms = random_request(seed, model)
    options = {"test_ignition": True, "after_ms": min(after_ms, 25)}
    expected = run_request(cns, request, device="cpu", **options)
    for path in contextlib.nullcontext(), *cuda_paths():
        with path:
            run = run_request(cns, request, device=fast, **options)
        assert_same(run, expected)
        assert run.late_spikes.tolist() == expected.late_spikes.tolist()


@pytest.mark.slow
@also_emulated()
def test_batched_silencings_count_the_references_late_spikes(fast):
    cns = random_circuit(1, 100, 6, 260, 0.75)
    request = brain.Request.checked(brain.Poisson(cns.ids[:3], 200), 12.1, "malecns", trials=3)
    silencings = [[], cns.ids[:3], cns.ids[3::2], *cns.ids[3:6, None]]
    found, expected = (
        tally_of(cns, request, silencings, test_ignition=True, after_ms=30, device=device)
        for device in (fast, "reference")
    )
    assert found.late_spikes.tolist() == expected.late_spikes.tolist()
    assert found.spikes.tolist() == expected.spikes.tolist()
    assert 0 < found.ignited.sum() < found.ignited.size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transmitters", "model", "gain", "ignites"),
    [
        ("labelled", "malecns", 1, True),
        ("labelled", "shiu", 2.15, True),
        ("best", "shiu", 2.15, True),
        ("best", "shiu", 1, False),
    ],
)
def test_sugar_on_flywire(fast, shared, transmitters, model, gain, ignites):
    flywire = brain.load(shared / "brain" / "flywire-783-partial", transmitters=transmitters)
    sugar = brain.Poisson(flywire.select("subclass=sugar/water"), 100)
    options = {"model": model, "parameters": {"synapse_mv": 0.275 * gain}, "trials": 3, "record": "counts"}
    run = brain.simulate(flywire, sugar, device=fast, test_ignition=True, **options)
    assert run.ignited.any() == ignites


@pytest.mark.slow
def test_a_silenced_cell_may_first_fire_after_the_trial(device):
    cns = circuit([1] * 9, LOOP)
    request = brain.Request.checked(brain.Events([0], [95]), 10, "malecns", trials=2)
    found = tally_of(cns, request, [[], [2], [5], [0]], test_ignition=True, device=device)
    assert found.ignited.tolist() == [[True] * 2, [False] * 2, [True] * 2, [False] * 2]
    assert found.spikes.tolist() == [[1, 1]] * 4
    assert spikes_by_cell(cns, request, device).tolist() == [2] + [0] * 8


def test_a_trial_that_has_died_out_is_not_carried_further(monkeypatch):
    stops, advance = [], Cpu.advance

    def noting(engine, projection, state, before, span, *others):
        stops.append(span.stop)
        return advance(engine, projection, state, before, span, *others)

    monkeypatch.setattr(Cpu, "advance", noting)
    cns = circuit([1] * 9, LOOP[:1])
    assert not brain.simulate(cns, brain.Poisson([0], 200), 100, device="cpu", test_ignition=True).ignited[0]
    assert 1000 < max(stops) < 1400
