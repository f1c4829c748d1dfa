"""The plots of the softmax study."""

from collections.abc import Iterable, Sequence
from typing import Any

from bitforbit.report import COLOURS, Picture, figure, label, png
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.ratios import LIBRARIES, fastest, ratio
from bitforbit.studies.softmax.results import COPY, INDUCTOR, NUMPY, PYTORCH, Benchmark

_COLOURS = dict(zip((OURS, PYTORCH, INDUCTOR, NUMPY), COLOURS, strict=False)) | {COPY: COLOURS[-1]}


def variants(hardware: str, benchmarks: Sequence[Benchmark]) -> Picture:
    names = list(dict.fromkeys(timing.implementation for b in benchmarks for timing in b.timings))
    with figure(height_in=1 + 0.2 * len(names)) as drawn:
        panels = drawn.subplots(1, len(benchmarks), sharex=True, sharey=True, squeeze=False)[0]
        for axes, benchmark in zip(panels, benchmarks, strict=True):
            for y, name in enumerate(names):
                if timing := fastest(name)(benchmark):
                    persistent = name in VARIANTS and VARIANTS[name].persistent
                    colour = _COLOURS.get(name, COLOURS[4] if persistent else "#999999")
                    us = [1e6 * s for s in (min(timing.samples_s), timing.wall_s, max(timing.samples_s))]
                    axes.plot(us, [y] * 3, "o-", color=colour, markersize=4, markevery=[1])
            axes.set(xscale="log", title=benchmark.workload.batch, xlabel="us a call")
            axes.grid(which="both", linewidth=0.3)
        panels[0].set_yticks(range(len(names)), map(label, names))
        panels[0].set_ylim(len(names) - 0.5, -0.5)
        caption = "The rounds' median and range, at the faster tile. Persistent variants are orange."
        return Picture(png(drawn), f"{hardware}. {caption}")


def _line(axes: Any, points: Iterable[tuple[int, float]], **style: Any) -> None:
    if ordered := sorted(points):
        axes.plot(*zip(*ordered, strict=True), marker="o", markersize=3, **style)


def batches(hardware: str, benchmarks: Sequence[Benchmark]) -> Picture:
    """Times against the number of rows, for one operator."""
    with figure() as drawn:
        axes = drawn.subplots()
        for name, colour in _COLOURS.items():
            points = ((b.workload.rows, timing.wall_s * 1e6) for b in benchmarks if (timing := b.of(name)))
            _line(axes, points, color=colour, label=name, linestyle=":" if name == COPY else "-")
        axes.set(title=label(benchmarks[0].workload.operator), xlabel="Rows", ylabel="us", ylim=(0, None))
        axes.set_xticks([b.workload.rows for b in benchmarks])
        drawn.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
        return Picture(png(drawn), f"{hardware}. The median of the rounds.")


def sweep(hardware: str, benchmarks: Sequence[Benchmark]) -> Iterable[Picture]:
    speedups = {b.workload: r.value for b in benchmarks if (r := ratio([b], LIBRARIES, fastest(OURS)))}
    if not (dtypes := list(dict.fromkeys(workload.dtype for workload in speedups))):
        return []
    with figure() as drawn:
        panels = drawn.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
        for axes, dtype in zip(panels, dtypes, strict=True):
            for rows in sorted({workload.rows for workload in speedups}):
                points = ((w.columns, x) for w, x in speedups.items() if (w.dtype, w.rows) == (dtype, rows))
                _line(axes, points, label=f"Rows: {rows:,}")
            axes.axhline(1, color=COLOURS[-1], linewidth=0.6)
            axes.set(xscale="log", title=label(dtype), xlabel="Columns")
        panels[0].set(ylabel="The faster baseline's time over ours", ylim=(0, None))
        drawn.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
        return [Picture(png(drawn), f"{hardware}. Above the line, ours is the faster.")]
