"""`bitforbit fuse bench`"""

from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit import Error
from bitforbit.cli import console, options
from bitforbit.cli.fuse import show
from bitforbit.cli.options import option

if TYPE_CHECKING:
    from bitforbit.studies.fuse.torchscript.results import Benchmark

_AGREEMENTS = {"bits": "equal bits", "close": "close", "differs": "WRONG"}


def command(
    words: show.Words = None,
    ids: show.Ids = None,
    device: Annotated[str, option("--device", "NAME", "auto, cpu, cuda or cuda:N.")] = "auto",
    rivals: Annotated[
        list[str] | None,
        option("--rival", "NAME", "eager, nnc, nvfuser, inductor or none. May be repeated; all if left out."),
    ] = None,
    seed: Annotated[int, option("--seed", "N", "Of the inputs.")] = 0,
    seconds: Annotated[
        float, option("--seconds", "S", "How long to time each contender on each graph.")
    ] = 0.2,
    threads: options.Threads = None,
    as_json: console.Json = False,
) -> None:
    """Time TorchScript graphs beside eager PyTorch and its fusers, and compare the results.

    Exits with 1 only if one of our own results is wrong, never for a rival's.
    """
    from bitforbit.studies.fuse.torchscript import results as groups_results
    from bitforbit.studies.fuse.torchscript import run as groups

    if not 0 <= seconds <= 600:
        raise Error(f"--seconds is {seconds}. Give 0 to 600.")
    names = [name for name in rivals or groups_results.RIVALS if name.lower() != "none"]
    source, chosen = show.selection(words, ids)
    with console.progress_bar() as progress:
        found = groups.benchmark(
            source,
            chosen,
            device=device,
            rivals=names,
            seed=seed,
            threads=threads,
            seconds=seconds,
            progress=progress,
        )
    if as_json:
        console.print_json(found.summary())
    else:
        _show(found)
    if not found.ok:
        raise typer.Exit(1)


def _show(found: "Benchmark") -> None:
    ours, *_ = found.totals
    threads = f", {found.threads} threads" if found.threads else ""
    against = {run.agreement.against for group in found.groups if (run := group.runs[ours]).agreement}
    console.facts(
        {
            "Device": f"{found.device} ({found.description}{threads})",
            "PyTorch": found.torch_version or "not used",
            "Seed": str(found.seed),
            "Checked against": " and ".join(sorted(against)),
            "Bandwidth": f"{found.bandwidth_share:.0%} of a copy of as many bytes",
        }
    )
    if found.device != "cpu":
        _times(found, "graph_s", "Replayed as a CUDA graph")
    _times(found, "stream_s", "Called from Python")
    _totals(found)
    console.say()
    for remark, ids in _remarks(found).items():
        which = "Every graph" if len(ids) == len(found.groups) > 1 else f"Graph {', '.join(map(str, ids))}"
        console.say(f"{which}: {remark}")


def _times(found: "Benchmark", measure: str, caption: str) -> None:
    ours, *rivals = found.totals
    console.say(f"\n{caption}, in microseconds. `x` is how many times faster {ours} is.")
    rows = []
    for group in found.groups:
        times = {name: time * 1e6 for name, run in group.runs.items() if (time := getattr(run, measure))}
        mine, agreement = times.get(ours), group.runs[ours].agreement
        row = [group.id, group.operations, group.bytes_moved / 1e6, mine]
        for time in map(times.get, rivals):
            row += [time, time / mine if time and mine else None]
        share = mine and round(100e6 * group.copy_s / mine)
        rows.append([*row, share, agreement and _AGREEMENTS[agreement.kind], group.name])
    columns = [word for name in rivals for word in (name, "x")]
    console.table(["id", "ops", "MB", ours, *columns, "% of copy", "our result", "graph"], rows)


def _totals(found: "Benchmark") -> None:
    console.say("\nTotals, over the graphs that each ran. Compile times depend on what was cached.")
    replayed, rows = found.device != "cpu", []
    for total in found.totals.values():
        replay = [total.graph_s and total.graph_s * 1e6, total.graph_speedup] * replayed
        rest = [total.stream_s * 1e6, total.stream_speedup, total.compile_s or None, total.equal_bits]
        rows.append([total.name, total.groups, *replay, *rest])
    console.table(
        ["", "graphs", *["replayed us", "x"] * replayed, "called us", "x", "compile s", "equal bits"], rows
    )


def _remarks(found: "Benchmark") -> dict[str, list[int]]:
    """Each once, with the graphs that it is true of."""
    remarks: dict[str, list[int]] = {}
    for group in found.groups:
        said = [f"{name} was skipped, as {reason}." for name, reason in group.skipped.items()]
        for name, run in group.runs.items():
            if run.remark:
                said.append(f"{name} {run.remark}.")
            if run.graph_s is None and found.device != "cpu":
                said.append(f"{name} could not be captured as a CUDA graph.")
            if run.agreement and run.agreement.kind != "bits":
                verb = "is close to" if run.agreement.kind == "close" else "DIFFERS from"
                said.append(f"{name} {verb} {run.agreement.against}: {run.agreement.reason}.")
        for remark in *said, *group.notes:
            remarks.setdefault(remark, []).append(group.id)
    return remarks
