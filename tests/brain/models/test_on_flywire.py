"""What adaptation, noise and inhibition do on the real wiring, as the manual shows it."""

import pytest

from bitforbit import brain

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cns(shared):
    return brain.load(shared / "brain" / "flywire-783-partial")


def test_enough_adaptation_ends_the_ignition_that_an_odour_starts(cns):
    odour = brain.Poisson(cns.select("type=ORN_VM6"), 50, stop_ms=100)
    runs = [
        brain.simulate(cns, odour, 400, model=brain.LIF(adaptation_mv=mv), test_ignition=True)
        for mv in (1.5, 5)
    ]
    assert [run.ignited[0] for run in runs] == [True, False]
    assert [run.rates(ids="class=ALLN", start_ms=300)["rate_hz"].mean().round(-1) for run in runs] == [60, 0]


def test_on_a_noisy_baseline_an_inhibiting_type_lowers_its_targets_rates(cns):
    brake = cns.select("type=DNge031")
    targets = cns.partners(brake, min_synapses=20)["id"]
    model = brain.LIF(noise_mv=1.5, bias_mv=4, adaptation_mv=1.5, depression={"class=olfactory|ALLN": 0.2})
    control, braked = (
        brain.simulate(cns, brain.Current(brake, mv, 100), 500, model=model, test_ignition=not mv)
        for mv in (0, 40)
    )
    before, after = (run.rates(ids=targets, start_ms=100)["rate_hz"].mean() for run in (control, braked))
    assert after < before / 2 and braked.n_spikes == pytest.approx(control.n_spikes, rel=0.02)
    assert not control.ignited.any()
