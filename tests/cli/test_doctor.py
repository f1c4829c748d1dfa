import importlib
import os

import pytest
from fuse.conftest import ROUGH_RECIPROCAL
from support import emulation

from bitforbit.brain import golden
from bitforbit.cli import doctor


@pytest.mark.slow
def test_the_doctor_finds_every_device_right(bitforbit):
    result = bitforbit("doctor --json")
    assert (result.status, result.json["passed"]) == (0, True)
    assert [device["name"] for device in result.json["devices"]][:2] == ["reference", "cpu"]
    assert all(device["checks"] for device in result.json["devices"]) and "numba" in result.json["versions"]
    assert (result.json["cuda_problem"] is None) == (len(result.json["devices"]) > 2)


@pytest.mark.parametrize(
    ("check", "shown"),
    [
        (lambda device: {"flush": device != "cpu"}, "WRONG: flush"),
        (lambda _: 1 / 0, "FAILED: ZeroDivisionError"),
    ],
)
def test_the_doctor_fails_on_a_faulty_device(bitforbit, monkeypatch, check, shown):
    monkeypatch.setattr(doctor, "ENGINES", ["brain"])
    monkeypatch.setattr(golden, "check", check)
    result = bitforbit("doctor")
    assert result.status == 1 and shown in result.out


def test_the_doctor_works_where_python_cannot_be_started(bitforbit, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "ENGINES", ["brain", "brain"])
    monkeypatch.setattr(golden, "check", lambda device: {"flush": True})
    monkeypatch.setattr("bitforbit.core.pool.thread_count", lambda: 2)
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    result = bitforbit("doctor")
    assert result.status == 0 and "all 1 right" in result.out


@pytest.mark.skipif(os.name != "posix", reason="this needs POSIX permissions")
def test_the_doctor_says_why_the_cache_is_not_used(bitforbit, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "ENGINES", ["brain"])
    monkeypatch.setattr(golden, "check", lambda device: {"flush": True})
    monkeypatch.setenv("BITFORBIT_CACHE", str(tmp_path))
    tmp_path.chmod(0o777)
    result = bitforbit("doctor")
    assert result.status == 0 and "all 1 right" in result.out and f"can write to {tmp_path}" in result.out


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fuse", "softmax"])
def test_the_array_engines_checks_reach_a_gpu(engine):
    with emulation.gpu(header=ROUGH_RECIPROCAL, optimise="-O0") as card:
        assert all(importlib.import_module(f"bitforbit.{engine}.golden").check("cuda").values())
        assert len(card.launches) >= 3


@pytest.mark.gpu
def test_every_engine_has_its_digests_on_a_gpu(bitforbit):
    gpu = bitforbit("doctor --json").json["devices"][2]
    assert (
        gpu["passed"] and {"a fused clamp", "softmax of ragged rows", "a moving rig"} < gpu["checks"].keys()
    )
