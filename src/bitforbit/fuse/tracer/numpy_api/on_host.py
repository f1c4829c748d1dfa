"""Functions whose results' shapes depend on data, or that sort. NumPy computes them, from the arrays' values.

They only compare, move and count, or do exact arithmetic, so they too have the same bits on every machine.
"""

import functools
from typing import Any

import numpy as np

from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.numpy_api.dispatch import implements, on_values

for _function in (
    np.nonzero, np.ndarray.nonzero, np.flatnonzero, np.argwhere, np.compress, np.extract, np.delete,
    np.isin, np.lexsort, np.unravel_index, np.ravel_multi_index, np.linspace, np.array_equal, np.allclose,
    np.insert, np.median, np.nanmedian, np.percentile, np.quantile, np.nanpercentile, np.nanquantile,
):  # fmt: skip
    implements(_function)(functools.partial(on_values, _function))


# Where elements tie, NumPy's default order depends on the processor.
@implements(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return on_values(np.sort, a, axis, "stable")


@implements(np.argsort, np.ndarray.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return on_values(np.argsort, a, axis, "stable")


@implements(np.ndarray.sort)
def _sort_in_place(a: Traced, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    if a.size:  # Writing nothing would look like a write to the copy on the host.
        a[...] = _sort(a, axis)


@implements(np.unique)
def _unique(ar: Any, return_index: Any = False, *args: Any, **options: Any) -> Any:
    found, first, *more = on_values(np.unique, ar, True, *args, **options)  # It then sorts stably.
    return (found, *[first] * bool(return_index), *more) if return_index or more else found
