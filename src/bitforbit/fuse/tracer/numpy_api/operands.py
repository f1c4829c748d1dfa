"""Converts NumPy's operands to traced arrays, and gives results the layout that NumPy would."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit.core.arrays import NUMPY, Layout
from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.views import Shape
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import check_type, current, fail, require
from bitforbit.fuse.tracer.scalar import HANDLERS, Scalar, is_number, node_of, plain

_FEW_NODES = 32  # The reference computes a constant of this many at once.


class UnfusedError(Exception):
    """This form of a function cannot be traced. The message says which, and follows the function's name."""


def as_array(value: Any) -> Traced:
    if type(value) is Traced:
        return value
    if is_number(value):
        return Traced.of(node_of(value, np.asarray(plain(value)).dtype))
    if type(value) in (list, tuple) and holds(value, (Traced, Scalar)):
        return new(np.stack([as_array(item) for item in value]).node)  # type: ignore[attr-defined]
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


def converted(value: Any, dtype: np.dtype) -> Node:
    """Convert a value that is to be stored. A list's items go straight to the type, not to a common one."""
    if type(value) not in (list, tuple):
        return typed(as_operand(value), dtype)
    return HANDLERS["function"](np.array, value, dtype).node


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
    return Layout.dense(dtype, shape, result_order(shape, operands, order)).strides


def result_order(shape: Shape, operands: Sequence[Any], order: str = "K") -> list[int]:
    """Return NumPy's order of a new array's axes in memory. It decides whether a later reshape is a view."""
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
        axes = Layout(ops.BOOL, shape, iterator.operands[-1].strides).order
    return axes


def new(node: Node, operands: Sequence[Any] = (), order: str = "K", is_scalar: bool = False) -> Traced:
    return Traced.of(node, _result_strides(node.dtype, node.shape, operands, order), is_scalar)


def laid_out_by(function: Callable[..., Any], node: Node, *operands: Traced) -> Traced:
    """Make a result in the memory order that a function gives to its own, from small operands like these."""
    if len(node.shape) > 1 and all(operand.size for operand in operands):
        small = (each.layout._replace(shape=tuple(min(size, 2) for size in each.shape)) for each in operands)
        made = function(*(np.zeros_like(layout.ghost(), ops.INDEX) for layout in small))
        if not made.flags.c_contiguous:
            return Traced.of(node, Layout.dense(node.dtype, node.shape, NUMPY.layout(made).order).strides)
    return new(node, is_scalar=True)


def copied(array: Traced, node: Node, order: str = "K") -> Traced:
    """Make an array laid out as a copy of `array`. Unlike in a ufunc's result, broadcast axes go last."""
    if order == "K" and len(node.shape) == array.ndim and not array.layout.ghost().flags.forc:
        return Traced.of(
            node, Layout.dense(node.dtype, node.shape, array.layout.order).strides, array.is_scalar
        )
    alike = [array] if len(node.shape) == array.ndim or order == "A" else []
    return new(node, alike, "A" if order == "K" else order, array.is_scalar)


def output(out: Any) -> Traced:
    """The array that an `out` argument names."""
    out = out[0] if type(out) is tuple else out
    if type(out) is not Traced or out.is_scalar:
        fail("`out` is no array that the function was given or made with `np.`. Make it with np.empty.")
    return out


def exactly_to(result: Traced, out: Any, casting: Any = "same_kind") -> Traced:
    """`to_out`, for a function whose output does not broadcast."""
    if out is not None and output(out).shape != result.shape:
        raise ValueError(f"the output must have shape {result.shape}")
    return to_out(result, out, casting)


def to_out(result: Traced, out: Any, casting: Any = "same_kind") -> Traced:
    """Write the result to `out` and return that, if it is given."""
    if out is None:
        return result
    out = output(out)
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast the output from {result.dtype} to {out.dtype} with casting rule {casting!r}"
        )
    if result.ndim > out.ndim:
        raise ValueError(f"output of shape {out.shape} does not match the result's shape {result.shape}")
    out.assign(fit_to(graph.cast(result.node, out.dtype), out.shape))
    return out
