"""Converts NumPy's operands to traced arrays, and gives results the layout that NumPy would."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import Shape
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import check_type, current, fail, require
from bitforbit.fuse.tracer.scalar import Scalar, is_number, node_of, plain

_FEW_NODES = 32  # The reference computes a constant of this many at once.


class UnfusedError(Exception):
    """This form of a function cannot be traced. The message says which, and follows the function's name."""


def as_array(value: Any) -> Traced:
    if type(value) is Traced:
        return value
    if is_number(value):
        return Traced.of(node_of(value, np.asarray(plain(value)).dtype))
    if type(value) in (list, tuple) and holds(value, (Traced, Scalar)):
        return np.stack([as_array(item) for item in value])  # type: ignore[return-value]
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray:
        fail(f"A {type(value).__name__} has arithmetic of its own. Pass a plain array.")
    array = np.asarray(value)
    return Traced.of(current().table(array), _result_strides(array.dtype, array.shape, [array]))


def as_mask(value: Any) -> Traced:
    """Convert a `where` argument. A list may hold any numbers, but an array must be of bool."""
    mask = as_array(value)
    if mask.dtype != ops.BOOL and type(value) is Traced:
        raise TypeError(f"Cannot cast array data from {mask.dtype} to bool according to the rule 'safe'")
    return mask.astype(ops.BOOL, copy=False)


def dimensions(value: Any) -> Shape:
    """`np.shape`, which would ask the arrays in a list for their values."""
    return as_array(value).shape if holds(value, (Traced,)) else np.shape(value)


def rank_of(value: Any) -> int:
    return len(dimensions(value))


def real_only(value: Any) -> Traced:
    if (array := as_array(value)).dtype.kind == "c":
        raise UnfusedError("of complex numbers")
    return array


def insist(ok: Any, error: Exception) -> None:
    """Have an error raised, before anything changes, unless all of a traced array is true."""
    nodes, buffers = graph.in_order([ok.node]), current().buffers
    varies = (
        node.kind == "scalar" or (node.kind == "load" and buffers[node.value].table is None) for node in nodes
    )
    if len(nodes) > _FEW_NODES or any(varies):
        require(ok.all().node, error)
    elif not ok.values().all():
        raise error


def holds(value: Any, kinds: tuple[type, ...]) -> bool:
    if type(value) in (list, tuple, dict):
        return any(holds(item, kinds) for item in (value.values() if type(value) is dict else value))
    return type(value) in kinds


def as_operand(value: Any) -> Any:
    """Convert to a traced array, unless it is a number: a Python number takes the other operand's type."""
    return value if is_number(value) else as_array(value)


def type_of(operand: Any) -> Any:
    """A dtype; or `int`, `float` or `complex` for a Python number."""
    value = plain(operand)
    if type(value) is Traced or isinstance(value, np.generic):
        return value.dtype
    return (
        np.dtype(bool)
        if isinstance(value, bool)
        else next(k for k in (int, float, complex) if isinstance(value, k))
    )


def common_type(*operands: Any) -> np.dtype:
    kinds = map(type_of, operands)
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds))


def typed(operand: Any, dtype: np.dtype) -> Node:
    if dtype.kind not in "biufc" and dtype not in ops.DTYPES:  # Records, text and dates are left to NumPy.
        raise UnfusedError(f"with the type {dtype}")
    check_type(dtype, "The result")
    return graph.cast(operand.node, dtype) if type(operand) is Traced else node_of(operand, dtype)


def fit_to(node: Node, shape: Shape) -> Node:
    """Broadcast a value that is to be assigned to an array of this shape."""
    extra = len(node.shape) - len(shape)
    if extra > 0 and set(node.shape[:extra]) == {1}:
        node = graph.reshape(node, node.shape[extra:])
    pairs = zip(node.shape[::-1], shape[::-1], strict=False)
    if len(node.shape) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"could not broadcast input array from shape {node.shape} into shape {shape}")
    return graph.broadcast(node, shape)


def shape_of(given: Any) -> Shape:
    many = type(given) in (tuple, list) or getattr(given, "ndim", 0) > 0
    return tuple(map(operator.index, given if many else [given]))


def _result_strides(dtype: np.dtype, shape: Shape, operands: Sequence[Any], order: str = "K") -> Shape:
    """Return NumPy's strides for a new array. They decide whether a later reshape is a view."""
    arrays = [
        Layout(operand.dtype, operand.shape, operand.strides)
        for operand in operands
        if getattr(operand, "ndim", 0) > 1 and (operand.size or order != "K")
    ]
    if order == "A":
        order = "F" if arrays and all(array.ghost().flags.fnc for array in arrays) else "C"
    if order not in ("C", "F", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    axes = list(range(len(shape)))[:: -1 if order == "F" else 1]
    if order == "K" and 0 not in shape and any(array.order != sorted(array.order) for array in arrays):
        few = [min(size, 2) for size in shape]
        small = [a._replace(shape=tuple(map(min, a.shape, few[-len(a.shape) :]))).ghost() for a in arrays]
        iterator = np.nditer([*small, None], op_dtypes=[*[None] * len(small), "u1"], itershape=few)
        axes = Layout(dtype, shape, iterator.operands[-1].strides).order
    return Layout.dense(dtype, shape, axes).strides


def new(node: Node, operands: Sequence[Any] = (), order: str = "K", is_scalar: bool = False) -> Traced:
    return Traced.of(node, _result_strides(node.dtype, node.shape, operands, order), is_scalar)


def copied(array: Traced, node: Node, order: str = "K") -> Traced:
    """Make an array laid out as a copy of `array`. Unlike in a ufunc's result, broadcast axes go last."""
    if order == "K" and len(node.shape) == array.ndim and not array.layout.ghost().flags.forc:
        return Traced.of(
            node, Layout.dense(node.dtype, node.shape, array.layout.order).strides, array.is_scalar
        )
    alike = [array] if len(node.shape) == array.ndim else []
    return new(node, alike, "A" if order == "K" else order, array.is_scalar)


def to_out(result: Traced, out: Any, casting: Any = "same_kind") -> Traced:
    """Write the result to `out` and return that, if it is given."""
    out = out[0] if type(out) is tuple else out
    if out is None:
        return result
    if type(out) is not Traced or out.is_scalar:
        fail("`out` is no array that the function was given or made with `np.`. Make it with np.empty.")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast the output from {result.dtype} to {out.dtype} with casting rule {casting!r}"
        )
    if result.ndim > out.ndim:
        raise ValueError(f"output of shape {out.shape} does not match the result's shape {result.shape}")
    out.assign(fit_to(graph.cast(result.node, out.dtype), out.shape))
    return out
