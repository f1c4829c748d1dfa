"""One trace: a graph, and the function that repeats the call."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from bitforbit.core.arrays import NUMPY
from bitforbit.core.errors import Error
from bitforbit.fuse.ir.graph import Graph, in_order
from bitforbit.fuse.tracer import context
from bitforbit.fuse.tracer.context import Input, TraceState
from bitforbit.fuse.tracer.guard_code import listed
from bitforbit.fuse.tracer.guards import GuardBuilder
from bitforbit.fuse.tracer.returned import Returned


@dataclass(frozen=True)
class Trace:
    graph: Graph
    inputs: list[Input]
    results: list[int]  # Buffers.
    pinned: list[str]
    # `call(args, kwargs, run)`, where `run(arrays, scalars)` returns the results and their library.
    # `run` must check the layouts of NumPy's arrays, and that those to be written can be.
    call: Callable[..., Any]


def trace(function: Callable[..., Any], args: tuple, kwargs: dict, layouts: bool = False) -> Trace:
    """Trace a function of our own, such as a TorchScript graph, which reads nothing but its arguments."""
    state = TraceState()
    token = context.active.set(state)
    try:
        builder = GuardBuilder(state, layouts)
        args, kwargs = builder.arguments(args, kwargs, labels(function, len(args)))
        returned = function(*args, **kwargs)
        if state.error:
            raise state.error
        return finished(builder, Returned(state, builder.names), returned, [])
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Error(f"{type(error).__name__}: {error}") from error
    finally:
        context.active.reset(token)


def finished(
    builder: GuardBuilder,
    outputs: Returned,
    returned: Any,
    stores: list[tuple[str, Any]],
    optional: Collection[int] = (),
) -> Trace:
    """End a trace. Each store is a line of the guard function, with `{}` for a value, and that value.

    The kernels get the arguments with `optional` buffers only if they use them.
    """
    state = builder.state
    value, *values = outputs.expressions([returned, *(stored for _, stored in stores)])
    outputs.lines += [line.format(new) for (line, _), new in zip(stores, values, strict=True)]
    builder.require_layouts()
    graph = state.finished(outputs.results)
    graph = _without_unused(state, graph, optional) if optional else graph
    call = state.guard.function(
        f"{listed(arg.name for arg in state.inputs)}, {listed(state.scalars)}",
        ["made, library = results", *outputs.lines, f"return {value}"],
    )
    return Trace(graph, state.inputs, list(outputs.results), list(state.pinned), call)


def _without_unused(state: TraceState, graph: Graph, optional: Collection[int]) -> Graph:
    roots = [*(node for stage in graph.stages for node in stage.values()), *(ok for ok, _ in state.checks)]
    used = {node.value for node in in_order(roots) if node.kind == "load"}
    used |= {arg.storage.buffer for arg in state.inputs if arg.written or arg.storage.buffer != arg.buffer}
    unused = [arg for arg in state.inputs if arg.buffer in optional and arg.storage.buffer not in used]
    for arg in unused:
        state.inputs.remove(arg)
        if arg.library is NUMPY:  # The runner would have checked it.
            layout = state.guard.bind(tuple(graph.buffers[arg.buffer].layout))
            state.guard.require(f"({arg.name}.dtype, {arg.name}.shape, {arg.name}.strides) == {layout}")
    gone = {arg.buffer for arg in unused}
    return replace(graph, overlaps=frozenset(pair for pair in graph.overlaps if gone.isdisjoint(pair)))


def labels(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [names[i] if i < len(names) else f"argument {i}" for i in range(count)]
