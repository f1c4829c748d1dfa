"""The CPU back end for graded cells.

Threads draw numbered tasks, and a task waits until all those of earlier phases are done. So whoever is waited
for is already at work, however many cores there are. The phases of a block are: prepare; at the start of a
graded step, sum the slices; then step each part of the cells.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.cpu.input_events import rank, stimulate
from bitforbit.brain.engine.cpu.integration import SCRATCH, Inputs, integration
from bitforbit.brain.engine.graded import arithmetic
from bitforbit.brain.engine.graded.backend import DIVERGED, LOGGED, NOW, Call, Cells, Outcome, State
from bitforbit.brain.engine.graded.circuit import KEY_CELL_BITS, KEY_CELL_MASK, Circuit, Shape, Sliced, sliced
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW
from bitforbit.brain.graded.network import Network
from bitforbit.brain.models.stepping import FULL_EFFICACY, Model
from bitforbit.core import lanes, pool
from bitforbit.core.jit import kernel, routine
from bitforbit.core.lanes.vectors import WIDTH, gather, load, nonzero, splat, store, to_numba
from bitforbit.core.machine import fetch_add, prefetch
from bitforbit.core.pool import wait_for
from bitforbit.core.sizes import ceil_div

# These decide speed alone.
SHAPE = Shape(tile=1 << 16, lanes=WIDTH, depth=1, longest=512)
LARGEST_PART = 8192  # spiking cells, whose input for a window then stays in a core's own cache
EDGES_IN_TASK = 1 << 16
_AHEAD = 1024  # edges between a prefetch and its use

# After the report come the keys that reach the current block, and then the threads' counters.
_TAIL, _HEAD, _HALTED, _DRAWN, _DONE, _COUNTERS = 3, 4, 5, 16, 32, 48

_u64 = np.uint64
_relax, _release = to_numba(arithmetic.RELAX), to_numba(arithmetic.RELEASE)
_flux, _activate = to_numba(arithmetic.FLUX), to_numba(arithmetic.ACTIVATE)
_multiply_add = to_numba(
    lanes.trace(
        lambda total, a, b: total + a.astype(np.int64) * b.astype(np.int64),
        total=np.int64, a=np.int32, b=np.int32,
    )
)  # fmt: skip


class _Layout(NamedTuple):
    """What a run's calls share."""

    slices: Sliced
    tasks: np.ndarray  # [task + 1]: its first slice
    bounds: np.ndarray  # [part + 1]: its first row. The spiking parts come first.
    part: int  # rows of a spiking part
    spiking_parts: int
    cuts: np.ndarray  # [part + 1, spiking cell]: where its edges into that part begin
    edges: np.ndarray
    spiking: np.ndarray
    rows: np.ndarray


class _Work(NamedTuple):
    """The rest of the kernel's arguments."""

    period: int  # steps in a graded step
    window: int
    delay: int
    refractory: int
    stimulated: int
    key: tuple[int, ...]
    driven: np.ndarray  # the rows of the driven cells, ascending
    traced: np.ndarray  # rows, ascending
    variables: np.ndarray
    numbers: np.ndarray  # 0, 1, 2 and so on, for each spiking cell
    sources: np.ndarray
    partial: np.ndarray  # the sum of each piece
    events: np.ndarray
    counters: np.ndarray
    log: np.ndarray
    full: int  # keys in the log, beyond which a block might not fit
    marks: np.ndarray  # [step of the call]: the log's length when that step's block began
    graded_traces: np.ndarray
    spiking_traces: np.ndarray


class _Model(NamedTuple):
    """What `integrate` needs besides the state."""

    state_ints: np.ndarray
    constants: tuple[Any, Any]
    inputs: Inputs


class _Own(NamedTuple):
    """A thread's arrays for one spiking part, and room for copies while several variables are traced."""

    sums: np.ndarray
    events: np.ndarray
    scratch: np.ndarray
    spikes: np.ndarray
    traced: np.ndarray
    kept_state: np.ndarray
    kept_sums: np.ndarray
    kept_events: np.ndarray


@kernel
def _cut(starts: np.ndarray, edges: np.ndarray, bounds: np.ndarray, cuts: np.ndarray) -> None:
    for source in range(starts.size - 1):
        at = starts[source]
        for part, bound in enumerate(bounds):
            while at < starts[source + 1] and edges[at, 0] < bound:
                at += 1
            cuts[part, source] = at


@routine
def _send(layout: _Layout, work: _Work, state: State, silences: np.ndarray, now: int) -> None:
    """Fill in the sources."""
    count, first = state.v.size, state.flux.size
    for at in range(0, count, WIDTH):
        release, above = _release(load(state.v, at), load(state.level, at))
        store(work.sources, at, release)
        store(work.sources, count + at, above)
    for i in range(0, silences.size, 2):
        at = layout.rows[silences[i] >> 32] - first
        if at >= 0 and silences[i] & 0xFFFFFFFF <= now < silences[i + 1] & 0xFFFFFFFF:
            work.sources[at] = work.sources[count + at] = 0


@routine
def _sum_slices(slices: Sliced, first: int, last: int, sources: np.ndarray, partial: np.ndarray) -> None:
    for index in range(first, last):
        total, base = splat(np.int64(0)), slices.tiles[index] * slices.tile
        for at in range(slices.starts[index], slices.starts[index + 1], WIDTH):
            prefetch(slices.sources, at + _AHEAD)
            for line in range(0, WIDTH, 16):
                prefetch(slices.weights, at + _AHEAD + line)
            released = gather(sources, base, slices.sources, at)
            (total,) = _multiply_add(total, load(slices.weights, at), released)
        store(partial, index * WIDTH, total)


@routine
def _collect(slices: Sliced, partial: np.ndarray, first: int, last: int, sums: np.ndarray) -> None:
    """Sum each row's pieces."""
    for row in range(_u64(first), _u64(last)):
        total = 0
        for piece in range(_u64(slices.first_pieces[row]), _u64(slices.first_pieces[row + _u64(1)])):
            total += partial[_u64(slices.places[piece])]
        sums[row] = total


@routine
def _deliver(
    layout: _Layout, work: _Work, call: Call, part: int, now: int, steps: int, stride: int, first: int,
    sums: np.ndarray,
) -> None:  # fmt: skip
    """Add the spikes that reach a part within a block to sums[slot * stride + row - first]."""
    begins, ends, edges, log = layout.cuts[part], layout.cuts[part + 1], layout.edges, work.log
    head = work.counters[_HEAD]
    for at in range(work.counters[_TAIL], head):
        prefetch(edges, 2 * begins[log[min(at + 8, head - 1)] & KEY_CELL_MASK])
        step, source = log[at] >> 32, log[at] & KEY_CELL_MASK
        slot = step + work.delay - now
        if slot < 0 or slot >= steps:
            continue
        key = np.int64(layout.spiking[source]) << 32 | step
        if step >= call.start and call.silences.size and rank(call.silences, key + 1) & 1:
            continue
        efficacy, base = (log[at] & 0xFFFFFFFF) >> KEY_CELL_BITS, slot * stride - first
        for edge in range(_u64(begins[source]), _u64(ends[source])):
            sums[_u64(base + edges[edge, 0])] += edges[edge, 1] * efficacy


@routine
def _step_graded(
    layout: _Layout, work: _Work, cells: Cells, state: State, call: Call, part: int, now: int, steps: int
) -> None:
    first, last, offset = layout.bounds[part], layout.bounds[part + 1], state.flux.size
    if now % work.period == 0:
        _collect(layout.slices, work.partial, first, last, state.sums)
    _deliver(layout, work, call, part, now, steps, 0, offset, state.arrived)
    if (now + steps) % work.period:
        return
    index = now // work.period - call.start // work.period
    for at in range(first - offset, last - offset, WIDTH):
        v, diverged = _relax(
            load(state.v, at), load(cells.rate, at), load(cells.bias, at), load(state.sums, offset + at),
            load(layout.slices.scales, offset + at), load(state.arrived, at), load(cells.per_spike, at),
            gather(call.light, index * call.light.shape[1], cells.light_columns, at),
            gather(call.injected, index * call.injected.shape[1], cells.current_columns, at),
        )  # fmt: skip
        store(state.v, at, v)
        store(state.sums, offset + at, splat(np.int64(0)))
        store(state.arrived, at, splat(np.int64(0)))
        if nonzero(diverged):
            work.counters[DIVERGED] = 1
    traced, values = work.traced[rank(work.traced, offset) :], work.graded_traces[index]
    for i in range(_u64(rank(traced, first)), _u64(rank(traced, last))):
        values[i] = state.v[_u64(traced[i] - offset)]


@routine
def _gather_input(
    layout: _Layout, work: _Work, state: State, call: Call, part: int, now: int, steps: int, efficacy: int,
    sums: np.ndarray, events: np.ndarray,
) -> None:  # fmt: skip
    """Lay out a spiking part's input for a block: spikes, the flux from graded cells, and events."""
    first, last = layout.bounds[part], layout.bounds[part + 1]
    _deliver(layout, work, call, part, now, steps, layout.part, first, sums)
    for at in range(first, last, WIDTH):
        flux, phase = load(state.flux, at), load(state.phase, at)
        for slot in range(steps if nonzero(flux) else 0):
            place = slot * layout.part + at - first
            arriving, phase = _activate(load(sums, place), phase, flux, efficacy)
            store(sums, place, arriving)
        store(state.phase, at, phase)
    for i in range(rank(work.driven, first), rank(work.driven, last)):
        events[work.driven[i] - first] = work.events[0, i]


@kernel
def _prepare(layout: _Layout, work: _Work, state: State, call: Call, now: int, steps: int) -> None:
    counters, logged = work.counters, work.counters[LOGGED]
    if counters[DIVERGED] or logged > work.full:
        counters[_HALTED] = 1
        return
    since = now - call.start
    counters[_TAIL] = work.marks[since - work.delay] if since >= work.delay else 0
    counters[NOW], counters[_HEAD], work.marks[since : since + steps] = now + steps, logged, logged
    if now % work.period == 0:
        _send(layout, work, state, call.silences, now)
    if call.spikes and work.driven.size:
        work.events[:] = work.stimulated
        stimulate(call.drive, work.key, call.trial, now, now + steps, work.window, work.events)


@routine
def _set_flux(slices: Sliced, partial: np.ndarray, state: State, first: int, last: int) -> None:
    _collect(slices, partial, first, last, state.sums)
    for at in range(first, last, WIDTH):
        store(state.flux, at, _flux(load(state.sums, at), load(slices.scales, at))[0])
        store(state.sums, at, splat(np.int64(0)))


@routine
def _keep(array: np.ndarray, begin: int, count: int, copy: np.ndarray, at: int, restores: bool) -> None:
    """Copy some elements of a flat array, or put them back."""
    for i in range(count):
        if restores:
            array[begin + i] = copy[at + i]
        else:
            copy[at + i] = array[begin + i]


@routine
def _keep_part(state: np.ndarray, first: int, last: int, own: _Own, restores: bool) -> None:
    for row in range(len(state)):
        _keep(state[row], first, last - first, own.kept_state, row * (last - first), restores)
    _keep(own.sums, 0, own.sums.size, own.kept_sums, 0, restores)
    _keep(own.events, 0, own.events.size, own.kept_events, 0, restores)


@functools.cache
def _kernel_for(model: Model) -> Any:
    integrate, has_efficacy = integration(model), model.has_efficacy
    efficacy = FULL_EFFICACY if has_efficacy else 1

    @routine
    def step_spiking(
        layout: _Layout, work: _Work, own: _Own, state: State, call: Call, model: _Model, part: int, now: int,
        steps: int,
    ) -> None:  # fmt: skip
        first, last, size = layout.bounds[part], layout.bounds[part + 1], layout.part
        if now % work.period == 0:
            _set_flux(layout.slices, work.partial, state, first, last)
        _gather_input(layout, work, state, call, part, now, steps, efficacy, own.sums, own.events)
        begin, end = rank(work.traced, first), rank(work.traced, last)
        passes, fired = work.variables.size if end > begin else 1, 0  # A pass traces one variable.
        for variable in range(passes):
            if passes > 1:
                _keep_part(state.spiking, first, last, own, variable > 0)
            fired = integrate(
                state.spiking, model.state_ints, model.constants, model.inputs, work.numbers, first, size,
                now, steps, work.refractory, own.sums, own.events, own.scratch,
                own.traced[: own.traced.size if end > begin else 0], work.variables[variable], own.spikes,
            )  # fmt: skip
            for i in range(begin, end):
                for slot in range(steps):
                    value = own.traced[slot * size + work.traced[i] - first]
                    work.spiking_traces[variable, now - call.start + slot, i] = value
        at = fetch_add(work.counters, LOGGED, fired)
        for i in range(fired):
            record = np.int64(own.spikes[i])
            step, strength = now + (record >> CELL_BITS & MAX_WINDOW - 1), record >> 32 if has_efficacy else 1
            work.log[at + i] = step << 32 | strength << KEY_CELL_BITS | record & CELL_MASK

    def advance(
        layout: _Layout, work: _Work, own: _Own, cells: Cells, state: State, call: Call, model: _Model
    ) -> None:
        counters, period, tasks = work.counters, work.period, layout.tasks
        skipped = 0 if call.spikes else layout.spiking_parts
        window = work.window if skipped < layout.spiking_parts else period
        task, earlier, now = fetch_add(counters, _DRAWN, 1), 0, call.start
        while now < call.stop:
            steps = min(window, call.stop - now, period - now % period)
            counts = 1, 0 if now % period else tasks.size - 1, layout.bounds.size - 1 - skipped
            for phase in range(3):
                while task < earlier + counts[phase]:
                    wait_for(counters, _DONE, earlier)
                    index = task - earlier
                    if counters[_HALTED]:
                        pass
                    elif phase == 0:
                        _prepare(layout, work, state, call, now, steps)
                    elif phase == 1:
                        _sum_slices(layout.slices, tasks[index], tasks[index + 1], work.sources, work.partial)
                    elif skipped + index >= layout.spiking_parts:
                        _step_graded(layout, work, cells, state, call, skipped + index, now, steps)
                    else:
                        step_spiking(layout, work, own, state, call, model, index, now, steps)
                    fetch_add(counters, _DONE, 1)
                    task = fetch_add(counters, _DRAWN, 1)
                earlier += counts[phase]
            now += steps

    return kernel(advance, model.name)


def _own(plan: Plan, part: int) -> _Own:
    real, sums = plan.model.dtype, plan.window * part + MAX_WINDOW * WIDTH
    return _Own(
        np.zeros(sums, np.int32), np.zeros(part + WIDTH, np.uint32), np.zeros(SCRATCH, real),
        np.empty(plan.window * part, plan.model.record_dtype), np.empty(plan.window * part, real),
        np.empty(plan.model.rows * part, real), np.empty(sums, np.int32), np.empty(part + WIDTH, np.uint32),
    )  # fmt: skip


def _layout_of(cns: Connectome, network: Network, circuit: Circuit, dt_ms: float, threads: int) -> _Layout:
    kept = circuit.kept
    if "cpu" not in kept:
        kept["cpu"] = sliced(cns, network, circuit, dt_ms, SHAPE)
    if ("cpu", threads) not in kept:
        slices, spiking, graded = kept["cpu"], circuit.spiking_rows, circuit.graded_rows
        edges = np.arange(0, slices.starts[-1], EDGES_IN_TASK)
        tasks = np.unique(np.append(np.searchsorted(slices.starts, edges), slices.tiles.size))
        parts = ceil_div(ceil_div(spiking, LARGEST_PART), threads) * threads
        part = max(ceil_div(spiking, max(parts, 1) * WIDTH), 1) * WIDTH
        graded_part = ceil_div(graded, threads * WIDTH) * WIDTH
        bounds = np.array([*range(0, spiking, part), *range(spiking, spiking + graded, graded_part)])
        bounds = np.append(bounds, spiking + graded)
        cuts = np.empty((bounds.size, circuit.spiking.size), np.int64)
        _cut(*circuit.fanout, bounds, cuts)
        kept["cpu", threads] = _Layout(
            slices, tasks, bounds, part, ceil_div(spiking, part), cuts, circuit.fanout.edges, circuit.spiking,
            circuit.rows,
        )  # fmt: skip
    return kept["cpu", threads]


class Cpu:
    def __init__(
        self, cns: Connectome, plan: Plan, circuit: Circuit, cells: Cells, traced: np.ndarray, threads: int
    ) -> None:
        network, self._plan, self._cells = plan.request._network, plan, cells
        period = plan.request._network.period(plan.request.parameters.dt_ms)
        work = cns.n_edges + period * circuit.spiking_rows
        self._threads = max(1, min(threads, work // plan.tuning.graded_work_for_a_thread))
        self._layout = _layout_of(cns, network, circuit, plan.request.parameters.dt_ms, self._threads)
        self._kernel, self._worst = _kernel_for(plan.model), plan.max_spikes(circuit.spiking_rows)
        self._own = [_own(plan, self._layout.part) for _ in range(self._threads)]
        self._traced_spiking, unset = (
            int(np.count_nonzero(traced < circuit.spiking_rows)),
            np.zeros(0, np.int64),
        )
        self._work = _Work(
            period, plan.window, plan.delay, plan.refractory, plan.model.stimulated, plan.key,
            circuit.rows[plan.drive.cells], traced, np.array(plan.request.traced_variables),
            numbers=np.arange(circuit.spiking.size, dtype=np.int32),
            sources=np.zeros(2 * circuit.graded_rows, np.int32),
            partial=np.zeros(self._layout.slices.rows.size, np.int64),
            events=np.zeros((1, ceil_div(plan.drive.cells.size, WIDTH) * WIDTH), np.uint32),
            counters=unset, log=unset, full=0, marks=unset, graded_traces=unset, spiking_traces=unset,
        )  # fmt: skip

    def running(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def device_bytes(self) -> int:
        return 0

    def load(self, state: State) -> None:
        self._state = state

    def read(self, name: str, row: int | None = None) -> np.ndarray:
        array = getattr(self._state, name)
        return (array if row is None else array[row]).copy()

    def run(self, call: Call, meanwhile: Callable[[], None]) -> Outcome:
        meanwhile()
        plan, state, steps, known = self._plan, self._state, call.stop - call.start, call.under_way.size
        full, work = known + plan.tuning.graded_log_room, self._work
        work = work._replace(
            counters=np.zeros(_COUNTERS, np.int64),
            log=work.log
            if work.log.size >= full + self._worst
            else np.empty(2 * full + self._worst, np.int64),
            full=full,
            marks=np.empty(steps, np.int64),
            graded_traces=np.empty((len(call.light), work.traced.size - self._traced_spiking), np.float32),
            spiking_traces=np.empty((work.variables.size, steps, self._traced_spiking), plan.model.dtype),
        )
        self._work, work.log[:known], work.counters[[NOW, LOGGED]] = work, call.under_way, (call.start, known)
        model = _Model(
            state.spiking.view(plan.model.int_dtype),
            (tuple(plan.constants[:-4]), tuple(plan.constants[-4:])),
            Inputs(plan.currents.stops, call.currents, *plan.key),
        )
        rest, threads = (self._cells, state, call, model), self._threads
        pool.for_each(lambda i: self._kernel(self._layout, work, self._own[i], *rest), threads, threads)
        now, logged, diverged = work.counters[[NOW, LOGGED, DIVERGED]].tolist()
        return Outcome(now, work.log[known:logged].copy(), bool(diverged), *work[-2:])
