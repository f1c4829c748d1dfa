"""A position in a text, moved forward by patterns."""

import re
from collections.abc import Callable
from typing import TypeVar

from bitforbit.core.errors import Error
from bitforbit.fuse.torchscript.nodes import error_at

MAX_CHARACTERS = 4 << 20  # In one graph.
MAX_ITEMS = 1000  # In one list: of inputs, operands, results or numbers.
MAX_DEPTH = 32  # Of blocks, types and lists inside each other.

_Item = TypeVar("_Item")
_BLANK = re.compile(r"(?:[\s\u200b\ufeff]++|#[^\n]*+)*+")


class Scanner:
    """`text` starts on `line` of `source`. An `escaped` text came from one line, as a string literal."""

    def __init__(self, text: str, source: str, line: int = 1, escaped: bool = False) -> None:
        self.text, self.source, self._escaped = text, source, escaped
        self._line, self._counted = line, 0
        self.begin(0)

    def begin(self, at: int) -> None:
        """Start on a graph."""
        self.at, self._stop, self._depth = at, at + MAX_CHARACTERS, 0

    @property
    def line(self) -> int:
        if not self._escaped:
            self._line += self.text.count("\n", self._counted, self.at)
            self._counted = self.at
        return self._line

    def skip(self) -> None:
        self.at = _BLANK.match(self.text, self.at).end()  # type: ignore[union-attr]
        if self.at > self._stop:
            raise self.error(f"the graph is longer than {MAX_CHARACTERS >> 20} MB. Split it.")

    def peek(self, word: str) -> bool:
        self.skip()
        return self.text.startswith(word, self.at)

    def accept(self, word: str) -> bool:
        if result := self.peek(word):
            self.at += len(word)
        return result

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self.skip()
        if result := pattern.match(self.text, self.at):
            self.at = result.end()
        return result

    def expect(self, word: str) -> None:
        if not self.accept(word):
            raise self.expected(repr(word))

    def expect_match(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if result := self.match(pattern):
            return result
        raise self.expected(what)

    def items(self, read: Callable[[], _Item], close: str) -> tuple[_Item, ...]:
        """Read items between commas, up to and including `close`."""
        self.enter()
        result: list[_Item] = []
        while not self.accept(close):
            if result and not self.accept(","):
                raise self.expected(f"',' or {close!r}")
            if len(result) == MAX_ITEMS:
                raise self.error(f"a list has more than {MAX_ITEMS:,} items. Split the graph.")
            result.append(read())
        self.leave()
        return tuple(result)

    def enter(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.error(f"blocks, types or lists are nested more than {MAX_DEPTH} deep. Flatten them.")

    def leave(self) -> None:
        self._depth -= 1

    def error(self, message: str, line: int | None = None) -> Error:
        return error_at(self.source, line or self.line, message)

    def expected(self, what: str) -> Error:
        rest = self.text[self.at : self.at + 40].partition("\n")[0]
        if not rest or rest.startswith(('"""', "'''", "graph(")):
            # Point at the graph's last line, not at blank lines after it.
            self.at = max(self._counted, len(self.text[: self.at].rstrip()))
            return self.error("the graph stops before its end. Copy all of it, down to `return (...)`.")
        return self.error(f"expected {what}, but found {rest!r}. Compare it with what PyTorch printed.")
