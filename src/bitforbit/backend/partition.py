"""Cuts Dynamo's graph into fused segments, attention, and exact steps that PyTorch takes.

Segments of the same form share their plans, so a model's layers are planned as one. What grows with a cache
is kept out of them, so that the next token finds the plans of the last.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from bitforbit.backend import copies, exact, lowering, positions, sums
from bitforbit.backend.attention import attention, known_blocks
from bitforbit.backend.nodes import (
    ATTENTION,
    MULTI_HEAD,
    PRODUCTS,
    axis_given,
    example,
    is_foreign,
    line_of,
    located,
    name_of,
    subscripts,
    target_of,
    tensors_of,
)
from bitforbit.backend.one_by_one import ATTENDING, KERNELS, one_by_one
from bitforbit.backend.segments import Segment, Site
from bitforbit.core.errors import Error

# Their parts are no work for one fused segment.
_ONE_BY_ONE = frozenset(
    [*KERNELS, *lowering.SOFTMAXES, "cross_entropy", "softmin", "pad", "scatter", "index_put"]
)
_IN_PLACE = frozenset(["setitem", "iand", "ior", "ixor", "iadd", "isub", "imul", "itruediv"])

_segments: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()


def partitioned(module: fx.GraphModule, gradients: bool) -> tuple[Callable[..., Any], bool]:
    """A function that does what the graph does, and whether the graph leaves `gradients` turned on.

    Call the function without gradients, and outside any dispatch mode.
    """
    for node in module.graph.nodes:
        if name_of(node) == "_set_grad_enabled":
            gradients = node.args[0]
        elif node.op.startswith("call"):
            _check(node, gradients)
    for node in list(module.graph.nodes):
        if name_of(node) == "_set_grad_enabled":
            module.graph.erase_node(node)
        elif name_of(node) == ATTENTION:
            _share_heads(node)
    builder = _Builder(module, positions.are_made_up(module.graph))
    sums.protect(module)
    return builder.finished(), gradients


def _check(node: fx.Node, gradients: bool) -> None:
    if gradients and any(x.grad_fn is not None for x in tensors_of(node)):
        raise Error(
            f"{name_of(node)} at {line_of(node)} needs gradients, and the back end bitforbit is for "
            "inference. Call the model under torch.no_grad() or torch.inference_mode()."
        )
    if name_of(node) == "_enter_autocast" and (len(node.args) < 3 or node.args[2]):
        raise Error(f"Autocast at {line_of(node)} chooses types by the device. Convert the model instead.")


def _share_heads(node: fx.Node) -> None:
    """Take keys and values from before `x[:, :, None].expand(...).reshape(...)` copies them for each head."""
    for position, repeated in list(enumerate(node.args))[1:3]:
        chain = [repeated]
        for name in "reshape", "expand", "getitem":
            if name_of(chain[-1]) == name and len(chain[-1].users) == 1:
                chain.append(chain[-1].args[0])
        if len(chain) == 4 and all(item is None or type(item) is slice for item in subscripts(chain[2])):
            (whole, spread, thin, source) = (list(map(str, example(each).shape)) for each in chain)
            if len(source) == 4 and thin == [*source[:2], "1", *source[2:]] and len(spread) == 5:
                kept = [source[0], *source[2:]]
                if [whole[0], *whole[2:]] == kept == [spread[0], *spread[3:]] and spread[1] == source[1]:
                    node.update_arg(position, chain[-1])
                    for each in chain[:-1]:
                        if not each.users:  # The keys may be the values too.
                            node.graph.erase_node(each)


def _is_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return any(exact.is_random(getattr(packet, overload)) for overload in overloads)


def _extends_cache(node: fx.Node, tensors: list[torch.Tensor]) -> bool:
    """Whether it joins keys or values on a CPU, which are (batch, heads, tokens, width)."""
    alike = all(x.is_cpu and x.dtype == tensors[0].dtype and x.element_size() in (2, 4, 8) for x in tensors)
    return (
        node.target is torch.cat
        and "out" not in node.kwargs
        and tensors[0].ndim == 4
        and axis_given(node) in (2, -2)
        and alike
    )


class _Builder:
    def __init__(self, module: fx.GraphModule, counts_padding: bool) -> None:
        self._module, self._graph, self._values = module, fx.Graph(), dict[fx.Node, fx.Node]()
        self._open: dict[fx.Node, None] = {}  # The segment so far; then its device, and its sizes' symbols.
        self._device: torch.device | None = None
        self._symbols: set[Any] = set()
        self._attention = functools.partial(attention, counts_padding=counts_padding)

    def finished(self) -> Callable[..., Any]:
        for node in self._module.graph.nodes:
            self._add(node)
        return fx.GraphModule(self._module, self._graph).forward

    def _add(self, node: fx.Node) -> None:
        name, tensors = name_of(node), tensors_of(node, *node.all_input_nodes)
        plain = name.strip("_")
        if node.op == "call_module":
            return self._singly(node, self._module.get_submodule(node.target))
        if node.op not in ("call_function", "call_method") or sums.ADDED in node.meta:
            return self._leave(node)
        if name == "getitem" and not isinstance(example(node.args[0]), torch.Tensor):
            return self._open.setdefault(node) if node.args[0] in self._open else self._leave(node, False)
        if name == ATTENTION:
            return self._call(node, self._attention)
        is_ours = str(node.target).startswith("bitforbit.")  # one of the softmax's operators
        if name == MULTI_HEAD:
            return self._singly(node, target_of(node), ATTENDING | {ATTENTION: self._attention})
        if plain in _ONE_BY_ONE and tensors:
            return self._singly(node, target_of(node))
        if not tensors:  # Arithmetic on sizes, or a change of PyTorch's state.
            return self._leave(node, any(each in self._open for each in node.all_input_nodes))
        if is_ours or not (exact.has_floats(tensors) or _is_random(name) or is_foreign(node)):
            return self._leave(node)
        symbols = set(free_symbols(tensors))
        results = tensors_of(node) or tensors
        device, is_exact = results[0].device, plain in exact.EXACT and plain != "embedding"
        fits = bool(self._open) and device == self._device and symbols <= self._symbols
        if is_exact and not (fits and self._can_move(node, tensors)):
            return self._call(node, copies.cat) if _extends_cache(node, tensors) else self._leave(node)
        if not fits or (plain in PRODUCTS and symbols < self._symbols):
            self._close()
        self._open[node], self._device = None, device
        self._symbols |= symbols
        return None

    def _singly(self, node: fx.Node, target: Callable[..., Any], kernels: dict = KERNELS) -> None:
        self._call(node, functools.partial(_one_by_one, target, kernels))

    def _can_move(self, node: fx.Node, tensors: list[torch.Tensor]) -> bool:
        name, others = name_of(node), node.all_input_nodes[1:]
        if any(x.device != self._device for x in tensors) or name.strip("_") not in exact.MOVES:
            return False
        if name == "getitem":
            items = subscripts(node)
            return not tensors_of(*others) and not any(
                isinstance(item, list | tuple | bool) for item in items
            )
        if name == "where":
            return len(node.args) + len(node.kwargs) > 1
        return name == "masked_fill_" or not name.endswith("_")

    def _leave(self, node: fx.Node, closes: bool = True) -> None:
        if closes:
            self._close()
        self._values[node] = copy = self._graph.node_copy(node, self._values.__getitem__)
        # Our results may lie otherwise in memory than PyTorch's, of which the view was possible.
        if node.target == "view" and not any(
            isinstance(x, torch.dtype) for x in tree_leaves((node.args, node.kwargs))
        ):
            copy.target, copy.args, copy.kwargs = "reshape", (*copy.args, *copy.kwargs.values()), {}
        self._forget_masks_after(node)

    def _call(self, node: fx.Node, function: Callable[..., Any]) -> None:
        self._close()
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        self._values[node] = self._graph.call_function(located(function, line_of(node)), args, kwargs)
        self._forget_masks_after(node)

    def _forget_masks_after(self, *nodes: fx.Node) -> None:
        calls = (node for node in nodes if node.op.startswith("call"))
        if any(
            name_of(node) in _IN_PLACE or name_of(node).endswith("_") or "out" in node.kwargs
            for node in calls
        ):
            self._graph.call_function(_forget_masks)

    def _close(self) -> None:
        nodes, self._open, self._symbols = self._open, {}, set()
        if not nodes:
            return
        inputs = [
            *dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes)
        ]
        outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
        places = {node: _Place(number) for number, node in enumerate([*inputs, *nodes])}
        steps = [
            (target_of(node), _type(example(node)), *fx.map_arg((node.args, node.kwargs), places.__getitem__))
            for node in nodes
        ]
        returned = [places[node] for node in outputs]
        if (segment := _segments.get(form := repr((steps, returned)))) is None:
            segment = Segment(functools.partial(_interpret, steps, [*map(line_of, nodes)], returned))
            _segments[form] = segment
        site = Site(segment, self._device, [*map(_is_fixed, inputs)])
        call = self._graph.call_function(_named(site), tuple(map(self._values.get, inputs)))
        for number, node in enumerate(outputs):
            self._values[node] = self._graph.call_function(operator.getitem, (call, number))
        self._forget_masks_after(*nodes)


class _Place(int):
    """The number of a value in a segment."""

    def __repr__(self) -> str:
        return f"%{int(self)}"


def _type(value: Any) -> torch.dtype | None:
    return value.dtype if isinstance(value, torch.Tensor) else None


def _interpret(steps: list[tuple], lines: list[str], returned: list[_Place], *arguments: Any) -> list[Any]:
    values = list(arguments)
    for (target, dtype, *given), line in zip(steps, lines, strict=True):
        args, kwargs = fx.node.map_aggregate(given, lambda x: values[x] if type(x) is _Place else x)
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise Error(f"{target} is not supported. Write it with plain operations. It is at {line}.")
        values.append(located(target, line)(*args, **kwargs))
        if dtype is not None and _type(values[-1]) != dtype:
            raise Error(
                f"PyTorch gives {dtype} at {line}, and this back end {_type(values[-1])}. Name the type "
                "there, or leave PyTorch's default type at float32."
            )
    return [values[place] for place in returned]


def _is_fixed(node: fx.Node) -> bool:
    """Whether it is a tensor whose whole layout Dynamo guards, as a weight is."""
    value = example(node)
    return node.op == "placeholder" and isinstance(value, torch.Tensor) and not free_symbols(value)


def _named(site: Site) -> Callable[..., Any]:
    """A graph calls only functions."""

    def fused(*arguments: Any) -> Any:
        return site(*arguments)

    return fused


def _forget_masks() -> None:
    known_blocks.get().clear()


def _one_by_one(target: Callable[..., Any], kernels: dict, /, *args: Any, **kwargs: Any) -> Any:
    with one_by_one(kernels):
        return target(*args, **kwargs)
