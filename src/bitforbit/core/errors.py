"""The one exception that a refusal raises."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """A request that cannot be met. The message names the cause, then the remedy."""

    __module__ = "bitforbit"


def nearest(word: str, known: Iterable[str], most: int = 5) -> list[str]:
    """The known words that a misspelt one most resembles, best first."""
    by_folded = {each.casefold(): each for each in known}
    return [by_folded[each] for each in difflib.get_close_matches(word.casefold(), by_folded, most, 0.4)]
