"""Files for the examples of guides/kernels.md, and what its text says of them."""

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


def check(names, printed):
    assert names["report"].findings[0].startswith("candidate, weights: On perturbed weights")
