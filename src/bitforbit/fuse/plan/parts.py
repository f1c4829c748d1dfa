"""Rewrites a graph without complex numbers. A complex buffer gets a last axis of two parts."""

import dataclasses

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Buffer, Graph, Node
from bitforbit.fuse.ir.views import Axis, View


def as_real(whole: Graph) -> Graph:
    buffers = tuple(map(_with_parts, whole.buffers))
    return dataclasses.replace(
        whole, buffers=buffers, stages=tuple(_stage(stage, buffers) for stage in whole.stages)
    )


def _with_parts(buffer: Buffer) -> Buffer:
    dtype, shape, strides = buffer.layout
    if dtype.kind != "c":
        return buffer
    part = ops.part_type(dtype)
    return dataclasses.replace(buffer, layout=Layout(part, (*shape, 2), (*strides, part.itemsize)))


def _plane(shape: tuple[int, ...], part: int) -> View:
    return View.of(shape, [*View.whole(shape).axes, Axis(part)])


def _stage(stage: dict[int, Node], buffers: tuple[Buffer, ...]) -> dict[int, Node]:
    nodes = graph.in_order(stage.values())
    if not any(node.dtype.kind == "c" for node in nodes):
        return stage
    parts: dict[Node, list[Node]] = {}  # One for a real node, and two for a complex one.
    for node in nodes:
        parts[node] = _parts(node, [parts[operand] for operand in node.operands], buffers)
    outputs = {}
    for number, node in stage.items():
        outputs[number] = (
            graph.load(number, buffers[number].layout) if node.dtype.kind == "c" else parts[node][0]
        )
        for part, value in enumerate(parts[node] if node.dtype.kind == "c" else ()):
            outputs[number] = graph.update(outputs[number], _plane(node.shape, part), value)
    return outputs


def _parts(node: Node, operands: list[list[Node]], buffers: tuple[Buffer, ...]) -> list[Node]:
    dtype, is_complex = ops.part_type(node.dtype), node.dtype.kind == "c"
    if node.kind == "complex":
        return [part for (part,) in operands]
    if node.kind in ("real", "imag"):
        return [operands[0][node.kind == "imag"]]
    if is_complex and node.kind == "load":
        both = graph.load(node.value, buffers[node.value].layout)
        return [graph.view(both, _plane(node.shape, part)) for part in range(2)]
    if is_complex and node.kind == "constant":
        return [graph.constant(node.value.real, dtype), graph.constant(node.value.imag, dtype)]
    # What remains only moves or adds elements. An index is real, and serves both parts.
    chosen = (tuple(operand[part] for operand in operands) for part in ((0, -1) if is_complex else (0,)))
    return [Node(node.kind, node.shape, dtype, given, node.value, node.origin) for given in chosen]
