"""Reductions, with NumPy's result types and the fuser's fixed order."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core.lanes import halves
from bitforbit.fuse.ir import graph, reductions
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.ir.ops import BOOL
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements
from bitforbit.fuse.tracer.numpy_api.operands import (
    as_array,
    as_mask,
    as_operand,
    exactly_to,
    new,
    output,
    real_only,
    to_out,
    typed,
)
from bitforbit.fuse.tracer.numpy_api.shape import axes_of

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    """NumPy lets a single number be reduced along axis 0 or -1."""
    return () if not rank and axis in (0, -1) else axes_of(axis, rank)


def _reduced(operation: str, a: Traced, axis: Any, dtype: np.dtype, where: Any = True) -> Node:
    """Reduce, keeping the axes. Half types accumulate in float32."""
    node = graph.cast(typed(a, dtype), _FLOAT32 if dtype in halves.TYPES else dtype)
    if operation != "add" and node.dtype.kind == "c":
        real_only(new(node))
    if where is not True:
        identity = graph.constant(reductions.identity(operation, node.dtype), node.dtype)
        node = graph.apply("where", np.broadcast_to(as_mask(where), a.shape).node, node, identity)  # type: ignore[attr-defined]
    return reductions.reduce(operation, node, _axes(axis, a.ndim))


def _result(node: Node, a: Traced, axis: Any, keepdims: Any, out: Any) -> Traced:
    result: Any = new(node, [a])
    if not keepdims:
        result = result[tuple(0 if i in _axes(axis, a.ndim) else slice(None) for i in range(a.ndim))]
    return exactly_to(result, out, "unsafe")


def _accumulating(operation: str) -> Callable[..., Traced]:
    def function(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False,
        initial: Any = None, where: Any = True,
    ) -> Traced:  # fmt: skip
        a = as_array(a)
        kind = np.sum(np.zeros(0, a.dtype), dtype=dtype).dtype
        if dtype is None and out is not None:
            kind = np.result_type(a.dtype, output(out).dtype)
        node = _reduced(operation, a, axis, kind, where)
        if initial is not None:
            node = graph.apply(operation, typed(as_operand(initial), node.dtype), node)
        return _result(graph.cast(node, kind), a, axis, keepdims, out)

    return function


def _extreme(operation: str) -> Callable[..., Traced]:
    def function(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Traced:
        a = as_array(a)
        if initial is None and (where is not True or not _count(a, axis)):
            raise ValueError(f"a {operation} of no elements, or with `where`, needs `initial`")
        node = graph.cast(_reduced(operation, a, axis, a.dtype, where), a.dtype)
        if initial is not None:
            node = graph.apply(operation, typed(as_operand(initial), a.dtype), node)
        return _result(node, a, axis, keepdims, out)

    return function


def _logical(operation: str) -> Callable[..., Traced]:
    def function(
        a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
    ) -> Traced:
        a = as_array(a)
        return _result(_reduced(operation, a, axis, BOOL, where), a, axis, keepdims, out)

    return function


implements(np.sum, np.ndarray.sum)(_accumulating("add"))
implements(np.prod, np.ndarray.prod)(_accumulating("multiply"))
implements(np.min, np.amin, np.ndarray.min)(_extreme("minimum"))
implements(np.max, np.amax, np.ndarray.max)(_extreme("maximum"))
implements(np.any, np.ndarray.any)(_logical("maximum"))
implements(np.all, np.ndarray.all)(_logical("minimum"))


def _count(a: Traced, axis: Any) -> int:
    return math.prod(a.shape[i] for i in _axes(axis, a.ndim))


def _counted(a: Traced, axis: Any, where: Any) -> Any:
    if where is True:
        return _count(a, axis)
    return np.broadcast_to(as_mask(where), a.shape).sum(_axes(axis, a.ndim), keepdims=True)


def _average(a: Traced, axis: Any, dtype: Any, count: Any, where: Any, out: Any) -> Node:
    kind = np.dtype(dtype) if dtype is not None else _FLOAT64 if a.dtype.kind in "biu" else a.dtype
    if dtype is None and out is not None:
        kind = np.result_type(kind, output(out).dtype)
    total = _reduced("add", a, axis, kind, where)
    wide = np.result_type(total.dtype, _FLOAT64)
    return graph.cast((new(graph.cast(total, wide)) / new(typed(count, wide))).node, kind)  # type: ignore[operator]


@implements(np.mean, np.ndarray.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Traced:
    a = as_array(a)
    return _result(_average(a, axis, dtype, _counted(a, axis, where), where, out), a, axis, keepdims, out)


@implements(np.var, np.ndarray.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: Any = False, *,
    where: Any = True, correction: Any = None,
) -> Traced:  # fmt: skip
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    a = as_array(a)
    gaps: Any = a - _mean(a, axis, dtype, keepdims=True, where=where)
    squares: Any = np.square(gaps.real) + np.square(gaps.imag) if gaps.dtype.kind == "c" else np.square(gaps)
    freedom = np.maximum(_counted(a, axis, where) - (ddof if correction is None else correction), 0)
    return _result(_average(squares, axis, dtype, freedom, where, out), a, axis, keepdims, out)


@implements(np.std, np.ndarray.std)
def _std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: Any = False, *,
    where: Any = True, correction: Any = None,
) -> Traced:  # fmt: skip
    variance = _var(a, axis, dtype, out, ddof, keepdims, where=where, correction=correction)
    root: Any = np.sqrt(variance)
    return to_out(root.astype(variance.dtype, casting="unsafe" if root.is_scalar else "same_kind"), out)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Traced:
    return as_array(a).astype(bool).sum(axis, keepdims=keepdims)
