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
MAX_KEYS = 100_000  # and tables. tomllib takes up to a kilobyte for each.
MAX_DIGITS = 100  # Python can neither print a far longer integer nor make a float of it.

_NAME = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
# A name before "=", between two dots, or at the end of a [header]. A list of decimals has none of these.
_KEY = re.compile(rf"(?m)(?:^|[{{,.]){_NAME}=|\.{_NAME}(?=\.)|(?:^[ \t]*+\[\[?|\.){_NAME}\]+[ \t]*+(?:#|$)")
_LONG_KEY = re.compile(rf"(?:\.{_NAME}){{{MAX_KEY_PARTS}}}")
_LONG_NUMBER = re.compile(rf"(?<![\w.])(?:0[xob]\w{{{MAX_DIGITS}}}|\d[\d_]{{{MAX_DIGITS}}})")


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
    if _LONG_NUMBER.search(text):
        raise Error(f"{path} has a number of over {MAX_DIGITS} digits. Separate ids with commas.")
    if len(_KEY.findall(text)) > MAX_KEYS:
        raise Error(f"{path} has over {MAX_KEYS:,} keys and tables. Keep long lists in files of their own.")
    try:
        return tomllib.loads(text), text
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error!s:.300}. Correct that line.") from None
