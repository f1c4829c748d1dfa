"""A run's report, as one HTML page, and how it shows in a notebook."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import labels
from bitforbit.brain.connectome.positions import has_positions
from bitforbit.brain.results.run import Run
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence, Stimulus, driven_ids
from bitforbit.core import versions
from bitforbit.core.progress import Progress
from bitforbit.core.text import counted
from bitforbit.report import Block, Facts, Page, Section, Table, Text, label, picture

_MAX_ROWS = 15
_MAX_NAME = 80  # characters of a name in a table


def _heading(run: Run) -> tuple[str, str]:
    request, cns = run.request, run.connectome
    trials = "" if request.trials == 1 else f"{request.trials:,} trials of "
    return (
        f"Simulation of {'a synthetic brain' if cns.source.format == 'synthetic' else _name(cns.name)}",
        f"{trials}{request.duration_ms:,.10g} ms, model {request.model}, seed {request.seed}, "
        f"on {run.device}; {cns.n_neurons:,} cells, {cns.n_edges:,} edges",
    )


def _headline(run: Run, ignited: int | str) -> dict[str, object]:
    totals = {"spikes": run.n_spikes, "active cells": run.n_active, **class_spikes(run)}
    return {**totals, "ignited trials": ignited, "x real time": run.realtime_factor}


def display(run: Run) -> Page:
    """Showing a run must not simulate it again, as a first test for ignition would."""
    is_tested = run._tested or "late_spikes" in vars(run)
    blocks: list[Block] = [*map(Text, caveats(run) if is_tested else _mute(run))]
    if run.n_spikes:
        blocks.append(_by_annotation(run, labels.coarsest(run.connectome._frame), 8))
    headline = _headline(run, int(run.ignited.sum()) if is_tested else "see run.ignited")
    return Page(*_heading(run), headline, [Section("", blocks)])


def page(run: Run, notes: Mapping[str, str], progress: Progress) -> Page:
    cells, digests = run.rates(), run.digests
    return Page(
        *_heading(run),
        _headline(run, int(run.ignited.sum())),
        [
            Section("Activity", [*map(Text, caveats(run)), *_activity(run, progress)]),
            *([Section("Rates", [*_rates(run, cells)])] if run.n_spikes else []),
            Section("Request", [*_request(run, cells)]),
            Section(
                "Digests", [Text("SHA-256. Check them with: bitforbit brain replay FOLDER"), Facts(digests)]
            ),
            Section("Origin", [Facts(_origin(run)), *([Facts(notes)] if notes else [])]),
        ],
    )


def class_spikes(run: Run) -> dict[str, int | str]:
    """The spikes of descending and of motor neurons, for display."""
    counts = {"descending spikes": run.n_descending_spikes, "motor spikes": run.n_motor_spikes}
    return {name: "unknown" if count is None else count for name, count in counts.items()}


def caveats(run: Run) -> Iterator[str]:
    """What a reader must know before trusting the run's rates."""
    if ignited := int(run.ignited.sum()):
        yield (
            f"{ignited:,} of {counted(run.request.trials, 'trial')} ignited: cells kept firing long after "
            "the stimuli had ended, so the rates say little about the stimuli. `brain.ignition` finds why."
        )
    yield from _mute(run)


def _mute(run: Run) -> Iterator[str]:
    yield from run.request._network.notes if run.request.graded else ()
    if mute := run.n_mute_driven:
        yield (
            f"Mute among the {driven_ids(run.request.stimuli).size:,} stimulated cells: {mute:,}. They have "
            "no known transmitter, so their spikes reach nobody."
        )


def _activity(run: Run, progress: Progress) -> Iterator[Block]:
    plot, recording = run.plot, run._recording
    progress("Drawing the report", 0, 2)
    if active := np.count_nonzero(recording.fired & recording.recorded):
        caption = "Raster of the recorded cells that fired, in order of id within each group."
        yield picture(plot.raster, caption, float(np.clip(2.4 + active / 40, 2.4, 5)))
        progress("Drawing the report", 1, 2)
        yield picture(plot.psth, "The mean rate of each group's recorded cells that fired at all.", 3.2)
    elif not run.n_spikes:
        yield Text("No cell fired.")
    elif isinstance(run.request.record, str):
        yield Text("This run recorded counts only, so it has no raster.")
    else:
        yield Text("None of the recorded cells fired.")
    if (ids := run.request.traces) is not None and ids.size and run.request.traced_steps:
        yield picture(plot.traces, "The traced cells. Ticks are spikes.", 1.7 + 0.6 * min(ids.size, 6))
    if run.n_spikes and has_positions(run.connectome):
        yield picture(plot.brain, "Each active cell's mean rate, at its position.", 5)


def _name(value: object) -> str:
    return "" if pd.isna(value) else label(value, _MAX_NAME)


def _by_annotation(run: Run, name: str, most: int) -> Table:
    groups = run.rates(name)
    groups = groups[groups["spikes"] > 0]
    top = groups.nlargest(most, "spikes")
    rows = [(_name(value) or labels.BLANK, *rest) for value, *rest in top.itertuples(index=False)]
    some = "" if len(top) == len(groups) else f": the {len(top)} of {len(groups):,} with most spikes"
    caption = f"By {name}{some}. The mean includes silent cells."
    return Table([name, "cells", "active", "spikes", "mean rate (Hz)"], rows, caption)


def _rates(run: Run, cells: pd.DataFrame) -> Iterator[Block]:
    caption = "The fastest groups by type and side, with their numbers of cells. Means include silent cells."
    yield picture(run.plot.rates, caption, 1.2 + 0.19 * min(run.n_active, 20))
    main = labels.coarsest(cells)
    for name in dict.fromkeys([main, "type"] if cells["type"].notna().any() else [main]):
        yield _by_annotation(run, name, _MAX_ROWS)
    names = list(dict.fromkeys(["type", main, "side", "transmitter"]))
    top = cells[cells["spikes"] > 0].nlargest(_MAX_ROWS, "spikes")[["id", "spikes", "rate_hz", *names]]
    rows = [
        (str(cell), *map(_name, rest), spikes, hz) for cell, spikes, hz, *rest in top.itertuples(index=False)
    ]
    yield Table(["id", *names, "spikes", "rate (Hz)"], rows, "The most active cells.")


def _request(run: Run, cells: pd.DataFrame) -> Iterator[Block]:
    request = run.request
    if rows := [_stimulus(run, stimulus, cells) for stimulus in request.stimuli[:_MAX_ROWS]]:
        caption = (
            "" if len(rows) == len(request.stimuli) else f"The first {len(rows)} of {len(request.stimuli):,}."
        )
        yield Table(["stimulus", "cells", "all of which have", "when"], rows, caption)
    elif not request.lights:
        yield Text("No stimulus.")
    if request.graded:
        lights = {
            f"light {number}": repr(light) for number, light in enumerate(request.lights[:_MAX_ROWS], 1)
        }
        yield Facts(request._network.described | lights)
    record = request.record if isinstance(request.record, str) else f"spikes of {request.record.size:,} cells"
    yield Facts({"recorded": record} | request.described_parameters)


def _stimulus(run: Run, stimulus: Stimulus, cells: pd.DataFrame) -> tuple[object, ...]:
    chosen = cells.iloc[np.unique(run.connectome.indices(stimulus.ids))]
    values = {name: chosen[name].unique() for name in ("type", "subclass", "class", "superclass", "side")}
    shared = [
        f"{name}={_name(found[0])}" for name, found in values.items() if len(found) == 1 and _name(found[0])
    ]
    if isinstance(stimulus, Events):
        what, steps = f"{stimulus.ids.size:,} events", stimulus.steps[stimulus.steps < run.request.steps]
        span = range(steps.min(), steps.max() + 1) if steps.size else range(0)
    else:
        what = "silence" if isinstance(stimulus, Silence) else _course(stimulus)
        span = run.request.span(stimulus)
    dt = run.request.parameters.dt_ms
    when = f"{span.start * dt:.10g} to {span.stop * dt:.10g} ms" if span else "never"
    return what, len(chosen), ", ".join(shared[:3]), when


def _course(stimulus: Poisson | Current) -> str:
    amounts = sorted({stimulus.table.min(), stimulus.table.max()}) if stimulus.table.size else [0]
    kind, unit = ("Poisson", "Hz") if isinstance(stimulus, Poisson) else ("current", "mV")
    bins = "" if stimulus.bin_ms is None else f" in bins of {float(stimulus.bin_ms):.10g} ms"
    pulses = f", for {stimulus.pulse_ms} ms of every {stimulus.period_ms}" if stimulus.period_ms else ""
    return f"{kind}, {' to '.join(f'{amount:.6g}' for amount in amounts)} {unit}{bins}{pulses}"


def _origin(run: Run) -> dict[str, object]:
    source = run.connectome.source
    facts: dict[str, object] = {
        "connectome": f"{source.file_name or run.connectome.name} ({source.format})",
        "transmitters": run.connectome.transmitters,
        "digest of its wiring": run.connectome.digest,
        "edges dropped on import": source.dropped_edges,
        "device": f"{run.device}, {run.device_description}",
        "threads": run.threads,
        "cells simulated": f"{run.kept_cells:,}; any others were proved silent",
        "wall time, with any compiling": f"{run.wall_s:,.3f} s",
        "peak memory": f"{run.peak_host_bytes / 1e6:,.0f} MB"
        + (f", and {run.peak_device_bytes / 1e6:,.0f} MB on the GPU" if run.peak_device_bytes else ""),
        "versions": versions.in_words(versions.installed()),
    }
    return facts | ({"notes on import": " ".join(source.notes)} if source.notes else {})
