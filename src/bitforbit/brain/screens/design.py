"""Everything, besides the wiring, that decides a screen; and the numbering of its conditions.

Conditions are counted and never listed. A block is one wiring at one level of the grid: its control, each
candidate, and then, on the real wiring, each candidate's first matched draw, each one's second, and so on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.experiments.groups import NO_CELLS, Groups
from bitforbit.brain.experiments.readouts import Readouts
from bitforbit.brain.request import Request
from bitforbit.brain.screens.conditions import Recording, has_fixed_input
from bitforbit.brain.stimuli import Current, Poisson, Silence, Stimulus
from bitforbit.core.errors import Error

# A stored screen is resumed and rerun by the rules that it began with. Version 1 let mute cells be drawn as
# matches for any cell, and by default tested only busy conditions for ignition.
VERSION = 2
BUSY_SHARE = 100  # A condition is busy if more than one cell in so many fired in a trial.


class Level(NamedTuple):
    gain: float
    rate_hz: float | None


class Condition(NamedTuple):
    number: int
    shuffle: int  # from 1; 0 is the real wiring
    level: int
    candidate: int | None  # None is the control
    draw: int  # of matched cells, from 1; 0 is the candidate itself


@dataclass(frozen=True, eq=False)
class Design:
    """The conditions of a screen."""

    request: Request  # at a gain of 1
    readouts: Readouts
    candidates: Groups
    labels: tuple[str, ...]  # [candidate] its cells' type, if they share one that its name does not give
    sides: tuple[str, ...]  # [candidate] that all its cells share, or ""
    mute_cells: np.ndarray  # [candidate] its cells of sign 0; NaN where a stored screen does not say
    action: str  # silence or activate
    start_ms: float
    stop_ms: float | None
    pulse_ms: float | None
    period_ms: float | None
    mv: float | None  # the current that activates, in place of Poisson events
    gains: tuple[float, ...]
    rates_hz: tuple[float, ...]  # of the activated candidate, or else of the `varied` stimuli
    varied: tuple[int, ...]
    latencies: bool
    matched: int
    shuffles: int
    ignition: str  # suspects, all or none
    after_ms: float | None
    activity: np.ndarray  # [2, cell] id and spikes of those that fire in the plain experiment, for matching
    version: int = VERSION

    @property
    def tests_every_condition(self) -> bool:
        """For ignition. "suspects" then differs from "all" only in how a quiet condition is recorded."""
        return self.ignition == "all" or (self.ignition == "suspects" and self.version > 1)

    @cached_property
    def recording(self) -> Recording:
        return Recording(
            self.request.trials, self.readouts, self.latencies, self.ignition, self.tests_every_condition,
            self.after_ms,
        )  # fmt: skip

    @property
    def all_mute(self) -> np.ndarray:
        """Marks the candidates whose spikes reach no cell, because none of their cells has a sign."""
        return self.mute_cells == self.candidates.sizes

    @cached_property
    def levels(self) -> list[Level]:
        return [Level(gain, rate) for gain in self.gains for rate in self.rates_hz or [None]]

    @property
    def n_levels(self) -> int:
        return len(self.gains) * max(len(self.rates_hz), 1)

    def levels_at(self, hz: float | None, gain: float | None) -> list[int]:
        """None fits any."""
        return [
            at
            for at, level in enumerate(self.levels)
            if gain in (None, level.gain) and hz in (None, level.rate_hz)
        ]

    def block_size(self, shuffle: int) -> int:
        return 1 + len(self.candidates) * (1 if shuffle else 1 + self.matched)

    @property
    def count(self) -> int:
        return self.control(self.shuffles + 1, 0)

    def control(self, shuffle: int, level: int) -> int:
        """The number of a block's first condition."""
        if not shuffle:
            return level * self.block_size(0)
        shuffled_blocks = (shuffle - 1) * self.n_levels + level
        return self.n_levels * self.block_size(0) + shuffled_blocks * self.block_size(1)

    def condition(self, number: int) -> Condition:
        is_whole = isinstance(number, int | np.integer) and not isinstance(number, bool)
        if not is_whole or not 0 <= number < self.count:
            raise Error(f"There is no condition {number!r}. Give a number from 0 to {self.count - 1}.")
        number = int(number)
        if (past_real_wiring := number - self.control(1, 0)) < 0:
            block, offset = divmod(number, self.block_size(0))
        else:
            block, offset = divmod(past_real_wiring, self.block_size(1))
            block += self.n_levels
        draw, candidate = divmod(offset - 1, len(self.candidates)) if offset else (0, None)
        return Condition(number, block // self.n_levels, block % self.n_levels, candidate, draw)

    def request_at(self, level: int, cells: np.ndarray = NO_CELLS, gain: float | None = None) -> Request:
        """The request of a level's control, or of the condition that acts on `cells`.

        The control names no candidate, not even at 0 Hz: under shiu that would end its refractory period.
        """
        gain, rate_hz = self.levels[level].gain if gain is None else gain, self.levels[level].rate_hz
        stimuli = list(self.request.stimuli)
        for index in self.varied:
            if isinstance(old := stimuli[index], Poisson) and rate_hz is not None:
                stimuli[index] = replace(old, hz=np.array(rate_hz))
        request = replace(self.request, stimuli=tuple(stimuli)).with_gain(gain)
        return request.with_stimulus(self.action_at(level)(cells)) if cells.size else request

    def action_at(self, level: int) -> Callable[[np.ndarray], Stimulus]:
        """What a level's conditions do to some ids."""
        times: dict[str, Any] = {"start_ms": self.start_ms, "stop_ms": self.stop_ms}
        if self.action == "silence":
            return partial(Silence, **times)
        times |= {"pulse_ms": self.pulse_ms, "period_ms": self.period_ms}
        if self.mv is None:
            return partial(Poisson, hz=self.levels[level].rate_hz or 0, **times)
        return partial(Current, mv=self.mv, **times)

    def has_fixed_input(self, level: int) -> bool:
        return has_fixed_input(self.request_at(level, self.candidates[0]))

    @property
    def onset_step(self) -> int:
        """What latencies count from: the activation's start, or the first stimulus's."""
        if self.action == "activate":
            return self.request.parameters.steps(self.start_ms, "start_ms")
        return self.request._stimulus_start

    def describe(self, condition: Condition) -> str:
        what = "control"
        if condition.candidate is not None:
            matched = f"matched draw {condition.draw} for " if condition.draw else ""
            what = f"{self.action} {matched}{self.candidates.names[condition.candidate]}"
        shuffle = f", shuffle {condition.shuffle}" if condition.shuffle else ""
        return f"{what}, {self.describe_level(condition.level)}{shuffle}"

    def describe_levels(self) -> str:
        return "; ".join(map(self.describe_level, range(min(self.n_levels, 10))))

    def describe_level(self, level: int) -> str:
        gain, rate_hz = self.levels[level]
        return f"gain {gain:g}" if rate_hz is None else f"{rate_hz:g} Hz, gain {gain:g}"
