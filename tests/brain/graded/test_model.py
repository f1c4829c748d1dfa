"""What graded cells do, against arithmetic that shares nothing with the simulator's."""

import numpy as np
import pandas as pd
import pytest
from support.circuits import circuit
from support.lobes import graded_in, seeing_circuit

from bitforbit import Error, brain


def simulate(cns, stimuli, duration_ms, graded, **options):
    return brain.simulate(
        cns, stimuli, duration_ms, graded=graded, device="reference", final_state=True, **options
    )


def test_a_network_follows_forward_euler_from_its_bias():
    rng, pairs = np.random.default_rng(0), [(a, b, 1) for a in range(8) for b in range(8)]
    weights, bias, tau, given = (
        rng.normal(0, 0.3, 64),
        *rng.uniform([[-1], [1], [-1]], [[1], [9], [1]], (3, 8)),
    )
    graded = brain.Graded(range(8), bias, tau, weights, step_ms=2, settle_ms=0)
    run, v = (
        simulate(circuit([1] * 8, pairs), brain.Current(range(8), given), 30, graded, traces=range(8)),
        bias,
    )
    for _, traced in run.traces.groupby("step")["v_mv"]:
        v = v + 2 / np.maximum(tau, 2) * (-v + bias + np.maximum(v, 0) @ weights.reshape(8, 8) + given)
        assert np.allclose(traced, v, atol=5e-6)
    assert run.traces["step"].unique().tolist() == list(range(19, 300, 20))


@pytest.mark.parametrize(("sign", "given", "hz"), [(1, 0.25, 50), (-1, 0.25, -50), (-1, -9, 100), (1, 0, 0)])
def test_release_above_rest_acts_as_a_train_of_spikes(sign, given, hz):
    """A train of r Hz through n synapses holds g at n r synapse_mv tau_synapse."""
    graded = brain.Graded([0], 0.5, 1, step_ms=1, hz_per_unit=200, settle_ms=1)
    model = brain.LIF(threshold_mv=1e6)
    run = simulate(circuit([sign, 1], [(0, 1, 900)]), brain.Current([0], given), 40, graded, model=model)
    assert run.final_state["g_mv"][1] == pytest.approx(900 * hz * 0.275 * 0.005, rel=0.02)


def test_spikes_and_pulses_count_as_their_mean_over_a_graded_step():
    graded = brain.Graded([1, 2], 0, 5, unit_per_hz=1e-3, settle_ms=0)
    stimuli = [brain.Events([0], [3]), brain.Current([2], 10, start_ms=1, stop_ms=1.5)]
    run = simulate(circuit([-1, 1, 1], [(0, 1, 7)]), stimuli, 5, graded)
    assert run.final_state["v_mv"][1:].tolist() == pytest.approx([-7 * 200 * 1e-3, 1])


def test_a_silenced_cell_releases_nothing_and_leaves_spiking_cells_alone():
    cns, graded = (
        circuit([-1, 1, 1], [(0, 1, 1), (0, 2, 900)]),
        brain.Graded([0, 1], 1, 1, 0.5, 1, settle_ms=3),
    )
    assert simulate(cns, (), 3, graded).final_state["v_mv"].tolist() == [1, 0.5, -52]
    assert simulate(cns, (), 3, graded, silence=[0]).final_state["v_mv"].tolist() == [1, 1, -52]


def test_cells_settle_before_the_trial_so_nothing_fires_unprovoked():
    cns = seeing_circuit(0, 80)
    assert simulate(cns, (), 20, graded_in(cns, settle_ms=None, hz_per_unit=2e4, weights=0.004)).n_spikes == 0
    assert simulate(cns, (), 20, graded_in(cns, settle_ms=0, hz_per_unit=2e4, weights=0.004)).n_spikes > 0


@pytest.fixture(scope="module")
def typed():
    neurons = {"id": range(4), "type": ["A", "A", "B", "C"], "sign": [-1, -1, 1, 1]}
    return brain.Connectome.from_frames(neurons, {"pre": [0, 1, 2], "post": [2, 2, 3], "weight": [1, 3, 2]})


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (0.5, [-0.5, -1.5, 1]),
        ([1, 2, 3], [1, 2, 3]),
        ({("A", "B"): 0.5, ("X", "B"): 9}, [0.5, 1.5, 0]),
        ({"pre": ["A"], "post": ["B"], "strength": [0.5]}, [-0.5, -1.5, 0]),
        (pd.DataFrame({"source": ["A"], "target": ["B"], "sign": [1], "strength": [0.5]}), [0.5, 1.5, 0]),
        ({"source": ["A", "B"], "target": ["B", "C"], "total": [-1, 5]}, [-0.25, -0.75, 5]),
    ],
)
def test_each_form_of_weights(typed, weights, expected):
    request = brain.Request.checked((), 1, "malecns", graded=brain.Graded(typed.ids, weights=weights)).on(
        typed
    )
    assert request._network.edge_weights(typed).tolist() == expected


def test_what_the_parameters_lack_is_counted(typed):
    notes = brain.Graded(typed.ids, bias={"type=B": 0}, weights={("B", "C"): 1}).notes(typed)
    assert notes == (
        "bias is not given for 3 graded cells of 2 types, which keep 0.5: A, C.",
        "The weights lack 1 pair of types, so 2 of the 3 edges among graded cells do nothing: A to B.",
    )


@pytest.mark.parametrize(
    ("stimulus", "options", "message"),
    [
        (None, {"weights": [1, 2]}, "2 values, and there are 3 edges"),
        (None, {"weights": [1, np.nan, 1]}, "weights holds nan"),
        (None, {"weights": {("a", "b"): 1}}, "No pair of types.*a to b.*A, B, C"),
        (None, {"weights": {"source": ["A"], "target": ["B"]}}, "none of the columns"),
        (None, {"weights": {"source": ["A"] * 2, "target": ["B"] * 2, "total": [1, 2]}}, "came before"),
        (None, {"bias": {"type=D": 1}}, "bias is given for 'type=D'"),
        (None, {"bias": [1, 2]}, "2 values"),
        (None, {"tau_ms": 0}, "tau_ms is 0"),
        (None, {"step_ms": 0.25}, "step_ms"),
        (brain.Poisson([1], 10), {}, "cell 1 fire, but it is graded"),
        (brain.Current([0], 1e5), {}, r"diverged at 5 ms of trial 0.*cell 0.*A \(1 cell\)"),
        (brain.Light.flash(), {}, "does not say which column"),
    ],
)
def test_mistakes_are_named(typed, stimulus, options, message):
    with pytest.raises(Error, match=message):
        simulate(typed, stimulus, 5, brain.Graded(typed.ids, **{"settle_ms": 0} | options))


def test_light_needs_graded_cells(typed):
    with pytest.raises(Error, match="no cell is graded"):
        brain.simulate(typed, brain.Light.flash(), 5)


@pytest.mark.parametrize("step_ms", [50, 125])  # A swing of two steps is in time with a look every 250 ms.
def test_cells_that_never_settle_are_named(step_ms):
    neurons = {"id": [0, 1], "type": ["Restless", "Calm"], "sign": [-1, 1]}
    cns = brain.Connectome.from_frames(neurons, {"pre": [0], "post": [0], "weight": [1]})
    with pytest.raises(Error, match=r"not settled after 20,000 ms: Restless \(1 cell\) still"):
        simulate(
            cns,
            (),
            5,
            brain.Graded([0, 1], tau_ms=1, weights=1, step_ms=step_ms),
            parameters={"dt_ms": 1, "delay_ms": 2, "refractory_ms": 2},
        )
