"""`bitforbit fuse bench`"""

from typing import Annotated

import typer

from bitforbit import Error
from bitforbit.cli import console, options
from bitforbit.cli.fuse import show
from bitforbit.cli.options import option


def command(
    words: show.Words = None,
    ids: show.Ids = None,
    device: Annotated[str, option("--device", "NAME", "auto, cpu, cuda or cuda:N.")] = "auto",
    baselines: Annotated[
        list[str] | None,
        option("--rival", "NAME", "eager, nnc, nvfuser, inductor or none. May be repeated; all if left out."),
    ] = None,
    seed: Annotated[int, option("--seed", "N", "The seed of the inputs, and of the order of timing.")] = 0,
    seconds: Annotated[
        float, option("--seconds", "S", "How long to time each implementation on a graph.")
    ] = 0.2,
    threads: options.Threads = None,
    as_json: console.Json = False,
) -> None:
    """Time TorchScript graphs beside eager PyTorch and its fusers, and compare the results.

    A baseline that cannot show a fused kernel is skipped. Baselines get numbers as constants.

    `% of copy` is the time of a copy of as many bytes, over ours. It is low for strided inputs, whose gaps
    are fetched but not counted. `equal bits` means eager's bits, or without PyTorch the reference's.
    `close` means that the difference has a named cause, and is at most four times what nudging eager's values
    by a few ULP does. Anything else is `WRONG`. Exits with 1 only if one of our own results is wrong.
    """
    from bitforbit.cli import blocks
    from bitforbit.studies.fuse.torchscript import report, results, run
    from bitforbit.studies.harness.report import plain

    if not 0 <= seconds <= 600:
        raise Error(f"--seconds is {seconds}. Give 0 to 600.")
    names = [name for name in baselines or results.BASELINES if name.lower() != "none"]
    source, chosen = show.selection(words, ids)
    with console.progress_bar() as progress:
        benchmark = run.benchmark(source, chosen, device, names, seed, threads, seconds, progress)
    if as_json:
        console.print_json(plain(benchmark))
    else:
        blocks.show(report.blocks(benchmark))
    if not benchmark.ok:
        raise typer.Exit(1)
