"""The GPU back end for graded cells. A call is one launch of `step.cu`."""

import contextlib
from collections.abc import Callable

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.graded.backend import DIVERGED, LOGGED, NOW, Call, Cells, Outcome, State
from bitforbit.brain.engine.graded.circuit import Circuit, Shape, sliced
from bitforbit.brain.engine.graded.cuda_source import DEPTH, source
from bitforbit.brain.engine.input_events import Drive
from bitforbit.brain.engine.plan import Plan
from bitforbit.core import cuda

_LONGEST_PIECE = 64
_SLICE_COST = 384  # A slice's loads of its bounds and its atomics take about as long as so many edges.


class _DeviceCircuit:
    """A circuit on a GPU, with the memory that its runs work in."""

    def __init__(self, cns: Connectome, plan: Plan, circuit: Circuit, gpu: cuda.Gpu, tile: int) -> None:
        request, self.memory = plan.request, cuda.Memory(gpu)
        slices = sliced(
            cns, request._network, circuit, request.parameters.dt_ms, Shape(tile, 32, DEPTH, _LONGEST_PIECE)
        )
        work = max(slices.weights.size, DEPTH * circuit.rows.size) // plan.tuning.graded_work_for_a_block
        self.blocks = min(gpu.multiprocessors, 1 + work)
        costs = slices.starts + _SLICE_COST * np.arange(slices.starts.size)
        shares = np.searchsorted(costs, np.arange(self.blocks + 1) * costs[-1] // self.blocks)
        tile_ends = np.cumsum(np.bincount(slices.tiles))
        self.uploaded: dict[str, tuple[np.ndarray, cuda.Array]] = {}  # see `Cuda._on_device`
        upload = self.memory.upload
        self.arguments = [
            *map(upload, (slices.starts, slices.tiles, slices.rows, slices.sources, slices.weights)),
            upload(shares.astype(np.int32)), upload(tile_ends.astype(np.int32)), tile,
            *map(upload, (slices.scales, *circuit.fanout, circuit.spiking, circuit.graded)),
            circuit.spiking.size, circuit.graded.size, circuit.spiking_rows, circuit.graded_rows,
        ]  # fmt: skip


class Cuda:
    def __init__(
        self, cns: Connectome, plan: Plan, circuit: Circuit, cells: Cells, traced: np.ndarray, index: int
    ) -> None:
        self._plan, self._gpu, rows = plan, cuda.gpu(index), circuit.spiking_rows
        self._threads, self._worst = plan.tuning.graded_block_threads, plan.max_spikes(rows)
        self._traced = traced[traced < rows], traced[traced >= rows]
        drive_indices = np.full(rows, -1, np.int32)
        drive_indices[circuit.rows[plan.drive.cells]] = np.arange(plan.drive.cells.size)
        trace_indices = np.full(rows + circuit.graded_rows if traced.size else 0, -1, np.int32)
        for kind in self._traced:
            trace_indices[kind] = np.arange(kind.size)
        period = plan.request._network.period(plan.request.parameters.dt_ms)
        variables = np.array(plan.request.traced_variables, np.int32)

        with self._gpu.current():
            shape = plan.window, plan.fires_once, self._traced[0].size > 0, self._threads
            self._kernels = self._gpu.module(source(plan.model, *shape))
            fitting = self._kernels.step_graded.most_shared_bytes // 4 // 32 * 32
            self._tile = min(plan.tuning.graded_tile, fitting, 2 * circuit.graded_rows)
            if (key := (index, self._tile)) not in circuit.kept:
                circuit.kept[key] = _DeviceCircuit(cns, plan, circuit, self._gpu, self._tile)
            self._circuit = circuit.kept[key]
            self._memory = memory = self._circuit.memory
            self._uploaded = self._circuit.uploaded
            self._arguments = [
                *map(self._on_device, cells._fields, cells), memory.upload(drive_indices),
                memory.upload(trace_indices), *(kind.size for kind in self._traced),
                memory.upload(variables), variables.size, period, plan.delay,
                plan.refractory, memory.zeros(2 * circuit.graded_rows, np.int32),
                memory.zeros(plan.window * rows, np.int32), memory.zeros(1, np.int64),
            ]  # fmt: skip
            self._current_stops = memory.upload(plan.currents.stops)

    def running(self) -> contextlib.AbstractContextManager[object]:
        return self._gpu.current()

    def device_bytes(self) -> int:
        return self._memory.held_bytes

    def load(self, state: State) -> None:
        memory = self._memory  # Looking at an array takes less time than sending it.
        self._state = {
            name: memory.zeros(array.shape, array.dtype)
            if array.dtype.kind == "i" and not array.any()
            else memory.upload(array)
            for name, array in state._asdict().items()
        }

    def read(self, name: str, row: int | None = None) -> np.ndarray:
        array = self._state[name]
        if row is None:
            return self._gpu.download(array)
        return self._part(array, row * array.shape[1], array.shape[1])

    def _part(self, array: cuda.Array, first: int, count: int) -> np.ndarray:
        part = self._memory.empty(count, array.dtype)
        self._gpu.copy(part.pointer, array.at(first), part.nbytes)
        return self._gpu.download(part)

    def _on_device(self, name: str, array: np.ndarray) -> cuda.Array:
        """An array that is never changed in place, and is mostly the one that last had this name."""
        if name not in self._uploaded or self._uploaded[name][0] is not array:
            self._uploaded[name] = array, self._memory.upload(array)
        return self._uploaded[name][1]

    def run(self, call: Call, meanwhile: Callable[[], None]) -> Outcome:
        plan, memory, steps, known = self._plan, self._memory, call.stop - call.start, call.under_way.size
        full = known + plan.tuning.graded_log_room
        # Rounded up, so that the pool can give the same memory to the next call.
        log = memory.empty(1 << (full + self._worst).bit_length(), np.int64)
        self._gpu.copy(log.pointer, call.under_way.ctypes.data, call.under_way.nbytes)
        report = memory.upload(np.array([call.start, known, 0], np.int64))
        traces = (
            memory.empty((len(call.light), self._traced[1].size), np.float32),
            memory.empty((len(plan.request.traced_variables), steps, self._traced[0].size), plan.model.dtype),
        )
        self._kernels.step_graded(
            self._circuit.blocks, self._threads,
            *self._circuit.arguments, *self._arguments, *self._state.values(),
            call.start, call.stop, int(call.spikes), call.trial,
            *(self._on_device(name, getattr(call.drive, name)) for name in Drive._fields[1:]),
            *call.drive.limits.shape, call.drive.events.size,
            self._on_device("silences", call.silences), call.silences.size,
            memory.upload(call.light), call.light.shape[1],
            memory.upload(call.injected), call.injected.shape[1],
            report, log, full, memory.empty(steps, np.int32), *traces,
            *plan.constants, self._current_stops, self._on_device("currents", call.currents),
            *call.currents.shape, *plan.key,
            shared_bytes=4 * self._tile, cooperative=True,
        )  # fmt: skip
        meanwhile()
        now, logged, diverged = self._gpu.download(report)[[NOW, LOGGED, DIVERGED]].tolist()
        keys = self._part(log, known, logged - known)
        return Outcome(now, keys, bool(diverged), *map(self._gpu.download, traces))
