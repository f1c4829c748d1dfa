"""The reference interpreter: each node in turn, as a whole NumPy array, with no planner or compiler."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitforbit.core import lanes, pool
from bitforbit.core.matmul.reference import matmul
from bitforbit.fuse.ir import ops, reductions
from bitforbit.fuse.ir.graph import Fold, Graph, Node, in_order
from bitforbit.fuse.ir.views import View


def run(graph: Graph, arrays: dict[int, np.ndarray], scalars: Sequence[Any]) -> None:
    """Run a graph in place. `arrays` holds each argument and result, by its buffer's number."""
    memory = {number: buffer.table for number, buffer in enumerate(graph.buffers)} | arrays
    numbers = dict(enumerate(scalars))
    for stage in graph.stages:
        for number, value in zip(stage, evaluate(list(stage.values()), memory, numbers), strict=True):
            if number in arrays:
                arrays[number][...] = value
            else:
                memory[number] = value


def evaluate(roots: list[Node], memory: dict[int, Any], scalars: dict[int, Any]) -> list[np.ndarray]:
    nodes, values = in_order(roots), dict[Node, Any]()
    uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
    with pool.default_float_mode(), np.errstate(all="ignore"):
        for node in nodes:
            values[node] = _value(node, [values[operand] for operand in node.operands], memory, scalars)
            for operand in node.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
    return [np.array(values[root]) for root in roots]


def _value(node: Node, operands: list[np.ndarray], memory: dict[int, Any], scalars: dict[int, Any]) -> Any:
    match node.kind:
        case "load":
            return memory[node.value]
        case "scalar":
            return np.asarray(scalars[node.value], node.dtype)
        case "constant":
            return np.asarray(node.value)
        case "iota":
            return np.arange(node.size, dtype=node.dtype)
        case "apply":
            return _apply(node.value, node.dtype, operands)
        case "view":
            return np.broadcast_to(operands[0][_indices(node.value)], node.shape)
        case "reshape":
            return operands[0].reshape(node.shape)
        case "update":
            changed = np.array(operands[0])
            key = tuple(np.broadcast_to(index, node.value.shape) for index in _indices(node.value))
            changed[key] = operands[1]
            return changed
        case "real" | "imag":
            return getattr(operands[0], node.kind)
        case "complex":
            return np.stack(operands, -1).copy().view(node.dtype)[..., 0]
        case "gather":
            return operands[0][_clamped(operands[1:], operands[0].shape)]
        case "scatter":
            return _scatter(node, operands[0], operands[1], _clamped(operands[2:], node.shape))
        case "scan":
            return _scan(node, np.moveaxis(operands[0], node.value.axis, 0))
        case "product":
            return matmul(*operands)
    return _fold(node, node.value, operands[0])


def _clamped(indices: list[np.ndarray], shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    pairs = zip(indices, shape, strict=True)
    return tuple(np.where((index < 0) | (index >= size), size - 1, index) for index, size in pairs)


def _scatter(node: Node, base: np.ndarray, values: np.ndarray, key: tuple[np.ndarray, ...]) -> np.ndarray:
    """Each round takes the first value that still waits for each element."""
    changed, targets, values = base.flatten(), np.ravel(np.ravel_multi_index(key, base.shape)), values.ravel()
    while targets.size:
        at, first = np.unique(targets, return_index=True)
        new = values[first]
        changed[at] = _combined(node.value, changed[at], new) if node.value else new
        targets, values = np.delete(targets, first), np.delete(values, first)
    return changed.reshape(base.shape)


def _scan(node: Node, source: np.ndarray) -> np.ndarray:
    totals = list(itertools.accumulate(source, functools.partial(_combined, node.value.operation)))
    return np.stack(totals, node.value.axis)


def _combined(name: str, total: np.ndarray, value: np.ndarray) -> np.ndarray:
    if total.dtype != value.dtype:
        return _apply("cast", total.dtype, [_combined(name, _apply("cast", value.dtype, [total]), value)])
    return (
        getattr(np, name)(total, value)
        if name in ("add", "subtract")
        else _apply(name, total.dtype, [total, value])
    )


def _indices(view: View) -> tuple[Any, ...]:
    grid = np.indices(view.shape, sparse=True)
    return tuple(start if along is None else start + step * grid[along] for start, step, along in view.axes)


def _apply(name: str, dtype: np.dtype, operands: list[np.ndarray]) -> np.ndarray:
    types = {f"x{i}": ops.lane_type(array.dtype) for i, array in enumerate(operands)}
    program = lanes.trace(lambda **given: ops.evaluate(name, dtype, list(given.values())), **types)
    (result,) = lanes.to_numpy(program)(*(np.atleast_1d(operand) for operand in operands))
    return np.broadcast_to(result, np.atleast_1d(operands[0]).shape).astype(dtype).reshape(operands[0].shape)


def _fold(node: Node, fold: Fold, source: np.ndarray) -> np.ndarray:
    total = np.full(node.shape, reductions.identity(fold.operation, node.dtype), node.dtype)
    run, lane = np.indices(node.shape[fold.axis : fold.axis + 2])
    for trip in range(fold.trips):
        position = (run * fold.trips + trip) * fold.lanes + lane
        inside = (position < source.shape[fold.axis]).reshape(
            run.shape + (1,) * (source.ndim - fold.axis - 1)
        )
        combined = _apply(fold.operation, node.dtype, [total, source.take(position, fold.axis, mode="clip")])
        total = np.where(inside, combined, total)
    return total
