"""small_gicp at its best: each method with only the preprocessing that it needs, and a search of settings.

The other baseline, a published design, is in `published`.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitforbit.core.text import counted
from bitforbit.studies.harness.timing import timed
from bitforbit.studies.rig import scenes
from bitforbit.studies.rig.workloads import Deviation, deviation

_METHODS = ("GICP", "VGICP", "PLANE_ICP", "ICP")
_RESOLUTIONS_M = (2.0, 1.4, 1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08)
_NEIGHBOURS = (5, 10, 20)
_REACHES_M = (0.25, 0.5, 1.0, 2.0)
_TIGHT = {"rotation_epsilon": 1e-5, "translation_epsilon": 1e-4}
_FINALISTS, _NOISE = 4, 1.5


@dataclass(frozen=True)
class Setting:
    method: str
    resolution_m: float
    neighbours: int
    reach_m: float  # the greatest distance of a match, or VGICP's voxel
    tight: bool  # or its own thresholds of convergence
    threads: int

    def __str__(self) -> str:
        neighbours = f", {self.neighbours} neighbours" * (self.method != "ICP")
        search = f"{self.method} at {self.resolution_m:g} m{neighbours}, reach {self.reach_m:g} m"
        return f"{search}{', tight' * self.tight}, {counted(self.threads, 'thread')}"


class Pair:
    """small_gicp takes float64, and gets it outside the clock."""

    def __init__(self, scene: scenes.Planted, guess: np.ndarray) -> None:
        self.scene, self.guess = scene, guess
        self._clouds = [cloud.points.astype(np.float64) for cloud in (scene.source, scene.target)]

    def prepared(self, method: str, resolution_m: float, neighbours: int, threads: int) -> tuple[Any, ...]:
        import small_gicp

        fixed, moved = (small_gicp.voxelgrid_sampling(xyz, resolution_m, threads) for xyz in self._clouds)
        tree = small_gicp.KdTree(fixed, threads)
        if method == "PLANE_ICP":
            small_gicp.estimate_normals(fixed, tree, neighbours, threads)
        elif method != "ICP":
            small_gicp.estimate_covariances(fixed, tree, neighbours, threads)
            small_gicp.estimate_covariances(moved, small_gicp.KdTree(moved, threads), neighbours, threads)
        return fixed, moved, tree

    def aligned(self, setting: Setting, prepared: tuple[Any, ...] | None = None) -> np.ndarray:
        """T_source_target. Our source is the cloud that stays, which small_gicp calls the target."""
        import small_gicp

        method, reach_m, threads = setting.method, setting.reach_m, setting.threads
        prepared = prepared or self.prepared(method, setting.resolution_m, setting.neighbours, threads)
        fixed, moved, tree = prepared
        options = {"num_threads": threads} | (_TIGHT if setting.tight else {})
        if method != "VGICP":
            result = small_gicp.align(fixed, moved, tree, self.guess, method, reach_m, **options)
        else:
            voxels = small_gicp.GaussianVoxelMap(reach_m)
            voxels.insert(fixed)
            result = small_gicp.align(voxels, moved, self.guess, 2 * reach_m, **options)
        return np.array(result.T_target_source)


class Search:
    """Every setting from coarse to fine, except those that are already too slow to win."""

    def __init__(self, pairs: Sequence[Pair], threads: int, limit_s: float) -> None:
        self._pairs, self._threads, self._limit_s = pairs, threads, limit_s
        self._prepared = functools.lru_cache(len(pairs))(self._prepare)
        self._runs: dict[tuple[Setting, int], tuple[float, Deviation]] = {}

    @property
    def tried(self) -> int:
        return len({setting for setting, _ in self._runs})

    def _prepare(self, number: int, *how: Any) -> tuple[tuple[Any, ...], float]:
        return timed(self._pairs[number].prepared, *how)

    def _run(self, setting: Setting, number: int) -> tuple[float, Deviation]:
        if (setting, number) not in self._runs:
            pair, how = self._pairs[number], (setting.method, setting.resolution_m, setting.neighbours)
            prepared, preparing_s = self._prepared(number, *how, setting.threads)
            transform, aligning_s = timed(pair.aligned, setting, prepared)
            self._runs[setting, number] = preparing_s + aligning_s, deviation(pair.scene, transform)
        return self._runs[setting, number]

    def _settings(self) -> Iterator[Setting]:
        choices = _RESOLUTIONS_M, _METHODS, _NEIGHBOURS, _REACHES_M, (False, True)
        for resolution_m, method, neighbours, reach_m, tight in itertools.product(*choices):
            if method != "ICP" or neighbours == _NEIGHBOURS[0]:
                yield Setting(method, resolution_m, neighbours, reach_m, tight, self._threads)

    def _excess(self, setting: Setting, bound: Deviation, enough: float) -> float:
        """Its worst deviation over the bound, or the first that is beyond `enough`."""
        excess = 0.0
        for number in range(len(self._pairs)):
            if (excess := max(excess, self._run(setting, number)[1].over(bound))) > enough:
                break
        return excess

    def best(self, bound: Deviation) -> tuple[Setting, bool]:
        """The fastest setting that keeps every pair within the bound, and True; or the nearest to that."""
        within: dict[Setting, float] = {}
        nearest, min_excess = next(self._settings()), math.inf
        slow: dict[Setting, int] = {}  # One slow run may be noise, so it takes two.
        for setting in self._settings():
            if slow.get(family := replace(setting, resolution_m=0), 0) >= 2:
                continue
            seconds = self._run(setting, 0)[0]
            if seconds > _NOISE * min(within.values(), default=self._limit_s):
                slow[family] = slow.get(family, 0) + 1
            elif (excess := self._excess(setting, bound, max(1, min_excess))) <= 1:
                within[setting], min_excess = seconds, 1
            elif excess < min_excess:
                nearest, min_excess = setting, excess
        finalists = sorted(within, key=within.__getitem__)[:_FINALISTS] or [nearest]
        counts = {self._threads, *(2**power for power in range(self._threads.bit_length()))}
        variants = [replace(finalist, threads=count) for finalist in finalists for count in sorted(counts)]
        variants = [variant for variant in variants if not within or self._excess(variant, bound, 1) <= 1]
        return min(variants, key=self._fastest_s), bool(within)

    def _fastest_s(self, setting: Setting) -> float:
        calls = [functools.partial(pair.aligned, setting) for pair in self._pairs]
        return sum(min(timed(call)[1] for _ in range(3)) for call in calls)
