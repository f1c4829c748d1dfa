"""How far rounding alone may move a graph's results from eager's.

No fixed tolerance can tell: 1 + tanh(x) loses every digit, and a comparison turns one ULP into a whole step.
So eager runs again with each value perturbed by a few ULP, and each element may move a few times as far as
it was seen to move then.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from bitforbit.fuse.torchscript.load import leaves

_ULPS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 4, torch.float64: 4}
_HALVES = torch.float16, torch.bfloat16
_NOISE = 1 << 16  # How many places the noise can start from.

# Operations that round once or not at all, and so have one right answer.
_EXACT = frozenset(
    """add sub rsub mul div neg abs reciprocal square sign floor ceil trunc round relu relu6 hardtanh
    leaky_relu threshold clamp clamp_min clamp_max min max minimum maximum amin amax any all where masked_fill
    index_put eq ne lt le gt ge isnan isinf isfinite __and__ __or__ __xor__ bitwise_and bitwise_or bitwise_xor
    bitwise_not logical_and logical_or logical_xor logical_not to type_as _autocast_to_full_precision
    _autocast_to_reduced_precision reshape flatten contiguous clone copy fill dropout cat stack flip roll
    zeros ones full zeros_like ones_like full_like""".split()  # noqa: SIM905
)


def _name(node: fx.Node) -> str:
    name = node.target._schema.name.partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def _is_view(node: fx.Node) -> bool:
    schema = node.target._schema
    return schema.returns[0].alias_info is not None and not schema.is_mutable


def causes(module: fx.GraphModule, device: str) -> list[str]:
    """Why eager's bits need not be ours. With no cause, they must be."""
    reasons, functions = {}, {}
    for node in module.graph.nodes:
        if "operands" not in node.meta or _is_view(node):
            continue
        name, operands = _name(node), node.meta["operands"]
        single = [not isinstance(value, fx.Node) or value.meta["size"] == 1 for value in operands[:2]]
        if name == "div" and device != "cpu" and not isinstance(operands[1], fx.Node):
            reasons["eager on CUDA divides by a number through its reciprocal"] = True
        if name in ("add", "sub", "rsub", "mul", "div") and node.meta["dtype"] in _HALVES and any(single):
            reasons["eager rounds a number to a half type on one device and not on the other"] = True
        scaled = name in ("add", "sub", "rsub") and operands[2] != 1
        squared = name == "pow" and operands[1] == 2
        if scaled or not (name in _EXACT or squared) or (name == "div" and len(operands) > 2):
            functions[f"{name} with alpha" if scaled else name] = True
    return [*([f"eager has its own rounding of {', '.join(functions)}"] if functions else []), *reasons]


def perturbed(module: fx.GraphModule, tensors: Sequence[torch.Tensor], seed: int) -> Iterator[list[Any]]:
    """The results and then the inputs, after each of an endless series of runs."""
    interpreter = _Perturber(module, seed)
    while True:
        copies = [value.clone() for value in tensors]
        yield [*leaves(interpreter.run(*copies)), *copies]


class _Perturber(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, seed: int) -> None:
        super().__init__(module)
        self._generator = torch.Generator().manual_seed(seed)
        self._noise = torch.empty(0)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "placeholder" or ("operands" in node.meta and not _is_view(node)):
            for tensor in leaves(result):
                if torch.is_tensor(tensor) and tensor.dtype in _ULPS:
                    self._perturb(node, tensor)
        return result

    def _perturb(self, node: fx.Node, result: torch.Tensor) -> None:
        size, kind = result.abs(), torch.finfo(result.dtype)
        if node.op != "placeholder" and _name(node) == "gelu":  # 1 + erf(x) cancels inside it.
            size = size + self.env[node.args[0]].abs()
        size = size.nan_to_num(0, 0).clamp_min(kind.tiny) * (size != 0)
        step = _ULPS[result.dtype] * kind.eps * self._draw(result)
        # In place, so that views see it. An operand that was handed back is perturbed already.
        if node.op == "placeholder" or node.target._schema.is_mutable or result is not self._first(node):
            result.addcmul_(size, step)

    def _first(self, node: fx.Node) -> Any:
        return self.env[node.all_input_nodes[0]] if node.all_input_nodes else None

    def _draw(self, like: torch.Tensor) -> torch.Tensor:
        count = math.prod(like.shape)
        if len(self._noise) < count + _NOISE:  # Drawing afresh would take longer than the graph.
            self._noise = (2 * torch.rand(count + _NOISE, generator=self._generator) - 1).to(like.device)
        start = int(torch.randint(_NOISE, (), generator=self._generator))
        return self._noise[start : start + count].view(like.shape).to(like.dtype)
