"""Intervals on a ratio of times. They assume nothing of how the times are distributed."""

import math
import statistics
from collections.abc import Sequence

from bitforbit.audit.results.report import Speedup

CONFIDENCE = 0.99


def of_median(ratios: Sequence[float]) -> Speedup:
    """The sign test's interval. Under eight ratios even their range has less than the usual confidence."""
    ordered, count = sorted(ratios), len(ratios)
    if count < 2:
        return Speedup(ordered[0], pairs=count)
    cut, missed = 0, 2 / 2**count
    while (wider := missed + 2 * math.comb(count, cut + 1) / 2**count) <= 1 - CONFIDENCE:
        cut, missed = cut + 1, wider
    return Speedup(statistics.median(ordered), ordered[cut], ordered[-1 - cut], 1 - missed, count)


def paired(
    references: Sequence[Sequence[float]], candidates: Sequence[Sequence[float]]
) -> tuple[Speedup, list[Speedup]]:
    """The speed-up, and each side's control: one process against the other. Times are [process, round].

    What sets two equal processes apart, such as where their memory lies, is no noise that more rounds would
    average out. So the interval is widened until it covers every pairing of processes.
    """
    sides = [
        [statistics.geometric_mean(each) for each in zip(*side, strict=True)]
        for side in (references, candidates)
    ]
    found = of_median([one / other for one, other in zip(*sides, strict=True)])
    controls = [
        of_median([one / other for one, other in zip(*side, strict=True)])
        for side in (references, candidates)
        if len(side) == 2
    ]
    bias = math.prod(max(each.value, 1 / each.value) ** 0.5 for each in controls)
    return Speedup(found.value, found.low / bias, found.high * bias, found.confidence, found.pairs), controls
