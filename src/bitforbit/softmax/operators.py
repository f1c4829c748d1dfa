"""The functions as operators, `torch.ops.bitforbit.*`, for autograd, `torch.func` and `torch.compile`.

Importing this module registers them, which loading an exported program needs. It takes PyTorch 2.8 or newer.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental import symbolic_shapes

from bitforbit.core.errors import Error, whole_number
from bitforbit.softmax import dispatch, row_arguments, validation
from bitforbit.softmax.sampling import dispatch as sampling
from bitforbit.softmax.sampling.settings import SETTINGS, Setting

if not hasattr(symbolic_shapes, "has_static_value"):
    raise Error(
        f"Gradients and tracing need PyTorch 2.8 or newer, and this is {torch.__version__}. Upgrade it."
    )

_PAIRED = "token_logprobs_entropy"
_PER_ROW = ("logsumexp", "entropy", "token_logprobs", _PAIRED)
_NAMES = ("softmax", "log_softmax", "rms_softmax", *_PER_ROW)
_TYPES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}
_ARRAYS = (torch.Tensor, np.ndarray, list, tuple)
_SCHEMA = (
    "int axis, float temperature, Tensor? temperatures, Tensor? tokens, int? threads, "
    "ScalarType? dtype=None, int? ignore_index=None"
)


class _Settings(NamedTuple):
    """The arguments of `_SCHEMA`. PyTorch leaves out the last ones where they have their defaults."""

    axis: int
    scalar: float
    temperatures: Any
    tokens: Any
    threads: int | None
    dtype: Any = None  # Of the operator's result, which in the backward one is that of x.
    ignore_index: int | None = None
    entropy_gradient: Any = None  # Only in the backward operator.

    def run(self, name: str, x: Any, out: Any, dtype: Any, **inputs: Any) -> Any:
        temperatures, tokens = (_with_rank(each, x.ndim - 1) for each in (self.temperatures, self.tokens))
        given = self.axis, self.scalar if temperatures is None else temperatures, out, self.threads, tokens
        return dispatch.run(
            name, x, *given, fresh=True, dtype=dtype, ignore_index=self.ignore_index, **inputs
        )


def _with_rank(tensor: Any, rank: int) -> Any:
    """With leading axes of length 1. An operator's arguments broadcast as in NumPy, without ambiguity."""
    return tensor if tensor is None or not 0 < tensor.ndim < rank else tensor[(None,) * (rank - tensor.ndim)]


def _checked(x: Any, axis: Any, threads: Any) -> tuple[int, int | None]:
    validation.check_local("x", x)
    if x.dtype not in _TYPES:
        raise validation.wrong_type(x.dtype)
    if x.is_nested:
        raise Error("x is a nested tensor. Pad its rows with -inf, or give its values().")
    if threads is not None and type(threads) is not int:
        threads = whole_number(threads, "threads", 1, 1024)
    return validation.axis_of(axis, x.ndim), threads


def _apply(
    name: str,
    x: Any,
    axis: int,
    temperature: Any,
    out: Any,
    threads: Any,
    tokens: Any,
    dtype: Any,
    ignore_index: Any,
) -> Any:
    """Check the arguments and call an operator. `torch.compile` traces this function."""
    axis, threads = _checked(x, axis, threads)
    if dtype is not None:
        dtype = getattr(torch, validation.type_name(dtype))
        validation.check_widens(_TYPES[x.dtype], _TYPES[dtype])
    if ignore_index is not None:
        ignore_index = whole_number(ignore_index, "ignore_index", -(2**63))
    scalar, temperatures = 1.0, None
    if isinstance(temperature, _ARRAYS):
        temperatures = _row_argument("temperature", temperature, x, axis, False)
    elif isinstance(temperature, float) and not symbolic_shapes.has_static_value(temperature):
        # As an operator's argument, each new value would be compiled afresh.
        temperatures = x.new_ones((), dtype=torch.float64) * temperature
    else:
        scalar = validation.temperature_of(temperature)
    if name.startswith("token_logprobs"):
        tokens = _row_argument("tokens", tokens, x, axis, True)
    _reject_tangents(x, temperatures)
    inputs = x, axis, scalar, temperatures, tokens, threads, dtype, ignore_index
    results = (
        _Forward.apply(name, *inputs) if _under_torch_func() else getattr(torch.ops.bitforbit, name)(*inputs)
    )
    if out is None:
        return results
    return (_copied(results[0], out), results[1]) if name == _PAIRED else _copied(results, out)


def _copied(result: Any, out: Any) -> Any:
    if result.requires_grad:
        raise Error("A result in out would get no gradients. Leave out unset, or use torch.no_grad().")
    expected = result.dtype, result.shape, result.device
    if not isinstance(out, torch.Tensor) or (out.dtype, out.shape, out.device) != expected:
        raise Error(
            f"out does not fit. Give a tensor of {result.dtype} {tuple(result.shape)} on {result.device}."
        )
    return out.copy_(result)


def _apply_sample(x: Any, axis: int, settings: Sequence[Any], threads: Any) -> Any:
    """`_apply` for `sample`. Settings become tensors, so that a new position or seed compiles nothing."""
    axis, threads = _checked(x, axis, threads)
    tensors = [_setting(setting, given, x, axis) for setting, given in zip(SETTINGS, settings, strict=True)]
    return torch.ops.bitforbit.sample(x.detach(), axis, *tensors, threads)


def _setting(setting: Setting, given: Any, x: Any, axis: int) -> Any:
    if isinstance(given, _ARRAYS):
        return _row_argument(setting.name, given, x, axis, setting.whole).detach()
    if not isinstance(given, int | float) or symbolic_shapes.has_static_value(given):
        given = setting.number(given)
        if given == setting.default:
            return None
    kind = torch.int64 if setting.whole else torch.float64
    return x.new_ones((*x.shape[:axis], *x.shape[axis:][1:]), dtype=kind) * given


def _under_torch_func() -> bool:
    """`torch.func.grad` cannot use an operator's registered derivative, and needs an autograd Function."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _row_argument(name: str, given: Any, x: Any, axis: int, is_integer: bool) -> Any:
    validation.check_local(name, given)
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
    shape = validation.row_argument_shape(name, given.shape, x.shape, axis)
    return given.reshape(shape) if given.ndim else given  # Without axes, it may stay on the CPU.


def _reject_tangents(*tensors: Any) -> None:
    """Raise under forward-mode differentiation, where PyTorch would silently drop the tangents."""
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise Error(
            "These functions have no forward-mode derivative. Use reverse mode: backward() or grad()."
        )


def _rows_like(x: Any, axis: int, dtype: Any) -> Any:
    return x.new_empty((*x.shape[:axis], *x.shape[axis:][1:]), dtype=dtype)


def _result(name: str, x: Any, settings: _Settings) -> Any:
    dtype = settings.dtype or x.dtype
    return _rows_like(x, settings.axis, dtype) if name in _PER_ROW else torch.empty_like(x, dtype=dtype)


def _empty_results(name: str, x: Any, *given: Any) -> Any:
    result = _result(name, x, _Settings(*given))
    return (result, torch.empty_like(result)) if name == _PAIRED else result


def _forward(name: str, x: Any, *given: Any) -> Any:
    settings = _Settings(*given)
    return settings.run(name, x, _result(name, x, settings), settings.dtype)


def _sample(x: Any, axis: int, *given: Any) -> Any:
    *settings, threads = given
    return sampling.run(x, axis, [_with_rank(each, x.ndim - 1) for each in settings], threads)


def _empty_gradients(name: str, gradient: Any, x: Any, y: Any, both: bool, *given: Any) -> tuple:
    saved, settings = x if y is None else y, _Settings(*given)
    of_temperatures = (
        settings.temperatures.new_empty(settings.temperatures.shape) if both else saved.new_empty(0)
    )
    return torch.empty_like(saved, dtype=settings.dtype), of_temperatures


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


def _gradients(name: str, gradient: Any, x: Any, y: Any, both: bool, *given: Any) -> tuple:
    """The gradient of x, and with `both` that of the temperatures. `y` is the forward result."""
    settings, dtype, rms = _Settings(*given), gradient.dtype, "rms_" if name == "rms_softmax" else ""
    x_grad, temperature_grad = _empty_gradients(name, gradient, x, y, both, *given)
    # What later steps read must not be rounded to a narrower type of x.
    first = torch.empty_like(x_grad, dtype=dtype) if (both or rms) and x_grad.dtype != dtype else x_grad
    if name in _PER_ROW:
        settings.run(
            f"{name}_backward", x, first, dtype, upstream=gradient, entropy_upstream=settings.entropy_gradient
        )
    else:
        settings.run(f"{name.removeprefix(rms)}_backward", y, first, dtype, g=gradient)
    if both:
        row_grads = _rows_like(x, settings.axis, dtype)
        settings.run(f"{rms}temperature_backward", x, row_grads, dtype, g=first)
        temperature_grad.copy_(_sum_to_shape(row_grads, tuple(temperature_grad.shape)))
    if rms:
        settings.run("rms_backward", x, x_grad, dtype, g=first)
    elif first is not x_grad:
        x_grad.copy_(first)
    return x_grad, temperature_grad


def _save(name: str, ctx: Any, inputs: tuple, output: Any) -> None:
    x, settings = inputs[0], _Settings(*inputs[1:])
    ctx.settings = settings._replace(temperatures=None, tokens=None, dtype=x.dtype)
    ctx.both = settings.temperatures is not None and settings.temperatures.requires_grad
    needs_x = ctx.both or name not in ("softmax", "log_softmax")
    y = None if name in _PER_ROW else output
    ctx.save_for_backward(x if needs_x else None, y, settings.temperatures, settings.tokens)


def _backward(name: str, ctx: Any, gradient: Any, entropy_gradient: Any = None) -> tuple:
    x, y, temperatures, tokens = ctx.saved_tensors
    settings = ctx.settings._replace(
        temperatures=temperatures, tokens=tokens, entropy_gradient=entropy_gradient
    )
    operator = _Gradients.apply if _under_torch_func() else torch.ops.bitforbit.softmax_gradients
    x_grad, temperature_grad = operator(name, gradient, x, y, ctx.both, *settings)
    return x_grad, None, None, temperature_grad if ctx.both else None, None, None, None, None


def _reject_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise Error("These functions have no second derivative. Use PyTorch's own where you need one.")


def _batched(info: Any, tensor: Any, dim: int | None, rank: int = 0) -> Any:
    """With the mapped axis first, and then axes of length 1 up to `rank`."""
    if tensor is None:
        return None
    tensor = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (rank - tensor.ndim))]


def _mapped_rows(info: Any, tensor: Any, dim: int | None, x: Any) -> Any:
    """An argument with a value for each row, for an x that already has the mapped axis first."""
    return tensor if dim is None else _batched(info, tensor, dim, x.ndim - 1)


def _vmap_forward(operator: Any, info: Any, dims: tuple, *inputs: Any) -> tuple:
    """The batching rule for `vmap`: the mapped axis becomes one more batch axis."""
    x, axis = _batched(info, inputs[0], dims[0]), inputs[1]
    results = operator(
        x, axis + 1, *(_mapped_rows(info, *pair, x) for pair in zip(inputs[2:], dims[2:], strict=True))
    )
    return results, (0, 0) if isinstance(results, tuple) else 0


def _vmap_gradients(operator: Any, info: Any, dims: tuple, *inputs: Any) -> tuple:
    name, both, settings, mapped = inputs[0], inputs[4], _Settings(*inputs[5:]), _Settings(*dims[5:])
    gradient, x, y = (_batched(info, inputs[i], dims[i]) for i in (1, 2, 3))
    rank = (x if y is None else y).ndim - 1
    per_sample = _batched(info, settings.temperatures, mapped.temperatures)
    if mapped.temperatures is not None or both:
        settings = settings._replace(temperatures=_batched(info, per_sample, 0, rank))
    settings = settings._replace(
        axis=settings.axis + 1,
        tokens=_batched(info, settings.tokens, mapped.tokens, rank),
        entropy_gradient=_batched(info, settings.entropy_gradient, mapped.entropy_gradient),
    )
    x_grad, temperature_grad = operator(name, gradient, x, y, both, *settings)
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
    def backward(ctx: Any, *gradients: Any) -> tuple:
        return None, *_backward(ctx.operation, ctx, *gradients)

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
    f"(str name, Tensor gradient, Tensor? x, Tensor? y, bool both, {_SCHEMA}, Tensor? entropy_gradient=None) "
    "-> (Tensor, Tensor)",
    _gradients,
    _empty_gradients,
    _vmap_gradients,
).register_autograd(_reject_second_derivative)
for _name in _NAMES:
    _register(
        _name,
        f"(Tensor x, {_SCHEMA}) -> {'(Tensor, Tensor)' if _name == _PAIRED else 'Tensor'}",
        functools.partial(_forward, _name),
        functools.partial(_empty_results, _name),
        _vmap_forward,
    ).register_autograd(functools.partial(_backward, _name), setup_context=functools.partial(_save, _name))
_register(
    "sample",
    f"(Tensor x, int axis, {', '.join(f'Tensor? {setting.name}' for setting in SETTINGS)}, "
    "int? threads) -> Tensor",
    _sample,
    lambda x, axis, *settings: _rows_like(x, axis, torch.int64),
    _vmap_forward,
)
