"""Static pairs from a near guess, on the CPU: ours as it comes, against small_gicp's best setting."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bitforbit import rig
from bitforbit.audit.checks import confidence
from bitforbit.core import pool
from bitforbit.studies.harness.timing import timed
from bitforbit.studies.rig import baselines as gicp
from bitforbit.studies.rig import scenes
from bitforbit.studies.rig import speed as racing
from bitforbit.studies.rig import workloads as works
from bitforbit.studies.rig.results import Duel, Side
from bitforbit.studies.rig.workloads import Deviation, Extent

REPEATS = 15
ALLOWANCE = 1.25  # small_gicp is as accurate if its errors are at most this many times ours.
PATIENCE = 10  # A setting that takes this many times as long as ours need not be tried.


def _turn_s(calls: Sequence[Callable[[], Any]]) -> float:
    calls[0]()  # The other side's threads may still be spinning.
    return statistics.fmean(timed(each)[1] for each in calls)


def _duels(
    work: str, pairs: Sequence[gicp.Pair], owed: Deviation, surveyed: bool, rounds: int, seed: int
) -> list[Duel]:
    """With a `surveyed` truth, equal accuracy means our own errors. Otherwise it is what we `owed`."""
    threads, order = pool.thread_count(), random.Random(seed)
    ours = [
        partial(rig.calibrate, each.scene.source, each.scene.target, None, each.guess, "cpu")
        for each in pairs
    ]
    results = [each() for each in ours]
    miss = gicp.worst(
        [works.deviation(pair.scene, each.transform) for pair, each in zip(pairs, results, strict=True)]
    )
    right = all(racing.is_right(each, miss, owed) for each in results)
    answers = len({ours[0]().digest for _ in range(REPEATS)})
    search = gicp.Search(pairs, threads, PATIENCE * _turn_s(ours))

    def duel(bound: Deviation, judged: bool) -> Duel:
        setting, within = search.best(bound)
        sides: list[Sequence[Callable[[], Any]]] = [ours, [partial(each.aligned, setting) for each in pairs]]
        times_s: list[list[float]] = [[], []]
        for _ in range(rounds):
            for side in order.sample(range(2), 2):
                times_s[side].append(_turn_s(sides[side]))
        threaded = replace(setting, threads=threads)
        rival = Side(
            str(setting),
            statistics.median(times_s[1]),
            gicp.worst([works.deviation(each.scene, each.aligned(setting)) for each in pairs]),
            len({pairs[0].aligned(threaded).tobytes() for _ in range(REPEATS)}),
        )
        own = Side("its defaults", statistics.median(times_s[0]), miss, answers)
        lead = confidence.paired(times_s[1:], times_s[:1])[0]
        return Duel(work, bound, judged, own, right, rival, within, search.tried, lead)

    if not surveyed:
        return [duel(owed, True)]
    return [duel(Deviation(ALLOWANCE * miss.degrees, ALLOWANCE * miss.metres), True), duel(owed, False)]


def synthetic(points: int, extent: Extent, seed: int) -> list[Duel]:
    seeds = range(seed, seed + extent.pair_draws)
    drawn = [scenes.planted(points, each, at_rest=True) for each in seeds]
    pairs = [gicp.Pair(scene, scene.guess(seed=each)) for scene, each in zip(drawn, seeds, strict=True)]
    owed = works.planted_bound(points)._replace(seconds=0.0)
    return _duels(f"synthetic, {points:,} points", pairs, owed, True, extent.pair_rounds, seed)


def real(side: str, scene: scenes.Planted, extent: Extent, seed: int) -> list[Duel]:
    pairs = [gicp.Pair(scene, scene.guess(seed=seed + each)) for each in range(extent.pair_draws)]
    return _duels(f"the car's {side} scan", pairs, works.CAR_BOUND, False, extent.pair_rounds, seed)
