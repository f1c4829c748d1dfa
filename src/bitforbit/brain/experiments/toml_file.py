"""Reads an experiment's TOML file, within limits that keep the parser's time and memory small."""

import re
import tomllib
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable
from bitforbit.core.text import decode

MAX_BYTES = 1 << 22
MAX_KEY_PARTS = 16  # tomllib's cost grows with the square of a dotted key's length.
MAX_TABLES = 100_000  # tomllib takes a kilobyte for each.

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{MAX_KEY_PARTS}}}")
# A header or an inline table, or a dot within a key. The dot of a number has none of these after it.
_TABLE = re.compile(rf"^[ \t]*+\[{_KEY_PART}\]|^[ \t]*+\[\[|{{|\.{_KEY_PART}(?=[.=]|\][ \t]*+(?:#|$))", re.M)


def read(path: Path) -> tuple[dict[str, Any], str]:
    """The file's keys, and its text."""
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is not a file. Name an experiment's TOML file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) > MAX_BYTES:
        raise Error(
            f"{path} is over {MAX_BYTES >> 20} MB. Name an experiment's TOML file, and keep long lists of "
            "ids in files of their own."
        )
    text = decode(data, path)
    if _LONG_KEY.search(text):
        raise Error(f"{path} has a dotted key of over {MAX_KEY_PARTS} parts. No experiment has such a key.")
    if len(_TABLE.findall(text)) > MAX_TABLES:
        raise Error(f"{path} has over {MAX_TABLES:,} tables. Keep long lists in files of their own.")
    try:
        return tomllib.loads(text), text
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error!s:.300}. Correct that line.") from None
