from dataclasses import replace
from pathlib import Path

import pytest

from bitforbit import brain
from bitforbit.brain import _simulate
from bitforbit.cli import demo


@pytest.fixture
def small_demo(monkeypatch):
    for name, value in {
        "NEURONS": 2000,
        "EDGES": 100_000,
        "HZ": 200,
        "DURATION_MS": 40,
        "CHECKED_MS": 20,
    }.items():
        monkeypatch.setattr(demo, name, value)


@pytest.mark.usefixtures("small_demo")
@pytest.mark.slow
def test_the_demo_runs_twice_and_replays(bitforbit):
    data, text = bitforbit("demo --json"), bitforbit("demo")
    assert (data.status, text.status, data.json["passed"]) == (0, 0, True)
    assert data.json["spikes"] > data.json["reference"]["spikes"] > 0
    assert data.json["digest"] in text.out and "synthetic" in text.out
    assert "identical for 20 ms" in Path(data.json["report"]).read_text()
    assert brain.replay(data.json["path"], device="reference")


@pytest.mark.usefixtures("small_demo")
@pytest.mark.parametrize(
    ("fault", "what"), [({"refractory_ms": 9}, "spikes"), ({"synapse_mv": 0.2750001}, "state")]
)
@pytest.mark.slow
def test_the_demo_fails_on_a_faulty_device(bitforbit, monkeypatch, fault, what):
    right = _simulate.simulate

    def faulty(*arguments, device, **options):
        parameters = replace(brain.Parameters(), **({} if device == "reference" else fault))
        return right(*arguments, device=device, parameters=parameters, **options)

    monkeypatch.setattr(_simulate, "simulate", faulty)
    result = bitforbit("demo")
    assert result.status == 1 and f"DIFFERENT. First difference in the {what}" in result.out
