"""A plan on a GPU: its kernels, queued on the caller's stream. Nothing waits, so a call can be captured."""

from collections.abc import Callable, Sequence

from bitforbit.core import cuda, devices, nvrtc, pool
from bitforbit.fuse.codegen import cuda as cuda_source
from bitforbit.fuse.ir.graph import Graph
from bitforbit.fuse.plan.planner import Plan
from bitforbit.fuse.tracer.guard_code import GuardCode


def program(
    graph: Graph, plan: Plan, given: Sequence[int], aligned: frozenset[int], device: str
) -> Callable[..., None]:
    """Compile a plan to a function of the `given` buffers' addresses, the workspace, scalars and a stream."""
    gpu, code = cuda.gpu(devices.resolve(device).index), GuardCode()
    sources = cuda_source.launches(plan.kernels, aligned)
    texts = list(dict.fromkeys(source.text for source in sources))
    # NVRTC releases the GIL, so kernels compile in parallel, into the cache.
    pool.for_each(lambda number: nvrtc.cubin(texts[number], gpu.capability), len(texts), pool.thread_count())

    words = [f"w{number}" for number in range(len(given))]
    address = dict(zip(given, words, strict=True))
    address |= {buffer: f"workspace + {offset}" for buffer, offset in plan.offsets.items()}
    launches = [f"s{i} = {code.bind(dtype.type)}(scalars[{i}])" for i, dtype in enumerate(graph.scalars)]
    with gpu.current():
        for source in sources:
            kernel = getattr(gpu.module(source.text), cuda_source.NAME)
            launch = code.bind(kernel.on_stream(source.blocks, source.threads, early=source.early))
            arguments = [*map(address.__getitem__, source.buffers), *(f"s{i}" for i in source.scalars)]
            launches.append(f"{launch}(stream, {', '.join(arguments)})")
    body = [f"    {line}" for line in [*launches, "return"]]
    lines = [f"if {code.bind(gpu.is_selected)}():", *body, f"with {code.bind(gpu.selected)}():", *body]
    return code.defined(", ".join([*words, "workspace", "scalars", "stream"]), lines)
