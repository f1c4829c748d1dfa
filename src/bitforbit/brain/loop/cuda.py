"""A GPU as a stepper. A call is one copy in, one launch and one copy out."""

import numpy as np

from bitforbit.brain.cuda import EVENTS_IN_LAUNCH, Cuda
from bitforbit.brain.cuda_groups import ceil, resident
from bitforbit.brain.graph import Graph
from bitforbit.brain.loop.cuda_source import THREADS, source
from bitforbit.brain.loop.stepper import LOGGED, NOW, TOTALS, Controls, Held, scale_of, tracking
from bitforbit.brain.plan import Plan

# These decide speed alone.
UNSPLIT_CELLS = 2048  # One block steps them faster than several meet.
MOST_BLOCKS = 2048  # of steps, in a launch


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
            self._limits = memory.zeros(plan.drive.cells.size, np.int64)
            self._silenced = memory.empty(0, np.int32)
            self._counted = memory.zeros(plan.cells, plan.model.dtype)
            self._bounds = memory.zeros(plan.cells, np.int64)
            self._tracking, self._outputs = memory.upload(tracking(plan)), memory.upload(outputs)
        self.report = np.zeros(TOTALS + outputs.size, np.int64)
        self._controls = Controls(np.zeros(0, np.int64), np.zeros(0, np.int32))  # as last uploaded

    def hold(self, held: Held, now: int, log: np.ndarray, room: int) -> None:
        plan, whole, memory, (group, wiring, state) = self._plan, self._resident, self._resident.memory, held
        worst = plan.most_spikes(group.padded)
        self._log, self.report[:TOTALS] = memory.empty(room, np.int64), (now, log.size, 0)
        self._gpu.copy(self._log.pointer, log.ctypes.data, log.nbytes)
        self._on_device = memory.upload(self.report)
        self._arguments = [
            state, group.padded, group.cells.size, group.numbers, group.on_device, group.place,
            wiring.rows, wiring.edges, self._graph.shift, plan.delay, plan.refractory,
            *self._ids, self._limits, self._trial, *plan.key,
            self._log, room - worst, memory.zeros(plan.delay + plan.window, np.int64),
            memory.zeros(plan.window * group.padded, np.int32),
            whole.rows, whole.edges, self._counted, self._bounds, scale_of(plan, held), self._tracking,
            self._outputs, self._outputs.size, self._on_device, memory.zeros(1, np.int64), *plan.constants,
        ]  # fmt: skip
        split = min(ceil(group.padded, THREADS), self._gpu.multiprocessors)
        self._grid = 1 if group.padded <= UNSPLIT_CELLS else split
        work = (group.outgoing + plan.window * group.padded) * worst // (group.padded * self._grid)
        self._most_steps = plan.window * min(MOST_BLOCKS, max(1, EVENTS_IN_LAUNCH // max(1, work)))

    def run(self, stop: int, controls: Controls) -> None:
        gpu, now = self._gpu, int(self.report[NOW])
        with gpu.current():
            if controls.limits is not self._controls.limits:
                gpu.copy(self._limits.pointer, controls.limits.ctypes.data, controls.limits.nbytes)
            if controls.silenced is not self._controls.silenced:
                self._silenced = self._resident.memory.upload(controls.silenced)
            self._controls = controls
            try:
                self._kernel(
                    self._grid, THREADS,
                    now, min(stop, now + self._most_steps), self._silenced, self._silenced.size,
                    *self._arguments, cooperative=self._grid > 1,
                )  # fmt: skip
            finally:
                self.report = gpu.download(self._on_device)

    def log(self) -> np.ndarray:
        return self._gpu.download(self._resident.memory.clone(self._log, (int(self.report[LOGGED]),)))

    def bounds(self) -> np.ndarray:
        return self._gpu.download(self._bounds)
