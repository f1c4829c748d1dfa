"""Turns each operation on tensors into nodes."""

import dataclasses
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.fuse.torchscript.ops import arithmetic, creation, norms, reductions, shape, unary  # noqa: F401
from bitforbit.fuse.torchscript.ops.scalar import SCALAR
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import write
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


def gives(name: str, count: int) -> bool:
    """Whether a statement may name this many results. A single one may be left out."""
    return count == TENSOR.results[name] if name in TENSOR.results else count <= 1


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
        return write(operands[0], result.node)
    if isinstance(result, tuple):
        return tuple(_laid_out(each, operands) for each in result)
    return _laid_out(result, operands)


def _laid_out(result: Any, operands: list[Any]) -> Any:
    if isinstance(result, Tensor) and not result.has_layout:
        order = order_like(result.shape, [operand for operand in operands if isinstance(operand, Tensor)])
        return dataclasses.replace(Tensor.of(result.node, order), number=result.number)
    return result
