"""A GPU as a stepper. A call is one launch, which reads its rates from host memory and reports to it."""

import numpy as np

from bitforbit.brain.closed_loop.backend import (
    LOGGED,
    NOW,
    TOTALS,
    Controls,
    Ports,
    Subnetwork,
    psp_constants,
    scale_of,
)
from bitforbit.brain.closed_loop.cuda_source import THREADS, source
from bitforbit.brain.engine.cuda.backend import EVENTS_IN_LAUNCH, Cuda
from bitforbit.brain.engine.cuda.subgraph import graph_on_device
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.synapses import Graph
from bitforbit.brain.models.stepping import VARIABLES
from bitforbit.core.sizes import ceil_div


class CudaStepper:
    def __init__(self, graph: Graph, plan: Plan, index: int, trial: int, ports: Ports) -> None:
        input_places, outputs, probed = ports
        self.engine, self._graph, self._plan, self._trial = Cuda(graph, plan, index), graph, plan, trial
        self._device_graph = graph_on_device(graph, index)
        self._gpu, memory = self._device_graph.gpu, self._device_graph.memory
        self.may_skip = plan.cells > plan.tuning.loop_cells_per_multiprocessor * self._gpu.multiprocessors
        with self._gpu.current():
            self._kernel = self._gpu.module(
                source(plan.model, plan.window, graph.edges.dtype, plan.fires_once)
            ).loop
            self._ids = [memory.upload(half) for half in (plan.drive.id_low, plan.drive.id_high)]
            self._limits, self._input_places = (
                memory.zeros(input_places.size, np.int64),
                memory.upload(input_places),
            )
            self._silenced = memory.empty(0, np.int32)
            self._counted = memory.zeros(plan.cells, plan.model.dtype)
            self._bounds = memory.zeros(plan.cells, np.int64)
            self._psp_constants = memory.upload(psp_constants(plan))
            self.rate_buffers = self._gpu.mapped(2 * input_places.size, np.float64).reshape(2, -1)
            self.report = self._gpu.mapped(TOTALS + outputs.size, np.int64)
            self._given_currents = self._gpu.mapped(plan.currents.cells.size, plan.model.dtype)
            self._voltages = self._gpu.mapped(probed.size, plan.model.dtype)
        self._outputs, self._probed = outputs, probed
        self._silenced_on_host = np.zeros(0, np.int32)  # what `_silenced` holds
        self._rates = np.zeros(1)  # what `_limits` were made from

    def load(self, network: Subnetwork, now: int, log: np.ndarray, room: int) -> None:
        plan, graph, memory, (group, projection, state) = (
            self._plan,
            self._device_graph,
            self._device_graph.memory,
            network,
        )
        worst = plan.max_spikes(group.padded)
        # Without skipped cells nothing is ever replayed, so the log need only hold the spikes under way.
        full = np.iinfo(np.int64).max if group.cells.size == plan.cells else room - worst
        room = 1 << (max(room, log.size + (plan.windows_in_delay + 2) * worst) - 1).bit_length()
        self._log, self.report[:TOTALS] = memory.empty(room, np.int64), (now, log.size, 0, 0)
        self._gpu.copy(self._log.pointer, log.ctypes.data, log.nbytes)
        # The other outputs have never fired.
        simulated = np.flatnonzero(np.isin(self._outputs, group.cells))
        outputs = np.stack(
            [simulated, np.searchsorted(group.cells, self._outputs[simulated])], axis=1
        ).astype(np.int32)
        probed = np.searchsorted(group.cells, self._probed).astype(np.int32)
        self._arguments = [
            state, group.padded, group.cells.size, group.drive_indices, group.on_device, group.local,
            projection.rows, projection.edges, self._graph.shift, plan.delay, plan.refractory,
            *self._ids, self._input_places, self._input_places.size, plan.request.parameters.dt_ms / 1000,
            self._limits, self._trial,
            self._given_currents.ctypes.data, self.engine.currents,
            memory.upload(probed), probed.size, VARIABLES + plan.request.traced_variables[0],
            self._voltages.ctypes.data,
            self._log, room - 1, full, memory.zeros(plan.delay + plan.window, np.int64),
            memory.zeros(plan.window * group.padded, np.int32),
            graph.rows, graph.edges, self._counted, self._bounds, scale_of(plan, network),
            self._psp_constants,
            memory.upload(outputs), simulated.size, memory.upload(self.report[:TOTALS].copy()),
            self.report.ctypes.data, memory.zeros(1, np.int64), *self.engine.constants,
        ]  # fmt: skip
        split = min(ceil_div(group.padded, THREADS), self._gpu.multiprocessors)
        grid = 1 if group.padded <= plan.tuning.loop_unsplit_cells else split
        self._launch = self._kernel.bound(grid, THREADS, *self._arguments, cooperative=grid > 1)
        work = (group.outgoing + plan.window * group.padded) * worst // (group.padded * grid)
        self._max_steps = plan.window * min(
            plan.tuning.loop_launch_blocks, max(1, EVENTS_IN_LAUNCH // max(1, work))
        )

    def run(self, stop: int, controls: Controls) -> None:
        now = int(self.report[NOW])
        rates = (0, 0) if controls.rates is self._rates else (controls.rates.ctypes.data, controls.rates.size)
        if controls.currents.size:
            self._given_currents[:] = controls.currents
        if controls.silenced is not self._silenced_on_host:
            with self._gpu.current():
                self._silenced = self._device_graph.memory.upload(controls.silenced)
            self._silenced_on_host = controls.silenced
        with self._gpu.held():
            try:
                silenced = self._silenced.pointer, self._silenced.size
                self._launch(now, min(stop, now + self._max_steps), *silenced, *rates)
                self._rates = controls.rates
            finally:
                self._gpu.synchronize()

    def voltages(self) -> np.ndarray:
        return self._voltages.copy()

    def log(self) -> np.ndarray:
        kept = min(int(self.report[LOGGED]), self._log.size)
        return self._gpu.download(self._device_graph.memory.clone(self._log, (kept,)))

    def bounds(self) -> np.ndarray:
        return self._gpu.download(self._bounds)
