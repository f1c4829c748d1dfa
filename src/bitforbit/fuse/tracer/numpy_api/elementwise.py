"""Element-wise functions that are not ufuncs."""

import operator
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import apply
from bitforbit.fuse.ir.ops import BOOL
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements, on_constants
from bitforbit.fuse.tracer.numpy_api.operands import (
    as_array,
    as_operand,
    common_type,
    delivered,
    new,
    type_of,
    typed,
)


@implements(np.where)
def _where(condition: Any, x: Any, y: Any, /) -> Traced:
    operands = [as_operand(each) for each in (condition, x, y)]
    dtype = common_type(*operands[1:])
    if dtype.kind in "iu":  # Here NumPy wraps a Python integer that does not fit.
        operands = [as_array(each) for each in operands]
    return new(
        apply("where", typed(operands[0], BOOL), *(typed(each, dtype) for each in operands[1:])), operands
    )


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    choices = [as_operand(each) for each in (*choicelist, default)]
    dtype = common_type(*choices)
    node = typed(choices.pop(), dtype)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        node = apply("where", as_array(condition).node, typed(choice, dtype), node)
    return new(node)


@implements(np.clip, np.ndarray.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Traced:
    a = as_array(a)
    given = {"maximum": min if a_min is None else a_min, "minimum": max if a_max is None else a_max}
    bounds = {name: as_operand(each) for name, each in given.items() if each is not None}
    if a.dtype.kind in "iu":  # A Python integer beyond the type's range bounds nothing.
        limits = np.iinfo(a.dtype)
        idle = {"maximum": lambda low: low <= limits.min, "minimum": lambda high: high >= limits.max}
        bounds = {
            name: each for name, each in bounds.items() if not (type_of(each) is int and idle[name](each))
        }
    dtype = common_type(a, *bounds.values())
    node, limits_of = typed(a, dtype), {name: typed(each, dtype) for name, each in bounds.items()}
    # Between two numbers NumPy keeps a zero's sign; otherwise the bound wins a tie.
    keeps = len(bounds) == 2 and all(each.size == 1 for each in limits_of.values()) and dtype.itemsize > 2
    for name, bound in limits_of.items():
        node = apply(name, bound, node) if keeps else apply(name, node, bound)
    return delivered(new(node, [a, *bounds.values()], is_scalar=True), out)


@implements(np.round, np.around, np.ndarray.round)
def _round(a: Any, decimals: Any = 0, out: Any = None) -> Traced:
    array: Any = as_array(a)
    places = operator.index(decimals)
    if array.dtype.kind in "iu" and places >= 0:
        return delivered(array.copy("K"), out)
    if abs(places) > 22 or ops.kind_of(array.dtype) != "f":  # Larger powers of ten are not exact.
        return on_constants("np.round of this type, or to so many places,", np.round, a, decimals, out)
    scale = float(10 ** abs(places))
    if places:
        return delivered(
            np.rint(array * scale) / scale if places > 0 else np.rint(array / scale) * scale, out
        )
    return delivered(np.rint(array), out)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    array = as_array(x)
    node = array.node
    if array.dtype.kind == "f":
        most = np.finfo(array.dtype).max
        for infinity, given, default in ((np.inf, posinf, most), (-np.inf, neginf, -most)):
            found = apply("equal", array.node, graph.constant(infinity, array.dtype))
            node = apply(
                "where", found, typed(as_operand(default if given is None else given), array.dtype), node
            )
        node = apply("where", apply("isnan", array.node), typed(as_operand(nan), array.dtype), node)
    return new(node, [array], is_scalar=True)


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Traced:
    return delivered(as_array(a).ravel()[:, None] * as_array(b).ravel(), out)
