"""`bitforbit compare`"""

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
    second: Annotated[Path, typer.Argument(metavar="B", help="One from another machine or commit.")],
    as_json: console.Json = False,
) -> None:
    """Set two audit reports side by side.

    Exits with 1 if the same inputs gave other bits, or if B fails a check that A did not.
    """
    from bitforbit import audit

    found = audit.compare(first, second)
    if as_json:
        pairs = [
            {"name": each.name, "a": _side(each.first), "b": _side(each.second), "same_bits": each.same_bits}
            | {"speedup": each.speed, "changed_verdicts": each.verdicts}
            for each in found.pairs
        ]
        console.print_json({"ok": found.ok, **vars(found), "pairs": pairs})
    else:
        console.table(
            ["", "A", "wall ms", "speed-up", "B", "wall ms", "speed-up", "same bits", "B's speed-up"],
            (
                (
                    each.name,
                    *_cells(each.first),
                    *_cells(each.second),
                    each.same_bits,
                    each.speed if row else None,
                )
                for row, each in enumerate(found.pairs)
            ),
        )
        changes = [
            (f"{each.name}: {check}", *sides)
            for each in found.pairs
            for check, sides in each.verdicts.items()
        ]
        if changes := [(name, *sides) for name, sides in found.setting.items()] + changes:
            console.say()
            console.table(["what differs", "A", "B"], changes)
        if not found.same_inputs:
            console.say("\nThe inputs differ, so the outputs' bits cannot be compared.")
        for finding in found.findings:
            console.say(f"DIFFERENT. {finding}")
    if not found.ok:
        raise typer.Exit(1)
