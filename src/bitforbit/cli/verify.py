"""`bitforbit verify`"""

from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console
from bitforbit.cli.audit import show_verdicts
from bitforbit.cli.options import option
from bitforbit.core import folders, manifest
from bitforbit.core.errors import Error

# Every kind of folder has one of these, which tells a lost manifest from a mistyped path.
_SAVED_FILES = ("report.html", "rig.json", "study.json", "design.npz", "arrays.npz", "ids.int64")


def command(
    path: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Any saved folder, or an audit's JSON file.")
    ],
    root: Annotated[
        Path | None, option("--root", "FOLDER", "Where an audit's source files are, if they have moved.")
    ] = None,
    as_json: console.Json = False,
) -> None:
    """Check that every file of a saved folder is as it was written.

    For an audit, the audited source files are checked too. Exits with 1 if a file is missing or has changed.
    Whether the audit itself passed does not affect the exit status.
    """
    from bitforbit import audit

    path = folders.folder_at(path, "result")
    folder = path.parent if path.name == manifest.NAME else path
    try:
        if not (folder / manifest.NAME).exists() and any((folder / name).exists() for name in _SAVED_FILES):
            raise manifest.damaged(folder, f"{manifest.NAME} is missing")
        verification = audit.verify(folder, root)
        verdicts, report = dict(verification.verdicts), verification.report
        if verification.ok:
            _check_contents(folder)
    except manifest.Damaged as error:
        verdicts, report = {"files": audit.Verdict("fail", str(error))}, None

    intact = all(verdict.status != "fail" for verdict in verdicts.values())
    if as_json:
        console.print_json({"ok": intact, "audit_ok": report and report.ok, "verdicts": verdicts})
    else:
        show_verdicts(verdicts)
        outcome = "" if report is None else f" The audit itself {'passed' if report.ok else 'failed'}."
        console.say(f"\nVerification {'passed' if intact else 'FAILED'}.{outcome}")
    if not intact:
        raise typer.Exit(1)


def _check_contents(folder: Path) -> None:
    """Check what a manifest may have no hash of: unfinished conditions, and the settings of an early run."""
    kind = manifest.kind_of(folder)
    try:
        if kind in ("screen", "sweep"):
            from bitforbit.brain.screens.storage import FORMAT as SCREEN
            from bitforbit.brain.sweeps.storage import FORMAT as SWEEP

            (SCREEN if kind == "screen" else SWEEP).verify(folder)
        elif kind == "run":
            from bitforbit.brain.results import format

            if format.read(folder).edited:
                raise manifest.damaged(folder, f"{manifest.NAME} has changed since it was written")
    except Error as error:
        raise manifest.Damaged(str(error)) from error
