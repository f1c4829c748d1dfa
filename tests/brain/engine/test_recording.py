"""What a run keeps, and what it says about it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support.circuits import random_circuit

from bitforbit import Error, brain
from bitforbit.brain.engine import spike_log


@pytest.fixture(scope="module")
def cns():
    return random_circuit(11, 600, heaviest=120)


def simulate(cns, device="cpu", **options):
    return brain.simulate(cns, brain.Poisson(cns.ids[:15], 200), 80, trials=3, device=device, **options)


def test_spikes_come_sorted_and_counts_add_up(cns, device):
    run = simulate(cns, device)
    spikes = run.spikes
    assert list(spikes.columns) == ["trial", "step", "id", "time_ms"]
    assert spikes.equals(spikes.sort_values(["trial", "step", "id"], ignore_index=True))
    pd.testing.assert_frame_equal(
        run.counts, spikes.groupby(["trial", "id"]).size().reset_index(name="spikes")
    )
    assert (run.n_spikes, run.n_active) == (len(spikes), spikes.id.nunique())
    assert run.device.startswith(device)


def test_chosen_cells_and_counts_only(cns, device):
    everything, chosen = simulate(cns), cns.ids[5::7]
    some, counted = simulate(cns, device, record=chosen), simulate(cns, device, record="counts")
    assert some.spikes.equals(everything.spikes[everything.spikes.id.isin(chosen)].reset_index(drop=True))
    assert some.counts.equals(everything.counts)
    assert counted.counts.equals(everything.counts)
    with pytest.raises(Error, match="counts only"):
        _ = counted.spikes


def test_a_trace_ends_in_the_final_state_even_for_a_skipped_cell(cns, fast):
    run = simulate(cns, fast, traces=cns.ids, final_state=True)
    last = run.traces[run.traces.step == 799]
    assert np.array_equal(last[["trial", "id", "v_mv"]], run.final_state[["trial", "id", "v_mv"]])
    at_spikes = run.traces.merge(run.spikes, on=["trial", "step", "id"])
    assert set(at_spikes.v_mv) == {-52}


def test_spikes_beyond_the_memory_budget_go_to_disk_and_come_back(cns, fast, monkeypatch, tmp_path):
    expected = simulate(cns, final_state=True)
    monkeypatch.setattr(spike_log, "MEMORY_BYTES", 500)
    monkeypatch.setattr(spike_log, "_BLOCK", 100)
    run = simulate(cns, fast, final_state=True, spill_dir=tmp_path)
    held = [c.records for batch in run._batches for c in batch.chunks if isinstance(c.records, np.ndarray)]
    assert sum(each.nbytes for each in held) <= 500 < 4 * run.n_spikes
    assert run.digests == expected.digests
    assert pd.concat(run.iter_spikes(), ignore_index=True).equals(expected.spikes)
    assert max(len(block) for block in run.iter_spikes()) < 500
    assert pickle.loads(pickle.dumps(run)).spikes.equals(expected.spikes)
    assert list(tmp_path.iterdir()) == []


def test_rates_and_totals_by_annotation():
    neurons = {
        "id": [1, 2, 3, 4],
        "sign": [1] * 4,
        "superclass": ["descending_neuron", "vnc_motor", "cb_motor", None],
        "side": ["L", "L", "R", "R"],
    }
    events = brain.Events([1, 2, 2, 3, 3, 3], [0, 0, 100, 0, 100, 200])
    run = brain.simulate(brain.Connectome.from_frames(neurons), events, 500, trials=2, device="cpu")
    assert (run.n_spikes, run.n_descending_spikes, run.n_motor_spikes, run.n_active) == (12, 2, 10, 3)
    assert run.rates().rate_hz.tolist() == [2, 4, 6, 0]
    assert run.rates("side")[["side", "active", "rate_hz"]].values.tolist() == [["L", 2, 3], ["R", 1, 3]]
    assert run.rates(["superclass", "side"]).cells.sum() == 4
    assert run.realtime_factor == 1 / run.wall_s
    with pytest.raises(Error, match=r"no annotation 'sied'.*side"):
        run.rates("sied")


def test_progress_reaches_the_end(cns, device):
    calls = []
    simulate(cns, device, progress=lambda label, done, total: calls.append((done, total)))
    assert calls[-1] == (2400, 2400)
