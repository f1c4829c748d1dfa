"""NumPy's functions on traced arrays, with NumPy's types, layouts and errors."""

# Importing these registers their functions. They import the other modules.
from bitforbit.fuse.tracer.numpy_api import (
    calculus,
    concatenation,
    creation,
    elementwise,
    matrices,
    on_host,
    reductions,
    searching,
    ufuncs,
)

__all__ = [
    "calculus",
    "concatenation",
    "creation",
    "elementwise",
    "matrices",
    "on_host",
    "reductions",
    "searching",
    "ufuncs",
]
