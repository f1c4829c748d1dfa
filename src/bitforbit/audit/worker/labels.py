"""Finds the label that a PyTorch loss ignores, by watching one call.

Trying a label instead would trip an assertion on a GPU wherever it is an index, and NumPy would wrap it.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from bitforbit.audit.data.frameworks import intercepting_torch
from bitforbit.audit.data.trees import parts_of

_REARRANGING = {
    "__get__", "__getitem__", "chunk", "clone", "contiguous", "cpu", "cuda", "detach", "flatten", "long",
    "narrow", "pad", "permute", "reshape", "roll", "split", "squeeze", "t", "to", "transpose", "unbind",
    "unsqueeze", "view",
}  # fmt: skip
_INSPECTING = {"__len__", "dim", "numel", "size", "__eq__", "__ne__", "eq", "ne", "ge", "gt", "le", "lt"}


def ignored_labels(call: Callable[[], Any], tensors: Mapping[int, Any]) -> dict[int, int]:
    """Return the `ignore_index` of each of `tensors` whose values go to a loss and nowhere else."""
    torch = sys.modules["torch"]
    origins = {id(tensor): (number, tensor) for number, tensor in tensors.items()}  # Held, so no id recurs.
    uses: dict[int, set[int | None]] = defaultdict(set)

    def intercept(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        result, name = function(*arguments, **options), getattr(function, "__name__", "")
        if name in _REARRANGING and arguments and (origin := origins.get(id(arguments[0]))):
            origins.update(
                {id(part): (origin[0], part) for _, part in parts_of(result) if torch.is_tensor(part)}
            )
            arguments = arguments[1:]
        for _, part in parts_of((arguments, options)):
            if id(part) in origins and name not in _INSPECTING:
                uses[origins[id(part)][0]].add(options.get("ignore_index"))
        return result

    eagerly = torch.compiler.set_stance if "torch._dynamo" in sys.modules else contextlib.nullcontext
    with eagerly("force_eager"), intercepting_torch(intercept):
        call()
    only = {number: labels.pop() for number, labels in uses.items() if len(labels) == 1}
    return {number: label for number, label in only.items() if label is not None}
