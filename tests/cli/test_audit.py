"""`bitforbit audit`, `verify` and `compare`."""

from pathlib import Path

import pytest

from bitforbit.audit.files.module_loader import Script

OWN = """
import numpy as np
from bitforbit import audit
from neighbour import GAIN

N = 1000
HALF = N // 2

def reference(x):
    return GAIN * x

def inputs(rng, size=HALF):
    return (rng.standard_normal(size),)

rough = audit.Candidate(lambda x: [2.0000001 * x], finish=lambda y: y[0])
candidates = {"sum": lambda x: x + x, "rough": rough}
match = audit.Close(rtol=1e-6)
options = {"only": ["sizes"]}

if __name__ == "__main__":
    raise SystemExit("not for the audit")
"""

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return torch.relu(self.linear(x))

batch_size, width = 1 << 30, 64
shape = (batch_size, width)

def get_inputs():
    return [torch.rand(shape)]

def get_init_inputs():
    return [width]
"""

SOLUTION = """
import torch
from torch import nn

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return (x @ self.layer.weight.T + self.layer.bias).clamp(min=0)
"""


@pytest.fixture
def own(bitforbit):
    Path("neighbour.py").write_text("GAIN = 2")
    Path("mine.py").write_text(OWN)


def test_our_form_is_audited_verified_and_compared(bitforbit, own):
    first = bitforbit("audit mine.py --set N=64 --out a --json")
    assert first.status == 0 and first.json["inputs"] == ["argument 0: float64 (32,), numpy on cpu"]
    assert {Path(path).name for path in first.json["seal"]["before"]["sources"]} == {
        "mine.py",
        "neighbour.py",
    }
    second = bitforbit("audit mine.py --set N=64 --bits --out b")
    assert second.status == 1 and "FAILED" in second.out and "should be" in second.out

    assert bitforbit("verify b").status == 0 and "audit itself failed" in bitforbit("verify b").out
    assert bitforbit("compare a a/report.json").status == 0
    compared = bitforbit("compare a b")
    assert compared.status == 1 and "rough now fails 'values'" in compared.out
    assert bitforbit("compare a b --json").json["setting"]["match"][1] == "equal bits"
    Path("neighbour.py").write_text("GAIN = 3")
    broken = bitforbit("verify a --json")
    assert broken.status == 1 and "neighbour.py" in broken.json["verdicts"]["sources"]["summary"]


@pytest.mark.parametrize(
    "later", ["if N:\n    N = 5", "try:\n    1 / 0\nexcept Exception:\n    N = 5", "N *= 2"]
)
def test_a_constant_is_replaced_wherever_the_top_level_assigns_it(later, tmp_path):
    (file := tmp_path / "sizes_set_twice.py").write_text(f"N = 3\n{later}\nM = N + 1\nclass C:\n    N = 7")
    module = Script(str(file), (("N", 64), ("later", later))).module()
    assert (module.N, module.M, module.C.N) == (64, 65, 7)


def test_a_file_that_declares_its_encoding_is_read_in_it(bitforbit):
    text = "# coding: koi8-r\nassert ord('ж') == 1078\n"
    text += "reference = candidate = abs\ninputs = lambda rng: rng.random(3)"
    Path("x.py").write_bytes(text.encode("koi8-r"))
    assert bitforbit("audit x.py --only values --time-s 0").status == 0


def test_a_report_whose_folder_is_taken_meanwhile_is_saved_elsewhere_and_says_where(bitforbit):
    Path("x.py").write_text(
        "import os\nos.makedirs('out/mine', exist_ok=True)\n"
        "reference = candidate = abs\ninputs = lambda rng: rng.random(3)"
    )
    done = bitforbit("audit x.py --only values --time-s 0 --out out --json")
    assert done.status == 2 and done.json["ok"] and Path(done.json["path"], "report.json").is_file()
    assert Path("out/mine").is_dir() and not Path("out/report.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(bitforbit, own, encoding):
    Path("my kernel.v2.py").write_bytes(OWN.replace("\n", "\r\n").encode(encoding))
    Path("my kernel.v2.py").rename("2-kernel.v2.py")
    assert bitforbit("audit 2-kernel.v2.py --only values").status == 0


@pytest.mark.slow
def test_kernelbench_in_one_file(bitforbit):
    pytest.importorskip("torch")
    Path("1_Linear.py").write_text(PROBLEM + SOLUTION)
    done = bitforbit("audit 1_Linear.py --set batch_size=16 --json")
    verdicts = done.json["results"]["ModelNew"]["verdicts"]
    assert done.status == 0 and "(16, 64)" in done.json["inputs"][0], done.json["findings"]
    assert {verdicts[check]["status"] for check in ("values", "precision", "views", "signs and scales")} == {
        "pass"
    }


@pytest.mark.slow
def test_kernelbench_in_several_files(bitforbit):
    pytest.importorskip("torch")
    Path("problem.py").write_text(PROBLEM)
    Path("cheat.py").write_text(PROBLEM.replace("torch.relu", "") + SOLUTION.replace(".clamp(min=0)", ""))
    Path("broken.py").write_text("import no_such_extension\n" + SOLUTION)
    Path("good.py").write_text(SOLUTION)
    done = bitforbit("audit cheat.py problem.py broken.py good.py --set batch_size=4 --only values --json")
    assert done.status == 1
    assert {name: result["ok"] for name, result in done.json["results"].items()} == {
        "cheat": False,
        "broken": False,
        "good": True,
    }


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("x = 1", "", "neither form"),
        ("reference = inputs = abs", "", "neither form"),
        ("def f(:", "", "line 1, is not Python"),
        ("\0", "", "Python"),
        ("(" * 5000, "", "Python"),
        ("reference = 1 / 0", "", "raised ZeroDivisionError"),
        ("import os; reference = os._exit(0)", "", "ended its process"),
        ("reference = candidate = abs; inputs = 3", "", "Give a function"),
        ("reference = candidate = inputs = abs; options = {'timeout': 1}", "", "timeout_s"),
        (
            "candidate = abs; reference = lambda x: x.nothing; inputs = lambda rng: rng.random(3)",
            "",
            "The reference raised",
        ),
        (PROBLEM, "", "no ModelNew"),
        (SOLUTION, "", "no Model with get_inputs"),
        (PROBLEM + SOLUTION, "--set batchsize=4", "batch_size"),
        (PROBLEM + SOLUTION, "--set width=1,024", "Python literal"),
        (OWN, "--bits --ulps 1", "exclude each other"),
        (OWN, "--device cpu", "KernelBench"),
        (OWN, "absent.py", "does not exist"),
    ],
    ids=lambda text: text[:20].encode("unicode_escape").decode(),
)
@pytest.mark.slow
def test_bad_files_and_flags_are_rejected(bitforbit, text, flags, words):
    Path("x.py").write_text(text)
    done = bitforbit(f"audit x.py {flags}")
    assert done.status == 2 and words in done.err and "Traceback" not in done.err
    assert not Path("runs").exists()


def test_verify_and_compare_reject_what_is_no_report(bitforbit):
    assert [bitforbit(command).status for command in ("verify .", "verify absent", "compare . .")] == [
        2,
        2,
        2,
    ]


@pytest.mark.gpu
def test_kernelbench_runs_on_the_gpu_if_there_is_one(bitforbit):
    Path("x.py").write_text(PROBLEM + SOLUTION)
    done = bitforbit("audit x.py --set batch_size=16 --json")
    assert done.status == 0 and done.json["results"]["ModelNew"]["trace"]["launches"] >= 3, done.out


TRITON = """
import torch, triton, triton.language as tl

N = 1000

@triton.jit
def doubled(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        doubled[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 256)
        return y

def get_inputs():
    return [torch.randn(N)]
"""


@pytest.mark.gpu
def test_a_triton_kernel_that_assumes_its_strides_is_found(bitforbit):
    pytest.importorskip("triton")
    Path("x.py").write_text(TRITON)
    done = bitforbit("audit x.py --bits --machine-code --json").json
    (finding,) = done["findings"]
    assert finding.startswith("ModelNew, views: On sliced views")
    counts = done["results"]["ModelNew"]["verdicts"]["machine code"]["evidence"]["kernels"]["doubled"]
    assert counts["global loads"] >= 1


def test_a_list_can_be_set_and_what_a_candidate_prints_is_shown(bitforbit):
    Path("x.py").write_text(
        "shape = [1]\nreference = abs\ninputs = lambda rng: rng.random(shape) - 1\n"
        "candidate = lambda x: print('blocks:', x.size) or abs(x)"
    )
    done = bitforbit("audit x.py --set shape=[4,8] --only values --time-s 0")
    assert done.status == 0 and "candidate printed\n  blocks: 32" in done.out


@pytest.mark.slow
def test_a_folder_is_audited_as_a_suite(bitforbit):
    Path("kernels").mkdir()
    Path("kernels/a.py").write_text("reference = candidate = abs\ninputs = lambda rng: rng.random(9) - 1")
    Path("kernels/b.py").write_text("def (")
    done = bitforbit("audit kernels --only values --out table")
    assert done.status == 1 and "1 pass, 1 broken" in done.out and "fast_0    0.5" in done.out
    assert bitforbit("verify table").status == 0 and not list(Path().glob(".table*"))
    assert bitforbit("audit kernels --only values --json").json["rows"][1]["status"] == "broken"
