"""Nodes that a fused plan cannot inline. Each is a step of its own, whose operands lie in memory."""

from collections.abc import Sequence

from bitforbit.fuse.ir.graph import Buffer, Node
from bitforbit.fuse.plan import statements, values
from bitforbit.fuse.plan.statements import Product, Statement
from bitforbit.fuse.plan.values import Block, Value

KINDS = {
    "product": "it is a matrix product",
    "scan": "each element needs the one before",
    "scatter": "it is written through an index array",
}


def base_of(operand: Node, buffers: Sequence[Buffer]) -> Node:
    """Return the node that must lie in memory for the operand to be a strided view of it."""
    base = operand.operands[0] if operand.kind == "view" else operand
    if base.kind == "reshape" and (loaded := base.operands[0]).kind == "load":
        return loaded if buffers[loaded.value].layout.ghost().flags.c_contiguous else base
    is_stored = base.kind == "load" or base.kind in KINDS
    return base if is_stored or 2 * operand.size >= base.size else operand


def placed(node: Node, base: Node, buffer: int, buffers: Sequence[Buffer]) -> Value:
    """Say where a node lies, when its base is in this buffer."""
    if node is base:
        return values.load(Block(buffer), buffers[buffer].layout)
    source = placed(node.operands[0], base, buffer, buffers)
    if node.kind == "view":
        return values.viewed(source, node.value)
    reshaped = values.reshaped(source, base.shape, node.shape)
    assert reshaped is not None
    return reshaped


def steps(node: Node, result: Value, operands: list[Value]) -> list[Statement | Product]:
    if node.kind == "product":
        return [statements.product([result, *operands], [each.shape for each in (node, *node.operands)])]
    if node.kind == "scan":
        return [statements.scan(node.shape, result, operands[0], node.value.operation, node.value.axis)]
    base, value, *indices = operands
    target = values.gather(result, node.shape, indices)
    return [
        statements.statement(node.shape, result, base),
        statements.statement(node.operands[1].shape, target, value, "scatter", node.value),
    ]
