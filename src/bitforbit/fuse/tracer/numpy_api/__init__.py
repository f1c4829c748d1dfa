"""NumPy's functions on traced arrays, with NumPy's types, layouts and errors."""

# Importing these registers their functions. They import the other modules.
from bitforbit.fuse.tracer.numpy_api import concatenation, creation, elementwise, reductions, ufuncs

__all__ = ["concatenation", "creation", "elementwise", "reductions", "ufuncs"]
