"""Runs a plan on the reference, the CPU or a GPU."""

from dataclasses import replace

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine import baseline, scheduler
from bitforbit.brain.engine.backend import Engine
from bitforbit.brain.engine.batch import Batch, Counting, by_reference, counts_of
from bitforbit.brain.engine.cpu.backend import Cpu
from bitforbit.brain.engine.graded import runs as graded_runs
from bitforbit.brain.engine.plan import Plan, plan_of
from bitforbit.brain.engine.spike_log import Store
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.request import Request
from bitforbit.core.devices import Device
from bitforbit.core.progress import Progress, quiet


def execute(
    cns: Connectome,
    plan: Plan,
    device: Device,
    threads: int,
    store: Store,
    progress: Progress,
    counting: Counting = counts_of,
    control: Batch | None = None,
) -> tuple[list[Batch], int]:
    """Simulate all of a plan's trials. Returns their batches, and the bytes of GPU memory in use."""
    batches, device_bytes = _simulate(cns, plan, device, threads, store, progress, counting, control)
    late, neuron = np.concatenate([batch.late_spikes for batch in batches]), plan.request.neuron
    if not late.any() or not plan.request.definition or (neuron.linear and neuron.linear.is_silent):
        return batches, device_bytes

    def count_late(request: Request, window: range) -> np.ndarray:
        other = replace(plan_of(cns, request), ignition_window=window)
        found, _ = _simulate(cns, other, device, threads, Store(None), quiet, lambda *_: np.zeros(0), None)
        return np.concatenate([batch.late_spikes for batch in found])

    expected = baseline.allowed(cns, plan, device.name, late, count_late)
    excess = np.split(
        np.maximum(late - expected, 0), np.cumsum([batch.late_spikes.size for batch in batches])
    )
    return [
        replace(batch, late_spikes=part) for batch, part in zip(batches, excess, strict=False)
    ], device_bytes


def _simulate(
    cns: Connectome,
    plan: Plan,
    device: Device,
    threads: int,
    store: Store,
    progress: Progress,
    counting: Counting,
    control: Batch | None,
) -> tuple[list[Batch], int]:
    if device.kind == "reference":
        return [by_reference(cns, plan, store, trial, progress, counting) for trial in range(plan.trials)], 0
    if plan.request.graded:
        return graded_runs.batches(cns, plan, device, threads, store, progress, counting)
    engine: Engine
    if device.kind == "cpu":
        engine = Cpu(graph_of(cns), plan, threads)
    else:
        from bitforbit.brain.engine.cuda.backend import Cuda

        engine = Cuda(graph_of(cns), plan, device.index)
    with engine.running():
        return list(
            scheduler.batches(engine, plan, store, progress, control, counting)
        ), engine.device_bytes()
