import subprocess
import sys
from pathlib import Path

import pytest

from bitforbit.fuse.torchscript import ScriptGraph

GRAPH = """graph(%x : Float(6, 5, strides=[1, 8], requires_grad=0, device=cuda:0), %alpha : int):
  %y : Tensor = aten::{}(%x)
  %z : Tensor = aten::add(%x, %y, %alpha)
  return (%z)
"""
QUICK = "--device cpu --seconds 0"


@pytest.fixture
def log(bitforbit):
    Path("graphs.py").write_text(f"ir = {[GRAPH.format(name) for name in ('neg', 'inverse', 'abs')]}")


@pytest.mark.slow
def test_bench_times_the_chosen_graphs_beside_eager(bitforbit, log):
    pytest.importorskip("torch")
    result = bitforbit(f"fuse bench graphs.py --id 2 0 --rival eager --rival nvfuser {QUICK}")
    rows = [line.split() for line in result.out.splitlines() if "graphs.py" in line]
    assert result.status == 0 and [row[0] for row in rows] == ["2", "0"] and "equal" in rows[0]
    assert "Every graph: nvFuser was skipped, as it needs a GPU." in result.out


def test_without_pytorch_bench_checks_against_the_interpreter(bitforbit, log, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = bitforbit(f"fuse bench --id 0 2 graphs.py --seed 3 --json {QUICK}")
    first, _ = result.json["groups"]
    assert (result.status, result.json["seed"], list(result.json["totals"])) == (0, 3, ["bitforbit"])
    assert first["runs"]["bitforbit"]["agreement"]["against"] == "the NumPy interpreter"
    assert list(first["skipped"]) == ["eager", "NNC", "nvFuser", "Inductor"]
    assert "bitforbit[rivals]" in first["skipped"]["NNC"] and first["bytes_moved"] == 240


def test_bench_exits_with_1_when_our_result_is_wrong(bitforbit, log, monkeypatch):
    monkeypatch.setattr(ScriptGraph, "__call__", lambda self, *args: self.reference(*args) + 1)
    result = bitforbit(f"fuse bench graphs.py --id 0 --rival none {QUICK}")
    assert result.status == 1 and "WRONG" in result.out and "30 elements of result 0" in result.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench graphs.py --id 1", "graphs.py, line 1: aten::inverse is not supported"),
        ("bench graphs.py --id 3", "no graph 3. Choose from 0 to 2"),
        ("bench graphs.py --rival xla", "no baseline 'xla'"),
        ("bench graphs.py --device reference", "too slow"),
        ("bench graphs.py --seed -1", "seed"),
        ("bench graphs.py --seconds nan", "--seconds"),
        ("show graphs.py other.py", "2 paths"),
        ("show missing.ir", "Cannot read missing.ir"),
        ("show --device tpu", "'tpu'"),
    ],
)
def test_bad_input_exits_with_2(bitforbit, log, line, message):
    result = bitforbit(f"fuse {line} --json")
    assert result.status == 2 and message in result.json["error"]


def test_a_graph_that_cannot_run_is_reported_and_the_others_go_on(bitforbit, log):
    for line, key in (f"bench graphs.py --rival none {QUICK}", "groups"), ("show graphs.py", "graphs"):
        result = bitforbit(f"fuse {line} --json")
        assert result.status == 0 and [each["id"] for each in result.json[key]] == [0, 2]
        assert "aten::inverse is not supported" in result.json["refused"]["1"]


def test_show_prints_the_plan_and_the_source_of_either_device(bitforbit, log):
    shown = bitforbit("fuse show graphs.py --id 0 --device cuda").out
    assert "%x : float32(6, 5)" in shown and "1 kernel, 240 bytes moved" in shown and "__global__" in shown
    samples = bitforbit("fuse show --device cpu --json").json["graphs"]
    assert [len(each["inputs"]) for each in samples] == [2, 2, 5]
    assert all(each["kernels"] == 1 and "define void" in each["explanation"] for each in samples)


def test_help_loads_nothing_heavy():
    code = """import sys
from bitforbit.cli.main import main
assert main(["fuse"]) == main(["fuse", "bench", "--help"]) == main(["fuse", "show", "--help"]) == 0
assert not {"torch", "numba", "llvmlite", "bitforbit.fuse"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
