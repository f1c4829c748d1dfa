"""What a run keeps, and what it says about it."""

import hashlib
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from support.circuits import circuit, random_circuit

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


def test_spikes_beyond_the_memory_budget_go_to_disk_and_come_back(cns, fast, monkeypatch, tune, tmp_path):
    expected = simulate(cns, final_state=True)
    tune(memory_bytes=500)
    monkeypatch.setattr(spike_log, "DECODE_BLOCK", 100)
    run = simulate(cns, fast, final_state=True, spill_dir=tmp_path)
    held = [c.records for batch in run._batches for c in batch.chunks if isinstance(c.records, np.ndarray)]
    assert sum(each.nbytes for each in held) <= 500 < 4 * run.n_spikes
    assert run.digests == expected.digests
    assert pd.concat(run.iter_spikes(), ignore_index=True).equals(expected.spikes)
    assert max(len(block) for block in run.iter_spikes()) < 500
    assert pickle.loads(pickle.dumps(run)).spikes.equals(expected.spikes)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_forks_and_threads_read_a_spilled_run_at_once(cns, monkeypatch, tune):
    expected = simulate(cns).spikes[["trial", "step", "id"]].to_numpy().T
    tune(memory_bytes=0)
    monkeypatch.setattr(spike_log, "DECODE_BLOCK", 5)
    run = simulate(cns)

    def read(_=None):
        for _ in range(20):
            assert np.array_equal(np.concatenate(list(run._columns()), axis=1), expected)

    forks = [multiprocessing.get_context("fork").Process(target=read) for _ in range(3)]
    for fork in forks:
        fork.start()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(read, range(2)))
    for fork in forks:
        fork.join()
    assert [fork.exitcode for fork in forks] == [0, 0, 0]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"superclass": ["descending", "motor"]}, (1, 2)),
        ({"class": ["descending neuron", "motor neuron"]}, (1, 2)),
        ({"superclass": ["sensory", "central"]}, (0, 0)),
        ({}, (None, None)),
    ],
    ids=["FlyWire", "MANC", "none of either", "unknown"],
)
def test_descending_and_motor_spikes_under_each_spelling(labels, expected):
    cns = brain.Connectome.from_frames({"id": [1, 2], "sign": [1, 1], **labels})
    summary = brain.simulate(cns, brain.Events([1, 2, 2], [0, 0, 100]), 20, device="cpu").summary()
    assert (summary["descending_spikes"], summary["motor_spikes"]) == expected


def test_a_run_counts_its_mute_driven_cells():
    stimuli = [brain.Poisson([0, 1, 2], [5, 5, 0]), brain.Events([1, 3], [0, 0]), brain.Silence([4])]
    run = brain.simulate(circuit([1, 0, 0, 0, 0]), stimuli, 10, device="cpu")
    assert run.n_mute_driven == run.summary()["mute_driven_cells"] == 2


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


@pytest.mark.parametrize("trials", [1, 3])
def test_busy_windows_decode_in_order_on_several_threads(monkeypatch, trials):
    monkeypatch.setattr(spike_log, "DECODE_BLOCK", 3000)
    ids, steps = np.arange(1400)[::-1], np.arange(1400) % 17
    events = brain.Events(np.tile(ids, 9), np.concatenate([steps + 40 * burst for burst in range(9)]))
    run = brain.simulate(circuit([1] * 1400), events, 36, trials=trials, device="cpu", threads=4)
    rows = np.array(
        sorted((t, *spike) for t in range(trials) for spike in zip(events.steps, events.ids, strict=True))
    )
    assert np.array_equal(run.spikes[["trial", "step", "id"]], rows)
    assert np.array_equal(run.spikes["time_ms"], rows[:, 1] / 10)
    assert run.digest == hashlib.sha256(rows.astype("<i8").tobytes()).hexdigest()
