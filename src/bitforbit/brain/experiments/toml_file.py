"""An experiment's file, as editors save it."""

import io
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable

MAX_BYTES = 1 << 22

_SLIPS = {
    "[\u2018\u2019\u201c\u201d]": "Use straight quotes, not a word processor's.",
    "[\u00a0\u200b\u3000\ufeff]": "The line holds an invisible character or an odd space. Type it again.",
    r'"[^"]*\\': "Write a path with forward slashes, or in 'single quotes'.",
    r"=\s*[0-9]+,[0-9]": "Write numbers with a decimal point, and without commas.",
    r"=\s*[^\s\"'\[{]": 'Put text in "quotes". Write numbers without a unit, and true in lower case.',
}


def read(path: Path) -> tuple[dict[str, Any], str]:
    """The keys, and the text."""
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
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise Error(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from None
    try:
        return tomllib.loads(text), text
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}. {_remedy(text, str(error))}") from None


def _remedy(text: str, message: str) -> str:
    found = re.search(r"at line (\d+)", message)
    line = text.rstrip().rpartition("\n")[2] if not found else text.split("\n")[int(found[1]) - 1]
    if "overwrite" in message or "twice" in message:
        return "Give each key and [table] once; a list of tables is written [[table]]."
    return next((advice for slip, advice in _SLIPS.items() if re.search(slip, line)), "Correct that line.")
