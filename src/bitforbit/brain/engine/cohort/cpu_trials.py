"""The CPU kernel of cohorts: whole trials of small networks, from rest to their end."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from bitforbit.brain.engine.cohort.tables import Networks, Of, Readouts, Results, Row, Tables, Task, Total
from bitforbit.brain.engine.cpu.input_events import rank, stimulate
from bitforbit.brain.engine.cpu.integration import SCRATCH, Inputs, integration
from bitforbit.brain.engine.input_events import Drive
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW
from bitforbit.brain.models.stepping import NEVER, PEAK, REFRACTORY_END, VARIABLES, Model
from bitforbit.core.jit import kernel
from bitforbit.core.lanes.vectors import WIDTH, address
from bitforbit.core.sizes import ceil_div

_EVENT_WINDOWS = 64  # whose events are drawn at a time
_SPARE_SUMS = MAX_WINDOW * WIDTH  # that `integrate` needs after a window's
_LINE_BYTES = 64
_u64 = np.uint64  # An unsigned index spares the test for a negative one.


class Clock(NamedTuple):
    window: int
    delay: int
    steps: int


class Workspace(NamedTuple):
    """One thread's, with room for the largest of its networks."""

    state: np.ndarray
    state_ints: np.ndarray  # the same memory
    ring: np.ndarray  # [window, slot, cell]: the input that is on its way
    stimuli: np.ndarray  # [window, driven cell]
    events: np.ndarray
    scratch: np.ndarray
    spikes: np.ndarray
    positions: np.ndarray
    has_fired: np.ndarray

    @classmethod
    def of(cls, plan: Plan, cells: int) -> "Workspace":
        model, padded = plan.model, max(1, ceil_div(cells, WIDTH)) * WIDTH
        state = _aligned(model.rows * padded, model.dtype)
        return cls(
            state,
            state.view(model.int_dtype),
            _aligned(plan.windows_in_delay * (plan.window * padded + _SPARE_SUMS), np.dtype(np.int32)),
            np.empty(_EVENT_WINDOWS * padded, np.uint32),
            np.empty(padded + WIDTH, np.uint32),
            np.zeros(SCRATCH, model.dtype),
            np.empty(padded * plan.window, model.record_dtype),
            np.arange(padded, dtype=np.int32),
            np.empty(padded, np.uint8),
        )


def _aligned(count: int, dtype: np.dtype) -> np.ndarray:
    """A vector of it takes whole cache lines."""
    array = np.empty(count + _LINE_BYTES, dtype)
    return array[-array.ctypes.data % _LINE_BYTES // dtype.itemsize :]


@intrinsic
def _part(typing: Any, array: Any, index: Any, shape: Any) -> Any:
    """The elements from a flat index on, in a shape. Slicing and reshaping would take seconds to compile."""
    kind = types.Array(array.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sizes, part = cgutils.unpack_tuple(builder, values[2]), context.make_array(kind)(context, builder)
        strides = [context.get_constant(types.intp, array.dtype.bitwidth // 8)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        populate_array(part, address(context, builder, signature, values), sizes, strides, strides[-1], None)
        return part._getvalue()

    return kind(array, index, types.UniTuple(types.intp, len(shape))), emit


def _loader(count: int) -> Any:
    """`load(array, index)` gives a tuple of so many elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = address(context, builder, signature, values)
        loaded = [builder.load(cgutils.gep(builder, first, i)) for i in range(count)]
        return context.make_tuple(builder, signature.return_type, loaded)

    return intrinsic(lambda typing, array, index: (types.UniTuple(array.dtype, count)(array, index), emit))


@functools.cache
def kernel_for(model: Model) -> Any:
    integrate, load_model, load_bound = integration(model), _loader(model.n_constants), _loader(4)
    rows, n_constants, stimulated = model.rows, model.n_constants, model.stimulated
    has_efficacy, fault_row = model.has_efficacy, model.row.get("FAULT", 0)

    def run(
        tables: Tables,
        networks: Networks,
        unsigned: np.ndarray,
        shift: int,
        readouts: Readouts,
        clock: Clock,
        key: tuple[int, int],
        g_row: int,
        tasks: np.ndarray,
        results: Results,
        room: Workspace,
    ) -> None:
        """`unsigned` is `networks.cells` as uint32. Only the peaks of `results` are those of all tasks."""
        (conditions, integers, reals), (table, initial, edges), (window, delay, steps) = (
            tables,
            networks,
            clock,
        )
        (totals, counts, first_steps, peaks), (_, members, windows) = results, readouts
        ring, events, spikes, has_fired = room.ring, room.events, room.spikes, room.has_fired
        ring_windows, mask, row = -(-delay // window), (1 << shift) - 1, table.shape[1]
        for task in range(len(tasks)):
            of = conditions[tasks[task, Task.CONDITION.value]]
            first, size, driven = of[Of.CELLS.value], of[Of.CELL_COUNT.value], of[Of.DRIVEN_COUNT.value]
            at, stimulus_stop = of[Of.PARAMETERS.value], of[Of.STIMULUS_STOP.value]
            constants = load_model(reals, at), load_bound(reals, at + n_constants)
            safe_g, segments = reals[at + n_constants + 4], of[Of.SEGMENT_COUNT.value]
            drive = Drive(
                _part(table, Row.CELL.value * row + first, (driven,)),
                _part(unsigned, Row.ID_LOW.value * row + first, (driven,)),
                _part(unsigned, Row.ID_HIGH.value * row + first, (driven,)),
                _part(table, Row.COLUMN.value * row + first, (driven,)),
                _part(integers, of[Of.STOPS.value], (segments,)),
                _part(integers, of[Of.LIMITS.value], (segments, of[Of.COLUMN_COUNT.value])),
                _part(integers, of[Of.EVENTS.value], (of[Of.EVENT_COUNT.value],)),
            )
            segments = of[Of.CURRENT_SEGMENT_COUNT.value]
            currents = _part(reals, of[Of.CURRENTS.value], (segments, of[Of.CURRENT_COLUMN_COUNT.value]))
            inputs = Inputs(
                _part(integers, of[Of.CURRENT_STOPS.value], (segments,)), currents, key[0], key[1]
            )
            silences = _part(integers, of[Of.SILENCES.value], (of[Of.SILENCE_COUNT.value],))

            padded = -(-size // WIDTH) * WIDTH
            stride = window * padded + _SPARE_SUMS
            state, state_ints = (
                _part(room.state, 0, (rows, padded)),
                _part(room.state_ints, 0, (rows, padded)),
            )
            stimuli = _part(room.stimuli, 0, (_EVENT_WINDOWS, -(-driven // WIDTH) * WIDTH))
            for i in range(_u64(ring_windows * stride)):
                ring[i] = 0
            for position in range(padded):
                for i in range(rows):
                    is_given = i >= VARIABLES and position < size
                    state[i, position] = initial[i - VARIABLES, first + position] if is_given else 0
                state_ints[REFRACTORY_END, position] = 0 if position < size else NEVER
                events[position] = has_fired[position] = 0

            index, ring_window, idle = 0, 0, ring_windows
            for now in range(0, tasks[task, Task.STOP.value], window):
                if not index:
                    for i in range(_u64(stimuli.size)):
                        room.stimuli[i] = stimulated
                    until = min(now + _EVENT_WINDOWS * window, stimulus_stop)
                    stimulate(drive, key, tasks[task, Task.TRIAL.value], now, until, window, stimuli)
                for i in range(_u64(driven)):
                    events[i] = stimuli[_u64(index), i]
                count = integrate(
                    state, state_ints, constants, inputs, room.positions, 0, padded, now, window,
                    of[Of.REFRACTORY.value], _part(ring, ring_window * stride, (stride,)), events,
                    room.scratch, _part(room.scratch, 0, (0,)), 0, spikes,
                )  # fmt: skip

                for i in range(_u64(count)):
                    source, slot = (
                        _u64(spikes[i] & CELL_MASK),
                        np.int64(spikes[i] >> CELL_BITS) & MAX_WINDOW - 1,
                    )
                    step, cell = now + slot, _u64(first) + source
                    totals[task, Total.LATE.value] += of[Of.LATE_START.value] <= step < of[Of.LAST_STOP.value]
                    if step < steps:
                        totals[task, Total.SPIKES.value] += 1
                        totals[task, Total.ACTIVE.value] += 1 - has_fired[source]
                        has_fired[source] = 1
                    for member in range(
                        table[Row.FIRST_READOUT.value, cell], table[Row.LAST_READOUT.value, cell]
                    ):
                        readout = _u64(members[_u64(member)])
                        if windows[readout, 0] <= step < windows[readout, 1]:
                            counts[task, readout] += 1
                            if first_steps.size and step < first_steps[task, readout]:
                                first_steps[task, readout] = step
                    spike_key = np.int64(table[Row.CELL.value, cell]) << 32 | step
                    if silences.size and rank(silences, spike_key + 1) & 1:
                        continue
                    later, arrival = ring_window, slot + delay
                    while arrival >= window:  # Dividing would take longer.
                        later, arrival = later + 1 if later + 1 < ring_windows else 0, arrival - window
                    sums = later * stride + arrival * padded
                    efficacy = np.int64(spikes[i]) >> 32 if has_efficacy else 1
                    begin, end = table[Row.FIRST_EDGE.value, cell], table[Row.LAST_EDGE.value, cell]
                    for edge in range(_u64(begin), _u64(end)):
                        ring[_u64(sums + (edges[edge] & mask))] += (edges[edge] >> shift) * efficacy

                idle, index = 0 if count else idle + 1, (index + 1) % _EVENT_WINDOWS
                ring_window = ring_window + 1 if ring_window + 1 < ring_windows else 0
                if idle >= ring_windows and now + window > stimulus_stop:
                    position = 0
                    while position < size and state[g_row, position] < safe_g:
                        position += 1
                    if position == size:  # Nothing can fire any more.
                        break

            for position in range(size):
                peaks[tasks[task, Task.PEAKS.value] + position] = state[PEAK, position]
                if fault_row and state_ints[fault_row, position]:
                    totals[task, Total.ABANDONED.value] = 1

    return kernel(run, model.name)
