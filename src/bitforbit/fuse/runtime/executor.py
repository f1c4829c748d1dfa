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
from bitforbit.fuse.runtime import sources_seen
from bitforbit.fuse.tracer.guard_code import GuardCode, listed
from bitforbit.fuse.tracer.trace import Trace

_LINE = 64  # bytes
_MAX_KNOWN = 64  # sets of addresses

Workspace = tuple[np.ndarray, int]  # Memory, and an aligned address in it.
Runner = Callable[[tuple, tuple], Any]  # Of the arrays and the scalars.


def choose_device(trace: Trace) -> tuple[Library, str]:
    """Choose where the kernels run. Host constants and single numbers follow the arguments to a GPU."""
    leader = max(trace.inputs, key=lambda x: (x.device != "cpu", x.library is not NUMPY), default=None)
    for array in trace.inputs:
        buffer = trace.graph.buffers[array.buffer]
        follows = array.device == "cpu" and not array.written and (array.captured or not buffer.layout.shape)
        if leader and array.device != leader.device and not follows:
            other = trace.graph.buffers[leader.buffer].name
            raise Error(
                f"{buffer.name} is on {array.device} and {other} on {leader.device}. Move one of them."
            )
    return (leader.library, leader.device) if leader else (NUMPY, "cpu")


def aligned(trace: Trace, plan: planner.Plan) -> frozenset[int]:
    """The written buffers that start at a multiple of a GPU's widest access."""
    unaligned = {arg.buffer for arg in trace.inputs if arg.address % WIDEST_ACCESS or not arg.written}
    return frozenset(range(len(plan.buffers))) - unaligned


def _layouts(trace: Trace) -> list[Layout]:
    return [trace.graph.buffers[array.buffer].layout for array in trace.inputs]


class Overlaps:
    """How the arguments overlapped when they were traced. The trace is valid only for the same overlaps."""

    def __init__(self, trace: Trace) -> None:
        self._inputs, layouts = trace.inputs, _layouts(trace)
        self._spans = [(*layout.span, number) for number, layout in enumerate(layouts) if layout.nbytes]
        storages = {id(arg.storage) for arg in trace.inputs}
        if len(storages) == len(trace.inputs) and not any(arg.written for arg in trace.inputs):
            self._spans = []
        self.traced = self.among([arg.address for arg in trace.inputs])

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
        """List the overlaps that matter: with a written array, or between arrays that were traced as one."""
        pairs, inputs = [], self._inputs
        for start, (_, high, first) in enumerate(spans):
            for low, _, second in spans[start + 1 :]:
                if low >= high:
                    break
                a, b = sorted((first, second))
                if inputs[a].written or inputs[b].written or inputs[a].storage is inputs[b].storage:
                    pairs.append((a, b, addresses[b] - addresses[a]))
        return sorted(pairs)


class _Addresses:
    """Remembers the sets of addresses that a trace is valid for. A time loop meets the same few."""

    def __init__(self, trace: Trace, device: str) -> None:
        self.known: set[tuple[int, ...]] = set()
        self.overlaps = Overlaps(trace)
        self._alignments = [] if device == "cpu" else list(_alignments(trace, device))

    def fit(self, addresses: tuple[int, ...]) -> bool:
        if self.overlaps.among(addresses) != self.overlaps.traced:
            return False
        if any(addresses[number] % size != rest for number, size, rest in self._alignments):
            return False
        if len(self.known) >= _MAX_KNOWN:
            self.known.clear()
        self.known.add(addresses)
        return True


def kernels_loaded() -> int:
    """Count the kernels that this process has compiled, or read from the cache."""
    return len(sources_seen)


def runner(trace: Trace, threads: int | None, workspaces: list[Workspace], general: bool = False) -> Runner:
    """Generate the function that runs a trace. Python loops over its arrays would outlast small kernels.

    With `general`, its kernels also serve traces that differ in lengths, indices and constants.
    """
    graph, code = trace.graph, GuardCode()
    bind, (library, device) = code.bind, choose_device(trace)
    plan = planner.plan(graph, general, device != "cpu")
    addresses, address = _Addresses(trace, device), bind(library.address)
    tables = {k: buffer.table for k, buffer in enumerate(graph.buffers) if buffer.table is not None}
    uploaded = [library.upload(value, device) for value in tables.values()]
    bind(uploaded)  # Keeps them alive: the code has only their addresses.
    buffers = [*(arg.buffer for arg in trace.inputs), *trace.results, *tables]
    layouts = _layouts(trace)
    if device == "cpu":
        from bitforbit.fuse.runtime import cpu, ndarray_struct

        plain = all(arg.library is NUMPY for arg in trace.inputs) and not addresses.overlaps.traced
        written = [arg.written for arg in trace.inputs]
        expected = ndarray_struct.expected(layouts, written) if plain and ndarray_struct.READABLE else None
        program: Any = cpu.Program(graph, plan, buffers, threads, expected)
    else:
        program = _cuda(device).Program(graph, plan, buffers, aligned(trace, plan), device)

    arrays, words = ([f"{letter}{i}" for i in range(len(trace.inputs))] for letter in "aw")
    before, after, outputs = list[str](), list[str](), [f"m{i}" for i in range(len(trace.results))]
    if device == "cpu" and program.checks:
        words = ["id(arrays)", *["0"] * (len(arrays) - 1)]
    else:
        before += [f"{listed(arrays)} = arrays", *_checks(trace, layouts, bind)]
        read = (f"{bind(arg.library.address)}(a{i})" for i, arg in enumerate(trace.inputs))
        before.append(f"{listed(words)} = given = {listed(read)}")
        before.append(
            f"if given not in {bind(addresses.known)} and not {bind(addresses.fit)}(given): return MISS"
        )
    for i, arg in enumerate(trace.inputs):
        if arg.device != device:
            upload = functools.partial(_uploaded, arg.library, library, device)
            before.append(f"copy{i}, w{i} = {bind(upload)}(a{i})")
        if arg.written and arg.library is not NUMPY:
            after.append(f"{bind(arg.library.written)}(a{i})")
    for name, result in zip(outputs, trace.results, strict=True):
        before.append(f"{name} = {bind(library.maker(graph.buffers[result].layout, device))}()")
    words += [
        *(f"{address}({name})" for name in outputs),
        *(str(library.address(table)) for table in uploaded),
    ]

    if not program.workspace_bytes:
        words.append("0")
    elif device == "cpu":
        before.append(
            f"workspace = {bind(_take_workspace)}({bind(workspaces)}, {program.workspace_bytes + _LINE})"
        )
        words.append("workspace[1]")
        after.append(f"{bind(workspaces.append)}(workspace)")
    else:  # The library's pool knows the stream, and what a captured graph must keep.
        make = library.maker(Layout.dense(np.uint8, [program.workspace_bytes]), device)
        before.append(f"workspace = {bind(make)}()")
        words.append(f"{address}(workspace)")

    results = f"({listed(outputs)}, {bind(library)})"
    if device == "cpu":
        bind(program)
        before.append(f"ran = {bind(program.run)}({bind(program.pack)}({', '.join(words)}, *scalars))")
        results += " if ran else MISS"
    else:
        before.append(
            f"{bind(program.run)}({', '.join(words)}, scalars, {bind(library.stream_finder(device))}())"
        )
    return code.defined("arrays, scalars", [*before, *after, f"return {results}"])


def _checks(trace: Trace, layouts: Sequence[Layout], bind: Callable[[object], str]) -> Iterator[str]:
    """Yield the checks of NumPy's arrays. The guard function has checked the others."""
    for i, (array, layout) in enumerate(zip(trace.inputs, layouts, strict=True)):
        if array.library is NUMPY:
            yield f"if (a{i}.dtype, a{i}.shape, a{i}.strides) != {bind(tuple(layout))}: return MISS"
            if array.written:
                yield f"if not a{i}.flags.writeable: return MISS"


def _uploaded(source: Library, library: Library, device: str, array: Any) -> tuple[Any, int]:
    """Upload all the bytes that an array spans, since the kernels expect its strides."""
    host = source.download(array)
    low, high = NUMPY.layout(host).span
    raw = NUMPY.view(host, Layout(host.dtype, ((high - low) // host.itemsize,), (host.itemsize,)), low)
    copy = library.upload(raw, device)
    return copy, library.address(copy) - low


def _take_workspace(workspaces: list[Workspace], nbytes: int) -> Workspace:
    """Reuse the function's workspace if it is large enough. Fresh pages cost more than most kernels."""
    try:
        if len((workspace := workspaces.pop())[0]) >= nbytes:
            return workspace
    except IndexError:
        pass
    memory = np.empty(nbytes, np.uint8)
    return memory, ceil_div(NUMPY.address(memory), _LINE) * _LINE


def _alignments(trace: Trace, device: str) -> Iterator[tuple[int, int, int]]:
    """The low bits of addresses that a GPU's code depends on: which array, a size, and the remainder."""
    for number, array in enumerate(trace.inputs):
        buffer = trace.graph.buffers[array.buffer]
        if array.device == device:
            if math.gcd(array.address, *buffer.layout.strides) % buffer.layout.dtype.itemsize:
                raise Error(f"{buffer.name} is not aligned to its elements, which a GPU needs. Pass a copy.")
            size = WIDEST_ACCESS if array.written else buffer.layout.dtype.itemsize
            yield number, size, array.address % size


def _cuda(device: str) -> Any:
    from bitforbit.core import devices

    devices.resolve(device)  # It says what to install, where importing would only fail.
    return importlib.import_module("bitforbit.fuse.runtime.cuda")


def interpret(trace: Trace, arrays: Sequence[Any], scalars: Sequence[Any]) -> tuple[list[Any], Library]:
    """Run a trace with the reference interpreter."""
    library, device = choose_device(trace)
    if device != "cpu":
        raise Error(
            f"The reference runs on the CPU, and these arrays are on {device}. Pass copies on the CPU."
        )
    outputs = [library.empty(trace.graph.buffers[result].layout, device) for result in trace.results]
    memory = {
        arg.buffer: arg.library.download(array) for arg, array in zip(trace.inputs, arrays, strict=True)
    }
    reference.run(
        trace.graph, memory | dict(zip(trace.results, map(library.download, outputs), strict=True)), scalars
    )
    return outputs, library
