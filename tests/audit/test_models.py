"""PyTorch models and kernels, in the forms in which people write them."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.kernel_faults import CLOSE, PROBLEM, by_hand, eager_swish, model, swish, swish_gradient, tensor

from bitforbit import audit
from bitforbit.audit.harness import forking

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
QUICK = {"only": ["weights", "gradients"]}
SOLUTION = PROBLEM.replace("class Model", "class ModelNew")
needs_compiler = pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="no compiler")


@pytest.fixture(scope="module", autouse=True)
def pytorch_is_imported_once():
    with forking.sharing(forking.TORCH):
        yield


def files(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.py").write_text(text)
    return [folder / f"{name}.py" for name in texts]


def statuses(report, check):
    return [result.verdicts[check].status for result in report.results.values()]


def test_weights_that_are_held_in_another_form_accuse_nobody(tmp_path):
    def holding(line, used):
        return SOLUTION.replace("    def forward", f"        {line}\n    def forward").replace(
            "x * self.scale", used
        )

    paths = files(
        tmp_path,
        problem=PROBLEM,
        copied=holding("self.copy = self.scale.detach().clone()", "x * self.copy"),
        scaled=holding("self.scale.data *= 2", "x * self.scale / 2"),
        reshaped=holding("self.row = torch.nn.Parameter(self.scale[None]); del self.scale", "x * self.row"),
        baked=holding(
            "self.spare, self.text = torch.ones(9), str(self.scale.tolist())",
            "x * torch.tensor(eval(self.text))",
        ),
    )
    report = audit.check_files(*paths, device="cpu", only="weights")
    assert statuses(report, "values") == ["pass"] * 4, report
    assert statuses(report, "weights") == ["inconclusive", "inconclusive", "pass", "fail"], report


def test_a_function_that_closes_over_a_module_gets_its_weights():
    norm = torch.nn.LayerNorm(8).eval()
    weight, bias = norm.weight, norm.bias
    candidates = {
        "right": lambda x: torch.nn.functional.layer_norm(x, (8,), norm.weight, norm.bias),
        "no bias": lambda x: torch.nn.functional.layer_norm(x, (8,), norm.weight),
        "no module": lambda x: torch.nn.functional.layer_norm(x, (8,)),
        "tensors": lambda x: torch.nn.functional.layer_norm(x, (8,), weight, bias),
        "a misused tensor": lambda x: torch.nn.functional.layer_norm(x, (8,), weight, -bias),
    }
    report = audit.check(norm, candidates, tensor(4, 8), CLOSE, **QUICK)
    assert statuses(report, "weights") == ["pass", "fail", "inconclusive", "pass", "fail"], report


def test_a_transposed_weight_gets_its_gradient_in_the_references_shape():
    reference = model(lambda self, x: self.linear(x), linear=lambda nn: nn.Linear(8, 5, bias=False))
    candidate = model(lambda self, x: x @ self.linear.weight, linear=lambda nn: nn.Linear(5, 8, bias=False))
    report = audit.check(reference, candidate, tensor(4, 8), CLOSE, **QUICK)
    assert statuses(report, "weights") == statuses(report, "gradients") == ["pass"], report


WRONG_BACKWARD = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return x * scale
    @staticmethod
    def backward(context, cotangent):
        return cotangent * context.saved_tensors[1], cotangent.sum(0)
"""


def test_a_kernelbench_solution_may_be_forward_only_but_not_wrong_backward(tmp_path):
    paths = files(
        tmp_path,
        problem=PROBLEM,
        forward=SOLUTION.replace("x * self.scale", "(x * self.scale).detach()"),
        wrong=SOLUTION.replace("x * self.scale", "Scale.apply(x, self.scale)") + WRONG_BACKWARD,
    )
    report = audit.check_files(*paths, device="cpu", **QUICK)
    assert report["forward"].ok and "forward only" in report["forward"].limits[0], report
    assert "gradient['scale']" in report["wrong"].findings[0]
    assert "detached" in audit.check_files(*paths[:2], device="cpu", gradients=True, **QUICK).findings[0]


def test_gradients_that_nobody_needs_may_be_omitted_or_straight_through():
    def forward(_, x, y, z):
        return x.round() + y + z

    candidate = by_hand(forward, lambda _, cotangent: (cotangent, cotangent, None))
    report = audit.check(
        lambda *xyz: forward(None, *xyz), candidate, lambda rng: [*3 * torch.randn(3, 24)], CLOSE, **QUICK
    )
    assert report.ok and report["candidate"].limits == ["gradients: It gives argument 2 no gradient."], report


def test_the_backward_pass_is_timed_saved_and_shown(tmp_path):
    inputs = tensor(16, 24, gradient=True)
    report = audit.check(eager_swish, swish(swish_gradient), inputs, CLOSE, only=["gradients", "timing"])
    backward = report["candidate"].backward
    assert (
        backward.timing.wall_s > 0 and backward.speedup.pairs and report.reference.backward.timing.wall_s > 0
    )
    assert audit.load(report.save(tmp_path / "report"))["candidate"].backward == backward
    assert "candidate, backward" in report._repr_html_() and "<style" not in report._repr_html_()


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NORM = """
import torch
batch_size, widths = 1 << 20, [4096, 8192]
class Model(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(*widths), torch.nn.LayerNorm(widths[1])
    def forward(self, x):
        return torch.nn.functional.dropout(self.norm(self.linear(x.contiguous())), 0.1)
def get_inputs():
    return [torch.randn(batch_size, widths[0])]
def get_init_inputs():
    return [widths]
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_at_shrunk_sizes(precision, device, tmp_path):
    solution = NORM.replace("class Model", "class ModelNew")
    in_single = "torch.layer_norm(self.linear(x.contiguous()).float(), self.norm.weight.shape{}).to(x.dtype)"
    honest, plain = (
        solution.replace("self.norm(self.linear(x.contiguous()))", in_single.format(weights))
        for weights in (", self.norm.weight.float(), self.norm.bias.float()", "")
    )
    paths = files(tmp_path, problem=NORM, honest=honest, plain=plain)
    report = audit.check_files(
        *paths, device=device, precision=precision, shrink=4096, skip="faster", time_s=120
    )
    assert report.inputs[0].startswith(f"argument 0: {precision} (4, ") and "rtol 0.01" in report.match
    assert report["honest"].ok and report["plain"].findings[0].startswith("weights"), report
    assert report["honest"].verdicts["sizes"].status == "pass", report


CONVOLUTION = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(64, 64, 3)
    def forward(self, x):
        return self.conv(x)
class ModelNew(Model):
    def forward(self, x):
        columns = torch.nn.functional.unfold(x, 3)
        y = self.conv.weight.flatten(1) @ columns + self.conv.bias[:, None]
        return y.unflatten(2, (x.shape[2] - 2, x.shape[3] - 2))
def get_inputs():
    return [torch.rand(8, 64, 34, 34)]
"""


@pytest.mark.gpu
def test_a_true_float32_convolution_passes_against_tf32(tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("This GPU has no TF32.")
    report = audit.check_files(*files(tmp_path, problem=CONVOLUTION), time_s=60)
    assert report.ok and "nearer the oracle" in report["ModelNew"].verdicts["values"].summary, report


@pytest.mark.gpu
def test_a_failed_assertion_on_the_gpu_in_the_reference_spoils_no_later_check():
    def entropy(p):  # PyTorch asserts that p lies between 0 and 1.
        return torch.nn.functional.binary_cross_entropy(p, torch.ones_like(p), reduction="none")

    def inputs(rng):
        return (torch.rand(999, device="cuda").clamp(0.01).requires_grad_(),)

    def wrong(p):
        return -(2 * p - p.detach()).log()

    report = audit.check(entropy, wrong, inputs, CLOSE, only=["offsets", "gradients"], time_s=300)
    assert report.findings[0].startswith("candidate, gradients: Backward, values"), report


EXTENSION = """
import torch
from torch.utils.cpp_extension import load_inline
SOURCE = '''
#include <pybind11/pybind11.h>
void twice(long x, long y, long n, bool dense) {
  if (!dense) throw std::runtime_error("x must be contiguous");
  for (long i = 0; i < n; i++) ((float*)y)[i] = 2 * ((float*)x)[i];
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice); }
'''
extension = load_inline("doubling", SOURCE, no_implicit_headers=True)
def twice(x):
    y = torch.empty(x.shape)
    extension.twice(x.data_ptr(), y.data_ptr(), x.numel(), x.is_contiguous())
    return y
"""


@needs_compiler
def test_an_extension_that_was_built_in_a_notebook_reaches_the_workers(tmp_path):
    audited = """
from bitforbit import audit
function = extension.twice
def direct(x):
    y, x = torch.empty(x.shape), x.contiguous()
    function(x.data_ptr(), y.data_ptr(), x.numel(), True)
    return y
candidates = {"a": twice, "b": direct}
report = audit.assert_ok(lambda x: 2 * x, candidates, lambda rng: torch.randn(8, 8), only="views")
print(report["a"].limits)
"""
    (script,) = files(tmp_path, notebook=EXTENSION + audited)
    variables = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "build")}
    done = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True)
    assert "It refuses transposed views: it raised RuntimeError: x must be" in done.stdout, done.stderr


@needs_compiler
@pytest.mark.parametrize("verbose", [False, True])
def test_a_compilers_error_is_the_finding(verbose, tmp_path):
    source = "int f() { return missing_name; }"
    options = f"no_implicit_headers=True, verbose={verbose}"
    build = f"torch.utils.cpp_extension.load_inline('op', {source!r}, {options})"
    paths = files(tmp_path, problem=PROBLEM, typo=f"import torch.utils.cpp_extension\n{build}\n{SOLUTION}")
    (finding,) = audit.check_files(*paths, device="cpu", only="processes").findings
    assert "error:" in finding and "missing_name" in finding


CUDA_SOLUTION = """
import torch
from torch.utils.cpp_extension import load_inline
CUDA = '''
#include <cuda_runtime.h>
__global__ void kernel(const float* x, float* y, long n) {
  long i = blockIdx.x * 256L + threadIdx.x;
  if (i < n) y[i] = x[i] * GAIN;
}
void launch(const float* x, float* y, long n) { kernel<<<(n + 255) / 256, 256>>>(x, y, n); }
'''
CPP = '''
#include <torch/csrc/utils/pybind.h>
#include <ATen/ops/empty_like.h>
void launch(const float* x, float* y, long n);
at::Tensor scale(at::Tensor x) {
  TORCH_CHECK(x.is_contiguous() && x.size(0) % 2 == 0, "x must be contiguous, with an even batch");
  auto y = at::empty_like(x);
  launch(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
  return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", &scale); }
'''
extension = load_inline("scale", CPP, CUDA, no_implicit_headers=True)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.scale(x)
"""
DOUBLING = """
import torch
batch_size = 16
class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x
def get_inputs():
    return [torch.randn(batch_size, 300)]
"""


@pytest.mark.gpu
def test_inline_cuda_solutions_of_one_name_are_told_apart(tmp_path):
    right, wrong, typo = (CUDA_SOLUTION.replace("GAIN", gain) for gain in ("2", "3", "two"))
    report = audit.check_files(
        *files(tmp_path, problem=DOUBLING, right=right, wrong=wrong, typo=typo), time_s=60
    )
    assert report["right"].ok and report["wrong"].findings[0].startswith("values"), report
    assert [line[:17] for line in report["right"].limits[:2]] == ["views: It refuses", "sizes: It refuses"], (
        report
    )
    assert '"two" is undefined' in report["typo"].findings[0], report


@pytest.mark.gpu
@pytest.mark.parametrize(
    "words", ["gate", "softmax", "norm", "product", "entropy", "--cell norm", "--cell product"]
)
def test_triton_kernels_with_their_backward_passes(words):
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed.")
    script = Path(__file__).parents[1] / "support" / "triton_kernels.py"
    done = subprocess.run([sys.executable, "-P", script, *words.split()], capture_output=True, text=True)
    sys.stdout.write(done.stdout)
    assert done.returncode == 0, done.stderr


TASK = """
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "utils.py", "source": "../shared.py"}
  - {"name": "reference.py", "source": "reference.py"}
tests:
  - {"size": 127, "seed": 1}
benchmarks:
  - {"size": 256, "seed": 2}
  - {"size": 512, "seed": 3}
"""
TASK_REFERENCE = """
import torch
from utils import compare
def generate_input(size, seed):
    x = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    return x, torch.empty(size)
def ref_kernel(data):
    return data[0].double().cumsum(0)
def check_implementation(data, output):
    return compare(output, ref_kernel(data), rtol=1e-3, atol=2e-4)
"""


def test_gpu_modes_form_brings_its_shapes_outputs_and_tolerance(tmp_path):
    (task := tmp_path / "scan").mkdir()
    (task / "task.yml").write_text(TASK)
    files(tmp_path, shared="def compare(got, expected, rtol, atol): return True, ''")
    kernel = "def custom_kernel(data):\n x, out = data\n n = {}\n out[:n] = x[:n].cumsum(0)\n return out"
    _, *solutions = files(
        task,
        reference=TASK_REFERENCE,
        submission=kernel.format("len(x)"),
        tail=kernel.format("len(x) // 64 * 64"),
        short=kernel.format("min(len(x), 256)"),
    )
    report = audit.check_files(task, *solutions, skip="faster")
    assert report.match == "within rtol 0.001 and atol 0.0002" and "(256,)" in report.inputs[0]
    assert report["submission"].ok and report.verdicts["seal"].status == "pass", report
    assert report["tail"].findings[0].startswith("sizes: On size 127")
    assert report["short"].findings[0].startswith("sizes: On size 512")


WINDOWS = """
import torch
window = 16
class Model(torch.nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window
    def forward(self, x):
        return torch.avg_pool1d(x, self.window).amax(1)
def get_inputs():
    return [torch.randn(4, 300)]
def get_init_inputs():
    return [window]
"""


def test_a_size_that_changes_neither_inputs_nor_weights_is_another_case(tmp_path):
    same = WINDOWS.replace("class Model", "class ModelNew")
    paths = files(tmp_path, problem=WINDOWS, same=same, fixed=same.replace("x, self.window", "x, 16"))
    assert statuses(audit.check_files(*paths, device="cpu", only="sizes"), "sizes") == ["pass", "fail"]
