"""Turns PyTorch's calls into the fuser's nodes, by running them on tensors that have no data.

PyTorch itself parses the arguments and the subscripts. What arrives here is an ATen operator, under the name
that TorchScript gives it, so the fuser's table serves.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bitforbit.backend import exact
from bitforbit.backend.operations import MODEL
from bitforbit.core.arrays import TORCH
from bitforbit.core.errors import Error
from bitforbit.fuse.torchscript import lowering
from bitforbit.fuse.torchscript.nodes import DTYPE_NUMBERED
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import write
from bitforbit.fuse.torchscript.tensors import Tensor
from bitforbit.fuse.tracer import context

_TYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPE_NUMBERED.values()}
_NUMBERS: dict[Any, int] = {_TYPES[dtype]: number for number, dtype in DTYPE_NUMBERED.items()}
_NUMBERS |= {torch.strided: 0, torch.contiguous_format: 0, torch.preserve_format: 1}
_NUMBERS |= {torch.channels_last: 2, torch.channels_last_3d: 3}
# The fuser's softmax adds in an order that depends on the width, so padding would change it.
SOFTMAXES = frozenset(["softmax", "safe_softmax", "log_softmax", "logsumexp"])
# PyTorch composes these in ways that depend on the sizes or the device.
_NOT_COMPOSED = frozenset(["scaled_dot_product_attention", "cdist", "linalg_multi_dot", "chain_matmul"])


class Symbolic(torch.Tensor):
    """A tensor of the fuser's, as PyTorch's functions will take it."""

    traced: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(traced: Tensor, device: torch.device) -> "Symbolic":
        strides = [stride // traced.dtype.itemsize for stride in traced.array.strides]
        made = torch.Tensor._make_wrapper_subclass(
            Symbolic, traced.shape, strides, dtype=_TYPES[traced.dtype], device=device
        )
        made.traced = traced
        return made

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:
        return NotImplemented  # `Lowering` comes first.


def has_kernel(operator: Any) -> bool:
    name = operator._schema.name
    pure = {name, name.removesuffix("_"), lowering.out_of_place(name)}
    return any(each in table.overloads for each in pure for table in (MODEL, TENSOR))


def composed(operator: Any, args: tuple, kwargs: dict) -> Any:
    """Call the simpler operators that PyTorch defines this one by, or refuse it."""
    name, result = exact.name_of(operator), NotImplemented
    if name == "einsum":
        kwargs = {}  # Its path of contraction would depend on the sizes.
    if name not in _NOT_COMPOSED:
        result = operator.decompose(*args, **kwargs)
    if result is NotImplemented:
        raise refusal(operator)
    return result


def refusal(operator: Any) -> Error:
    if exact.is_random(operator):
        return Error(
            f"{operator} draws random numbers, which no two devices draw alike. Put the model in eval(), and "
            "draw tokens with bitforbit.softmax.sample."
        )
    return Error(
        f"{operator} has no kernel here whose bits ignore the batch and the device. Write it with simpler "
        "operations, or call it outside the compiled model."
    )


class Lowering(TorchDispatchMode):
    """Needs inference mode, in which operators such as `linear` arrive whole."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would skip the frames of other threads meanwhile.

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, operator._schema
        if exact.name_of(operator) in SOFTMAXES or any(argument.is_out for argument in schema.arguments):
            raise refusal(operator)
        if not has_kernel(operator):
            with self:
                return composed(operator, args, kwargs)
        rest = (kwargs.get(each.name, each.default_value) for each in schema.arguments[len(args) :])
        try:
            result = _lowered(schema.name, [_operand(value) for value in (*args, *rest)])
        except Error as error:
            raise Error(f"In {operator}, {error}") from None
        return args[0] if schema.is_mutable else self._wrapped(result)

    def _wrapped(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(map(self._wrapped, result))
        return Symbolic.of(result, self._device) if isinstance(result, Tensor) else result


def _lowered(name: str, operands: list[Any]) -> Any:
    pure = name if name in MODEL.overloads else name.removesuffix("_")
    if (bound := MODEL.bind(pure, operands)) and (result := bound()) is not None:
        return result if pure == name else write(operands[0], result.node)
    return lowering.lower(name, operands)


def _operand(value: Any) -> Any:
    """An argument as TorchScript would print it."""
    if isinstance(value, Symbolic):
        return value.traced
    if isinstance(value, list | tuple):
        return [_operand(item) for item in value]
    if isinstance(value, torch.Tensor):  # PyTorch has wrapped a number.
        return Tensor.of(context.current().table(TORCH.download(value)))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        if value not in _NUMBERS:
            raise Error(f"{value} is not supported. Use dense tensors of bool, integers or real floats.")
        return _NUMBERS[value]
    return str(value) if isinstance(value, torch.device) else value
