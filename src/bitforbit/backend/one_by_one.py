"""Runs operators one at a time, each on our kernels unless it is exact."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bitforbit import softmax
from bitforbit.backend import exact, lowering, masks
from bitforbit.backend.attention import attention
from bitforbit.backend.segments import Segment, cast

aten = torch.ops.aten
KERNELS: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": attention}


class OneByOne(TorchDispatchMode):
    """`kernels` take the place of the operators that they are named for."""

    def __init__(self, kernels: dict[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._kernels = kernels

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, exact.name_of(operator)
        if name in self._kernels and "out" not in kwargs:
            return self._kernels[name](*args, **kwargs)
        if exact.is_exact(operator, args, kwargs):
            return operator(*args, **kwargs)
        if not exact.is_random(operator) and not exact.has_floats((args, kwargs)):
            result = operator(*args, **kwargs)
            if not exact.has_floats(result):
                return result
        if not lowering.has_kernel(operator):
            with self:
                return lowering.composed(operator, args, kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        places = [leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        places = [torch.device("cpu"), *(place for place in places if isinstance(place, torch.device))]
        device = max(places, key=lambda place: place.type != "cpu")
        (result,) = _segment(operator, structure)(torch.empty(0, device=device).device, *leaves)
        return args[0] if operator._schema.is_mutable else result


@contextlib.contextmanager
def one_by_one(kernels: dict[str, Callable[..., Any]] = KERNELS) -> Iterator[None]:
    # Autograd would take `linear` and attention apart first, in ways that depend on the device.
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), OneByOne(kernels):
        yield


@functools.cache
def _segment(operator: Any, structure: Any) -> Segment:
    def call(*leaves: Any) -> tuple:
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return (operator(*args, **kwargs),)

    return Segment(call)


def _softmax(function: Callable[..., Any], x: torch.Tensor, dim: int, dtype: Any = None) -> torch.Tensor:
    """In the operators that have an underscore, `dtype` says whether a half type becomes float32."""
    x = cast(x, torch.float32 if dtype is True else dtype or x.dtype)
    return function(x, dim, threads=torch.get_num_threads())


def _logsumexp(x: torch.Tensor, dims: list[int], keepdim: bool = False) -> torch.Tensor:
    for dim in sorted((dim % x.ndim for dim in dims), reverse=True):
        x = softmax.logsumexp(x, dim, threads=torch.get_num_threads())
        x = x.unsqueeze(dim) if keepdim else x
    return x


def _sort(x: torch.Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    """Equal values keep their order, which PyTorch otherwise leaves to the device."""
    return aten.sort.stable(x, stable=True, dim=dim, descending=descending)


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    """Of equal values the first is taken. A sort would do that too, and take far longer."""
    if 0 < k < x.shape[dim]:
        values, indices = x.topk(k + 1, dim, largest)
        if ((values.diff(dim=dim) != 0) & values.narrow(dim, 0, k).isfinite()).all():
            return values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()
    return tuple(each.narrow(dim, 0, k).contiguous() for each in _sort(x, dim, largest))


def _extreme(operator: Any, x: torch.Tensor, *others: Any) -> Any:
    """With an axis, `max` and `min` give the first such element and its place, on any device."""
    if others and isinstance(others[0], int):
        return operator.dim(x, *others)
    leaves, structure = pytree.tree_flatten(((x, *others), {}))
    return _segment(operator, structure)(x.device, *leaves)[0]


def _nll_loss(
    x: torch.Tensor, target: torch.Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100
) -> torch.Tensor:
    with one_by_one():
        counted, axis = target != ignored, min(1, x.ndim - 1)
        # In a half type, the sum of a few thousand losses overflows, and their count is rounded.
        target, wide = target.where(counted, 0), torch.float32 if x.element_size() == 2 else x.dtype
        shares = (counted if weight is None else weight[target].where(counted, 0)).to(wide)
        losses = (-x.gather(axis, target.unsqueeze(axis)).squeeze(axis) * shares).where(counted, 0)
        loss = losses if reduction == 0 else losses.sum() / shares.sum() if reduction == 1 else losses.sum()
        return loss.to(x.dtype)


def _weights(scores: torch.Tensor, dim: int, *options: Any) -> torch.Tensor:
    """A softmax that may be attention's. One of a matrix is of logits, which a filter may hide anywhere."""
    if scores.ndim > 2:
        masks.check_written_out(scores, dim)
    return KERNELS["softmax"](scores, dim, *options)


KERNELS |= {
    "softmax": functools.partial(_softmax, softmax.softmax),
    "log_softmax": functools.partial(_softmax, softmax.log_softmax),
    "logsumexp": _logsumexp,
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    "topk": _topk,
    "max": functools.partial(_extreme, aten.max),
    "min": functools.partial(_extreme, aten.min),
    "nll_loss": _nll_loss,
    "nll_loss_nd": _nll_loss,
}
ATTENDING = KERNELS | {"softmax": _weights}  # For code that has no graph to show where its attention is.
