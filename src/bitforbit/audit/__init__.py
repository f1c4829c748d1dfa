"""Check whether fast code is right, repeatable, really on the GPU, and really faster.

`check` compares any function of NumPy, CuPy, PyTorch or JAX arrays with a reference, and `census` counts
calls and GPU work. The audit finds bugs. It is not a sandbox, and a digest is not a signature.
"""

import lazy_loader

# The names are in __init__.pyi. They load lazily because every worker imports this package and needs few.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
