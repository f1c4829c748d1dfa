"""Operations that make a tensor, convert one, or turn one into a number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.torchscript import promotion
from bitforbit.fuse.torchscript.nodes import DTYPE_NUMBERED
from bitforbit.fuse.torchscript.ops import arithmetic, shape
from bitforbit.fuse.torchscript.ops.scalar import SCALAR
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import BOOL, FLOAT, do, exact_type, is_float, node_as, numbered
from bitforbit.fuse.torchscript.tensors import Number, Operand, Tensor
from bitforbit.fuse.tracer import context


def _dtype_or(dtype_id: int | None, otherwise: np.dtype) -> np.dtype:
    return otherwise if dtype_id is None else numbered(dtype_id)


@TENSOR("prim::Constant")
def constant(values: np.ndarray) -> Tensor:
    return Tensor.of(context.current().table(values))


def _converted(x: Tensor, dtype: np.dtype, copy: bool = False) -> Tensor:
    return x if dtype == x.dtype and not copy else Tensor.of(node_as(x, dtype))


@TENSOR("to")
def to_type(
    x: Tensor,
    like: Tensor | int | None,
    non_blocking: bool = False,
    copy: bool = False,
    order: int | None = None,
) -> Tensor:
    return _converted(x, like.dtype if isinstance(like, Tensor) else _dtype_or(like, x.dtype), copy)


@TENSOR("to")
def to_device(
    x: Tensor,
    device: str | None,
    dtype_id: int | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    order: int | None = None,
) -> Tensor:
    """A graph runs where its arguments live, so the device is ignored."""
    return to_type(x, dtype_id, non_blocking, copy)


@TENSOR("to")
def to_layout(
    x: Tensor,
    dtype_id: int | None,
    layout: int | None,
    device: str | None,
    pinned: bool | None,
    non_blocking: bool,
    copy: bool,
    order: int | None = None,
) -> Tensor:
    return to_type(x, dtype_id, non_blocking, copy)


@TENSOR("to")
def to_same(x: Tensor, non_blocking: bool = False, copy: bool = False) -> Tensor:
    return _converted(x, x.dtype, copy)


@TENSOR("type_as")
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return _converted(x, other.dtype)


@TENSOR("_cast_Float")
def cast_float(x: Tensor, non_blocking: bool = False) -> Tensor:
    return _converted(x, FLOAT)


@TENSOR("_autocast_to_reduced_precision")
def autocast_down(x: Tensor, enabled: bool, on_cpu: bool, dtype_id: int, cpu_dtype_id: int) -> Tensor:
    """Cast to a half type. `validation` has given both devices the settings of the declared one."""
    return _converted(x, numbered(dtype_id)) if enabled and x.dtype == FLOAT else x


@TENSOR("_autocast_to_full_precision")
def autocast_up(x: Tensor, enabled: bool, on_cpu: bool) -> Tensor:
    return _converted(x, FLOAT) if enabled and x.dtype in promotion.HALVES else x


@TENSOR("detach alias positive lift_fresh resolve_conj resolve_neg")
def identity(x: Tensor) -> Tensor:
    return x


@TENSOR("copy fill")
def fill(x: Tensor, value: Operand, non_blocking: bool = False) -> Tensor:
    return Tensor.of(promotion.expanded(node_as(value, x.dtype), x.shape))


@TENSOR("zero")
def zeroed(x: Tensor) -> Tensor:
    return fill(x, 0)


@TENSOR("index_put")
def index_put(x: Tensor, indices: list[Tensor], value: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate or [index.dtype for index in indices] != [BOOL] or math.prod(value.shape) != 1:
        raise Error("only `x[mask] = number` is supported. Use torch.where.")
    (mask,) = indices
    if mask.shape != x.shape[: len(mask.shape)]:
        raise Error(f"a mask of shape {mask.shape} does not fit {x.shape}. Check the sizes of the arguments.")
    mask = shape.view(mask, [*mask.shape, *[1] * (len(x.shape) - len(mask.shape))])
    return arithmetic.masked_fill(x, mask, shape.view(value, []))


@TENSOR("full")
def full(sizes: list[int], value: Number, dtype_id: int | None = None, *placement: Any) -> Tensor:
    dtype = _dtype_or(dtype_id, promotion.result_type(value))
    return Tensor.of(graph.broadcast(node_as(value, dtype), shape.checked(sizes)))


@TENSOR("full_like")
def full_like(x: Tensor, value: Number, dtype_id: int | None = None, *placement: Any) -> Tensor:
    return fill(_converted(x, _dtype_or(dtype_id, x.dtype)), value)


@TENSOR("new_full")
def new_full(
    x: Tensor, sizes: list[int], value: Number, dtype_id: int | None = None, *placement: Any
) -> Tensor:
    return full(sizes, value, dtype_of(x) if dtype_id is None else dtype_id)


def _filled(name: str, value: float) -> None:
    @TENSOR(name)
    def sized(sizes: list[int], dtype_id: int | None = None, *placement: Any) -> Tensor:
        return full(sizes, value, dtype_id)

    @TENSOR(f"{name}_like")
    def like(x: Tensor, dtype_id: int | None = None, *placement: Any) -> Tensor:
        return full_like(x, value, dtype_id)

    @TENSOR(f"new_{name}")
    def new(x: Tensor, sizes: list[int], dtype_id: int | None = None, *placement: Any) -> Tensor:
        return new_full(x, sizes, value, dtype_id)


_filled("zeros", 0.0)
_filled("ones", 1.0)
_filled("empty", 0.0)


@TENSOR("tensor as_tensor")
def tensor(data: Number | list[Number], dtype_id: int | None = None, *placement: Any) -> Tensor:
    if isinstance(data, list):
        return shape.stack([full([], item, dtype_id) for item in data])
    return full([], data, dtype_id)


@TENSOR("scalar_tensor")
def scalar_tensor(value: Number, dtype_id: int | None = None, *placement: Any) -> Tensor:
    return Tensor.of(node_as(value, _dtype_or(dtype_id, FLOAT)))


@TENSOR("arange")
def arange(
    start: int, stop: int, step: int, dtype_id: int | None, layout: Any, device: Any, pinned: Any
) -> Tensor:
    (count,) = shape.checked([max(0, -((start - stop) // step))])
    integers = Tensor.of(do("add", do("multiply", graph.iota(count), step), start))
    return to_type(integers, dtype_id)


@TENSOR("arange")
def arange_from(start: int, stop: int, dtype_id: int | None, layout: Any, device: Any, pinned: Any) -> Tensor:
    return arange(start, stop, 1, dtype_id, layout, device, pinned)


@TENSOR("arange")
def arange_to(stop: int, dtype_id: int | None, layout: Any, device: Any, pinned: Any) -> Tensor:
    return arange(0, stop, 1, dtype_id, layout, device, pinned)


@TENSOR("prim::dtype")
def dtype_of(x: Tensor) -> int:
    return next(number for number, dtype in DTYPE_NUMBERED.items() if dtype == x.dtype)


@TENSOR("prim::device")
def device_of(x: Tensor) -> str:
    return "here"


@TENSOR("is_floating_point")
def is_floating_point(x: Tensor) -> bool:
    return is_float(x.dtype)


@TENSOR("prim::NumToTensor")
def from_number(number: Number) -> Tensor:
    made = Tensor.of(node_as(number, exact_type(number)))
    made.number = number
    return made


@TENSOR("item ScalarImplicit")
def to_number(x: Tensor) -> Any:
    """Read a constant's value. Tracing does arithmetic on sizes with tensors, which are known in advance."""
    if x.number is not None:
        return x.number
    if math.prod(x.shape) != 1 or not x.array.is_constant():
        raise Error(
            "a tensor's value is needed before the kernel runs. Pass it as a number, or use torch.where."
        )
    return np.asarray(x.array).astype(float if is_float(x.dtype) else x.dtype).item()


def _to_kind(names: str, kind: str) -> None:
    @TENSOR(names)
    def lower(x: Tensor) -> Any:
        convert: Callable[[], Any] | Any = SCALAR.bind(f"aten::{kind}", [to_number(x)])
        return convert()


_to_kind("Int IntImplicit", "Int")
_to_kind("Float FloatImplicit", "Float")
_to_kind("Bool", "Bool")
