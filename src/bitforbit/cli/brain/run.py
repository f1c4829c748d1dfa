"""`bitforbit brain run`"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import info
from bitforbit.cli.brain.options import Transmitters
from bitforbit.core.errors import Error, nearest
from bitforbit.core.memory import collector_paused
from bitforbit.core.text import counted

if TYPE_CHECKING:
    from bitforbit.brain.request import Request
    from bitforbit.brain.results.run import Run
    from bitforbit.brain.stimuli import Stimulus

Texts = list[str] | None
Files = list[Path] | None


def _option(*names: str, shown: str | None = None, about: str) -> Any:
    return typer.Option(*names, metavar=shown, help=about)


def command(
    connectome: info.Location,
    poisson: Annotated[
        Texts,
        _option(
            "--poisson",
            shown="CELLS@HZ[@START:STOP][@PULSE/PERIOD]",
            about="Drive these cells with random events at HZ, throughout or from START to STOP ms. Either "
            "time can be left out. @5/50 gives pulses of 5 ms, every 50 ms. HZ may also be a table of "
            "time_ms and hz.",
        ),
    ] = None,
    current: Annotated[
        Texts,
        _option(
            "--current",
            shown="CELLS@MV[@START:STOP][@PULSE/PERIOD]",
            about="Inject a current that would hold these cells MV above rest. Times are as for --poisson.",
        ),
    ] = None,
    rates: Annotated[
        Files,
        _option(
            "--rates",
            shown="FILE",
            about="A table of Poisson rates by cell: id, hz, and optionally start_ms and stop_ms.",
        ),
    ] = None,
    events: Annotated[
        Files,
        _option(
            "--events",
            shown="FILE",
            about="A table of events, the same in every trial: id, and step or time_ms.",
        ),
    ] = None,
    silence: Annotated[
        Texts,
        _option(
            "--silence",
            shown="CELLS[@START:STOP]",
            about="These cells still fire, but their spikes reach nobody, perhaps from START to STOP ms.",
        ),
    ] = None,
    duration_ms: Annotated[
        float, _option("--duration-ms", shown="MS", about="The length of a trial, in ms.")
    ] = 1000,
    trials: Annotated[
        int, _option("--trials", shown="N", about="Repetitions, which differ only in their random input.")
    ] = 1,
    seed: Annotated[int, _option("--seed", shown="N", about="The seed of the random input.")] = 0,
    model: Annotated[
        str | None,
        _option(
            "--model",
            shown="NAME",
            about="The neuron model: malecns, shiu, lif, or FILE.py:CLASS for your own. Default: the one "
            "published for the connectome, which is shiu for FlyWire and otherwise malecns.",
        ),
    ] = None,
    settings: Annotated[
        Texts,
        _option(
            "--set",
            shown="NAME=[CELLS@]NUMBER",
            about="Set a parameter: dt_ms, rest_mv, reset_mv, threshold_mv, tau_membrane_ms, "
            "tau_synapse_ms, delay_ms, refractory_ms, synapse_mv or kick_synapses. lif adds bias_mv, "
            "noise_mv, adaptation_mv, tau_adaptation_ms, depression and tau_depression_ms. It and your own "
            "models also take a value for a selection of cells, and later ones win.",
        ),
    ] = None,
    record: Annotated[
        Texts,
        _option(
            "--record",
            shown="WHAT",
            about="spikes (the default), counts, or the CELLS whose spike times to keep.",
        ),
    ] = None,
    traces: Annotated[
        Texts, _option("--traces", shown="CELLS", about="Record these cells' voltage after every step.")
    ] = None,
    trace_variables: Annotated[
        Texts, _option("--trace-variable", shown="NAME", about="A state variable to trace, in place of v.")
    ] = None,
    final_state: Annotated[bool, _option("--final-state", about="Record every cell's last state.")] = False,
    rates_by: Annotated[
        Texts, _option("--rates-by", shown="COLUMN", about="Print rates by an annotation, such as type.")
    ] = None,
    all_cells: Annotated[
        bool,
        _option(
            "--all-cells", about="Simulate even the cells that are proved silent. Results do not change."
        ),
    ] = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    spill_dir: options.SpillDir = None,
    edges: info.Edges = None,
    transmitters: Transmitters = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Simulate a connectome, test it for ignition, and save the spikes and a report.

    \b
        bitforbit brain run flywire-783 --poisson class=gustatory@100 --out sugar

    CELLS is a selection such as 'class=gustatory,side=L' or 'type=DNa*|DNb*', ids with commas between
    them, or a file of ids. Quote * and | in a shell, and write ./123 for a file whose name would read as an
    id. Options that take CELLS, FILE, COLUMN or a parameter can be repeated.
    """
    with collector_paused():
        from bitforbit.brain import _simulate
        from bitforbit.brain.connectome import load
        from bitforbit.brain.experiments import stimulus_files
        from bitforbit.brain.models import choice
        from bitforbit.brain.request import Request
        from bitforbit.brain.results import format, storage
        from bitforbit.cli.brain import syntax
        from bitforbit.core import devices, pool

    parameters, record = syntax.changes(settings or []), record or ["spikes"]
    if len(record) > 1 and {"spikes", "counts"} & set(record):
        raise Error("--record has several answers. Give spikes, counts, or only cells.")
    # Loading can take a minute, so whatever can be checked without the connectome is checked first.
    chosen = None if model is None else choice.named(model)
    early = Request.checked(
        (), duration_ms, chosen or "shiu", parameters, trials, seed
    )  # Any taus suit shiu.
    devices.resolve(device)
    pool.thread_count(threads)
    folder = format.FORMAT.free(out or options.new_folder("run"), overwrite)

    with console.progress_bar() as progress:
        cns = load.load(connectome, progress, edges=edges, transmitters=transmitters)
        by = _annotations(rates_by or [], list(cns.neurons.columns))
        reader = stimulus_files.Reader(cns, early.parameters)
        parse = syntax.Parser(cns, reader)
        stimuli: list[Stimulus] = [
            *map(parse.poisson, poisson or []),
            *map(parse.current, current or []),
            *(stimulus for path in rates or [] for stimulus in reader.rates(path)),
            *(reader.events(path) for path in events or []),
            *map(parse.silence, silence or []),
        ]
        recorded = record[0] if record[0] in ("spikes", "counts") else parse.any_of(record)
        traced = parse.any_of(traces) if traces else None
        written = {"--poisson": poisson, "--current": current, "--silence": silence, "--traces": traces}
        written["--record"] = None if isinstance(recorded, str) else record
        notes = {
            option: "  ".join(map(_without_folders, texts)) for option, texts in written.items() if texts
        }
        notes |= file_notes(reader.paths)

        progress("Preparing, and compiling on first use", 0, 0)
        run = _simulate.simulate(
            cns,
            stimuli,
            duration_ms,
            model=chosen,
            parameters=parameters,
            trials=trials,
            seed=seed,
            device=device,
            threads=threads,
            record=recorded,
            traces=traced,
            trace_variables=trace_variables or None,
            final_state=final_state,
            all_cells=all_cells,
            test_ignition=True,
            spill_dir=spill_dir,
            progress=progress,
        )
        folder = saving.save(
            folder, lambda path: storage.save(run, path, overwrite=overwrite, progress=progress, notes=notes)
        )
    remarks = [*remarks_on(run), *cns.source.notes, *reader.notes, *_idle(run.request)]
    if cns.source.dropped_edges:
        remarks.append(f"{cns.source.dropped_edges:,} rows of the edge table were dropped. See `brain info`.")
    _show(run, folder, folder / format.REPORT, by, remarks, as_json)


def file_notes(paths: Sequence[Path]) -> dict[str, str]:
    """The hash of each input file, by name. A whole path would put the user's name in the report."""
    from bitforbit.core.files import sha256_of

    hashes: dict[str, list[str]] = {}
    for path in dict.fromkeys(paths):
        hashes.setdefault(path.name, []).append(sha256_of(path))
    return {name: f"SHA-256 {', '.join(found)}" for name, found in hashes.items()}


def _without_folders(text: str) -> str:
    """An option's value, with each absolute path cut down to its file's name."""
    from bitforbit.report import names_only

    return "@".join(map(names_only, text.split("@")))


def _annotations(names: Sequence[str], columns: list[str]) -> list[str]:
    for name in names:
        if name not in columns:
            choices = ", ".join(nearest(name, columns) or columns)
            raise Error(f"--rates-by {name}: there is no such annotation. Choose from {choices}.")
    return list(dict.fromkeys(names))


def _idle(request: "Request") -> Iterator[str]:
    """Notes on input that does nothing, which is allowed but seldom meant."""
    from bitforbit.brain.stimuli import Events, Silence

    if not request.definition and all(isinstance(stimulus, Silence) for stimulus in request.stimuli):
        yield "No cell was stimulated. Use --poisson, --current, --rates or --events."
    late, idle = 0, []
    for stimulus in request.stimuli:
        if isinstance(stimulus, Events):
            late += int((stimulus.steps >= request.steps).sum())
        elif not request.span(stimulus):
            idle.append(stimulus)
    if late:
        yield f"Events after the run's end did nothing: {late:,}."
    if idle:
        others = f", nor do {len(idle) - 1:,} more" if idle[1:] else ""
        yield f"{idle[0]} covers no step of this run{others}."


def _show(run: "Run", folder: Path, report: Path, by: list[str], remarks: list[str], as_json: bool) -> None:
    from bitforbit.brain.results.report import class_spikes

    header, rows = [], []
    if by:
        rates = run.rates(by)
        header = list(rates.columns)
        rows = rates.astype(object).where(rates.notna(), None).to_numpy().tolist()
        rows = sorted((row for row in rows if row[-2]), key=lambda row: -row[-2])
    if as_json:
        result = {**run.summary(), "digest": run.digests.get("spikes"), "digests": run.digests}
        result |= {"ignited": run.ignited.tolist()}
        result |= {"path": folder.absolute(), "report": report.absolute(), "notes": remarks}
        console.print_json(
            result | ({"rates": [dict(zip(header, row, strict=True)) for row in rows]} if by else {})
        )
        return
    if by:
        labelled = [
            [*("(blank)" if value is None else str(value) for value in row[: len(by)]), *row[len(by) :]]
            for row in rows
        ]
        console.table(header, labelled)
        console.say()
    request = run.request
    gpu = f", {run.peak_device_bytes / 1e6:,.0f} MB on the GPU" if run.peak_device_bytes else ""
    console.facts(
        {
            "simulated": f"{request.trials:,} x {request.duration_ms:,.10g} ms of {run.connectome.name}",
            "model": f"{request.model}, with the {run.connectome.transmitters} transmitters",
            "device": describe_device(run),
            "spikes": run.n_spikes,
            **class_spikes(run),
            "active cells": f"{run.n_active:,} of {run.connectome.n_neurons:,}",
            "ignited": describe_ignition(run),
            "wall time": f"{run.wall_s:,.3f} s with any compiling, {times_real_time(run)}",
            "peak memory": f"{run.peak_host_bytes / 1e6:,.0f} MB{gpu}",
            **describe_digests(run),
            "saved in": folder,
            "report": report,
        }
    )
    for remark in remarks:
        console.warn(f"Note: {remark}")


def describe_device(run: "Run") -> str:
    threads = f", {counted(run.threads, 'thread')}" if run.device == "cpu" else ""
    return f"{run.device} ({run.device_description}{threads})"


def describe_ignition(run: "Run") -> str:
    ignited, trials = int(run.ignited.sum()), run.request.trials
    return f"{'YES' if ignited else 'no'}, {ignited:,} of {counted(trials, 'trial')}"


def remarks_on(run: "Run") -> list[str]:
    """Notes on ignition and on mute cells."""
    from bitforbit.brain.results.report import caveats

    return list(caveats(run))


def times_real_time(run: "Run") -> str:
    factor = run.realtime_factor
    return f"{factor:{',.0f' if factor >= 100 else '.3g'}}x real time"


def describe_digests(run: "Run") -> dict[str, str]:
    """The digests to print. That of the counts is left out where there is one of the spikes."""
    digests = {f"digest of {name}": digest for name, digest in run.digests.items() if name != "spikes"}
    if "spikes" in run.digests:
        del digests["digest of counts"]
        return {"digest": run.digest, **digests}
    return digests
