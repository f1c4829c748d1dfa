"""`LIF` and `Current` against closed forms."""

import io

import numpy as np
import pandas as pd
import pytest
from support.circuits import circuit

from bitforbit import Error, brain
from bitforbit.brain.shiu import Hz, ms, mV

CPU = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


def run(cns, stimuli, duration_ms, device="reference", **options):
    return brain.simulate(cns, stimuli, duration_ms, device=device, **options)


def steps_of(result, cell):
    return result.spikes.query(f"id == {cell}")["step"].to_numpy()


def traces_of(result, column="v_mv"):
    return result.traces.pivot(index="step", columns="id", values=column).to_numpy(np.float64)


@pytest.mark.parametrize(("model", "refractory_ms"), [("lif", 2.1), ("shiu", 2.1), ("malecns", 2.2)])
def test_the_interval_under_a_current_is_the_closed_form(model, refractory_ms):
    mv = np.array([6.9, 9, 12, 30, 200])
    result = run(circuit([1] * 5), brain.Current(range(5), mv), 70, model=model)
    assert not steps_of(result, 0).size
    for cell in range(1, 5):
        rise_ms = 20 * np.log(mv[cell] / (mv[cell] - 7))
        intervals_ms = np.diff(steps_of(result, cell)) / 10
        np.testing.assert_allclose(
            intervals_ms, refractory_ms + rise_ms + 0.05, atol=0.11 if model == "malecns" else 0.051
        )
        assert intervals_ms.size


def test_currents_add_and_follow_their_bins_and_pulses():
    stimuli = [
        brain.Current([0, 1], [[1, 0], [2, -3], [4, 0]], start_ms=0.2, bin_ms=0.2),
        brain.Current([1, 1], 1, 0.1, 1, pulse_ms=0.2, period_ms=0.4),
    ]
    model = brain.LIF(tau_membrane_ms=1e-6, rest_mv=0, threshold_mv=100)  # v is then the current.
    assert traces_of(run(circuit([1, 1]), stimuli, 1.2, model=model, traces=[0, 1])).T.tolist() == [
        [0, 0, 1, 1, 2, 2, 4, 4, 0, 0, 0, 0],
        [0, 2, 2, 0, -3, -1, 2, 0, 0, 2, 0, 0],
    ]


def test_pulses_gate_the_steady_stimuluss_events_which_fire_even_a_refractory_cell():
    steady, pulsed = (
        steps_of(run(circuit([1]), brain.Poisson([0], 4000, 1, **pulses), 20, model="lif"), 0)
        for pulses in ({}, {"pulse_ms": 1.5, "period_ms": 5})
    )
    assert pulsed.tolist() == steady[(steady - 10) % 50 < 15].tolist()
    assert np.diff(pulsed).min() == 1


def test_a_synapse_and_adaptation_are_integrated_exactly_whatever_the_time_constants():
    taus = np.array([20, 20, 5, 5.000001, 1])
    cns = circuit([1] * 5, [(0, cell, 10) for cell in range(1, 5)])
    model = brain.LIF(tau_membrane_ms=taus, adaptation_mv=4, tau_adaptation_ms=50, refractory_ms=0)
    v = traces_of(run(cns, brain.Events([0], [0]), 20, model=model, traces=cns.ids)) + 52
    t = np.arange(200) / 10
    np.testing.assert_allclose(v[:, 0], -4 * 50 / 30 * (np.exp(-t / 50) - np.exp(-t / 20)), atol=1e-4)
    t = np.maximum(t - 1.8, 0)
    for cell, tau in enumerate(taus[1:], 1):
        shape = (
            t / 5 * np.exp(-t / 5)
            if abs(tau - 5) < 1e-3
            else 5 / (tau - 5) * (np.exp(-t / tau) - np.exp(-t / 5))
        )
        np.testing.assert_allclose(v[:, cell], 2.75 * shape, atol=1e-4)


def test_depression_follows_its_recurrence_to_its_steady_state():
    cns, use, recovered = circuit([1, 1], [(0, 1, 1)]), 0.2, np.exp(-2 / 30)
    model = brain.LIF(depression=use, tau_depression_ms=30, tau_synapse_ms=1e-6, synapse_mv=1)
    events = brain.Events([0] * 40, np.arange(40) * 20)
    g = traces_of(run(cns, events, 80, model=model, traces=[1], trace_variables="g"), "g_mv")[18::20, 0]
    steady = (1 - recovered) / (1 - (1 - use) * recovered)
    expected = steady + (1 - steady) * ((1 - use) * recovered) ** np.arange(40)
    np.testing.assert_allclose(g, expected, atol=0.51 / 1024)
    assert g[0] == 1 and (g * 1024 % 1 == 0).all()


@pytest.mark.parametrize("device", ["reference", *CPU])
@pytest.mark.parametrize(("dt_ms", "tau_ms"), [(0.1, 2), (0.2, 10)])
def test_noise_has_its_deviation_and_time_constant_and_is_near_normal(device, dt_ms, tau_ms):
    cns = circuit([1] * 4000)
    model = brain.LIF(noise_mv=1.5, bias_mv=2, threshold_mv=0, tau_membrane_ms=tau_ms, dt_ms=dt_ms)
    options = {"model": model, "final_state": True}
    early, late = (
        run(cns, [], n * tau_ms, device, **options).final_state["v_mv"].to_numpy(float) for n in (6, 7)
    )
    assert late.mean() == pytest.approx(-50, abs=0.1) and late.std() == pytest.approx(1.5, rel=0.04)
    assert np.mean(((late - late.mean()) / late.std()) ** 4) == pytest.approx(3, abs=0.3)
    assert np.corrcoef(early, late)[0, 1] == pytest.approx(np.exp(-1), abs=0.06)
    assert abs(np.corrcoef(late[1:], late[:-1])[0, 1]) < 0.06


def test_noise_depends_on_seed_trial_and_id_alone():
    def v(cells, stimuli=(), **options):
        result = run(
            circuit([1] * cells), stimuli, 2, model=brain.LIF(noise_mv=1), final_state=True, **options
        )
        return result.final_state.query("id == 1")["v_mv"].tolist()

    first, second = v(2, trials=2)
    assert v(9, [brain.Poisson([0, 1], [500, 0])]) == [first]
    assert len({first, second, *v(2, seed=1), *v(2, seed=2**32)}) == 4


def test_later_selections_win_and_other_cells_keep_the_default():
    cns = brain.Connectome.from_frames({"id": [1, 2, 3, 4], "sign": [1, 1, -1, 1], "type": list("aabc")})

    def rest(given):
        return (
            run(cns, [], 0.1, model=brain.LIF(rest_mv=given), final_state=True).final_state["v_mv"].tolist()
        )

    assert rest({"type=a|b": -60, "sign=-1": -70, 1: -65}) == [-65, -60, -70, -52]
    assert rest({"*": -55, "type=c": -56}) == [-55, -55, -55, -56]
    assert rest(cns.neurons["sign"] - 60) == [-59, -59, -61, -59]
    with pytest.raises(Error, match="order is in doubt"):
        rest(cns.neurons["sign"][::-1])


def test_a_model_keeps_its_own_copy_of_an_array():
    model = brain.LIF(rest_mv=(rest := np.array([-60.0])))
    rest[0] = 0
    assert run(circuit([1]), [], 1, model=model).n_spikes == 0
    assert repr(model) == "LIF(rest_mv=<-60 to -60, by cell>)"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"noise_mv": -1}, "noise_mv is -1"),
        ({"depression": {"sign=1": 1.5}}, "depression is 1.5"),
        ({"tau_membrane_ms": [20, 0]}, "tau_membrane_ms is 0"),
        ({"bias_mv": [1, np.nan]}, "bias_mv is nan at index 1"),
        ({"bias_mv": "2"}, "Give a finite number"),
        ({"bias_mv": [[1, 2]]}, "one number for each cell"),
        ({"bias_mv": [1, 2, 3]}, "3 values, and the connectome has 2 cells"),
        ({"bias_mv": [1]}, "1 values, and the connectome has 2 cells"),
        ({"bias_mv": {"sign=-1": 2}}, "bias_mv is given for 'sign=-1'"),
        ({"bias_mv": {1.5: 2}}, "has the key 1.5"),
        ({"delay_ms": [1, 2]}, "which all cells share"),
        ({"refractory_ms": {"sign=1": 0.25}}, "not a whole number"),
        ({"rest_mv": -70, "threshold_mv": -55}, "reset_mv is -52, above its threshold_mv of -55"),
        ({"threshold_mv": {1: -55}}, "reset_mv is -52 in cell 1"),
        ({"nosie_mv": 1}, "Did you mean noise_mv"),
        (brain.Parameters(), "serves only malecns and shiu"),
    ],
)
def test_bad_parameters_are_refused(given, message):
    with pytest.raises(Error, match=message):
        run(circuit([1, 1]), [], 1, model="lif", parameters=given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mv": np.inf}, "mv holds inf"),
        ({"mv": [1, 2]}, r"1 ids, but mv has shape \(2,\)"),
        ({"mv": 1, "start_ms": 5}, "after the trial"),
        ({"mv": 1, "pulse_ms": 1}, "only one of pulse_ms and period_ms"),
        ({"mv": 1, "pulse_ms": 2, "period_ms": 1}, "empty or overlap"),
        ({"mv": 1, "pulse_ms": 0, "period_ms": 1}, "empty or overlap"),
        ({"mv": 1, "pulse_ms": 0.15, "period_ms": 1}, "pulse_ms is 0.15"),
    ],
)
def test_bad_currents_are_refused(options, message):
    with pytest.raises(Error, match=message):
        run(circuit([1]), brain.Current([0], **options), 5)


@pytest.mark.slow
def test_a_brain_that_fires_by_itself_ignites_only_if_the_stimulus_leaves_much_more_activity():
    # Cells 0 and 1 keep each other firing once lit. The others fire by their bias and noise.
    cns = circuit([1] * 6, [(0, 1, 4000), (1, 0, 4000)])
    model = brain.LIF(bias_mv=[0, 0, 8, 8, 8, 8], noise_mv=0.5, tau_membrane_ms=8, refractory_ms=1, dt_ms=0.2)

    def tested(*stimuli):
        return run(cns, stimuli, 100, model=model, test_ignition=True)

    untouched = tested()
    assert untouched.spikes["time_ms"].max() > 80 and not untouched.ignited.any()
    assert not tested(brain.Events([2], [0])).ignited.any()
    model = brain.LIF(bias_mv=[0, 0, 8, 0, 0, 0], noise_mv=0.5, tau_membrane_ms=8, refractory_ms=1, dt_ms=0.2)
    assert tested(brain.Events([0, 1], [0, 0])).ignited.all()


@pytest.mark.parametrize("device", CPU)
def test_a_loop_that_noise_lights_has_ignited_but_cells_that_only_follow_noise_have_not(device):
    # Cell 0 fires by its noise, cell 1 by its bias, and both drive the others.
    rest = range(2, 12)
    model = brain.LIF(noise_mv={0: 9}, bias_mv={0: 5, 1: 8}, tau_membrane_ms=8, refractory_ms=1, dt_ms=0.2)
    onwards = [(pre, post, 4000) for pre in (0, 1) for post in rest]
    loop = [(pre, post, 400) for pre in rest for post in rest if pre != post]

    def tested(edges, *stimuli):
        return run(circuit([1] * 12, edges), stimuli, 100, device, model=model, test_ignition=True)

    following = tested(onwards)
    assert following.rates(ids=rest, start_ms=80)["spikes"].all() and not following.ignited.any()
    lit = onwards[: len(rest)] + loop
    assert tested(lit).ignited.all() and tested(lit, brain.Events([1], [0])).ignited.all()
    assert not tested(lit, brain.Silence(rest)).ignited.any()
    assert brain.ignition(tested(lit), device=device).quenchers


@pytest.mark.slow
@pytest.mark.parametrize("device", CPU)
@pytest.mark.parametrize("noise_mv", [0, 0.5])
def test_a_loop_that_a_bias_lights_has_ignited_but_cells_that_only_follow_it_have_not(device, noise_mv):
    rest = range(1, 11)
    model = brain.LIF(bias_mv={0: 8}, noise_mv=noise_mv, tau_membrane_ms=8, refractory_ms=1, dt_ms=0.2)
    onwards = [(0, post, 4000) for post in rest]
    lit = onwards + [(pre, post, 400) for pre in rest for post in rest if pre != post]

    def tested(edges, *stimuli):
        return run(circuit([1] * 11, edges), stimuli, 100, device, model=model, test_ignition=True)

    for edges, goes_on in (onwards, False), (lit, True):
        cut_off = tested(edges, brain.Silence([0], start_ms=40))
        assert cut_off.rates(ids=rest, start_ms=80)["spikes"].all() == goes_on
        assert tested(edges).ignited.all() == goes_on
    assert not tested(lit, brain.Silence(rest)).ignited.any()


def test_labels_that_are_text_are_read_as_ids_or_refused():
    waveform = pd.read_csv(io.StringIO("720575940600000003, 720575940600000001\n30,10\n"))
    ids = [720575940600000001, 720575940600000003]
    assert brain.Current(ids, waveform, bin_ms=1).mv.tolist() == [[10, 30]]
    with pytest.raises(Error, match="labels such as 'AVAR'"):
        brain.Poisson([1, 2], pd.Series({"AVAR": 100, "AVAL": 0}))


def test_amounts_that_are_labelled_with_the_ids_go_by_those_labels():
    by_id, frame = (
        pd.Series([30, 10, 20], [3, 1, 2]),
        pd.DataFrame({"id": [1, 2, 3], "hz": [5, 6, 7]}, [3, 1, 2]),
    )
    assert brain.Current([1, 2, 3], by_id).mv.tolist() == [10, 20, 30]
    assert brain.Poisson([1, 2, 3], by_id.to_frame().T, bin_ms=1).hz.tolist() == [[10, 20, 30]]
    assert brain.Poisson([1, 2, 3], by_id, bin_ms=1).hz.tolist() == [30, 10, 20]
    assert brain.Poisson(frame["id"], frame["hz"]).hz.tolist() == [5, 6, 7]
    assert brain.Poisson([2, 0, 1], pd.Series([5, 6, 7])).hz.tolist() == [5, 6, 7]


def test_amounts_whose_order_is_in_doubt_are_refused():
    long = 720575940600000000
    for ids, labels in ([11, 12, 13], [13, 11, 14]), ([long, long + 1], [long + 5, long + 4]):
        with pytest.raises(Error, match="not with those of its"):
            brain.Poisson(ids, pd.Series(range(len(ids)), labels))
    rows = pd.Series([5, 6, 7], [3, 4, 5])  # a table's rows, whose ids count from 1
    assert brain.Poisson([4, 5, 6], rows).hz.tolist() == [5, 6, 7]
    for make in brain.Poisson, brain.Current, brain.Events:
        with pytest.raises(Error, match="is a set"):
            make({8, 1}, [10, 20])
    with pytest.raises(Error, match="outputs is a set"):
        brain.Simulation(circuit([1] * 3), [1], {2, 1})
    assert brain.Poisson({8, 1}, pd.Series({8: 10, 1: 20})).hz.tolist() == [20, 10]
    assert brain.Poisson({8, 1}, [10, 20, 30], bin_ms=1).ids.tolist() == [1, 8]


@pytest.mark.parametrize(
    "make",
    [
        lambda: brain.Current([1], 12 * mV),
        lambda: brain.Current([1, 2], [12 * mV, 3 * mV]),
        lambda: brain.LIF(threshold_mv=-45 * mV),
        lambda: brain.LIF(threshold_mv={"id=1": -45 * mV}),
        lambda: brain.Parameters(tau_membrane_ms=20 * ms),
        lambda: run(circuit([1]), brain.Poisson([1], 100 * Hz), 1000 * ms),
    ],
)
def test_a_unit_is_never_dropped(make):
    with pytest.raises(Error, match=r"(mv|ms) has a unit"):
        make()


def test_a_mask_is_never_dropped():
    with pytest.raises(Error, match="masked values"):
        brain.Poisson([1, 2], np.ma.masked_greater([10, 999], 500))
    assert brain.Poisson([1, 2], np.ma.masked_greater([10, 20], 500)).hz.tolist() == [10, 20]


@pytest.mark.slow
def test_a_checkpoint_does_not_pass_over_other_parameters():
    cns = circuit([1] * 3)
    saved = brain.Simulation(cns, model=brain.LIF(bias_mv={"id=1": 3}, noise_mv=1)).checkpoint()
    for same in "lif", brain.LIF, brain.LIF(bias_mv={"id=1": 3}, noise_mv=1):
        assert brain.Simulation.resume(cns, saved, model=same).model == "lif"
    with pytest.raises(Error, match="noise_mv = 2"):
        brain.Simulation.resume(cns, saved, model=brain.LIF(bias_mv={"id=1": 3}, noise_mv=2))


@pytest.mark.slow
def test_a_closed_loop_goes_by_labels_too():
    loop, by_id = brain.Simulation(circuit([1] * 3), [1, 2], injected=[1, 2]), pd.Series([20, 10], [2, 1])
    loop.step(0, hz=by_id, mv=by_id)
    assert loop.hz.tolist() == loop.mv.tolist() == [10, 20]
