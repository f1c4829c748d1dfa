"""Triangles, diagonals, norms and factorisations. None calls LAPACK, so all have the same bits everywhere."""

import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.views import Axis, View
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.context import fail
from bitforbit.fuse.tracer.numpy_api.dispatch import implements
from bitforbit.fuse.tracer.numpy_api.index_arrays import along_axis, positions
from bitforbit.fuse.tracer.numpy_api.operands import UnfusedError, as_array, converted, insist, new
from bitforbit.fuse.tracer.numpy_api.products import conjugated
from bitforbit.fuse.tracer.numpy_api.shape import axes_of

_PANEL = 64  # Rows of a factor that are updated by one matrix product.


def _above_diagonal(rows: int, columns: int) -> Any:
    """Return how far each element lies to the right of the diagonal."""
    return new(graph.apply("subtract", positions((rows, columns), 1), positions((rows, columns), 0)))


@implements(np.triu)
def _triu(m: Any, k: Any = 0) -> Traced:
    m = as_array(m)
    return np.where(_above_diagonal(*(m.shape * 2)[-2:]) >= k, m, m.dtype.type(0))


@implements(np.tril)
def _tril(m: Any, k: Any = 0) -> Traced:
    m = as_array(m)
    return np.where(_above_diagonal(*(m.shape * 2)[-2:]) <= k, m, m.dtype.type(0))


@implements(np.diagonal, np.ndarray.diagonal)
def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    a, shift = as_array(a), operator.index(offset)
    starts = dict(zip(axes_of((axis1, axis2), a.ndim), (max(-shift, 0), max(shift, 0)), strict=True))
    length = max(0, min(a.shape[axis] - start for axis, start in starts.items()))
    others = [axis for axis in range(a.ndim) if axis not in starts]
    axes = [
        Axis(starts[axis] if length else 0, 1, len(others))
        if axis in starts
        else Axis(0, 1, others.index(axis))
        for axis in range(a.ndim)
    ]
    view = a.viewed(View.of([*(a.shape[axis] for axis in others), length], axes))
    view.writable = False
    return view


@implements(np.trace, np.ndarray.trace)
def _trace(
    a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Traced:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


implements(np.linalg.diagonal)(lambda x, /, *, offset=0: _diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype))


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Traced:
    v, k = as_array(v), operator.index(k)
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return _diagonal(v, k)
    row = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(_above_diagonal(len(row), len(row)) == k, row, v.dtype.type(0))  # type: ignore[return-value]


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        fail("np.fill_diagonal can be traced on a matrix only. Assign through index arrays.")
    values, length = new(converted(val, a.dtype)).ravel(), min(a.shape)
    if values.size and length:
        row = np.pad(np.tile(values, -(-length // values.size))[:length], (0, a.shape[1] - length))
        np.copyto(a, row, "unsafe", _above_diagonal(*a.shape) == 0)


def _inexact(x: Any) -> Any:
    x = as_array(x)
    return x.astype(np.float64) if x.dtype.kind in "biu" else x


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Traced:
    x = _inexact(x)
    axes = axes_of(axis, x.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or ord in (("fro", "f") if len(axes) == 2 else (2,)):
        return np.sqrt((conjugated(x) * x).real.sum(axes, keepdims=keepdims))
    if len(axes) == 1:
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord not in (1, -1, np.inf, -np.inf):
        raise UnfusedError(f"of a matrix, of order {ord!r},")
    sums = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return sums.max(axes, keepdims=keepdims, initial=0) if ord > 0 else sums.min(axes, keepdims=keepdims)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Traced:
    x, options = _inexact(x), {"axis": axis, "keepdims": keepdims}
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors")
    if ord == 2:
        return np.sqrt((conjugated(x) * x).real.sum(**options))
    if abs(ord) == np.inf:
        return abs(x).max(**options, initial=0) if ord > 0 else abs(x).min(**options)
    if ord == 0:
        return (x != 0).sum(dtype=x.real.dtype, **options)
    return (abs(x) ** float(ord)).sum(**options) ** (1 / float(ord))


implements(np.linalg.matrix_norm)(
    lambda x, /, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims)
)


def _square(a: Any, *others: Any) -> tuple[Any, np.dtype]:
    """Return the matrices in double precision, in which NumPy factorises, and the result's type."""
    a, kinds = as_array(a), [_inexact(each).dtype for each in (a, *others)]
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    if any(kind.itemsize < 4 for kind in kinds):
        raise TypeError("half precision is unsupported in linalg")
    return a.astype(np.result_type(np.float64, *kinds)), np.result_type(*kinds)


@implements(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: Any = False) -> Traced:
    a, kind = _square(a)
    u, n = (a if upper else a.mT).copy(), a.shape[-1]  # Rows are contiguous, so this finds the upper factor.
    for start in range(0, n, _PANEL):
        panel = slice(start, start + _PANEL)
        u[..., panel, start:] -= conjugated(u[..., :start, panel]).mT @ u[..., :start, start:]
        for j in range(n)[panel]:
            row = u[..., j : j + 1, j:] - conjugated(u[..., start:j, j : j + 1]).mT @ u[..., start:j, j:]
            pivot = np.sqrt(row[..., :1].real)
            u[..., j : j + 1, j + 1 :] = row[..., 1:] / pivot
            u[..., j : j + 1, j : j + 1] = pivot
    insist(_diagonal(u, 0, -2, -1).real > 0, LinAlgError("Matrix is not positive definite"))
    return (_triu(u) if upper else _tril(u.mT)).astype(kind, "C")


def _eliminate(m: Any) -> None:
    """Make the square part of the matrices upper triangular, in place, with partial pivoting."""
    rows = m.ndim - 2
    for k in range(m.shape[-2] - 1):
        column = m[..., k:, k : k + 1]
        sizes = abs(column.real) + abs(column.imag) if m.dtype.kind == "c" else abs(column)
        is_largest = ~(sizes < np.maximum.accumulate(sizes, rows)[..., -1:, :])
        places = np.where(is_largest, new(positions(sizes.shape, rows)) + k, m.shape[-2])  # type: ignore[operator]
        pivots = along_axis(m, np.minimum.accumulate(places, rows)[..., -1:, :], rows)
        pivot = pivots.read()
        pivots.write(m[..., k : k + 1, :].node)
        m[..., k : k + 1, :] = pivot
        m[..., k + 1 :, k + 1 :] -= m[..., k + 1 :, k : k + 1] / pivot[..., k : k + 1] * pivot[..., k + 1 :]


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Traced:
    (a, kind), b = _square(a, b), as_array(b)
    right, n = b[:, None] if b.ndim == 1 else b, a.shape[-1]
    if not b.ndim or right.shape[-2] != n:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} do not fit")
    batch = np.broadcast_shapes(a.shape[:-2], right.shape[:-2])
    m: Any = np.concatenate(
        [np.broadcast_to(each, batch + each.shape[-2:]) for each in (a, right)], -1
    ).copy()
    _eliminate(m)
    for k in reversed(range(n)):
        row = m[..., k : k + 1, :]
        row[..., n:] = (row[..., n:] - row[..., k + 1 : n] @ m[..., k + 1 :, n:]) / row[..., k : k + 1]
    insist(_diagonal(m, 0, -2, -1) != 0, LinAlgError("Singular matrix"))
    return (m[..., n] if b.ndim == 1 else m[..., n:]).astype(kind, "C")


@implements(np.linalg.inv)
def _inv(a: Any) -> Traced:
    a, kind = _square(a)
    return _solve(a, (_above_diagonal(*a.shape[-2:]) == 0).astype(a.dtype)).astype(kind)
