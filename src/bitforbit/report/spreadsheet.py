"""CSV in which no text can run as a spreadsheet formula."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

# Where the list separator is not a comma, a spreadsheet splits at ; or a tab, even inside our quotes.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def _escaped(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return ""
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows, with an apostrophe before text that would start a formula. Numbers stay as they are.

    The file starts with a byte-order mark, without which Excel misreads UTF-8.
    """
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escaped, header))
        writer.writerows(map(_escaped, row) for row in rows)
