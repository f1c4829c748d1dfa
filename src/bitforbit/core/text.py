"""Text: decoding other people's, showing it safely, and counts in words."""

import math
import re

from bitforbit.core.errors import Error

WINDOWS = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", WINDOWS]  # UTF-16 and UTF-32 need a byte order mark.
# A terminal or a browser obeys these instead of showing them.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """The text with its control characters written as escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def encoding_of(data: bytes, name: object, default: str | None = None) -> str:
    """The codec that reads `data`, and drops its byte order mark. If none does: `default`, or an error."""
    from charset_normalizer import from_bytes

    # Tables and code look like noise to a detector of prose, so no candidate is dropped for its looks.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    possible = {encoding for match in matches for encoding in match.could_be_from_charset}
    if not (encoding := next((encoding for encoding in _ENCODINGS if encoding in possible), default)):
        raise Error(
            f"{name} is truncated, or is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        )
    return "utf_8_sig" if encoding == "utf_8" else encoding


def decode(data: bytes, name: object) -> str:
    """A text file's bytes as text, with every line ending as "\\n". `name` is for the error."""
    return re.sub("\r\n?", "\n", data.decode(encoding_of(data, name)))


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in "1 edge" and "2,000 batches"."""
    return f"{number:,} {noun}" + ("es" if noun.endswith("ch") else "s") * (number != 1)
