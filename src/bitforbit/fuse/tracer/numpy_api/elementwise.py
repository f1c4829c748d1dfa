"""Element-wise functions that are not ufuncs."""

import operator
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import apply
from bitforbit.fuse.ir.ops import BOOL
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements, on_constants, on_values
from bitforbit.fuse.tracer.numpy_api.operands import (
    as_array,
    as_mask,
    as_operand,
    common_type,
    new,
    rank_of,
    real_only,
    to_out,
    type_of,
    typed,
)


@implements(np.where)
def _where(condition: Any, /, *choices: Any) -> Traced:
    if len(choices) != 2:
        return on_values(np.where, condition, *choices)
    operands = [as_operand(arg) for arg in (condition, *choices)]
    dtype = common_type(*operands[1:])
    if dtype.kind in "iu":  # Here NumPy wraps a Python integer that does not fit.
        operands = [as_array(operand) for operand in operands]
    nodes = (typed(operand, dtype) for operand in operands[1:])
    return new(apply("where", typed(operands[0], BOOL), *nodes), operands)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    choices = [as_operand(arg) for arg in (*choicelist, default)]
    dtype = common_type(*choices)
    node = typed(choices.pop(), dtype)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        node = apply("where", as_mask(condition).node, typed(choice, dtype), node)
    return new(node)


@implements(np.clip, np.ndarray.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Traced:
    a = real_only(a)
    given = {"maximum": min if a_min is None else a_min, "minimum": max if a_max is None else a_max}
    bounds = {name: as_operand(bound) for name, bound in given.items() if bound is not None}
    if a.dtype.kind in "iu":  # A Python integer beyond the type's range bounds nothing.
        limits = np.iinfo(a.dtype)
        unbounded = {"maximum": lambda low: low <= limits.min, "minimum": lambda high: high >= limits.max}
        bounds = {
            name: bound
            for name, bound in bounds.items()
            if not (type_of(bound) is int and unbounded[name](bound))
        }
    dtype = common_type(a, *bounds.values())
    node, nodes = typed(a, dtype), {name: typed(bound, dtype) for name, bound in bounds.items()}
    # Between two numbers NumPy keeps a zero's sign; otherwise the bound wins a tie.
    keeps_sign = len(bounds) == 2 and all(value.size == 1 for value in nodes.values()) and dtype.itemsize > 2
    for name, bound in nodes.items():
        node = apply(name, bound, node) if keeps_sign else apply(name, node, bound)
    return to_out(new(node, [a, *bounds.values()], is_scalar=True), out)


@implements(np.round, np.around, np.ndarray.round)
def _round(a: Any, decimals: Any = 0, out: Any = None) -> Traced:
    array: Any = as_array(a)
    places = operator.index(decimals)
    if array.dtype.kind in "iu" and places >= 0:
        return to_out(array.copy("K"), out)
    if abs(places) > 22 or ops.kind_of(array.dtype) != "f":  # Larger powers of ten are not exact.
        return on_constants("np.round of this type, or to so many places,", np.round, a, decimals, out)
    scale = float(10 ** abs(places))
    if places:  # NumPy keeps each step in `out`, and so in its type.
        whole: Any = np.rint(to_out(array * scale if places > 0 else array / scale, out))
        return to_out(whole / scale if places > 0 else whole * scale, out)
    return to_out(np.rint(array), out)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    array = real_only(x)
    node = array.node
    if array.dtype.kind == "f":
        largest = np.finfo(array.dtype).max
        for infinity, given, default in ((np.inf, posinf, largest), (-np.inf, neginf, -largest)):
            matches = apply("equal", array.node, graph.constant(infinity, array.dtype))
            replacement = typed(as_operand(default if given is None else given), array.dtype)
            node = apply("where", matches, replacement, node)
        node = apply("where", apply("isnan", array.node), typed(as_operand(nan), array.dtype), node)
    return new(node, [array], is_scalar=True)


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Traced:
    return to_out(as_array(a).ravel()[:, None] * as_array(b).ravel(), out)


@implements(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any, /) -> Traced:
    if rank_of(x1) != 1 or rank_of(x2) != 1:
        raise ValueError("Input arrays must be one-dimensional")
    return _outer(x1, x2)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Traced:
    x, y = as_operand(a), as_operand(b)
    y = y.astype(np.result_type(y.dtype, 1.0)) if type(y) is Traced else y * 1.0
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@implements(np.angle)
def _angle(z: Any, deg: Any = False) -> Traced:
    z = as_array(z)
    angle: Any = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return angle * (180 / np.pi) if deg else angle


@implements(np.sinc)
def _sinc(x: Any) -> Traced:
    x = np.pi * as_array(x)  # type: ignore[operator]
    y = np.where(x, x, np.finfo(x.dtype).eps)
    return np.sin(y) / y


implements(np.ndarray.conj, np.ndarray.conjugate)(lambda a, /: np.conjugate(a) if a.dtype.kind == "c" else a)
