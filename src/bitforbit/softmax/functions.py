"""The public functions, and whether a call goes through PyTorch's dispatcher or straight to a kernel."""

from typing import Any

from bitforbit.softmax import dispatch, validation
from bitforbit.softmax.sampling import dispatch as sampling
from bitforbit.softmax.sampling.settings import check_own_draws


def softmax(
    x: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    out: Any = None,
    *,
    dim: int | None = None,
    dtype: Any = None,
    threads: int | None = None,
) -> Any:
    """Compute exp(x / temperature), divided by its sum along each row.

    Args:
        x: A NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, with any rank and strides.
        axis: The axis along which a row runs.
        temperature: Divides the logits. A number from 2^-100 to 2^100, or an array with one for each row.
            That broadcasts as in NumPy: one for each sequence of (batch, positions, logits) is (batch, 1).
        out: An array that receives the result. It may be `x` itself, but must not overlap it otherwise.
        dim: PyTorch's name for `axis`.
        dtype: The type of the result, such as float32 for half types: the bits are those of converting `x`
            first, without the copy. It may not be narrower than that of `x`, which is the default.
        threads: The most CPU threads to use; every core by default. It changes no bit.

    Returns:
        An array with the library, device and shape of `x`.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value. On a GPU, a bad value inside
            an array of temperatures makes its row NaN instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import softmax
        >>> softmax(np.array([[0.0, 0.0, -np.inf]], np.float32)).tolist()
        [[0.5, 0.5, 0.0]]
    """
    return _call("softmax", x, axis, temperature, out, dim, dtype, threads)


def log_softmax(
    x: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    out: Any = None,
    *,
    dim: int | None = None,
    dtype: Any = None,
    threads: int | None = None,
) -> Any:
    """Compute the logarithm of `softmax`, accurately even where the probability underflows.

    Args:
        x: The logits. This and the other arguments are described in `softmax`.
        axis: The axis along which a row runs.
        temperature: Divides the logits: a number, or an array with one for each row.
        out: An array that receives the result. It may be `x` itself, but must not overlap it otherwise.
        dim: PyTorch's name for `axis`.
        dtype: The type of the result, if wider than that of `x`.
        threads: The most CPU threads to use.

    Returns:
        An array with the library, device and shape of `x`.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import log_softmax
        >>> log_softmax(np.array([1000.0, 0.0]), temperature=2).tolist()
        [0.0, -500.0]
    """
    return _call("log_softmax", x, axis, temperature, out, dim, dtype, threads)


def rms_softmax(
    x: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    out: Any = None,
    *,
    dim: int | None = None,
    dtype: Any = None,
    threads: int | None = None,
) -> Any:
    """Compute the `softmax` of x / sqrt(mean(x^2) + 1e-5), with the mean taken along each row.

    Unlike `softmax`, it takes no mask: a row that holds -inf gives NaN.

    Args:
        x: The logits. This and the other arguments are described in `softmax`.
        axis: The axis along which a row runs.
        temperature: Divides the logits: a number, or an array with one for each row.
        out: An array that receives the result. It may be `x` itself, but must not overlap it otherwise.
        dim: PyTorch's name for `axis`.
        dtype: The type of the result, if wider than that of `x`.
        threads: The most CPU threads to use.

    Returns:
        An array with the library, device and shape of `x`.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import rms_softmax
        >>> rms_softmax(np.array([100.0, -100.0])).round(3).tolist()
        [0.881, 0.119]
    """
    return _call("rms_softmax", x, axis, temperature, out, dim, dtype, threads)


def logsumexp(
    x: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    out: Any = None,
    *,
    dim: int | None = None,
    dtype: Any = None,
    threads: int | None = None,
) -> Any:
    """Compute log(sum(exp(x / temperature))) of each row, without overflow.

    Args:
        x: The logits. This and the other arguments are described in `softmax`.
        axis: The axis along which a row runs.
        temperature: Divides the logits: a number, or an array with one for each row.
        out: An array that receives the result. It must not overlap `x`.
        dim: PyTorch's name for `axis`.
        dtype: The type of the result, if wider than that of `x`.
        threads: The most CPU threads to use.

    Returns:
        One value for each row, with the library and device of `x`, and its shape without `axis`.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import logsumexp
        >>> logsumexp(np.array([[1000.0, 1000.0], [0.0, -np.inf]])).round(3).tolist()
        [1000.693, 0.0]
    """
    return _call("logsumexp", x, axis, temperature, out, dim, dtype, threads)


def entropy(
    x: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    out: Any = None,
    *,
    dim: int | None = None,
    dtype: Any = None,
    threads: int | None = None,
) -> Any:
    """Compute -sum(p * log(p)) of each row in nats, where p is its `softmax`. A logit of -inf adds nothing.

    Args:
        x: The logits. This and the other arguments are described in `softmax`.
        axis: The axis along which a row runs.
        temperature: Divides the logits: a number, or an array with one for each row.
        out: An array that receives the result. It must not overlap `x`.
        dim: PyTorch's name for `axis`.
        dtype: The type of the result, if wider than that of `x`.
        threads: The most CPU threads to use.

    Returns:
        One value for each row, with the library and device of `x`, and its shape without `axis`.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import entropy
        >>> entropy(np.array([[5.0, 5.0, -np.inf], [0.0, -np.inf, -np.inf]])).round(3).tolist()
        [0.693, 0.0]
    """
    return _call("entropy", x, axis, temperature, out, dim, dtype, threads)


def token_logprobs(
    x: Any,
    tokens: Any,
    axis: int = -1,
    temperature: Any = 1.0,
    out: Any = None,
    *,
    ignore_index: int | None = None,
    return_entropy: bool = False,
    dim: int | None = None,
    dtype: Any = None,
    threads: int | None = None,
) -> Any:
    """Compute `log_softmax` at one token in each row, with the same bits, without writing the rows.

    Args:
        x: The logits. This and the other arguments are described in `softmax`.
        tokens: An index into the row, from 0: one integer, or an array with one for each row.
            A negative one is out of range, unless it is `ignore_index`.
        axis: The axis along which a row runs.
        temperature: Divides the logits: a number, or an array with one for each row.
        out: An array that receives the result. It must not overlap `x`.
        ignore_index: A token, such as -100, whose rows give 0 and get no gradient, whatever their logits.
        return_entropy: Whether to return each row's `entropy` too, from the same pass. An ignored row's is 0.
        dim: PyTorch's name for `axis`.
        dtype: The type of the result, if wider than that of `x`.
        threads: The most CPU threads to use.

    Returns:
        One value for each row, with the library and device of `x`, and its shape without `axis`. With
        `return_entropy`, a pair of such arrays: the log-probabilities, which go to `out`, and the entropies.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value. On a GPU, a bad value inside
            an array of tokens or temperatures makes its row NaN instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import token_logprobs
        >>> token_logprobs(np.array([[0.0, 0.0], [1000.0, 0.0]]), [0, 1]).round(3).tolist()
        [-0.693, -1000.0]
    """
    name = "token_logprobs_entropy" if return_entropy else "token_logprobs"
    return _call(name, x, axis, temperature, out, dim, dtype, threads, tokens, ignore_index)


def sample(
    x: Any,
    axis: int = -1,
    *,
    seed: Any,
    position: Any,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    dim: int | None = None,
    threads: int | None = None,
) -> Any:
    """Draw a token from each row's `softmax`. It depends on that row and its own settings alone.

    Each of `seed` to `min_p` is a number, or an array with one for each row. They apply in the order of the
    arguments, as in transformers. A filter keeps every token that ties with the last one that it keeps.

    Args:
        x: A NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64, with any rank and strides.
            A row has up to 2^24 logits, and -inf masks one.
        axis: The axis along which a row runs.
        seed: A whole number of up to 64 bits. Give each sequence its own: rows with the same seed and
            position share one random number, and fewer pairs of them than rows are an error.
        position: Tells a seed's successive draws apart: give the token's position in its sequence.
        temperature: Divides the logits: from 2^-100 to 2^100, or 0 to take the first of the largest.
        top_k: Keeps the k largest logits. None or 0 keeps all.
        top_p: Keeps the fewest likeliest tokens that hold this share, from 0 to 1, of what `top_k` left.
        min_p: Keeps the tokens that are at least this likely, from 0 to 1, relative to the likeliest.
        dim: PyTorch's name for `axis`.
        threads: The most CPU threads to use; every core by default. It changes no token.

    Returns:
        An int64 index into each row, with the library and device of `x`, and its shape without `axis`.

    Raises:
        bitforbit.Error: An argument has the wrong type, shape, device or value, or a row holds NaN, +inf or
            only -inf. On a GPU such a row, or a bad value inside an array of settings, gives the token -1
            instead, since checking it would synchronise.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.softmax import sample
        >>> logits = np.log([[0.5, 0.3, 0.15, 0.05]] * 6)
        >>> sample(logits, seed=np.arange(6), position=0, top_p=0.7).tolist()
        [1, 1, 0, 0, 1, 0]
    """
    axis, settings = validation.either_axis(axis, dim), (seed, position, temperature, top_k, top_p, min_p)
    if _needs_operator(x, temperature):
        from bitforbit.softmax.operators import _apply_sample

        tokens = _apply_sample(x, axis, settings, threads)
    else:
        tokens = sampling.run(x, axis, settings, threads)
    check_own_draws(tokens, seed, position, temperature)
    return tokens


def _call(
    name: str,
    x: Any,
    axis: int,
    temperature: Any,
    out: Any,
    dim: Any,
    dtype: Any,
    threads: Any,
    tokens: Any = None,
    ignore_index: Any = None,
) -> Any:
    if dim is not None:
        axis = validation.either_axis(axis, dim)
    if _needs_operator(x, temperature):
        from bitforbit.softmax.operators import _apply

        return _apply(name, x, axis, temperature, out, threads, tokens, dtype, ignore_index)
    return dispatch.run(
        name, x, axis, temperature, out, threads, tokens, dtype=dtype, ignore_index=ignore_index
    )


def _needs_operator(x: Any, temperature: Any) -> bool:
    """Whether PyTorch must see the call as an operator. Its dispatcher costs more than the launch does."""
    # To trace a look into `sys.modules`, PyTorch 2.11 copies it, and fails if that imports anything.
    if not hasattr(x, "is_meta"):
        return False
    import torch

    return isinstance(x, torch.Tensor) and (
        torch.compiler.is_compiling()
        or ((x.requires_grad or getattr(temperature, "requires_grad", False)) and torch.is_grad_enabled())
        or type(x) is not torch.Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )
