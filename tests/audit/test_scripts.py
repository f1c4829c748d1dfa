"""What a script or a notebook defines reaches the workers, however it is wrapped."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
PYTORCH = """
import functools, torch
from bitforbit import audit
from bitforbit.audit.harness import forking

def operator(name, slope):
    @torch.library.custom_op(f"script::{name}", mutates_args=())
    def doubling(x: torch.Tensor) -> torch.Tensor:
        return 2 * x
    doubling.register_autograd(lambda context, cotangent: slope * doubling(cotangent) / 2)
    return doubling

class Once(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, cotangent):
        return 2 * cotangent

@functools.cache
def two():
    return 2

def configured(x):
    torch.backends.cudnn.allow_tf32 = False
    return two() * x

@torch.jit.script
def scripted(x):
    return 2 * x

class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x

def dynamic_only(graph, examples):
    assert any(isinstance(one, torch.SymInt) for one in examples)
    return graph.forward

in_place, right, wrong = Doubling(), operator("right", 2), operator("wrong", 3)
in_place.compile(backend=dynamic_only, dynamic=True)
candidates = {
    "operator": right, "by name": lambda x: torch.ops.script.wrong(x), "once": Once.apply,
    "configured": configured, "scripted": scripted, "in place": in_place,
    "compiled": torch.compile(lambda x: 2 * x, backend=dynamic_only, dynamic=True),
}
inputs = lambda rng: (torch.randn(8, requires_grad=True),)
with forking.sharing(["torch", "torch._dynamo"]):
    report = audit.check(lambda x: 2 * x, candidates, inputs, only=["gradients", "compiler"], time_s=99)
assert [line[:36] for line in report.findings] == ["by name, gradients: Backward, values"], report
assert [report[name].verdicts["compiler"].status for name in ("in place", "compiled")] == ["pass"] * 2
"""
JAX = """
import jax
from bitforbit import audit

@jax.custom_vjp
def doubling(x):
    return 2 * x

doubling.defvjp(lambda x: (doubling(x), None), lambda _, cotangent: (2 * cotangent,))
inputs = lambda rng: (jax.numpy.asarray(rng.random(8), "float32"),)
report = audit.assert_ok(lambda x: 2 * x, doubling, inputs, only="gradients")
assert report["candidate"].backward is not None
"""


@pytest.mark.parametrize(("library", "text"), [("torch", PYTORCH), ("jax", JAX)], ids=["torch", "jax"])
def test_wrapped_functions_of_a_script_are_audited(library, text, tmp_path):
    pytest.importorskip(library)
    (script := tmp_path / "script.py").write_text(text)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
