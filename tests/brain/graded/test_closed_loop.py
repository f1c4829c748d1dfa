"""A closed loop with eyes gives what one long run does."""

import numpy as np
import pandas as pd
import pytest
from support import neuron_models
from support.circuits import also_emulated
from support.lobes import graded_in, movie, seeing_circuit

from bitforbit import Error, brain

pytestmark = pytest.mark.slow

CALL = 13  # steps, which fit neither a window nor a graded step


@also_emulated()
@pytest.mark.parametrize("model", ["malecns", "depressing"])
def test_frames_rates_currents_and_silencing_across_a_checkpoint(fast, model, tune, tmp_path):
    tune(graded_block_threads=64, graded_work_for_a_block=1000, graded_tile=96)
    cns, frames, rng = seeing_circuit(0), movie(20), np.random.default_rng(0)
    spiking, cells = cns.select("type=DN"), cns.ids[::-6]
    hz, mv = rng.uniform(0, 900, (20, 12)), rng.uniform(-1, 3, (20, cells.size))
    options = {"model": neuron_models.MODELS[model](cns), "graded": graded_in(cns, eyes=brain.Eyes(cns))}
    stimuli = [
        brain.Light(frames, fps=1e4 / CALL),
        brain.Poisson(spiking[11::-1], hz, bin_ms=CALL / 10),
        brain.Current(cells, mv, bin_ms=CALL / 10),
        brain.Silence(cns.ids[::4], CALL * 3 / 10, CALL * 12 / 10),
    ]
    expected = brain.simulate(cns, stimuli, 2 * CALL, device="reference", final_state=True, **options)

    loop = brain.Simulation(
        cns, spiking[11::-1], spiking, injected=cells, probed=cells, device=fast, **options
    )
    counts = []
    for call, frame in enumerate(frames):
        silence = {3: cns.ids[::4], 12: []}.get(call)
        if call == 9:  # The frame that holds is saved too.
            loop.step(0, light=frame)
            loop = brain.Simulation.resume(cns, loop.checkpoint().save(tmp_path / "saved"), device=fast)
            frame = None
        counts.append(loop.step(CALL, hz[call], silence, mv[call], light=frame))
    by_call = pd.crosstab(expected.spikes["step"] // CALL, expected.spikes["id"])
    assert np.array_equal(
        counts, by_call.reindex(range(20), fill_value=0).reindex(columns=spiking, fill_value=0)
    )
    assert expected.n_spikes > 100
    state = expected.final_state.drop(columns="trial")
    pd.testing.assert_frame_equal(loop.state(), state, check_exact=True)
    assert loop.voltages.tolist() == state.set_index("id").loc[cells, "v_mv"].tolist()


def test_every_form_of_a_frame():
    cns = seeing_circuit(1)
    eyes, ends = brain.Eyes(cns), []
    for light in (
        1,
        np.ones((4, 5)),
        np.full((4, 5, 3), 255, np.uint8),
        np.ones(len(eyes.columns)),
        brain.Light.flash(),
        None,
    ):
        loop = brain.Simulation(
            cns, probed=eyes.photoreceptors, graded=graded_in(cns, eyes=eyes), device="cpu"
        )
        loop.step(100, light=light)
        ends.append(loop.voltages)
    assert all(np.allclose(end, ends[0], atol=1e-6) for end in ends[:-1])
    assert (ends[0] - ends[-1]).mean() > 0.2


def test_a_wrong_frame_changes_nothing_and_divergence_lasts():
    cns = seeing_circuit(1)
    eyes, graded = brain.Eyes(cns), cns.select("type=L1")
    loop = brain.Simulation(cns, injected=graded, graded=graded_in(cns, eyes=eyes), device="cpu")
    for light, message in [
        (np.ones(3), "columns"), (movie(), "one frame"), (brain.Light.edge(), "changes with time"),
        (np.full((4, 4), np.nan), "finite"), (np.ones((4, 4), int), "white is in doubt"),
    ]:  # fmt: skip
        with pytest.raises(Error, match=message):
            loop.step(10, mv=1, light=light)
    assert (loop.now, loop.mv.any()) == (0, False)
    for mv in 1e5, 0:
        with pytest.raises(Error, match=r"diverged at 5 ms.*L1"):
            loop.step(100, mv=mv)
    with pytest.raises(Error, match="no eyes"):
        brain.Simulation(cns, graded=graded_in(cns), device="cpu").step(light=1)
    with pytest.raises(Error, match="no cell is graded"):
        brain.Simulation(cns, device="cpu").step(light=1)
    with pytest.raises(Error, match="no spikes to count"):
        brain.Simulation(cns, outputs=graded, graded=graded_in(cns), device="cpu")
