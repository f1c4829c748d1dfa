"""What a node of Dynamo's graph calls, and what it gives."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from bitforbit.core.errors import Error

LAYERS = frozenset(["linear", "addmm"])
PRODUCTS = LAYERS | {"matmul", "bmm", "baddbmm", "einsum"}
ATTENTION, MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"
_OWN_MODULES = frozenset(["torch", "builtins", "operator", "_operator", "math"])


def name_of(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return ("::" if is_foreign(node) else "") + name.partition(".")[0]


def is_foreign(node: fx.Node) -> bool:
    """Whether it calls code that the graph does not show, of which its name tells nothing."""
    if node.op != "call_function":
        return node.op == "call_module"
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return not str(node.target).startswith(("aten.", "profiler."))
    return (getattr(node.target, "__module__", None) or "torch").partition(".")[0] not in _OWN_MODULES


def target_of(node: fx.Node) -> Callable[..., Any]:
    return getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target


def axis_given(node: fx.Node) -> Any:
    """The `dim` of a call such as `sum`, `softmax` or `cat`."""
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis"))


def subscripts(node: fx.Node) -> tuple:
    """Those of a `getitem`."""
    return node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(*nodes: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves([*map(example, nodes)]) if isinstance(leaf, torch.Tensor)]


def shapes_of(node: fx.Node) -> list[str]:
    """As text, since comparing symbols would make Dynamo guard on the answer."""
    return [str(x.shape) for x in tensors_of(node)]


def line_of(node: fx.Node) -> str:
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return "{}, line {}".format(*lines[-1]) if lines else "an unknown line"


def located(function: Callable[..., Any], line: str) -> Callable[..., Any]:
    """The function, with the line of the user's code added to its errors."""

    def at_line(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Error as error:
            raise Error(f"{error} It is at {line}.") from None

    return at_line
