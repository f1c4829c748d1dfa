"""The CPU as a stepper. A call with few kept cells is one trip into compiled code."""

import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.closed_loop.backend import (
    ALARMED,
    LOGGED,
    NOW,
    TOTALS,
    Controls,
    Held,
    scale_of,
    tracking,
)
from bitforbit.brain.engine.cpu.backend import Cpu
from bitforbit.brain.engine.cpu.input_events import rank, stimulate
from bitforbit.brain.engine.cpu.update import CLAIMED, LINE, PUBLISHED, Clock, Driven, Log, Wires, kernel_for
from bitforbit.brain.engine.input_events import Drive
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK
from bitforbit.brain.engine.synapses import Graph
from bitforbit.brain.engine.voltage_bound import UNIT_BITS
from bitforbit.brain.models import PEAK, SPIKES, Model
from bitforbit.brain.models.parameters import MAX_STEPS
from bitforbit.core import pool
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH
from bitforbit.core.sizes import ceil_div

CELLS_FOR_A_THREAD = 8192  # Fewer do not repay waking it for each block.
CELL_STEPS_IN_CALL = 1 << 28  # Ctrl-C is noticed between calls.


class _Watch(NamedTuple):
    rows: np.ndarray  # the whole graph's
    edges: np.ndarray
    counted: np.ndarray  # [cell]: the peak with which it stands in the bounds
    bounds: np.ndarray  # [cell] int64
    scale: float


class _Block(NamedTuple):
    """A block is given to the kernel of whole runs as a run of one window."""

    state: np.ndarray
    whole: np.ndarray
    constants: tuple[Any, ...]
    tracking: np.ndarray
    cells: np.ndarray
    wires: Wires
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


@routine
def _share(peak: float, weight: int) -> int:
    return int(min(peak * weight, 1 << UNIT_BITS)) + 1 if peak > 0 else 0


@routine
def _alarmed(watch: _Watch, block: _Block) -> bool:
    """Raise the bounds by the peaks that have risen. Returns whether a skipped cell's reached threshold."""
    shift, reached = block.wires.shift, False
    for place in range(block.cells.size if watch.scale else 0):
        cell, peak = np.uint64(block.cells[place]), block.state[PEAK, place]
        if peak > watch.counted[cell]:
            old, new = watch.counted[cell] * watch.scale, peak * watch.scale
            watch.counted[cell] = peak
            for edge in watch.edges[watch.rows[cell, 0] : watch.rows[cell, 1]]:
                if edge < 0:  # A cell's edges all have its sign.
                    break
                target = edge & (1 << shift) - 1
                watch.bounds[target] += _share(new, edge >> shift) - _share(old, edge >> shift)
                reached |= watch.bounds[target] >= 1 << UNIT_BITS and block.wires.place[target] < 0
    return reached


@kernel
def _begin(loop: _Loop, watch: _Watch, block: _Block, stop: int) -> int:
    """Lay out the next block's events and the spikes that reach it. Returns its steps, which may be 0."""
    now, logged, window, before = loop.report[NOW], loop.report[LOGGED], block.window, block.before
    steps = min(window, stop - now)
    if not steps or logged + block.fired.records.size > loop.log.size:
        return 0
    if _alarmed(watch, block):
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
                before.records[size] = (key >> 32) - began << CELL_BITS | key & CELL_MASK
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
            loop.log[report[LOGGED]] = report[NOW] + (record >> CELL_BITS) << 32 | cell
            report[LOGGED] += 1
    report[NOW] += steps
    for number in range(loop.outputs.size if report[NOW] == stop else 0):
        place = block.wires.place[loop.outputs[number]]
        report[TOTALS + number] = block.whole[SPIKES, place] if place >= 0 else 0


@functools.cache
def _kernels_for(model: Model) -> tuple[Any, Any]:
    work = kernel_for(model)

    def join_in(block: _Block, now: int, steps: int, home: int) -> None:
        own = block.tracking[steps]
        work(
            block.state, block.whole, (block.constants, (own[0], own[1], own[2], own[3])), block.cells,
            block.wires, block.driven, block.events,
            Clock(now, now + steps, block.window, block.delay, block.refractory),
            block.before, block.fired, block.counters, home, block.no_traces,
        )  # fmt: skip

    join = kernel(join_in, model.name)

    def alone(loop: _Loop, watch: _Watch, block: _Block, stop: int, silenced: np.ndarray) -> None:
        while True:
            steps = _begin(loop, watch, block, stop)
            if not steps:
                return
            join(block, loop.report[NOW], steps, np.int64(0))
            _end(loop, block, steps, stop, silenced)

    return join, kernel(alone, model.name)


class CpuStepper:
    def __init__(self, graph: Graph, plan: Plan, threads: int, trial: int, outputs: np.ndarray) -> None:
        self.engine, self._plan, self._threads = Cpu(graph, plan, threads), plan, threads
        self._join, self._alone = _kernels_for(plan.model)
        self._tracking = tracking(plan)
        self._watch = _Watch(
            graph.rows, graph.edges, np.zeros(plan.cells), np.zeros(plan.cells, np.int64), 0.0
        )
        driven, unset = plan.drive.cells.size, np.zeros(0, np.int64)
        drive = plan.drive._replace(
            columns=np.arange(driven, dtype=np.int32),
            stops=np.array([MAX_STEPS]),
            limits=np.zeros((1, driven), np.int64),
        )
        self.report = np.zeros(TOTALS + outputs.size, np.int64)
        self._loop = _Loop(self.report, unset, unset, outputs, drive, plan.key, trial, plan.model.stimulated)

    def hold(self, held: Held, now: int, log: np.ndarray, room: int) -> None:
        plan, (group, wiring, state) = self._plan, held
        worst = plan.most_spikes(group.padded)
        self._block = _Block(
            state[0], state[0].view(plan.model.whole), tuple(plan.constants[:-4]), self._tracking,
            group.cells, wiring.wires, group.driven,
            events=np.zeros((1, ceil_div(plan.drive.cells.size, WIDTH) * WIDTH), np.uint32),
            before=Log(np.zeros(plan.windows_in_delay + 1, np.int64), np.empty(2 * worst, np.uint32)),
            fired=Log(np.zeros(2, np.int64), np.empty(worst, np.uint32)),
            counters=np.zeros(CLAIMED + LINE * wiring.parts, np.int64),
            no_traces=np.empty((0, 0), state.dtype),
            window=plan.window, delay=plan.delay, refractory=plan.refractory,
        )  # fmt: skip
        self._watch = self._watch._replace(scale=scale_of(plan, held))
        self._loop = self._loop._replace(
            log=np.empty(room, np.int64), logged_at=np.zeros(plan.delay + plan.window, np.int64)
        )
        self._loop.log[: log.size], self.report[:TOTALS] = log, (now, log.size, 0)
        self._crew = min(self._threads, wiring.parts, group.padded // CELLS_FOR_A_THREAD)
        self._most_steps = max(plan.window, CELL_STEPS_IN_CALL // group.padded)

    def run(self, stop: int, controls: Controls) -> None:
        loop, block, crew = self._loop, self._block, self._crew
        loop.drive.limits[0], now = controls.limits, int(loop.report[NOW])
        if crew < 2:
            self._alone(loop, self._watch, block, min(stop, now + self._most_steps), controls.silenced)
        elif steps := _begin(loop, self._watch, block, stop):
            parts = len(block.wires.cuts) - 1
            try:
                pool.for_each(lambda job: self._join(block, now, steps, job * parts // crew), crew, crew)
            finally:
                if block.counters[PUBLISHED]:  # After Ctrl-C too, the clock must follow the cells.
                    _end(loop, block, steps, stop, controls.silenced)

    def log(self) -> np.ndarray:
        return self._loop.log[: self.report[LOGGED]]

    def bounds(self) -> np.ndarray:
        return self._watch.bounds
