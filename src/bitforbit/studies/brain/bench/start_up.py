"""Whole processes, as a user waits for them: `brain run` with its report, and `doctor`."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bitforbit import brain
from bitforbit.core.devices import Device
from bitforbit.core.errors import Error
from bitforbit.studies.brain.bench.results import Bench, Row
from bitforbit.studies.brain.workloads import load_on
from bitforbit.studies.harness.timing import rounds, timed

IMPORTS = "import numba, pandas, pyarrow, matplotlib.pyplot"


def _seconds(arguments: list[str], cache: Path) -> float:
    environment = os.environ | {"BITFORBIT_CACHE": str(cache)}
    run = partial(subprocess.run, env=environment, capture_output=True, text=True)
    done, seconds = timed(run, [sys.executable, *arguments])
    if done.returncode:
        raise Error(f"python {' '.join(arguments)} ended with status {done.returncode}: {done.stderr[-400:]}")
    return seconds


def processes(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """The first call of each command has an empty cache. The doctor checks all devices, so it runs once."""
    load, ms = load_on(cns, "sparse", bench.seed), min(bench.durations_ms)
    bench.progress(f"Whole processes on {device.name}", 0, 0)
    row = partial(
        Row, workload="A whole process", load=load.name, model=cns.model, duration_ms=ms, device=device.name
    )
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as name:
        folder, cells = Path(name), ",".join(map(str, load.ids))
        run = [
            "-m", "bitforbit", "brain", "run", str(cns.save(folder / "stored")),
            f"--poisson={cells}@{load.hz}", f"--duration-ms={ms}", f"--seed={load.seed}",
            f"--device={device.name}", f"--threads={bench.threads}", f"--out={folder / 'run'}", "--overwrite",
        ]  # fmt: skip
        commands = {"imports alone": ["-c", IMPORTS], "brain run": run}
        _seconds(commands["imports alone"], folder / "cache")  # Python and Matplotlib have caches too.
        yield row("brain run, empty cache", (_seconds(run, folder / "cache"),))
        samples_s = rounds(
            lambda name: _seconds(commands[name], folder / "cache"), [*commands], bench.repeats
        )
        for name, seconds in samples_s.items():
            ratio = statistics.median(seconds) / statistics.median(samples_s["imports alone"])
            yield row(name, seconds, details={"over_imports": ratio})
        if device == bench.devices[-1]:
            yield row("doctor, empty cache", (_seconds(["-m", "bitforbit", "doctor"], folder / "empty"),))
