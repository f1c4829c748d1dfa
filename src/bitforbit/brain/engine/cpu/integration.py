"""The CPU routine that steps one part of the cells through a window, a vector at a time."""

from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine import noise, voltage_bound
from bitforbit.brain.engine.cpu.input_events import rank
from bitforbit.brain.engine.cpu.rows import loader, store_rows
from bitforbit.brain.engine.spike_log import CELL_BITS, MAX_WINDOW
from bitforbit.brain.models.stepping import PEAK, PSP_G, PSP_V, REFRACTORY_END, SPIKES, VARIABLES, Model
from bitforbit.core import lanes
from bitforbit.core.jit import routine
from bitforbit.core.lanes.vectors import WIDTH, load, nonzero, splat, store, to_numba
from bitforbit.core.machine import lowest_bit

# A vector's input on each step lies in a scratch array: a row of zeros, the currents, and the noise.
_CURRENTS, _NOISE = WIDTH, (1 + MAX_WINDOW) * WIDTH
SCRATCH = _NOISE + (MAX_WINDOW + noise.STEPS) * WIDTH
_NOISE_STEPS = noise.STEPS

_noise_values = to_numba(noise.VALUES)
_u64 = np.uint64


class Inputs(NamedTuple):
    """The tables of `Currents`, and the key of the noise."""

    stops: np.ndarray
    table: np.ndarray
    key_low: int
    key_high: int


@routine
def _lay_out_currents(inputs: Inputs, columns: np.ndarray, now: int, steps: int, scratch: np.ndarray) -> int:
    """Returns the distance from one step's currents to the next's, which is 0 if they do not change."""
    segment = rank(inputs.stops, now + 1)
    is_steady = inputs.stops[segment] >= now + steps
    for slot in range(1 if is_steady else steps):
        segment += inputs.stops[segment] == now + slot
        for lane in range(WIDTH):
            scratch[_CURRENTS + slot * WIDTH + lane] = inputs.table[_u64(segment), _u64(columns[lane])]
    return 0 if is_steady else WIDTH


@routine
def _lay_out_noise(
    inputs: Inputs, ints: np.ndarray, at: int, now: int, steps: int, scratch: np.ndarray
) -> int:
    """`at` is the vector's place in the row ID_LOW. Returns where the noise of the step `now` lies."""
    row, first, key = ints.shape[1], now // _NOISE_STEPS, (inputs.key_low, inputs.key_high)
    low, high, trial = load(ints, at), load(ints, at + row), load(ints, at + 2 * row)
    for counter in range(first, (now + steps - 1) // _NOISE_STEPS + 1):
        values = _noise_values(low, high, trial, counter, key)
        store_rows(scratch, _NOISE + (counter - first) * _NOISE_STEPS * WIDTH, WIDTH, values)
    return _NOISE + now % _NOISE_STEPS * WIDTH


@routine
def _note_faults(masks: np.ndarray, now: int, faults: np.ndarray) -> None:
    for lane in range(WIDTH):
        if masks[lane] and not faults[lane]:
            faults[lane] = now + lowest_bit(np.int64(masks[lane])) + 1


def integration(model: Model) -> Any:
    programs = model.step, model.variable, voltage_bound.track(model.dtype)
    step, pick, track = map(to_numba, programs)
    subthreshold, apply_reset = to_numba(model.subthreshold), to_numba(model.apply_reset)
    narrow = to_numba(lanes.trace(lambda x: x.astype(np.int32), x=model.int_dtype))
    widen = to_numba(lanes.trace(lambda x: x.astype(model.int_dtype), x=np.int32))
    n, load_variables, load_parameters = (
        model.n_variables,
        loader(model.n_variables),
        loader(model.n_parameters),
    )
    # Numba compiles only the branches that these choose.
    defers_reset, fire_freely, watches = model.defers_reset, model.driven_fire_freely, model.watches
    has_current, has_noise, has_efficacy = model.has_current, model.has_noise, model.has_efficacy
    fault_row, column_row, id_row = (model.row.get(name, 0) for name in ("FAULT", "COLUMN", "ID_LOW"))

    @routine
    def integrate(
        state: np.ndarray,
        state_ints: np.ndarray,
        constants: tuple[Any, Any],
        inputs: Inputs,
        cells: np.ndarray,
        first: int,
        part: int,
        now: int,
        steps: int,
        refractory: int,
        sums: np.ndarray,
        events: np.ndarray,
        scratch: np.ndarray,
        traced: np.ndarray,
        variable: int,
        spikes: np.ndarray,
    ) -> int:
        """Step a part through a window, clearing its input. `state_ints` is the state's view as integers."""
        count, row, spare = 0, state.shape[1], events.size - WIDTH
        efficacies = sums.size - MAX_WINDOW * WIDTH  # where those of a vector's steps are kept
        for offset in range(0, min(part, row - first), WIDTH):
            at = first + offset
            x = load_variables(state, VARIABLES * row + at, row)
            own = load_parameters(state, (VARIABLES + n) * row + at, row)
            (refractory_end,) = narrow(load(state_ints, REFRACTORY_END * row + at))
            fired = faults = held_faults = splat(np.uint32(0))
            stimuli = load(events, offset)
            store(events, offset, fired)
            currents = stride = noises = 0
            if has_current and nonzero(load(state_ints, column_row * row + at)):
                currents = _CURRENTS
                stride = _lay_out_currents(inputs, state_ints[column_row, at:], now, steps, scratch)
            if has_noise:
                noises = _lay_out_noise(inputs, state_ints, id_row * row + at, now, steps, scratch)

            if (
                defers_reset
                and steps <= refractory + 1
                and not (traced.size or (fire_freely and nonzero(stimuli)))
            ):
                slot, bit = 0, 1
                while bit != 1 << steps:  # LLVM would unroll a counted loop, and then spill the state.
                    arriving = load(sums, slot * part + offset)
                    store(sums, slot * part + offset, splat(np.int32(0)))
                    current, noise = (
                        load(scratch, currents + slot * stride),
                        load(scratch, noises + slot * WIDTH),
                    )
                    below = subthreshold(
                        x, own, refractory_end, stimuli, faults, held_faults, arriving, current, noise,
                        now + slot, bit, constants[0],
                    )  # fmt: skip
                    x, (stimuli, faults, held_faults) = below[:n], below[n:]
                    slot, bit = slot + 1, 2 * bit
                reset = apply_reset(
                    x, own, refractory_end, stimuli, faults, held_faults, now, refractory, constants[0]
                )
                x, (refractory_end, fired, faults) = reset[:n], reset[n:]
            else:
                for slot in range(steps):
                    arriving = load(sums, slot * part + offset)
                    store(sums, slot * part + offset, splat(np.int32(0)))
                    current, noise = (
                        load(scratch, currents + slot * stride),
                        load(scratch, noises + slot * WIDTH),
                    )
                    stepped = step(
                        x, own, refractory_end, fired, faults, arriving, current, noise, stimuli,
                        now + slot, refractory, 1 << slot, constants[0],
                    )  # fmt: skip
                    x, (refractory_end, fired, faults, efficacy) = stepped[:n], stepped[n:]
                    if has_efficacy:
                        store(sums, efficacies + slot * WIDTH, efficacy)
                    if traced.size:
                        store(traced, slot * part + offset, pick(x, own, variable)[0])
            store_rows(state, VARIABLES * row + at, row, x)
            if watches and nonzero(faults):
                store(events, spare, faults)
                _note_faults(events[spare:], now, state_ints[fault_row, at:])

            psp_v, psp_g = load(state, PSP_V * row + at), load(state, PSP_G * row + at)
            peak, total = load(state, PEAK * row + at), narrow(load(state_ints, SPIKES * row + at))[0]
            psp_v, psp_g, peak, total = track(psp_v, psp_g, peak, total, fired, constants[1])
            store(state, PSP_V * row + at, psp_v)
            store(state, PSP_G * row + at, psp_g)

            firing = nonzero(fired)
            if firing:
                store(state_ints, REFRACTORY_END * row + at, widen(refractory_end)[0])
                store(state, PEAK * row + at, peak)
                store(state_ints, SPIKES * row + at, widen(total)[0])
                store(events, spare, fired)
                while firing:
                    lane = lowest_bit(firing)
                    firing &= firing - 1
                    slots = np.int64(events[_u64(spare + lane)])
                    while slots:
                        record = lowest_bit(slots) << CELL_BITS | cells[_u64(at + lane)]
                        if has_efficacy:
                            record |= np.int64(sums[efficacies + lowest_bit(slots) * WIDTH + lane]) << 32
                        spikes[_u64(count)] = record
                        count += 1
                        slots &= slots - 1
        return count

    return integrate
