"""A graph as PyTorch's own operations, in the two forms that its fusers take.

Nothing here uses our lowering, and nothing from the text reaches PyTorch's parser. Numbers become constants,
which can only help a baseline.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from bitforbit.core.arrays import TORCH
from bitforbit.fuse.torchscript.interpreter import walk
from bitforbit.fuse.torchscript.load import leaves, map_leaves
from bitforbit.fuse.torchscript.nodes import DTYPE_NUMBERED, ParsedGraph

_MADE_ON_THE_HOST = ("prim::NumToTensor", "aten::tensor", "aten::as_tensor")
_FORMATS = torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d
_KINDS: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "NumberType": int | float,
    "FloatType": int | float,
    "IntType": int,
    "SymIntType": int,
    "BoolType": bool,
    "StringType": str,
    "DeviceObjType": str,
}


class Replica(NamedTuple):
    """`module` takes the graph's tensors and then `constants`, and returns a tuple of its tensors."""

    module: fx.GraphModule
    constants: list[torch.Tensor]


def replicate(parsed: ParsedGraph, arguments: Sequence[Any], device: str) -> Replica:
    """Runs the graph once in eager PyTorch, and records the operations on tensors."""
    recorder = _Recorder(device)
    inputs = map_leaves(lambda item: recorder.add_input(item) if torch.is_tensor(item) else item, arguments)
    results = leaves(walk(parsed, inputs, recorder.call))
    recorder.graph.output(tuple(item for item in results if isinstance(item, fx.Node)))
    module = fx.GraphModule(torch.nn.Module(), recorder.graph)
    module.graph.eliminate_dead_code()  # Tracing leaves arithmetic on sizes behind.
    module.recompile()
    return Replica(module, recorder.constants)


class _Recorder:
    def __init__(self, device: str) -> None:
        self.graph, self._device = fx.Graph(), device
        self.constants: list[torch.Tensor] = []
        self._tensors: dict[fx.Node, Any] = {}
        self._inputs: list[fx.Node] = []

    def add_input(self, tensor: torch.Tensor) -> fx.Node:
        node = self.graph.placeholder(f"x{len(self._inputs)}")
        if self._inputs:
            self._inputs[-1].append(node)
        self._inputs.append(node)
        return self._recorded(node, tensor)

    def _recorded(self, node: fx.Node, tensor: torch.Tensor) -> fx.Node:
        self._tensors[node] = tensor
        node.meta.update(dtype=tensor.dtype, size=tensor.numel())
        return node

    def _constant(self, tensor: torch.Tensor) -> fx.Node:
        self.constants.append(tensor.to(self._device, copy=True))
        return self.add_input(tensor.to(self._device))

    def _values(self, operands: Any) -> Any:
        return fx.node.map_arg(operands, self._tensors.__getitem__)

    def call(self, name: str, operands: list[Any]) -> Any:
        if name == "prim::Constant":
            return self._constant(TORCH.upload(np.asarray(operands[0]), "cpu"))
        if name == "prim::device":
            return self._device
        overload = _overload(name, self._values(operands))
        parameters = overload._schema.arguments
        given = [self._adapted(*pair) for pair in zip(operands, parameters, strict=False)]
        args = tuple(value for value, p in zip(given, parameters, strict=False) if not p.kwarg_only)
        kwargs = {p.name: value for value, p in zip(given, parameters, strict=False) if p.kwarg_only}
        result = overload(*self._values(args), **self._values(kwargs))
        if not any(map(torch.is_tensor, leaves(result))):
            return result
        if name in _MADE_ON_THE_HOST:
            return self._constant(result)
        node = self.graph.call_function(overload, args, kwargs)
        # TorchScript wants every operand, in order, and numbers for element types.
        pairs = zip(operands, given, strict=True)
        explicit = [new if isinstance(new, torch.device) else old for old, new in pairs]
        node.meta["operands"] = explicit + [parameter.default_value for parameter in parameters[len(given) :]]
        if torch.is_tensor(result):
            return self._recorded(node, result)
        node.meta["count"] = len(result)
        items = (self.graph.call_function(operator.getitem, (node, i)) for i in range(len(result)))
        return list(map(self._recorded, items, result))

    def _adapted(self, value: Any, parameter: Any) -> Any:
        kind = str(parameter.real_type)
        if "Device" in kind:
            return torch.device(self._device)
        if value is not None and "ScalarType" in kind:
            return getattr(torch, DTYPE_NUMBERED[value].name)
        if value is not None and "MemoryFormat" in kind:
            return _FORMATS[value]
        return torch.strided if value is not None and "Layout" in kind else value


def _overload(name: str, operands: Sequence[Any]) -> Any:
    """The first overload that fits, with as few defaults as possible."""
    space, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, space), short)
    overloads = (getattr(packet, form) for form in packet.overloads())
    for overload in sorted(overloads, key=lambda overload: len(overload._schema.arguments)):
        parameters = overload._schema.arguments
        enough = all(parameter.has_default_value() for parameter in parameters[len(operands) :])
        pairs = zip(operands, parameters, strict=False)
        fits = all(_fits(value, parameter.type) and not parameter.is_out for value, parameter in pairs)
        if enough and fits and len(operands) <= len(parameters):
            return overload
    raise TypeError(f"no form of {name} takes these operands")


def _fits(value: Any, kind: Any) -> bool:
    if kind.kind() == "OptionalType":
        return value is None or _fits(value, kind.getElementType())
    if kind.kind() == "ListType":
        return isinstance(value, list) and all(_fits(item, kind.getElementType()) for item in value)
    return isinstance(value, _KINDS.get(kind.kind(), ()))


def scripted(module: fx.GraphModule) -> Any:
    """A new TorchScript function, which has not been optimised for any fuser yet."""
    graph = torch._C.Graph()
    values: dict[fx.Node, Any] = {}

    def insert(name: str, inputs: list[Any], kinds: list[Any]) -> list[Any]:
        node = graph.insertNode(graph.create(name, inputs, len(kinds)))
        return [item.setType(kind) for item, kind in zip(node.outputs(), kinds, strict=True)]

    def value(operand: Any) -> Any:
        if isinstance(operand, fx.Node):
            return values[operand]
        if isinstance(operand, list) and (not operand or isinstance(operand[0], fx.Node)):
            kind = tensors if operand else torch._C.ListType.ofInts()
            return insert("prim::ListConstruct", [values[item] for item in operand], [kind])[0]
        return graph.insertConstant(list(operand) if isinstance(operand, list) else operand)

    tensor, tensors = torch._C.TensorType.get(), torch._C.ListType.ofTensors()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            values[node] = graph.addInput().setType(tensor)
        elif node.op == "output":
            results = [values[item] for item in node.args[0]]
            kind = torch._C.TupleType([tensor] * len(results))
            graph.registerOutput(insert("prim::TupleConstruct", results, [kind])[0])
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        else:
            count, operands = node.meta.get("count"), [value(item) for item in node.meta["operands"]]
            if len(node.target._schema.returns) > 1:
                values[node] = insert(node.target._schema.name, operands, [tensor] * node.meta["count"])
                continue
            (output,) = insert(node.target._schema.name, operands, [tensor if count is None else tensors])
            values[node] = output if count is None else insert("prim::ListUnpack", [output], [tensor] * count)
    return torch._C._create_function_from_graph("group", graph)
