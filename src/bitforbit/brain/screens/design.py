"""Everything, besides the wiring, that decides a screen; and the numbering of its conditions.

Conditions are counted and never listed. A block is one wiring at one level of the grid: its control, each
candidate, and then, on the real wiring, each candidate's first matched draw, each one's second, and so on.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitforbit.brain.experiments.groups import Groups
from bitforbit.brain.experiments.requests import NOBODY, with_gain
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Events, Poisson, Silence
from bitforbit.core.errors import Error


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
    request: Request  # at a gain of 1
    readouts: Groups
    candidates: Groups
    labels: tuple[str, ...]  # [candidate] its cells' type, if they share one that its name does not give
    action: str  # silence or activate
    start_ms: float
    stop_ms: float | None
    gains: tuple[float, ...]
    rates_hz: tuple[float, ...]  # of the activated candidate, or else of the `varied` stimuli
    varied: tuple[int, ...]
    latencies: bool
    matched: int
    shuffles: int
    ignition: str  # which conditions are tested: suspects, all or none
    after_ms: float | None
    activity: np.ndarray  # [2, cell] id and spikes of those that fire in the plain experiment, for matching

    @cached_property
    def levels(self) -> list[Level]:
        return [Level(gain, rate) for gain in self.gains for rate in self.rates_hz or [None]]

    def block_size(self, shuffle: int) -> int:
        return 1 + len(self.candidates) * (1 if shuffle else 1 + self.matched)

    @property
    def count(self) -> int:
        return self.control(self.shuffles + 1, 0)

    def control(self, shuffle: int, level: int) -> int:
        """The number of a block's first condition."""
        levels = len(self.gains) * max(len(self.rates_hz), 1)
        if not shuffle:
            return level * self.block_size(0)
        return levels * self.block_size(0) + ((shuffle - 1) * levels + level) * self.block_size(1)

    def condition(self, number: int) -> Condition:
        if (
            isinstance(number, bool)
            or not isinstance(number, int | np.integer)
            or not 0 <= number < self.count
        ):
            raise Error(f"There is no condition {number!r}. Give a number from 0 to {self.count - 1}.")
        number = int(number)
        if (beyond := number - self.control(1, 0)) < 0:
            block, place = divmod(number, self.block_size(0))
        else:
            block, place = divmod(beyond, self.block_size(1))
            block += len(self.levels)
        draw, candidate = divmod(place - 1, len(self.candidates)) if place else (0, None)
        return Condition(number, block // len(self.levels), block % len(self.levels), candidate, draw)

    @property
    def batched(self) -> bool:
        """Whether the conditions of a block differ only in who is silenced throughout."""
        return self.action == "silence" and not self.start_ms and self.stop_ms is None

    def request_at(self, level: int, cells: np.ndarray = NOBODY, gain: float | None = None) -> Request:
        """The control's, or with `cells` a condition's.

        The control names no candidate, not even at 0 Hz: a model may treat every named cell apart.
        """
        gain, rate_hz = self.levels[level].gain if gain is None else gain, self.levels[level].rate_hz
        stimuli = list(self.request.stimuli)
        for place in self.varied:
            if isinstance(old := stimuli[place], Poisson) and rate_hz is not None:
                stimuli[place] = Poisson(old.ids, rate_hz, old.start_ms, old.stop_ms)
        request = with_gain(replace(self.request, stimuli=tuple(stimuli)), gain)
        if not cells.size:
            return request
        if self.action == "silence":
            return request.with_stimulus(Silence(cells, self.start_ms, self.stop_ms))
        return request.with_stimulus(Poisson(cells, rate_hz or 0, self.start_ms, self.stop_ms))

    @property
    def onset_step(self) -> int:
        """What latencies count from: the activation's start, or the first stimulus's."""
        request = self.request
        if self.action == "activate":
            return request.parameters.steps(self.start_ms, "start_ms")
        starts = [request.span(each).start for each in request.stimuli if isinstance(each, Poisson)]
        events = [each.steps for each in request.stimuli if isinstance(each, Events) and each.steps.size]
        return min([*starts, *(int(each.min()) for each in events)], default=0)

    def describe(self, condition: Condition) -> str:
        what = "control"
        if condition.candidate is not None:
            matched = f"matched draw {condition.draw} for " if condition.draw else ""
            what = f"{self.action} {matched}{self.candidates.names[condition.candidate]}"
        shuffle = f", shuffle {condition.shuffle}" if condition.shuffle else ""
        return f"{what}, {self.describe_level(condition.level)}{shuffle}"

    def describe_level(self, level: int) -> str:
        gain, rate_hz = self.levels[level]
        return f"gain {gain:g}" if rate_hz is None else f"{rate_hz:g} Hz, gain {gain:g}"
