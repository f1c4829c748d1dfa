"""`model="shiu"` against real Brian2, which runs in an environment of its own on the same input events."""

import subprocess
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
from support.circuits import random_circuit

from bitforbit import brain
from bitforbit.core import rng

pytestmark = pytest.mark.slow

SEED = 2**32 + 5


@dataclass(frozen=True)
class Case:
    changes: dict = field(default_factory=dict)  # to the parameters
    hz: float = 150
    silenced: slice = field(default_factory=lambda: slice(0))
    at_0_hz: slice = field(default_factory=lambda: slice(0))
    own_draws: bool = False  # Brian2 draws the events, and we are given them
    duration_ms: float = 150


# Low indices have the most outputs. The first 12 cells are driven.
CASES = {
    "published": Case(),
    "Brian2's own PoissonInput": Case(own_draws=True, hz=400),
    "silenced": Case(silenced=slice(1, None, 3), hz=300),
    "cells at 0 Hz": Case({"synapse_mv": 0.6}, at_0_hz=slice(12, None, 2)),
    "refractory shorter than the delay": Case({"refractory_ms": 0.5, "delay_ms": 4.1, "synapse_mv": 0.6}),
    "no refractory period, a delay of one step": Case({"refractory_ms": 0, "delay_ms": 0.1}),
    "other voltages and taus": Case(
        {"rest_mv": -60, "reset_mv": -66, "threshold_mv": -51, "tau_membrane_ms": 7, "tau_synapse_ms": 11}
    ),
    "reset above rest, a long refractory period": Case({"reset_mv": -46, "refractory_ms": 7.3}),
    "equal taus": Case({"tau_membrane_ms": 8, "tau_synapse_ms": 8}),
    "kicks that must add up": Case({"kick_synapses": 9}, hz=700),
    "an event on every step": Case(hz=10_000, duration_ms=40),
    "rest above threshold": Case({"rest_mv": -44}),
    "longer steps": Case({"dt_ms": 0.25, "delay_ms": 1.75, "refractory_ms": 2.25}),
}


def poisson_events(cns, cells, hz, steps, dt_ms, trial=0):
    """Rows of step and cell, by the documented rule."""
    counter = np.broadcast_arrays(
        *rng.halves(cns.ids[cells]), np.arange(steps // 4, dtype=np.uint32)[:, None], np.uint32(trial)
    )
    words = np.stack(rng.philox(tuple(counter), rng.halves(SEED)), axis=1).reshape(steps, cells.size)
    when, which = np.nonzero(words < np.floor(hz * (dt_ms / 1000) * 2**32))
    return np.stack([when, cells[which]], axis=1)


def job_of(cns, case, driven, trial=0):
    parameters, cells = brain.Parameters(**case.changes), np.arange(cns.n_neurons)
    pre, steps = np.repeat(cells, np.diff(cns.row_starts)), round(case.duration_ms / parameters.dt_ms)
    return asdict(parameters) | {
        "cells": cns.n_neurons,
        "pre": pre,
        "post": cns.targets,
        "weight": cns.signs[pre] * cns.counts,
        "stimulated": np.union1d(driven, cells[case.at_0_hz]),
        "silenced": cells[case.silenced],
        "events": poisson_events(cns, driven, case.hz, steps, parameters.dt_ms, trial),
        "own_draws_hz": case.hz if case.own_draws else 0,
        "duration_ms": case.duration_ms,
    }


def in_brian2(python, folder, jobs):
    paths = [folder / f"{number}.npz" for number in range(len(jobs))]
    for path, job in zip(paths, jobs, strict=True):
        np.savez(path, **job)
    subprocess.run([python, Path(__file__).with_name("in_brian2.py"), *paths], check=True)
    return [dict(np.load(path.with_suffix(".out.npz"))) for path in paths]


def ours(cns, case, driven, device, events=None, **options):
    stimuli = [brain.Poisson(cns.ids[case.at_0_hz], 0)]
    if case.own_draws:
        stimuli += [brain.Poisson(cns.ids[driven], 0), brain.Events(cns.ids[events[:, 1]], events[:, 0])]
    else:
        stimuli += [brain.Poisson(cns.ids[driven], case.hz)]
    options |= {"parameters": case.changes, "silence": cns.ids[case.silenced], "final_state": True}
    return brain.simulate(cns, stimuli, case.duration_ms, model="shiu", seed=SEED, device=device, **options)


def spikes_of(run, trial=0):
    spikes = run.spikes[run.spikes["trial"] == trial]
    return list(zip(spikes["step"], run.connectome.indices(spikes["id"]), strict=True))


def assert_agree(run, theirs, trial=0):
    assert spikes_of(run, trial) == sorted(map(tuple, theirs["spikes"]))
    # Brian2 works in volts and adds a step's inputs one by one, so the last bits differ.
    state = run.final_state[run.final_state["trial"] == trial]
    for name in "v_mv", "g_mv":
        np.testing.assert_allclose(state[name], theirs[name], rtol=0, atol=1e-9)


DRIVEN = np.arange(12)


@pytest.fixture(scope="module")
def graphs():
    return {name: random_circuit(seed, 150, 20, heaviest=150) for seed, name in enumerate(CASES)}


@pytest.fixture(scope="module")
def small_results(brian2_python, graphs, tmp_path_factory):
    jobs = [job_of(graphs[name], case, DRIVEN) for name, case in CASES.items()]
    return dict(zip(CASES, in_brian2(brian2_python, tmp_path_factory.mktemp("brian2"), jobs), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_small_graphs_give_brian2s_spikes(graphs, small_results, name, device):
    theirs = small_results[name]
    assert np.count_nonzero(theirs["spikes"][:, 1] >= DRIVEN.size) > 200
    assert_agree(ours(graphs[name], CASES[name], DRIVEN, device, theirs["events"]), theirs)


def test_each_setting_of_each_case_changes_its_spikes(graphs, small_results):
    """So agreeing with Brian2 shows that none is ignored."""
    for name, case in CASES.items():
        others = [replace(case, **{cells: slice(0)}) for cells in ("silenced", "at_0_hz")]
        if "dt_ms" not in case.changes:  # whose other settings only keep times on its steps
            for left_out in case.changes:
                changes = {key: value for key, value in case.changes.items() if key != left_out}
                others.append(replace(case, changes=changes))
        theirs = sorted(map(tuple, small_results[name]["spikes"]))
        for other in others:
            assert other == case or spikes_of(ours(graphs[name], other, DRIVEN, "cpu")) != theirs, other


def test_the_cases_reach_the_corners_that_they_are_named_for(small_results):
    def shortest_gap(name, cells):
        steps, fired = small_results[name]["spikes"].T
        return min(np.diff(steps[fired == cell]).min(initial=10**6) for cell in cells)

    others = np.arange(12, 150)
    assert shortest_gap("cells at 0 Hz", others[::2]) < 22 <= shortest_gap("cells at 0 Hz", others[1::2])
    assert 5 <= shortest_gap("refractory shorter than the delay", others) < 41 / 2
    assert shortest_gap("an event on every step", DRIVEN) == 2


TASTE = Case(hz=100, duration_ms=100)


@pytest.fixture(scope="module")
def gustatory(flywire):
    return flywire.indices(flywire.select("class=gustatory"))


@pytest.fixture(scope="module")
def flywire_results(brian2_python, flywire, gustatory, tmp_path_factory):
    jobs = [job_of(flywire, TASTE, gustatory, trial) for trial in range(2)]
    return in_brian2(brian2_python, tmp_path_factory.mktemp("brian2"), jobs)


def test_flywire_gives_brian2s_spikes(flywire, gustatory, flywire_results, device):
    run = ours(flywire, TASTE, gustatory, device, trials=2)
    assert run.n_spikes == 12_158
    for trial, theirs in enumerate(flywire_results):
        assert_agree(run, theirs, trial)
