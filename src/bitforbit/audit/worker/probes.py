"""Questions about an implementation. Those that leave a worker slower or broken come after timing."""

import statistics
import sys
from collections.abc import Sequence

from bitforbit.audit.data.frameworks import FRAMEWORKS
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.trees import Value, freeze
from bitforbit.audit.gpu import driver, graph_capture
from bitforbit.audit.profiler.census import census
from bitforbit.audit.tracing import Trace, tracing
from bitforbit.audit.worker import backward, labels
from bitforbit.audit.worker.exceptions import user_code
from bitforbit.audit.worker.runner import Runner
from bitforbit.audit.worker.weights import Pairing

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


def synchronize(_: Runner) -> None:
    driver.synchronize()


def pairing(runner: Runner, case: Case) -> Pairing:
    runner.select(case.inputs.sizes)
    return runner.weights.pairing(case.inputs.weights)


def uses_other_arrays(runner: Runner, case: Case) -> bool:
    """Whether the result depends on arrays that the model holds beside its paired weights."""
    before = runner.call(case).output
    with runner.weights.others_spoilt():
        return runner.call(case).output != before


def is_training(runner: Runner, case: Case) -> bool:
    """Whether it is a model in training mode, with gradients switched on."""
    runner.select(case.inputs.sizes)
    return runner.weights.training and sys.modules["torch"].is_grad_enabled()


def has_eval_mode(runner: Runner, case: Case) -> bool:
    """Whether it is a model in training mode. A function may refer to one, and not use its mode."""
    runner.select(case.inputs.sizes)
    return runner.weights.is_model and runner.weights.training


def ignored_labels(runner: Runner, case: Case) -> dict[int, int]:
    """Return the label that a PyTorch loss ignores, for each array that holds its targets."""
    placed = runner.place(case)
    tensors = {number: view for number, view in enumerate(placed.views) if FRAMEWORKS["torch"].owns(view)}
    with user_code():
        return labels.ignored_labels(runner.ready(placed), tensors) if tensors else {}


def derivatives(runner: Runner, case: Case, needed: bool) -> backward.Derivatives:
    if not needed and compiler_counts(runner) and not backward.defines_functions():
        return backward.Derivatives()  # Trying would make it compile again.
    placed = runner.place(case)
    runner.reset(placed)
    with user_code():
        return backward.derivatives(runner.forward, placed, runner.weights, needed)


def trace(runner: Runner, case: Case) -> Trace:
    call = runner.ready(runner.place(case))
    driver.synchronize()
    with tracing(min(runner.gpus(), default=0)) as recorder, user_code():
        result = call()
        if jax := sys.modules.get("jax"):
            jax.block_until_ready(result)
    return recorder.trace


def watched_calls(runner: Runner, case: Case, targets: Sequence[str]) -> dict[str, int]:
    call = runner.ready(runner.place(case))
    with census({str(i): target for i, target in enumerate(targets)}) as counts, user_code():
        call()
    return {target: counts.calls[str(i)] for i, target in enumerate(targets)}


def graph_times(runner: Runner, case: Case, other: Case) -> tuple[Value, float, float] | None:
    """Capture `case` and replay it on `other`'s values. Returns that output, and the warm and cold times."""
    placed = runner.place(case)
    on_gpu = {buffer.framework.name for buffer in placed.buffers if buffer.device != "cpu"}
    if len(on_gpu) != 1 or "jax" in on_gpu:
        return None
    context, times = driver.contexts()[0], {False: list[float](), True: list[float]()}
    with user_code():
        replay, (result, _stream) = graph_capture.captured(on_gpu.pop(), runner.ready(placed))
        if not placed.copy_values_from(runner.place(other)):
            return None
        runner.reset(placed)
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
