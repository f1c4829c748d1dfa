"""Writes a finished screen's tables, figure and page. All can be written again from its records."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit import report
from bitforbit.brain.experiments.ignition import report as ignition_report
from bitforbit.brain.experiments.ignition.analysis import Ignition
from bitforbit.brain.results import format
from bitforbit.brain.screens import plots, storage, tables
from bitforbit.brain.screens.charts import has_ignited
from bitforbit.brain.screens.design import BUSY_SHARE
from bitforbit.brain.screens.effects import MUTE
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.screens.result import Screen
from bitforbit.core import versions
from bitforbit.core.files import atomic_file, write_bytes
from bitforbit.core.progress import Progress
from bitforbit.report import Block

_MAX_READOUTS = 6
_MAX_ROWS = 15
_MAX_TEXT = 10_000

_HEADINGS = {
    "condition": "condition",
    "candidate": "candidate",
    "type": "type",
    "side": "side",
    "effect_hz": "effect (Hz)",
    "margin": "±",
    "percent": "effect (%)",
    "q": "q",
    "latency_ms": "latency (ms)",
    "ignited": "ignited trials",
    "note": "note",
}
_NULL_HEADINGS = {
    "candidate": "candidate",
    "effect_hz": "effect (Hz)",
    **{"matched_hz": "matched (Hz)", "matched_p": "p", "matched_q": "q"},
    **{"shuffled_hz": "shuffled (Hz)", "shuffled_p": "p", "shuffled_q": "q"},
}


def write(screen: Screen, folder: Path, ignition: tuple[int, Ignition] | None, progress: Progress) -> None:
    """Write the derived files, each in one step. Raises OSError."""
    progress("Writing the tables", 0, 0)
    design, effects, records = screen.design, screen._effects, screen._records
    for column in "readout", "candidate":
        groups = getattr(design, f"{column}s")
        if (names := without_folders(groups.names)) != groups.names:
            design = replace(design, **{f"{column}s": replace(groups, names=names)})
            effects = effects.assign(
                **{column: effects[column].map(dict(zip(groups.names, names, strict=True)))}
            )
    write_table(folder / storage.EFFECTS, effects)
    with atomic_file(folder / storage.CONDITIONS) as path:
        frames = (tables.conditions(design, *chunk) for chunk in records.chunks())
        rows = (row for frame in frames for row in frame.itertuples(index=False))
        report.write_csv(path, list(tables.conditions(design, 0, records.read(0))), rows)
    with atomic_file(folder / storage.TRIALS) as path, path.open("wb") as file:
        schema = pa.Schema.from_pandas(screen.trials(0), preserve_index=False)
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for chunk in records.chunks():
                frame = tables.trials(design, *chunk)
                writer.write_table(pa.Table.from_pandas(frame, schema, preserve_index=False))

    progress("Drawing the report", 0, 0)
    drawn = page(screen, ignition)
    figure = next(block for block in drawn.sections[0].blocks if isinstance(block, report.Picture))
    write_bytes(folder / storage.FIGURE, figure.png)
    write_bytes(folder / format.REPORT, drawn.html())


def write_table(file: Path, table: pd.DataFrame) -> None:
    with atomic_file(file) as path:
        report.write_csv(path, list(table), table.itertuples(index=False, name=None))


def without_folders(names: tuple[str, ...]) -> tuple[str, ...]:
    """Cells from a file are named by its path. Names that then coincide get their number."""
    short = [report.names_only(name) for name in names]
    counts = Counter(short)
    return tuple(name if counts[name] == 1 else f"{name} #{n}" for n, name in enumerate(short, 1))


def leading_readouts(screen: Screen, most: int = _MAX_READOUTS) -> list[pd.DataFrame]:
    """The rows of each read-out that is shown: all of them, or those with the largest effects."""
    effects, count = screen._effects, len(screen.design.readouts)
    largest = plots.largest_effects(screen.design, effects).max(axis=1)
    size, chosen = len(effects) // count, sorted((-largest).argsort(kind="stable")[:most])
    return [effects.iloc[index * size : (index + 1) * size] for index in chosen]


def top_table(rows: pd.DataFrame, count: int, nulls: bool = False) -> tuple[list[str], list[tuple]]:
    """The header and first rows of a level, without its empty columns."""
    top, headings = rows.head(count), _NULL_HEADINGS if nulls else _HEADINGS
    top = top.assign(
        condition=top["condition"].map(str),  # Users type it, so it gets no thousands separator.
        type=top["type"].where(top["type"] != ""),
        side=top["side"].where((top["side"] != "") & (top["type"] != "")),
        percent=100 * top["effect_share"],
        margin=top["high_hz"] - top["effect_hz"],
        ignited=top["ignited"].where((top["ignited"] > 0).any() & top["ignited"].notna()),
        note=top["note"].where(top["note"] != "").replace(MUTE, "mute"),
    )
    cells = top[[name for name in headings if name in top]].dropna(axis=1, how="all")
    plain = cells.astype(object).where(cells.notna(), None)
    return [headings[name] for name in cells], list(plain.itertuples(index=False))


def caveats(screen: Screen) -> Iterator[str]:
    """What a reader must know before believing the table."""
    design, count = screen.design, len(screen.design.candidates)
    if screen.ignited[0] or screen.ignited[1] < design.count:
        yield _ignition_in_words(screen)
    if mute := int(design.all_mute.sum()):
        yield (
            f"{mute:,} of {count:,} candidates are mute, and get no effect: their cells have no known "
            "transmitter or sign, so their spikes reach no cell. To screen them, give them a sign in [edits]."
        )
    if partly := int((design.mute_cells > 0).sum()) - mute:
        yield f"{partly:,} of {count:,} candidates have some mute cells. Only their other cells act."
    if design.request.trials == 1:
        yield "One trial gives no interval and no test. Add trials = 30 to the experiment."
    elif untested := int(screen._effects["p"].isna().sum() - screen._effects["effect_hz"].isna().sum()):
        yield f"{untested:,} effects have no interval and no test, because their trials are identical."


def name_of(provenance: Provenance) -> str:
    is_synthetic = provenance.source.format == "synthetic"
    return "a synthetic brain" if is_synthetic else report.label(provenance.name, 80)


def _page_of(screen: Screen, sections: list[report.Section]) -> report.Page:
    design, request = screen.design, screen.design.request
    action = "Silencing" if design.action == "silence" else "Activation"
    return report.Page(
        f"{action} screen of {name_of(screen._provenance)}",
        f"{request.trials:,} x {request.duration_ms:,.10g} ms a condition, model {request.model}, "
        f"seed {request.seed}",
        {
            "candidates": len(design.candidates),
            "read-outs": len(design.readouts),
            "conditions": design.count,
            f"significant effects (q ≤ {screen.alpha:g})": int(screen._effects["significant"].sum()),
            "ignited conditions": screen.ignited[0] if screen.ignited[1] else "not tested",
        },
        sections,
    )


def display(screen: Screen) -> report.Page:
    """How a screen shows in a notebook."""
    best = plots.strongest_level(leading_readouts(screen, 1)[0])
    name, level = report.label(best["readout"].iloc[0], 80), plots.level_of(screen.design, best)
    table = report.Table(*top_table(best, 8), f"The largest effects on {name}; {level}.")
    return _page_of(screen, [report.Section("", [*map(report.Text, caveats(screen)), table])])


def page(screen: Screen, ignition: tuple[int, Ignition] | None) -> report.Page:
    design, plot = screen.design, screen.plot
    sections = [
        report.Section(
            f"Read-out {report.label(rows['readout'].iloc[0], 80)}", [*_readout(screen, plot, rows)]
        )
        for rows in leading_readouts(screen)
    ]
    if len(design.readouts) > _MAX_READOUTS:
        caption = (
            "Every candidate's effect on every read-out, clustered by likeness"
            + ", at the level with the largest effect" * (design.n_levels > 1)
            + f". The {_MAX_READOUTS} read-outs with the largest effects follow."
        )
        height_in = min(4 + 0.14 * len(design.candidates), 10)
        sections.insert(0, report.Section("Atlas", [report.picture(plot.atlas, caption, height_in)]))
    sections[0] = replace(sections[0], blocks=[*map(report.Text, caveats(screen)), *sections[0].blocks])
    sections += [
        report.Section("Ignition", [*_ignition(screen, ignition)]),
        report.Section("Method", [*_method(screen)]),
        report.Section("Provenance", [provenance_of("screen", screen.digest, screen._provenance)]),
    ]
    return _page_of(screen, sections)


def _readout(screen: Screen, plot: plots.ScreenPlots, rows: pd.DataFrame) -> Iterator[Block]:
    design, best, name = screen.design, plots.strongest_level(rows), rows["readout"].iloc[0]
    if not rows["rate_hz"].any() and not rows["control_hz"].any():
        yield report.Text("This read-out fired neither in a control nor with any candidate.")
    height_in = max(1.1 + 0.19 * min(len(best), 20), 2.4)
    with report.figure(9, height_in) as figure:
        left, right = figure.subplots(1, 2, width_ratios=[2, 1])
        plot.effects(name, ax=left)
        plot.ranks(name, ax=right)
        caption = (
            "Thick lines are confidence intervals, and thin ones hold for all tests at once. "
            f"Grey effects have q above {screen.alpha:g}, or no test."
        ) + " In pink ones the condition or its control ignited." * bool(has_ignited(best).any())
        picture = report.Picture(report.png(figure), caption)
    yield picture
    level = f", at the level with the largest: {plots.level_of(design, best)}" if design.levels[1:] else ""
    yield report.Table(*top_table(best, _MAX_ROWS), f"The largest effects{level}. {storage.EFFECTS} has all.")
    if design.matched or design.shuffles:
        caption = "The nulls' mean effects, and how often theirs was as large as the candidate's."
        yield report.Table(*top_table(best, _MAX_ROWS, nulls=True), caption)
    if design.levels[1:]:
        yield report.picture(
            partial(plot.dose_response, name), "The leading candidates, and the control.", 3.2
        )
    if design.gains[1:] and design.rates_hz[1:]:
        yield report.picture(
            partial(plot.heatmap, name, top=20), "The leading candidates at every level.", height_in + 1
        )
    if design.latencies and best["latency_ms"].notna().any():
        caption = "The read-out's first spike after the onset. Shifts pair the trials in which both fired."
        yield report.picture(partial(plot.latencies, name), caption, height_in)


def _ignition_in_words(screen: Screen) -> str:
    (count, tested, first), design = screen.ignited, screen.design
    if design.ignition == "none":
        return "No condition was tested for ignition."
    untested = (
        f" An earlier release began this screen, and tests only conditions in which over one cell in "
        f"{BUSY_SHARE} fired. To test all {design.count:,}, run it again with --overwrite."
    ) * (tested < design.count)
    if not count:
        return f"{tested:,} of {design.count:,} conditions were tested, and none ignited.{untested}"
    return (
        f"Activity outlasted the stimuli in {count:,} of the {tested:,} conditions that were tested. Their "
        "rates mostly show that self-sustained state, so no effect counts as significant if its condition or "
        f"its control ignited.{untested} To find a gain that avoids it, run: bitforbit brain ignition FOLDER "
        f"--condition {first}"
    )


def _ignition(screen: Screen, ignition: tuple[int, Ignition] | None) -> Iterator[Block]:
    yield report.Text(_ignition_in_words(screen))
    if ignition:
        number, analysis = ignition
        yield report.Text(f"Condition {number}: {screen.design.describe(screen.design.condition(number))}.")
        yield from ignition_report.blocks(analysis)


def _method(screen: Screen) -> Iterator[Block]:
    design = screen.design
    yield report.Text(
        "Each trial of a condition has the random input of the same trial of its control. An effect is the "
        "mean of those paired differences, in Hz for each cell of the read-out, with a paired t-test and its "
        "interval. q is the Benjamini-Hochberg correction, and the joint intervals are Bonferroni's, over "
        f"all {screen._effects['p'].count():,} tests. They cover the randomness of the input, and not errors "
        "of the connectome or the model. To see a condition's spikes, run: "
        "bitforbit brain condition FOLDER NUMBER"
    )
    stop = "the end" if design.stop_ms is None else f"{design.stop_ms:.10g} ms"
    facts = {
        "action": f"{design.action}, from {design.start_ms:.10g} ms to {stop}"
        + (f", in pulses of {design.pulse_ms:g} ms every {design.period_ms:g} ms" if design.pulse_ms else ""),
        "current (mV)": design.mv,
        "gains": ", ".join(f"{gain:g}" for gain in design.gains),
        "rates (Hz)": ", ".join(f"{hz:g}" for hz in design.rates_hz),
        "matched draws a candidate": design.matched,
        "shuffles": design.shuffles,
        "stimuli": "\n".join(map(repr, design.request.stimuli[:_MAX_ROWS])),
        "edits": "\n".join(map(str, screen._provenance.changes)),
        "parameters": ", ".join(
            f"{name} {value}" for name, value in design.request.described_parameters.items()
        ),
    }
    yield report.Facts({name: value for name, value in facts.items() if value})


def provenance_of(kind: str, digest: str, provenance: Provenance) -> report.Facts:
    facts = {
        f"digest of the {kind}": digest,
        "connectome": f"{provenance.source.file_name or provenance.name} ({provenance.source.format})",
        "transmitters": provenance.source.transmitters,
        "digest of the wiring": provenance.digest,
        "notes": "\n".join(provenance.notes),
        "versions": versions.in_words(versions.installed()),
        "experiment": report.names_only(provenance.text or "")[:_MAX_TEXT],
    }
    return report.Facts({name: value for name, value in facts.items() if value})
