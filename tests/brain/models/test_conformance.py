"""Every model gives the reference's bits on every device, with and without skipping, whole or in calls."""

import contextlib
import functools

import numpy as np
import pandas as pd
import pytest
from support import emulation
from support.circuits import agrees, assert_same, random_circuit, skipping_many
from support.neuron_models import MODELS, SKIPPING

from bitforbit import brain
from bitforbit.brain.experiments.batched_silencing import tally_of

EMULATED = "depressing", "adex"  # Between them they use every row of a state. Each takes long to compile.


def cases():
    for name in MODELS:
        yield pytest.param(name, "cpu", marks=pytest.mark.slow)
        yield pytest.param(name, "cuda", marks=pytest.mark.gpu)
    yield from (pytest.param(name, "emulated", marks=pytest.mark.slow) for name in EMULATED)


@contextlib.contextmanager
def opened(device):
    with emulation.gpu(multiprocessors=3) if device == "emulated" else contextlib.nullcontext():
        yield device.replace("emulated", "cuda")


def stimuli_for(cns):
    ids, waveform = cns.ids, 60 * np.sin(np.arange(150)[:, None] / [7, 11])
    return [
        brain.Poisson(ids[:4], 900, pulse_ms=6, period_ms=9.1),
        brain.Events(ids[[4, 4, 4, 5]], [3, 4, 30, 17]),
        brain.Current(ids[[3, 6, 7]], [40, 60, -15], 2.3, 31),
        brain.Current(ids[[7, 40]], waveform, 5, bin_ms=0.2),
        brain.Current(ids[[8]], 150, 1, pulse_ms=3.3, period_ms=10),
        brain.Silence(ids[[1, 6]], 12, 20),
    ]


@pytest.mark.parametrize(("name", "device"), list(cases()))
def test_runs_equal_the_reference(name, device):
    cns = random_circuit(3, 500, degree=6, heaviest=200)
    model = MODELS[name](cns)
    variables = brain.Request.checked((), 1, model).state_columns[::-1]
    options = {
        "model": model,
        "trials": 2,
        "seed": 2**40 + 3,
        "traces": cns.ids[2:90:5],
        "trace_variables": variables,
    }
    with opened(device) as device:
        run = agrees(device, cns, stimuli_for(cns), 40.3, **options)
    assert run.n_active > 25
    assert (run.kept_cells < cns.n_neurons) == (name in SKIPPING)


@pytest.mark.parametrize(("name", "device"), list(cases()))
def test_closed_loops_and_checkpoints_equal_the_reference(name, device, tune, tmp_path):
    tune(loop_max_simulated_share=1, loop_log_room=4, loop_unsplit_cells=256, loop_cells_per_multiprocessor=0)
    cns, rng = random_circuit(4, 600, degree=6, heaviest=200), np.random.default_rng(0)
    model, inputs, injected, probed = (
        MODELS[name](cns),
        cns.ids[[2, 0]],
        cns.ids[[5, 1, 3]],
        cns.ids[[400, 5]],
    )
    lengths = [1, 7, 18, 40, 3, 100, 23, 61, 50]
    hz, mv = rng.uniform(0, 900, (len(lengths), 2)), rng.uniform(-20, 120, (len(lengths), 3))
    stimuli = [
        brain.Poisson(inputs, np.repeat(hz, lengths, axis=0), bin_ms=0.1),
        brain.Current(injected, np.repeat(mv, lengths, axis=0), bin_ms=0.1),
    ]
    expected = brain.simulate(
        cns,
        stimuli,
        sum(lengths) / 10,
        model=model,
        trials=2,
        traces=probed,
        final_state=True,
        device="reference",
    )
    spikes, traces = (
        expected.spikes.query("trial == 1"),
        expected.traces.query("trial == 1").set_index(["step", "id"]),
    )
    assert spikes["id"].nunique() > 10

    with opened(device) as device:
        loop = brain.Simulation(
            cns, inputs, cns.ids, injected=injected, probed=probed, model=model, trial=1, device=device
        )
        for call, steps in enumerate(lengths):
            if call == 7:
                folder = loop.checkpoint().save(tmp_path / "checkpoint")
                own = type(model) if loop.model not in ("malecns", "shiu", "lif") else None
                loop = brain.Simulation.resume(cns, folder, model=own, device=device)
            counts = loop.step(steps, hz[call], mv=mv[call])
            fired = spikes["id"][spikes["step"].between(loop.now - steps, loop.now - 1)]
            assert np.repeat(cns.ids, counts).tolist() == sorted(fired)
            assert loop.voltages.tolist() == traces.loc[loop.now - 1].loc[probed].iloc[:, -1].tolist()
        state = expected.final_state.query("trial == 1").drop(columns="trial").reset_index(drop=True)
        pd.testing.assert_frame_equal(loop.state(), state, check_exact=True)
        assert (loop.kept_cells < cns.n_neurons) == (name in SKIPPING)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["depressing", "living"])
def test_batched_silencings_and_ignition_equal_the_reference(fast, name):
    cns = random_circuit(3, 200, degree=10, heaviest=500, excitatory=0.8)
    request = brain.Request.checked(stimuli_for(cns), 20, MODELS[name](cns), trials=2)
    silencings = [cns.ids[:0], cns.ids[[0]], cns.ids[2:9], cns.ids[-1:]]
    tally = functools.partial(
        tally_of, cns, request, silencings, [cns.ids[9:]], test_ignition=True, after_ms=16
    )
    got, expected = tally(device=fast), tally(device="reference")
    assert len(np.unique(expected.counts)) > 3
    for field in "counts", "active", "late_spikes":
        np.testing.assert_array_equal(getattr(got, field), getattr(expected, field))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["depressing", "living", "facilitating"])
@pytest.mark.parametrize(("cells", "trials"), [(60_000, 1), (3000, 1), (700, 300)])
def test_large_runs_on_a_gpu_equal_the_cpu(name, cells, trials):
    cns = random_circuit(5, cells, heaviest=150)
    model, stimuli = MODELS[name](cns), [brain.Current(cns.ids[:60], 40)]
    for more in [], [brain.Poisson(cns.ids[::30], 200)]:
        run = functools.partial(
            brain.simulate, cns, stimuli + more, 150, model=model, trials=trials, final_state=True
        )
        expected = run(device="cpu")
        assert expected.n_active > 100
        assert_same(run(device="cuda"), expected)
        with skipping_many():
            assert_same(run(device="cuda"), expected)
