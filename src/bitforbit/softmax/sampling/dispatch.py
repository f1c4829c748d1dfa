"""Draws tokens where the logits live. A cached plan holds all that depends only on their layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bitforbit.core.arrays import NUMPY, Layout, Library, library_of
from bitforbit.core.errors import whole_number
from bitforbit.softmax import dispatch, geometry, validation
from bitforbit.softmax.arithmetic import COMPUTED_IN
from bitforbit.softmax.row_arguments import INT64, RowArguments
from bitforbit.softmax.sampling.settings import SETTINGS, Setting, check_width


def run(x: Any, axis: int, settings: Sequence[Any], threads: int | None) -> Any:
    """`settings` has a number or an array for each of `SETTINGS`."""
    library = dispatch.library_for(x)
    if library is NUMPY and not x.flags.aligned:
        x = x.copy()
    axis = validation.axis_of(axis, x.ndim)
    if threads is not None:
        threads = whole_number(threads, "threads", 1, 1024)
    try:
        key = ("sample", axis, threads, library.facts(x))
    except RuntimeError:  # A sparse or nested tensor has no strides, and `layout` raises a clearer error.
        library.layout(x)
        raise
    plan = dispatch.plans.get(key) or dispatch.remembered(key, _Plan(library, x, axis, threads))
    return plan.run(x, settings)


class _Plan:
    def __init__(self, library: Library, x: Any, axis: int, threads: int | None) -> None:
        layout, self._device, self._library = library.layout(x), library.device(x), library
        if layout.dtype not in COMPUTED_IN:
            raise validation.wrong_type(layout.dtype)
        check_width(layout.shape[axis])
        out, self._real = Layout.dense(INT64, geometry.without(layout.shape, axis)), COMPUTED_IN[layout.dtype]
        self._allocate = library.maker(out, self._device)
        self._row_arguments = RowArguments(library, self._device, layout.shape, axis, self._real)
        self._kernel = None
        if out.nbytes:
            backend = dispatch.backend(self._device, "bitforbit.softmax.sampling")
            rows = geometry.describe(layout, layout, out, axis)
            self._kernel = backend.Kernel(rows, library, self._device, threads)

    def run(self, x: Any, settings: Sequence[Any]) -> Any:
        checked = [self._checked(*pair) for pair in zip(SETTINGS, settings, strict=True)]
        out = self._allocate()
        if self._kernel is not None:
            if not (source := self._library.address(x)):
                raise validation.no_memory()
            self._kernel(source, out, checked)
        return out

    def _checked(self, setting: Setting, given: Any) -> Any:
        """A number, or a dense array. Only the CPU checks an array's values."""
        library = library_of(given)
        if library is None and not isinstance(given, list | tuple):
            validation.check_local(setting.name, given)
            return setting.number(given)
        if library is not None and given.ndim == 0 and library.device(given) == "cpu":
            return setting.number(given.item())
        dense = self._row_arguments.dense(setting.name, given, INT64 if setting.whole else self._real)
        if self._device == "cpu" and not np.all(valid := setting.is_valid(dense)):
            raise setting.wrong(dense[~valid][0].item())
        return dense
