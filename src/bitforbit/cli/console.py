"""Results go to standard output; progress, warnings and errors go to standard error.

Everything is printed as plain text, because cell names and paths come from other people's files.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, TextIO

import typer

from bitforbit.core.jsonable import jsonable
from bitforbit.core.progress import Progress
from bitforbit.core.text import visible

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]

_LOG_EVERY_S = 15


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(visible(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def say(text: str = "") -> None:
    _write(text, sys.stdout)


def warn(text: str) -> None:
    _write(text, sys.stderr)


def _formatted(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else visible(str(value)).replace("\n", "\\n")


def facts(values: Mapping[str, object]) -> None:
    """Print one name and value a line. Integers get thousands separators, so pass ids as text."""
    width = max(map(len, values), default=0)
    for name, value in values.items():
        say(f"{name:<{width}}  {_formatted(value)}".rstrip())


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, with numbers to the right. Lines are never wrapped or cut."""
    rows = list(rows)
    lines = [list(header), *([_formatted(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = [">" if any(type(row[i]) in (int, float) for row in rows) else "<" for i in range(len(header))]
    for line in lines:
        cells = (f"{text:{side}{width}}" for text, side, width in zip(line, sides, widths, strict=True))
        say("  ".join(cells).rstrip())


def print_json(result: Mapping[str, object]) -> None:
    """Print strict JSON. Paths and NumPy values are converted, and NaN and infinity become null."""
    say(json.dumps(jsonable(result), indent=2, allow_nan=False))


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Yield a progress callback: a bar on a terminal, and elsewhere a line now and then."""
    if not sys.stderr.isatty():
        yield _log_stages()
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:

        def show(label: str, done: int, total: int) -> None:
            label = _formatted(label)
            if bar.tasks and bar.tasks[0].description != label:
                bar.remove_task(bar.task_ids[0])
            task = bar.task_ids[0] if bar.tasks else bar.add_task(label, total=total or None)
            bar.update(task, completed=done, total=total or None)

        yield show


def _log_stages() -> Progress:
    """A callback for logs: it prints each stage as it starts, and its percentage now and then."""
    logged: dict[str, float] = {}

    def log(label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if label not in logged:
            logged[label] = now
            warn(f"{label} ...")
        elif total and now - logged[label] >= _LOG_EVERY_S:
            logged[label] = now
            warn(f"{label} ... {done / total:.0%}")

    return log
