"""A page is a list of sections, and a section a list of blocks. All text is escaped."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from bitforbit import __version__
from bitforbit.core.text import visible
from bitforbit.report.paths import names_only


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: str


@dataclass(frozen=True)
class Facts:
    """Names and values. Integers get thousands separators, here and in tables, so pass ids as text."""

    values: Mapping[str, object]


@dataclass(frozen=True)
class Table:
    """Rows under a header. Columns of numbers are aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""


@dataclass(frozen=True)
class Picture:
    """A plot, embedded in the page."""

    png: bytes = field(repr=False)
    caption: str


Block = Text | Facts | Table | Picture


@dataclass(frozen=True)
class Section:
    """Blocks under a heading, which may be empty."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """A report. `headline` holds the main figures, which are shown in boxes at the top."""

    title: str
    subtitle: str = ""
    headline: Mapping[str, object] = field(default_factory=dict)
    sections: Sequence[Section] = ()

    def html(self) -> bytes:
        """The whole page as UTF-8. It holds no script, loads nothing, and shows no absolute path."""
        return self._rendered("page.html")

    def fragment(self) -> str:
        """The page as one element for a notebook, whose style reaches nothing outside it."""
        return self._rendered("fragment.html").decode()

    def _rendered(self, template: str) -> bytes:
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("bitforbit.report"),
            autoescape=True,
            # Pictures are exempt, because base64 has slashes too.
            finalize=lambda value: (
                base64.b64encode(value).decode() if isinstance(value, bytes) else names_only(str(value))
            ),
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters.update(
            formatted=_formatted,
            kind=lambda block: type(block).__name__,
            numeric_columns=_numeric_columns,
        )
        text = environment.get_template(template).render(page=self, version=__version__)
        return visible(text).encode(errors="backslashreplace")  # A path need not be valid Unicode.


def _numeric_columns(table: Table) -> list[bool]:
    return [
        any(isinstance(row[i], Real) and not isinstance(row[i], bool) for row in table.rows)
        for i in range(len(table.header))
    ]


def _formatted(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real):
        number = float(value)
        return "" if math.isnan(number) else f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
    return "" if value is None else str(value)
