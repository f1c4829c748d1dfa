"""A run's report, as one HTML page."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

import numpy as np
import pandas as pd

from bitforbit.brain.results import plots
from bitforbit.brain.results.run import Run
from bitforbit.brain.stimuli import Events, Poisson, Silence, Stimulus, driven_ids
from bitforbit.core import versions
from bitforbit.core.progress import Progress
from bitforbit.core.text import counted
from bitforbit.report import Block, Facts, Page, Section, Table, Text, label

_MAX_ROWS = 15
_MAX_NAME = 80  # characters of a name in a table


def page(run: Run, notes: Mapping[str, str], progress: Progress) -> Page:
    request, cns, cells, digests = run.request, run.connectome, run.rates(), run.digests
    trials = "" if request.trials == 1 else f"{request.trials:,} trials of "
    return Page(
        f"Simulation of {'a synthetic brain' if cns.source.format == 'synthetic' else _name(cns.name)}",
        f"{trials}{request.duration_ms:,.10g} ms, model {request.model}, seed {request.seed}, "
        f"on {run.device}; {cns.n_neurons:,} cells, {cns.n_edges:,} edges",
        {
            "spikes": run.n_spikes,
            "active cells": run.n_active,
            **class_spikes(run),
            "ignited trials": int(run.ignited.sum()),
            "x real time": run.realtime_factor,
        },
        [
            Section("Activity", [*map(Text, caveats(run)), *_activity(run, cells, progress)]),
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
    if mute := run.n_mute_driven:
        yield (
            f"Mute among the {driven_ids(run.request.stimuli).size:,} stimulated cells: {mute:,}. They have "
            "no known transmitter, so their spikes reach nobody."
        )


def _activity(run: Run, cells: pd.DataFrame, progress: Progress) -> Iterator[Block]:
    if activity := plots.activity_of(run, cells, progress):
        yield plots.raster(run, activity)
        yield plots.rates_over_time(run, activity)
    elif not run.n_spikes:
        yield Text("No cell fired.")
    elif isinstance(run.request.record, str):
        yield Text("This run recorded counts only, so it has no raster.")
    else:
        yield Text("None of the recorded cells fired.")
    if (ids := run.request.traces) is not None and ids.size:
        yield plots.traces(run, ids, cells)


def _name(value: object) -> str:
    return "" if pd.isna(value) else label(value, _MAX_NAME)


def _rates(run: Run, cells: pd.DataFrame) -> Iterator[Block]:
    yield plots.histograms(run, cells)
    main = plots.main_annotation(cells)
    for name in dict.fromkeys([main, "type"] if cells["type"].notna().any() else [main]):
        groups = run.rates(name)
        groups = groups[groups["spikes"] > 0]
        top = groups.nlargest(_MAX_ROWS, "spikes")
        rows = [(_name(value) or "(blank)", *rest) for value, *rest in top.itertuples(index=False)]
        some = "" if len(top) == len(groups) else f": the {len(top)} of {len(groups):,} with most spikes"
        caption = f"By {name}{some}. The mean includes silent cells."
        yield Table([name, "cells", "active", "spikes", "mean rate (Hz)"], rows, caption)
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
    else:
        yield Text("No stimulus.")
    record = request.record if isinstance(request.record, str) else f"spikes of {request.record.size:,} cells"
    yield Facts(
        {"recorded": record} | {name: f"{value:.12g}" for name, value in asdict(request.parameters).items()}
    )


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
        what = "silence" if isinstance(stimulus, Silence) else _poisson(stimulus)
        span = run.request.span(stimulus)
    dt = run.request.parameters.dt_ms
    when = f"{span.start * dt:.10g} to {span.stop * dt:.10g} ms" if span else "never"
    return what, len(chosen), ", ".join(shared[:3]), when


def _poisson(stimulus: Poisson) -> str:
    rates = sorted({stimulus.hz.min(), stimulus.hz.max()}) if stimulus.hz.size else [0]
    bins = "" if stimulus.bin_ms is None else f" in bins of {float(stimulus.bin_ms):.10g} ms"
    return f"Poisson, {' to '.join(f'{hz:.6g}' for hz in rates)} Hz{bins}"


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
