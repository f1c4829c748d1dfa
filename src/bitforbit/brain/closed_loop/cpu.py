"""The CPU as a stepper. A call with few simulated cells is one call of compiled code."""

import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.closed_loop.backend import (
    ALARMED,
    FAULTED,
    KEY_CELL_BITS,
    LOGGED,
    NOW,
    TOTALS,
    Controls,
    Ports,
    Subnetwork,
    cell_mask,
    psp_constants,
    scale_of,
)
from bitforbit.brain.engine.cpu.backend import Cpu
from bitforbit.brain.engine.cpu.delivery import FEW_PARTS, Fanout
from bitforbit.brain.engine.cpu.input_events import rank, stimulate
from bitforbit.brain.engine.cpu.integration import Inputs
from bitforbit.brain.engine.cpu.update import CLAIMED, LINE, PUBLISHED, Clock, Driven, Log, kernel_for
from bitforbit.brain.engine.input_events import Drive
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW
from bitforbit.brain.engine.synapses import Graph
from bitforbit.brain.engine.voltage_bound import UNIT_BITS
from bitforbit.brain.models.parameters import MAX_STEPS
from bitforbit.brain.models.stepping import PEAK, SPIKES, VARIABLES, Model
from bitforbit.core import pool
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH
from bitforbit.core.sizes import ceil_div


class _Monitor(NamedTuple):
    """The voltage bounds, which are raised as peaks rise."""

    rows: np.ndarray  # the whole graph's
    edges: np.ndarray
    counted: np.ndarray  # [cell]: its peak, as far as the bounds include it
    bounds: np.ndarray  # [cell] int64
    scale: float


class _Block(NamedTuple):
    """A block of steps, which the kernel of whole runs takes as a run of one window."""

    state: np.ndarray
    state_ints: np.ndarray
    constants: tuple[Any, ...]
    psp_constants: np.ndarray
    inputs: Inputs
    cells: np.ndarray
    fanout: Fanout
    driven: Driven
    events: np.ndarray
    before: Log
    fired: Log
    counters: np.ndarray
    no_traces: np.ndarray
    window: int
    delay: int
    refractory: int


class _Loop(NamedTuple):
    report: np.ndarray
    log: np.ndarray
    logged_at: np.ndarray  # [step modulo its size]: the log's length when that step's block began
    outputs: np.ndarray
    drive: Drive
    key: tuple[int, ...]
    trial: int
    stimulated: int
    cell_mask: int


@routine
def _contribution(peak: float, weight: int) -> int:
    return int(min(peak * weight, 1 << UNIT_BITS)) + 1 if peak > 0 else 0


@routine
def _raise_bounds(monitor: _Monitor, block: _Block) -> bool:
    """Raise the bounds by the peaks that have risen. Returns whether a skipped cell's reached threshold."""
    shift, reached = block.fanout.shift, False
    for local in range(block.cells.size if monitor.scale else 0):
        cell, peak = np.uint64(block.cells[local]), block.state[PEAK, local]
        if peak > monitor.counted[cell]:
            old, new = monitor.counted[cell] * monitor.scale, peak * monitor.scale
            monitor.counted[cell] = peak
            for edge in monitor.edges[monitor.rows[cell, 0] : monitor.rows[cell, 1]]:
                if edge < 0:  # A cell's edges all have its sign.
                    break
                target = edge & (1 << shift) - 1
                monitor.bounds[target] += _contribution(new, edge >> shift) - _contribution(
                    old, edge >> shift
                )
                reached |= monitor.bounds[target] >= 1 << UNIT_BITS and block.fanout.local[target] < 0
    return reached


@kernel
def _set_limits(rates: np.ndarray, dt_s: float, places: np.ndarray, limits: np.ndarray) -> None:
    for i in range(places.size):
        limits[0, np.uint64(places[i])] = min(rates[i if rates.size > 1 else 0] * dt_s, 1) * 2.0**32


@kernel
def _begin(loop: _Loop, monitor: _Monitor, block: _Block, stop: int) -> int:
    """Lay out the next block's events and the spikes that reach it. Returns its steps, which may be 0."""
    now, logged, window, before = loop.report[NOW], loop.report[LOGGED], block.window, block.before
    steps = min(window, stop - now)
    if not steps or logged + block.fired.records.size > loop.log.size:
        return 0
    if _raise_bounds(monitor, block):
        loop.report[ALARMED] = 1
        return 0

    tail = loop.logged_at[(now - block.delay) % loop.logged_at.size] if now >= block.delay else 0
    for step in range(now, now + steps):
        loop.logged_at[step % loop.logged_at.size] = logged
    windows, size = before.starts.size - 1, 0
    for index in range(windows):
        began = now - (windows - index) * window
        for key in loop.log[tail : logged if index < 2 else tail]:  # The later ones arrive after this block.
            if 0 <= (key >> 32) - began < window:
                efficacy = (key & 0xFFFFFFFF & ~loop.cell_mask) >> KEY_CELL_BITS
                before.records[size] = (
                    efficacy << 32 | (key >> 32) - began << CELL_BITS | key & loop.cell_mask
                )
                size += 1
        before.starts[index + 1] = size

    block.counters[:], block.events[:] = 0, loop.stimulated
    stimulate(loop.drive, loop.key, loop.trial, now, now + steps, window, block.events)
    return steps


@kernel
def _end(loop: _Loop, block: _Block, steps: int, stop: int, silenced: np.ndarray) -> None:
    report = loop.report
    for record in block.fired.records[: block.fired.starts[1]]:
        cell = np.int64(record & CELL_MASK)
        if rank(silenced, cell) == rank(silenced, cell + 1):
            step = report[NOW] + (np.int64(record >> CELL_BITS) & MAX_WINDOW - 1)
            loop.log[report[LOGGED]] = step << 32 | np.int64(record) >> 32 << KEY_CELL_BITS | cell
            report[LOGGED] += 1
    report[NOW] += steps
    for output in range(loop.outputs.size if report[NOW] == stop else 0):
        local = block.fanout.local[loop.outputs[output]]
        report[TOTALS + output] = block.state_ints[SPIKES, local] if local >= 0 else 0


@functools.cache
def _kernels_for(model: Model, many_parts: bool) -> tuple[Any, Any]:
    work, variant = kernel_for(model, many_parts), f"{model.name}{many_parts:d}"

    def share_block(block: _Block, now: int, steps: int, home_part: int) -> None:
        psp = block.psp_constants[steps]
        work(
            block.state, block.state_ints, (block.constants, (psp[0], psp[1], psp[2], psp[3])),
            block.inputs, block.cells, block.fanout, block.driven, block.events,
            Clock(now, now + steps, block.window, block.delay, block.refractory),
            block.before, block.fired, block.counters, home_part, block.no_traces, np.int64(0),
        )  # fmt: skip

    share = kernel(share_block, variant)

    def run_alone(loop: _Loop, monitor: _Monitor, block: _Block, stop: int, silenced: np.ndarray) -> None:
        while True:
            steps = _begin(loop, monitor, block, stop)
            if not steps:
                return
            share(block, loop.report[NOW], steps, np.int64(0))
            _end(loop, block, steps, stop, silenced)

    return share, kernel(run_alone, variant)


class CpuStepper:
    may_skip = True

    def __init__(self, graph: Graph, plan: Plan, threads: int, trial: int, ports: Ports) -> None:
        self._ports, self._voltage_row = ports, VARIABLES + plan.request.traced_variables[0]
        self.rate_buffers, self._rates = np.empty((2, ports.input_places.size)), np.zeros(1)
        self.engine, self._plan, self._threads = Cpu(graph, plan, threads), plan, threads
        self._share_block, self._run_alone = _kernels_for(plan.model, threads > FEW_PARTS)
        self._psp_constants = psp_constants(plan)
        self._monitor = _Monitor(
            graph.rows, graph.edges, np.zeros(plan.cells), np.zeros(plan.cells, np.int64), 0.0
        )
        driven, unset = plan.drive.cells.size, np.zeros(0, np.int64)
        drive = plan.drive._replace(
            columns=np.arange(driven, dtype=np.int32),
            stops=np.array([MAX_STEPS]),
            limits=np.zeros((1, driven), np.int64),
        )
        self.report = np.zeros(TOTALS + ports.outputs.size, np.int64)
        self._loop = _Loop(
            self.report,
            unset,
            unset,
            ports.outputs,
            drive,
            plan.key,
            trial,
            plan.model.stimulated,
            cell_mask(plan.model),
        )

    def load(self, network: Subnetwork, now: int, log: np.ndarray, room: int) -> None:
        plan, (group, projection, state) = self._plan, network
        worst, record = plan.max_spikes(group.padded), plan.model.record_dtype
        self._block = _Block(
            state[0], state[0].view(plan.model.int_dtype), tuple(plan.constants[:-4]), self._psp_constants,
            self.engine.inputs, group.cells, projection.fanout, group.driven,
            events=np.zeros((1, ceil_div(plan.drive.cells.size, WIDTH) * WIDTH), np.uint32),
            before=Log(np.zeros(plan.windows_in_delay + 1, np.int64), np.empty(2 * worst, record)),
            fired=Log(np.zeros(2, np.int64), np.empty(worst, record)),
            counters=np.zeros(CLAIMED + LINE * projection.parts, np.int64),
            no_traces=np.empty((0, 0), state.dtype),
            window=plan.window, delay=plan.delay, refractory=plan.refractory,
        )  # fmt: skip
        self._monitor = self._monitor._replace(scale=scale_of(plan, network))
        self._loop = self._loop._replace(
            log=np.empty(room, np.int64), logged_at=np.zeros(plan.delay + plan.window, np.int64)
        )
        self._loop.log[: log.size], self.report[:TOTALS] = log, (now, log.size, 0, 0)
        self._workers = min(
            self._threads, projection.parts, group.padded // plan.tuning.loop_cells_per_thread
        )
        self._max_steps = max(plan.window, plan.tuning.loop_cell_steps // group.padded)

    def run(self, stop: int, controls: Controls) -> None:
        loop, block, workers = self._loop, self._block, self._workers
        now, dt_s = int(loop.report[NOW]), self._plan.request.parameters.dt_ms / 1000
        if controls.rates is not self._rates:
            _set_limits(controls.rates, dt_s, self._ports.input_places, loop.drive.limits)
            self._rates = controls.rates
        if controls.currents.size:
            block.inputs.table[0, 1:] = controls.currents
        if workers < 2:
            self._run_alone(loop, self._monitor, block, min(stop, now + self._max_steps), controls.silenced)
        elif steps := _begin(loop, self._monitor, block, stop):
            parts = len(block.fanout.pieces)
            try:
                pool.for_each(
                    lambda job: self._share_block(block, now, steps, job * parts // workers), workers, workers
                )
            finally:
                if block.counters[PUBLISHED]:  # After Ctrl-C too, the clock must follow the cells.
                    _end(loop, block, steps, stop, controls.silenced)
        if (model := self._plan.model).watches:
            self.report[FAULTED] = np.count_nonzero(block.state_ints[model.row["FAULT"], : block.cells.size])

    def voltages(self) -> np.ndarray:
        return self._block.state[self._voltage_row].take(self._block.fanout.local.take(self._ports.probed))

    def log(self) -> np.ndarray:
        return self._loop.log[: self.report[LOGGED]]

    def bounds(self) -> np.ndarray:
        return self._monitor.bounds
