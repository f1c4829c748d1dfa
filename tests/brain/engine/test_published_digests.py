"""Answers that were worked out by other code than ours."""

import hashlib

import numpy as np
import pytest

from bitforbit import brain
from bitforbit.brain import golden


@pytest.fixture(scope="module")
def labelled(shared):
    return brain.load(shared / "brain" / "flywire-783-partial", transmitters="labelled")


def every_20_ms(cns, selection, device):
    ids, steps = cns.select(selection), np.arange(0, 2000, 200)
    events = brain.Events(np.repeat(ids, steps.size), np.tile(steps, ids.size))
    run = brain.simulate(cns, [events], duration_ms=200, model="malecns", device=device, final_state=True)
    state = run.final_state.v_mv.to_numpy("<f4").tobytes() + run.final_state.g_mv.to_numpy("<f4").tobytes()
    assert run.digests["state"] == hashlib.sha256(state).hexdigest()
    return run.n_spikes, run.n_active, run.digest, run.digests["state"]


@pytest.mark.slow
def test_auditory_events_on_the_synthetic_benchmark_graph(standin, device):
    assert every_20_ms(standin, "subclass=auditory", device) == (
        334_240,
        18_461,
        "9532d386778a7df190d7be35320d1df1c75d94bedb389721f6e0cf9aeb63efb6",
        "6d3ceb5945509a2c1603495025bc37f29af6bd878ebc7a763967b5570d10febd",
    )


@pytest.mark.slow
def test_olfactory_events_on_flywire(labelled, device):
    assert every_20_ms(labelled, "class=olfactory", device) == (
        64_510,
        5_541,
        "56cdecb96175c85c81bb629ef522bf21f1aad4d24bbfe0d2a4aada5fb3196ff4",
        "63b2b34c4468683675ed2aaeef8334fb34c6273cce09b6ab2015465d3d645ec7",
    )


@pytest.mark.slow
def test_poisson_input_on_flywire(labelled, device):
    taste = brain.Poisson(labelled.select("class=gustatory"), hz=100)
    run = brain.simulate(labelled, [taste], 100, model="malecns", trials=2, seed=2**32 + 5, device=device)
    assert len(run.spikes) == 16_680
    assert run.digest == "44391d7ad89ff023385ed6a2fb42b438350be01d92864f5a9c2fa4c80297ee4c"
    assert (
        run.digest
        == hashlib.sha256(run.spikes[["trial", "step", "id"]].to_numpy("<i8").tobytes()).hexdigest()
    )


@pytest.mark.slow
def test_flywire_gets_shius_model_by_default(labelled, device):
    taste = brain.Poisson(labelled.select("class=gustatory"), hz=100)
    run = brain.simulate(labelled, [taste], 100, trials=2, seed=2**32 + 5, device=device)
    assert run.summary()["model"] == brain.Simulation(labelled, device="cpu").model == "shiu"
    assert run.n_spikes == 12_158
    assert run.digest == "0a7ec70022032662a73733cdc85dec804148c8f6e72203f83d68a82550a4e627"


def test_the_golden_digests(device):
    assert list(golden.check(device).values()) == [True] * 5


@pytest.mark.parametrize("flushed", ["v", "traces"])
def test_the_golden_digests_notice_flushed_subnormals(monkeypatch, flushed):
    def flushing(*arguments, **options):
        run = brain.simulate(*arguments, **options)
        for batch in run._batches:
            values = batch.traces if flushed == "traces" else batch.final_state
            values[np.abs(values) < np.finfo(np.float32).tiny] *= 0
        return run

    monkeypatch.setattr(golden, "simulate", flushing)
    assert [name for name, right in golden.check("cpu").items() if not right] == ["subnormal voltages"]
