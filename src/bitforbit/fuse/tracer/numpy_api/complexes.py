"""Ufuncs of complex numbers, from those of their parts. The arithmetic rounds as NumPy's vector loops do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.tracer.array import Traced

Parts = tuple[Any, Any]  # Traced arrays: the real part and the imaginary one.


def evaluate(name: str, *operands: Node) -> Node:
    made = FUNCTIONS[name](*(Traced.of(half(node)) for node in operands for half in (graph.real, graph.imag)))
    return graph.join(made[0].node, made[1].node) if type(made) is tuple else made.node


def _fma(a: Traced, b: Traced, c: Traced) -> Any:
    return Traced.of(graph.apply("fma", a.node, b.node, c.node))


def _multiply(a: Any, b: Any, c: Any, d: Any) -> Parts:
    return _fma(a, c, -(b * d)), _fma(a, d, b * c)


def _divide(a: Any, b: Any, c: Any, d: Any) -> Parts:
    """Smith's method, which scales by the divisor's larger part."""
    flat, zero = abs(c) >= abs(d), (c == 0) & (d == 0)
    large, small = np.where(flat, c, d), np.where(flat, d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = np.where(flat, a + b * ratio, a * ratio + b) * scale
    imag = np.where(flat, b - a * ratio, b * ratio - a) * scale
    return np.where(zero, a / abs(c), real), np.where(zero, b / abs(d), imag)


def _reciprocal(a: Any, b: Any) -> Parts:
    flat = abs(b) <= abs(a)
    large, small = np.where(flat, a, b), np.where(flat, b, a)
    ratio = small / large
    divisor = large + small * ratio
    return np.where(flat, 1, ratio) / divisor, -np.where(flat, ratio, 1) / divisor


def _sizes(a: Any, b: Any) -> Parts:
    """Return the larger part's size, and the smaller's over it. An infinity outweighs a NaN."""
    infinite = np.isinf(a) | np.isinf(b)
    large = np.where(infinite, np.inf, np.maximum(abs(a), abs(b)))
    return large, np.where(infinite | (large == 0), 0, np.minimum(abs(a), abs(b)) / large)


def _absolute(a: Any, b: Any) -> Any:
    large, ratio = _sizes(a, b)
    return np.sqrt(_fma(ratio, ratio, np.ones_like(ratio))) * large


def _times(large: Any, factor: Any) -> Any:
    """Multiply, where a factor of zero outweighs an infinity or a NaN."""
    return np.where(
        (factor == 0) & ~np.isfinite(large),
        factor * np.where(large < 0, -1, np.ones_like(large)),
        large * factor,
    )


def _exp(a: Any, b: Any) -> Parts:
    near_overflow = a > (709 if a.itemsize == 8 else 88)
    size = np.exp(np.where(near_overflow, a / 2, a))
    again, no_angle = np.where(near_overflow, size, 1), np.isinf(a) & ~np.isfinite(b)
    real, imag = size * np.cos(b) * again, np.where(b == 0, b, size * np.sin(b) * again)
    return np.where(no_angle, size, real), np.where(no_angle & (a < 0), 0, imag)


def _log(a: Any, b: Any) -> Parts:
    large, ratio = _sizes(a, b)
    return np.log(large) + np.log1p(ratio * ratio) / 2, np.arctan2(b, a)


def _sqrt(a: Any, b: Any) -> Parts:
    large, _ = _sizes(a, b)
    root_of_scale = np.where(large > 1, 0.5, np.where(large < 2.0**-60, 2.0**27, np.ones_like(a)))
    x, y = a * root_of_scale * root_of_scale, b * root_of_scale * root_of_scale
    root = np.sqrt((abs(x) + np.hypot(x, y)) / 2) / root_of_scale
    root = np.where(np.isinf(b), np.inf, root)
    other = np.where(np.isinf(b), np.inf, np.where(root == 0, 0, abs(b) / (2 * root)))
    return np.where(a < 0, other, root), np.copysign(np.where(a < 0, root, other), b)


def _power(a: Any, b: Any, c: Any, d: Any) -> Parts:
    real, imag = _exp(*_multiply(c, d, *_log(a, b)))
    of_zero, to_zero = (a == 0) & (b == 0), (c == 0) & (d == 0)
    limit = np.where(c > 0, np.zeros_like(c), np.nan)
    return np.where(to_zero, 1, np.where(of_zero, limit, real)), np.where(
        to_zero, 0, np.where(of_zero, limit, imag)
    )


def _sinh(a: Any, b: Any) -> Parts:
    return _times(np.cos(b), np.sinh(a)), _times(np.cosh(a), np.sin(b))


def _cosh(a: Any, b: Any) -> Parts:
    return np.cosh(a) * np.cos(b), np.where(a == 0, _times(np.sin(b), a), _times(np.sinh(a), np.sin(b)))


def _sin(a: Any, b: Any) -> Parts:
    real, imag = _sinh(-b, a)
    return imag, -real


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "negative": lambda a, b: (-a, -b),
    "positive": lambda a, b: (a, b),
    "conjugate": lambda a, b: (a, -b),
    "square": lambda a, b: _multiply(a, b, a, b),
    "reciprocal": _reciprocal,
    "absolute": _absolute,
    "rint": lambda a, b: (np.rint(a), np.rint(b)),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "sinh": _sinh,
    "cosh": _cosh,
    "sin": _sin,
    "cos": lambda a, b: _cosh(-b, a),
    "equal": lambda a, b, c, d: (a == c) & (b == d),
    "not_equal": lambda a, b, c, d: (a != c) | (b != d),
    "isnan": lambda a, b: np.isnan(a) | np.isnan(b),
    "isinf": lambda a, b: np.isinf(a) | np.isinf(b),
    "isfinite": lambda a, b: np.isfinite(a) & np.isfinite(b),
}
