"""Ratios of times within benchmarks, and the study's question: does one persistent kernel still pay?"""

import statistics
from collections.abc import Callable, Sequence

from bitforbit import audit
from bitforbit.audit.checks import confidence
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.results import INDUCTOR, PYTORCH, Benchmark, EntryTiming

_MARGIN = 1.02  # A GPU's times are so steady that even an array's address makes a significant difference.

Pick = Callable[[Benchmark], EntryTiming | None]


def fastest(*names: str) -> Pick:
    """Picks the fastest of these implementations and their tiles, passing over a variant that was wrong."""

    def pick(benchmark: Benchmark) -> EntryTiming | None:
        named = (timing for timing in benchmark.timings if timing.implementation in names)
        valid = (timing for timing in named if timing.correct or timing.implementation not in VARIANTS)
        return min(valid, key=lambda timing: timing.wall_s, default=None)

    return pick


def ratio(benchmarks: Sequence[Benchmark], above: Pick, below: Pick) -> audit.Speedup | None:
    """One time over another: each round's geometric mean over the benchmarks, then the rounds' median."""
    by_benchmark = []
    for benchmark in benchmarks:
        if not ((one := above(benchmark)) and (other := below(benchmark))):
            return None
        by_benchmark.append([a / b for a, b in zip(one.samples_s, other.samples_s, strict=True)])
    means = [statistics.geometric_mean(ratios) for ratios in zip(*by_benchmark, strict=False)]
    return confidence.of_median(means) if means else None


_GRAPHS = {name: variant for name, variant in VARIANTS.items() if variant.graph}
PERSISTENT = fastest(*(name for name, variant in _GRAPHS.items() if variant.persistent))
OTHERS = fastest(*(name for name, variant in _GRAPHS.items() if not variant.persistent))
LIBRARIES = fastest(PYTORCH, INDUCTOR)
_FUSED, _CONTROL = fastest(*(name for name in _GRAPHS if name.startswith("local"))), fastest("roundtrip_off")

# What each step gains: the time without it over the time with it.
GAINS: dict[str, tuple[Pick, Pick]] = {
    **{
        f"A graph, for {v.family}": (fastest(v.name), fastest(v.family))
        for v in VARIANTS.values()
        if not v.graph
    },
    "Fusion: the best local variant over the baseline": (fastest("baseline"), _FUSED),
    "Persistence: the best such variant over the best other": (OTHERS, PERSISTENT),
    "A barrier for each row over one for the grid": (fastest("retained"), fastest("row_retained")),
    "Keeping x on chip": (fastest("input_reload"), _CONTROL),
    "Keeping the exponentials on chip": (fastest("roundtrip_on"), _CONTROL),
    "Keeping both on chip": (fastest("both_reload"), _CONTROL),
    "The control: retained over its masked build": (_CONTROL, fastest("retained")),
    "Ours over the best variant": (fastest(*VARIANTS), fastest(OURS)),
}


def answer(benchmarks: Sequence[Benchmark]) -> str:
    """Whether persistence pays at each batch size, by the 99% interval of its gain over the other graphs."""
    batches_by_word: dict[str, list[str]] = {}
    for benchmark in benchmarks:
        if gain := ratio([benchmark], OTHERS, PERSISTENT):
            pays, loses = gain.low > _MARGIN, gain.high < 1 / _MARGIN
            word = "It pays" if pays else "It loses" if loses else "No difference is shown"
            batches_by_word.setdefault(word, []).append(f"{benchmark.workload.batch} ({gain.value:.3g}x)")
    if not batches_by_word:
        return "Not known: no benchmark had both a persistent variant and another."
    if "It pays" in batches_by_word:
        verdict = "Yes" if len(batches_by_word) == 1 else "In part"
    else:
        verdict = "No" if "It loses" in batches_by_word else "Not measurably"
    sentences = (f"{word} at {', '.join(batches)}." for word, batches in batches_by_word.items())
    return f"{verdict}. {' '.join(sentences)}"
