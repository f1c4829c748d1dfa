"""The calibration of a whole rig, from the calibrations of its pairs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig._calibrate import calibrate
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.io.errors import listed
from bitforbit.rig.io.frame_tree import FrameTree
from bitforbit.rig.results.calibration import PARAMETERS, Deviations
from bitforbit.rig.results.summary import check_frame_name
from bitforbit.rig.results.whole_rig import Loop, Pair, RigCalibration
from bitforbit.rig.solver import pose_graph
from bitforbit.rig.solver.covariance import UNITS
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate, sizes
from bitforbit.rig.solver.problem import CloudLike, as_cloud, initial_guess
from bitforbit.rig.solver.registration import NoFit

MAX_SENSORS = 32
_MAX_GAP_M, _MAX_GAP_DEG = 0.15, 1.0
_FREE_M = 1.0  # Only the pose graph's stand-in for a free direction gives a deviation this wide.


def calibrate_all(
    scenes: Mapping[str, CloudLike] | Sequence[Mapping[str, CloudLike]],
    guesses: Mapping[str, Any] | FrameTree | None = None,
    *,
    reference: str | None = None,
    at_rest: bool = False,
    voxel_m: float | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> RigCalibration:
    """Find the mounts of all LiDARs of a parked rig, from one scene or several.

    Each pair of sensors is calibrated in each scene. The mounts are those that agree best with the pairs that
    converged, weighted by their covariances, so one scene can fix a direction that another leaves free.

    Args:
        scenes: For each scene, the sensors' clouds by name, in any form that `calibrate` takes. A scene may
            lack some sensors.
        guesses: Rough poses in the reference, by name, in any form that `calibrate` takes; or a tree of
            frames that have the sensors' names. A sensor without one is searched for.
        reference: The sensor in whose frame the mounts are given; the first if left out.
        at_rest: Whether the rig is known to have stood still, whatever the scans' times suggest.
        voxel_m: The width of the smallest planes, in metres; chosen for each pair if left out.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference". All give the same bits.
        threads: The most CPU threads to use; all if left out.
        progress: Called with a label, the pairs done and their total.

    Returns:
        The mounts and their deviations, each pair's outcome, and the error around each loop.

    Raises:
        Error: An input is malformed, the sensors are not 2 to 32, or the device is missing.

    Examples:
        >>> from bitforbit import rig
        >>> from bitforbit.studies.rig import scenes
        >>> left = scenes.planted(10_000, at_rest=True)
        >>> right = scenes.planted(10_000, 1, at_rest=True, mount=scenes.transform((0, 5, -40), (0, 1, 0)))
        >>> clouds = {"top": left.source, "left": left.target, "right": right.target}
        >>> whole = rig.calibrate_all(clouds, {"left": left.guess(), "right": right.guess()})
        >>> whole.converged, whole.loops[0].sensors
        (True, ('left', 'top', 'right'))
    """
    resolved, threads, parked = devices.resolve(device), pool.thread_count(threads), _clouds(scenes)
    names = list(dict.fromkeys(name for scene in parked for name in scene))
    if not 2 <= len(names) <= MAX_SENSORS:
        raise Error(f"The scenes hold {len(names)} sensors. Give 2 to {MAX_SENSORS}.")
    reference = names[0] if reference is None else reference
    if isinstance(guesses, FrameTree):
        guesses = {name: guesses.between(reference, name) for name in names}
    for unknown in sorted({reference, *(guesses or {})} - set(names)):
        raise Error(f"No scene has a sensor named {unknown!r:.80}. Name one of {listed(names)}.")
    guessed = {name: Estimate.from_transform(initial_guess(each)) for name, each in (guesses or {}).items()}
    guessed[reference] = IDENTITY
    # The reference's pairs come first, so that their answers can guide the others.
    todo = [(at, pair) for at, scene in enumerate(parked) for pair in itertools.combinations(scene, 2)]
    todo.sort(key=lambda item: reference not in item[1])
    pairs, edges = [], list[pose_graph.Edge]()
    with pool.default_float_mode():
        for done, (at, pair) in enumerate(todo):
            (progress or quiet)("Calibrating pairs", done, len(todo))
            source, target = sorted(pair, key=lambda name: -len(parked[at][name]))
            known = pose_graph.chained(reference, edges) | guessed
            guess = known[source].inverted().then(known[target]).matrix() if set(pair) <= set(known) else None
            clouds = parked[at][source], parked[at][target]
            try:
                result = calibrate(
                    *clouds, None, guess, resolved.name, threads, voxel_m=voxel_m, at_rest=at_rest
                )
            except NoFit as error:  # Sensors that face apart share nothing.
                pairs.append(Pair(at, source, target, None, str(error)))
                continue
            pairs.append(Pair(at, source, target, result.transform, result.doubt, result.unobservable))
            edges += [pose_graph.edge(source, target, result)] * result.converged
        return _joined(reference, names, pairs, edges, resolved.name)


def _clouds(scenes: Any) -> list[dict[str, Cloud]]:
    given = [scenes] if isinstance(scenes, Mapping) else scenes
    if not (isinstance(given, Sequence) and all(isinstance(scene, Mapping) for scene in given)):
        raise Error(f"scenes is {scenes!r:.60}. Give a dict of names and clouds, or a list of them.")
    for name in (name for scene in given for name in scene):
        check_frame_name("sensor", name)
    return [
        {name: as_cloud(cloud, f"sensor {name}", False) for name, cloud in scene.items()} for scene in given
    ]


def _sizes(step: Sequence[float]) -> tuple[float, float]:
    """A step's length in metres, and its chord of rotation in degrees."""
    metres, chord = sizes(step)
    return metres, chord * (180 / math.pi)


def _joined(
    reference: str, names: list[str], pairs: list[Pair], edges: list[pose_graph.Edge], device: str
) -> RigCalibration:
    poses, variances = pose_graph.solve(reference, edges)
    deviations, doubts = {}, []
    if missing := [name for name in names if name not in poses]:
        reason = next(
            (pair.doubt for pair in pairs if pair.doubt and {pair.source, pair.target} & {*missing}), ""
        )
        doubts.append(f"No pair that converged connects {listed(missing)} to {reference}. {reason}".strip())
    for name, variance in variances.items():
        sigmas = np.sqrt(abs(variance))
        values = np.where(sigmas > _FREE_M, np.inf, sigmas * UNITS[:6]).tolist()
        deviations[name] = Deviations._make([*values, None])
        if free := [each for each, value in zip(PARAMETERS, values, strict=False) if math.isinf(value)]:
            doubts.append(
                f"No scene fixes {', '.join(free)} of {name}. Add one with other walls and corners."
            )
    firm = [each for each in edges if each.fixes_all]
    for each in (each for each in edges if each.source in poses):
        metres, degrees = _sizes(pose_graph.fixed_misfit(each, poses))
        if metres > _MAX_GAP_M / 2 or degrees > _MAX_GAP_DEG / 2:
            doubts.append(
                f"The pairs disagree: {each.source} and {each.target} put their mount {metres:.2f} m and "
                f"{degrees:.1f} degrees from the joint one. Check that no sensor moved between the scenes."
            )
    loops = tuple(Loop(sensors, *_sizes(gap)) for sensors, gap in pose_graph.loops(firm))
    mounts = {name: poses[name].matrix() for name in names if name in poses and name != reference}
    return RigCalibration(
        reference, mounts, deviations, " ".join(doubts[:3]) or None, tuple(pairs), loops, device
    )
