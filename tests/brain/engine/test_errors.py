"""Bad input is rejected before any work, with its cause."""

import numpy as np
import pytest
from support.circuits import circuit

from bitforbit import Error, brain
from bitforbit.brain import Events, Poisson, Silence


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: {"stimuli": Poisson([7], 10)}, "7"),
        (lambda: {"stimuli": Events([7], [0])}, "7"),
        (lambda: {"silence": [7]}, "7"),
        (lambda: {"record": [7]}, "7"),
        (lambda: {"traces": [7]}, "7"),
        (lambda: {"stimuli": Poisson([0.5], 10)}, "float64"),
        (lambda: {"stimuli": Poisson("class=x", 10)}, "select"),
        (lambda: {"stimuli": Poisson([0], -1)}, "finite rates"),
        (lambda: {"stimuli": Poisson([0], np.nan)}, "finite rates"),
        (lambda: {"stimuli": Poisson([0, 1], [1, 2, 3])}, "shape"),
        (lambda: {"stimuli": [Poisson([0], 6000), Poisson([0, 1], 6000)]}, "Cell 0 gets 12,000 Hz"),
        (lambda: {"stimuli": Poisson([0], 1, start_ms=5, stop_ms=2)}, "stops before it starts"),
        (lambda: {"stimuli": Poisson([0], [1, 2], bin_ms=0)}, "bin_ms is 0"),
        (lambda: {"stimuli": Silence([0], start_ms=0.05)}, "not a whole number"),
        (lambda: {"stimuli": Events([0, 1], [3])}, "2 ids and 1 steps"),
        (lambda: {"stimuli": Events([0], [-3])}, "count from 0"),
        (lambda: {"stimuli": [[0], 10]}, "Give a list of brain.Poisson"),
        (lambda: {"duration_ms": 0}, "at least one step"),
        (lambda: {"duration_ms": -1}, "duration_ms is -1"),
        (lambda: {"duration_ms": 1.05}, "Give 1 or 1.1"),
        (lambda: {"duration_ms": 1e12}, "1,000,000,000 steps"),
        (lambda: {"duration_ms": float("inf")}, "finite"),
        (lambda: {"duration_ms": "10"}, "finite number"),
        (lambda: {"duration_ms": 1e8, "traces": [0]}, "traces would hold"),
        (lambda: {"trials": 0}, "trials is 0"),
        (lambda: {"seed": -1}, "seed is -1"),
        (lambda: {"seed": 2**64}, "seed is"),
        (lambda: {"threads": 0}, "threads is 0"),
        (lambda: {"model": "hodgkin"}, "Choose malecns"),
        (lambda: {"device": "gpu"}, "no device 'gpu'"),
        (lambda: {"device": "cuda:999"}, "cuda:999"),
        (lambda: {"record": "all"}, "record is 'all'"),
        (lambda: {"parameters": {"delay": 2}}, "delay_ms"),
        (lambda: {"parameters": {"delay_ms": 0}}, "delay of 1 to"),
        (lambda: {"parameters": {"tau_membrane_ms": 0}}, "tau_membrane_ms is 0"),
        (lambda: {"stimuli": Poisson([0], 1, start_ms=10)}, "starts at 10 ms, after the trial of 10 ms"),
        (lambda: {"stimuli": Poisson([0], [1, 2], start_ms=50, bin_ms=1)}, "after the trial"),
        (lambda: {"stimuli": Silence([0], 200, 700)}, "after the trial"),
        (lambda: {"stimuli": Events([0, 1], [100, 300])}, "after the trial"),
        (lambda: {"parameters": {"tau_membrane_ms": 0.02}}, "unstable.*0.02 seconds, give 20"),
        (lambda: {"parameters": {"tau_synapse_ms": 0.005}}, "unstable.*0.005 seconds, give 5"),
        (lambda: {"parameters": {"tau_synapse_ms": 0.07}}, "unstable"),
        (lambda: {"parameters": {"dt_ms": 10, "delay_ms": 10, "refractory_ms": 0}}, "shorten dt_ms"),
        (lambda: {"trials": 10**9}, "1,000,000"),
        (lambda: {"trials": 10**6, "duration_ms": 10**6}, "steps in all"),
        (lambda: {"spill_dir": "no/such/folder"}, "not a folder"),
    ],
)
def test_bad_input_is_rejected(arguments, cause):
    def work(*_):
        pytest.fail("the simulation began")

    with pytest.raises(Error, match=cause):
        brain.simulate(
            circuit([1, 1]), **{"duration_ms": 10, "device": "cpu", "progress": work} | arguments()
        )


def test_too_many_spike_counts_are_rejected():
    with pytest.raises(Error, match="fewer trials"):
        brain.simulate(circuit([1] * 1000), Poisson(np.arange(1000), 50), trials=10**6)


@pytest.mark.parametrize("call", [brain.simulate, brain.prepare, brain.Simulation])
def test_a_connectome_without_signs_is_rejected(call):
    edges = {"pre": [1], "post": [2], "weight": [5]}
    unsigned = brain.Connectome.from_frames({"id": [1, 2], "transmitter": [None, None]}, edges)
    with pytest.raises(Error, match=r"cannot be simulated.*transmitter"):
        call(unsigned)


def test_a_path_is_no_connectome():
    with pytest.raises(Error, match=r"brain\.load"):
        brain.simulate("flywire")
