"""Runs an operation where its arrays live. All that layouts decide is worked out once, and kept."""

import importlib
from typing import Any

from bitforbit.core import devices
from bitforbit.core.arrays import Layout, Library, library_of
from bitforbit.core.errors import Error, whole_number
from bitforbit.softmax import geometry, row_arguments, validation
from bitforbit.softmax.arithmetic import COLDEST, COMPUTED_IN, HOTTEST, OPERATIONS, Operation

_MAX_PLANS = 4096

_plans: dict[tuple, "_Plan"] = {}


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
) -> Any:
    """`g` is a gradient with the shape of x, and `upstream` one with a value for each row.

    A `fresh` out is one that this package made, and needs no checks.
    """
    library = library_of(x)
    if library is None:
        raise Error(f"x is a {type(x).__name__}. Give a NumPy, CuPy or PyTorch array.")
    if out is not None and library_of(out) is not library:
        raise Error(f"out is a {type(out).__name__}. Give a {library.name} array, as x is.")
    if type(axis) is not int:
        axis = validation.axis_of(axis, x.ndim)
    if threads is not None:
        threads = whole_number(threads, "threads", 1, 1024)
    facts = library.facts
    try:
        key = (name, axis, threads, facts(x), out is None or facts(out), g is None or facts(g))
    except RuntimeError:  # A sparse or nested tensor has no strides, and `layout` says so.
        library.layout(x), library.layout(out)
        raise
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _Plan(OPERATIONS[name], library, x, axis, out, g, threads)
    return plan.run(x, temperature, out, tokens, g, upstream, fresh)


def _back_end(device: str) -> Any:
    try:
        return importlib.import_module(f"bitforbit.softmax.{device.partition(':')[0]}")
    except ImportError:
        devices.resolve(device)  # It says what to install.
        raise


class _Plan:
    def __init__(
        self, operation: Operation, library: Library, x: Any, axis: int, out: Any, g: Any, threads: int | None
    ) -> None:
        self._operation, self._library = operation, library
        self._x, device = layout, _ = library.layout(x), library.device(x)
        if layout.dtype not in COMPUTED_IN:
            raise validation.wrong_type(layout.dtype)
        axis = validation.axis_of(axis, len(layout.shape))
        if operation.per_row:
            self._out = Layout.dense(layout.dtype, geometry.without(layout.shape, axis))
        else:  # A broadcast axis says nothing of the order in memory.
            repeats = any(size > 1 and not step for size, step in zip(*layout[1:], strict=True))
            self._out = Layout.dense(layout.dtype, layout.shape, None if repeats else layout.order)
        self._make = library.maker(self._out, device)
        if out is not None:
            validation.fitting(library.layout(out), self._out)
            if library.device(out) != device:
                raise Error(f"out is on {library.device(out)} and x on {device}. Move one of them.")
            self._out = library.layout(out)
        self._x_span, self._out_span = layout.span, self._out.span
        self._sides = row_arguments.Sides(library, device, layout.shape, axis, COMPUTED_IN[layout.dtype])
        self._kernels = None
        if self._out.nbytes:
            rows = geometry.describe(layout, layout if g is None else library.layout(g), self._out, axis)
            self._kernels = _back_end(device).Kernels(operation, rows, library, device, threads)

    def run(self, x: Any, temperature: Any, out: Any, tokens: Any, g: Any, upstream: Any, fresh: bool) -> Any:
        address, operation = self._library.address, self._operation
        number: float | None = temperature
        if type(temperature) is not float or not COLDEST <= temperature <= HOTTEST:
            number = row_arguments.number(temperature)
        temperatures = self._sides.temperatures(temperature) if number is None else None
        if operation.tokens:
            tokens = self._sides.tokens(tokens)
        if operation.upstream:
            upstream = self._sides.upstream(upstream)
        source, side = address(x), self._sides.library.address
        if out is None:
            out, fresh = self._make(), True
        elif not fresh:
            self._check(out, source, temperatures, tokens)
        if self._kernels is not None:
            if not source and self._x.nbytes:
                raise Error("x has no memory: its storage was freed, or never made. Give a tensor with data.")
            self._kernels(
                source,
                source if g is None else address(g),
                address(out),
                0 if temperatures is None else side(temperatures),
                0 if tokens is None else side(tokens),
                0 if upstream is None else side(upstream),
                number or 0.0,
                fresh,
            )
        return out

    def _check(self, out: Any, source: int, temperatures: Any, tokens: Any) -> None:
        library, own = self._library, self._sides.library
        if not library.writable(out):
            raise Error("out is read-only. Give an array that can be written.")
        start = library.address(out)
        low, high = start + self._out_span[0], start + self._out_span[1]
        in_place = source == start and self._x == self._out
        if not in_place and source + self._x_span[0] < high and low < source + self._x_span[1]:
            validation.apart("x", self._x, source, self._out, start)
        for name, side in ("temperature", temperatures), ("tokens", tokens):
            if side is not None and own.address(side) < high and low < own.address(side) + side.nbytes:
                flat = Layout.dense("u1", [side.nbytes])
                validation.apart(name, flat, own.address(side), self._out, start)
        library.written(out)
