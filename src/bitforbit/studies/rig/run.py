"""The rig's study from start to end. Each measurement has a process of its own."""

import importlib.util
import itertools
from collections.abc import Sequence
from pathlib import Path

from bitforbit.core.errors import to_install
from bitforbit.studies.harness.isolation import isolated
from bitforbit.studies.harness.study import OURS, Options, device_kind, label
from bitforbit.studies.rig import checks, corpus, scenes, speed, verdicts, workloads
from bitforbit.studies.rig.results import RigStudy
from bitforbit.studies.rig.workloads import SMALL_GICP, Deviation


def _require(study: RigStudy, title: str, correct: bool | None, error: Deviation) -> None:
    if not correct:
        study.fail(title, f"our result is doubtful or too far off ({error}).")


def _census(study: RigStudy) -> None:
    scene = workloads.moving(study.sizes.census_points, study.seed)
    for device in study.devices:
        for job in [checks.of_published] if device == "cpu" else [checks.of_published, checks.of_ours]:
            study.diagnostics.append(census := isolated(job, scene, device, study.seed))
            failed = [f"{name}: {v.summary}" for name, v in census.checks.items() if v.status == "fail"]
            study.fail(f"The census of {label(census.solver, device)}", *failed)


def _offset(study: RigStudy) -> None:
    points, count = study.sizes.timed_points, study.sizes.timed_rounds
    study.timings = isolated(speed.moving_rig, points, list(study.devices), count, study.seed)
    ours = [timing for timing in study.timings if timing.implementation == OURS]
    for timing in ours:
        _require(study, label("The moving rig", timing.device), timing.correct, timing.deviation)
    if len({digest for timing in ours for digest in timing.digests}) > 1:
        study.fail("The moving rig", "our results do not all have the same bits.")


def _sizes(study: RigStudy) -> None:
    drive = workloads.moving(study.sizes.drive_points, study.seed)
    for device, copies in itertools.product(study.devices, study.sizes.drive_copies):
        study.announce(title := f"{copies * len(drive.target):,} points on the {device_kind(device)}")
        study.growth.append(growth := isolated(speed.growth, drive, copies, device, study.seed))
        _require(study, title, growth.correct, growth.deviation)


def _pairs(study: RigStudy) -> None:
    rounds, draws = study.sizes.pair_rounds, study.sizes.pair_draws

    def compare(name: str, drawn: Sequence[scenes.Planted], required: Deviation, surveyed: bool) -> None:
        study.announce(title := f"The static pair, {name}")
        found = isolated(speed.static_pairs, name, drawn, required, surveyed, rounds, study.seed)
        study.comparisons += found
        _require(study, title, found[0].correct, found[0].ours.deviation)
        if found[0].ours.answers > 1:
            study.fail(title, "our bits change from run to run.")

    if "cpu" not in study.devices:
        study.skipped["the static pairs"] = "they are timed on the CPU"
    elif not importlib.util.find_spec(SMALL_GICP):
        study.skipped["the static pairs"] = f"{SMALL_GICP} is not installed. Run: {to_install('rivals')}"
    else:
        for points in study.sizes.pair_points:
            drawn = [scenes.planted(points, study.seed + i, at_rest=True) for i in range(draws)]
            required = workloads.planted_bound(points)._replace(seconds=0)
            compare(f"synthetic, {points:,} points", drawn, required, True)
        for side, scene in study.car.items():
            compare(f"the car's {side} scan", [scene] * draws, workloads.CAR_BOUND, False)
        if not study.car:
            study.skipped["the car's scans"] = "no folder was given"


def _verdicts(study: RigStudy) -> None:
    found = [(each, corpus.files(study.scans, each) if study.scans else []) for each in corpus.RECORDINGS]
    if missing := [each.name for each, paths in found if not paths]:
        cause = f"{len(missing)} of its {len(found)} recordings are not in the folder"
        study.skipped["the corpus"] = cause if study.scans else "no folder was given"
    for recording, paths in found:
        if paths:
            study.announce(title := f"The real scans, {recording.name}")
            settings = study.device.name, study.seed, study.sizes.every_case
            study.outcomes += (outcomes := isolated(verdicts.outcomes, recording, paths, *settings))
            wrong = (each for each in outcomes if each.accepted and not each.right)
            study.fail(title, *(f"we accepted {each.case}, which is {each.error} off." for each in wrong))


PARTS = {
    "bits": checks.bits,
    "census": _census,
    "offset": _offset,
    "sizes": _sizes,
    "pairs": _pairs,
    "verdicts": _verdicts,
}


def run(sizes: workloads.Sizes, options: Options, scans: Path | None = None) -> RigStudy:
    """Run the study. `scans` is a folder of the corpus's repositories, or of the car's three sweeps."""
    car = scans
    if scans and any(corpus.files(scans, each) for each in corpus.RECORDINGS):
        car = next((path.parent for path in corpus.files(scans, corpus.RECORDINGS[0])), None)
    return RigStudy(options, sizes, workloads.car(car) if car else {}, scans).run(PARTS)
