"""`generate` of a compiled model, which PyTorch would hand to the model that was not compiled."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bitforbit import softmax
from bitforbit.backend.one_by_one import KERNELS, one_by_one
from bitforbit.backend.segments import Segment
from bitforbit.core.errors import Error

_log = Segment(lambda x: (x.log(),))


def generate_with(model: torch.nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The model's `generate`, with its calls going to `forward`, and its own arithmetic to our kernels."""

    @functools.wraps(model.generate)
    def generate(*args: Any, seed: Any = None, **kwargs: Any) -> Any:
        keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

        def step(*args: Any, **kwargs: Any) -> Any:
            # With the keys that `one_by_one` has set, Dynamo would trace the model again.
            with (
                torch.utils._python_dispatch._disable_current_modes(),
                torch._C._ForceDispatchKeyGuard(*keys),
            ):
                return forward(*args, **kwargs)

        twin = copy.copy(model)  # It shares the weights, and leaves the caller's model as it is.
        twin._compiled_call_impl = step
        twin.get_compiled_call = lambda *options: step  # With a static cache it would choose Inductor.
        with one_by_one(KERNELS | {"multinomial": _Draws(seed)}):
            return twin.generate(*args, **kwargs)

    return generate


class _Draws:
    """Stands in for `multinomial`. Without seeds, PyTorch's generator on the CPU gives one for each row."""

    def __init__(self, seed: Any) -> None:
        self._seed, self._positions = seed, itertools.count()

    def __call__(self, weights: torch.Tensor, count: int, *options: Any, generator: Any = None) -> Any:
        if count != 1:
            raise Error("Beams cannot be sampled with equal bits. Set num_beams=1, or do_sample=False.")
        if self._seed is None:
            self._seed = torch.randint(2**62, weights.shape[:-1], generator=generator, device="cpu").numpy()
        (logits,) = _log(weights.device, weights)
        seed = np.asarray(self._seed) if isinstance(self._seed, list | tuple) else self._seed
        return softmax.sample(logits, seed=seed, position=next(self._positions))[..., None]
