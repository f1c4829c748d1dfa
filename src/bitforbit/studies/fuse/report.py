"""The tables and the plot of the fuser's study."""

from collections.abc import Iterator

from bitforbit.report import COLOURS, Block, Picture, figure, png
from bitforbit.studies.fuse.npbench import results as npbench
from bitforbit.studies.fuse.results import FuseStudy
from bitforbit.studies.fuse.torchscript.report import totals
from bitforbit.studies.harness.report import Report, megabytes, plain, report_on, table, text
from bitforbit.studies.harness.study import device_kind, label


def _blocks(study: FuseStudy) -> Iterator[Block]:
    yield table("One warm call, and its result beside NumPy's", ({
        "Workload": row.workload, "Implementation": label(row.implementation, row.device),
        "ms": row.wall_s * 1e3, "Rounds": len(row.samples_s), "Its time over ours (99%)": text(row.speedup),
        "Extra MB": megabytes(row.extra_bytes), "NumPy's bits": row.same_bits,
        "Within our bound": row.agrees, "Max error": row.max_error or None,
    } for row in study.timings))  # fmt: skip
    yield table("What the fuser made", ({
        "Workload": row.workload, "On": device_kind(row.device), "Kernels": row.kernels,
        "MB moved": megabytes(row.bytes_moved), "MB of temporaries": megabytes(row.temporary_bytes),
    } for row in study.layouts))  # fmt: skip
    yield from map(totals, study.groups)
    yield from npbench.blocks(study.npbench_runs)
    yield table("Compiling, from an empty cache", ({
        "Program": row.program, "Count": row.count, "On": device_kind(row.device), "Seconds": row.seconds,
        "Each": row.seconds / row.count, "Distinct kernels": row.kernels, "Their operations": row.operations,
    } for row in study.compilations))  # fmt: skip

    if compared := [(row, row.speedup) for row in study.timings if row.speedup]:
        names = list(dict.fromkeys(row.implementation for row, _ in compared))
        with figure(height_in=0.8 + 0.2 * len(compared)) as drawn:
            axes = drawn.subplots()
            for y, (row, ratio) in enumerate(compared):
                colour = COLOURS[names.index(row.implementation)]
                axes.plot([ratio.low, ratio.value, ratio.high], [y] * 3, "o-", color=colour, markevery=[1])
            axes.axvline(1, color=COLOURS[-1], linewidth=0.6)
            ticks = [f"{row.workload}: {label(row.implementation, row.device)}" for row, _ in compared]
            axes.set_yticks(range(len(ticks)), ticks)
            axes.set(xscale="log", xlabel="The baseline's time over ours", ylim=(len(ticks) - 0.5, -0.5))
            picture = Picture(png(drawn), "Our speed-up over each baseline, with its 99% interval.")
        yield picture


def report(study: FuseStudy) -> Report:
    records = {"laps": study.timings, "layouts": study.layouts, "compilations": study.compilations}
    return report_on(
        study,
        "synthetic",
        _blocks(study),
        plain(records | {"groups": study.groups, "npbench": study.npbench_runs}),
    )
