"""Busy trials whose wiring stays on chip. Each case runs on a GPU, and on an emulated one."""

import contextlib
import sys

import pytest
from support import emulation
from support.circuits import assert_same, random_circuit

from bitforbit import brain
from bitforbit.brain.experiments.batched_silencing import tally


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def swept(request, monkeypatch):
    """Makes small, short runs sweep, and gives for each launch its lists and the windows that it took."""
    with emulation.gpu(multiprocessors=3) if request.param == "emulated" else contextlib.nullcontext():
        from bitforbit.brain.engine.cuda import backend as cuda

        launches, launch = [], cuda.Cuda._launch

        def noted(engine, layout, wiring, state, before, span, *others):
            if (done := launch(engine, layout, wiring, state, before, span, *others)) is not None:
                launches.append((layout, span.windows, engine._gpu.download(done).tolist()))
            return done

        monkeypatch.setattr(cuda.Cuda, "_launch", noted)
        monkeypatch.setattr(cuda, "MAX_BLOCK_CELLS", 0)
        monkeypatch.setattr("bitforbit.brain.engine.cuda.resident_edges.MIN_WINDOWS", 1)
        monkeypatch.setattr("bitforbit.brain.engine.scheduler.FIRST_STEPS", 54)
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
def test_sweeps_give_the_references_bits(swept, options):
    cns = random_circuit(3, 333, degree=20, heaviest=100)
    stimuli = [
        brain.Poisson(cns.ids[:9], 300),
        brain.Silence(cns.ids[2:40], start_ms=9.1, stop_ms=14),
        brain.Events(cns.ids[[10, 50, 90]], [200, 201, 230]),  # strays
    ]
    assert equals_reference(cns, stimuli, 35.3, **options).n_active > 15
    assert max(min(done) for *_, done in swept) > 2


@pytest.mark.parametrize("trials", [1, 3])
@pytest.mark.parametrize(("newcomers", "spare"), [(300, 512), (9, 0)], ids=["a full header", "many strays"])
def test_a_launch_that_strays_end_loses_nothing(swept, monkeypatch, trials, newcomers, spare):
    monkeypatch.setattr("bitforbit.brain.engine.cuda.resident_edges.SPARE_STRAYS", spare)
    cns = random_circuit(4, 400, heaviest=20)
    stimuli = [brain.Poisson(cns.ids[:9], 400), brain.Poisson(cns.ids[9:][:newcomers], 5000, start_ms=7)]
    equals_reference(cns, stimuli, 30, trials=trials)
    assert any(min(done) < windows for _, windows, done in swept)


def test_a_list_that_is_too_long_for_the_chip_streams(swept, monkeypatch):
    gpu = sys.modules["bitforbit.core.cuda"].gpu(0)
    monkeypatch.setattr(gpu, "multiprocessors", 3)
    monkeypatch.setattr(gpu, "shared_bytes", 48 << 10)
    monkeypatch.setattr(gpu, "_modules", {})
    cns = random_circuit(5, 300, degree=170, heaviest=9)
    equals_reference(cns, brain.Poisson(cns.ids, 1000), 12)
    assert swept[0][0].held < swept[0][0].entries.shape[1]


def test_edges_too_heavy_to_split_are_left_to_the_tiles(swept):
    cns = random_circuit(9, 200, heaviest=2**26)
    assert equals_reference(cns, brain.Poisson(cns.ids[:9], 400), 12).n_active > 20
    assert not swept


def test_silencings_sweep_with_the_events_of_their_own_trials(swept):
    cns = random_circuit(3, 200, degree=20, heaviest=200)
    arguments = cns, brain.Poisson(cns.ids[:9], 400), 12, [cns.ids[:2], cns.ids[4:5]], [cns.ids[::2]]
    ours, expected = (tally(*arguments, trials=2, device=each) for each in ("cuda", "reference"))
    assert ours.counts.tolist() == expected.counts.tolist()
    assert any(len(done) > 1 for *_, done in swept)
