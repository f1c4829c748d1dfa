"""New arrays, copies and conversions."""

import operator
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api import operands
from bitforbit.fuse.tracer.numpy_api.dispatch import implements, on_constants, on_values
from bitforbit.fuse.tracer.numpy_api.operands import as_array, as_operand, copied, new, shape_of, typed
from bitforbit.fuse.tracer.numpy_api.shape import at_least
from bitforbit.fuse.tracer.scalar import Scalar, plain


def _filling(shape: Any, value: Any, dtype: Any) -> graph.Node:
    sizes = shape_of(shape)
    if min(sizes, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return operands.fit_to(typed(as_operand(value), np.dtype(dtype)), sizes)


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Traced:
    return new(
        _filling(shape, fill_value, as_array(fill_value).dtype if dtype is None else dtype), order=order
    )


@implements(np.zeros, np.empty)  # Unset memory would differ from run to run.
def _zeros(shape: Any, dtype: Any = None, order: str = "C") -> Traced:
    return new(_filling(shape, 0, dtype), order=order)


@implements(np.ones)
def _ones(shape: Any, dtype: Any = None, order: str = "C") -> Traced:
    return new(_filling(shape, 1, dtype), order=order)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Traced:
    a = as_array(a)[...]
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return copied(a, _filling(shape, fill_value, dtype), order)


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Traced:
    return _full_like(a, 0, dtype, order, shape=shape)


@implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Traced:
    return _full_like(a, 1, dtype, order, shape=shape)


@implements(np.arange)
def _arange(*bounds: Any, dtype: Any = None) -> Traced:
    bounds, dtype = (bounds[:3], bounds[3]) if len(bounds) == 4 else (bounds, dtype)
    if not 1 <= len(bounds) <= 3 or not all(type(plain(bound)) is int for bound in bounds):
        return on_values(np.arange, *bounds, dtype=dtype)
    values, kind = range(*bounds), np.dtype(np.int64)
    if dtype is not None and (
        np.dtype(dtype) not in ops.DTYPES
        or np.dtype(dtype).itemsize < 4
        or max(map(abs, (values.start, values.stop))) >> 24
    ):
        return on_values(np.arange, *bounds, dtype=dtype)  # It adds its steps in that type.
    node = graph.iota(len(values))
    node = node if values.step == 1 else graph.apply("multiply", node, graph.constant(values.step, kind))
    node = graph.apply("add", node, graph.constant(values.start, kind)) if values.start else node
    return new(graph.cast(node, kind if dtype is None else dtype))


@implements(np.ndarray.astype, np.astype)
def _astype(a: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: Any = True) -> Traced:
    a, dtype = as_array(a), np.dtype(dtype)
    if not np.can_cast(a.dtype, dtype, casting):
        raise TypeError(f"Cannot cast array data from {a.dtype} to {dtype} according to the rule {casting!r}")
    flags = a.layout.ghost().flags
    ordered = {"C": flags.c_contiguous, "F": flags.f_contiguous, "A": flags.forc}.get(order, True)
    return a if not copy and ordered and dtype == a.dtype else copied(a, typed(a, dtype), order)


@implements(np.array)
def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: Any = False, ndmin: Any = 0
) -> Traced:
    if ndmin:
        return at_least(_array(object, dtype, copy=copy, order=order), operator.index(ndmin))
    if copy is False:
        if _array(object, dtype, copy=None, order=order) is not object:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        return object
    if type(object) is Scalar and dtype is not None:
        return new(typed(object, np.dtype(dtype)))
    if not operands.holds(object, (Traced, Scalar)):
        return on_constants("np.array", np.array, object, dtype, order=order)
    if type(object) in (list, tuple) and dtype is not None:  # Each item is converted straight to the type.
        return np.stack([_array(item, dtype) for item in object]).copy("F" if order == "F" else "C")  # type: ignore[return-value]
    array = as_array(object)
    array = new(array.node) if array.is_scalar else array
    return _astype(array, array.dtype if dtype is None else dtype, order or "K", copy=copy)


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Traced:
    return _array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None) -> Traced:
    array = _asarray(a, dtype, "C")
    return array if array.ndim else array[None]


implements(np.asfortranarray)(lambda a, dtype=None: at_least(_asarray(a, dtype, "F"), 1))


@implements(np.copy)
def _copy(a: Any, order: str = "K", subok: Any = False) -> Traced:
    return _array(a, order=order)


@implements(np.ndarray.copy)
def _copy_method(a: Traced, order: str = "C") -> Traced:
    return copied(a, a.node, order)


def convert(kind: type, value: Any) -> Traced:
    """Cast as `np.float32(x)` does. An array of that type is given back, and is not copied."""
    array = _asarray(value, kind)
    return array if array.ndim else new(array.node, is_scalar=True)
