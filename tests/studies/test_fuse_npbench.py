"""The NPBench part of `study fuse`, on a small work tree in its layout."""

import json

import numpy as np
import pytest

from bitforbit import Error
from bitforbit.cli.main import main
from bitforbit.studies.fuse.npbench import suite

INITIALISE = "import numpy as np\ndef initialize(N):\n    return np.random.rand(N), np.zeros(N)\n"
SCALE = "def kernel(x, y):\n    y[:] = 2 * x\n"
KERNELS = {
    "scale": {
        "numpy": SCALE,
        "numba_n": "import numba\n@numba.njit\n" + SCALE.replace("2 * x", "2 * x\n    y[0] = 9"),
        "jax": "def kernel(x, y):\n    return 2 * x\n",
        "jax_lib": "raise ImportError",
    },
    # This shows the last bits of tanh, which are not NumPy's.
    "wrong": {"numpy": "import numpy as np\n" + SCALE.replace("2 * x", "np.tanh(x) * 2.0**56 % 64")},
    "broken": {"numpy": "def kernel(x, y):\n    1 / 0\n"},
}


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "bench_info").mkdir()
    for name, versions in KERNELS.items():
        folder = tmp_path / "npbench" / "benchmarks" / "made" / name
        folder.mkdir(parents=True)
        (folder / f"{name}.py").write_text(INITIALISE)
        for version, source in versions.items():
            (folder / f"{name}_{version}.py").write_text(source)
        info = {
            "relative_path": f"made/{name}", "module_name": name, "func_name": "kernel",
            "parameters": {"S": {"N": 500}}, "input_args": ["x", "y"], "output_args": ["y"],
            "init": {"func_name": "initialize", "input_args": ["N"], "output_args": ["x", "y"]},
        }  # fmt: skip
        (tmp_path / "bench_info" / f"{name}.json").write_text(json.dumps({"benchmark": info}))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_are_checked_and_timed_and_only_our_wrong_result_fails(tree, device, capsys):
    pytest.importorskip("jax")
    status = main(
        f"study fuse --part npbench --npbench {tree} --device {device} --out {tree / 'out'}".split()
    )
    found = json.loads((tree / "out" / "study.json").read_text())
    assert status == 1 and found["failures"] and "NPBench in all" in capsys.readouterr().out
    assert all(each.startswith("NPBench's wrong: bitforbit") for each in found["failures"])
    assert "ZeroDivisionError" in found["skipped"]["NPBench's broken"]
    scale = [runs for runs in found["npbench"] if runs["kernel"] == "scale"]
    assert scale[0]["laps"]["bitforbit"]["digest"] == scale[0]["laps"]["NumPy"]["digest"]
    if device == "cpu":
        assert scale[0]["laps"]["XLA"]["version"] == "jax" and "off by" in scale[0]["problems"]["Numba"]
    else:
        assert scale[1]["cpu_bits"] is True
    assert not list(tree.rglob("*.pyc"))


def test_a_result_is_judged_by_npbenchs_rule(tree):
    kernel, wanted = suite.kernels(tree)[0], np.array([1e200, 0, np.nan, np.inf])
    assert kernel.accepts(wanted + np.array([0, 1, 0, 0]), wanted)
    assert not kernel.accepts(wanted * 1.001, wanted)
    assert not kernel.accepts(np.array([1e200, 0, 0, np.inf]), wanted)


def test_a_folder_that_is_no_work_tree_is_refused(tree):
    with pytest.raises(Error, match="has no bench_info"):
        suite.kernels(tree / "npbench")
    (tree / "bench_info" / "scale.json").write_text("{}")
    with pytest.raises(Error, match=r"scale\.json describes no kernel"):
        suite.kernels(tree)
