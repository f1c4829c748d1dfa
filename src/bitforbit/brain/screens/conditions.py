"""What the machinery that runs and stores conditions needs to know. Screens and sweeps both provide it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.batched_series import Series
from bitforbit.brain.experiments.readouts import Readouts
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Current, Events, Poisson
from bitforbit.core.errors import Error


@dataclass(frozen=True, eq=False)
class Recording:
    """What is kept of each condition."""

    trials: int
    readouts: Readouts
    latencies: bool
    ignition: str  # suspects, all or none
    tests_every_condition: bool
    after_ms: float | None

    @property
    def dtype(self) -> np.dtype:
        """Of a record."""
        trials, readouts = self.trials, len(self.readouts)
        return np.dtype(
            [
                ("counts", "<i8", (trials, readouts)),
                ("first_steps", "<i8", (trials, readouts * self.latencies)),  # or -1
                ("spikes", "<i8", (trials,)),
                ("active", "<i8", (trials,)),
                ("late", "<i8", (trials,)),  # spikes in the ignition test's window, or NOT_COUNTED
                ("checksum", "<i8"),
            ]
        )


class Conditions(Protocol):
    """A design, whose conditions are numbered from 0."""

    @property
    def count(self) -> int: ...

    @property
    def recording(self) -> Recording: ...


def has_fixed_input(request: Request) -> bool:
    """Whether some input is the same in every trial: light, a current, given events, or one on every step."""
    every_step_hz = 1000 / request.parameters.dt_ms
    return bool(request.lights) or any(
        (stimulus.hz >= every_step_hz).any()
        if isinstance(stimulus, Poisson)
        else isinstance(stimulus, Events | Current)
        for stimulus in request.stimuli
    )


def mute_cells(cns: Connectome, signs: np.ndarray, request: Request) -> np.ndarray:
    """Marks the cells that reach nobody. An effect of 0 would only show that their sign is unknown."""
    if request.graded and request._network.has_signed_weights:
        return (signs == 0) & ~request._network.members(cns)
    return signs == 0


def check_sizes(kind: str, sizes: Mapping[str, tuple[int, int]]) -> None:
    """`sizes` gives a lower bound and the limit of each thing that a screen or a sweep has."""
    for name, (size, limit) in sizes.items():
        if size > limit:
            raise Error(f"The {kind} has at least {size:,} {name}, and the limit is {limit:,}. Split it up.")


class Rewiring(NamedTuple):
    """How a worker makes a job's wiring from the connectome that it holds."""

    key: object  # equal for equal wirings
    apply: Callable[[Connectome], Connectome]


class Work(NamedTuple):
    """Some consecutive conditions on one wiring."""

    rewiring: Rewiring | None
    series: tuple[Series, ...]

    @property
    def size(self) -> int:
        return sum(len(each.ids) for each in self.series)


class Workload(NamedTuple):
    kind: str  # screen or sweep
    take: Callable[[int, int], Work]  # from the first of a range of conditions, as many as can go together
    simulated_s: float  # of a condition
    shares_control: bool = False  # whether each job runs its control again, to copy trials from it

    @property
    def activity(self) -> str:
        return f"{self.kind.capitalize()}ing"
