"""Parts of plots that users ask for. These follow the user's Matplotlib settings, and change none."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.report.plots import COLOURS as COLOURS
from bitforbit.report.plots import label as label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, GREY, FAINT = "#333333", "#8c8c8c", "#d9d9d9"
STIMULUS = COLOURS[4]
ROW_IN = 0.19  # the height of a labelled row


def axes_for(ax: Axes | None, width_in: float, height_in: float) -> Axes:
    """The user's axes, or those of a new figure that pyplot knows, so that a notebook shows it."""
    from matplotlib.axes import Axes

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(width_in, height_in), layout="constrained").subplots()
    elif not isinstance(ax, Axes):
        raise Error(f"ax is a {type(ax).__name__}. Give one Matplotlib axes, or None for a new figure.")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def text(name: object, most: int = 36) -> str:
    """A name as one short line, which Matplotlib will read neither as mathematics nor as TeX."""
    from matplotlib import rcParams

    short = label(name, most)
    if rcParams["text.usetex"]:
        return re.sub(r"[{}$&#_%]", r"\\\g<0>", re.sub(r"[\\^~]", " ", short))
    return short.replace("$", r"\$") if rcParams["text.parse_math"] else short


def colours(count: int) -> list[Any]:
    """A colour for each of some categories."""
    from matplotlib import colormaps

    if count <= len(COLOURS):
        return list(COLOURS[:count])
    return [colormaps["tab20"]((2 * index + index // 10) % 20) for index in range(count)]


def legend(ax: Axes, handles: Sequence[Any], names: Iterable[object], title: str = "") -> None:
    """A legend beside the axes, where it covers no data."""
    # Matplotlib passes over a label that starts with an underscore.
    texts = [re.sub("^_", " _", text(name, 44)) for name in names]
    style: dict[str, Any] = {
        "frameon": False,
        "fontsize": "small",
        "title_fontsize": "small",
        "handlelength": 1.4,
    }
    style |= {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0, "alignment": "left"}
    ax.legend(handles, texts, title=text(title) or None, **style)


def note(ax: Axes, words: str) -> None:
    """Say what the plot shows, as its right-hand title, which leaves the usual title to the user."""
    ax.set_title(text(words, 110), loc="right", fontsize="small", color="#595959")


def name_rows(ax: Axes, names: Sequence[object]) -> np.ndarray:
    """Label a row for each name, from the top down, and return their heights."""
    rows = np.arange(len(names))
    ax.set_yticks(rows, [text(name, 44) for name in names], fontsize="small")
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return rows


def curve(ax: Axes, x: Any, y: Any, low: Any, high: Any, colour: Any, **style: Any) -> Any:
    """Points that are joined by a line, in the band of their intervals; or apart, with bars."""
    if style.get("linestyle") == "none" or len(x) == 1:
        ax.vlines(x, low, high, [colour], linewidth=1, gid="interval")
    else:
        low, high = (np.where(np.isnan(edge), y, edge) for edge in (low, high))
        ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0, gid="interval")
    return ax.plot(
        x, y, **{"color": colour, "marker": "o", "markersize": 3.5, "linewidth": 1.3, "gid": "curve", **style}
    )[0]


def ring(ax: Axes, x: Any, y: Any) -> Any:
    """Mark the points at which trials ignited. Returns a handle for the legend."""
    return ax.plot(x, y, "o", markersize=9, markerfacecolor="none", markeredgecolor=INK, markeredgewidth=0.8)[
        0
    ]


def heat_map(ax: Axes, values: np.ndarray, colour_map: str, norm: Any, quantity: str, **options: Any) -> Any:
    """Draw [row, column] values, grey where they are NaN. Returns the colour bar."""
    from matplotlib import colormaps

    shades = colormaps[colour_map].with_extremes(bad=FAINT)
    # Where cells are smaller than pixels, picking one for each pixel would lose the others.
    image = ax.imshow(
        values, shades, norm, aspect="auto", interpolation="antialiased", interpolation_stage="rgba"
    )
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labelsize="small")
    beyond = [bool(side.any()) for side in (values < norm.vmin, values > norm.vmax)]
    return colour_bar(
        ax, image, quantity, extend=["neither", "min", "max", "both"][beyond[0] + 2 * beyond[1]], **options
    )


def colour_bar(ax: Axes, shown: Any, quantity: str, **options: Any) -> Any:
    """A slim colour bar with plain numbers."""
    from matplotlib import ticker

    plain = ticker.FuncFormatter(lambda value, _: f"{value:g}".replace("-", "\N{MINUS SIGN}"))
    size: dict[str, Any] = {"fraction": 0.04, "pad": 0.02, "aspect": 22, "shrink": 0.8}
    bar = ax.figure.colorbar(shown, ax=ax, label=text(quantity, 60), format=plain, **size | options)
    bar.minorticks_off()
    bar.ax.tick_params(labelsize="small")
    bar.outline.set_visible(False)
    return bar


def round_below(value: float) -> float:
    """The largest number up to a positive one that starts with 1, 2 or 5 and has no other digit."""
    power = 10.0 ** np.floor(np.log10(value))
    return float(max(digit * power for digit in (0.5, 1, 2, 5) if digit * power <= value))
