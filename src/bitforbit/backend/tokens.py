"""The arguments of a language model, by the names that transformers gives them."""

import functools
import inspect
from typing import Any

import torch

from bitforbit.backend.masks import MOVED_POSITIONS
from bitforbit.core.errors import Error

_TOKENS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")


@functools.cache
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def prepared(function: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Check a call of a module, and give its tokens one layout, since Dynamo traces anew for each."""
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, torch.nn.Module) or "input_ids" not in (
        names := _parameters(type(owner).forward)
    ):
        return args, kwargs
    given = dict(zip(names, args, strict=False)) | kwargs
    if "position_ids" in names and given.get("position_ids") is None:
        _check_no_gaps(given.get("attention_mask"))
    args = (*map(_dense, names, args), *args[len(names) :])
    return args, {name: _dense(name, value) for name, value in kwargs.items()}


def _dense(name: str, value: Any) -> Any:
    is_tokens = name in _TOKENS and type(value) is torch.Tensor and value.ndim == 2
    return value.clone(memory_format=torch.contiguous_format) if is_tokens else value


def _check_no_gaps(mask: Any) -> None:
    """Without `position_ids`, the model counts the padding among a token's positions."""
    if (
        isinstance(mask, torch.Tensor)
        and mask.ndim == 2
        and (mask[:, 1:].bool() & ~mask[:, :-1].bool()).any()
    ):
        raise Error(MOVED_POSITIONS)
