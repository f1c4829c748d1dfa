"""The functions as operators, `torch.ops.bitforbit.*`, for autograd, `torch.func` and `torch.compile`."""

import functools
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from bitforbit.core.errors import Error, whole_number
from bitforbit.softmax import dispatch, row_arguments, validation

_PER_ROW = ("logsumexp", "token_logprobs")
_NAMES = ("softmax", "log_softmax", "rms_softmax", *_PER_ROW)
_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SETTINGS = "int axis, float temperature, Tensor? temperatures, Tensor? tokens, int? threads"


def call(name: str, x: Any, axis: int, temperature: Any, out: Any, threads: Any, tokens: Any) -> Any:
    """`torch.compile` traces this function."""
    if x.dtype not in _TYPES:
        raise validation.wrong_type(x.dtype)
    if x.is_nested:
        raise Error("x is a nested tensor. Pad its rows with -inf, or give its values().")
    axis = validation.axis_of(axis, x.ndim)
    if threads is not None and type(threads) is not int:
        threads = whole_number(threads, "threads", 1, 1024)
    number, temperatures = 1.0, None
    if isinstance(temperature, torch.Tensor | np.ndarray | list | tuple):
        temperatures = _for_rows("temperature", temperature, x, axis)
    elif isinstance(temperature, float) and not has_static_value(temperature):
        # As an operator's argument, each new value would be compiled afresh.
        temperatures = x.new_ones((), dtype=torch.float64) * temperature
    else:
        number = validation.temperature_of(temperature)
    if name == "token_logprobs":
        tokens = _for_rows("tokens", tokens, x, axis)
    _refuse_tangents(x, temperatures)
    inputs = x, axis, number, temperatures, tokens, threads
    result = _Forward.apply(name, *inputs) if _transformed() else getattr(torch.ops.bitforbit, name)(*inputs)
    if out is None:
        return result
    if result.requires_grad:
        raise Error("A result in out would get no gradients. Leave out unset, or use torch.no_grad().")
    if not isinstance(out, torch.Tensor) or (out.dtype, out.shape, out.device) != (
        x.dtype,
        result.shape,
        x.device,
    ):
        raise Error(f"out does not fit. Give a tensor of {x.dtype} {tuple(result.shape)} on {x.device}.")
    return out.copy_(result)


def _transformed() -> bool:
    """`torch.func.grad` refuses an operator's own derivative, and needs a Function."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _for_rows(name: str, given: Any, x: Any, axis: int) -> Any:
    whole = name == "tokens"
    if isinstance(given, int | np.integer) and not isinstance(given, bool):
        if not -(2**63) <= given < 2**63:
            row_arguments.inside(int(given), x.shape[axis])
        return torch.full((), given, dtype=torch.int64, device=x.device)
    if not isinstance(given, torch.Tensor):
        if not torch.compiler.is_compiling():
            given = row_arguments.host_array(name, given, np.dtype(np.int64 if whole else np.float64))
        given = torch.as_tensor(given, dtype=None if whole else torch.float64, device="cpu")
    if given.is_meta and not x.is_meta:  # PyTorch would skip the kernel, and return unwritten memory.
        raise Error(f"{name} is on meta, and x is on {x.device}. Move it there.")
    return given.reshape(validation.side_shape(name, given.shape, x.shape, axis))


def _refuse_tangents(*tensors: Any) -> None:
    """PyTorch would drop them without a word."""
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors
    ):
        raise Error(
            "These functions have no forward-mode derivative. Use reverse mode: backward() or grad()."
        )


def _rows_like(x: Any, axis: int) -> Any:
    return x.new_empty((*x.shape[:axis], *x.shape[axis:][1:]))


def _result(name: str, x: Any, axis: int, *rest: Any) -> Any:
    return _rows_like(x, axis) if name in _PER_ROW else torch.empty_like(x)


def _forward(
    name: str, x: Any, axis: int, number: float, temperatures: Any, tokens: Any, threads: Any
) -> Any:
    temperature = number if temperatures is None else temperatures
    return dispatch.run(name, x, axis, temperature, _result(name, x, axis), threads, tokens, fresh=True)


def _empty_gradients(
    name: str,
    gradient: Any,
    x: Any,
    y: Any,
    both: bool,
    axis: int,
    number: float,
    temperatures: Any,
    *rest: Any,
) -> tuple:
    saved = x if y is None else y
    return torch.empty_like(saved), temperatures.new_empty(temperatures.shape) if both else saved.new_empty(0)


def _summed(rows: Any, shape: tuple[int, ...]) -> Any:
    """Over the rows that share a temperature, by halves. The order of PyTorch's sum follows the device."""
    rows = rows.double()
    for axis, size in enumerate((1,) * (rows.ndim - len(shape)) + shape):
        if size == 1 and rows.shape[axis] == 0:
            rows = rows.sum(axis, keepdim=True)
        while size == 1 and (count := rows.shape[axis]) > 1:
            first, second, odd = rows.split([count // 2, count // 2, count % 2], axis)
            rows = torch.cat([first + second, odd], axis)
    return rows.reshape(shape)


def _gradients(
    name: str,
    gradient: Any,
    x: Any,
    y: Any,
    both: bool,
    axis: int,
    number: float,
    temperatures: Any,
    tokens: Any,
    threads: Any,
) -> tuple:
    """That of x, and with `both` that of the temperatures."""
    of_x, of_temperatures = _empty_gradients(name, gradient, x, y, both, axis, number, temperatures)
    temperature = number if temperatures is None else temperatures

    def run(operation: str, source: Any, out: Any, **more: Any) -> None:
        dispatch.run(operation, source, axis, temperature, out, threads, fresh=True, **more)

    rms = "rms_" if name == "rms_softmax" else ""
    if name in _PER_ROW:
        run(f"{name}_backward", x, of_x, tokens=tokens, upstream=gradient)
    else:
        run(f"{name.removeprefix(rms)}_backward", y, of_x, g=gradient)
    if both:
        run(f"{rms}temperature_backward", x, of_rows := _rows_like(x, axis), g=of_x)
        of_temperatures.copy_(_summed(of_rows, tuple(temperatures.shape)))
    if rms:
        run("rms_backward", x, of_x, g=of_x)
    return of_x, of_temperatures


def _save(name: str, ctx: Any, inputs: tuple, output: Any) -> None:
    x, ctx.axis, ctx.number, temperatures, tokens, ctx.threads = inputs
    ctx.both = temperatures is not None and temperatures.requires_grad
    needs_x = ctx.both or name not in ("softmax", "log_softmax")
    ctx.save_for_backward(x if needs_x else None, None if name in _PER_ROW else output, temperatures, tokens)


def _backward(name: str, ctx: Any, gradient: Any) -> tuple:
    x, y, temperatures, tokens = ctx.saved_tensors
    operator = _Gradients.apply if _transformed() else torch.ops.bitforbit.softmax_gradients
    of_x, of_temperatures = operator(
        name, gradient, x, y, ctx.both, ctx.axis, ctx.number, temperatures, tokens, ctx.threads
    )
    return of_x, None, None, of_temperatures if ctx.both else None, None, None


def _refuse_second(ctx: Any, *gradients: Any) -> None:
    raise Error("These functions have no second derivative. Use PyTorch's own where you need one.")


def _batched(info: Any, tensor: Any, dim: int | None, rank: int = 0) -> Any:
    """With the mapped axis first, and then axes of length 1 up to `rank`."""
    if tensor is None:
        return None
    tensor = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (rank - tensor.ndim))]


def _mapped_forward(operator: Any, info: Any, dims: tuple, *inputs: Any) -> tuple:
    """`vmap` only adds rows."""
    x, axis, number, temperatures, tokens, threads = inputs
    x = _batched(info, x, dims[0])
    temperatures, tokens = (
        each if dim is None else _batched(info, each, dim, x.ndim - 1)
        for each, dim in zip((temperatures, tokens), dims[3:5], strict=True)
    )
    return operator(x, axis + 1, number, temperatures, tokens, threads), 0


def _mapped_gradients(operator: Any, info: Any, dims: tuple, *inputs: Any) -> tuple:
    name, *_, both, axis, number, temperatures, tokens, threads = inputs
    gradient, x, y = (_batched(info, inputs[i], dims[i]) for i in (1, 2, 3))
    rank = (x if y is None else y).ndim - 1
    own = _batched(info, temperatures, dims[7])
    each = temperatures if dims[7] is None and not both else _batched(info, own, 0, rank)
    tokens = _batched(info, tokens, dims[8], rank)
    of_x, of_temperatures = operator(name, gradient, x, y, both, axis + 1, number, each, tokens, threads)
    return (
        ((of_x, of_temperatures.reshape(own.shape)), (0, 0)) if both else ((of_x, of_temperatures), (0, None))
    )


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(name: str, *inputs: Any) -> Any:
        return getattr(torch.ops.bitforbit, name)(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.operation = inputs[0]
        _save(inputs[0], ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple:
        return None, *_backward(ctx.operation, ctx, gradient)

    @staticmethod
    def vmap(info: Any, dims: tuple, name: str, *inputs: Any) -> tuple:
        return _mapped_forward(functools.partial(_Forward.apply, name), info, dims[1:], *inputs)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple:
        return torch.ops.bitforbit.softmax_gradients(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        """There is nothing to save."""

    @staticmethod
    def vmap(info: Any, dims: tuple, *inputs: Any) -> tuple:
        return _mapped_gradients(_Gradients.apply, info, dims, *inputs)

    backward = staticmethod(_refuse_second)


def _register(name: str, schema: str, function: Any, fake: Any, mapped: Any) -> Any:
    operator = torch.library.custom_op(f"bitforbit::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    operator.register_vmap(functools.partial(mapped, operator))
    return operator


_register(
    "softmax_gradients",
    f"(str name, Tensor gradient, Tensor? x, Tensor? y, bool both, {_SETTINGS}) -> (Tensor, Tensor)",
    _gradients,
    _empty_gradients,
    _mapped_gradients,
).register_autograd(_refuse_second)
for _name in _NAMES:
    _register(
        _name,
        f"(Tensor x, {_SETTINGS}) -> Tensor",
        functools.partial(_forward, _name),
        functools.partial(_result, _name),
        _mapped_forward,
    ).register_autograd(functools.partial(_backward, _name), setup_context=functools.partial(_save, _name))
