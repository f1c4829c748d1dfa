"""How many late spikes mean no ignition, under a model whose cells fire unprovoked.

A trial is compared with the same trial untouched. But noise or a bias alone can light a loop, and that trial
has then ignited too. So it is also run with those switched off part way, which shows what sustains itself.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.models.choice import definition_of
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.models.symbols import program
from bitforbit.brain.models.values import numbers_of
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import MAX_MV, Current
from bitforbit.brain.timing import LATE_SHARE

# A trial has ignited if it fires this many times as much as it would untouched,
FACTOR = 2
DEVIATIONS = 5  # and more by so many standard deviations of a Poisson count.

# Simulates a request, and gives each trial's spikes on these steps.
CountLate = Callable[[Request, range], np.ndarray]

# The conditions of a screen, and the runs that look for an ignition's cause, differ only in their stimuli.
_known: "weakref.WeakKeyDictionary[Connectome, dict[Hashable, np.ndarray]]" = weakref.WeakKeyDictionary()


def allowed(cns: Connectome, plan: Plan, device: str, late: np.ndarray, count: CountLate) -> np.ndarray:
    """For each of a plan's trials, which had so many `late` spikes."""
    request, neuron, values = plan.request, plan.request.neuron, hashlib.sha256()
    for value in neuron.numbers.values():
        values.update(numbers_of(value).tobytes())
    key = (
        neuron.digest,
        neuron.gain,
        values.digest(),
        request.seed,
        request.trials,
        plan.ignition_window,
        device,
        request.graded and request._network.digest,
    )
    if key not in (known := _known.setdefault(cns, {})):
        known[key] = _measured(
            plan, count, None if request.stimuli or request.lights or plan.variants else late
        )
    return known[key][plan.trial_numbers(range(plan.trials))]


def _measured(plan: Plan, count: CountLate, untouched_late: np.ndarray | None) -> np.ndarray:
    window, has_noise = plan.ignition_window, plan.model.has_noise
    untouched = replace(plan.request, stimuli=(), lights=(), record="counts", traces=None, final_state=False)
    if (late := untouched_late) is None:
        late = count(untouched if has_noise else replace(untouched, trials=1), window)
    most = _well_beyond(late)
    if not late.any():
        return np.broadcast_to(most, plan.request.trials)
    sustained = _outlasting_bias(plan, untouched, count)
    if has_noise:
        sustained = np.maximum(sustained, _outlasting_noise(plan, untouched, count))
    # Midway between a trial with that activity and one without it, if chance cannot bridge the gap.
    is_clear = sustained > (_chance(late) if has_noise else 1)
    most = np.where(is_clear, np.maximum(late - sustained // 2, 0), most)
    return np.broadcast_to(most, plan.request.trials)


def _chance(spikes: np.ndarray) -> np.ndarray:
    return np.ceil(DEVIATIONS * np.sqrt(spikes)).astype(np.int64)


def _well_beyond(spikes: np.ndarray) -> np.ndarray:
    return FACTOR * spikes + _chance(spikes)


def _cut_short(plan: Plan, untouched: Request, definition: Definition) -> tuple[Request, range]:
    """A request that ends where the test's window begins, and a window as long after that."""
    start, length = plan.ignition_window.start, len(plan.ignition_window)
    request = replace(untouched, duration_ms=untouched.parameters.time_ms(start), definition=definition)
    return request, range(start + (LATE_SHARE - 1) * length, start + LATE_SHARE * length)


def _outlasting_bias(plan: Plan, untouched: Request, count: CountLate) -> np.ndarray:
    """The late spikes of `LIF` without noise, after the cells that fire by their bias have lost it."""
    if untouched.model != "lif" or untouched.graded:
        return np.zeros(1, np.int64)
    given = untouched.neuron.numbers
    rest, bias, threshold = (
        np.broadcast_to(numbers_of(given[f"{name}_mv"]), plan.cells) for name in ("rest", "bias", "threshold")
    )
    if not (pacing := rest + bias > threshold).any():
        return np.zeros(1, np.int64)
    # A current stands in for what is taken away, since it ends with the trial.
    kept = np.where(pacing, np.minimum(0, threshold - rest - 1), bias)
    calm = definition_of("lif", given | {"bias_mv": kept, "noise_mv": 0.0})
    request, window = _cut_short(plan, untouched, replace(calm, gain=untouched.neuron.gain))
    drive = Current(plan.ids[pacing], np.minimum(bias - kept, MAX_MV)[pacing])
    return count(replace(request, stimuli=(drive,), trials=1), window)


def _outlasting_noise(plan: Plan, untouched: Request, count: CountLate) -> np.ndarray:
    """Each trial's late spikes after its noise has ended, beyond those of a brain that never had any."""
    gated, window = _cut_short(plan, untouched, _with_gated_noise(untouched.neuron))
    spiking = np.setdiff1d(plan.ids, untouched._network.ids) if untouched.graded else plan.ids
    late = count(replace(gated, stimuli=(Current(spiking, 1),)), window)
    if not late.any():
        return late
    noiseless = replace(gated, stimuli=(Current(plan.ids[:1], 0),), trials=1)  # It has the same kernels.
    return np.maximum(late - _well_beyond(count(noiseless, window)), 0)


def _with_gated_noise(model: Definition) -> Definition:
    """The same model, in which a current only multiplies the noise. A stimulus can so switch that off."""
    update = model.equations.update
    *others, current, noise = update.arguments
    results = update.render(
        [*others, current.alike(0), noise * current], lambda step, *operands: replace(step, operands=operands)
    )
    equations = replace(model.equations, update=program(update.name, dict(update.parameters), results))
    trace = model.trace._replace(equations=equations)
    return replace(model, digest=trace.digest, _trace=trace)
