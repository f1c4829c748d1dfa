"""A GPU as a stepper. A call is one launch, which reads its rates on the host and reports there."""

import numpy as np

from bitforbit.brain.closed_loop.backend import LOGGED, NOW, TOTALS, Controls, Held, scale_of, tracking
from bitforbit.brain.closed_loop.cuda_source import THREADS, source
from bitforbit.brain.engine.cuda.backend import EVENTS_IN_LAUNCH, Cuda
from bitforbit.brain.engine.cuda.subgraph import ceil, resident
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.synapses import Graph

# These decide speed alone.
UNSPLIT_CELLS = 2048  # One block steps them faster than several meet.
MAX_BLOCKS = 2048  # of steps, in a launch


class CudaStepper:
    def __init__(self, graph: Graph, plan: Plan, index: int, trial: int, outputs: np.ndarray) -> None:
        self.engine, self._graph, self._plan, self._trial = Cuda(graph, plan, index), graph, plan, trial
        self._resident = resident(graph, index)
        self._gpu, memory = self._resident.gpu, self._resident.memory
        with self._gpu.current():
            self._kernel = self._gpu.module(
                source(plan.model, plan.window, graph.edges.dtype, plan.fires_once)
            ).loop
            self._ids = [memory.upload(each) for each in (plan.drive.id_low, plan.drive.id_high)]
            self._limits = memory.empty(plan.drive.cells.size, np.int64)
            self._silenced = memory.empty(0, np.int32)
            self._counted = memory.zeros(plan.cells, plan.model.dtype)
            self._bounds = memory.zeros(plan.cells, np.int64)
            self._tracking = memory.upload(tracking(plan))
            self._given_limits = self._gpu.mapped(plan.drive.cells.size, np.int64)
            self.report = self._gpu.mapped(TOTALS + outputs.size, np.int64)
        self._outputs = outputs
        self._muted = np.zeros(0, np.int32)  # what `_silenced` holds

    def hold(self, held: Held, now: int, log: np.ndarray, room: int) -> None:
        plan, whole, memory, (group, wiring, state) = self._plan, self._resident, self._resident.memory, held
        worst = plan.most_spikes(group.padded)
        self._log, self.report[:TOTALS] = memory.empty(room, np.int64), (now, log.size, 0)
        self._gpu.copy(self._log.pointer, log.ctypes.data, log.nbytes)
        # The other outputs have never fired.
        kept = np.flatnonzero(np.isin(self._outputs, group.cells))
        outputs = np.stack([kept, np.searchsorted(group.cells, self._outputs[kept])], axis=1).astype(np.int32)
        self._arguments = [
            state, group.padded, group.cells.size, group.numbers, group.on_device, group.place,
            wiring.rows, wiring.edges, self._graph.shift, plan.delay, plan.refractory,
            *self._ids, self._given_limits.ctypes.data, self._limits, self._trial, *plan.key,
            self._log, room - worst, memory.zeros(plan.delay + plan.window, np.int64),
            memory.zeros(plan.window * group.padded, np.int32),
            whole.rows, whole.edges, self._counted, self._bounds, scale_of(plan, held), self._tracking,
            memory.upload(outputs), kept.size, memory.upload(self.report[:TOTALS].copy()),
            self.report.ctypes.data, memory.zeros(1, np.int64), *plan.constants,
        ]  # fmt: skip
        split = min(ceil(group.padded, THREADS), self._gpu.multiprocessors)
        grid = 1 if group.padded <= UNSPLIT_CELLS else split
        self._launch = self._kernel.bound(grid, THREADS, *self._arguments, cooperative=grid > 1)
        work = (group.outgoing + plan.window * group.padded) * worst // (group.padded * grid)
        self._most_steps = plan.window * min(MAX_BLOCKS, max(1, EVENTS_IN_LAUNCH // max(1, work)))

    def run(self, stop: int, controls: Controls) -> None:
        now = int(self.report[NOW])
        self._given_limits[:] = controls.limits
        with self._gpu.current():
            if controls.silenced is not self._muted:
                self._silenced, self._muted = (
                    self._resident.memory.upload(controls.silenced),
                    controls.silenced,
                )
            try:
                self._launch(
                    now, min(stop, now + self._most_steps), self._silenced.pointer, self._silenced.size
                )
            finally:
                self._gpu.synchronize()

    def log(self) -> np.ndarray:
        return self._gpu.download(self._resident.memory.clone(self._log, (int(self.report[LOGGED]),)))

    def bounds(self) -> np.ndarray:
        return self._gpu.download(self._bounds)
