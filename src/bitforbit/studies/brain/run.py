"""The published runtime study, repeated through the audit: its six PyTorch backends beside ours.

The audit's reference is our CPU engine, since the NumPy one takes minutes for 10 s. The NumPy one is a
candidate in the regression, where it must give the same bits, and it is the reference for single steps.
"""

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import audit, brain
from bitforbit.core import devices
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.studies.brain import checks as findings
from bitforbit.studies.brain import implementations as contenders
from bitforbit.studies.brain.baselines import pytorch as torch_backends
from bitforbit.studies.brain.checks import Findings, Measurement
from bitforbit.studies.brain.workloads import PARAMETERS, Load, load_on
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.harness.study import studied

NUMPY = "bitforbit, reference"
STIMULI = (
    ("subclass=auditory", 10),
    ("subclass=auditory", 100),
    ("class=gustatory", 50),
    ("class=mechanosensory", 50),
    ("class=olfactory", 50),
)
_TIMEOUT_S = 3600
_MAX_PAIRED_MS, _MAX_PAIRED_S = 1000, 1.5  # Longer runs and slower calls are timed once.


@dataclass(frozen=True)
class Extent:
    neurons: int | None  # of the synthetic brain; None is full size
    durations_ms: tuple[float, ...]
    regression_ms: float
    followed_steps: int
    time_s: float  # for each backend's paired rounds


FULL = Extent(None, (10, 100, 1000, 10_000), 100, 400, 8)
QUICK = Extent(20_000, (30, 100), 50, 500, 2)  # So few auditory cells may get no event in 10 ms.


def _steps(duration_ms: float) -> int:
    if not (steps := PARAMETERS.steps(duration_ms, "duration_ms")):
        raise Error("duration_ms is 0. Give at least one step.")
    return steps


def _fixed(arguments: tuple[Any, ...], _: np.random.Generator) -> tuple[Any, ...]:
    return arguments


class _Study:
    def __init__(
        self, cns: brain.Connectome, session: audit.Session, found: Findings, progress: Progress
    ) -> None:
        self._cns, self._session, self._found, self._progress = cns, session, found, progress
        self._running = list(found.devices)

    def _check(
        self, title: str, load: Load, count: int, names: Sequence[str], stepwise: bool = False, **options: Any
    ) -> tuple[audit.Report, list[str]]:
        """The report, and the backends that got through it. The others are not tried again."""
        self._progress(title, 0, 0)
        steps, places = load.events(count)
        inputs = functools.partial(_fixed, (steps, self._cns.indices(load.ids)[places], count, stepwise))
        names = [name for name in names if name in self._running]
        report = self._found.reports[title] = self._session.check(inputs, names=names, **options)
        self._found.failures += [
            f"{title}: {each.summary}" for each in report.verdicts.values() if each.status == "fail"
        ]
        for name in names:
            result = report[name]
            if name in self._found.ours:
                self._found.failures += [f"{title}: {name}, {line}" for line in result.findings]
            if result.verdicts["structure"].status != "pass":
                self._running.remove(name)
                self._found.skipped[name] = f"it stopped at {title!r}: {result.findings[0]}"
        return report, [name for name in names if name in self._running]

    def _measure(
        self, title: str, load: Load, duration_ms: float, names: Sequence[str], time_s: float = 0
    ) -> list[Measurement]:
        report, names = self._check(
            title, load, _steps(duration_ms), names,
            only=["calls", "timing"] if time_s else [], time_s=time_s, keep_outputs=True,
        )  # fmt: skip
        peaks = {name: self._session.ask(name, contenders.peak_device_bytes) for name in names}
        return [
            findings.measurement(self._cns, report, name, load.name, duration_ms, peaks[name])
            for name in names
        ]

    def run(
        self, ignited: Load, stimuli: list[Load], extent: Extent, so_far: Callable[[Findings], None]
    ) -> None:
        found = self._found
        for load in stimuli:
            found.regression += self._measure(
                f"Regression, {load.name}", load, extent.regression_ms, self._running
            )
        self._running = [name for name in self._running if name != NUMPY]

        if rivals := [name for name in self._running if name not in found.ours]:
            count = extent.followed_steps
            report, names = self._check(
                "Single steps", ignited, count, rivals, True, steps=count, only=["steps"], time_s=0
            )
            diverged = {
                name: findings.divergence(self._cns, report[name].verdicts["steps"], count) for name in names
            }
            found.divergences = {name: each for name, each in diverged.items() if each}

        paces = {each.backend: each.wall_s / each.duration_ms for each in found.regression}
        for duration_ms in extent.durations_ms:
            so_far(found)
            short = duration_ms <= _MAX_PAIRED_MS
            quick = [name for name in self._running if short and paces[name] * duration_ms < _MAX_PAIRED_S]
            slow = [name for name in self._running if name not in quick]
            for names, how, time_s in (quick, "in pairs", extent.time_s), (slow, "once", 0):
                if names:
                    found.durations += self._measure(
                        f"{duration_ms:g} ms, {how}", ignited, duration_ms, names, time_s
                    )

        count = _steps(extent.regression_ms)  # Last, since a traced worker is thrown away.
        report, names = self._check(
            "Kernels", ignited, count, self._running, only=["device", "compiler"], time_s=0
        )
        found.profiles = {name: findings.profile(report[name], count) for name in names}


def _backends(device: str, wanted: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The device of each backend that can run, and why the others cannot."""
    chosen = studied(device)
    obstacles = {name: torch_backends.obstacle(name, chosen.name) for name in wanted}
    running = {NUMPY: "reference", "bitforbit, CPU": "cpu"}
    skipped = {name: why for name, why in obstacles.items() if why}
    if chosen.kind == "cuda":
        running["bitforbit, GPU"] = chosen.name
    else:
        skipped["bitforbit, GPU"] = devices.cuda_problem() or "the CPU was chosen"
    return running | {name: chosen.name for name in wanted if name not in skipped}, skipped


def study(
    connectome: brain.Connectome | None = None,
    extent: Extent = FULL,
    *,
    device: str = "auto",
    rivals: Sequence[str] = torch_backends.NAMES,
    seed: int = 0,
    progress: Progress = quiet,
    so_far: Callable[[Findings], None] = lambda _: None,
) -> Findings:
    """Without a connectome, a synthetic brain is generated. The rivals run on `device`.

    `so_far` is called before each duration.
    """
    for duration_ms in extent.durations_ms:
        _steps(duration_ms)
    running, skipped = _backends(device, rivals)
    sizes = [] if extent.neurons is None else [extent.neurons]
    cns = brain.synthetic(*sizes, progress=progress) if connectome is None else connectome
    ignited, stimuli = load_on(cns, "ignited", seed), []
    for cells, hz in STIMULI:
        name = f"{cells.partition('=')[2]} at {hz} Hz"
        try:
            stimuli.append(Load(name, cns.select(cells), hz, seed))
        except Error as error:
            skipped[name] = str(error)
    progress("Compiling", 0, 0)  # Once here, and not in every worker at the same time.
    brain.simulate(cns, ignited.stimulus, 1, seed=seed, device="cpu", final_state=True, all_cells=True)

    about = {"name": cns.name, "neurons": cns.n_neurons, "edges": cns.n_edges, "digest": cns.digest}
    described = {name: devices.resolve(each).description for name, each in running.items()}
    ours = tuple(name for name in running if name not in torch_backends.NAMES)
    found = Findings(about, described, ours, seed, skipped)
    code = keeping.source_files("brain", "core", "studies/brain")
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as folder:
        path = str(cns.save(Path(folder, "connectome")))
        candidates = {
            name: contenders.candidate(path, each, None if name in ours else name)
            for name, each in running.items()
        }
        with audit.Session(
            contenders.candidate(path, "cpu"), candidates, timeout_s=_TIMEOUT_S, files=code
        ) as session:
            _Study(cns, session, found, progress).run(ignited, stimuli, extent, so_far)
    return found
