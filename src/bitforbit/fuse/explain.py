"""What a call would do: its kernels, the bytes that they move, and what they keep in memory."""

import importlib
from dataclasses import dataclass

from bitforbit.core.errors import Error
from bitforbit.core.text import counted
from bitforbit.fuse.codegen import cuda
from bitforbit.fuse.plan import indices, planner
from bitforbit.fuse.plan.terms import Access, Kernel
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer.trace import Trace


@dataclass(frozen=True)
class KernelSummary:
    """Bytes count each element once, however often it is used."""

    loops: tuple[int, ...]
    operations: int  # At each point.
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    bytes_read: int
    bytes_written: int
    source: str


@dataclass(frozen=True)
class Materialised:
    """A value that one kernel writes for a later one to read."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    temporary_bytes: int  # 0 if it is written to an output.
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    device: str
    kernels: tuple[KernelSummary, ...]
    materialised: tuple[Materialised, ...]
    workspace_bytes: int  # Temporaries share it.
    pinned: tuple[str, ...]  # Lines that need a number's value, so that another value is traced anew.

    @property
    def bytes_moved(self) -> int:
        return sum(each.bytes_read + each.bytes_written for each in self.kernels)

    @property
    def summary(self) -> str:
        count = counted(len(self.kernels), "kernel")
        lines = [
            f"{self.name} on {self.device}: {count}, {self.bytes_moved:,} bytes moved, "
            f"{self.workspace_bytes:,} bytes of temporaries"
        ]
        for number, each in enumerate(self.kernels):
            points = " x ".join(map(str, each.loops))
            lines.append(f"Kernel {number}: {points} points, {each.operations} operations each")
            lines.append(f"  reads {each.bytes_read:,} bytes: {', '.join(each.reads) or 'nothing'}")
            lines.append(f"  writes {each.bytes_written:,} bytes: {', '.join(each.writes)}")
        lines += [
            f"Materialised: {each.name}, {each.dtype}{list(each.shape)}, as {each.reason}"
            for each in self.materialised
        ]
        lines += [f"A number decides a shape or the like at {', '.join(self.pinned)}"] if self.pinned else []
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary

    def __str__(self) -> str:
        sources = (f"Source of kernel {number}:\n{each.source}" for number, each in enumerate(self.kernels))
        return "\n\n".join([self.summary, *sources])


def explain(name: str, trace: Trace, device: str | None) -> Explanation:
    device, plan = executor.place(trace)[1] if device is None else device, planner.plan(trace.graph)
    if device == "cpu":
        sources = importlib.import_module("bitforbit.fuse.runtime.cpu").sources(plan)
    elif str(device).partition(":")[0] == "cuda":
        sources = [cuda.source(each, executor.aligned(trace, plan)).text for each in plan.kernels]
    else:
        raise Error(f"There is no device {device!r} to explain. Choose cpu or cuda.")
    used = {buffer for kernel in plan.kernels for buffer in kernel.buffers}
    kept = [
        (plan.buffers[number], number in plan.offsets, why)
        for number, why in plan.reasons.items()
        if number in used
    ]
    materialised = [
        Materialised(
            buffer.name, buffer.layout.shape, str(buffer.layout.dtype), buffer.layout.nbytes * temporary, why
        )
        for buffer, temporary, why in kept
    ]
    kernels = (_summary(plan, *each) for each in zip(plan.kernels, sources, strict=True))
    return Explanation(
        name,
        device,
        tuple(kernels),
        tuple(materialised),
        plan.workspace_bytes,
        tuple(filter(None, trace.pinned)),
    )


def _summary(plan: planner.Plan, kernel: Kernel, source: str) -> KernelSummary:
    reads = _bytes(plan, kernel, [term.value for term in kernel.loads])
    writes = _bytes(plan, kernel, [store.access for store in kernel.stores])
    read, written = (tuple(dict.fromkeys(plan.buffers[k].name for k in each)) for each in (reads, writes))
    count = sum(term.kind == "apply" for term in kernel.terms)
    return KernelSummary(
        tuple(map(len, kernel.box)), count, read, written, sum(reads.values()), sum(writes.values()), source
    )


def _bytes(plan: planner.Plan, kernel: Kernel, accesses: list[Access]) -> dict[int, int]:
    """Accesses that differ by whole steps of their loops are taken to cover the same elements."""
    points: dict[int, dict[tuple, int]] = {}
    for buffer, offset, _ in accesses:
        values = offset.values(kernel.box)
        key = offset.terms, offset.constant % values.step if offset.terms else offset.constant
        points.setdefault(buffer, {})[key] = indices.volume(
            kernel.box[each] for each in set(offset.variables())
        )
    layouts = {buffer: plan.buffers[buffer].layout for buffer in points}
    return {
        k: min(layouts[k].nbytes, layouts[k].dtype.itemsize * sum(each.values()))
        for k, each in points.items()
    }
