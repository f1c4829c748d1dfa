"""What the `bitforbit study` commands share: options, saving as they go, printing and the exit status."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from bitforbit.cli import console, options
from bitforbit.cli.options import option

Devices = Annotated[
    str, option("--device", "NAME", "cpu, cuda or cuda:N; auto is the CPU and the first GPU.")
]
Seed = Annotated[int, option("--seed", "N", "Of the inputs and the order of timing.")]


def conduct(
    name: str,
    study: Callable[..., Any],
    reporting: ModuleType,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """`study` takes `progress` and `so_far`. `reporting` has `save`, `summary` and `printed`."""
    from bitforbit.report import Facts, Table
    from bitforbit.studies.harness import report as keeping

    folder = out or options.new_folder(f"study-{name}")
    keeping.FORMAT.free(folder, overwrite)

    def save(found: Any) -> None:
        nonlocal overwrite
        reporting.save(found, folder, overwrite)
        overwrite = True  # What is there now is this run's.

    with console.progress_bar() as progress:
        found = study(progress=progress, so_far=save)

    summary = reporting.summary(found)
    if as_json:
        console.print_json({"path": folder.absolute(), **summary})
    else:
        for block in reporting.printed(found):
            if isinstance(block, Table):
                console.say(f"\n{block.caption}")
                console.table(block.header, block.rows)
            elif isinstance(block, Facts):
                console.facts(block.values)
            else:
                console.say(f"\n{block.text}")
        for failure in summary["failures"]:
            console.say(f"FAILED. {failure}")
    save(found)
    console.warn(f"The report is {folder / keeping.PAGE}")
    if not summary["ok"]:
        raise typer.Exit(1)
