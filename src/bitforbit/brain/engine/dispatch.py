"""Runs a plan on the reference, the CPU or a GPU."""

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine import scheduler
from bitforbit.brain.engine.backend import Engine
from bitforbit.brain.engine.batch import Batch, Counting, by_reference, counts_of
from bitforbit.brain.engine.cpu.backend import Cpu
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import Store
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.core.devices import Device
from bitforbit.core.progress import Progress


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
    if device.kind == "reference":
        return [by_reference(cns, plan, store, trial, progress, counting) for trial in range(plan.trials)], 0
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
