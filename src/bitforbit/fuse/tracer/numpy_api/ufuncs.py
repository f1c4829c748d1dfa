"""Ufuncs. NumPy itself chooses each one's types."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph, ops
from bitforbit.fuse.ir.graph import Node, apply, cast
from bitforbit.fuse.ir.ops import BOOL
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import fail
from bitforbit.fuse.tracer.numpy_api import complexes, dispatch, statistics
from bitforbit.fuse.tracer.numpy_api.index_arrays import picked
from bitforbit.fuse.tracer.numpy_api.indexing import Selection
from bitforbit.fuse.tracer.numpy_api.operands import (
    UnfusedError,
    as_array,
    as_mask,
    as_operand,
    insist,
    new,
    to_out,
    type_of,
    typed,
)
from bitforbit.fuse.tracer.scalar import HANDLERS, Scalar, host, is_number

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_REDUCTIONS = {
    np.add: np.sum, np.multiply: np.prod, np.minimum: np.min, np.maximum: np.max,
    np.logical_or: np.any, np.logical_and: np.all,
}  # fmt: skip
_IN_ORDER = ("add", "multiply", "minimum", "maximum")  # These accumulate.
_COMBINING = (*_IN_ORDER, "subtract", "divide", "fmin", "fmax", "bitwise_and", "bitwise_or", "bitwise_xor")
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."
_WHOLE_POWERS = {0.5, *range(-99, 100)}  # Of a complex number, as NumPy multiplies them out.


def _alike(node: Node, value: float) -> Node:
    return graph.constant(value, node.dtype)


def _scaled(factor: Callable[[Any], Any]) -> Callable[[Node], Node]:
    def scale(x: Node) -> Node:
        wide = ops.lane_type(x.dtype)
        return cast(apply("multiply", cast(x, wide), graph.constant(factor(wide.type), wide)), x.dtype)

    return scale


def _heaviside(x: Node, middle: Node) -> Node:
    step = apply("where", apply("isnan", x), x, cast(apply("greater", x, _alike(x, 0)), x.dtype))
    return apply("where", apply("equal", x, _alike(x, 0)), middle, step)


def _logical(name: str) -> Callable[..., Node]:
    return lambda *operands: apply(name, *(cast(operand, BOOL) for operand in operands))


def _reciprocal(x: Node) -> Node:
    if ops.kind_of(x.dtype) != "f":
        raise UnfusedError("of integers")
    return apply("divide", _alike(x, 1), x)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "square": lambda x: apply("multiply", x, x),
    "reciprocal": _reciprocal,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "fabs": lambda x: apply("absolute", x),
    "float_power": lambda x, y: apply("power", x, y),
    "divmod": lambda x, y: (apply("floor_divide", x, y), apply("remainder", x, y)),
    "heaviside": _heaviside,
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "logical_not": _logical("invert"),
    "expit": lambda x: apply("sigmoid", x),  # SciPy's, as erf and erfc are.
    **dict.fromkeys(["deg2rad", "radians"], _scaled(lambda kind: kind(math.pi) / kind(180))),
    **dict.fromkeys(["rad2deg", "degrees"], _scaled(lambda kind: kind(180) / kind(math.pi))),
}
_SHORT_POWERS: dict[float, Callable[[Node], Node]] = {
    2: _COMPOSED["square"],
    1: _COMPOSED["positive"],
    0: lambda x: graph.full(x.shape, 1, x.dtype),
    0.5: lambda x: apply("sqrt", x),
    -1: _reciprocal,
    **{exponent: functools.partial(apply, name) for exponent, name in ops.SHORT_POWERS.items()},
}


def call(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    try:
        return _by_method(ufunc, method, *inputs, **options)
    except UnfusedError as error:
        name = f"{_package(ufunc)}{ufunc.__name__}{f'.{method}' * (method != '__call__')} {error}"
    return dispatch.on_constants(name.strip(), getattr(ufunc, method), *inputs, **options)


def _package(ufunc: np.ufunc) -> str:
    """The prefix of a ufunc of NumPy's or SciPy's. Empty for another, such as one that Numba has made."""
    modules = {"np.": np, "scipy.special.": sys.modules.get("scipy.special")}
    owners = (prefix for prefix, module in modules.items() if getattr(module, ufunc.__name__, None) is ufunc)
    return next(owners, "")


def _by_method(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    for arg in inputs:
        if type(arg) is Selection:
            return arg.__array_ufunc__(ufunc, method, *inputs, **options)
    if method == "__call__" and "out" not in options and all(map(is_number, inputs)):
        return host(ufunc, *inputs, **options)
    if method == "reduce" and ufunc in _REDUCTIONS:
        given = {key: value for key, value in options.items() if key != "dtype" or value is not None}
        return dispatch.call(_REDUCTIONS[ufunc], *inputs, **{"axis": 0, **given})
    if method == "__call__" and ufunc.signature:
        return dispatch.call(ufunc, *inputs, **options)
    if not _package(ufunc):  # From here on a ufunc is known by its name, which anybody's may have.
        raise UnfusedError
    if method == "accumulate" and ufunc.__name__ in _IN_ORDER:
        return statistics.accumulate(ufunc.__name__, *inputs, **options)
    if method == "at" and ufunc.__name__ in _COMBINING:
        return _at(ufunc, *inputs)
    if method == "outer":
        first, second = map(as_array, inputs)
        return call(ufunc, "__call__", first[(..., *[None] * second.ndim)], second, **options)
    known = ufunc.__name__ in _COMPOSED or ufunc.__name__ in ops.TABLE
    supported = options.keys() <= {"out", "where", "dtype", "casting", "order"}
    if method != "__call__" or not known or not supported:
        raise UnfusedError
    return _call(ufunc, [as_operand(arg) for arg in inputs], **options)


def _call(
    ufunc: np.ufunc, operands: list[Any], out: Any = None, where: Any = True, dtype: Any = None,
    casting: Any = "same_kind", order: str = "K",
) -> Any:  # fmt: skip
    name, kinds = ufunc.__name__, [type_of(operand) for operand in operands]
    if name in _COMPARISONS and all(np.dtype(kind).kind in "iu" for kind in kinds):
        nodes = [_compare_integers(name, *operands)]
    else:
        signature = (*[None] * ufunc.nin, *[dtype and np.dtype(dtype)] * ufunc.nout)
        loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), signature=signature, casting=casting)
        if loop[0].kind == "c" and not name.startswith("logical"):
            nodes = [_of_complex(name, operands, loop[0])]
        elif name in ("power", "float_power") and is_number(operands[1]):
            nodes = [_power(typed(operands[0], loop[0]), operands[1])]
        else:
            given = [typed(arg, kind) for arg, kind in zip(operands, loop, strict=False)]
            if name == "power" and loop[1].kind == "i" and type_of(operands[1]).kind == "i":
                _check_exponents(given[0], given[1], where)
            made = _COMPOSED[name](*given) if name in _COMPOSED else apply(name, *given)
            nodes = list(made) if type(made) is tuple else [made]
    results = []
    for node, target in zip(nodes, out or [None] * ufunc.nout, strict=True):
        result = new(node, operands, order, is_scalar=True)
        if where is not True:
            if target is None:
                fail("A ufunc with `where` and no `out` leaves elements unset. Give it `out`.")
            changed = to_out(result, as_array(target).copy(), casting)
            result = new(apply("where", as_mask(where).node, changed.node, target.node))
        results.append(to_out(result, target, casting))
    return results[0] if ufunc.nout == 1 else tuple(results)


def _at(ufunc: np.ufunc, array: Traced, key: Any, values: Any) -> None:
    """Combine values one by one in the index's C order, as NumPy does."""
    name, values = ufunc.__name__, as_array(values)
    chosen = picked(array, key if type(key) is tuple else (key,))
    kind = ufunc.resolve_dtypes((array.dtype, values.dtype, None))[2]
    if kind.kind == "c" and (kind != array.dtype or name not in ("add", "subtract")):
        fail(f"np.{name}.at cannot be fused for {array.dtype} and {values.dtype}. Work on their parts.")
    chosen.write(typed(values, kind), name)


def _of_complex(name: str, operands: list[Any], dtype: np.dtype) -> Node:
    if name not in complexes.FUNCTIONS:
        raise UnfusedError("of complex numbers")
    base = typed(operands[0], dtype)
    if name != "power" or not is_number(operands[1]) or not host(_WHOLE_POWERS.__contains__, operands[1]):
        return complexes.evaluate(name, base, *(typed(operand, dtype) for operand in operands[1:]))
    exponent = float(operands[1].real)
    if exponent in (0, 0.5):
        return complexes.evaluate("sqrt", base) if exponent else graph.full(base.shape, 1, dtype)
    result = base
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = complexes.evaluate("square", result)
        result = complexes.evaluate("multiply", result, base) if bit == "1" else result
    return result if exponent > 0 else complexes.evaluate("reciprocal", result)


def _power(base: Node, exponent: Any) -> Node:
    """Raise to a number. NumPy's shortcuts depend on the exponent's value, so the trace branches on it."""
    if ops.kind_of(base.dtype) == "f":
        if host(_SHORT_POWERS.__contains__, exponent):
            return _SHORT_POWERS[float(exponent)](base)
        return apply("power", base, typed(exponent, base.dtype))
    if exponent < 0:
        raise ValueError(_NEGATIVE_POWER)
    if exponent != 2 and type(exponent) is Scalar:
        return apply("power", base, typed(exponent, base.dtype))
    result = graph.full(base.shape, 1, base.dtype)
    for bit in f"{int(exponent):b}":
        result = apply("multiply", result, result)
        result = apply("multiply", result, base) if bit == "1" else result
    return result


def _check_exponents(base: Node, exponents: Node, where: Any) -> None:
    allowed: Any = new(apply("greater_equal", exponents, _alike(exponents, 0)))
    if base.size:
        insist(allowed if where is True else allowed | ~as_mask(where), ValueError(_NEGATIVE_POWER))  # type: ignore[operator]


def _compare_integers(name: str, first: Any, second: Any) -> Node:
    """Compare by value, whatever the types: a Python integer need not fit the array's."""
    array, other = (first, second) if type(first) is Traced else (second, first)
    if type_of(other) is int:
        limits = np.iinfo(array.dtype)
        if limits.min <= other and other <= limits.max:
            return apply(name, typed(first, array.dtype), typed(second, array.dtype))
        beyond = 1 if other > 0 else -1
        return graph.full(
            array.shape, getattr(np, name)(*((0, beyond) if array is first else (beyond, 0))), BOOL
        )
    common = np.promote_types(type_of(first), type_of(second))
    if common.kind != "f":
        return apply(name, typed(first, common), typed(second, common))
    signed_first = type_of(first).kind == "i"
    signed = typed(first if signed_first else second, np.dtype(np.int64))
    negative = graph.constant(getattr(np, name)(*((-1, 0) if signed_first else (0, -1))), BOOL)
    unsigned = apply(name, typed(first, np.dtype(np.uint64)), typed(second, np.dtype(np.uint64)))
    return apply("where", apply("less", signed, _alike(signed, 0)), negative, unsigned)


HANDLERS["ufunc"] = call
