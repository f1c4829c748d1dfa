"""The functions as operators, `torch.ops.bitforbit.*`, for autograd, `torch.func` and `torch.compile`.

Importing this module registers them, which loading an exported program needs. It takes PyTorch 2.8 or newer.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch.fx.experimental import symbolic_shapes

from bitforbit.core.errors import Error, whole_number
from bitforbit.softmax import dispatch, row_arguments, validation

if not hasattr(symbolic_shapes, "has_static_value"):
    raise Error(
        f"Gradients and tracing need PyTorch 2.8 or newer, and this is {torch.__version__}. Upgrade it."
    )

_PER_ROW = ("logsumexp", "token_logprobs")
_NAMES = ("softmax", "log_softmax", "rms_softmax", *_PER_ROW)
_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SETTINGS = "int axis, float temperature, Tensor? temperatures, Tensor? tokens, int? threads"


def _apply(name: str, x: Any, axis: int, temperature: Any, out: Any, threads: Any, tokens: Any) -> Any:
    """Check the arguments and call an operator. `torch.compile` traces this function."""
    if x.dtype not in _TYPES:
        raise validation.wrong_type(x.dtype)
    if x.is_nested:
        raise Error("x is a nested tensor. Pad its rows with -inf, or give its values().")
    axis = validation.axis_of(axis, x.ndim)
    if threads is not None and type(threads) is not int:
        threads = whole_number(threads, "threads", 1, 1024)
    scalar, temperatures = 1.0, None
    if isinstance(temperature, torch.Tensor | np.ndarray | list | tuple):
        temperatures = _row_argument("temperature", temperature, x, axis)
    elif isinstance(temperature, float) and not symbolic_shapes.has_static_value(temperature):
        # As an operator's argument, each new value would be compiled afresh.
        temperatures = x.new_ones((), dtype=torch.float64) * temperature
    else:
        scalar = validation.temperature_of(temperature)
    if name == "token_logprobs":
        tokens = _row_argument("tokens", tokens, x, axis)
    _reject_tangents(x, temperatures)
    inputs = x, axis, scalar, temperatures, tokens, threads
    result = (
        _Forward.apply(name, *inputs) if _under_torch_func() else getattr(torch.ops.bitforbit, name)(*inputs)
    )
    if out is None:
        return result
    if result.requires_grad:
        raise Error("A result in out would get no gradients. Leave out unset, or use torch.no_grad().")
    expected = x.dtype, result.shape, x.device
    if not isinstance(out, torch.Tensor) or (out.dtype, out.shape, out.device) != expected:
        raise Error(f"out does not fit. Give a tensor of {x.dtype} {tuple(result.shape)} on {x.device}.")
    return out.copy_(result)


def _under_torch_func() -> bool:
    """`torch.func.grad` cannot use an operator's registered derivative, and needs an autograd Function."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _row_argument(name: str, given: Any, x: Any, axis: int) -> Any:
    is_integer = name == "tokens"
    if isinstance(given, int | np.integer) and not isinstance(given, bool):
        if not -(2**63) <= given < 2**63:
            row_arguments.checked_token(int(given), x.shape[axis])
        return torch.full((), given, dtype=torch.int64, device=x.device)
    if not isinstance(given, torch.Tensor):
        if not torch.compiler.is_compiling():
            given = row_arguments.host_array(name, given, np.dtype(np.int64 if is_integer else np.float64))
        given = torch.as_tensor(given, dtype=None if is_integer else torch.float64, device="cpu")
    if given.is_meta and not x.is_meta:  # PyTorch would skip the kernel, and return unwritten memory.
        raise Error(f"{name} is on meta, and x is on {x.device}. Move it there.")
    return given.reshape(validation.row_argument_shape(name, given.shape, x.shape, axis))


def _reject_tangents(*tensors: Any) -> None:
    """Raise under forward-mode differentiation, where PyTorch would silently drop the tangents."""
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise Error(
            "These functions have no forward-mode derivative. Use reverse mode: backward() or grad()."
        )


def _rows_like(x: Any, axis: int) -> Any:
    return x.new_empty((*x.shape[:axis], *x.shape[axis:][1:]))


def _result(name: str, x: Any, axis: int, *rest: Any) -> Any:
    return _rows_like(x, axis) if name in _PER_ROW else torch.empty_like(x)


def _forward(
    name: str, x: Any, axis: int, scalar: float, temperatures: Any, tokens: Any, threads: Any
) -> Any:
    temperature = scalar if temperatures is None else temperatures
    return dispatch.run(name, x, axis, temperature, _result(name, x, axis), threads, tokens, fresh=True)


def _empty_gradients(name: str, gradient: Any, x: Any, y: Any, both: bool, *settings: Any) -> tuple:
    saved, (_, _, temperatures, *_) = x if y is None else y, settings
    return torch.empty_like(saved), temperatures.new_empty(temperatures.shape) if both else saved.new_empty(0)


def _sum_to_shape(rows: Any, shape: tuple[int, ...]) -> Any:
    """Sum the rows that share a temperature, pairwise: the order of PyTorch's sum depends on the device."""
    rows = rows.double()
    for axis, size in enumerate((1,) * (rows.ndim - len(shape)) + shape):
        if size == 1 and rows.shape[axis] == 0:
            rows = rows.sum(axis, keepdim=True)
        while size == 1 and (count := rows.shape[axis]) > 1:
            first, second, odd = rows.split([count // 2, count // 2, count % 2], axis)
            rows = torch.cat([first + second, odd], axis)
    return rows.reshape(shape)


def _gradients(name: str, gradient: Any, x: Any, y: Any, both: bool, *settings: Any) -> tuple:
    """The gradient of x, and with `both` that of the temperatures. `y` is the forward result."""
    axis, scalar, temperatures, tokens, threads = settings
    x_grad, temperature_grad = _empty_gradients(name, gradient, x, y, both, *settings)
    temperature = scalar if temperatures is None else temperatures

    def run(operation: str, source: Any, out: Any, **inputs: Any) -> None:
        dispatch.run(operation, source, axis, temperature, out, threads, fresh=True, **inputs)

    rms = "rms_" if name == "rms_softmax" else ""
    if name in _PER_ROW:
        run(f"{name}_backward", x, x_grad, tokens=tokens, upstream=gradient)
    else:
        run(f"{name.removeprefix(rms)}_backward", y, x_grad, g=gradient)
    if both:
        run(f"{rms}temperature_backward", x, row_grads := _rows_like(x, axis), g=x_grad)
        temperature_grad.copy_(_sum_to_shape(row_grads, tuple(temperatures.shape)))
    if rms:
        run("rms_backward", x, x_grad, g=x_grad)
    return x_grad, temperature_grad


def _save(name: str, ctx: Any, inputs: tuple, output: Any) -> None:
    x, ctx.axis, ctx.scalar, temperatures, tokens, ctx.threads = inputs
    ctx.both = temperatures is not None and temperatures.requires_grad
    needs_x = ctx.both or name not in ("softmax", "log_softmax")
    ctx.save_for_backward(x if needs_x else None, None if name in _PER_ROW else output, temperatures, tokens)


def _backward(name: str, ctx: Any, gradient: Any) -> tuple:
    x, y, temperatures, tokens = ctx.saved_tensors
    operator = _Gradients.apply if _under_torch_func() else torch.ops.bitforbit.softmax_gradients
    x_grad, temperature_grad = operator(
        name, gradient, x, y, ctx.both, ctx.axis, ctx.scalar, temperatures, tokens, ctx.threads
    )
    return x_grad, None, None, temperature_grad if ctx.both else None, None, None


def _reject_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise Error("These functions have no second derivative. Use PyTorch's own where you need one.")


def _batched(info: Any, tensor: Any, dim: int | None, rank: int = 0) -> Any:
    """With the mapped axis first, and then axes of length 1 up to `rank`."""
    if tensor is None:
        return None
    tensor = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (rank - tensor.ndim))]


def _vmap_forward(operator: Any, info: Any, dims: tuple, *inputs: Any) -> tuple:
    """The batching rule for `vmap`: the mapped axis becomes one more batch axis."""
    x, axis, scalar, temperatures, tokens, threads = inputs
    x = _batched(info, x, dims[0])
    temperatures, tokens = (
        tensor if dim is None else _batched(info, tensor, dim, x.ndim - 1)
        for tensor, dim in zip((temperatures, tokens), dims[3:5], strict=True)
    )
    return operator(x, axis + 1, scalar, temperatures, tokens, threads), 0


def _vmap_gradients(operator: Any, info: Any, dims: tuple, *inputs: Any) -> tuple:
    name, *_, both, axis, scalar, temperatures, tokens, threads = inputs
    gradient, x, y = (_batched(info, inputs[i], dims[i]) for i in (1, 2, 3))
    rank = (x if y is None else y).ndim - 1
    per_sample = _batched(info, temperatures, dims[7])
    per_row = temperatures if dims[7] is None and not both else _batched(info, per_sample, 0, rank)
    tokens = _batched(info, tokens, dims[8], rank)
    x_grad, temperature_grad = operator(
        name, gradient, x, y, both, axis + 1, scalar, per_row, tokens, threads
    )
    if both:
        return (x_grad, temperature_grad.reshape(per_sample.shape)), (0, 0)
    return (x_grad, temperature_grad), (0, None)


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
        return _vmap_forward(functools.partial(_Forward.apply, name), info, dims[1:], *inputs)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple:
        return torch.ops.bitforbit.softmax_gradients(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        """There is nothing to save."""

    @staticmethod
    def vmap(info: Any, dims: tuple, *inputs: Any) -> tuple:
        return _vmap_gradients(_Gradients.apply, info, dims, *inputs)

    backward = staticmethod(_reject_second_derivative)


def _register(name: str, schema: str, function: Any, fake: Any, vmap_rule: Any) -> Any:
    operator = torch.library.custom_op(f"bitforbit::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    operator.register_vmap(functools.partial(vmap_rule, operator))
    return operator


_register(
    "softmax_gradients",
    f"(str name, Tensor gradient, Tensor? x, Tensor? y, bool both, {_SETTINGS}) -> (Tensor, Tensor)",
    _gradients,
    _empty_gradients,
    _vmap_gradients,
).register_autograd(_reject_second_derivative)
for _name in _NAMES:
    _register(
        _name,
        f"(Tensor x, {_SETTINGS}) -> Tensor",
        functools.partial(_forward, _name),
        functools.partial(_result, _name),
        _vmap_forward,
    ).register_autograd(functools.partial(_backward, _name), setup_context=functools.partial(_save, _name))
