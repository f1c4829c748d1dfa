"""What a call would do: its kernels, the bytes that they move, and what they keep in memory."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.core.text import counted
from bitforbit.fuse.codegen import cuda, cuda_routine
from bitforbit.fuse.plan import indices, planner
from bitforbit.fuse.plan.statements import Product, Statement
from bitforbit.fuse.plan.sweeps import Pass
from bitforbit.fuse.plan.terms import Access, Kernel
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer.trace import Trace


@dataclass(frozen=True)
class KernelSummary:
    """One kernel of a plan. Its bytes count each element once, however often it is used.

    Attributes:
        loops: The length of each loop, from the outermost.
        operations: The number of element-wise operations at each point.
        reads: The names of the arrays that it reads.
        writes: The names of the arrays that it writes.
        bytes_read: The bytes that it reads.
        bytes_written: The bytes that it writes.
        source: Its LLVM IR or CUDA C++.
        runs: How often a call runs it, as in a long loop. `loops` are then the first run's, and the bytes are
            those of all.
    """

    loops: tuple[int, ...]
    operations: int
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    bytes_read: int
    bytes_written: int
    source: str = field(repr=False)
    runs: int = 1


@dataclass(frozen=True)
class Materialised:
    """A value that is not fused: one kernel writes it for a later one to read.

    Attributes:
        name: What it is, with the line of your code that made it.
        shape: Its shape.
        dtype: The name of its element type.
        temporary_bytes: The size of its temporary buffer; 0 if it is written to an output.
        reason: Why it was not inlined.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    temporary_bytes: int
    reason: str


@dataclass(frozen=True)
class Cut:
    """A place where kernels must finish before the function's Python goes on. Nothing fuses across it.

    Attributes:
        line: The file and line of your code.
        reason: What needs the values there.
        after: The number of kernels that come before it.
        times: How often the call came to it after those same kernels, as in a loop.
    """

    line: str
    reason: str
    after: int
    times: int


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plan of one call, as `Fused.explain` returns it. Printing it shows the summary and the sources.

    Attributes:
        name: The function's name.
        device: The device that the sources are for.
        kernels: The kernels, in the order in which they run.
        materialised: The values that one kernel writes for another.
        workspace_bytes: The memory that the temporaries share. On a CPU the function keeps it between calls.
        pinned: The lines at which a number's value is part of the trace, so that another value traces again.
        cuts: The places where Python waits for kernels.
        runs_python: Why every call runs the function's Python; empty if later calls skip it.
    """

    name: str
    device: str
    kernels: tuple[KernelSummary, ...]
    materialised: tuple[Materialised, ...]
    workspace_bytes: int
    pinned: tuple[str, ...]
    cuts: tuple[Cut, ...] = ()
    runs_python: str = ""

    @property
    def bytes_moved(self) -> int:
        """The bytes that all the kernels read and write."""
        return sum(kernel.bytes_read + kernel.bytes_written for kernel in self.kernels)

    @property
    def summary(self) -> str:
        """The plan in a few lines, without the sources."""
        count = counted(len(self.kernels), "kernel")
        lines = [
            f"{self.name} on {self.device}: {count}, {self.bytes_moved:,} bytes moved, "
            f"{self.workspace_bytes:,} bytes of temporaries"
        ]
        cuts = [
            (cut.after, f"Cut at {cut.line}: {cut.reason}" + f", {cut.times:,} times" * (cut.times > 1))
            for cut in self.cuts
        ]
        for number, kernel in enumerate(self.kernels):
            lines += [text for after, text in cuts if after == number]
            points = " x ".join(map(str, kernel.loops))
            runs = f", {kernel.runs:,} times" * (kernel.runs > 1)
            lines.append(f"Kernel {number}: {points} points, {kernel.operations} operations each{runs}")
            lines.append(f"  reads {kernel.bytes_read:,} bytes: {', '.join(kernel.reads) or 'nothing'}")
            lines.append(f"  writes {kernel.bytes_written:,} bytes: {', '.join(kernel.writes)}")
        lines += [text for after, text in cuts if after == len(self.kernels)]
        lines += [
            f"Materialised: {value.name}, {value.dtype}{list(value.shape)}, as {value.reason}"
            for value in self.materialised
        ]
        lines += [f"A number decides a shape or the like at {', '.join(self.pinned)}"] if self.pinned else []
        lines += [f"Its Python runs at every call, because {self.runs_python}"] if self.runs_python else []
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary

    def __str__(self) -> str:
        sources = (
            f"Source of kernel {number}:\n{kernel.source}" for number, kernel in enumerate(self.kernels)
        )
        return "\n\n".join([self.summary, *sources])


def explain_run(
    name: str, segments: list[tuple[Trace, str, str]], device: str | None, why: str
) -> Explanation:
    """Explain a real run, from each segment with the line and reason of its end. Repeats are shown once."""
    times = Counter((id(trace), line, reason) for trace, line, reason in segments)
    traces = {id(trace): trace for trace, *_ in segments}
    parts, cuts = list[Explanation](), []
    for (trace, line, reason), count in times.items():
        parts.append(explain(name, traces[trace], device))
        cuts += [Cut(line, reason, sum(len(part.kernels) for part in parts), count)] if reason else []
    return Explanation(
        name,
        parts[-1].device if parts else device or "cpu",
        tuple(kernel for part in parts for kernel in part.kernels),
        tuple(value for part in parts for value in part.materialised),
        max((part.workspace_bytes for part in parts), default=0),
        (),
        tuple(cuts),
        why,
    )


def explain(name: str, trace: Trace, device: str | None) -> Explanation:
    device = executor.choose_device(trace)[1] if device is None else device
    plan = planner.plan(trace.graph, False, device != "cpu")
    if device != "cpu" and str(device).partition(":")[0] != "cuda":
        raise Error(f"There is no device {device!r} to explain. Choose cpu or cuda.")
    used = {buffer for step in plan.steps for buffer in step.buffers}
    materialised = []
    for number, reason in plan.reasons.items():
        if number in used:
            label, layout = plan.buffers[number].name, plan.buffers[number].layout
            nbytes = layout.nbytes if number in plan.offsets else 0
            materialised.append(Materialised(label, layout.shape, str(layout.dtype), nbytes, reason))
    pinned = tuple(filter(None, trace.pinned))
    shared: dict[Any, list[Any]] = {}  # The steps that run each piece of code.
    for step in plan.steps:
        code = (
            step.routine
            if isinstance(step, Statement)
            else step.layouts[0].dtype
            if isinstance(step, Product)
            else id(step)
        )
        shared.setdefault(code, []).append(step)
    kernels = (
        _summary(plan, steps[0], source)
        if isinstance(steps[0], Kernel)
        else _pass_summary(plan, steps[0], source)
        if isinstance(steps[0], Pass)
        else _shared_summary(plan, steps, source)
        for steps in shared.values()
        for source in [_source(steps[0], device, executor.aligned(trace, plan))]
    )
    return Explanation(name, device, tuple(kernels), tuple(materialised), plan.workspace_bytes, pinned)


def _source(step: planner.Step, device: str, aligned: frozenset[int]) -> str:
    if isinstance(step, Product):
        return "The matrix product, which is built in."
    if isinstance(step, Pass):
        return cuda.sweeping(step, aligned).text
    if device != "cpu":
        return (
            cuda.source(step, aligned).text if isinstance(step, Kernel) else cuda_routine.source(step.routine)
        )
    # Imported here, since a GPU's source needs no LLVM.
    from bitforbit.core.llvm import vector_bytes
    from bitforbit.fuse.codegen import llvm, llvm_routine

    if isinstance(step, Kernel):
        return llvm.source(step, vector_bytes()).text
    return llvm_routine.source(step.routine, vector_bytes())


def _shared_summary(plan: planner.Plan, steps: list[Any], source: str) -> KernelSummary:
    """Summarise a kernel that takes its lengths and addresses at run time."""
    first, reads, writes = steps[0], Counter[int](), Counter[int]()
    for step in steps:
        *loads, (target, nbytes) = _accesses(step)
        writes[target] += nbytes
        for buffer, nbytes in loads:
            reads[buffer] += nbytes
    if isinstance(first, Product):
        loops, count = (*first.layouts[0].shape, first.layouts[1].shape[-1]), 1
    else:
        loops, count = tuple(first.lengths), sum(each.kind == "apply" for each in first.routine.instructions)
    read, written = (
        tuple(
            dict.fromkeys(plan.buffers[k].name if 0 <= k < len(plan.buffers) else "a value" for k in counts)
        )
        for counts in (reads, writes)
    )
    return KernelSummary(loops, count, read, written, reads.total(), writes.total(), source, len(steps))


def _pass_summary(plan: planner.Plan, step: Pass, source: str) -> KernelSummary:
    sides = step.loads.values(), step.stores
    read, written = (tuple(dict.fromkeys(plan.buffers[k].name for k in side)) for side in sides)
    bytes_read, bytes_written = (sum(step.layouts[k].nbytes for k in side) for side in sides)
    return KernelSummary(step.grid, len(step.operands), read, written, bytes_read, bytes_written, source)


def _accesses(step: Statement | Product) -> list[tuple[int, int]]:
    """Return the buffer and the bytes of each thing that a step reads, and then of what it writes."""
    if isinstance(step, Product):
        result, *factors = zip(step.sources, (layout.nbytes for layout in step.layouts), strict=True)
        return [*factors, result]
    found, word = [], (loops := step.routine.loops)
    for each in step.routine.instructions:
        is_strided = each.kind in ("load", "index")
        strides = step.numbers[word + 1 : word + 1 + loops] if is_strided else [1] * loops
        if each.kind in ("load", "gather"):
            points = math.prod(length for length, stride in zip(step.lengths, strides, strict=True) if stride)
            found.append((step.sources[word], points * each.dtype.itemsize))
        word += (each.kind != "apply") + loops * is_strided
    return found


def _summary(plan: planner.Plan, kernel: Kernel, source: str) -> KernelSummary:
    reads = _bytes(plan, kernel, [term.value for term in kernel.loads])
    writes = _bytes(plan, kernel, [store.access for store in kernel.stores])
    read, written = (tuple(dict.fromkeys(plan.buffers[k].name for k in counts)) for counts in (reads, writes))
    count = sum(term.kind == "apply" for term in kernel.terms)
    return KernelSummary(
        tuple(map(len, kernel.box)), count, read, written, sum(reads.values()), sum(writes.values()), source
    )


def _bytes(plan: planner.Plan, kernel: Kernel, accesses: list[Access]) -> dict[int, int]:
    """Count the bytes by buffer. Accesses that differ by whole loop steps count as the same elements."""
    points: dict[int, dict[tuple, int]] = {}
    for buffer, offset, _ in accesses:
        values = offset.values(kernel.box)
        key = offset.terms, offset.constant % values.step if offset.terms else offset.constant
        loops = (kernel.box[variable] for variable in set(offset.variables()))
        points.setdefault(buffer, {})[key] = indices.volume(loops)
    nbytes = {}
    for buffer, counts in points.items():
        layout = plan.buffers[buffer].layout
        nbytes[buffer] = min(layout.nbytes, layout.dtype.itemsize * sum(counts.values()))
    return nbytes
