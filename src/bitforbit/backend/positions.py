"""Finds in a graph whether a model makes up its tokens' positions, which padding in front would move."""

import re

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from bitforbit.backend import exact
from bitforbit.backend.nodes import ATTENTION, MULTI_HEAD, example, name_of, tensors_of

# Dynamo names an input after the way to it, and any other node after the variable that holds it.
_OWN_INPUT = re.compile("_(buffers|parameters|modules)_|past_key_values")
_POSITION_IDS = re.compile(r"(l_.*)?position_ids_?\d*")


def from_the_caller(graph: fx.Graph) -> set[fx.Node]:
    """The tensors whose values depend on those that the model was called with."""
    given: set[fx.Node] = set()
    for node in graph.nodes:
        is_argument = node.op == "placeholder" and not _is_own(node)
        if tensors_of(node) and (is_argument or given.intersection(node.all_input_nodes)):
            given.add(node)
    return given


def _is_own(node: fx.Node) -> bool:
    return bool(_OWN_INPUT.search(node.name)) or "_dynamo_static_input_type" in node.meta.get(
        "tensor_dict", {}
    )


def are_made_up(graph: fx.Graph) -> bool:
    """Whether positions come from sizes alone, in whatever wrapper the model is called."""
    given = from_the_caller(graph)
    named = [node for node in graph.nodes if _POSITION_IDS.fullmatch(node.name)]
    return given.isdisjoint(named) if named else _counts_reach_keys(graph, given)


def _counts_reach_keys(graph: fx.Graph, given: set[fx.Node]) -> bool:
    """A count may also index a cache or make a mask, such as T5's bias. Neither moves a token."""
    counted: set[fx.Node] = set()
    for node in graph.nodes:
        inputs = counted.intersection(node.all_input_nodes)
        if name_of(node) in (ATTENTION, MULTI_HEAD):
            if (node.args[1] if len(node.args) > 1 else node.kwargs["key"]) in counted:
                return True
        elif node in given:
            if exact.has_floats(tensors_of(node)) and exact.has_floats(tensors_of(*inputs)):
                counted.add(node)
        elif any(x.dtype != torch.bool for x in tensors_of(node)) and (inputs or _is_count(node)):
            counted.add(node)
    return False


def _is_count(node: fx.Node) -> bool:
    """A range, or a part of a table, whose ends follow a size of the call."""
    sizes = [each for each in map(example, node.all_input_nodes) if isinstance(each, torch.SymInt)]
    is_part = name_of(node) in ("getitem", "narrow") and "token_type" not in node.all_input_nodes[0].name
    return (is_part or name_of(node) == "arange") and bool(free_symbols(sizes))
