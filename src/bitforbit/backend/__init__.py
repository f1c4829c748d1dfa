"""The back end of `torch.compile(model, backend="bitforbit")`.

PyTorch finds it through its entry point, so there is nothing to import.
"""

__all__ = ()
