"""The `bitforbit` program: its commands, and the exit status for each way that one can end."""

import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from bitforbit import Error, __version__
from bitforbit.cli import audit, compare, console, demo, doctor, verify
from bitforbit.cli.brain import (
    bench,
    condition,
    experiment,
    fetch,
    ignition,
    import_,
    info,
    replay,
    run,
    screen,
    visual,
)
from bitforbit.cli.fuse import bench as fuse_bench
from bitforbit.cli.fuse import show
from bitforbit.cli.rig import calibrate
from bitforbit.cli.rig import info as rig_info
from bitforbit.cli.study import brain as study_brain
from bitforbit.cli.study import fuse as study_fuse
from bitforbit.cli.study import rig as study_rig
from bitforbit.cli.study import softmax

BAD_INPUT = 2
BUG = 70  # Python would exit with 1, which scripts read as a failed check.
INTERRUPTED = 130
PIPE_CLOSED = 141


def _print_version(wanted: bool) -> None:
    if wanted:
        console.say(f"bitforbit {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """GPU speed with the same bits as your laptop.

    Commands exit with 0, with 1 when a check failed, or with 2 on bad input.
    """


brain = typer.Typer(help="Simulate a whole nervous system, spike for spike.", rich_markup_mode=None)
brain.command("fetch")(fetch.command)
brain.command("import")(import_.command)
brain.command("info")(info.command)
brain.command("run")(run.command)
brain.command("replay")(replay.command)
brain.command("experiment")(experiment.command)
brain.command("screen")(screen.command)
brain.command("condition")(condition.command)
brain.command("ignition")(ignition.command)
brain.command("visual")(visual.command)
brain.command("bench")(bench.command)

fuse = typer.Typer(help="Run TorchScript graphs as fused kernels.", rich_markup_mode=None)
fuse.command("bench")(fuse_bench.command)
fuse.command("show")(show.command)

rig = typer.Typer(help="Find the mount and the clock offset between two LiDARs.", rich_markup_mode=None)
rig.command("calibrate")(calibrate.command)
rig.command("info")(rig_info.command)

study = typer.Typer(help="Audit one of our engines beside its rivals.", rich_markup_mode=None)
study.command("brain")(study_brain.command)
study.command("fuse")(study_fuse.command)
study.command("rig")(study_rig.command)
study.command("softmax")(softmax.command)

app = typer.Typer(
    callback=_program,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("demo")(demo.command)
app.command("doctor")(doctor.command)
app.command("audit")(audit.command)
app.command("verify")(verify.command)
app.command("compare")(compare.command)
app.add_typer(brain, name="brain")
app.add_typer(fuse, name="fuse")
app.add_typer(rig, name="rig")
app.add_typer(study, name="study")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return _run(arguments)
    except BrokenPipeError:
        # Python flushes both streams once more as it exits.
        with suppress(OSError):
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, sys.stdout.fileno())
            os.dup2(nowhere, sys.stderr.fileno())
        return PIPE_CLOSED


def _run(arguments: list[str]) -> int:
    def fail(message: str, status: int = BAD_INPUT) -> int:
        if "--json" in arguments:
            console.print_json({"error": message})
        console.warn(f"bitforbit: {message}")
        return status

    if arguments in ([], ["brain"], ["fuse"], ["rig"], ["study"]):
        arguments = [*arguments, "--help"]
    try:
        status = typer.main.get_command(app).main(arguments, "bitforbit", standalone_mode=False) or 0
    except Error as error:
        return fail(str(error))
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "bitforbit")
        return fail(f"{error.format_message()}\nSee `{command} --help`.")
    except MemoryError:
        return fail("Out of memory. Ask for less at a time, or close other programs.")
    except KeyboardInterrupt:
        status = INTERRUPTED
    except SystemExit as stop:
        # Typer turns a closed pipe into status 1.
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        raise
    except BrokenPipeError:
        raise
    except OSError as error:
        return fail(f"{error}. Check the path, its permissions and the free space.")
    except Exception as error:
        console.warn(traceback.format_exc())
        return fail(f"{error!r} is a bug in bitforbit. Please report it with the lines above.", BUG)
    return fail("Interrupted.", status) if status == INTERRUPTED else status
