"""What the studies' commands share: printing, saving as they go, and the exit status."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from bitforbit.cli import console, options, saving

if TYPE_CHECKING:
    from bitforbit.studies.harness.report import Report
    from bitforbit.studies.harness.study import Options


def conduct(
    name: str, run: Callable[["Options"], Any], report: Callable[[Any], "Report"],
    device: str, parts: list[str] | None, seed: int, out: Path | None, overwrite: bool, as_json: bool,
) -> None:  # fmt: skip
    """Run a study, saving it as it goes. Then print it, and exit with 1 if a result of ours is wrong."""
    from bitforbit.cli.blocks import show
    from bitforbit.studies.harness.report import FORMAT, PAGE
    from bitforbit.studies.harness.study import Options

    folder = FORMAT.free(out or options.new_folder(f"study-{name}"), overwrite)

    def save(current: "Report") -> None:
        nonlocal folder, overwrite
        folder = saving.save(folder, lambda path: current.save(path, overwrite))
        overwrite = True  # What is there now is this run's.

    with console.progress_bar() as progress:
        final = report(run(Options(device, parts or (), seed, progress, lambda study: save(report(study)))))
    if not as_json:
        show(block for section in final.sections for block in section.blocks)
        for failure in final.summary["failures"]:
            console.say(f"FAILED. {failure}")
    save(final)
    if as_json:
        console.print_json({"path": folder.absolute(), **final.summary})
    console.warn(f"The report is {folder / PAGE}")
    if not final.summary["ok"]:
        raise typer.Exit(1)
