"""The plots of the softmax study."""

from collections.abc import Iterator, Sequence
from typing import Any

from bitforbit.report import COLOURS, Picture, figure, label, png
from bitforbit.studies.softmax import ratios as leads
from bitforbit.studies.softmax import speed as racing
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.results import COPY, INDUCTOR, NUMPY, OURS, PYTORCH, Race, Study

_COLOURS = dict(zip((OURS, PYTORCH, INDUCTOR, NUMPY), COLOURS, strict=False)) | {COPY: COLOURS[-1]}


def variants(hardware: str, races: Sequence[Race]) -> Picture:
    names = list(dict.fromkeys(lap.contender for race in races for lap in race.laps))
    with figure(height_in=1 + 0.2 * len(names)) as drawn:
        panels = drawn.subplots(1, len(races), sharex=True, sharey=True, squeeze=False)[0]
        for axes, race in zip(panels, races, strict=True):
            for row, name in enumerate(names):
                if lap := leads.fastest([name])(race):
                    persistent = name in VARIANTS and VARIANTS[name].persistent
                    colour = _COLOURS.get(name, COLOURS[4] if persistent else "#999999")
                    axes.plot([min(lap.samples_s) * 1e6, max(lap.samples_s) * 1e6], [row, row], color=colour)
                    axes.plot(leads.median_s(lap) * 1e6, row, "o", color=colour, markersize=4)
            axes.set(xscale="log", title=race.work.batch, xlabel="us a call")
            axes.grid(which="both", linewidth=0.3)
        panels[0].set_yticks(range(len(names)), map(label, names))
        panels[0].set_ylim(len(names) - 0.5, -0.5)
        caption = (
            "The median and the range of the rounds, at the faster tile. Persistent variants are orange."
        )
        return Picture(png(drawn), f"{hardware}. {caption}")


def _line(axes: Any, points: Sequence[tuple[int, float]], **style: Any) -> None:
    if points:
        axes.plot(*zip(*sorted(points), strict=True), marker="o", markersize=3, **style)


def _batches(hardware: str, races: Sequence[Race]) -> Picture:
    operators = list(dict.fromkeys(each.work.operator for each in races))
    with figure() as drawn:
        for axes, operator in zip(
            drawn.subplots(1, len(operators), squeeze=False)[0], operators, strict=True
        ):
            own = [each for each in races if each.work.operator == operator]
            for name, colour in _COLOURS.items():
                points = [
                    (each.work.rows, leads.median_s(lap) * 1e6) for each in own if (lap := each.lap(name))
                ]
                _line(axes, points, color=colour, label=name, linestyle=":" if name == COPY else "-")
            axes.set(title=label(operator), xlabel="Rows", ylabel="us a call", ylim=(0, None))
            axes.set_xticks([each.work.rows for each in own])
        drawn.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
        return Picture(png(drawn), f"{hardware}. The median of the rounds.")


def _sweep(hardware: str, races: Sequence[Race]) -> Picture:
    rivals, ours = leads.fastest([PYTORCH, INDUCTOR]), leads.fastest([OURS])
    found = {race.work: lead.value for race in races if (lead := leads.ratio([race], rivals, ours))}
    with figure() as drawn:
        panels = drawn.subplots(1, len(racing.SWEPT_TYPES), sharey=True)
        for axes, dtype in zip(panels, racing.SWEPT_TYPES, strict=True):
            for rows in sorted({each.rows for each in found}):
                points = [
                    (each.columns, lead)
                    for each, lead in found.items()
                    if (each.dtype, each.rows) == (dtype, rows)
                ]
                _line(axes, points, label=f"Rows: {rows:,}")
            axes.axhline(1, color=COLOURS[-1], linewidth=0.6)
            axes.set(xscale="log", title=dtype, xlabel="Columns")
        panels[0].set(ylabel="The faster rival's time over ours", ylim=(0, None))
        drawn.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        return Picture(png(drawn), f"{hardware}. Above the line, ours is the faster.")


def speeds(study: Study) -> Iterator[Picture]:
    for part, clock in (racing.SPEED, "GPU"), (racing.CPU, "CPU"):
        yield from (_batches(*each) for each in study.races(part, clock).items())
    for hardware, races in study.races(racing.SWEEP, "GPU").items():
        if any(each.lap(OURS) and (each.lap(PYTORCH) or each.lap(INDUCTOR)) for each in races):
            yield _sweep(hardware, races)
