"""Everything, besides the connectome, that decides what a run returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain.models import MODELS
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.stimuli import Poisson, Silence, Stimulus, whole_numbers
from bitforbit.core.errors import Error, whole_number

MAX_TRIALS = 2**31 - 1


def _stimuli(given: Stimulus | Iterable[Stimulus] | None) -> tuple[Stimulus, ...]:
    stimuli = () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)
    for each in stimuli:
        if not isinstance(each, Stimulus):
            raise Error(
                f"stimuli holds {each!r}. Give a list of brain.Poisson, brain.Events or brain.Silence."
            )
    return stimuli


@dataclass(frozen=True, eq=False)
class Request:
    """The checked arguments of `simulate`, whose names its fields share."""

    stimuli: tuple[Stimulus, ...]
    duration_ms: float
    model: str
    parameters: Parameters
    trials: int
    seed: int
    record: Literal["spikes", "counts"] | np.ndarray  # or ascending ids
    traces: np.ndarray | None  # ascending ids
    final_state: bool
    all_cells: bool

    @classmethod
    def checked(
        cls,
        stimuli: Stimulus | Iterable[Stimulus] | None,
        duration_ms: float,
        model: str,
        parameters: Parameters | Mapping[str, float] | None,
        trials: int,
        seed: int,
        silence: ArrayLike | None,
        record: str | ArrayLike,
        traces: ArrayLike | None,
        final_state: bool,
        all_cells: bool,
    ) -> "Request":
        if not isinstance(model, str) or model not in MODELS:
            raise Error(f"There is no model {model!r}. Choose {' or '.join(MODELS)}.")
        parameters = Parameters.of(parameters)
        if parameters.steps(duration_ms, "duration_ms") == 0:
            raise Error(f"duration_ms is {duration_ms}. Give at least one step, {parameters.dt_ms:g} ms.")
        recorded: Literal["spikes", "counts"] | np.ndarray
        if not isinstance(record, str):
            recorded = np.unique(whole_numbers(record, "record"))
        elif record in ("spikes", "counts"):
            recorded = "spikes" if record == "spikes" else "counts"
        else:
            raise Error(f"record is {record!r}. Give 'spikes', 'counts' or the ids of the cells to record.")
        request = cls(
            stimuli=_stimuli(stimuli) + (() if silence is None else (Silence(silence),)),
            duration_ms=float(duration_ms),
            model=model,
            parameters=parameters,
            trials=whole_number(trials, "trials", 1, MAX_TRIALS),
            seed=whole_number(seed, "seed", 0, 2**64 - 1),
            record=recorded,
            traces=None if traces is None else np.unique(whole_numbers(traces, "traces")),
            final_state=bool(final_state),
            all_cells=bool(all_cells),
        )
        for stimulus in request.stimuli:
            if isinstance(stimulus, Poisson | Silence):
                request.span(stimulus)
        return request

    @property
    def steps(self) -> int:
        return self.parameters.steps(self.duration_ms, "duration_ms")

    def with_stimulus(self, stimulus: Stimulus) -> "Request":
        return replace(self, stimuli=(*self.stimuli, stimulus))

    def span(self, stimulus: Poisson | Silence) -> range:
        """The steps of this run on which a stimulus acts, with the first step of each of its bins."""
        kind, steps = type(stimulus).__name__, self.parameters.steps
        start, stop = steps(stimulus.start_ms, f"{kind}'s start_ms"), self.steps
        if stimulus.stop_ms is not None:
            if (given := steps(stimulus.stop_ms, f"{kind}'s stop_ms")) < start:
                raise Error(f"{stimulus} stops before it starts. Give a stop_ms of start_ms or more.")
            stop = min(stop, given)
        if isinstance(stimulus, Silence) or stimulus.bin_ms is None:
            return range(start, stop, self.steps)
        if (width := steps(stimulus.bin_ms, "Poisson's bin_ms")) == 0:
            raise Error(f"Poisson's bin_ms is 0. Give at least one step, {self.parameters.dt_ms:g} ms.")
        return range(start, min(stop, start + width * len(stimulus.hz)), width)
