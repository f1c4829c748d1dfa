"""The moving rig, from arrays to a result: ours against the published design, and ours as it grows."""

import hashlib
import random
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from bitforbit import rig
from bitforbit.audit.checks import confidence
from bitforbit.audit.worker import memory
from bitforbit.studies.harness.timing import timed
from bitforbit.studies.rig import scenes
from bitforbit.studies.rig import workloads as works
from bitforbit.studies.rig.published import solver
from bitforbit.studies.rig.results import Lap, Size
from bitforbit.studies.rig.workloads import OURS, PUBLISHED

T = TypeVar("T")

_TURN_S, _MAX_CALLS = 2.0, 5
_WARMING_POINTS = 12_000


def _turn(call: Callable[[], T]) -> tuple[float, list[T]]:
    """The median of a few calls, or one long one, and their results."""
    calls = [timed(call)]
    while len(calls) < _MAX_CALLS and sum(seconds for _, seconds in calls) < _TURN_S:
        calls.append(timed(call))
    return statistics.median(seconds for _, seconds in calls), [result for result, _ in calls]


def _call(name: str, device: str, scene: scenes.Planted, seed: int) -> Callable[[], Any]:
    function: Callable[..., Any] = rig.calibrate if name == OURS else solver.calibrate
    return partial(function, scene.source, scene.target, scene.trajectory, scene.guess(seed=seed), device)


def _digest(result: Any) -> str:
    if isinstance(result, rig.Calibration):
        return result.digest
    return hashlib.sha256(np.append(result.transform, result.offset_s).tobytes()).hexdigest()[:16]


def is_right(result: rig.Calibration, miss: works.Deviation, bound: works.Deviation) -> bool:
    return result.converged and not result.unobservable and miss.over(bound) <= 1


def race(points: int, devices: Sequence[str], rounds: int, seed: int) -> list[Lap]:
    """Each solver first runs on a small scene, so that compiling stays outside the clock."""
    entries = [(name, device) for device in devices for name in (OURS, PUBLISHED)]
    small, scene, order = works.moving(_WARMING_POINTS, seed), works.moving(points, seed), random.Random(seed)
    for entry in entries:
        _call(*entry, small, seed)()
    turns: dict[tuple[str, str], list[tuple[float, list[Any]]]] = {entry: [] for entry in entries}
    for _ in range(rounds):
        for entry in order.sample(entries, len(entries)):
            turns[entry].append(_turn(_call(*entry, scene, seed)))

    def lap(name: str, device: str) -> Lap:
        own_s, ours_s = (tuple(seconds for seconds, _ in turns[each, device]) for each in (name, OURS))
        results = [result for _, each in turns[name, device] for result in each]
        miss = works.deviation(scene, results[0].transform, results[0].offset_s)
        lead = None if name == OURS else confidence.paired([own_s], [ours_s])[0]
        right = is_right(results[0], miss, works.planted_bound(points)) if name == OURS else None
        digests = tuple(dict.fromkeys(map(_digest, results)))
        return Lap(name, device, points, statistics.median(own_s), own_s, lead, miss, right, digests)

    return [lap(*entry) for entry in entries]


def size(lap: scenes.Planted, laps: int, device: str, seed: int) -> Size:
    """The memory is that of the first call at this size, since a later one could find some that was kept."""
    _call(OURS, device, works.moving(_WARMING_POINTS, seed), seed)()
    scene = works.longer(lap, laps)
    call = _call(OURS, device, scene, seed)
    with memory.measured() as peaks:
        result = call()
    miss = works.deviation(scene, result.transform, result.offset_s)
    return Size(
        device,
        len(scene.target),
        _turn(call)[0],
        sum(array.nbytes for cloud in (scene.source, scene.target) for array in vars(cloud).values()),
        peaks.host_bytes,
        peaks.device_bytes,
        miss,
        is_right(result, miss, works.planted_bound(len(lap.target))),
    )
