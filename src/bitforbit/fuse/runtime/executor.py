"""Runs a traced graph where its arrays live: checks their addresses, makes the results, calls the kernels."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bitforbit.core.arrays import NUMPY, Layout, Library
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse import reference
from bitforbit.fuse.codegen.cuda_thread import WIDEST_ACCESS
from bitforbit.fuse.plan import planner
from bitforbit.fuse.tracer.guard_code import Recipe, listed
from bitforbit.fuse.tracer.trace import Trace

_LINE = 64  # bytes
_REMEMBERED = 64  # sets of addresses

Workspace = tuple[np.ndarray, int]  # Memory, and an aligned address in it.
Runner = Callable[[tuple, tuple], Any]  # Of the arrays and the scalars.


def place(trace: Trace) -> tuple[Library, str]:
    """Where the kernels run. Constants and single numbers on the host follow the arguments to a GPU."""
    leader = max(
        trace.given, key=lambda each: (each.device != "cpu", each.library is not NUMPY), default=None
    )
    for given in trace.given:
        buffer = trace.graph.buffers[given.buffer]
        follows = given.device == "cpu" and not given.written and (given.captured or not buffer.layout.shape)
        if leader and given.device != leader.device and not follows:
            other = trace.graph.buffers[leader.buffer].name
            raise Error(
                f"{buffer.name} is on {given.device} and {other} on {leader.device}. Move one of them."
            )
    return (leader.library, leader.device) if leader else (NUMPY, "cpu")


def aligned(trace: Trace, plan: planner.Plan) -> frozenset[int]:
    """The written buffers that start at a multiple of a GPU's widest access."""
    odd = {each.buffer for each in trace.given if each.address % WIDEST_ACCESS or not each.written}
    return frozenset(range(len(plan.buffers))) - odd


class Overlaps:
    """How arguments lay in memory when they were traced. A trace holds only for calls where they lie so."""

    def __init__(self, trace: Trace) -> None:
        self._given, self._layouts = (
            trace.given,
            [trace.graph.buffers[each.buffer].layout for each in trace.given],
        )
        self._spans = [(*layout.span, number) for number, layout in enumerate(self._layouts) if layout.nbytes]
        storages = {id(each.storage) for each in trace.given}
        if len(storages) == len(trace.given) and not any(each.written for each in trace.given):
            self._spans = []
        self.traced = self.among([each.address for each in trace.given])

    def among(self, addresses: Sequence[int]) -> list[tuple[int, int, int]]:
        spans = sorted([(addresses[i] + low, addresses[i] + high, i) for low, high, i in self._spans])
        reach = 0
        for low, high, _ in spans:
            if low < reach:
                return self._pairs(spans, addresses)
            reach = high
        return []

    def _pairs(
        self, spans: list[tuple[int, int, int]], addresses: Sequence[int]
    ) -> list[tuple[int, int, int]]:
        """Arrays that are only read may overlap as they like, unless they were taken for one."""
        found, given = [], self._given
        for at, (_, high, first) in enumerate(spans):
            for low, _, second in spans[at + 1 :]:
                if low >= high:
                    break
                a, b = sorted((first, second))
                if given[a].written or given[b].written or given[a].storage is given[b].storage:
                    found.append((a, b, addresses[b] - addresses[a]))
        return sorted(found)


class _Addresses:
    """Those that a trace is known to hold for. A loop over time meets the same few."""

    def __init__(self, trace: Trace, device: str) -> None:
        self.known: set[tuple[int, ...]] = set()
        self.overlaps = Overlaps(trace)
        self._alignments = [] if device == "cpu" else list(_alignments(trace, device))

    def fit(self, addresses: tuple[int, ...]) -> bool:
        if self.overlaps.among(addresses) != self.overlaps.traced:
            return False
        if any(addresses[number] % size != rest for number, size, rest in self._alignments):
            return False
        if len(self.known) >= _REMEMBERED:
            self.known.clear()
        self.known.add(addresses)
        return True


def runner(trace: Trace, threads: int | None, workspaces: list[Workspace]) -> Runner:
    """Written out for this trace: Python's loops over the arrays would take longer than small kernels."""
    graph, text = trace.graph, Recipe()
    hold, (library, device) = text.hold, place(trace)
    plan, fitting, address = planner.plan(graph), _Addresses(trace, device), hold(library.address)
    tables = {k: each.table for k, each in enumerate(graph.buffers) if each.table is not None}
    placed = [library.upload(each, device) for each in tables.values()]
    hold(placed)  # The text has only their addresses.
    buffers = [*(each.buffer for each in trace.given), *trace.results, *tables]
    layouts = [graph.buffers[each.buffer].layout for each in trace.given]
    if device == "cpu":
        from bitforbit.fuse.runtime import cpu, ndarray_struct

        plain = all(each.library is NUMPY for each in trace.given) and not fitting.overlaps.traced
        written = [each.written for each in trace.given]
        expected = ndarray_struct.expected(layouts, written) if plain and ndarray_struct.READABLE else None
        program: Any = cpu.Program(graph, plan, buffers, threads, expected)
    else:
        program = _cuda(device).program(graph, plan, buffers, aligned(trace, plan), device)

    arrays, words = ([f"{letter}{i}" for i in range(len(trace.given))] for letter in "aw")
    before, after, made = list[str](), list[str](), [f"m{i}" for i in range(len(trace.results))]
    if device == "cpu" and program.checks:
        words = ["id(arrays)", *["0"] * (len(arrays) - 1)]
    else:
        before += [f"{listed(arrays)} = arrays", *_checks(trace, layouts, hold)]
        read = (f"{hold(each.library.address)}(a{i})" for i, each in enumerate(trace.given))
        before.append(f"{listed(words)} = given = {listed(read)}")
        before.append(
            f"if given not in {hold(fitting.known)} and not {hold(fitting.fit)}(given): return MISS"
        )
    for i, each in enumerate(trace.given):
        if each.device != device:
            upload = functools.partial(_uploaded, each.library, library, device)
            before.append(f"copy{i}, w{i} = {hold(upload)}(a{i})")
        if each.written and each.library is not NUMPY:
            after.append(f"{hold(each.library.written)}(a{i})")
    for name, result in zip(made, trace.results, strict=True):
        before.append(f"{name} = {hold(library.maker(graph.buffers[result].layout, device))}()")
    words += [*(f"{address}({name})" for name in made), *(str(library.address(each)) for each in placed)]

    if not plan.workspace_bytes:
        words.append("0")
    elif device == "cpu":
        before.append(f"workspace = {hold(_taken)}({hold(workspaces)}, {plan.workspace_bytes + _LINE})")
        words.append("workspace[1]")
        after.append(f"{hold(workspaces.append)}(workspace)")
    else:  # The library's pool knows the stream, and what a captured graph must keep.
        make = library.maker(Layout.dense(np.uint8, [plan.workspace_bytes]), device)
        before.append(f"workspace = {hold(make)}()")
        words.append(f"{address}(workspace)")

    results = f"({listed(made)}, {hold(library)})"
    if device == "cpu":
        hold(program)
        before.append(f"ran = {hold(program.run)}({hold(program.pack)}({', '.join(words)}, *scalars))")
        results += " if ran else MISS"
    else:
        before.append(
            f"{hold(program)}({', '.join(words)}, scalars, {hold(library.stream_finder(device))}())"
        )
    return text.defined("arrays, scalars", [*before, *after, f"return {results}"])


def _checks(trace: Trace, layouts: Sequence[Layout], hold: Callable[[object], str]) -> Iterator[str]:
    """Of NumPy's arrays. The recipe has checked the others'."""
    for i, (given, layout) in enumerate(zip(trace.given, layouts, strict=True)):
        if given.library is NUMPY:
            yield f"if (a{i}.dtype, a{i}.shape, a{i}.strides) != {hold(tuple(layout))}: return MISS"
            if given.written:
                yield f"if not a{i}.flags.writeable: return MISS"


def _uploaded(source: Library, library: Library, device: str, array: Any) -> tuple[Any, int]:
    """All the bytes that it spans, since the kernels expect its strides."""
    host = source.download(array)
    low, high = NUMPY.layout(host).span
    raw = NUMPY.view(host, Layout(host.dtype, ((high - low) // host.itemsize,), (host.itemsize,)), low)
    copy = library.upload(raw, device)
    return copy, library.address(copy) - low


def _taken(workspaces: list[Workspace], nbytes: int) -> Workspace:
    """Fresh pages cost more than most kernels, so a function keeps its workspace between calls."""
    try:
        if len((workspace := workspaces.pop())[0]) >= nbytes:
            return workspace
    except IndexError:
        pass
    memory = np.empty(nbytes, np.uint8)
    return memory, ceil_div(NUMPY.address(memory), _LINE) * _LINE


def _alignments(trace: Trace, device: str) -> Iterator[tuple[int, int, int]]:
    """The low bits of addresses that a GPU's code depends on: which array, a size, and the remainder."""
    for number, given in enumerate(trace.given):
        buffer = trace.graph.buffers[given.buffer]
        if given.device == device:
            if math.gcd(given.address, *buffer.layout.strides) % buffer.layout.dtype.itemsize:
                raise Error(f"{buffer.name} is not aligned to its elements, which a GPU needs. Pass a copy.")
            size = WIDEST_ACCESS if given.written else buffer.layout.dtype.itemsize
            yield number, size, given.address % size


def _cuda(device: str) -> Any:
    from bitforbit.core import devices

    devices.resolve(device)  # It says what to install, where importing would only fail.
    return importlib.import_module("bitforbit.fuse.runtime.cuda")


def interpret(trace: Trace, arrays: Sequence[Any], scalars: Sequence[Any]) -> tuple[list[Any], Library]:
    """The reference's way to run a graph."""
    library, device = place(trace)
    if device != "cpu":
        raise Error(
            f"The reference runs on the CPU, and these arrays are on {device}. Pass copies on the CPU."
        )
    made = [library.empty(trace.graph.buffers[each].layout, device) for each in trace.results]
    memory = {
        each.buffer: each.library.download(array) for each, array in zip(trace.given, arrays, strict=True)
    }
    reference.run(
        trace.graph, memory | dict(zip(trace.results, map(library.download, made), strict=True)), scalars
    )
    return made, library
