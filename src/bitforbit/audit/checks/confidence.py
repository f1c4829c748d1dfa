"""Distribution-free confidence intervals for a ratio of times."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from bitforbit.audit.results.report import Speedup

CONFIDENCE = 0.99


def of_median(ratios: Sequence[float]) -> Speedup:
    """Return the median with the sign test's interval.

    Under eight ratios no interval reaches `CONFIDENCE`, so their range is given with its lower confidence.
    """
    ordered, count = sorted(ratios), len(ratios)
    if count < 2:
        return Speedup(ordered[0], pairs=count)
    # SciPy's `quantile_test` gives the same ends, but importing it adds 0.6 s to every audit.
    rank, tails = 0, 2 / 2**count
    while (wider := tails + 2 * math.comb(count, rank + 1) / 2**count) <= 1 - CONFIDENCE:
        rank, tails = rank + 1, wider
    return Speedup(statistics.median(ordered), ordered[rank], ordered[-1 - rank], 1 - tails, count)


def paired(
    references: Sequence[Sequence[float]], candidates: Sequence[Sequence[float]]
) -> tuple[Speedup, list[Speedup]]:
    """Return the speed-up, and for each side a control that times its two processes against each other.

    Times are indexed [process][round]. Two equal processes can differ systematically, for example in memory
    layout, and more rounds do not average that out. So the interval is widened by the controls' bias.
    """

    def ratio(*times: Sequence[float]) -> Speedup:
        return of_median([first / second for first, second in zip(*times, strict=True)])

    sides = references, candidates
    speedup = ratio(*(list(map(statistics.geometric_mean, zip(*side, strict=True))) for side in sides))
    controls = [ratio(*side) for side in sides if len(side) == 2]
    bias = math.prod(max(control.value, 1 / control.value) ** 0.5 for control in controls)
    return replace(speedup, low=speedup.low / bias, high=speedup.high * bias), controls
