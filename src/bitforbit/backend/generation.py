"""`generate` of a compiled model, which PyTorch would hand to the model that was not compiled."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from bitforbit import softmax
from bitforbit.backend import penalties
from bitforbit.backend.one_by_one import ATTENDING, one_by_one
from bitforbit.backend.segments import Segment
from bitforbit.core.errors import Error, whole_number

# Between the seeds that one seed gives its rows. With 1, successive seeds would share most of their draws.
_SEED_STEP = 0x4F1BBCDCBFA53E0B  # 2^63 over the golden ratio, and odd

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
        twin._get_logits_processor = penalties.without_padding(twin)
        # An encoder, or the model inside a wrapper, runs here too.
        with one_by_one(ATTENDING | {"multinomial": _Draws(seed)}):
            return twin.generate(*args, **kwargs)

    return generate


class _Draws:
    """Stands in for `multinomial`."""

    def __init__(self, seed: Any) -> None:
        self._seed, self._positions = seed, itertools.count()

    def __call__(self, weights: torch.Tensor, count: int, *options: Any, generator: Any = None) -> Any:
        if count != 1:
            raise Error("Beams cannot be sampled with equal bits. Set num_beams=1, or do_sample=False.")
        if not (position := next(self._positions)):
            self._seed = _seeds(self._seed, weights.shape[0]).to(weights.device)
        (logits,) = _log(weights.device, weights)
        return softmax.sample(logits, seed=self._seed, position=position)[..., None]


def _seeds(given: Any, rows: int) -> torch.Tensor:
    """One for each row. PyTorch's generator on the CPU gives them if the caller has not."""
    if given is None:
        return torch.randint(2**62, [rows], device="cpu")
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple | range):
        given = [(whole_number(given, "seed", 0) + row * _SEED_STEP) % 2**63 for row in range(rows)]
    if len(given) != rows:
        raise Error(f"seed has {len(given)} numbers, and {rows} texts are drawn. Give one for each.")
    return torch.tensor([whole_number(each, "seed", 0) for each in given], device="cpu")
