"""`bitforbit compare`: compare two audit reports."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit.cli import console

if TYPE_CHECKING:
    from bitforbit.audit import Result


def _side(result: "Result | None") -> dict[str, Any] | None:
    if result is None:
        return None
    speedup = result.speedup and vars(result.speedup)
    return {"ok": result.ok, "digest": result.digest, "wall_s": result.timing.wall_s, "speedup": speedup}


def _cells(result: "Result | None") -> tuple[object, ...]:
    if result is None:
        return "absent", None, None
    status = None if not result.verdicts else "ok" if result.ok else "FAILED"
    return status, result.timing.wall_s and result.timing.wall_s * 1000, result.speedup


def command(
    first: Annotated[Path, typer.Argument(metavar="A", help="A saved audit's folder or JSON file.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The audit to compare it with.")],
    as_json: console.Json = False,
) -> None:
    """Compare two audit reports, for example from two machines or commits.

    Exits with 1 if the same inputs gave other bits, even within the tolerance, or if B fails a check that A
    did not. A lower speed-up, or a candidate in only one report, does not count.
    """
    from bitforbit import audit

    comparison = audit.compare(first, second)
    if as_json:
        pairs = [
            {"name": pair.name, "a": _side(pair.first), "b": _side(pair.second), "same_bits": pair.same_bits}
            | {"speedup": pair.speed, "changed_verdicts": pair.verdicts}
            for pair in comparison.pairs
        ]
        console.print_json({"ok": comparison.ok, **vars(comparison), "pairs": pairs})
    else:
        rows = (
            (
                pair.name,
                *_cells(pair.first),
                *_cells(pair.second),
                pair.same_bits,
                pair.speed if row else None,
            )
            for row, pair in enumerate(comparison.pairs)
        )
        columns = "wall ms", "speed-up"
        console.table(["", "A", *columns, "B", *columns, "same bits", "B's speed-up"], rows)
        changes = [
            (f"{pair.name}: {check}", *sides)
            for pair in comparison.pairs
            for check, sides in pair.verdicts.items()
        ]
        if changes := [(name, *sides) for name, sides in comparison.setting.items()] + changes:
            console.say()
            console.table(["what differs", "A", "B"], changes)
        if not comparison.same_inputs:
            console.say("\nThe inputs differ, so the outputs' bits cannot be compared.")
        for finding in comparison.findings:
            console.say(f"DIFFERENT. {finding}")
    if not comparison.ok:
        raise typer.Exit(1)
