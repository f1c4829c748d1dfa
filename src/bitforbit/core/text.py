"""Text: the encoding that other people's was saved in, how to show it, and counts in words."""

import codecs
import re

WINDOWS = "cp1252"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts as UTF-16's mark does, so it goes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# A terminal or a browser obeys these instead of showing them.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def encoding_of(start: bytes) -> str:
    """That of its byte order mark, or else UTF-8 if `start` can be, or else `WINDOWS`."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return WINDOWS
    return "utf-8-sig"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("es" if noun.endswith("ch") else "s") * (number != 1)
