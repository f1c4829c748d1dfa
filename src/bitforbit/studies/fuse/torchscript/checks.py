"""Whether an implementation's results are the expected ones: in every bit, up to rounding, or not."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.studies.fuse.torchscript.results import Agreement

_MAX_TRIALS = 40  # A comparison that rounding can tip does so in about half of them.
_MARGIN = 4


@dataclass
class Checker:
    """`perturbed` yields the results again under rounding noise. Without it only equal bits will do."""

    against: str
    expected: Sequence[np.ndarray]
    causes: Sequence[str] = ()
    perturbed: Iterator[Sequence[np.ndarray]] | None = None
    _spread: dict[int, np.ndarray] = field(default_factory=dict)
    _trials: int = 0

    def agreement(self, results: Sequence[np.ndarray], ours: bool) -> Agreement:
        """A baseline may contract and reorder as it likes. Ours may differ only for one of the `causes`."""
        kinds = [[f"{array.dtype}{list(array.shape)}" for array in side] for side in (results, self.expected)]
        for got, wanted in itertools.zip_longest(*kinds):
            if got != wanted:
                return Agreement("differs", self.against, f"a result is {got}, not {wanted}")
        unequal = [i for i, got in enumerate(results) if _unequal_bits(got, self.expected[i]).any()]
        if not unequal:
            return Agreement("bits", self.against)
        gaps = {i: _gap(results[i], self.expected[i]) for i in unequal}
        if self.perturbed and not any(gap.any() for gap in gaps.values()):
            return Agreement("close", self.against, "only the signs of zeros differ")
        if self.perturbed and (self.causes or not ours):
            while self._beyond(gaps) and self._trials < _MAX_TRIALS:
                self._add_trial(next(self.perturbed))
            if not self._beyond(gaps):
                return Agreement("close", self.against, "; ".join(self.causes) if ours else "rounding")
            wrong = self._beyond(gaps)
        else:
            wrong = [(i, _unequal_bits(results[i], self.expected[i])) for i in unequal]
        i, mask = wrong[0]
        index = tuple(map(int, np.argwhere(mask)[0]))
        example = f"at {list(index)} it has {results[i][index]}, not {self.expected[i][index]}"
        reason = f"{np.count_nonzero(mask):,} elements of result {i}; {example}"
        return Agreement("differs", self.against, reason)

    def _add_trial(self, results: Sequence[np.ndarray]) -> None:
        self._trials += 1
        for i, (result, expected) in enumerate(zip(results, self.expected, strict=False)):
            self._spread[i] = np.maximum(self._spread.get(i, 0), _gap(result, expected))

    def _beyond(self, gaps: dict[int, np.ndarray]) -> list[tuple[int, np.ndarray]]:
        masks = {i: gap / _MARGIN > self._spread.get(i, 0) for i, gap in gaps.items()}
        return [(i, mask) for i, mask in masks.items() if mask.any()]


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
