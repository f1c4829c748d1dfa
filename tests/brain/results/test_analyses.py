from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from bitforbit import Error, brain


def test_rates_in_a_window_are_those_that_pandas_counts(run):
    inside = run.spikes.query("10 <= time_ms < 25.5")
    expected = inside.groupby("id").size().reindex(run.connectome.ids, fill_value=0)
    rates = run.rates(start_ms=10, stop_ms=25.5)
    assert rates["spikes"].tolist() == expected.tolist() and 0 < expected.sum() < run.n_spikes
    assert rates["rate_hz"].tolist() == pytest.approx((expected / 2 / 0.0155).tolist())
    groups = run.rates("type", ids="class=out", start_ms=10, stop_ms=25.5).set_index("type")["rate_hz"]
    assert groups.to_dict() == pytest.approx(
        rates[rates["class"] == "out"].groupby("type")["rate_hz"].mean().to_dict()
    )


def test_unrecorded_spikes_never_pass_for_silence(simulate, cns):
    whole, partial = simulate(), simulate(record=cns.ids[:3])
    pd.testing.assert_frame_equal(partial.rates(), whole.rates())
    pd.testing.assert_frame_equal(*(run.rates(ids=cns.ids[:3], stop_ms=20) for run in (partial, whole)))
    for ask in (
        lambda: partial.rates(stop_ms=20),
        lambda: partial.drivers("class=out"),
        lambda: partial.route("class=out"),
        lambda: partial.plot.raster("class=in"),
        lambda: partial.plot.psth("class=in"),
        simulate(record="counts").plot.raster,
    ):
        with pytest.raises(Error, match="did not record"):
            ask()


@pytest.mark.parametrize(("start_ms", "stop_ms"), [(0, 40), (10.7, 21)])
def test_drivers_add_up_to_the_input_that_the_simulator_summed(simulate, cns, start_ms, stop_ms):
    """With a synapse that never decays, g after a step is all the input so far."""
    stimuli = [brain.Poisson(cns.ids[:8], 300), brain.Silence(cns.ids[::2], 10, 20.1)]
    parameters = {"tau_synapse_ms": 1e9, "synapse_mv": 2**-3}

    def summed(duration_ms):
        run = simulate(
            stimuli=stimuli, duration_ms=duration_ms, parameters=parameters, trials=2, final_state=True
        )
        return run, run.final_state.groupby("id")["g_mv"].mean() * 2**3

    run, expected = summed(40)[0], summed(stop_ms)[1] - (summed(start_ms)[1] if start_ms else 0)
    tables = [run.drivers(cell, start_ms=start_ms, stop_ms=stop_ms) for cell in cns.ids[::3]]
    found = [table["drive"].sum() * (stop_ms - start_ms) / 1000 for table in tables]
    assert found == pytest.approx(expected[::3].tolist()) and np.count_nonzero(found) > 10
    assert any((table["drive"] < 0).any() for table in tables)


@dataclass(frozen=True)
class Tiring(brain.NeuronModel):
    """It sums its input for ever, fires on events alone, and each of its spikes is weaker than the last."""

    def initial_state(self):
        return {"total": 0, "strength": 1}

    def update(self, s, inputs, dt):
        return {"total": s.total + inputs.synapses, "strength": s.strength}

    def threshold(self, s):
        return s.total > 1e9

    def reset(self, s):
        return {"strength": s.strength * 0.7}

    def efficacy(self, s):
        return s.strength


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_depressed_spike_counts_by_its_efficacy(simulate, cns, device):
    stimuli = [brain.Poisson(cns.ids, 200), brain.Silence(cns.ids[::2], 5, 10)]
    run = simulate(stimuli=stimuli, duration_ms=20, model=Tiring(), trials=2, final_state=True, device=device)
    expected = run.final_state.groupby("id")["total"].mean()[::5]
    tables = [run.drivers(cell) for cell in expected.index]
    assert [table["drive"].sum() * 0.02 for table in tables] == pytest.approx(expected.tolist())
    assert any(
        (table["drive"].abs() < 0.8 * table["synapses"] * table["spikes"] / 0.04).any() for table in tables
    )


def test_drivers_by_type_keep_excitation_and_inhibition_apart(run):
    cells, types = run.drivers("class=out"), run.drivers("class=out", "type")
    expected = cells.groupby(["type", "sign"])["drive"].sum().to_dict()
    assert types.set_index(["type", "sign"])["drive"].to_dict() == pytest.approx(expected)
    assert types["type"].duplicated().any() and types["drive"].abs().is_monotonic_decreasing
    assert types.groupby("sign")["share"].sum().tolist() == pytest.approx([1, 1])


def test_a_route_follows_the_spikes_and_not_the_wiring(relay_run):
    edges = relay_run.route("type=motor")
    assert set(zip(edges["pre"], edges["post"], strict=True)) == {
        ("sense (2)", "relay L"), ("sense (2)", "relay R"), ("relay L", "motor"), ("relay R", "motor"),
        ("brake", "motor"),
    }  # fmt: skip
    drivers = relay_run.drivers("type=motor").set_index("id")["drive"]
    last = edges[edges["post"] == "motor"]
    assert dict(zip(last["pre_ids"], last["drive"], strict=True)) == {(i,): d for i, d in drivers.items()}
    assert last["share"].tolist() == pytest.approx((last["drive"] / drivers[drivers > 0].sum()).tolist())
    merged = relay_run.route("type=motor", by="type", inhibitors=0)
    assert merged[["pre", "post", "pre_hop", "share"]].values.tolist() == [
        ["sense (2)", "relay (2)", 0, 1], ["relay (2)", "motor", 1, 1],
    ]  # fmt: skip
    assert relay_run.route("type=motor", max_hops=1).empty


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda run: run.rates(start_ms=20, stop_ms=20), "20 to 20 ms is empty"),
        (lambda run: run.rates(start_ms=50), "is empty"),
        (lambda run: run.rates(stop_ms=41), "ends after the trial"),
        (lambda run: run.rates(stop_ms=0.25), "whole number of 0.1 ms steps"),
        (lambda run: run.drivers(5), "no cell with the id 5"),
        (lambda run: run.drivers("class=out", "subclass"), "No cell has a subclass"),
        (lambda run: run.route(run.connectome.ids), "stimulated cell outside the read-out"),
    ],
)
def test_bad_questions_are_refused(run, ask, message):
    with pytest.raises(Error, match=message):
        ask(run)
