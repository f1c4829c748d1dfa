"""NumPy's functions on traced arrays, with NumPy's types, layouts and errors."""

from bitforbit.fuse.tracer.numpy_api import (
    concatenation,
    creation,
    dispatch,
    elementwise,
    indexing,
    reductions,
    shape,
    ufuncs,
)

__all__ = [
    "concatenation",
    "creation",
    "dispatch",
    "elementwise",
    "indexing",
    "reductions",
    "shape",
    "ufuncs",
]
