"""Sums over tokens that a model writes out, as in pooling or in attention of its own.

A sum keeps its bits only if the terms that a mask hides come last. So a masked `sum` has its terms put in
that order, and a softmax or a matrix product in which they do not come last is refused.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from bitforbit.backend import exact, masks, nodes, positions
from bitforbit.backend.nodes import LAYERS, PRODUCTS, example, name_of, shapes_of, tensors_of

ADDED = "bitforbit"  # A key of `meta`. These nodes are exact, so PyTorch runs them.

_WEIGHTS = frozenset(["softmax", "exp"])
_MIXING = PRODUCTS | _WEIGHTS | {nodes.ATTENTION, "layer_norm", "rms_norm", "cumsum"}
# Of the exact operations, these leave each element in its place.
_IN_ORDER = frozenset(
    "clone contiguous detach to type_as float double half bfloat16 where masked_fill tril triu".split()  # noqa: SIM905
)
_TRANSPOSES = frozenset(["transpose", "permute", "swapaxes", "movedim", "unsqueeze", "getattr", "mT", "t"])


class _Masking(NamedTuple):
    """Where a mask meets an operand of a sum."""

    mask: fx.Node
    hides: Callable[[torch.Tensor], torch.Tensor]
    rank: int  # of the masked tensor
    moves: tuple[fx.Node, ...]  # the transposes that follow

    def hidden(self, mask: torch.Tensor) -> torch.Tensor:
        """The hidden terms, in a shape that broadcasts to the operand's."""
        found = self.hides(mask)[(None,) * (self.rank - mask.ndim)]
        for move in self.moves:
            found = nodes.target_of(move)(found, *move.args[1:], **move.kwargs)
        return found


def protect(module: fx.GraphModule) -> None:
    """Add the steps that keep padding from changing a sum's bits in silence."""
    graph, is_broken = module.graph, module.compile_subgraph_reason.graph_break
    given = positions.from_the_caller(graph)
    known = _masks(graph, given)
    for node in [node for node in graph.nodes if node.op.startswith("call") and _is_float(node)]:
        name, axis = _plain(node), nodes.axis_given(node)
        if name in _WEIGHTS and _reaches_product(node, is_broken, known):
            _add(node, masks.check_written_out, node.all_input_nodes[0], axis if type(axis) is int else -1)
        elif name == "sum" and node.args:
            _order_terms(node, axis[0] if isinstance(axis, list | tuple) and len(axis) == 1 else axis, known)
        elif name in PRODUCTS - LAYERS:
            for operand, inner in _summed_axes(node, given):
                if found := list(_maskings(operand, known)):
                    _add(node, functools.partial(_check, found, inner), *(each.mask for each in found))


def _plain(node: fx.Node) -> str:
    return name_of(node).strip("_").removeprefix("::")


def _is_float(node: fx.Node) -> bool:
    return exact.has_floats(tensors_of(node))


def _add(before: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        added = before.graph.call_function(nodes.located(function, nodes.line_of(before)), args)
    added.meta[ADDED] = True
    return added


def _reaches_product(node: fx.Node, is_broken: bool, known: set[fx.Node]) -> bool:
    """Whether it may give attention's weights. Where the graph `is_broken`, the product may come later."""
    is_masked = any(_maskings(node.all_input_nodes[0], known))
    reached, waiting = {node}, [node]
    while waiting:
        each = waiting.pop()
        for user in each.users.keys() - reached:
            name = name_of(user)
            if name in PRODUCTS - LAYERS or (user.op == "output" and is_broken and example(node).ndim > 3):
                return True
            is_spread = name == "mul" and shapes_of(each) != shapes_of(user)
            if is_masked and is_spread and "sum" in map(name_of, user.users):  # as in pooling by attention
                return True
            is_elementwise = name not in LAYERS and shapes_of(each) == shapes_of(user)
            if is_elementwise or (name in exact.MOVES and tensors_of(user)):
                reached.add(user)
                waiting.append(user)
    return False


def _masks(graph: fx.Graph, given: set[fx.Node]) -> set[fx.Node]:
    """The tensors that may be masks: the caller's integers and truth values, and floats made of them."""
    found, of_floats = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        inputs = [each for each in node.all_input_nodes if tensors_of(each)]
        if _plain(node) in ("to", "type_as", "expand_as", "view_as"):  # The other tensor lends no values.
            inputs = inputs[:1]
        if of_floats.intersection(inputs) or (node.op == "placeholder" and _is_float(node)):
            of_floats.add(node)
        elif node in given and isinstance(example(node), torch.Tensor):
            is_scaled = _plain(node) in ("sub", "rsub", "mul") and found.issuperset(inputs)
            is_moved = _plain(node) in exact.MOVES and (_plain(node) == "where" or inputs[0] in found)
            if not _is_float(node) or is_scaled or is_moved:
                found.add(node)
    return found


def _maskings(operand: fx.Node, known: set[fx.Node]) -> Iterator[_Masking]:
    """Look back from an operand, through element-wise steps and transposes."""
    reached, waiting = {operand}, [(operand, tuple[fx.Node, ...]())]
    while waiting:
        node, moves = waiting.pop()
        name, inputs = _plain(node), node.all_input_nodes
        if name in _MIXING or not isinstance(example(node), torch.Tensor):
            continue
        for mask in inputs:
            if mask in known and (hides := _hiding(node, mask)):
                yield _Masking(mask, hides, example(node).ndim, moves)
        if name in _TRANSPOSES and len(inputs) == 1:
            moves = (node, *moves)
        elif name in exact.EXACT and name not in _IN_ORDER:
            continue
        else:
            inputs = [each for each in inputs if shapes_of(each) == shapes_of(node)]
        waiting += [(each, moves) for each in inputs if each not in reached and each not in known]
        reached.update(inputs)


def _hiding(node: fx.Node, mask: fx.Node) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Which values of a mask hide a term in this step, if it is one that masks."""
    name = _plain(node)
    if name in ("mul", "imul"):
        return torch.logical_not
    if name in ("add", "iadd") and _is_float(mask):
        return lambda values: values <= masks.HIDDEN
    if name == "masked_fill" and example(mask).dtype == torch.bool:
        return torch.Tensor.bool
    if name == "where" and len(node.args) == 3 and example(mask).dtype == torch.bool:
        first, second = node.args[::2] if node.op == "call_method" else node.args[1:]
        if _is_constant(first) != _is_constant(second):
            return torch.Tensor.bool if _is_constant(first) else torch.logical_not
    return None


def _is_constant(value: Any) -> bool:
    if not isinstance(value, fx.Node) or _plain(value) in ("zeros_like", "full_like"):
        return True
    return not any(x.ndim for x in tensors_of(value))


def _hidden(found: list[_Masking], values: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return functools.reduce(torch.logical_or, map(_Masking.hidden, found, values))


def _order_terms(node: fx.Node, axis: Any, known: set[fx.Node]) -> None:
    terms = node.args[0]
    if type(axis) is not int or not (found := list(_maskings(terms, known))):
        return

    def ordered(x: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
        hidden = _hidden(found, values)
        if not hidden.ndim or hidden.shape[axis] == 1:
            return x
        return x.take_along_dim(hidden.to(x.device, torch.uint8).argsort(dim=axis, stable=True), axis)

    added = _add(node, ordered, terms, *(each.mask for each in found))
    added.meta["example_value"] = example(terms)
    node.update_arg(0, added)


def _summed_axes(node: fx.Node, given: set[fx.Node]) -> Iterator[tuple[fx.Node, int]]:
    """Each operand of a product of stacks of the caller's matrices, with an axis that is summed over."""
    operands = [each for each in node.all_input_nodes if each in given]
    if name_of(node) != "einsum":
        operands = [each for each in node.args[-2:] if each in operands and example(each).ndim > 2]
        if len(operands) == 2:
            yield from zip(operands, (-1, -2), strict=True)
    elif len(operands) > 1 and isinstance(node.args[0], str):
        terms, _, kept = node.args[0].replace(" ", "").replace("...", ".").partition("->")
        listed = node.args[1] if isinstance(node.args[1], list | tuple) else node.args[1:]
        for operand, letters in zip(listed, terms.split(","), strict=True):
            for axis, letter in enumerate(letters):
                if letter not in kept + "." and terms.count(letter) > 1:
                    yield operand, axis - len(letters) if "." in letters[:axis] else axis


def _check(found: list[_Masking], axis: int, *values: torch.Tensor) -> None:
    masks.check_hidden_last(_hidden(found, values), axis)
