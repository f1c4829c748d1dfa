"""The rig's study from start to end."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from bitforbit.core.errors import to_install, whole_number
from bitforbit.core.progress import Progress, quiet
from bitforbit.studies.aims import among
from bitforbit.studies.harness.study import label, place
from bitforbit.studies.rig import checks as diagnosing
from bitforbit.studies.rig import duelling, sameness, scenes
from bitforbit.studies.rig import speed as racing
from bitforbit.studies.rig import workloads as works
from bitforbit.studies.rig.isolating import apart
from bitforbit.studies.rig.results import Diagnostic, Duel, Findings
from bitforbit.studies.rig.workloads import OURS, SMALL_GICP

PARTS = ("bits", "census", "offset", "sizes", "pairs")


class _Examiner:
    """A method for each part."""

    def __init__(
        self, extent: works.Extent, car: Mapping[str, scenes.Planted], found: Findings, progress: Progress
    ) -> None:
        self._extent, self._car, self._found, self._progress = extent, car, found, progress

    def _announce(self, doing: str) -> None:
        self._progress(doing, 0, 0)

    def bits(self) -> None:
        self._announce("Auditing our bits")
        sameness.run(self._extent.audited, self._found)

    def census(self) -> None:
        found = self._found
        scene = works.moving(self._extent.counted, found.seed)
        for device in found.devices:
            self._announce(f"Taking the census on the {place(device)}")
            self._keep(apart(diagnosing.of_published, scene, device, found.seed))
            if device != "cpu":
                self._keep(apart(diagnosing.of_ours, scene, device, found.seed))

    def _keep(self, diagnostic: Diagnostic) -> None:
        self._found.diagnostics.append(diagnostic)
        self._found.failures += [
            f"The census of {label(diagnostic.solver, diagnostic.device)}, {name}: {each.summary}"
            for name, each in diagnostic.checks.items()
            if each.status == "fail"
        ]

    def offset(self) -> None:
        found, extent = self._found, self._extent
        self._announce(f"Racing the published design on {extent.raced:,} points")
        found.laps = apart(racing.race, extent.raced, list(found.devices), extent.raced_rounds, found.seed)
        ours = [each for each in found.laps if each.solver == OURS]
        for lap in ours:
            self._owe(bool(lap.right), f"The moving rig on the {place(lap.device)}", lap.miss)
        if len({digest for each in ours for digest in each.digests}) > 1:
            found.failures.append("The moving rig: our results do not all have the same bits.")

    def _owe(self, right: bool, work: str, miss: works.Deviation) -> None:
        if not right:
            self._found.failures.append(f"{work}: our result is doubtful or too far off ({miss}).")

    def sizes(self) -> None:
        found, lap = self._found, works.moving(self._extent.lap, self._found.seed)
        for device in found.devices:
            for laps in self._extent.laps:
                work = f"{laps * len(lap.target):,} points on the {place(device)}"
                self._announce(f"Measuring {work}")
                found.sizes.append(size := apart(racing.size, lap, laps, device, found.seed))
                self._owe(size.right, work, size.miss)

    def pairs(self) -> None:
        found = self._found
        if "cpu" not in found.devices:
            found.skipped["the static pairs"] = "they are raced on the CPU"
        elif not importlib.util.find_spec(SMALL_GICP):
            found.skipped["the static pairs"] = f"{SMALL_GICP} is not installed. Run: {to_install('rivals')}"
        else:
            for points in self._extent.pair_sizes:
                self._duel(f"{points:,} points", duelling.synthetic, points)
            for side, scene in self._car.items():
                self._duel(f"the {side} scan", duelling.real, side, scene)
            if not self._car:
                found.skipped["the car's scans"] = "no folder was given"

    def _duel(self, work: str, job: Callable[..., list[Duel]], *arguments: object) -> None:
        self._announce(f"Searching {SMALL_GICP}'s settings for {work}")
        duels = apart(job, *arguments, self._extent, self._found.seed)
        self._found.duels += duels
        self._owe(duels[0].right, f"The static pair of {work}", duels[0].ours.miss)
        if duels[0].ours.answers > 1:
            self._found.failures.append(f"The static pair of {work}: our bits change from run to run.")


def study(
    extent: works.Extent = works.FULL,
    *,
    scans: Path | None = None,
    device: str = "auto",
    parts: Sequence[str] = PARTS,
    seed: int = 0,
    progress: Progress = quiet,
    so_far: Callable[[Findings], None] = lambda _: None,
) -> Findings:
    """`device="auto"` is the CPU and the first GPU. `so_far` is called between parts."""
    found = Findings.begun(
        device, whole_number(seed, "seed", 0, 2**31), ("numpy", "scipy", "numba", SMALL_GICP)
    )
    parts = among("part", parts, PARTS)
    return found.examine(_Examiner(extent, works.car(scans) if scans else {}, found, progress), parts, so_far)
