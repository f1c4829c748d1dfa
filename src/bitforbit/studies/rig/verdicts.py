"""How often the calibrator's verdict and deviations hold, on the corpus of real scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from bitforbit import rig
from bitforbit.core.errors import Error
from bitforbit.studies.rig import corpus, workloads
from bitforbit.studies.rig.workloads import Deviation

RIGHT = Deviation(1.0, 0.15)


@dataclass(frozen=True)
class Outcome:
    case: str
    held_out: bool
    error: Deviation | None  # None if the calibration raised an error
    accepted: bool  # converged, with nothing unobservable
    covered: int  # how many of the six errors lie within three deviations
    covered_with_reference: int  # the same, with the reference mount's own deviation added
    reason: str | None

    @property
    def right(self) -> bool:
        return self.error is not None and self.error.over(RIGHT) <= 1


def _outcome(case: corpus.Case, device: str) -> Outcome:
    scene, recording = case.scene, case.recording
    try:
        result = rig.calibrate(scene.source, scene.target, None, case.guess, device)
    except Error as error:
        return Outcome(case.name, recording.held_out, None, False, 0, 0, str(error))
    turn = Rotation.from_matrix(result.transform[:3, :3] @ scene.transform[:3, :3].T).as_rotvec(degrees=True)
    errors, sigmas = abs(np.append((result.transform - scene.transform)[:3, 3], turn)), result.deviations[:6]
    of_reference = np.repeat([recording.doubt.metres, recording.doubt.degrees], 3)
    covered, with_reference = (int((errors <= 3 * np.hypot(sigmas, own)).sum()) for own in (0, of_reference))
    off, accepted = workloads.deviation(scene, result.transform), result.converged and not result.unobservable
    return Outcome(case.name, recording.held_out, off, accepted, covered, with_reference, result.doubt)


def outcomes(
    recording: corpus.Recording, paths: list[Path], device: str, seed: int, every: int
) -> list[Outcome]:
    """Calibrate every nth of a recording's cases."""
    cases = enumerate(corpus.cases(recording, paths, seed))
    return [_outcome(case, device) for number, case in cases if number % every == 0]


def figures(found: Sequence[Outcome]) -> dict[str, object]:
    right, accepted = [each for each in found if each.right], [each for each in found if each.accepted]

    def share(part: int, whole: int) -> str:
        return f"{part / whole:.1%}" if whole else "none"

    return {
        "Cases": len(found),
        "Right": len(right),
        "Accepted": len(accepted),
        "Accepted, but wrong": sum(not each.right for each in accepted),
        "Right ones accepted": share(sum(each.accepted for each in right), len(right)),
        "Errors within 3 deviations": share(sum(each.covered for each in accepted), 6 * len(accepted)),
        "With the reference's deviation": share(
            sum(e.covered_with_reference for e in accepted), 6 * len(accepted)
        ),
    }
