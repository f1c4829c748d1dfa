"""TorchScript graphs, read from their text and run as fused kernels. PyTorch is not needed."""

from bitforbit.fuse.torchscript.load import ScriptGraph, load_ir

__all__ = ["ScriptGraph", "load_ir"]
