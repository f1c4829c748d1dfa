"""Element-wise functions that are not ufuncs."""

import operator
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import apply
from bitforbit.fuse.ir.ops import BOOL
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements, on_constants
from bitforbit.fuse.tracer.numpy_api.operands import as_array, as_operand, new, to_out, type_of, typed


def _common_type(*operands: Any) -> np.dtype:
    kinds = map(type_of, operands)
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in kinds))


@implements(np.where)
def _where(condition: Any, x: Any, y: Any, /) -> Traced:
    operands = [as_operand(arg) for arg in (condition, x, y)]
    dtype = _common_type(*operands[1:])
    if dtype.kind in "iu":  # Here NumPy wraps a Python integer that does not fit.
        operands = [as_array(operand) for operand in operands]
    choices = (typed(operand, dtype) for operand in operands[1:])
    return new(apply("where", typed(operands[0], BOOL), *choices), operands)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    choices = [as_operand(arg) for arg in (*choicelist, default)]
    dtype = _common_type(*choices)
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
    bounds = {name: as_operand(bound) for name, bound in given.items() if bound is not None}
    if a.dtype.kind in "iu":  # A Python integer beyond the type's range bounds nothing.
        limits = np.iinfo(a.dtype)
        unbounded = {"maximum": lambda low: low <= limits.min, "minimum": lambda high: high >= limits.max}
        bounds = {
            name: bound
            for name, bound in bounds.items()
            if not (type_of(bound) is int and unbounded[name](bound))
        }
    dtype = _common_type(a, *bounds.values())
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
    if places:
        return to_out(np.rint(array * scale) / scale if places > 0 else np.rint(array / scale) * scale, out)
    return to_out(np.rint(array), out)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    array = as_array(x)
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
