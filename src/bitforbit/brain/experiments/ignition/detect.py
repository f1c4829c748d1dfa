"""The test for ignition: carry a trial on without its stimuli, and see whether cells still fire."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.requests import NOBODY, Simulator
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Events, Poisson, Silence, Stimulus

SUSPECT_SHARE = 100  # A trial in which more than one cell in so many fired may have ignited.
_TIME_CONSTANTS = 10  # What a cell was given has by then fallen to a 20,000th.
_WINDOW_SHARE = 4


@dataclass(frozen=True, eq=False)
class Aftermath:
    """Late spikes are those of `whole` that `before` lacks. Both start with the trial's own spikes."""

    stop_ms: float  # of the last stimulus
    before: Request
    whole: Request

    def late_spikes(
        self,
        simulator: Simulator,
        silencings: Sequence[np.ndarray] = (NOBODY,),
        whole: np.ndarray | None = None,
    ) -> np.ndarray:
        """As [silencing, trial]. `whole` are the spikes of that request, if they are known."""
        whole = simulator.tally(self.whole, silencings).spikes if whole is None else whole
        return whole - simulator.tally(self.before, silencings).spikes


def is_tested(test: str, most_active: int, cns: Connectome) -> bool:
    """The test more than triples a condition's cost, so by default only busy ones get it."""
    return test == "all" or (test == "suspects" and most_active * SUSPECT_SHARE > cns.n_neurons)


def aftermath_of(request: Request, after_ms: float | None) -> Aftermath:
    p = request.parameters
    if after_ms is None:
        slowest_ms = max(p.tau_membrane_ms, p.tau_synapse_ms, p.delay_ms + p.refractory_ms)
        after = math.ceil(_TIME_CONSTANTS * slowest_ms / p.dt_ms - 1e-6)
    else:
        after = p.steps(after_ms, "after_ms")
    stop = max((_last_step(request, each) + 1 for each in request.stimuli), default=0)
    end = max(request.steps, stop + after)
    stimuli = tuple(cut for each in request.stimuli for cut in _cut(request, each))
    before, whole = (
        replace(request, stimuli=stimuli, duration_ms=p.time_ms(steps))
        for steps in (end - after // _WINDOW_SHARE, end)
    )
    return Aftermath(p.time_ms(stop), before, whole)


def _last_step(request: Request, stimulus: Stimulus) -> int:
    if isinstance(stimulus, Events):
        return int(stimulus.steps[stimulus.steps < request.steps].max(initial=-1))
    return span.stop - 1 if isinstance(stimulus, Poisson) and (span := request.span(stimulus)) else -1


def _cut(request: Request, stimulus: Stimulus) -> Iterator[Stimulus]:
    """The same stimulus within the trial, and none after it. Cells silenced at its end stay so."""
    if isinstance(stimulus, Events):
        within = stimulus.steps < request.steps
        yield Events(stimulus.ids[within], stimulus.steps[within])
        if not within.all():
            yield Poisson(stimulus.ids[~within], 0, 0, 0)  # A model may treat every named cell apart.
    elif isinstance(stimulus, Silence):
        if span := request.span(stimulus):
            yield Silence(
                stimulus.ids, stimulus.start_ms, stimulus.stop_ms if span.stop < request.steps else None
            )
    else:
        stop_ms = min(request.duration_ms, math.inf if stimulus.stop_ms is None else stimulus.stop_ms)
        start_ms = min(stimulus.start_ms, stop_ms)
        yield Poisson(stimulus.ids, stimulus.hz, start_ms, stop_ms, stimulus.bin_ms)
