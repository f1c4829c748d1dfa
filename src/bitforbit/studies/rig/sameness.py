"""Our solver through the audit: every device and thread count must give the reference's bits."""

from functools import partial
from typing import Any

import numpy as np

from bitforbit import audit, rig
from bitforbit.core.text import counted
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.rig import scenes
from bitforbit.studies.rig import workloads as works
from bitforbit.studies.rig.isolating import TIMEOUT_S
from bitforbit.studies.rig.results import Findings

TITLE = "The reference's bits"
_CHECKS = ("values", "inputs", "addresses", "poison", "calls", "processes")
_THREADS = (1, 2, 3, 7)


def _inputs(points: int, rng: np.random.Generator) -> tuple[np.ndarray | None, ...]:
    seed = int(rng.integers(2**31))
    scene = scenes.planted(points, seed, offset_s=works.OFFSET_S, outliers=0.05)
    assert scene.trajectory is not None
    clouds = scene.source.points, scene.source.times, scene.target.points, scene.target.times
    return *clouds, scene.trajectory.times, scene.trajectory.poses, scene.guess(seed=seed)


def _calibrated(device: str, threads: int | None, *arrays: np.ndarray) -> dict[str, Any]:
    source, target, trajectory = rig.Cloud(*arrays[:2]), rig.Cloud(*arrays[2:4]), rig.Trajectory(*arrays[4:6])
    result = rig.calibrate(source, target, trajectory, arrays[6], device, threads)
    if not result.converged:  # Failures could agree in every bit.
        raise ArithmeticError(f"not converged: {result.doubt}")
    return {name: getattr(result, name) for name in ("transform", "offset_s", "covariance", "digest")}


def run(points: int, found: Findings) -> None:
    candidates = {}
    for device in found.devices:
        for threads in sorted({*_THREADS, found.threads}) if device == "cpu" else [None]:
            label = f"CPU, {counted(threads, 'thread')}" if threads else "GPU"
            function = partial(_calibrated, device, threads)
            candidates[label] = audit.Candidate(function, device=device, arrays="numpy")
    report = found.reports[TITLE] = audit.check(
        partial(_calibrated, "reference", None), candidates, partial(_inputs, points),
        only=("vacuity", *_CHECKS), seed=found.seed, time_s=TIMEOUT_S, timeout_s=TIMEOUT_S,
        files=keeping.source_files(*works.SEALED),
    )  # fmt: skip
    found.failures += [f"{TITLE}: {line}" for line in report.findings]
    found.sameness = {"reference": {"digest": (report.reference.digest or "")[:12]}} | {
        who: {"digest": (result.digest or "")[:12]} | {each: result.verdicts[each].status for each in _CHECKS}
        for who, result in report.results.items()
    }
