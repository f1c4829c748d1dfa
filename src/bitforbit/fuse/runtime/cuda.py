"""A plan on a GPU: its kernels, queued on the caller's stream. Nothing waits, so a call can be captured."""

from collections.abc import Callable, Sequence

from bitforbit.core import cuda, devices, nvrtc, pool
from bitforbit.fuse.codegen import cuda as cuda_source
from bitforbit.fuse.ir.graph import Graph
from bitforbit.fuse.plan.planner import Plan
from bitforbit.fuse.tracer.guard_code import Recipe


def program(
    graph: Graph, plan: Plan, given: Sequence[int], aligned: frozenset[int], device: str
) -> Callable[..., None]:
    """It takes the addresses of the `given` buffers and of the workspace, the scalars and a stream."""
    gpu, text = cuda.gpu(devices.resolve(device).index), Recipe()
    sources = cuda_source.launches(plan.kernels, aligned)
    texts = list(dict.fromkeys(source.text for source in sources))
    # NVRTC lets go of Python, so kernels compile side by side, into the cache.
    pool.for_each(lambda number: nvrtc.cubin(texts[number], gpu.capability), len(texts), pool.thread_count())

    words = [f"w{number}" for number in range(len(given))]
    address = dict(zip(given, words, strict=True))
    address |= {buffer: f"workspace + {offset}" for buffer, offset in plan.offsets.items()}
    launches = [f"s{i} = {text.hold(dtype.type)}(scalars[{i}])" for i, dtype in enumerate(graph.scalars)]
    with gpu.current():
        for source in sources:
            kernel = getattr(gpu.module(source.text), cuda_source.NAME)
            launch = text.hold(kernel.on_stream(source.blocks, source.threads, early=source.early))
            arguments = [*map(address.__getitem__, source.buffers), *(f"s{i}" for i in source.scalars)]
            launches.append(f"{launch}(stream, {', '.join(arguments)})")
    body = [f"    {line}" for line in [*launches, "return"]]
    lines = [f"if {text.hold(gpu.is_selected)}():", *body, f"with {text.hold(gpu.selected)}():", *body]
    return text.defined(", ".join([*words, "workspace", "scalars", "stream"]), lines)
