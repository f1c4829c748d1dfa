"""Conditions that run together, each on its own cells, give what the reference gives for each alone."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from support import neuron_models
from support.circuits import also_emulated, circuit, random_circuit

from bitforbit import Error, brain
from bitforbit.brain.engine.cohort import rounds
from bitforbit.brain.experiments.batched_series import Series, tally_series
from bitforbit.brain.experiments.groups import NO_CELLS, Groups
from bitforbit.brain.experiments.readouts import Readouts
from bitforbit.brain.experiments.requests import Simulator

MODELS = {name: neuron_models.MODELS[name] for name in ("malecns", "shiu", "lif", "facilitating")} | {
    "adapting": lambda cns: brain.LIF(
        adaptation_mv=1.5,
        depression={"sign=1": 0.2},
        tau_membrane_ms=neuron_models.by_cell(cns, 12, 25),
        refractory_ms={"sign=-1": 0.4},
        threshold_mv={neuron_models.some(cns, 90): -50},
    )
}
SLOW = pytest.mark.slow


def readouts_of(groups, windows=None):
    named = Groups.of((str(index), np.sort(np.asarray(ids, np.int64))) for index, ids in enumerate(groups))
    blank = ("",) * len(groups)
    return Readouts(
        named.names, named.ids, named.starts, windows or ((0.0, None),) * len(groups), blank, blank
    )


def tally(cns, device, series, readouts, threads=3, **options):
    options = {"latencies": True, "test_ignition": True, "after_ms": 10} | options
    found = tally_series(Simulator(cns, device, threads), series, readouts, **options)
    names = "counts", "first_steps", "spikes", "active", "late_spikes"
    return {name: np.asarray(getattr(found, name)).tolist() for name in names}


@pytest.fixture
def alone(monkeypatch):
    """Notes the conditions that a fast device runs outside a cohort."""
    noted, original = [], Simulator.tally

    def noting(self, request, silencings, *arguments, **options):
        noted.extend(silencings if self.device != "reference" else ())
        return original(self, request, silencings, *arguments, **options)

    monkeypatch.setattr(Simulator, "tally", noting)
    return noted


def mixed(model, kinds):
    """A circuit, series of each kind, and read-outs that overlap and have windows."""
    cns = random_circuit(4, 700, degree=8, heaviest=330)
    ids = cns.ids[cns.signs > 0]
    stimuli = [
        brain.Poisson(ids[[2, 9]], [[300, 0], [80, 400]], bin_ms=11),
        brain.Events(ids[[5, 30, 30]], [3, 40, 41]),
        brain.Silence(ids[:3], 5, 12),
    ]
    request = brain.Request.checked(stimuli, 30.3, MODELS[model](cns), trials=2, seed=2**40 + 9)
    cells = NO_CELLS, ids[:1], ids[[3, 4, 40]], ids[[5, 6]], ids[[2, 30]], ids[-1:]
    series = {
        "events": [Series(request, partial(brain.Poisson, hz=400, start_ms=2, stop_ms=25), cells)],
        "current": [Series(request, partial(brain.Current, mv=60, pulse_ms=6, period_ms=9), cells)],
        "silence": [
            Series(request, action, cells) for action in (brain.Silence, partial(brain.Silence, start_ms=4))
        ],
        "gains": [Series(request.with_gain(gain)) for gain in (0.5, 1.2)],
    }
    readouts = readouts_of([cns.ids, ids[:50], ids[2:3], cns.ids[::2]], ((0.0, None),) * 3 + ((7.1, 20.0),))
    return cns, [each for kind in kinds for each in series[kind]], readouts


@also_emulated(SLOW)
@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ("malecns", ["events", "silence", "gains"]),
        pytest.param("shiu", ["events", "silence", "gains"], marks=SLOW),
        pytest.param("shiu", ["current"], marks=SLOW),
        pytest.param("lif", ["events"], marks=SLOW),
        pytest.param("adapting", ["events", "gains"], marks=SLOW),
        pytest.param("facilitating", ["events", "silence"], marks=SLOW),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_condition_gives_what_it_gives_alone(fast, alone, tune, model, kinds):
    cns, series, readouts = mixed(model, kinds)
    expected = tally(cns, "reference", series, readouts)
    assert len(set(np.ravel(expected["spikes"]))) > 5
    assert 10 < np.max(expected["active"]) < cns.n_neurons
    tune(pilot_steps=60, cohort_launch_cycles=0)
    assert tally(cns, fast, series, readouts) == expected
    assert len(alone) <= (model == "facilitating")  # Never refractory, its cells may overflow a GPU's queue.


@SLOW
@pytest.mark.parametrize(
    "setting", [{"cohort_launch_words": 0}, {"cohort_table_bytes": 0}, {"max_cohort_cells": 450}], ids=str
)
def test_how_they_are_grouped_changes_nothing(fast, alone, tune, setting):
    cns, series, readouts = mixed("malecns", ["events", "silence", "gains"])
    expected = tally(cns, "cpu", series, readouts, threads=1)
    tune(**setting)
    assert tally(cns, fast, series, readouts) == expected
    assert (0 < len(alone) < len(expected["spikes"])) == ("max_cohort_cells" in setting)


def activating(cns, cells, duration_ms=20, model="malecns", trials=1):
    request = brain.Request.checked((), duration_ms, model, trials=trials)
    return [Series(request, partial(brain.Poisson, hz=500), tuple(np.array([cell]) for cell in cells))]


@also_emulated(SLOW)
def test_late_spikes_are_counted_and_a_quiet_trial_has_none(fast, alone):
    """Cells 1 and 2 keep each other firing. Cell 3 starts a chain that outlasts the trial, and then ends."""
    chain = [(cell, cell + 1, 400) for cell in range(3, 9)]
    cns = circuit([1] * 12, [(0, 1, 900), (1, 2, 900), (2, 1, 900), *chain])
    arguments = activating(cns, [0, 3, 11], 6, trials=3), readouts_of([[1], [9]])
    for after_ms, ignites in (16, [True, True, False]), (120, [True, False, False]):
        found = tally(cns, fast, *arguments, after_ms=after_ms)
        assert found == tally(cns, "reference", *arguments, after_ms=after_ms)
        assert np.any(found["late_spikes"], axis=1).tolist() == ignites
    assert not alone


def test_a_condition_that_sets_the_brain_firing_does_not_widen_the_others(fast, alone, tune, monkeypatch):
    sizes, simulate = [], rounds.simulate

    def noting(*arguments):
        outcome = simulate(*arguments)
        sizes.extend(map(len, outcome.sets))
        return outcome

    monkeypatch.setattr(rounds, "simulate", noting)
    tune(max_cohort_cells=200)
    cns = circuit([1] * 1100, [(1, 5, 400), *((0, cell, 400) for cell in range(100, 1100))])
    found = tally(cns, fast, activating(cns, [1, 0, 2]), readouts_of([[5]]))
    assert found["active"] == [[2], [1001], [1]]
    assert (sizes[0], sizes[2], len(alone)) == (2, 1, 1)


def test_many_trials_of_one_condition_keep_their_order(fast, alone, tune):
    tune(cohort_launch_words=4000)
    cns = circuit([1] * 40, [(0, 1, 90), (1, 2, 200)])
    found = tally(cns, fast, activating(cns, [0], 12, trials=700), readouts_of([[0]]))
    run = brain.simulate(cns, brain.Poisson([0], 500), 12, trials=700, device="cpu", all_cells=True)
    assert found["spikes"] == [np.bincount(run.spikes.trial, minlength=700).tolist()]
    assert len(set(found["active"][0])) > 1
    assert not alone


def test_a_long_chain_is_left_to_the_scheduler(fast, alone):
    cns = circuit([1] * 90, [(cell, cell + 1, 2000) for cell in range(89)])
    found = tally(cns, fast, activating(cns, [0, 80], 300), readouts_of([[89]]), test_ignition=False)
    assert (found["active"], len(alone)) == ([[90], [10]], 1)


@SLOW
@also_emulated()
def test_more_spikes_than_a_window_queues_lose_nothing(fast):
    cns = random_circuit(1, 200)
    request = brain.Request.checked(brain.Poisson(cns.ids[:60], 9000), 8, "shiu")
    arguments = [Series(request)], readouts_of([cns.ids])
    assert tally(cns, fast, *arguments) == tally(cns, "reference", *arguments)


@SLOW
def test_a_state_that_diverges_is_reported(fast):
    @dataclass(frozen=True)
    class Exploding(neuron_models.Facilitating):
        def reset(self, s):
            return {"x": -2, "release": (s.release + 1) * 1e30}

    cns = circuit([1] * 4)
    with pytest.raises(Error, match="the state of cell 2 became infinite"):
        tally(cns, fast, activating(cns, [2, 3], model=Exploding()), readouts_of([[0]]))


@pytest.mark.gpu
@pytest.mark.parametrize("shared_bytes", [48 << 10, 1 << 30])
@pytest.mark.parametrize("model", ["malecns", "shiu"])
def test_many_conditions_of_all_sizes_equal_the_cpu(monkeypatch, alone, model, shared_bytes):
    from bitforbit.core import cuda

    monkeypatch.setattr(cuda.gpu(0), "shared_bytes", min(shared_bytes, cuda.gpu(0).shared_bytes))
    monkeypatch.setattr(cuda.gpu(0), "_modules", {})
    reached = [*range(0, 60), *range(60, 3200, 40)]
    edges = [(cell, 200 + target, 170) for cell, count in enumerate(reached) for target in range(count)]
    cns = circuit([1] * 9000, [*edges, *((cell, cell + 7, 30) for cell in range(200, 3400))])
    arguments = activating(cns, range(len(reached)), 50, model, 40), readouts_of([cns.ids[::3], [205]])
    expected = tally(cns, "cpu", *arguments)
    assert tally(cns, "cuda", *arguments) == expected
    assert len(alone) < len(reached) - 60


@SLOW
@pytest.mark.parametrize(("capability", "model"), [(75, "adapting"), (89, "facilitating"), (90, "shiu")])
def test_the_kernel_compiles(capability, model):
    pytest.importorskip("cuda.core", reason="NVRTC is not installed")
    from bitforbit.brain.engine.cohort.cuda_source import source
    from bitforbit.core import nvrtc

    cns = random_circuit(0, 100)
    neuron = brain.Request.checked((), 1, MODELS[model](cns)).on(cns).neuron
    is_old = capability == 75
    code = source(neuron.model(has_current=is_old), 18 + is_old, np.dtype("i8" if is_old else "i4"), is_old)
    assert b".text.trials" in nvrtc.cubin(code, capability)
