"""`bitforbit study fuse`, on small arrays."""

import dataclasses
import json

import numpy as np
import psutil
import pytest

from bitforbit import audit
from bitforbit.cli.main import main
from bitforbit.core import cache
from bitforbit.studies.fuse import checks, implementations, run, speed, workloads
from bitforbit.studies.fuse.workloads import Sizes, Workload
from bitforbit.studies.harness.study import OURS, Options

WATER, PLATE = Workload(workloads.SHALLOW_WATER, (21, 19)), Workload(workloads.STENCIL, (21, 19))
TINY = Sizes({"steps": (WATER,)}, 0, (9, 8, 5), ())
GRAPH = """graph(%x : Double(64, strides=[1], requires_grad=0, device=cuda:0)):
  %y : Double(64, strides=[1], requires_grad=0, device=cuda:0) = aten::mul(%x, %x)
  %z : Double(64, strides=[1], requires_grad=0, device=cuda:0) = aten::neg(%y)
  return (%z)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "QUICK", TINY)
    monkeypatch.setattr(checks, "WORKLOADS", (PLATE,))

    def command(flags):
        status = main(f"study fuse --quick --out {tmp_path / 'study'} {flags}".split())
        saved = tmp_path / "study" / "study.json"
        return status, json.loads(saved.read_text()) if saved.exists() else None

    return command


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_command_checks_times_and_saves(device, command, tmp_path, capsys):
    pytest.importorskip("jax")
    flags = f"--device {device} --part bits --part steps --part groups --rival numpy --rival xla"
    status, found = command(flags)
    assert status == 0 and "skipped the groups" in capsys.readouterr().out
    ours, *baselines = found["laps"]
    assert [each["contender"] for each in baselines] == ["NumPy", "XLA"][device == "cuda" :]
    assert ours["same_bits"] and not baselines[-1]["same_bits"] and 0 < baselines[-1]["max_error"] < 1e-14
    for baseline in baselines:
        ratios = np.divide(baseline["samples_s"], ours["samples_s"])
        assert len(ratios) == 8 and baseline["our_lead"]["value"] == pytest.approx(np.median(ratios))
    assert {each.get("processes") for each in found["sameness"].values()} == {"pass", None}
    assert audit.verify(tmp_path / "study").ok


def spoilt(monkeypatch, victim, **changes):
    honest = implementations.candidate

    def candidate(name, *rest):
        return dataclasses.replace(honest(name, *rest), **changes if name == victim else {})

    monkeypatch.setattr(implementations, "candidate", candidate)


@pytest.mark.slow
def test_one_wrong_bit_of_ours_fails_the_study(command, monkeypatch):
    spoilt(monkeypatch, OURS, finish=lambda arrays: [np.nextafter(arrays[0], 9), *arrays[1:]])
    status, found = command("--device cpu --part steps --rival nnc")
    assert status == 1 and "bitforbit, CPU, values" in found["failures"][0]


@pytest.mark.slow
def test_a_baseline_that_cannot_compile_is_skipped_with_its_reason(command, monkeypatch):
    spoilt(monkeypatch, workloads.NUMPY, setup=lambda: 1 / 0)
    status, found = command("--device cpu --part steps --rival numpy")
    assert status == 0 and [each["contender"] for each in found["laps"]] == [OURS]
    assert "ZeroDivisionError" in found["skipped"][f"NumPy, CPU from {WATER.title} on"]


def test_a_workload_that_does_not_fit_in_memory_is_skipped(monkeypatch):
    little = psutil.virtual_memory()._replace(available=4e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    large = Workload(workloads.ISONEUTRAL, workloads.FOUR_MILLION)
    sizes = dataclasses.replace(TINY, workloads={"isoneutral": (large,)})
    found = run.run(sizes, Options("cpu", ["isoneutral"]), baselines=["NumPy"])
    assert not found.failures and not found.timings
    assert found.skipped[large.title].startswith("2 workers need 6.16 GB of memory, and 4 GB is free")


@pytest.mark.slow
def test_compiling_is_timed_apart_from_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITFORBIT_CACHE", str(tmp_path))
    assert speed.from_empty_cache(speed.first_call, "cpu", TINY.compiled_shape).kernels >= 1
    assert not cache.folder().exists()


@pytest.mark.slow
def test_groups_are_compiled_and_timed(tmp_path):
    (tmp_path / "square.ir").write_text(GRAPH)
    found = run.run(TINY, Options("cpu", ["groups"]), tmp_path / "square.ir", [])
    assert not found.failures and [each.count for each in found.compilations] == [
        len(found.groups[0].groups)
    ] == [1]


@pytest.mark.parametrize(
    "flags", ["--rival lazy", "--part all", "--device reference", "--seed -1", "--groups nowhere.ir"]
)
def test_bad_flags_are_refused_before_any_work(flags, command):
    assert command(flags) == (2, None)
