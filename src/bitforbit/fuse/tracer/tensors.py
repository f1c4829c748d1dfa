"""What PyTorch may be doing with tensors that our kernels would silently break."""

import sys
from typing import Any

import numpy as np

from bitforbit.core.arrays import TORCH, Library
from bitforbit.core.errors import Error


def watcher() -> str | None:
    """Name whatever is recording or changing PyTorch's operations."""
    torch = sys.modules["torch"]
    internals = torch._C
    if internals._get_tracing_state() is not None:
        return "torch.jit.trace"
    if internals._len_torch_dispatch_stack() or internals._are_functorch_transforms_active():
        return "a transform such as torch.func.vmap or make_fx"
    if internals._is_any_autocast_enabled():
        return "torch.autocast"
    return None


def has_tangent(*tensors: Any) -> bool:
    forward = sys.modules["torch"].autograd.forward_ad
    return forward._current_level >= 0 and any(forward.unpack_dual(each)[1] is not None for each in tensors)


def undisturbed(*tensors: Any) -> bool:
    return watcher() is None and not has_tangent(*tensors)


def check(library: Library, array: Any) -> None:
    if library is not TORCH:
        return
    if name := watcher():
        raise Error(f"The fused kernels would bypass {name}. Call the plain function there.")
    if has_tangent(array):
        raise Error("This tensor has a tangent, and the result would have none. Call the plain function.")


def comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """A tensor's `dtype` is NumPy's in a fused function, so PyTorch's are converted to match it."""

    def converted(value: Any) -> Any:
        if type(value) in (tuple, list, set, frozenset):
            return type(value)(map(converted, value))
        is_torchs = type(value) is getattr(sys.modules.get("torch"), "dtype", None)
        return np.dtype(str(value).removeprefix("torch.")) if is_torchs else value

    if issubclass(type(a), np.dtype):
        return a, converted(b)
    return (converted(a), b) if issubclass(type(b), np.dtype) else (a, b)
