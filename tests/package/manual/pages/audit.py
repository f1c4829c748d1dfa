"""Files for the examples of guides/audit.md, and what its text says of them."""

from pathlib import Path

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)

batch_size = 1 << 30

def get_inputs():
    return [torch.randn(batch_size, 64)]
"""
SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x.clamp(min=0)
"""


def prepare():
    Path("problem.py").write_text(PROBLEM)
    Path("solution.py").write_text(SOLUTION)


def after(text, names):
    if "# False, True" in text:  # Later examples reuse the name.
        assert (names["report"].ok, names["report"]["clip"].ok) == (False, True)
        assert "On NaN in argument 0" in names["report"]["where"].findings[0]


def check(names, printed):
    assert (names["evidence"]["first_step"], names["evidence"]["first_wrong_step"]) == (0, 24)
