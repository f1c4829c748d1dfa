"""Turns each operation on tensors into nodes."""

import dataclasses
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.fuse.torchscript.ops import arithmetic, creation, reductions, shape, unary  # noqa: F401
from bitforbit.fuse.torchscript.ops.scalar import SCALAR
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import category, convert, expanded
from bitforbit.fuse.torchscript.tensors import Tensor, order_like

_AUGMENTED = {f"aten::__i{name}__": f"aten::__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}
# In place, these change a tensor's shape and leave its memory alone.
_VIEWS = {f"aten::{name}_" for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")}


def out_of_place(name: str) -> str | None:
    """Return the pure form of an in-place operation, or None if it is not in place."""
    if name in TENSOR.overloads or name in _VIEWS:
        return None
    return _AUGMENTED.get(name) or (name[:-1] if name[:-1] in TENSOR.overloads and name[-1] == "_" else None)


def names() -> set[str]:
    return {*TENSOR.overloads, *SCALAR.overloads}


def takes(name: str, count: int) -> bool:
    return SCALAR.takes(name, count) or TENSOR.takes(out_of_place(name) or name, count)


def lower(name: str, operands: list[Any]) -> Any:
    pure = out_of_place(name)
    bound = TENSOR.bind(pure or name, operands)
    result = bound() if bound else None
    if result is None or (pure and not (isinstance(result, Tensor) and isinstance(operands[0], Tensor))):
        kinds = ", ".join(operand.__class__.__name__ for operand in operands)
        raise Error(
            f"operands of ({kinds:.200}) are not supported. Write it another way, or check the arguments."
        )
    if pure:
        return _written(operands[0], result)
    if isinstance(result, Tensor) and not result.has_layout:
        order = order_like(result.shape, [operand for operand in operands if isinstance(operand, Tensor)])
        return dataclasses.replace(Tensor.of(result.node, order), number=result.number)
    return result


def _written(target: Tensor, result: Tensor) -> Tensor:
    if category(result.dtype) > category(target.dtype):
        raise Error(
            f"a {result.dtype} result cannot be written into {target.dtype}. Convert the tensor first."
        )
    array = target.array
    if not array.writable or any(
        size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)
    ):
        raise Error(
            "the tensor is read-only or expanded, and cannot be changed in place. Pass or make a copy."
        )
    array.assign(expanded(convert(result.node, target.dtype), target.shape))
    target.number = None
    return target
