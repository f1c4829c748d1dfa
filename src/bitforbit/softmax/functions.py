"""The public functions.

Each takes a NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, and returns one of the
same kind, type and device. A *row* runs along `axis`. `temperature` divides x, and is a number or an array
with one for each row. `out` receives the result. `threads` limits the CPU's threads, and changes no bit.
"""

import sys
from typing import Any

from bitforbit.softmax import dispatch


def softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """The exponentials of x / temperature, each over their row's sum. `out` may be x itself."""
    return _call("softmax", x, axis, temperature, out, threads)


def log_softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """The logarithm of `softmax`, accurate where that would underflow. `out` may be x itself."""
    return _call("log_softmax", x, axis, temperature, out, threads)


def rms_softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """`softmax` of x / sqrt(mean(x^2) + 1e-5), with the mean taken along each row. `out` may be x itself."""
    return _call("rms_softmax", x, axis, temperature, out, threads)


def logsumexp(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """log(sum(exp(x / temperature))) of each row. The result lacks the axis."""
    return _call("logsumexp", x, axis, temperature, out, threads)


def token_logprobs(
    x: Any,
    tokens: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    out: Any = None,
    *,
    threads: int | None = None,
) -> Any:
    """The bits of `log_softmax` at one token in each row, without writing the rows.

    A token outside its row is an error; on a GPU, where looking would mean waiting, its result is NaN.
    """
    return _call("token_logprobs", x, axis, temperature, out, threads, tokens)


def _call(name: str, x: Any, axis: int, temperature: Any, out: Any, threads: Any, tokens: Any = None) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor) and _watched(torch, x, temperature):
        from bitforbit.softmax.operators import call

        return call(name, x, axis, temperature, out, threads, tokens)
    return dispatch.run(name, x, axis, temperature, out, threads, tokens)


def _watched(torch: Any, x: Any, temperature: Any) -> bool:
    """Whether PyTorch must see the call as an operator. Its dispatcher costs more than the launch does."""
    return (
        torch.compiler.is_compiling()
        or ((x.requires_grad or getattr(temperature, "requires_grad", False)) and torch.is_grad_enabled())
        or type(x) is not torch.Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )
