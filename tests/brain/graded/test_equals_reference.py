"""Every device gives the reference's bits when some cells are graded."""

import numpy as np
import pytest
from support import neuron_models
from support.circuits import also_emulated, assert_same
from support.lobes import every_stimulus, graded_in, seeing_circuit

from bitforbit import Error, brain
from bitforbit.core import rng

pytestmark = pytest.mark.slow  # Each compiles a kernel.


@pytest.fixture(autouse=True)
def small_pieces(tune, fast):
    """Several threads, blocks, tiles and calls, and a log that fills up."""
    tune(graded_work_for_a_thread=1, graded_work_for_a_block=1000, graded_tile=96, graded_steps_in_call=3)
    tune(graded_log_room=40, graded_block_threads=64)


def agrees(device, cns, stimuli, duration_ms, **options):
    options = {"final_state": True, "test_ignition": False, **options}
    expected = brain.simulate(cns, stimuli, duration_ms, device="reference", **options)
    run = brain.simulate(cns, stimuli, duration_ms, device=device, threads=3, **options)
    assert_same(run, expected)
    return run, expected


@also_emulated()
@pytest.mark.parametrize("model", ["malecns", "shiu", "depressing"])
def test_every_stimulus_and_kind_of_model(fast, model):
    cns = seeing_circuit(0)
    run, _ = agrees(
        fast, cns, every_stimulus(cns), 41.3, model=neuron_models.MODELS[model](cns), graded=graded_in(cns),
        trials=2, seed=5, traces=cns.ids[::9], trace_variables=["g", "v"],
    )  # fmt: skip
    undriven = np.setdiff1d(cns.select("type=DN")[15:], cns.ids[::7])
    assert run.spikes["id"].isin(undriven).sum() > 20
    assert not run.spikes["id"].isin(cns.select("type!=DN")).any()


@also_emulated()
@pytest.mark.parametrize("step_ms", [0.1, 0.7, 1.8, 10])
def test_any_graded_step(fast, step_ms):
    cns = seeing_circuit(1)
    graded = graded_in(cns, step_ms=step_ms, settle_ms=2 * step_ms)
    run, _ = agrees(fast, cns, every_stimulus(cns), 20, graded=graded, traces=cns.select("type=T4a"))
    assert run.traces["step"].nunique() == int(20 / step_ms + 1e-9)


@also_emulated()
def test_without_spiking_cells_and_until_settled(fast):
    cns = seeing_circuit(2, 100, share=1)
    agrees(fast, cns, brain.Light.edge(30, 900), 30, graded=graded_in(cns, settle_ms=None, step_ms=10))


@also_emulated()
def test_the_test_for_ignition(fast):
    cns = seeing_circuit(3, 150)
    graded = graded_in(cns, hz_per_unit=9000, settle_ms=0)  # Far from rest, they drive cells for ever.
    steady = brain.Silence(cns.select("type=L1|Mi1|DN", "sign=-1"))
    run, expected = agrees(fast, cns, [brain.Light.flash(), steady], 7.7, graded=graded, test_ignition=True)
    assert run.late_spikes.tolist() == expected.late_spikes.tolist() != [0]


@also_emulated()
@pytest.mark.parametrize("settle_ms", [0, None])
def test_divergence_is_reported_alike(fast, settle_ms):
    cns, messages = seeing_circuit(4, 100), []
    for device in "reference", fast:
        with pytest.raises(Error, match=r"diverged.*types that grew most") as raised:
            brain.simulate(
                cns, (), 200, graded=graded_in(cns, weights=0.3, settle_ms=settle_ms), device=device
            )
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


def test_a_long_delay_in_a_model_without_v(fast):
    cns = seeing_circuit(5)
    run, _ = agrees(
        fast, cns, every_stimulus(cns), 40, model=neuron_models.Facilitating(), graded=graded_in(cns)
    )
    assert run.n_spikes > 100


def test_the_digests_are_those_of_the_first_release(fast):
    ids = 2**59 + (2**31 + 12_345) * np.arange(600)
    pre, post, weight, sign = rng.philox((np.arange(9000, dtype=np.uint32), 0, 0, 0), (1, 2))
    neurons = {"id": ids, "sign": np.where(sign[:600] % 3, 1, -1), "type": np.resize(["R7", "L1", "DN"], 600)}
    neurons |= {"u": sign[:600] % 5, "v": weight[:600] % 7}
    cns = brain.Connectome.from_frames(
        neurons, {"pre": ids[pre % 600], "post": ids[post % 600], "weight": 1 + weight % 40}
    )
    lights = [
        brain.Light(weight[:6000].reshape(10, 10, 20, 3).astype(np.uint8), 240), brain.Light.grating(33),
        brain.Light.edge(200, 800), brain.Light.looming((9, -9), approach_ms=30),
    ]  # fmt: skip
    graded = brain.Graded("type!=DN", tau_ms=12, hz_per_unit=700)
    for device in "reference", fast:
        digests = brain.simulate(cns, lights, 40, graded=graded, final_state=True, device=device).digests
        assert digests["spikes"][:16] + digests["state"][:16] == "318fe4cab417b40ddc4c26176c672ce6"
