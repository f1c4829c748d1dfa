"""Measurements that leave a worker slower or broken, and therefore come after its timed calls."""

import functools
import statistics
import sys
from collections.abc import Sequence

from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.trees import Value, freeze
from bitforbit.audit.gpu import driver, graph_capture
from bitforbit.audit.profiler.census import census
from bitforbit.audit.tracing import Trace, tracing
from bitforbit.audit.worker.runner import Runner, user_code

_REPLAYS = 15
_STALL_MS = 1  # The stream stalls while the host queues a replay, so that no launch gap is timed.


def compiler_counts(_: Runner) -> dict[str, int] | None:
    """What `torch.compile` has done in this process, if it was asked to do anything."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    frames, graphs_made = counters.get("frames", {}), counters.get("stats", {}).get("unique_graphs", 0)
    if not (frames.get("total") or graphs_made):
        return None
    return {
        "graphs": graphs_made,
        "graph breaks": sum(counters.get("graph_break", {}).values()),
        "frames given up": frames.get("total", 0) - frames.get("ok", 0),
    }


def trace(runner: Runner, case: Case) -> Trace:
    placed = runner.place(case)
    with tracing(min(runner.gpus(), default=0)) as recorder, user_code():
        result = runner.invoke(placed.arguments)
        if jax := sys.modules.get("jax"):
            jax.block_until_ready(result)
    return recorder.trace


def watched_calls(runner: Runner, case: Case, targets: Sequence[str]) -> dict[str, int]:
    placed = runner.place(case)
    with census({str(i): target for i, target in enumerate(targets)}) as counts, user_code():
        runner.invoke(placed.arguments)
    return {target: counts.calls[str(i)] for i, target in enumerate(targets)}


def graph_times(runner: Runner, case: Case, other: Case) -> tuple[Value, float, float] | None:
    """Capture `case` and replay it on `other`'s values. Returns that output, and the warm and cold times."""
    placed = runner.place(case)
    devices = {(array.framework.name, array.framework.device(array.buffer)) for array in placed.arrays}
    on_gpu = {library for library, device in devices if device != "cpu"}
    if len(on_gpu) != 1 or "jax" in on_gpu:
        return None
    context, times = driver.contexts()[0], {False: list[float](), True: list[float]()}
    with user_code():
        call = functools.partial(runner.invoke, placed.arguments)
        replay, (result, _stream) = graph_capture.captured(on_gpu.pop(), call)
        if not placed.copy_values_from(runner.place(other)):
            return None
        replay()
        driver.synchronize()
        output = runner.store.put(freeze(runner.compared_output(placed, result)))
        for cold, samples_s in times.items():
            for _ in range(_REPLAYS):
                if cold:
                    context.evict()
                context.delay(_STALL_MS)
                context.mark(0)
                replay()
                context.mark(1)
                samples_s.append(context.marked_s())
    return output, statistics.median(times[False]), statistics.median(times[True])
