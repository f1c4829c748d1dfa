"""The style that all plots share. It uses no pyplot, so it needs no screen and opens no window."""

from __future__ import annotations

import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bitforbit.core.memory import collector_paused
from bitforbit.report.page import Picture
from bitforbit.report.paths import names_only

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# After Okabe and Ito: distinct under the common kinds of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")

_STYLE = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#666666",
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "figure.dpi": 160,
    "figure.constrained_layout.use": True,
    "agg.path.chunksize": 10_000,
}

# Matplotlib's settings belong to the process.
_style_lock = threading.RLock()


@contextmanager
def figure(width_in: float = 9.0, height_in: float = 3.0) -> Iterator[Figure]:
    """Yield an empty figure. Draw it and call `png` inside the block, where the style holds."""
    with collector_paused():
        from matplotlib import rcsetup, style
        from matplotlib.figure import Figure

    with _style_lock, style.context(["default", _STYLE, {"axes.prop_cycle": rcsetup.cycler(color=COLOURS)}]):
        yield Figure(figsize=(width_in, height_in))


def _label_log_axes(plot: Figure) -> None:
    """Matplotlib labels a logarithmic axis in mathematical text, which the style has turned off."""
    from matplotlib import ticker

    for axis in (axis for axes in plot.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("{x:g}" if high < 10 * low else ticker.NullFormatter())


def png(plot: Figure) -> bytes:
    """Render a figure as a PNG file's bytes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    _label_log_axes(plot)
    file = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is drawn as boxes; the page's tables still show it.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        FigureCanvasAgg(plot).print_png(file, metadata={"Software": None})  # `savefig` would draw twice.
    return file.getvalue()


def picture(draw: Callable[..., object], caption: str, height_in: float) -> Picture:
    """A page's picture of a plot that takes `ax=`."""
    with figure(9, height_in) as plot:
        draw(ax=plot.subplots())
        return Picture(png(plot), caption)


def label(name: object, most: int = 28) -> str:
    """A name as one short line, so that it cannot crowd out the plot."""
    text = "".join(letter if letter.isprintable() else " " for letter in names_only(str(name)))
    return text if len(text) <= most else text[: most - 1] + "…"
