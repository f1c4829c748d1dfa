"""Whether a contender's results are the expected ones: in every bit, up to rounding, or not."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.studies.fuse.torchscript.results import Agreement

_MAX_TRIALS = 40  # A comparison that rounding can tip does so in about half of them.
_MARGIN = 4


@dataclass
class Judge:
    """`nudged` yields the results again under rounding noise. Without it only equal bits will do."""

    against: str
    expected: Sequence[np.ndarray]
    causes: Sequence[str] = ()
    nudged: Iterator[Sequence[np.ndarray]] | None = None
    _reach: dict[int, np.ndarray] = field(default_factory=dict)
    _trials: int = 0

    def agreement(self, results: Sequence[np.ndarray], ours: bool) -> Agreement:
        """A rival may contract and reorder as it likes. We need a cause."""
        kinds = [[f"{each.dtype}{list(each.shape)}" for each in side] for side in (results, self.expected)]
        for got, wanted in itertools.zip_longest(*kinds):
            if got != wanted:
                return Agreement("differs", self.against, f"a result is {got}, not {wanted}")
        unequal = [at for at, each in enumerate(results) if _unequal_bits(each, self.expected[at]).any()]
        if not unequal:
            return Agreement("bits", self.against)
        gaps = {at: _gap(results[at], self.expected[at]) for at in unequal}
        if self.nudged and not any(each.any() for each in gaps.values()):
            return Agreement("close", self.against, "only the signs of zeros differ")
        if self.nudged and (self.causes or not ours):
            while self._beyond(gaps) and self._trials < _MAX_TRIALS:
                self._nudge(next(self.nudged))
            if not self._beyond(gaps):
                return Agreement("close", self.against, "; ".join(self.causes) if ours else "rounding")
            wrong = self._beyond(gaps)
        else:
            wrong = [(at, _unequal_bits(results[at], self.expected[at])) for at in unequal]
        at, places = wrong[0]
        index = tuple(map(int, np.argwhere(places)[0]))
        reason = (
            f"{np.count_nonzero(places):,} elements of result {at}; at {list(index)} it has "
            f"{results[at][index]}, not {self.expected[at][index]}"
        )
        return Agreement("differs", self.against, reason)

    def _nudge(self, results: Sequence[np.ndarray]) -> None:
        self._trials += 1
        for at, (result, expected) in enumerate(zip(results, self.expected, strict=False)):
            self._reach[at] = np.maximum(self._reach.get(at, 0), _gap(result, expected))

    def _beyond(self, gaps: dict[int, np.ndarray]) -> list[tuple[int, np.ndarray]]:
        places = {at: gap / _MARGIN > self._reach.get(at, 0) for at, gap in gaps.items()}
        return [(at, each) for at, each in places.items() if each.any()]


def _unequal_bits(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (floats.bits(one) != floats.bits(other)) & ((one == one) | (other == other))


def _gap(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Infinite where only one side is NaN."""
    if not floats.is_float(one.dtype):
        return np.maximum(np.abs(floats.wide(one) - floats.wide(other)), one != other)
    with np.errstate(all="ignore"):
        a, b = np.asarray(one, np.float64), np.asarray(other, np.float64)
        gap = np.asarray(np.abs(a - b))
    unknown = np.isnan(gap)
    gap[unknown] = np.where(np.isnan(a[unknown]) != np.isnan(b[unknown]), np.inf, 0)
    return gap
