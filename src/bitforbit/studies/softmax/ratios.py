"""Ratios of times within races, and the study's question: does one persistent kernel still pay?"""

import statistics
from collections.abc import Callable, Iterable, Sequence

from bitforbit import audit
from bitforbit.audit.checks import confidence
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.results import Lap, Race

_MARGIN = 1.02  # A GPU's rounds are so steady that where an array happens to lie would count as a difference.

Pick = Callable[[Race], Lap | None]


def median_s(lap: Lap) -> float:
    return statistics.median(lap.samples_s)


def fastest(names: Iterable[str]) -> Pick:
    """Among these contenders and their tiles. A variant whose result was wrong is passed over."""
    wanted = set(names)

    def pick(race: Race) -> Lap | None:
        laps = (each for each in race.laps if each.contender in wanted)
        return min(
            (each for each in laps if each.right or each.contender not in VARIANTS),
            key=median_s,
            default=None,
        )

    return pick


def ratio(races: Sequence[Race], above: Pick, below: Pick) -> audit.Speedup | None:
    """One's time over another's: in each round the geometric mean over the races, then the rounds' median."""
    by_race = []
    for race in races:
        if not ((one := above(race)) and (other := below(race))):
            return None
        by_race.append([a / b for a, b in zip(one.samples_s, other.samples_s, strict=True)])
    means = [statistics.geometric_mean(each) for each in zip(*by_race, strict=False)]
    return confidence.of_median(means) if means else None


PERSISTENT = fastest(name for name, each in VARIANTS.items() if each.persistent and each.graph)
OTHERS = fastest(name for name, each in VARIANTS.items() if not each.persistent and each.graph)
_FUSED = fastest(name for name in VARIANTS if name.startswith("local") and VARIANTS[name].graph)

# What each step buys: the time without it over the time with it.
GAINS: dict[str, tuple[Pick, Pick]] = {
    **{
        f"A graph, for {each.family}": (fastest([name]), fastest([each.family]))
        for name, each in VARIANTS.items()
        if not each.graph
    },
    "Fusion: the best local variant over the baseline": (fastest(["baseline"]), _FUSED),
    "Persistence: the best such variant over the best other": (OTHERS, PERSISTENT),
    "A barrier a row over one for the grid": (fastest(["retained"]), fastest(["row_retained"])),
    **{
        what: (fastest([name]), fastest(["roundtrip_off"]))
        for what, name in [
            ("Keeping x on chip", "input_reload"),
            ("Keeping the exponentials on chip", "roundtrip_on"),
            ("Keeping both on chip", "both_reload"),
        ]
    },
    "The control: retained over its masked build": (fastest(["roundtrip_off"]), fastest(["retained"])),
}


def answer(races: Sequence[Race]) -> str:
    """By each batch's 99% interval, against the best variant that is not persistent, with both as graphs."""
    said: dict[str, list[str]] = {}
    for race in races:
        if gain := ratio([race], OTHERS, PERSISTENT):
            pays, loses = gain.low > _MARGIN, gain.high < 1 / _MARGIN
            word = "It pays" if pays else "It loses" if loses else "No difference is shown"
            said.setdefault(word, []).append(f"{race.work.batch} ({gain.value:.3g}x)")
    if not said:
        return "Not known: no race had both a persistent variant and another."
    if "It pays" in said:
        verdict = "Yes" if len(said) == 1 else "In part"
    else:
        verdict = "No" if "It loses" in said else "Not measurably"
    return " ".join([f"{verdict}.", *(f"{word} at {', '.join(batches)}." for word, batches in said.items())])
