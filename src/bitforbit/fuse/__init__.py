"""Fuses NumPy code and TorchScript graphs into a few kernels, with the same bits on every device."""

from bitforbit.core.arrays import Layout
from bitforbit.fuse._outside import outside
from bitforbit.fuse.explain import Cut, Explanation, KernelSummary, Materialised
from bitforbit.fuse.function import Fused, jit
from bitforbit.fuse.torchscript import ScriptGraph, load_ir

__all__ = [
    "Cut",
    "Explanation",
    "Fused",
    "KernelSummary",
    "Layout",
    "Materialised",
    "ScriptGraph",
    "jit",
    "load_ir",
    "outside",
]
