"""Busy trials whose edges stay in shared memory. Each case runs on a GPU, and on an emulated one."""

import contextlib
import sys

import pytest
from support import emulation
from support.circuits import assert_same, random_circuit

from bitforbit import brain
from bitforbit.brain.experiments.batched_silencing import tally_of


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.slow), pytest.param("real", marks=pytest.mark.gpu)]
)
def resident_launches(request, monkeypatch, tune):
    """Makes small, short runs use `step_resident`, and gives each launch's lists and windows."""
    with emulation.gpu(multiprocessors=3) if request.param == "emulated" else contextlib.nullcontext():
        from bitforbit.brain.engine.cuda import backend as cuda

        launches, launch = [], cuda.Cuda._launch

        def noted(engine, layout, projection, state, before, span, *others):
            if (done := launch(engine, layout, projection, state, before, span, *others)) is not None:
                launches.append((layout, span.windows, engine._gpu.download(done).tolist()))
            return done

        monkeypatch.setattr(cuda.Cuda, "_launch", noted)
        tune(
            max_sparse_cells=0,
            max_quiet_spikes=0,
            min_team_trials=10**9,
            min_resident_windows=1,
            first_chunk_steps=54,
        )
        yield launches


def equals_reference(cns, stimuli, duration_ms, **options):
    options |= {"final_state": True, "all_cells": True}
    run = brain.simulate(cns, stimuli, duration_ms, device="cuda", **options)
    assert_same(run, brain.simulate(cns, stimuli, duration_ms, device="reference", **options))
    return run


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "shiu"}, {"parameters": {"refractory_ms": 0.3}, "trials": 3}],
    ids=["malecns", "shiu", "many spikes a window"],
)
def test_resident_edges_give_the_references_bits(resident_launches, options):
    cns = random_circuit(3, 333, degree=20, heaviest=100)
    stimuli = [
        brain.Poisson(cns.ids[:9], 300),
        brain.Silence(cns.ids[2:40], start_ms=9.1, stop_ms=14),
        brain.Events(cns.ids[[10, 50, 90]], [200, 201, 230]),  # overflow spikes
    ]
    assert equals_reference(cns, stimuli, 35.3, **options).n_active > 15
    assert max(min(done) for *_, done in resident_launches) > 2


@pytest.mark.parametrize("trials", [1, 3])
@pytest.mark.parametrize(
    ("late_cells", "spare"), [(300, 512), (9, 0)], ids=["a full header", "many overflow spikes"]
)
def test_a_launch_that_overflow_spikes_end_loses_nothing(resident_launches, tune, trials, late_cells, spare):
    tune(overflow_budget=spare)
    cns = random_circuit(4, 400, heaviest=20)
    stimuli = [brain.Poisson(cns.ids[:9], 400), brain.Poisson(cns.ids[9:][:late_cells], 5000, start_ms=7)]
    equals_reference(cns, stimuli, 30, trials=trials)
    assert any(min(done) < windows for _, windows, done in resident_launches)


def test_a_list_that_is_too_long_for_the_chip_streams(resident_launches, monkeypatch):
    gpu = sys.modules["bitforbit.core.cuda"].gpu(0)
    monkeypatch.setattr(gpu, "multiprocessors", 3)
    monkeypatch.setattr(gpu, "shared_bytes", 48 << 10)
    monkeypatch.setattr(gpu, "_modules", {})
    cns = random_circuit(5, 300, degree=170, heaviest=9)
    equals_reference(cns, brain.Poisson(cns.ids, 1000), 12)
    assert resident_launches[0][0].on_chip_vectors < resident_launches[0][0].entries.shape[1]


def test_edges_too_heavy_to_split_are_left_to_step_dense(resident_launches):
    cns = random_circuit(9, 200, heaviest=2**26)
    assert equals_reference(cns, brain.Poisson(cns.ids[:9], 400), 12).n_active > 20
    assert not resident_launches


def test_silencings_get_the_events_of_their_own_trials(resident_launches):
    cns = random_circuit(3, 200, degree=20, heaviest=200)
    request = brain.Request.checked(brain.Poisson(cns.ids[:9], 400), 12, "malecns", trials=2)
    arguments = cns, request, [cns.ids[:2], cns.ids[4:5]], [cns.ids[::2]]
    ours, expected = (tally_of(*arguments, device=each) for each in ("cuda", "reference"))
    assert ours.counts.tolist() == expected.counts.tolist()
    assert any(len(done) > 1 for *_, done in resident_launches)


@pytest.mark.parametrize("delay_ms", [1.8, 3.6])
def test_step_dense_goes_on_across_launches_with_new_events(resident_launches, tune, delay_ms):
    tune(min_resident_windows=10**9, input_bytes=1, event_threads=30, first_chunk_steps=400)
    cns = random_circuit(3, 333, degree=20, heaviest=100)
    options = {"parameters": {"delay_ms": delay_ms}, "trials": 3}
    stimuli = [
        brain.Poisson(cns.ids[:30], 900, pulse_ms=2.1, period_ms=3.3),
        brain.Events(cns.ids[[5, 90]], [55, 252]),
    ]
    assert equals_reference(cns, stimuli, 25.3, **options).n_active > 40
