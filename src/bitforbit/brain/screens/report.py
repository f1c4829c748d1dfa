"""Writes a finished screen's tables, figure and page. All can be written again from its records."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit import report
from bitforbit.brain.experiments.ignition import report as ignition_report
from bitforbit.brain.experiments.ignition.analysis import Ignition
from bitforbit.brain.experiments.ignition.detect import SUSPECT_SHARE
from bitforbit.brain.results import format
from bitforbit.brain.screens import plots, storage, tables
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.result import Screen
from bitforbit.core import versions
from bitforbit.core.files import atomic_file, unwritable
from bitforbit.core.progress import Progress
from bitforbit.report import Block

_MAX_READOUTS = 6
_MAX_ROWS = 15
_MAX_TEXT = 10_000

_HEADINGS = {
    "condition": "condition",
    "candidate": "candidate",
    "type": "type",
    "effect_hz": "effect (Hz)",
    "margin": "±",
    "q": "q",
    "latency_ms": "latency (ms)",
    "ignited": "ignited",
}
_NULL_HEADINGS = {
    "candidate": "candidate",
    "effect_hz": "effect (Hz)",
    **{"matched_hz": "matched (Hz)", "matched_p": "p", "matched_q": "q"},
    **{"shuffled_hz": "shuffled (Hz)", "shuffled_p": "p", "shuffled_q": "q"},
}


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    try:
        with atomic_file(path) as partial:
            yield partial
    except OSError as error:
        remedy = "The screen's conditions are kept: make room or close the file, and run it again."
        raise unwritable(path, error, remedy) from error


def write(
    screen: Screen, records: Records, folder: Path, ignition: tuple[int, Ignition] | None, progress: Progress
) -> None:
    progress("Writing the tables", 0, 0)
    effects = screen.effects
    with _replacing(folder / storage.EFFECTS) as path:
        report.write_csv(path, list(effects), effects.itertuples(index=False))
    with _replacing(folder / storage.CONDITIONS) as path:
        rows = (row for frame in screen.iter_conditions() for row in frame.itertuples(index=False))
        report.write_csv(path, list(tables.conditions(screen.design, 0, records.read(0))), rows)
    with _replacing(folder / storage.TRIALS) as path, path.open("wb") as file:
        schema = pa.Schema.from_pandas(screen.trials(0), preserve_index=False)
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for chunk in records.chunks():
                frame = tables.trials(screen.design, *chunk)
                writer.write_table(pa.Table.from_pandas(frame, schema, preserve_index=False))

    progress("Drawing the report", 0, 0)
    drawn = page(screen, ignition)
    figure = next(each for each in drawn.sections[0].blocks if isinstance(each, report.Picture))
    for name, data in (storage.FIGURE, figure.png), (format.REPORT, drawn.html()):
        with _replacing(folder / name) as path:
            path.write_bytes(data)


def leading(screen: Screen) -> list[pd.DataFrame]:
    """The rows of each read-out that is shown: all, or those with the largest effects."""
    effects, count = screen.effects, len(screen.design.readouts)
    largest = effects["effect_hz"].abs().to_numpy().reshape(count, -1).max(axis=1)
    size = len(effects) // count
    return [
        effects.iloc[i * size : (i + 1) * size]
        for i in sorted((-largest).argsort(kind="stable")[:_MAX_READOUTS])
    ]


def shown(rows: pd.DataFrame, most: int, nulls: bool = False) -> tuple[list[str], list[tuple]]:
    """The header and first rows of a level, without the columns that say nothing."""
    top, headings = rows.head(most), _NULL_HEADINGS if nulls else _HEADINGS
    top = top.assign(
        condition=top["condition"].map(str),  # It gets typed, so it has no thousands separator.
        type=top["type"].where(top["type"] != ""),
        margin=top["high_hz"] - top["effect_hz"],
        ignited=top["ignited"].where((top["ignited"] > 0).any() & top["ignited"].notna()),
    )
    cells = top[[name for name in headings if name in top]].dropna(axis=1, how="all")
    plain = cells.astype(object).where(cells.notna(), None)
    return [headings[name] for name in cells], list(plain.itertuples(index=False))


def page(screen: Screen, ignition: tuple[int, Ignition] | None) -> report.Page:
    design, origin, request = screen.design, screen.origin, screen.design.request
    sections = [
        report.Section(f"Read-out {report.label(rows['readout'].iloc[0], 80)}", [*_readout(screen, rows)])
        for rows in leading(screen)
    ]
    sections += [
        report.Section("Ignition", [*_ignition(screen, ignition)]),
        report.Section("Method", [*_method(screen)]),
        report.Section("Origin", [*_origin(screen)]),
    ]
    where = "a synthetic brain" if origin.source.format == "synthetic" else report.label(origin.name, 80)
    return report.Page(
        f"{'Silencing' if design.action == 'silence' else 'Activation'} screen of {where}",
        f"{request.trials:,} x {request.duration_ms:,.10g} ms a condition, model {request.model}, "
        f"seed {request.seed}",
        {
            "candidates": len(design.candidates),
            "read-outs": len(design.readouts),
            "conditions": design.count,
            f"effects with q ≤ {screen.alpha:g}": int(screen.effects["significant"].sum()),
            "ignited conditions": screen.ignited[0] if screen.ignited[1] else "not tested",
        },
        sections,
    )


def _readout(screen: Screen, rows: pd.DataFrame) -> Iterator[Block]:
    design, best = screen.design, plots.strongest_level(rows)
    if not rows["rate_hz"].any() and not rows["control_hz"].any():
        yield report.Text("This read-out fired neither in a control nor with any candidate.")
    yield plots.ranked(design, best, screen.alpha)
    level = f", at the level with the largest: {plots.level_of(design, best)}" if design.levels[1:] else ""
    yield report.Table(*shown(best, _MAX_ROWS), f"The largest effects{level}. {storage.EFFECTS} has all.")
    if design.matched or design.shuffles:
        caption = "The nulls' mean effects, and how often theirs was as large as the candidate's."
        yield report.Table(*shown(best, _MAX_ROWS, nulls=True), caption)
    yield from plots.over_the_grid(design, rows, best)
    if design.latencies:
        yield from plots.latencies(design, best, screen.alpha)


def ignition_in_words(screen: Screen) -> str:
    (count, tested, first), design = screen.ignited, screen.design
    if design.ignition == "none":
        return "No condition was tested for ignition."
    if not tested:
        return f"In no trial did more than one cell in {SUSPECT_SHARE} fire, so none was tested for ignition."
    others = (
        "" if tested == design.count else f" In the untested ones at most one cell in {SUSPECT_SHARE} fired."
    )
    if not count:
        return f"Activity ended with the stimuli in all {tested:,} conditions that were tested.{others}"
    return (
        f"Activity outlasted the stimuli in {count:,} of the {tested:,} conditions that were tested, whose "
        f"rates mostly show that state.{others} To find a gain that avoids it, run: bitforbit brain ignition "
        f"FOLDER --condition {first}"
    )


def _ignition(screen: Screen, ignition: tuple[int, Ignition] | None) -> Iterator[Block]:
    yield report.Text(ignition_in_words(screen))
    if ignition:
        number, found = ignition
        yield report.Text(f"Condition {number}: {screen.design.describe(screen.design.condition(number))}.")
        yield from ignition_report.blocks(found)


def _method(screen: Screen) -> Iterator[Block]:
    design = screen.design
    yield report.Text(
        "Each trial of a condition has the random input of the same trial of its control. An effect is the "
        "mean of those paired differences, in Hz for each cell of the read-out, with Student's interval and "
        "test. q is Benjamini and Hochberg's, and the joint intervals are Bonferroni's, over all "
        f"{len(screen.effects):,} tests. They cover the randomness of the input, and not errors of the "
        "connectome or the model. To see a condition's spikes, run: "
        "bitforbit brain condition FOLDER NUMBER"
    )
    if len(design.readouts) > _MAX_READOUTS:
        yield report.Text(f"This page shows the {_MAX_READOUTS} read-outs with the largest effects.")
    stop = "the end" if design.stop_ms is None else f"{design.stop_ms:.10g} ms"
    facts = {
        "action": f"{design.action}, from {design.start_ms:.10g} ms to {stop}",
        "gains": ", ".join(f"{each:g}" for each in design.gains),
        "rates (Hz)": ", ".join(f"{each:g}" for each in design.rates_hz),
        "matched draws a candidate": design.matched,
        "shuffles": design.shuffles,
        "stimuli": "\n".join(map(repr, design.request.stimuli[:_MAX_ROWS])),
        "edits": "\n".join(map(str, screen.origin.changes)),
        "parameters": ", ".join(
            f"{name} {each:.12g}" for name, each in asdict(design.request.parameters).items()
        ),
    }
    yield report.Facts({name: value for name, value in facts.items() if value})


def _origin(screen: Screen) -> Iterator[Block]:
    origin = screen.origin
    facts = {
        "digest of the screen": screen.digest,
        "connectome": f"{origin.source.path or origin.name} ({origin.source.format})",
        "digest of the wiring": origin.digest,
        "notes": "\n".join(origin.notes),
        "versions": versions.in_words(versions.installed()),
        "experiment": (origin.text or "")[:_MAX_TEXT],
    }
    yield report.Facts({name: value for name, value in facts.items() if value})
