"""How time and memory grow with the duration, and with the cells and edges of a synthetic brain."""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bitforbit import brain
from bitforbit.brain.connectome import synthetic
from bitforbit.core import versions
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.studies.brain.bench.run import Choices
from bitforbit.studies.brain.workloads import load_on
from bitforbit.studies.harness.timing import in_new_process, repeated

FACTOR = 10


@dataclass(frozen=True)
class Point:
    load: str
    device: str
    neurons: int
    edges: int
    duration_ms: float
    walls_s: tuple[float, ...]
    spikes: int
    kept_cells: int
    digest: str
    peak_host_bytes: int  # of a process that did nothing else, with the interpreter and the mapped connectome
    peak_device_bytes: int

    @property
    def wall_s(self) -> float:
        return statistics.median(self.walls_s)


@dataclass(frozen=True)
class Scaling:
    seed: int
    devices: Mapping[str, str]
    threads: int
    points: tuple[Point, ...]  # for each device and load: the base, the longer run and the larger brain
    versions: Mapping[str, str]

    def growth(self, point: Point) -> dict[str, float | None]:
        """A point's time and memory over its base's."""
        base = next(each for each in self.points if (each.load, each.device) == (point.load, point.device))
        names = ("wall_s", "peak_host_bytes", "peak_device_bytes")
        return {name: getattr(point, name) / of if (of := getattr(base, name)) else None for name in names}

    @property
    def differences(self) -> list[str]:
        firsts: dict[tuple[str, int, float], Point] = {}
        return [
            f"{each.load}, {each.neurons:,} cells, {each.duration_ms:g} ms: {first.device} and {each.device} "
            f"gave the digests {first.digest} and {each.digest}."
            for each in self.points
            if (first := firsts.setdefault((each.load, each.neurons, each.duration_ms), each)).digest
            != each.digest
        ]

    def summary(self) -> dict[str, Any]:
        points = [asdict(each) | {"wall_s": each.wall_s, "growth": self.growth(each)} for each in self.points]
        differences = self.differences
        return {"passed": not differences, "differences": differences, **asdict(self), "points": points}


def measure(neurons: int | None, choices: Choices, progress: Progress = quiet) -> Scaling:
    """The base is a brain of so many cells, or of full size, for the shortest of the durations."""
    neurons, duration_ms = synthetic.NEURONS if neurons is None else neurons, min(choices.durations_ms)
    most = synthetic.MAX_EDGES // synthetic.EDGES * synthetic.NEURONS // FACTOR
    if not synthetic.MIN_NEURONS <= neurons <= most:
        raise Error(f"neurons is {neurons:,}. Give {synthetic.MIN_NEURONS} to {most:,}.")
    points = []
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as folder:
        base, larger = Path(folder, "base"), Path(folder, "larger")
        progress("Generating the synthetic brains", 0, 2)
        edges = in_new_process(_generate, base, neurons, None)
        progress("Generating the synthetic brains", 1, 2)
        in_new_process(_generate, larger, FACTOR * neurons, FACTOR * edges)
        progress("Compiling", 0, 0)
        in_new_process(_compile, base, duration_ms, choices)

        sizes = [(base, duration_ms), (base, FACTOR * duration_ms), (larger, duration_ms)]
        cases = list(itertools.product(choices.devices, choices.loads, sizes))
        for done, (device, load, size) in enumerate(cases):
            progress("Measuring", done, len(cases))
            points.append(in_new_process(_point, *size, load, device.name, choices))
    described = {device.name: device.description for device in choices.devices}
    return Scaling(choices.seed, described, choices.threads, tuple(points), versions.installed())


def _generate(path: Path, neurons: int, edges: int | None) -> int:
    cns = synthetic.synthetic(neurons, edges)
    cns.save(path)
    return cns.n_edges


def _call(cns: brain.Connectome, duration_ms: float, load: str, device: str, choices: Choices) -> Any:
    stimulus = load_on(cns, load, choices.seed).stimulus
    return functools.partial(
        brain.simulate, cns, stimulus, duration_ms, seed=choices.seed, device=device, threads=choices.threads
    )


def _compile(path: Path, duration_ms: float, choices: Choices) -> None:
    """Fill the cache, so that the compiler's memory is in no figure."""
    cns = brain.load(path)
    for device, load in itertools.product(choices.devices, choices.loads):
        _call(cns, duration_ms, load, device.name, choices)()


def _point(path: Path, duration_ms: float, load: str, device: str, choices: Choices) -> Point:
    cns = brain.load(path)
    run, walls_s = repeated(_call(cns, duration_ms, load, device, choices), choices.repeats)
    return Point(
        load, device, cns.n_neurons, cns.n_edges, duration_ms, walls_s, run.n_spikes, run.kept_cells,
        run.digest, run.peak_host_bytes, run.peak_device_bytes,
    )  # fmt: skip
