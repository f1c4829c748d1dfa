"""`bitforbit demo`"""

import shlex
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import run as brain_run

if TYPE_CHECKING:
    from bitforbit.brain.results.run import Run

NEURONS, EDGES = 166_700, 25_582_938  # as in MaleCNS
CELLS, HZ = "subclass=auditory", 10
DURATION_MS = 1000
CHECKED_MS = 100


def command(
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Simulate a full-size synthetic brain, check it against the reference, and write a report.

    It needs no download. Exits with 1 if the check finds a difference.
    """
    from bitforbit.brain._simulate import simulate
    from bitforbit.brain.connectome import synthetic
    from bitforbit.brain.results import format, storage
    from bitforbit.brain.stimuli import Poisson
    from bitforbit.core import devices, pool

    folder = format.FORMAT.free(out or options.new_folder("demo"), overwrite)
    devices.resolve(device)
    pool.thread_count(threads)

    with console.progress_bar() as progress:
        began = time.perf_counter()
        cns = synthetic.synthetic(NEURONS, EDGES, seed=0, progress=progress)
        generating_s = time.perf_counter() - began
        stimulus = Poisson(cns.select(CELLS), HZ)

        def stage(
            label: str,
            device: str,
            duration_ms: float,
            final_state: bool = False,
            test_ignition: bool = False,
        ) -> "Run":
            progress(label, 0, 0)
            return simulate(
                cns,
                stimulus,
                duration_ms,
                device=device,
                threads=threads,
                final_state=final_state,
                test_ignition=test_ignition,
                progress=lambda _, done, total: progress(label, done, total),
            )

        first = stage(
            "Compiling, simulating, and testing for ignition", device, DURATION_MS, test_ignition=True
        )
        run = stage("Simulating again, for the time", device, DURATION_MS)
        reference = stage(
            "Simulating the start with the reference", "reference", CHECKED_MS, final_state=True
        )
        start = stage("Comparing", device, CHECKED_MS, final_state=True)
        differences = _differences(first, run, start, reference)
        verdict = (
            " ".join(["DIFFERENT.", *differences])
            if differences
            else (f"identical for {CHECKED_MS} ms: {reference.n_spikes:,} spikes, and every cell's v and g")
        )
        # The timed run holds no test for ignition, so the first is saved, with the timed one's duration.
        run = replace(first, wall_s=run.wall_s)
        notes = {"against the reference": verdict}
        folder = saving.save(
            folder, lambda path: storage.save(run, path, overwrite=overwrite, progress=progress, notes=notes)
        )

    if as_json:
        check = {"duration_ms": CHECKED_MS, "spikes": reference.n_spikes, "digests": reference.digests}
        console.print_json(
            {
                "passed": not differences,
                "differences": differences,
                "neurons": cns.n_neurons,
                "edges": cns.n_edges,
                **run.summary(),
                "generating_s": generating_s,
                "first_wall_s": first.wall_s,
                "digest": run.digest,
                "reference": check | {"realtime_factor": reference.realtime_factor},
                "path": folder.absolute(),
                "report": folder.absolute() / format.REPORT,
            }
        )
    else:
        console.facts(
            {
                "brain": f"synthetic: {cns.n_neurons:,} cells, {cns.n_edges:,} edges",
                "generated in": f"{generating_s:.1f} s",
                "stimulus": f"{stimulus.ids.size:,} cells of {CELLS} at {HZ} Hz for {DURATION_MS:,} ms",
                "model": run.request.model,
                "device": brain_run.describe_device(run),
                "spikes": f"{run.n_spikes:,} from {run.n_active:,} cells",
                "ignited": brain_run.describe_ignition(run),
                "first call": f"{first.wall_s:.3f} s, with compiling and packing the wiring",
                "speed": f"{run.wall_s:.3f} s, {brain_run.times_real_time(run)}",
                "reference": verdict,
                "digest": run.digest,
                "report": folder / format.REPORT,
            }
        )
        console.say(f"\nRepeat it on any machine with: bitforbit brain replay {shlex.quote(str(folder))}")
    if differences:
        raise typer.Exit(1)


def _differences(first: "Run", run: "Run", start: "Run", reference: "Run") -> list[str]:
    """`run` is the timed one; only `start`, which ends with the reference, has a state to compare."""
    import pyarrow as pa

    from bitforbit.brain import _replay
    from bitforbit.brain.results import tables

    early = run.spikes[run.spikes["step"] < reference.request.steps]
    pairs = {
        "spikes": (reference.spikes, early),
        "state": (reference.final_state, start.final_state),
    }
    found = []
    for name, frames in pairs.items():
        expected, got = (
            [pa.table({column: frame[column].to_numpy() for column in frame})] for frame in frames
        )
        if rows := tables.first_difference(expected, got):
            found.append(
                _replay.difference_at(name, rows, ("the reference", f"the run on {run.device}")).message
            )
    if first.digest != run.digest:
        found.append(f"The same call gave the digest {first.digest}, and then {run.digest}.")
    return found
