"""The published runtime study, repeated through the audit: its six PyTorch backends beside ours.

The audit's reference is our CPU engine, since the NumPy one takes minutes for 10 s. The NumPy one is a
candidate in the regression, where it must give the same bits, and it is the reference for single steps.
"""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import audit, brain
from bitforbit.core.errors import Error
from bitforbit.studies.brain import checks, implementations
from bitforbit.studies.brain.baselines import pytorch
from bitforbit.studies.brain.checks import Measurement
from bitforbit.studies.brain.workloads import Load, load_on, steps_of
from bitforbit.studies.harness.study import OURS, TIMEOUT_S, Options, Study, label, source_files

NUMPY = f"{OURS}, reference"
# The regression's stimuli: which cells, and the rate in Hz.
STIMULI = (
    ("subclass=auditory", 10), ("subclass=auditory", 100),
    ("class=gustatory", 50), ("class=mechanosensory", 50), ("class=olfactory", 50),
)  # fmt: skip
_MAX_PAIRED_MS, _MAX_PAIRED_S = 1000, 1.5  # Longer runs and slower calls are timed once.


@dataclass(frozen=True)
class Sizes:
    neurons: int | None  # of the synthetic brain; None is full size
    durations_ms: tuple[float, ...]
    regression_ms: float
    followed_steps: int
    budget_s: float  # for each backend's paired rounds


FULL = Sizes(None, (10, 100, 1000, 10_000), 100, 400, 8)
QUICK = Sizes(20_000, (30, 100), 50, 500, 2)  # So few auditory cells may get no event in 10 ms.


def _fixed_inputs(arguments: tuple[Any, ...], _: np.random.Generator) -> tuple[Any, ...]:
    return arguments


@dataclass
class BrainStudy(Study):
    ENGINE, LIBRARIES, MAX_SEED = "brain", ("torch", "triton"), 2**64 - 1

    sizes: Sizes
    cns: brain.Connectome = field(init=False)
    session: audit.Session = field(init=False)
    backends: dict[str, str] = field(default_factory=dict)  # the device of each
    stopped: set[str] = field(default_factory=set)  # backends that are not tried again
    regression: list[Measurement] = field(default_factory=list)
    durations: list[Measurement] = field(default_factory=list)
    divergences: dict[str, checks.Divergence] = field(default_factory=dict)
    profiles: dict[str, checks.Profile] = field(default_factory=dict)

    def running(self, names: Sequence[str] | None = None) -> list[str]:
        return [name for name in (self.backends if names is None else names) if name not in self.stopped]

    def check(
        self, title: str, load: Load, steps: int, names: Sequence[str], stepwise: bool, /, **options: Any
    ) -> audit.Report:
        """Audit these backends on one load. One that crashes or returns something else is stopped."""
        self.announce(title)
        event_steps, positions = load.events(steps)
        arguments = event_steps, self.cns.indices(load.ids)[positions], steps, stepwise
        report = self.session.check(functools.partial(_fixed_inputs, arguments), names=names, **options)
        self.keep(title, report)
        for name, result in report.results.items():
            if name not in pytorch.NAMES:
                self.fail(title, *(f"{name}, {line}" for line in result.findings))
            if result.verdicts["structure"].status != "pass":
                self.stopped.add(name)
                self.skipped[name] = f"it stopped at {title!r}: {result.findings[0]}"
        return report

    def measure(
        self, title: str, load: Load, duration_ms: float, names: Sequence[str], time_s: float = 0
    ) -> Iterator[Measurement]:
        """With `time_s`, the audit times the backends in paired rounds. Without, each is called once."""
        options = {"only": ["calls", "timing"] if time_s else [], "time_s": time_s, "keep_outputs": True}
        report = self.check(title, load, steps_of(duration_ms), names, False, **options)
        for name in self.running(names):
            peak_bytes = self.session.ask(name, attrgetter("peak_device_bytes"))
            yield Measurement(self.cns, report, name, load.name, duration_ms, peak_bytes)


def _regression(study: BrainStudy) -> None:
    duration_ms = study.sizes.regression_ms
    for cells, hz in STIMULI:
        name = f"{cells.partition('=')[2]} at {hz} Hz"
        try:
            load = Load(name, study.cns.select(cells), hz, study.seed)
        except Error as error:
            study.skipped[name] = str(error)
            continue
        study.regression += study.measure(f"Regression, {name}", load, duration_ms, study.running())


def _single_steps(study: BrainStudy) -> None:
    study.stopped.add(NUMPY)  # It is too slow for the rest.
    steps, ignited = study.sizes.followed_steps, load_on(study.cns, "ignited", study.seed)
    if names := [name for name in study.running() if name in pytorch.NAMES]:
        options = {"steps": steps, "only": ["steps"], "time_s": 0}
        report = study.check("Single steps", ignited, steps, names, True, **options)
        for name in study.running(names):
            if divergence := checks.divergence(study.cns, report[name].verdicts["steps"], steps):
                study.divergences[name] = divergence


def _speed(study: BrainStudy) -> None:
    ignited = load_on(study.cns, "ignited", study.seed)
    seconds_per_ms = {row.backend: row.wall_s / row.duration_ms for row in study.regression}
    for ms in study.sizes.durations_ms:
        short = study.running() if ms <= _MAX_PAIRED_MS else []
        paired = [name for name in short if seconds_per_ms.get(name, 0) * ms < _MAX_PAIRED_S]
        once = [name for name in study.running() if name not in paired]
        for names, how, time_s in (paired, "in pairs", study.sizes.budget_s), (once, "once", 0):
            if names:
                study.durations += study.measure(f"{ms:g} ms, {how}", ignited, ms, names, time_s)


def _kernels(study: BrainStudy) -> None:
    steps, ignited = steps_of(study.sizes.regression_ms), load_on(study.cns, "ignited", study.seed)
    only = "device", "compiler"
    report = study.check("Kernels", ignited, steps, study.running(), False, only=only, time_s=0)
    study.profiles = {name: checks.profile(report[name], steps) for name in study.running()}


# Kernels come last, since a traced worker is thrown away.
PARTS = {"regression": _regression, "steps": _single_steps, "speed": _speed, "kernels": _kernels}


def run(sizes: Sizes, options: Options, cns: brain.Connectome | None, baselines: Sequence[str]) -> BrainStudy:
    """Run the study on a connectome, or on a synthetic brain. The baselines run on the options' device."""
    study = BrainStudy(options, sizes)
    for duration_ms in sizes.durations_ms:
        steps_of(duration_ms)
    device = study.device.name
    study.backends = {NUMPY: "reference", label(OURS, "cpu"): "cpu", label(OURS, device): device}
    for name in baselines:
        if reason := pytorch.unavailable_reason(name, device):
            study.skipped[name] = reason
        else:
            study.backends[name] = device
    if cns is None:
        cns = brain.synthetic(*[sizes.neurons] if sizes.neurons else [], progress=options.progress)
    study.cns = cns
    options.progress("Compiling", 0, 0)  # Once here, and not in every worker at the same time.
    load_on(cns, "ignited", study.seed).simulate(cns, 1, device="cpu", final_state=True, all_cells=True)

    with tempfile.TemporaryDirectory(prefix="bitforbit-") as folder:
        candidate = functools.partial(implementations.candidate, str(cns.save(Path(folder, "connectome"))))
        candidates = {name: candidate(where, name) for name, where in study.backends.items()}
        files = source_files(study.ENGINE)
        with audit.Session(candidate("cpu"), candidates, timeout_s=TIMEOUT_S, files=files) as study.session:
            return study.run(PARTS)
