"""The public functions, and whether a call goes through PyTorch's dispatcher or straight to a kernel."""

import sys
from typing import Any

from bitforbit.softmax import dispatch


def softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """Compute exp(x / temperature), divided by its sum along each row.

    Args:
        x: A NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, with any rank and strides.
        axis: The axis along which a row runs.
        temperature: Divides the logits. A number from 2^-100 to 2^100, or an array with one for each row.
            That broadcasts as in NumPy: one for each sequence of (batch, positions, logits) is (batch, 1).
        out: An array that receives the result. It may be `x` itself, but must not overlap it otherwise.
        threads: The most CPU threads to use; every core by default. It changes no bit.

    Returns:
        An array with the library, type, device and shape of `x`.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value. On a GPU, a bad value inside
            an array of temperatures makes its row NaN instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import softmax
        >>> softmax(np.array([[0.0, 0.0, -np.inf]], np.float32)).tolist()
        [[0.5, 0.5, 0.0]]
    """
    return _call("softmax", x, axis, temperature, out, threads)


def log_softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """Compute the logarithm of `softmax`, accurately even where the probability underflows.

    Args:
        x: A NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, with any rank and strides.
        axis: The axis along which a row runs.
        temperature: Divides the logits. A number from 2^-100 to 2^100, or an array with one for each row.
            That broadcasts as in NumPy: one for each sequence of (batch, positions, logits) is (batch, 1).
        out: An array that receives the result. It may be `x` itself, but must not overlap it otherwise.
        threads: The most CPU threads to use; every core by default. It changes no bit.

    Returns:
        An array with the library, type, device and shape of `x`.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value. On a GPU, a bad value inside
            an array of temperatures makes its row NaN instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import log_softmax
        >>> log_softmax(np.array([1000.0, 0.0]), temperature=2).tolist()
        [0.0, -500.0]
    """
    return _call("log_softmax", x, axis, temperature, out, threads)


def rms_softmax(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """Compute the `softmax` of x / sqrt(mean(x^2) + 1e-5), with the mean taken along each row.

    Unlike `softmax`, it takes no mask: a row that holds -inf gives NaN.

    Args:
        x: A NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, with any rank and strides.
        axis: The axis along which a row runs.
        temperature: Divides the logits. A number from 2^-100 to 2^100, or an array with one for each row.
            That broadcasts as in NumPy: one for each sequence of (batch, positions, logits) is (batch, 1).
        out: An array that receives the result. It may be `x` itself, but must not overlap it otherwise.
        threads: The most CPU threads to use; every core by default. It changes no bit.

    Returns:
        An array with the library, type, device and shape of `x`.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value. On a GPU, a bad value inside
            an array of temperatures makes its row NaN instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import rms_softmax
        >>> rms_softmax(np.array([100.0, -100.0])).round(3).tolist()
        [0.881, 0.119]
    """
    return _call("rms_softmax", x, axis, temperature, out, threads)


def logsumexp(
    x: Any, axis: int = -1, temperature: Any = 1.0, out: Any = None, *, threads: int | None = None
) -> Any:
    """Compute log(sum(exp(x / temperature))) of each row, without overflow.

    Args:
        x: A NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, with any rank and strides.
        axis: The axis along which a row runs.
        temperature: Divides the logits. A number from 2^-100 to 2^100, or an array with one for each row.
            That broadcasts as in NumPy: one for each sequence of (batch, positions, logits) is (batch, 1).
        out: An array that receives the result. It must not overlap `x`.
        threads: The most CPU threads to use; every core by default. It changes no bit.

    Returns:
        One value for each row, with the library, type and device of `x`, and its shape without `axis`.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value. On a GPU, a bad value inside
            an array of temperatures makes its row NaN instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import logsumexp
        >>> logsumexp(np.array([[1000.0, 1000.0], [0.0, -np.inf]])).round(3).tolist()
        [1000.693, 0.0]
    """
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
    """Compute `log_softmax` at one token in each row, with the same bits, without writing the rows.

    Args:
        x: A NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, with any rank and strides.
        tokens: An index into the row, from 0: one integer, or an array with one for each row.
            No value means "ignore": -100 and -1 are out of range, like any other negative number.
        axis: The axis along which a row runs.
        temperature: Divides the logits. A number from 2^-100 to 2^100, or an array with one for each row.
            That broadcasts as in NumPy: one for each sequence of (batch, positions, logits) is (batch, 1).
        out: An array that receives the result. It must not overlap `x`.
        threads: The most CPU threads to use; every core by default. It changes no bit.

    Returns:
        One value for each row, with the library, type and device of `x`, and its shape without `axis`.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value. On a GPU, a bad value inside
            an array of tokens or temperatures makes its row NaN instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import token_logprobs
        >>> token_logprobs(np.array([[0.0, 0.0], [1000.0, 0.0]]), [0, 1]).round(3).tolist()
        [-0.693, -1000.0]
    """
    return _call("token_logprobs", x, axis, temperature, out, threads, tokens)


def _call(name: str, x: Any, axis: int, temperature: Any, out: Any, threads: Any, tokens: Any = None) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor) and _needs_operator(torch, x, temperature):
        from bitforbit.softmax.operators import _apply

        return _apply(name, x, axis, temperature, out, threads, tokens)
    return dispatch.run(name, x, axis, temperature, out, threads, tokens)


def _needs_operator(torch: Any, x: Any, temperature: Any) -> bool:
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
