"""The arguments of a language model, by the names that transformers gives them."""

import functools
import inspect
import re
from typing import Any

import torch
from torch import fx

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


def counts_padding(graph: fx.Graph) -> bool:
    """Whether a model makes up its `position_ids` from sizes alone, in whatever wrapper it is called.

    Dynamo names a node after the variable that holds it.
    """
    given: set[fx.Node] = set()  # The tensors whose values come from the caller's.
    for node in graph.nodes:
        is_argument = node.op == "placeholder" and not re.search("_buffers_|past_key_values", node.name)
        is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
        if is_tensor and (is_argument or given.intersection(node.all_input_nodes)):
            given.add(node)
    positions = [node for node in graph.nodes if re.fullmatch(r"(l_.*)?position_ids_?\d*", node.name)]
    return bool(positions) and given.isdisjoint(positions)
