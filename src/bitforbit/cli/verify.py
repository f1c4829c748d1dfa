"""`bitforbit verify`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console
from bitforbit.cli.audit import show_verdicts
from bitforbit.cli.options import option


def command(
    path: Annotated[Path, typer.Argument(metavar="REPORT", help="A saved audit's folder or JSON file.")],
    root: Annotated[
        Path | None, option("--root", "FOLDER", "Where the audited files are, if they have moved.")
    ] = None,
    as_json: console.Json = False,
) -> None:
    """Recheck a report's seal. A saved run, study or connectome has its files checked.

    Exits with 1 if the report or an audited file has changed. It does not say whether the audit passed.
    """
    from bitforbit import audit

    found = audit.verify(path, root)
    audit_ok = None if found.report is None else found.report.ok
    if as_json:
        verdicts = {check: asdict(each) for check, each in found.verdicts.items()}
        console.print_json({"ok": found.ok, "audit_ok": audit_ok, "verdicts": verdicts})
    else:
        show_verdicts(found.verdicts)
        outcome = "" if audit_ok is None else f" The audit itself {'passed' if audit_ok else 'failed'}."
        console.say(f"\nThe seal {'holds' if found.ok else 'is BROKEN'}.{outcome}")
    if not found.ok:
        raise typer.Exit(1)
