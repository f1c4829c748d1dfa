"""Runs an operation where its arrays live. A cached plan holds all that depends only on their layouts."""

import importlib
import sys
from typing import Any

import numpy as np

from bitforbit.core import devices
from bitforbit.core.arrays import Layout, Library, library_of
from bitforbit.core.errors import Error, whole_number
from bitforbit.softmax import geometry, row_arguments, validation
from bitforbit.softmax.arithmetic import (
    COMPUTED_IN,
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    NONE_IGNORED,
    OPERATIONS,
    Operation,
)

_MAX_PLANS = 4096

plans: dict[tuple, Any] = {}


def clear() -> None:
    """Forget every plan, with the device and thread count that it chose, and every loaded CPU kernel."""
    plans.clear()
    if cpu := sys.modules.get("bitforbit.softmax.cpu"):
        cpu._compiled.cache_clear()


def remembered(key: tuple, plan: Any) -> Any:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def library_for(x: Any) -> Library:
    library = library_of(x)
    if library is None:
        raise Error(f"x is a {type(x).__name__}. Give a NumPy, CuPy or PyTorch array.")
    return library


def backend(device: str, package: str = "bitforbit.softmax") -> Any:
    try:
        return importlib.import_module(f"{package}.{device.partition(':')[0]}")
    except ImportError:
        devices.resolve(device)  # This raises an error that says what to install.
        raise


def run(
    name: str,
    x: Any,
    axis: int,
    temperature: Any,
    out: Any,
    threads: int | None,
    tokens: Any = None,
    g: Any = None,
    upstream: Any = None,
    fresh: bool = False,
    dtype: Any = None,
    ignore_index: int | None = None,
    entropy_upstream: Any = None,
) -> Any:
    """Run the operation of this name.

    `g` is a gradient with the shape of x, and `upstream` one with a value for each row. `fresh` means that
    this package allocated `out`, which then needs no checks. The arithmetic is that of `dtype`, and so is the
    result, except that a backward operation rounds its result to the type of `out`.
    """
    library = library_for(x)
    if out is not None and library_of(out) is not library:
        raise Error(f"out is a {type(out).__name__}. Give a {library.name} array, as x is.")
    if type(axis) is not int:
        axis = validation.axis_of(axis, x.ndim)
    if threads is not None:
        threads = whole_number(threads, "threads", 1, 1024)
    if dtype is not None:
        dtype = validation.type_name(dtype)
    ignored = NONE_IGNORED if ignore_index is None else whole_number(ignore_index, "ignore_index", -(2**63))
    facts = library.facts
    try:
        key = (name, axis, threads, dtype, facts(x), out is None or facts(out), g is None or facts(g))
    except RuntimeError:  # A sparse or nested tensor has no strides, and `layout` raises a clearer error.
        library.layout(x), library.layout(out)
        raise
    plan = plans.get(key) or remembered(
        key, _Plan(OPERATIONS[name], library, x, axis, out, g, threads, dtype)
    )
    return plan.run(x, temperature, out, tokens, ignored, g, upstream, entropy_upstream, fresh)


class _Plan:
    """One operation on arrays of given layouts: checked, with its kernels chosen."""

    def __init__(
        self,
        operation: Operation,
        library: Library,
        x: Any,
        axis: int,
        out: Any,
        g: Any,
        threads: int | None,
        dtype: str | None,
    ) -> None:
        self._operation, self._library = operation, library
        layout, device = library.layout(x), library.device(x)
        self._x = layout
        if layout.dtype not in COMPUTED_IN:
            raise validation.wrong_type(layout.dtype)
        axis = validation.axis_of(axis, len(layout.shape))
        validation.check_widens(layout.dtype.name, dtype or layout.dtype.name)
        result = np.dtype(dtype or layout.dtype)
        real = COMPUTED_IN[result]
        if out is not None and operation.backward:
            result = library.layout(out).dtype
        if operation.per_row:
            self._out = Layout.dense(result, geometry.without(layout.shape, axis))
        else:  # The result follows the memory order of x, unless x is broadcast and has none.
            is_broadcast = any(size > 1 and not step for size, step in zip(*layout[1:], strict=True))
            self._out = Layout.dense(result, layout.shape, None if is_broadcast else layout.order)
        self._allocate = library.maker(self._out, device)
        if out is not None:
            validation.check_out(library.layout(out), self._out)
            if library.device(out) != device:
                raise Error(f"out is on {library.device(out)} and x on {device}. Move one of them.")
            self._out = library.layout(out)
        self._x_span, self._out_span = layout.span, self._out.span
        self._row_arguments = row_arguments.RowArguments(library, device, layout.shape, axis, real)
        self._kernels = None
        if self._out.nbytes:
            rows = geometry.describe(
                layout, layout if g is None else library.layout(g), self._out, axis, real
            )
            self._kernels = backend(device).Kernels(operation, rows, library, device, threads)

    def run(
        self,
        x: Any,
        temperature: Any,
        out: Any,
        tokens: Any,
        ignored: int,
        g: Any,
        upstream: Any,
        entropies: Any,
        fresh: bool,
    ) -> Any:
        address, operation = self._library.address, self._operation
        scalar: float | None = temperature
        if type(temperature) is not float or not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
            scalar = row_arguments.scalar_temperature(temperature)
        temperatures = self._row_arguments.temperatures(temperature) if scalar is None else None
        if operation.tokens:
            tokens = self._row_arguments.tokens(tokens, ignored)
        if operation.upstream:
            upstream = self._row_arguments.upstream(upstream)
        source, row_address = address(x), self._row_arguments.library.address
        entropy_address = 0
        if operation.entropies:
            entropies = self._allocate() if operation.per_row else self._row_arguments.upstream(entropies)
            entropy_address = (address if operation.per_row else row_address)(entropies)
        if out is None:
            out, fresh = self._allocate(), True
        elif not fresh:
            self._check_out(out, source, temperatures, tokens)
        if self._kernels is not None:
            if not source and self._x.nbytes:
                raise validation.no_memory()
            addresses = (
                source,
                source if g is None else address(g),
                address(out),
                0 if temperatures is None else row_address(temperatures),
                0 if tokens is None else row_address(tokens),
                0 if upstream is None else row_address(upstream),
                entropy_address,
            )
            self._kernels(addresses, scalar or 0.0, ignored, fresh)
        return (out, entropies) if operation.entropies and operation.per_row else out

    def _check_out(self, out: Any, source: int, temperatures: Any, tokens: Any) -> None:
        library, row_library = self._library, self._row_arguments.library
        if not library.writable(out):
            raise Error("out is read-only. Give an array that can be written.")
        start = library.address(out)
        low, high = start + self._out_span[0], start + self._out_span[1]
        in_place = source == start and self._x == self._out
        if not in_place and source + self._x_span[0] < high and low < source + self._x_span[1]:
            validation.check_no_overlap("x", self._x, source, self._out, start)
        for name, array in ("temperature", temperatures), ("tokens", tokens):
            if array is not None and low - array.nbytes < (address := row_library.address(array)) < high:
                validation.check_no_overlap(
                    name, Layout.dense("u1", [array.nbytes]), address, self._out, start
                )
        library.written(out)
