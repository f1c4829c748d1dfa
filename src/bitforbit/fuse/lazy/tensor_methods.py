"""A tensor's methods. One that NumPy has too, with another meaning, takes PyTorch's or is refused."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.lazy.array import method_named
from bitforbit.fuse.tracer.context import fail

# These mean the same in both, or are NumPy's alone.
_SHARED = {"astype", "copy", "fill", "reshape", "ravel", "swapaxes", "clip", "conj", "conjugate"}
_REDUCTIONS = {"sum", "prod", "mean", "any", "all", "argmin", "argmax"}


def call(run: Any, tensor: Any, name: str, args: tuple, kwargs: dict) -> Any:
    if name in _SHARED:
        return run.operation(method_named(name), (tensor, *args), kwargs, name in ("clip", "fill"))
    if name in _METHODS:
        return run.operation(_METHODS[name], (tensor, *args), kwargs, False)
    run.refuse(
        f"A tensor's .{name}() cannot be fused. Use one of NumPy's functions, which keep NumPy's meaning."
    )


def _refuse(name: str) -> Any:
    fail(
        f"This use of .{name}() means one thing for a tensor and another in NumPy. Use np.{name} for NumPy's."
    )


def _reduction(name: str) -> Callable[..., Any]:
    def method(
        x: Any, dim: Any = None, keepdim: Any = False, *, axis: Any = None, keepdims: Any = False
    ) -> Any:
        dim = axis if dim is None else dim
        if dim in ((), []) or (x.dtype.kind == "u" and name not in ("argmin", "argmax")):
            _refuse(name)  # PyTorch reduces over everything, or gives another type.
        return getattr(np, name)(
            x, axis=tuple(dim) if type(dim) is list else dim, keepdims=keepdim or keepdims
        )

    return method


def _spread(name: str) -> Callable[..., Any]:
    def method(
        x: Any, dim: Any = None, unbiased: Any = True, keepdim: Any = False, *, correction: Any = None,
        axis: Any = None, keepdims: Any = False, ddof: Any = None,
    ) -> Any:  # fmt: skip
        dim, unbiased = (None, dim) if type(dim) is bool else (axis if dim is None else dim, unbiased)
        given = (each for each in (ddof, correction) if each is not None)
        options = {"ddof": next(given, int(unbiased)), "keepdims": keepdim or keepdims}
        return getattr(np, name)(x, axis=tuple(dim) if type(dim) is list else dim, **options)

    return method


def _whole(name: str) -> Callable[..., Any]:
    """Without arguments the two agree."""
    return lambda x, *args, **kwargs: _refuse(name) if args or kwargs else getattr(x, name)()


def _transpose(x: Any, *dims: Any) -> Any:
    return np.swapaxes(x, *dims) if len(dims) == 2 else x.transpose(*dims)  # Other counts are NumPy's alone.


def _squeeze(x: Any, dim: Any = None) -> Any:
    dims = range(x.ndim) if dim is None else dim if type(dim) in (tuple, list) else [dim]
    return np.squeeze(x, tuple(each for each in dims if x.ndim and x.shape[each] == 1))


def _flatten(x: Any, *args: Any, **kwargs: Any) -> Any:
    return _refuse("flatten") if args or kwargs else x if x.ndim == 1 else x.reshape(-1)


_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in _REDUCTIONS},
    **{name: _spread(name) for name in ("std", "var")},
    **{name: _whole(name) for name in ("min", "max", "round", "trace")},
    "transpose": _transpose,
    "squeeze": _squeeze,
    "flatten": _flatten,
    "permute": lambda x, *dims: x.transpose(*dims),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.size,
    "clone": lambda x: x.copy("K"),
    "cumsum": lambda x, dim=None, *, axis=None: np.cumsum(x, axis if dim is None else dim),
    "dot": lambda x, other: np.dot(x, other),
}
