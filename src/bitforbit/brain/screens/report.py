"""Writes a finished screen's tables, figure and page. All can be written again from its records."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bitforbit import report
from bitforbit.brain.experiments.ignition import report as ignition_report
from bitforbit.brain.experiments.ignition.analysis import Ignition
from bitforbit.brain.results import format
from bitforbit.brain.screens import plots, storage, tables
from bitforbit.brain.screens.design import BUSY_SHARE
from bitforbit.brain.screens.effects import MUTE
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
    "effect_hz": "effect (Hz)",
    "margin": "±",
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
        if (names := _without_folders(groups.names)) != groups.names:
            design = replace(design, **{f"{column}s": replace(groups, names=names)})
            effects = effects.assign(
                **{column: effects[column].map(dict(zip(groups.names, names, strict=True)))}
            )
    with atomic_file(folder / storage.EFFECTS) as path:
        report.write_csv(path, list(effects), effects.itertuples(index=False, name=None))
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


def _without_folders(names: tuple[str, ...]) -> tuple[str, ...]:
    """Cells from a file are named by its path. Names that then coincide get their number."""
    short = [report.names_only(name) for name in names]
    counts = Counter(short)
    return tuple(name if counts[name] == 1 else f"{name} #{n}" for n, name in enumerate(short, 1))


def leading_readouts(screen: Screen) -> list[pd.DataFrame]:
    """The rows of each read-out that is shown: all of them, or those with the largest effects."""
    effects, count = screen._effects, len(screen.design.readouts)
    largest = effects["effect_hz"].abs().fillna(0).to_numpy().reshape(count, -1).max(axis=1)
    size, chosen = len(effects) // count, sorted((-largest).argsort(kind="stable")[:_MAX_READOUTS])
    return [effects.iloc[index * size : (index + 1) * size] for index in chosen]


def top_table(rows: pd.DataFrame, count: int, nulls: bool = False) -> tuple[list[str], list[tuple]]:
    """The header and first rows of a level, without its empty columns."""
    top, headings = rows.head(count), _NULL_HEADINGS if nulls else _HEADINGS
    top = top.assign(
        condition=top["condition"].map(str),  # Users type it, so it gets no thousands separator.
        type=top["type"].where(top["type"] != ""),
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


def page(screen: Screen, ignition: tuple[int, Ignition] | None) -> report.Page:
    design, provenance, request = screen.design, screen._provenance, screen.design.request
    sections = [
        report.Section(f"Read-out {plots.readout_name(rows, 80)}", [*_readout(screen, rows)])
        for rows in leading_readouts(screen)
    ]
    sections[0] = replace(sections[0], blocks=[*map(report.Text, caveats(screen)), *sections[0].blocks])
    sections += [
        report.Section("Ignition", [*_ignition(screen, ignition)]),
        report.Section("Method", [*_method(screen)]),
        report.Section("Provenance", [*_provenance(screen)]),
    ]
    where = (
        "a synthetic brain" if provenance.source.format == "synthetic" else report.label(provenance.name, 80)
    )
    return report.Page(
        f"{'Silencing' if design.action == 'silence' else 'Activation'} screen of {where}",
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


def _readout(screen: Screen, rows: pd.DataFrame) -> Iterator[Block]:
    design, best = screen.design, plots.strongest_level(rows)
    if not rows["rate_hz"].any() and not rows["control_hz"].any():
        yield report.Text("This read-out fired neither in a control nor with any candidate.")
    yield plots.ranked(design, best, screen.alpha)
    level = f", at the level with the largest: {plots.level_of(design, best)}" if design.levels[1:] else ""
    yield report.Table(*top_table(best, _MAX_ROWS), f"The largest effects{level}. {storage.EFFECTS} has all.")
    if design.matched or design.shuffles:
        caption = "The nulls' mean effects, and how often theirs was as large as the candidate's."
        yield report.Table(*top_table(best, _MAX_ROWS, nulls=True), caption)
    yield from plots.over_the_grid(design, rows, best)
    if design.latencies:
        yield from plots.latencies(design, best, screen.alpha)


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
    if len(design.readouts) > _MAX_READOUTS:
        yield report.Text(f"This page shows the {_MAX_READOUTS} read-outs with the largest effects.")
    stop = "the end" if design.stop_ms is None else f"{design.stop_ms:.10g} ms"
    facts = {
        "action": f"{design.action}, from {design.start_ms:.10g} ms to {stop}",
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


def _provenance(screen: Screen) -> Iterator[Block]:
    provenance = screen._provenance
    facts = {
        "digest of the screen": screen.digest,
        "connectome": f"{provenance.source.file_name or provenance.name} ({provenance.source.format})",
        "transmitters": provenance.source.transmitters,
        "digest of the wiring": provenance.digest,
        "notes": "\n".join(provenance.notes),
        "versions": versions.in_words(versions.installed()),
        "experiment": report.names_only(provenance.text or "")[:_MAX_TEXT],
    }
    yield report.Facts({name: value for name, value in facts.items() if value})
