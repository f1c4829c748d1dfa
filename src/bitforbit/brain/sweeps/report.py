"""Writes a finished sweep's tables and page. All can be written again from its records."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from bitforbit import report
from bitforbit.brain.results.format import REPORT
from bitforbit.brain.screens.charts import intervals
from bitforbit.brain.screens.report import name_of, provenance_of, without_folders, write_table
from bitforbit.brain.sweeps import plots, storage, tables
from bitforbit.brain.sweeps.result import Sweep
from bitforbit.core.files import atomic_file, write_bytes
from bitforbit.core.progress import Progress

_MAX_READOUTS = 6


def write(sweep: Sweep, folder: Path, progress: Progress) -> None:
    """Write the derived files, each in one step. Raises OSError."""
    progress("Writing the tables", 0, 0)
    readouts, records = sweep.design.readouts, sweep._by_point
    design = replace(sweep.design, readouts=replace(readouts, names=without_folders(readouts.names)))
    by_axis = {
        key: tables.effects(design, records, axis, sweep.alpha) for axis, key in enumerate(design.axes)
    }
    write_table(folder / storage.TABLE, tables.rates(design, records, sweep.alpha))
    write_table(folder / storage.EFFECTS, pd.concat(by_axis, names=["axis"]).reset_index("axis"))
    with atomic_file(folder / storage.TRIALS) as path, path.open("wb") as file:
        tables.trials(design, records).to_parquet(file, compression="zstd", index=False)
    progress("Drawing the report", 0, 0)
    write_bytes(folder / REPORT, page(sweep).html())


def _page_of(sweep: Sweep, sections: list[report.Section]) -> report.Page:
    design = sweep.design
    return report.Page(
        f"Sweep of {name_of(sweep._provenance)}",
        f"{design.trials:,} x {design.duration_ms:,.10g} ms a point, model {' and '.join(design.models)}, "
        f"seed {design.points[0].request['seed']}",
        {
            "points": design.count,
            "read-outs": len(design.readouts),
            "ignited points": "not tested" if design.ignition == "none" else sweep.n_ignited,
        },
        sections,
    )


def _overview(sweep: Sweep) -> Iterator[report.Block]:
    if sweep.n_ignited:
        yield report.Text(
            f"Trials ignited at {sweep.n_ignited:,} of {sweep.n_points:,} points: activity outlasted the "
            "stimuli, so the rates there say little about them."
        )
    yield report.Facts(
        {
            key: ", ".join(report.label(plots.shown(value), 40) for value in values[:20])
            + f" and {len(values) - 20:,} more" * (len(values) > 20)
            for key, values in sweep.axes.items()
        }
    )


def _rates(sweep: Sweep, rows: pd.DataFrame, most: int) -> report.Table:
    top, headings = rows.head(most), {"rate_hz": "rate (Hz)", "low_hz": "low", "high_hz": "high"}
    texts = {key: top[key].map(plots.shown) for key in sweep.axes}
    top = top.assign(point=top["point"].map(str), **texts)[
        ["point", *sweep.axes, *headings, "ignited", "note"]
    ]
    top = top.drop(
        columns=[name for name in ("ignited", "note") if not top[name].fillna(0).astype(bool).any()]
    )
    some = f": the first {len(top)} of {len(rows):,} points" * (len(top) < len(rows))
    caption = f"{report.label(rows['readout'].iloc[0], 80)}, with {intervals(sweep.alpha)}{some}."
    return report.Table(
        [headings.get(name, name) for name in top], top.astype(object).values.tolist(), caption
    )


def display(sweep: Sweep) -> report.Page:
    """How a sweep shows in a notebook."""
    plot = sweep.plot
    rows = plot._table[plot._leading(None, 1)[0] :: len(sweep.design.readouts)]
    return _page_of(sweep, [report.Section("", [*_overview(sweep), _rates(sweep, rows, 10)])])


def page(sweep: Sweep) -> report.Page:
    plot, names, overview = sweep.plot, sweep.design.readouts.names, [*_overview(sweep)]
    keys = plot._free(plot._held(None), None)
    if len(names) > _MAX_READOUTS:
        leading = [names[place] for place in plot._leading(None, 40)]
        caption = f"The {len(leading)} read-outs that vary most. The leading {_MAX_READOUTS} follow."
        overview.append(report.picture(partial(plot.heatmap, leading), caption, 1.6 + 0.2 * len(leading)))
    sections = [report.Section("Grid", overview)]
    for place in plot._leading(None, _MAX_READOUTS):
        blocks: list[report.Block] = [
            *_pictures(sweep, plot, names[place], keys),
            _rates(sweep, plot._table[place :: len(names)], 30),
        ]
        sections.append(report.Section(f"Read-out {report.label(names[place], 80)}", blocks))
    method = (
        "A trial has the same random numbers at every point. A rate is the mean over the trials and over the "
        "read-out's cells, with its t-interval. That covers the randomness of the input, and not errors of "
        f"the connectome or the model. {storage.TABLE} has the rates, and {storage.EFFECTS} their changes."
    )
    sections.append(report.Section("Method", [report.Text(method)]))
    sections.append(report.Section("Provenance", [provenance_of("sweep", sweep.digest, sweep._provenance)]))
    return _page_of(sweep, sections)


def _pictures(
    sweep: Sweep, plot: plots.SweepPlots, readout: str, keys: list[str]
) -> Iterator[report.Picture]:
    """`keys` are those that vary. Any that would make too many curves stay at their first value."""
    axes, others, at, curves = sweep.axes, [key for key in keys[1:] if key != plots.SIGN_DRAW], {}, 1
    for key in others:
        if curves * len(axes[key]) <= plots.MAX_CURVES:
            curves *= len(axes[key])
        else:
            at[key] = axes[key][0]
    caption = "The mean rate at each point, with its interval."
    yield report.picture(partial(plot.dose_response, readout, at=at), caption, max(3.2, 0.8 + 0.19 * curves))
    if others:
        height_in = 1.8 + 0.22 * min(max(len(axes[others[0]]), 5), 30)
        yield report.picture(partial(plot.heatmap, readout), "The mean rate over two keys.", height_in)
