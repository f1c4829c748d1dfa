import pytest

from bitforbit import brain


@pytest.fixture(scope="session")
def relay():
    """A synthetic circuit with known answers. Only the relay carries the senses to the motor cells.

    sense (1, 2) -> relay (3, 4) -> motor (7, 8);  sense -> brake (5) -| motor;  sense -> idler (6);
    loner (9) -> motor, but nothing drives it.
    """
    types = ["sense", "sense", "relay", "relay", "brake", "idler", "motor", "motor", "loner"]
    transmitters = ["gaba" if name == "brake" else "acetylcholine" for name in types]
    edges = [(pre, post, 60) for pre in (1, 2) for post in (3, 4, 5, 6)]
    edges += [(pre, post, weight) for pre, weight in [(3, 90), (4, 90), (5, 50), (9, 200)] for post in (7, 8)]
    pre, post, weight = zip(*edges, strict=True)
    neurons = {"id": range(1, 10), "type": types, "transmitter": transmitters}
    return brain.Connectome.from_frames(neurons, {"pre": pre, "post": post, "weight": weight})


@pytest.fixture(scope="session")
def on_relay(relay):
    def experiment(**keys):
        stimuli = [{"cells": "type=sense", "hz": 150}]
        usual = {"duration_ms": 200, "trials": 8, "stimuli": stimuli, "readouts": "type=motor"}
        return brain.Experiment(relay, **{**usual, "ignition": {"test": "none"}, **keys})

    return experiment


@pytest.fixture(scope="session")
def small():
    return brain.synthetic(1500)


@pytest.fixture(scope="session")
def taste(small):
    """A screen of 25 conditions on a synthetic brain."""
    return brain.Experiment(
        small,
        duration_ms=60,
        trials=3,
        seed=5,
        stimuli={"cells": "class=gustatory", "hz": 200},
        readouts=["superclass=cb_motor", "superclass=descending_neuron"],
        screen={"action": "silence", "most_active": 24, "latencies": True},
        ignition={"test": "none"},
    )


@pytest.fixture(scope="session")
def taste_digest(taste):
    return brain.screen(taste, device="cpu").digest
