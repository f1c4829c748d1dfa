"""The plots that `sweep.plot` offers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bitforbit.brain.screens import charts as effect_charts
from bitforbit.brain.screens.charts import intervals, place_of, titles
from bitforbit.brain.sweeps.design import Design, Label
from bitforbit.core.errors import Error, whole_number
from bitforbit.report import charts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SIGN_DRAW = "edits.sign_draw"
MAX_CURVES = 20
_USUAL_READOUTS, _MAX_HEAT_ROWS = 7, 40
_UNITS = {"hz": "Hz", "mv": "mV", "ms": "ms"}

At = Mapping[str, Label] | None


def title_of(key: str) -> str:
    """An axis's label: "sugar (Hz)" for "stimuli.sugar.hz"."""
    words = key.removeprefix("parameters.").removeprefix("edits.").replace("_", ".").split(".")
    if words[0] == "stimuli" and len(words) > 2:
        words = ["stimulus", *words[1:]] if words[1].isdecimal() else words[1:]
    unit = f" ({_UNITS[words.pop()]})" if words[-1] in _UNITS and words[1:] else ""
    return " ".join(words) + unit


def shown(value: Label) -> str:
    return value if isinstance(value, str) else f"{value:.6g}"


class SweepPlots:
    """The plots of a sweep, as `sweep.plot` gives them.

    Each draws on `ax` or a new figure, and returns the axes. A read-out is named as in `table`, or as the
    figures label it. `at` holds keys of the sweep at one value each, as in `{"stimuli.bitter.hz": 0}`.
    Nothing is ever averaged over a key.
    """

    def __init__(
        self, design: Design, table: pd.DataFrame, effects: Callable[[str], pd.DataFrame], alpha: float
    ) -> None:
        self._design, self._table, self._effects, self._alpha = design, table, effects, alpha
        self._readouts = titles(design.readouts.names, design.readouts.types, design.readouts.sides)

    def _grid(self, column: str) -> np.ndarray:
        """[a place along each key..., read-out]."""
        return self._table[column].to_numpy().reshape(*self._design.shape, -1)

    def _key(self, key: object) -> str:
        if not isinstance(key, str) or key not in self._design.axes:
            raise Error(f"The sweep has no key {key!r:.80}. Choose from {', '.join(self._design.axes)}.")
        return key

    def _held(self, at: At) -> dict[str, int]:
        """The place of each key that is held, or has only one value."""
        if not isinstance(at, Mapping | None):
            raise Error(f"at is {at!r:.80}. Give a dict from keys of the sweep to one value each.")
        held = {key: 0 for key, values in self._design.axes.items() if len(values) == 1}
        for key, value in (at or {}).items():
            if np.ndim(value) or value not in (values := self._design.axes[self._key(key)]):
                known = ", ".join(map(shown, self._design.axes[self._key(key)][:20]))
                raise Error(f"{key} is never {value!r:.80} in this sweep. Choose from {known}.")
            held[key] = values.index(value)
        return held

    def _free(self, held: Mapping[str, int], *first: str | None) -> list[str]:
        """The keys that vary: those named, and in place of None the best other. Numbers go before texts."""
        axes, named = self._design.axes, [self._key(key) for key in first if key is not None]
        if len(set(named)) < len(named) or any(key in held and axes[key][1:] for key in named):
            raise Error("A key is named twice, among x, y, axis and at. Give each one part.")
        others = [key for key in axes if key not in held and key not in named]
        others.sort(key=lambda key: (key == SIGN_DRAW, any(isinstance(value, str) for value in axes[key])))
        keys = [key or others.pop(0) for key in first if key or others] + others
        return keys or list(axes)[:1]

    def _leading(self, readout: str | Sequence[str] | None, most: int) -> list[int]:
        """The read-outs that were named, or those whose rates vary most."""
        if readout is None:
            rates = self._grid("rate_hz").reshape(self._design.count, -1)
            return sorted(np.lexsort((-rates.max(axis=0), -np.ptp(rates, axis=0)))[:most].tolist())
        wanted = readout if isinstance(readout, list | tuple) and readout else [readout]
        return [place_of(name, self._design.readouts.names, self._readouts, "read-out") for name in wanted]

    def _in_words(self, places: Mapping[str, int]) -> list[str]:
        axes = self._design.axes
        return [f"{title_of(key)} = {shown(axes[key][at])}" for key, at in places.items() if axes[key][1:]]

    def _slice(self, column: str, places: Mapping[str, int], free: Sequence[str]) -> np.ndarray:
        """[a place along each free key..., read-out]."""
        axes = self._design.axes
        values = self._grid(column)[tuple(slice(None) if key in free else places[key] for key in axes)]
        kept = [key for key in axes if key in free]
        return values.transpose(*map(kept.index, free), -1)

    def dose_response(
        self, readout: str | Sequence[str] | None = None, *, x: str | None = None, at: At = None,
        ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw rates against one key, with a curve for each value of the other keys.

        Args:
            readout: One or several. None is the one whose rate varies most; or seven, if only `x` varies.
            x: The key along the axis. None is the first whose values are numbers.
            at: Values at which to hold other keys.
            ax: Where to draw.

        Returns:
            The axes. Bands are intervals over the trials, rings mark ignition, and thin lines redrawn signs.

        Raises:
            Error: A name or a value is unknown, or there would be over 20 curves.
        """
        axes, held = self._design.axes, self._held(at)
        x, *others = self._free(held, x)
        has_draws, others = SIGN_DRAW in others, [key for key in others if key != SIGN_DRAW]
        readouts = self._leading(readout, 1 if others or has_draws else _USUAL_READOUTS)
        if (count := len(readouts) * int(np.prod([len(axes[key]) for key in others]))) > MAX_CURVES:
            raise Error(f"That makes {count:,} curves. Hold some keys with at=, or draw a heatmap.")
        is_text = x == SIGN_DRAW or any(isinstance(value, str) for value in axes[x])
        along = np.arange(len(axes[x])) if is_text else np.array(axes[x], float)
        order, colours = np.argsort(along, kind="stable"), self._colours(count, others, len(readouts))

        ax = charts.axes_for(ax, 5.8 if count > 1 or has_draws else 4.4, 3.2)
        lines, names, extras = [], [], {}
        for number, (index, *place) in enumerate(
            np.ndindex(len(readouts), *(len(axes[key]) for key in others))
        ):
            places, colour = {**held, **dict(zip(others, place, strict=True))}, colours[number]
            xs = along[order] + is_text * 0.5 * ((number + 0.5) / count - 0.5)
            for draw in axes[SIGN_DRAW] if has_draws else [0]:
                places |= {SIGN_DRAW: axes[SIGN_DRAW].index(draw)} if has_draws else {}
                y, low, high, ignited = (
                    self._slice(column, places, [x])[order, readouts[index]]
                    for column in ("rate_hz", "low_hz", "high_hz", "ignited")
                )
                style: dict[str, Any] = {"linestyle": "none"} if is_text else {}
                if draw:
                    thin = {"linewidth": 0.6, "alpha": 0.45, "marker": "_" if is_text else "", **style}
                    (line,) = ax.plot(xs, y, color=colour, zorder=1, gid="draw", **thin)
                    extras["signs drawn again"] = line
                else:
                    charts.curve(ax, xs, y, low, high, colour, **style)
                if (ignited > 0).any():
                    extras["ignited"] = charts.ring(ax, xs[ignited > 0], y[ignited > 0])
            lines += ax.plot([], [], "o-", color=colour, markersize=3.5)
            values = [shown(axes[key][at]) for key, at in zip(others, place, strict=True)]
            names.append(
                ", ".join([self._readouts[readouts[index]]] * (len(readouts) > 1 or not others) + values)
            )
        if count > 1 or extras:
            charts.legend(ax, [*lines, *extras.values()], [*names, *extras], ", ".join(map(title_of, others)))
        if is_text:
            tilt: dict[str, Any] = (
                {"rotation": 30, "ha": "right"}
                if sum(len(shown(value)) + 2 for value in axes[x]) > 45
                else {}
            )
            ax.set_xticks(along, [charts.text(shown(value), 24) for value in axes[x]], **tilt)
        name = charts.label(self._readouts[readouts[0]], 34) if len(readouts) == 1 else "rate"
        ax.set(xlabel=charts.text(title_of(x), 60), ylabel=charts.text(f"{name} (Hz)", 40), ylim=(0, None))
        charts.note(
            ax,
            "; ".join([*self._in_words(held), f"{intervals(self._alpha)} of {self._design.trials:,} trials"]),
        )
        return ax

    def _colours(self, count: int, others: Sequence[str], readouts: int) -> list[Any]:
        """Shades in order where the curves differ in one number."""
        from matplotlib import colormaps

        values = self._design.axes[others[0]] if len(others) == readouts == 1 else ("",)
        if len(values) < 3 or any(isinstance(value, str) for value in values):
            return charts.colours(count)
        return list(colormaps["viridis"](0.85 * np.argsort(np.argsort(values)) / (count - 1)))

    def heatmap(
        self, readout: str | Sequence[str] | None = None, *, x: str | None = None, y: str | None = None,
        at: At = None, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw a read-out's rate over two keys; or several read-outs' rates over one.

        Args:
            readout: One, or several to make them the rows. None is the one whose rate varies most; or 40, if
                only `x` varies.
            x: The key along the columns. None is the first whose values are numbers.
            y: The key along the rows. None is the next.
            at: Values at which to hold other keys. Any that remain are held at their first.
            ax: Where to draw.

        Returns:
            The axes. Crosses mark ignition.

        Raises:
            Error: A name or a value is unknown.
        """
        axes, held = self._design.axes, self._held(at)
        x, *others = self._free(held, x, y)
        readouts = self._leading(readout, 1 if others else _MAX_HEAT_ROWS)
        if y is not None and readouts[1:]:
            raise Error("Several read-outs make the rows, so y cannot. Name one read-out, or leave out y.")
        free = [*others[: len(readouts) == 1], x]
        held |= {key: 0 for key in others if key not in free}
        rates, ignited = (self._slice(name, held, free)[..., readouts] for name in ("rate_hz", "ignited"))
        if free[1:]:  # The first value of y is at the bottom, as on any axis.
            rates, ignited, rows = rates[::-1, :, 0], ignited[::-1, :, 0], [*map(shown, axes[free[0]][::-1])]
        else:
            rates, ignited, rows = rates.T, ignited.T, [self._readouts[place] for place in readouts]
        quantity = f"{charts.label(self._readouts[readouts[0]], 34) if free[1:] else 'rate'} (Hz)"
        drawn = effect_charts.grid(
            ax, rates, ignited > 0, rows, [*map(shown, axes[x])], quantity, signed=False
        )
        drawn.set(
            xlabel=charts.text(title_of(x), 60), ylabel=charts.text(title_of(free[0]) * len(free[1:]), 60)
        )
        charts.note(drawn, "; ".join([*self._in_words(held), f"mean of {self._design.trials:,} trials"]))
        return drawn

    def effects(
        self, readout: str | Sequence[str] | None = None, *, axis: str | None = None, at: At = None,
        top: int = 20, share: bool = False, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Rank the changes from a key's first value to its others, as `Sweep.effects` gives them.

        Args:
            readout: One or several. None is all.
            axis: The key. None is the first whose values are numbers.
            at: Values at which to hold other keys.
            top: The most rows.
            share: Whether to give effects in percent of the control, and not in Hz.
            ax: Where to draw.

        Returns:
            The axes. Significant falls are blue and rises orange; the rest are grey, or pink if ignited.

        Raises:
            Error: A name or a value is unknown, the key has one value, or `share` meets a silent control.
        """
        design, held = self._design, self._held(at)
        keys, readouts = self._free(held, axis), self._leading(readout, len(self._readouts))
        rows = self._effects(keys[0])
        places = dict(zip(design.axes, np.unravel_index(rows["point"].to_numpy(), design.shape), strict=True))
        rows = rows.assign(place=np.arange(len(rows)) % len(self._readouts))
        rows = rows[
            np.all([rows["place"].isin(readouts), *(places[key] == at for key, at in held.items())], axis=0)
        ]
        if rows.empty:
            raise Error(f"{keys[0]} has only one value, so it has no effect to draw. Choose another axis.")
        rows = rows.sort_values("effect_hz", key=abs, ascending=False, kind="stable")[
            : whole_number(top, "top", 1, 500)
        ]
        names = [
            ", ".join([self._readouts[place]] * (len(readouts) > 1) + [*map(shown, values)])
            for place, *values in rows[["place", *keys]].itertuples(index=False)
        ]
        quantity = self._readouts[readouts[0]] if len(readouts) == 1 else "rate"
        drawn = effect_charts.ranked(ax, rows, names, share, quantity)
        drawn.set_ylabel(
            charts.text(", ".join(["read-out"] * (len(readouts) > 1) + [*map(title_of, keys)]), 60)
        )
        against = f"against {title_of(keys[0])} = {shown(design.axes[keys[0]][0])}"
        charts.note(drawn, "; ".join([against, *self._in_words(held), intervals(self._alpha)]))
        return drawn

    def __repr__(self) -> str:
        return "<the plots of a sweep: dose_response, heatmap, effects>"
