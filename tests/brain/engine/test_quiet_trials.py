"""Single trials in which resting cells sleep. Each case runs on a GPU, and on an emulated one."""

import contextlib

import pytest
from support import emulation
from support.circuits import assert_same, circuit, random_circuit

from bitforbit import brain


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.slow), pytest.param("real", marks=pytest.mark.gpu)]
)
def quiet_spans(request, monkeypatch, tune):
    """Makes small runs use `step_quiet`, and gives the steps of each launch."""
    with emulation.gpu(multiprocessors=3) if request.param == "emulated" else contextlib.nullcontext():
        from bitforbit.brain.engine.cuda.backend import Cuda

        spans, advance = [], Cuda._advance_quiet

        def noted(*arguments):
            state, chunk = advance(*arguments)
            spans.append((chunk.span.start, chunk.span.stop))
            return state, chunk

        monkeypatch.setattr(Cuda, "_advance_quiet", noted)
        tune(max_sparse_cells=0, quiet_blocks_in_part=2, warm_up_chunk_steps=36)
        yield spans


def equals_reference(cns, stimuli, duration_ms, **options):
    options |= {"final_state": True}
    run = brain.simulate(cns, stimuli, duration_ms, device="cuda", **options)
    assert_same(run, brain.simulate(cns, stimuli, duration_ms, device="reference", **options))
    return run


@pytest.mark.parametrize("model", ["malecns", "shiu"])
def test_one_launch_gives_the_references_bits(quiet_spans, model):
    cns = random_circuit(3, 1500, degree=6, heaviest=150)
    stimuli = [
        brain.Poisson(cns.ids[:9], 900),
        brain.Silence(cns.ids[2:40], start_ms=9.1, stop_ms=14),
        brain.Events(cns.ids[[10, 500, 900]], [200, 201, 230]),
    ]
    assert equals_reference(cns, stimuli, 35.3, model=model, traces=cns.ids[::400]).n_active > 15
    assert quiet_spans == [(0, 353)]


def test_cells_that_drift_from_their_start_do_not_sleep(quiet_spans, tune):
    """After a spike a cell is below rest, and climbs back with no input, across launches."""
    tune(max_launch_windows=3)
    parameters = {"reset_mv": -60, "refractory_ms": 6}
    cns = circuit([1] * 100, [(0, 99, 2000), (99, 50, 30)])
    assert equals_reference(cns, brain.Events([0], [2]), 30, parameters=parameters).n_active == 2
    assert len(quiet_spans) == 6


def test_a_burst_hands_over_and_back_without_loss(quiet_spans, tune):
    tune(max_quiet_spikes=40)
    cns = random_circuit(4, 400, heaviest=20)
    stimuli = [brain.Poisson(cns.ids[:9], 400), brain.Events(cns.ids[:300], [75] * 300)]
    equals_reference(cns, stimuli, 60, all_cells=True)
    assert quiet_spans[0] == (0, 90)
    assert 90 < quiet_spans[-1][0] < quiet_spans[-1][1] == 600


def test_a_full_log_ends_the_launch(quiet_spans, tune):
    tune(log_records=20)
    cns = random_circuit(4, 400, heaviest=60)
    equals_reference(cns, brain.Poisson(cns.ids[:30], 400), 20)
    assert len(quiet_spans) > 3
