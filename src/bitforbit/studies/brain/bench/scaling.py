"""How time and memory grow with the duration, and with the cells and edges of a synthetic brain."""

import itertools
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from bitforbit import brain
from bitforbit.brain.connectome import synthetic
from bitforbit.core.errors import whole_number
from bitforbit.studies.brain.bench.results import Bench, Row
from bitforbit.studies.brain.workloads import load_on
from bitforbit.studies.harness.isolation import isolated
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import repeated

FACTOR = 10


def _generate(path: Path, neurons: int, edges: int | None) -> int:
    cns = brain.synthetic(neurons, edges)
    cns.save(path)
    return cns.n_edges


def _row(
    path: Path, duration_ms: float, load: str, device: str, seed: int, threads: int, repeats: int
) -> Row:
    """The host's peak is that of the whole process, with the interpreter and the mapped connectome."""
    cns = brain.load(path)
    call = partial(load_on(cns, load, seed).simulate, cns, duration_ms, device=device, threads=threads)
    run, samples_s = repeated(call, repeats)
    figures = {name: getattr(run, name) for name in ("kept_cells", "peak_host_bytes", "peak_device_bytes")}
    details = {"edges": cns.n_edges, **figures}
    return Row(
        OURS, samples_s, workload="Growth", load=load, duration_ms=duration_ms, device=device,
        model=run.request.model, neurons=cns.n_neurons, spikes=run.n_spikes, digest=run.digest,
        details=details,
    )  # fmt: skip


def measure(bench: Bench, neurons: int | None) -> None:
    """A brain of so many cells for the shortest duration, then ten times as long, then ten times as large."""
    limits = synthetic.MIN_NEURONS, synthetic.MAX_EDGES // synthetic.EDGES * synthetic.NEURONS // FACTOR
    neurons = whole_number(synthetic.NEURONS if neurons is None else neurons, "neurons", *limits)
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as folder:
        small, large, ms = Path(folder, "small"), Path(folder, "large"), min(bench.durations_ms)
        bench.progress("Generating the synthetic brains", 0, 0)
        isolated(_generate, large, FACTOR * neurons, FACTOR * isolated(_generate, small, neurons, None))
        for device, load in itertools.product(bench.devices, bench.loads):
            bench.progress(f"Growth on {device.name}: {load}", 0, 0)
            case = load, device.name, bench.seed, bench.threads
            isolated(_row, small, ms, *case, 0)  # This fills the cache, so that no figure includes compiling.
            sizes = (small, ms), (small, FACTOR * ms), (large, ms)
            rows = [isolated(_row, *size, *case, bench.repeats) for size in sizes]
            for row in rows:
                growth = {"time_growth": row.wall_s / rows[0].wall_s}
                for memory in "host", "device":
                    if base := rows[0].details[key := f"peak_{memory}_bytes"]:
                        growth[f"{memory}_growth"] = row.details[key] / base
                bench.rows.append(replace(row, details={**row.details, **growth}))
