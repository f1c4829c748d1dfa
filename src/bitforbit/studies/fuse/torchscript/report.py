"""The tables of `fuse bench`."""

from collections.abc import Iterator

from bitforbit.report import Block, Facts, Table, Text
from bitforbit.studies.fuse.torchscript.results import Benchmark, Group
from bitforbit.studies.harness.report import table
from bitforbit.studies.harness.study import OURS

_MEASURES = ("graph_s", "Replayed as a CUDA graph"), ("stream_s", "Called from Python")
_AGREEMENTS = {"bits": "equal bits", "close": "close", "differs": "WRONG"}


def totals(benchmark: Benchmark) -> Table:
    caption = f"Totals on {benchmark.device}, over the graphs that each ran. Compile times depend on caches."
    return table(caption, ({
        "": total.name, "graphs": total.groups, "replayed us": total.graph_s and total.graph_s * 1e6,
        "x replayed": total.graph_speedup, "called us": total.stream_s * 1e6,
        "x called": total.stream_speedup, "compile s": total.compile_s or None,
        "equal bits": total.equal_bits,
    } for total in benchmark.totals.values()))  # fmt: skip


def _row(group: Group, names: list[str], measure: str) -> dict[str, object]:
    times_us = {name: 1e6 * seconds for name, run in group.runs.items() if (seconds := getattr(run, measure))}
    ours, agreement = times_us.get(OURS), group.runs[OURS].agreement
    row = {"id": group.id, "ops": group.operations, "MB": group.bytes_moved / 1e6, OURS: ours}
    for name in names[1:]:
        time_us = times_us.get(name)
        row |= {name: time_us, f"x {name}": time_us and ours and time_us / ours}
    share = ours and round(100e6 * group.copy_s / ours)
    result = agreement and _AGREEMENTS[agreement.kind]
    return {**row, "% of copy": share, "our result": result, "graph": group.name}


def _remarks(group: Group, on_gpu: bool) -> Iterator[str]:
    yield from (f"{name} was skipped, as {reason}." for name, reason in group.skipped.items())
    for name, run in group.runs.items():
        if run.remark:
            yield f"{name} {run.remark}."
        if run.graph_s is None and on_gpu:
            yield f"{name} could not be captured as a CUDA graph."
        if run.agreement and run.agreement.kind != "bits":
            verb = "is close to" if run.agreement.kind == "close" else "DIFFERS from"
            yield f"{name} {verb} {run.agreement.against}: {run.agreement.reason}."
    yield from group.notes


def blocks(benchmark: Benchmark) -> Iterator[Block]:
    """The setting, each graph's times, the totals, and each remark once with the graphs that it concerns."""
    groups, names, on_gpu = benchmark.groups, list(benchmark.totals), benchmark.device != "cpu"
    threads = f", {benchmark.threads} threads" if benchmark.threads else ""
    against = {run.agreement.against for group in groups if (run := group.runs[OURS]).agreement}
    yield Facts({
        "Device": f"{benchmark.device} ({benchmark.description}{threads})",
        "PyTorch": benchmark.torch_version or "not used", "Seed": str(benchmark.seed),
        "Checked against": " and ".join(sorted(against)),
        "Bandwidth": f"{benchmark.bandwidth_share:.0%} of a copy of as many bytes",
    })  # fmt: skip
    for measure, how in _MEASURES if on_gpu else _MEASURES[1:]:
        caption = f"{how}, in microseconds. `x` is how many times faster {OURS} is."
        yield table(caption, (_row(group, names, measure) for group in groups))
    yield totals(benchmark)
    ids: dict[str, list[str]] = {}
    for group in groups:
        for remark in _remarks(group, on_gpu):
            ids.setdefault(remark, []).append(str(group.id))
    for remark, which in ids.items():
        graphs = "Every graph" if len(which) == len(groups) > 1 else f"Graph {', '.join(which)}"
        yield Text(f"{graphs}: {remark}")
    yield from (Text(f"Graph {number} cannot run: {reason}") for number, reason in benchmark.refused.items())
