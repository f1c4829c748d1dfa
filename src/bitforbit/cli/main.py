"""The `bitforbit` program: its commands, and the exit status for each way that one can end."""

import atexit
import gc
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from bitforbit import Error, __version__
from bitforbit.cli import audit, brain, compare, console, demo, doctor, fuse, rig, saving, study, verify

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

    Commands exit with 0, with 1 when a check failed, or with 2 on bad input. If the output folder cannot
    take a finished result, the command saves it elsewhere, says where, and exits with 2.
    """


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
app.add_typer(brain.app, name="brain")
app.add_typer(fuse.app, name="fuse")
app.add_typer(rig.app, name="rig")
app.add_typer(study.app, name="study")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    atexit.register(gc.freeze)  # The collections at exit would take a tenth of a short command's time.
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
    saving.diverted.clear()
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
    if status == INTERRUPTED:
        return fail("Interrupted.", status)
    # A script must not go on to read the folder that it named, which holds another result or none.
    return BAD_INPUT if saving.diverted and not status else status
