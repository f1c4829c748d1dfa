"""A plan on a GPU: launches on the caller's stream. Nothing waits, so a call can be captured."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from bitforbit.core import cuda, devices, nvrtc, pool
from bitforbit.core.matmul import cuda as matmul
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen import cuda as cuda_source
from bitforbit.fuse.codegen import cuda_routine
from bitforbit.fuse.codegen.cuda import Source
from bitforbit.fuse.ir.graph import Graph
from bitforbit.fuse.plan.planner import Plan
from bitforbit.fuse.plan.statements import Product, Statement
from bitforbit.fuse.plan.values import NOTHING, WORKSPACE
from bitforbit.fuse.runtime import sources_seen, words
from bitforbit.fuse.runtime.words import Slot
from bitforbit.fuse.tracer.guard_code import GuardCode

_ALIGNMENT = 256  # bytes

Launch = tuple[Callable[..., None], list[Slot]]  # A function of the stream and of words.

_routine_source = functools.lru_cache(1024)(cuda_routine.source)
_product = functools.lru_cache(4096)(matmul.Product)


@functools.lru_cache(4096)
def _launcher(gpu: cuda.Gpu, text: str, blocks: int) -> Callable[..., None]:
    return getattr(gpu.module(text), cuda_source.NAME).on_stream(blocks, cuda_routine.THREADS)


class Program:
    """`run` takes the `given` buffers' addresses, the workspace's, the scalars and a stream."""

    def __init__(
        self, graph: Graph, plan: Plan, given: Sequence[int], aligned: frozenset[int], device: str
    ) -> None:
        self._gpu = gpu = cuda.gpu(devices.resolve(device).index)
        self._slots, self.workspace_bytes = words.slots(plan, given, len(graph.scalars)), plan.workspace_bytes
        self._scratch = ceil_div(plan.workspace_bytes, _ALIGNMENT) * _ALIGNMENT
        steps = cuda_source.steps(plan, aligned)
        self._compile(steps)

        code, names = GuardCode(), [f"w{number}" for number in range(len(given))]
        parameters = ", ".join([*names, "workspace", "scalars", "stream"])
        address = dict(zip(given, names, strict=True))
        address |= {buffer: f"workspace + {offset}" for buffer, offset in plan.offsets.items()}
        used = sorted({position for step in steps if isinstance(step, Source) for position in step.scalars})
        lines = [f"s{i} = {code.bind(graph.scalars[i].type)}(scalars[{i}])" for i in used]
        with gpu.current():
            for fused, run in itertools.groupby(steps, lambda step: isinstance(step, Source)):
                alike: list[Any] = list(run)
                for source in alike if fused else ():
                    kernel = getattr(gpu.module(source.text), cuda_source.NAME)
                    launch = code.bind(kernel.on_stream(source.blocks, source.threads, early=source.early))
                    passed = [*map(address.__getitem__, source.buffers), *(f"s{i}" for i in source.scalars)]
                    lines.append(f"{launch}(stream, {', '.join(passed)})")
                if not fused:
                    launches = [launch for step in alike for launch in self._launches(step)]
                    queue = functools.partial(_queue, launches, words.codes(graph.scalars))
                    lines.append(f"{code.bind(queue)}({parameters})")
        body = [f"    {line}" for line in [*lines, "return"]]
        lines = [f"if {code.bind(gpu.is_selected)}():", *body, f"with {code.bind(gpu.selected)}():", *body]
        self.run = code.defined(parameters, lines)

    def _compile(self, steps: list[Any]) -> None:
        """NVRTC releases the GIL, so kernels compile in parallel, into the cache."""
        texts = {step.text for step in steps if isinstance(step, Source)}
        texts |= set(map(_routine_source, {step.routine for step in steps if isinstance(step, Statement)}))
        new = [text for text in texts if hash(text) not in sources_seen]
        pool.for_each(lambda n: nvrtc.cubin(new[n], self._gpu.capability), len(new), pool.thread_count())
        sources_seen.update(map(hash, new))

    def _launches(self, step: Statement | Product) -> list[Launch]:
        def slots(sources: Sequence[int], numbers: Sequence[int]) -> list[Slot]:
            pairs = zip(map(self._slots.__getitem__, sources), numbers, strict=True)
            return [(position, offset + number) for (position, offset), number in pairs]

        if isinstance(step, Product):
            product = _product(*step.layouts, self._gpu)
            if product.workspace_bytes:
                self.workspace_bytes = max(self.workspace_bytes, self._scratch + product.workspace_bytes)
            return [(product, slots([*step.sources, WORKSPACE], [*step.numbers, self._scratch]))]
        text, sources = _routine_source(step.routine), [NOTHING, NOTHING, *step.sources]
        return [
            (_launcher(self._gpu, text, blocks), slots(sources, [*points, *step.numbers]))
            for blocks, *points in cuda_routine.launches(step)
        ]


def _queue(launches: list[Launch], codes: str, *arguments: Any) -> None:
    *addresses, scalars, stream = arguments
    given = [*addresses, *struct.unpack(f"={len(codes)}q", struct.pack(f"={codes}", *scalars)), 0]
    for launch, slots in launches:
        launch(stream, *[given[position] + offset for position, offset in slots])
