"""Finds small sizes at which a KernelBench problem still runs. This runs in a worker."""

import importlib
import math
from collections.abc import Iterable
from typing import Any

from bitforbit.audit.files.constants import MIN_WIDTH, constants_of
from bitforbit.audit.files.module_loader import Script
from bitforbit.core.errors import Error

_FEW = {"batch": 4, "group": 2, "head": 2}  # by a word in the name. Groups must stay fewer than channels.
_MAX_CAPPED_EXCESS = 16  # times the limit, which halving single sizes can usually make up for
_SIGNAL = 1e-3
_MAX_EXCESS = 512  # times the limit, above which a model is not run


def _count(torch: Any, parts: Iterable[Any]) -> int:
    return sum(part.numel() for part in parts if torch.is_tensor(part))


def _elements(problem: Script, sizes: dict[str, int], limit: int, signal: float) -> tuple[int, bool]:
    """Count the elements of the inputs, the weights or the result, whichever has most.

    Also says whether the model runs, and gives a finite result that reaches `signal` in magnitude.
    """
    torch, module, most = importlib.import_module("torch"), problem.module(), 0
    try:
        with constants_of(problem).changed(sizes), torch.no_grad():
            most = _count(torch, inputs := module.get_inputs())
            model = module.Model(*getattr(module, "get_init_inputs", list)())
            if (most := max(most, _count(torch, model.parameters()))) > _MAX_EXCESS * limit:
                return most, False
            result = model(*inputs)
    except Exception:  # A window may be larger than the input, for example.
        return most, False
    if not torch.is_tensor(result):
        return most, True
    largest = float(result.double().abs().max()) if result.numel() else math.nan
    return max(most, result.numel()), signal <= largest < math.inf


def _climb(
    problem: Script, ladder: Iterable[dict[str, int]], limit: int, signal: float
) -> tuple[float, dict[str, int]]:
    """Of growing sizes, return the last that run within the limit, or else the first that run at all."""
    best: tuple[float, dict[str, int]] = math.inf, {}
    for sizes in ladder:
        elements, runs = _elements(problem, sizes, limit, signal)
        if runs and (elements <= limit or not best[1]):
            best = elements, sizes
        if elements > limit * (1 if best[1] else _MAX_CAPPED_EXCESS if signal else _MAX_EXCESS):
            break
    return best


def shrunk(problem: Script, limit: int) -> dict[str, Any]:
    """Return constants at which the inputs, the weights and the result each have about `limit` elements.

    All large sizes are capped alike or, if the model needs their ratios, divided alike. Then each is halved
    for as long as that is needed and the model still runs. The full sizes are never tried.
    """
    constants, given = constants_of(problem), dict(problem.overrides)
    usual = {name: size for name, size in constants.sizes().items() if name.partition("[")[0] not in given}
    few = {
        name: min(most, size)
        for name, size in usual.items()
        for word, most in _FEW.items()
        if word in name.lower() and "dim" not in name
    }
    large = {name: size for name, size in usual.items() if size >= MIN_WIDTH and name not in few}
    if not (large or few):
        return {}
    powers = range(2, max([4, *large.values()]).bit_length() + 1)
    capped = [few | {name: min(size, 2**power) for name, size in large.items()} for power in powers]
    divided = (
        few | {name: max(4, size >> powers[-1] - power) for name, size in large.items()} for power in powers
    )
    for signal in _SIGNAL, 0:  # Tiny sizes can make a task trivial, as a norm over one element is.
        elements, sizes = _climb(problem, capped, limit, signal)
        if sizes:
            break
    if elements > _MAX_CAPPED_EXCESS * limit:
        elements, sizes = min(
            (elements, sizes), _climb(problem, divided, limit, signal), key=lambda pair: pair[0]
        )
    if not sizes:
        raise Error(f"No small sizes were found at which {problem.path} runs. Set its constants yourself.")
    if elements * math.prod(usual[name] / max(1, size) for name, size in sizes.items()) <= limit:
        return {}
    while elements > limit:
        names = sorted((name for name in sizes if sizes[name] > 4), key=lambda name: -sizes[name])
        halved = (sizes | {name: sizes[name] // 2} for name in names)
        tried = ((*_elements(problem, one, limit, signal), one) for one in halved)
        if not (
            found := next(((count, one) for count, runs, one in tried if runs and count < elements), None)
        ):
            break
        elements, sizes = found
    return constants.overrides(sizes)
