"""Busy trials that run side by side on a GPU equal the CPU's."""

import contextlib

import pytest
from support import emulation, neuron_models
from support.circuits import NO_LOOK_AHEAD, assert_same, circuit, random_circuit, skipping_many

from bitforbit import brain
from bitforbit.brain.engine import scheduler
from bitforbit.brain.engine.cpu.backend import Cpu
from bitforbit.brain.experiments.batched_silencing import tally_of

EMULATED = [("malecns", 90), ("facilitating", 75)]
CASES = [pytest.param(*case, marks=pytest.mark.slow) for case in EMULATED] + [
    pytest.param(name, None, marks=pytest.mark.gpu)
    for name in ("malecns", "shiu", "depressing", "facilitating")
]


@contextlib.contextmanager
def teams_on(capability, monkeypatch):
    """Yields the layouts that are launched."""
    with emulation.gpu(capability=capability, multiprocessors=6) if capability else contextlib.nullcontext():
        from bitforbit.brain.engine.cuda.backend import Cuda

        layouts, launch = [], Cuda._launch

        def noting(self, layout, *arguments):
            layouts.append(layout)
            return launch(self, layout, *arguments)

        monkeypatch.setattr(Cuda, "_launch", noting)
        with skipping_many(
            max_sparse_cells=0, min_resident_windows=10**9, min_team_trials=2, log_records=4000
        ):
            yield layouts


@pytest.mark.parametrize(("model", "capability"), CASES)
def test_trials_side_by_side_equal_the_cpu(monkeypatch, model, capability):
    cns = random_circuit(3, 800 if capability else 30_000, degree=40, heaviest=90)
    stimuli = [brain.Poisson(cns.ids[::20], 400), brain.Silence(cns.ids[:60], 3, 7)]
    options = {"model": neuron_models.MODELS[model](cns), "final_state": True}
    options["trials"] = 3 if capability else 30
    expected = brain.simulate(cns, stimuli, 12.3, **options, device="cpu")
    assert expected.n_active > cns.n_neurons // 8
    with teams_on(capability, monkeypatch) as layouts:
        assert_same(brain.simulate(cns, stimuli, 12.3, **options, device="cuda"), expected)
    assert any(layout.teams > 1 and layout.parts > 1 for layout in layouts)


@pytest.mark.gpu
def test_each_team_takes_its_own_silencing(monkeypatch):
    cns = random_circuit(3, 9000, degree=40, heaviest=90)
    request = brain.Request.checked(brain.Poisson(cns.ids[::20], 400), 20, "malecns", trials=3)
    arguments = cns, request, [cns.ids[:1], cns.ids[20:41], cns.ids[::2]], [cns.ids[::7]]
    expected = tally_of(*arguments, device="cpu", test_ignition=True, after_ms=10)
    with teams_on(None, monkeypatch) as layouts:
        found = tally_of(*arguments, device="cuda", test_ignition=True, after_ms=10)
    assert any(layout.teams > 1 for layout in layouts)
    assert (found.counts.tolist(), found.late_spikes.tolist()) == (
        expected.counts.tolist(),
        expected.late_spikes.tolist(),
    )


@pytest.mark.slow
def test_a_batch_without_history_starts_again_to_add_a_cell(fast, monkeypatch):
    """Cell 0 is driven so weakly that it first fires in a later trial, and then fires the skipped cell 1."""
    cns = circuit([1] * 300, [(0, 1, 400)])
    stimuli = [brain.Poisson([0], 8, start_ms=60), brain.Poisson(cns.ids[100:120], 300)]
    options = {"trials": 12, "record": "counts", "seed": 1}
    expected = brain.simulate(cns, stimuli, 90, **options, device="reference")
    assert expected.counts.query("id == 1").trial.min() > 0

    runs, run = [], scheduler._Trials.run
    monkeypatch.setattr(scheduler._Trials, "run", lambda *given: runs.append(given[0]) or run(*given))
    monkeypatch.setattr(Cpu, "device_history_bytes", 100)
    with skipping_many(device_history_bytes=100, cpu_look_ahead=NO_LOOK_AHEAD):
        assert_same(brain.simulate(cns, stimuli, 90, **options, device=fast), expected)
    assert [(each.trials.start, each.forgets) for each in runs] == [(0, False), (1, True), (1, False)]
