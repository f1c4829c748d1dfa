"""Finds the label that a PyTorch loss ignores, by watching one call.

Trying a label instead would trip an assertion on a GPU wherever it is an index, and NumPy would wrap it.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from bitforbit.audit.data.trees import map_leaves

_REARRANGING = {
    "__get__", "__getitem__", "chunk", "clone", "contiguous", "cpu", "cuda", "detach", "flatten", "long",
    "narrow", "pad", "permute", "reshape", "roll", "split", "squeeze", "t", "to", "transpose", "unbind",
    "unsqueeze", "view",
}  # fmt: skip
_INSPECTING = {"__len__", "dim", "numel", "size", "__eq__", "__ne__", "eq", "ne", "ge", "gt", "le", "lt"}


def _parts(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, lambda _, part: found.append(part))
    return found


def ignored_labels(call: Callable[[], Any], tensors: Mapping[int, Any]) -> dict[int, int]:
    """Return the `ignore_index` of each of `tensors` whose values go to a loss and nowhere else."""
    torch = sys.modules["torch"]
    origins = {id(tensor): (number, tensor) for number, tensor in tensors.items()}  # Held, so no id recurs.
    uses: dict[int, set[int | None]] = defaultdict(set)

    def intercept(_: Any, function: Any, __: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, getattr(function, "__name__", "")
        result = function(*arguments, **options)
        if name in _REARRANGING and arguments and (origin := origins.get(id(arguments[0]))):
            origins.update({id(part): (origin[0], part) for part in _parts(result) if torch.is_tensor(part)})
            arguments = arguments[1:]
        for part in _parts((arguments, options)):
            if id(part) in origins and name not in _INSPECTING:
                uses[origins[id(part)][0]].add(options.get("ignore_index"))
        return result

    compiles = "torch._dynamo" in sys.modules
    with (
        torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext(),
        type("Watching", (torch.overrides.TorchFunctionMode,), {"__torch_function__": intercept})(),
    ):
        call()
    only = {number: labels.pop() for number, labels in uses.items() if len(labels) == 1}
    return {number: label for number, label in only.items() if label is not None}
