"""Times from arrays to a result: beside the published design, beside small_gicp, and as the clouds grow."""

import hashlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bitforbit import rig
from bitforbit.audit.worker import memory
from bitforbit.core import pool
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import rounds, speedup, timed
from bitforbit.studies.rig import baselines, workloads
from bitforbit.studies.rig.published import solver
from bitforbit.studies.rig.results import Comparison, Growth, PairTiming, SolverTiming
from bitforbit.studies.rig.scenes import Planted
from bitforbit.studies.rig.workloads import PUBLISHED, Deviation, deviation, planted_bound

REPEATS = 15  # in which distinct answers are counted
ALLOWANCE = 1.25  # small_gicp is as accurate if its errors are at most this many times ours.
PATIENCE = 10  # A setting that takes this many times as long as ours need not be tried.
_SAMPLE_S, _MAX_CALLS = 2.0, 5
_WARM_UP_POINTS = 12_000  # A first call on so few keeps compiling outside the clock.

Call = Callable[[], Any]


def _median_s(call: Call, results: list[Any]) -> float:
    """The median of a few calls, or one long one. Their results are appended to `results`."""
    times_s: list[float] = []
    while len(times_s) < _MAX_CALLS and sum(times_s) < _SAMPLE_S:
        result, seconds = timed(call)
        results.append(result)
        times_s.append(seconds)
    return statistics.median(times_s)


def _call(name: str, device: str, scene: Planted, seed: int) -> Call:
    function: Callable[..., Any] = rig.calibrate if name == OURS else solver.calibrate
    return partial(function, scene.source, scene.target, scene.trajectory, scene.guess(seed=seed), device)


def _digest(result: Any) -> str:
    if isinstance(result, rig.Calibration):
        return result.digest
    return hashlib.sha256(np.append(result.transform, result.offset_s).tobytes()).hexdigest()[:16]


def _is_correct(result: rig.Calibration, error: Deviation, bound: Deviation) -> bool:
    return result.converged and not result.unobservable and error.over(bound) <= 1


def moving_rig(points: int, devices: Sequence[str], count: int, seed: int) -> list[SolverTiming]:
    """Ours and the published design on each device, in `count` rounds."""
    results = {(name, device): list[Any]() for device in devices for name in (OURS, PUBLISHED)}
    small, scene, timings = workloads.moving(_WARM_UP_POINTS, seed), workloads.moving(points, seed), []
    for key in results:
        _call(*key, small, seed)()
    times_s = rounds(lambda key: _median_s(_call(*key, scene, seed), results[key]), [*results], count, seed)
    for (name, device), samples_s in times_s.items():
        first, digests = results[name, device][0], tuple(dict.fromkeys(map(_digest, results[name, device])))
        error = deviation(scene, first.transform, first.offset_s)
        ratio = None if name == OURS else speedup(samples_s, times_s[OURS, device])
        correct = _is_correct(first, error, planted_bound(points)) if name == OURS else None
        timings.append(SolverTiming(name, samples_s, device, points, ratio, error, correct, digests))
    return timings


def growth(drive: Planted, copies: int, device: str, seed: int) -> Growth:
    """The memory is that of the first call at this size, since a later one could find some that was kept."""
    _call(OURS, device, workloads.moving(_WARM_UP_POINTS, seed), seed)()
    scene = workloads.longer(drive, copies)
    call, points = _call(OURS, device, scene, seed), len(scene.target)
    with memory.measured() as peaks:
        result = call()
    inputs = sum(array.nbytes for cloud in (scene.source, scene.target) for array in vars(cloud).values())
    host, gpu = peaks.host_bytes, peaks.device_bytes
    error = deviation(scene, result.transform, result.offset_s)
    unknown = host is None or (device != "cpu" and gpu is None)
    per_point = None if unknown else max(inputs + (host or 0), gpu or 0) / (2 * points)
    correct = _is_correct(result, error, planted_bound(len(drive.target)))
    return Growth(device, points, _median_s(call, []), inputs, host, gpu, per_point, error, correct)


def _mean_s(calls: Sequence[Call]) -> float:
    calls[0]()  # The other side's threads may still be spinning.
    return statistics.fmean(timed(call)[1] for call in calls)


def _worst(scenes: Sequence[Planted], transforms: Sequence[np.ndarray]) -> Deviation:
    return Deviation(*map(max, zip(*map(deviation, scenes, transforms), strict=True)))


def static_pairs(
    workload: str, scenes: Sequence[Planted], required: Deviation, surveyed: bool, count: int, seed: int
) -> list[Comparison]:
    """Ours with its defaults beside small_gicp's best setting, on the CPU, in `count` rounds.

    If the truth is `surveyed`, equal accuracy means our own errors. Otherwise it is what is `required` of us.
    """
    pairs = [baselines.Pair(scene, scene.guess(seed=seed + i)) for i, scene in enumerate(scenes)]
    ours = [partial(rig.calibrate, p.scene.source, p.scene.target, None, p.guess, "cpu") for p in pairs]
    results, threads = [call() for call in ours], pool.thread_count()
    error = _worst(scenes, [result.transform for result in results])
    correct = all(_is_correct(result, error, required) for result in results)
    answers = len({ours[0]().digest for _ in range(REPEATS)})
    search = baselines.Search(pairs, threads, PATIENCE * _mean_s(ours))

    def compare(bound: Deviation, equal_accuracy: bool) -> Comparison:
        setting, within = search.best(bound)
        sides: list[Sequence[Call]] = [ours, [partial(pair.aligned, setting) for pair in pairs]]
        ours_s, theirs_s = rounds(lambda side: _mean_s(sides[side]), (0, 1), count, seed).values()
        their_error = _worst(scenes, [pair.aligned(setting) for pair in pairs])
        distinct = {pairs[0].aligned(replace(setting, threads=threads)).tobytes() for _ in range(REPEATS)}
        own = PairTiming("its defaults", statistics.median(ours_s), error, answers)
        theirs = PairTiming(str(setting), statistics.median(theirs_s), their_error, len(distinct))
        ratio = speedup(theirs_s, ours_s)
        return Comparison(workload, bound, equal_accuracy, own, correct, theirs, within, search.tried, ratio)

    if not surveyed:
        return [compare(required, True)]
    ours_or_nearly = Deviation(ALLOWANCE * error.degrees, ALLOWANCE * error.metres)
    return [compare(ours_or_nearly, True), compare(required, False)]
