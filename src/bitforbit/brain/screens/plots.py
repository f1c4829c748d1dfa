"""The plots that `screen.plot` offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bitforbit.brain.screens import atlas, statistics
from bitforbit.brain.screens import charts as effect_charts
from bitforbit.brain.screens.charts import colours_of, has_ignited, intervals, place_of, scale_of, titles
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.records import Records
from bitforbit.core.errors import Error, whole_number
from bitforbit.report import charts

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROWS = 500
_USUAL_CURVES, _MAX_CURVES = 5, 20


def strongest_level(rows: pd.DataFrame) -> pd.DataFrame:
    """Of one read-out's rows, those of the level that has the largest effect, in order of rank."""
    count, best = int(rows["rank"].max()), int(rows["effect_hz"].abs().fillna(0).to_numpy().argmax())
    return rows.iloc[best - best % count :][:count]


def _are_own(design: Design) -> np.ndarray:
    """[read-out, candidate]: whether all the read-out's cells are activated, so its effect is no finding."""
    from scipy import sparse

    if design.action != "activate":
        return np.zeros((len(design.readouts), len(design.candidates)), bool)
    ids = np.union1d(design.readouts.ids, design.candidates.ids)
    readouts, candidates = (
        sparse.csr_array(
            (np.ones(groups.ids.size, np.int32), np.searchsorted(ids, groups.ids), groups.starts),
            (len(groups), ids.size),
        )
        for groups in (design.readouts, design.candidates)
    )
    return (readouts @ candidates.T).toarray() == design.readouts.sizes[:, None]


def largest_effects(design: Design, effects: pd.DataFrame) -> np.ndarray:
    """[read-out, level], in Hz. A candidate's effect on its own cells is left out."""
    shape = len(design.readouts), design.n_levels, len(design.candidates)
    firsts = np.array([design.control(0, level) + 1 for level in range(design.n_levels)])
    candidates = effects["condition"].to_numpy().reshape(shape) - firsts[:, None]
    are_own = np.take_along_axis(_are_own(design)[:, None], candidates, axis=2)
    return np.where(are_own, 0, effects["effect_hz"].abs().fillna(0).to_numpy().reshape(shape)).max(axis=2)


def level_of(design: Design, rows: pd.DataFrame) -> str:
    return design.describe_level(design.condition(int(rows["condition"].iloc[0])).level)


class ScreenPlots:
    """The plots of a screen, as `screen.plot` gives them.

    Each draws on `ax` or a new figure, and returns the axes. A read-out or a candidate is named as in
    `effects`, or as the figures label it. Where `readout`, `hz` or `gain` is left out, the one with the
    largest effect is taken, and the plot says which. Significant falls are blue and rises orange; other
    effects are grey, or pink if the condition or its control ignited.
    """

    def __init__(self, design: Design, effects: pd.DataFrame, records: Records, alpha: float) -> None:
        self._design, self._effects, self._records, self._alpha = design, effects, records, alpha
        self._candidates = titles(design.candidates.names, design.labels, design.sides)
        self._readouts = titles(design.readouts.names, design.readouts.types, design.readouts.sides)
        shape = len(design.readouts), design.n_levels, len(design.candidates)
        self._rows = np.arange(len(effects)).reshape(shape)  # [read-out, level, rank]
        self._largest = largest_effects(design, effects)

    def _chosen(self, readout: str | None, hz: float | None, gain: float | None) -> tuple[int, int]:
        """The read-out and the level that were asked for, or that have the largest effect."""
        design, names = self._design, self._design.readouts.names
        if not (levels := design.levels_at(hz, gain)):
            known = design.describe_levels()
            raise Error(f"The screen has no such level. Choose from these, with hz and gain: {known}.")
        readouts = (
            range(len(names)) if readout is None else [place_of(readout, names, self._readouts, "read-out")]
        )
        largest = self._largest[np.ix_(readouts, levels)]
        row, column = np.unravel_index(largest.argmax(), largest.shape)
        return readouts[row], levels[column]

    def _ranked(self, readout: int, level: int) -> pd.DataFrame:
        """Indexed by the candidates' numbers."""
        rows = self._effects.iloc[self._rows[readout, level]]
        return rows.set_axis(rows["condition"].to_numpy() - self._design.control(0, level) - 1)

    def _names(self, rows: pd.DataFrame) -> list[str]:
        return [self._candidates[candidate] for candidate in rows.index]

    def _about(self, level: int) -> str:
        design = self._design
        action = "silencing" if design.action == "silence" else "activation"
        return f"{action}, {design.describe_level(level)}".removesuffix(", gain 1" * (design.gains == (1,)))

    def effects(
        self, readout: str | None = None, *, hz: float | None = None, gain: float | None = None,
        top: int = 20, share: bool = False, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw the largest effects on a read-out. Thick lines are intervals, and thin ones hold jointly.

        Args:
            readout: The read-out.
            hz: The level's rate, in Hz.
            gain: The level's gain.
            top: The most candidates.
            share: Whether to give effects in percent of the control, and not in Hz.
            ax: Where to draw.

        Returns:
            The axes. Any nulls' mean effects are marked too.

        Raises:
            Error: The read-out or the level is unknown, or a share is asked of a silent control.
        """
        place, level = self._chosen(readout, hz, gain)
        rows = self._ranked(place, level).head(whole_number(top, "top", 1, _MAX_ROWS))
        axes = effect_charts.ranked(ax, rows, self._names(rows), share, self._readouts[place])
        scale, heights = scale_of(rows, share)[0], np.arange(len(rows))
        colours = colours_of(rows, rows["significant"], rows["effect_hz"])
        nulls = {
            name: axes.scatter(
                rows[column] * scale, heights, 18, charts.INK, marker=marker, linewidths=0.8, zorder=4
            )
            for column, marker, name in (("matched_hz", "x", "matched"), ("shuffled_hz", "+", "shuffled"))
            if column in rows
        }
        # With few trials the joint intervals are vast, and would squeeze all the effects into a line.
        (low, high), joint = axes.get_xlim(), (rows[f"joint_{end}_hz"] * scale for end in ("low", "high"))
        axes.hlines(heights, next(joint), next(joint), colours, linewidth=0.7)
        axes.set_xlim(np.clip(axes.get_xlim(), low - (high - low) / 4, high + (high - low) / 4))
        if nulls:
            charts.legend(axes, list(nulls.values()), nulls, "nulls")
        charts.note(
            axes,
            f"{self._about(level)}; control {rows['control_hz'].iloc[0]:.3g} Hz; {intervals(self._alpha)}",
        )
        return axes

    def ranks(
        self, readout: str | None = None, *, hz: float | None = None, gain: float | None = None,
        ax: Axes | None = None
    ) -> Axes:  # fmt: skip
        """Draw every candidate's effect on a read-out against its rank.

        Args:
            readout: The read-out.
            hz: The level's rate, in Hz.
            gain: The level's gain.
            ax: Where to draw.

        Returns:
            The axes.

        Raises:
            Error: The read-out or the level is unknown.
        """
        from matplotlib.ticker import MaxNLocator

        rows, ax = self._ranked(*self._chosen(readout, hz, gain)), charts.axes_for(ax, 4, 3)
        colours = colours_of(rows, rows["significant"], rows["effect_hz"])
        ax.axhline(0, color=charts.GREY, linewidth=0.8)
        for colour in charts.GREY, effect_charts.IGNITED, effect_charts.DOWN, effect_charts.UP:
            chosen = rows[colours == colour]
            ax.plot(chosen["rank"], chosen["effect_hz"], ".", color=colour, markersize=4)
        ax.set(xlabel="rank", ylabel="change (Hz)")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        charts.note(ax, f"all {len(rows):,} candidates")
        return ax

    def dose_response(
        self, readout: str | None = None, candidates: str | Sequence[str] | None = None, *,
        hz: float | None = None, gain: float | None = None, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw a read-out's rate against the screen's rates, for the control and some candidates.

        Args:
            readout: The read-out.
            candidates: Up to 20. None is the five with the largest effects.
            hz: Holds the rate, in Hz, so that the curves run along the gains. So they do with only one rate.
            gain: Holds the gain.
            ax: Where to draw.

        Returns:
            The axes. Bands are the rates' intervals over the trials, and rings mark ignition.

        Raises:
            Error: A name or the level is unknown, or neither the rate nor the gain varies.
        """
        design, (place, best) = self._design, self._chosen(readout, hz, gain)
        along = int(hz is None and len(design.rates_hz) > 1)  # the field of a level that varies
        if not along and (len(design.gains) < 2 or gain is not None):
            raise Error(
                "A curve needs several rates or gains. Give the screen rates_hz or gains, and hold one."
            )
        held = design.levels[best][1 - along]
        points = sorted(
            (level[along], at) for at, level in enumerate(design.levels) if level[1 - along] == held
        )
        if candidates is None:
            chosen = list(self._ranked(place, best).dropna(subset="effect_hz").index[:_USUAL_CURVES])
        else:
            wanted = [candidates] if isinstance(candidates, str) else list(candidates)
            chosen = [
                place_of(name, design.candidates.names, self._candidates, "candidate") for name in wanted
            ]
            whole_number(len(chosen), "The number of candidates", 0, _MAX_CURVES)
        x = np.array([x for x, _ in points], float)
        tables = [self._ranked(place, level) for _, level in points]

        ax, names, lines, rings = charts.axes_for(ax, 5.8, 3.2), [], [], []
        for candidate, colour in zip([None, *chosen], ["black", *charts.colours(len(chosen))], strict=True):
            rows = pd.concat([table.loc[[candidate or 0]] for table in tables])
            columns = ["control_hz", "control_ignited"] if candidate is None else ["rate_hz", "ignited"]
            y, ignited = rows[columns].to_numpy().T
            numbers = rows["condition"] - int(candidate is None)
            margin = y * [self._relative_margin(number, place) for number in numbers]
            style = {"linestyle": "--", "zorder": 3} if candidate is None else {}
            lines.append(charts.curve(ax, x, y, np.maximum(y - margin, 0), y + margin, colour, **style))
            names.append(
                "control"
                if candidate is None
                else self._candidates[candidate] + " (mute)" * bool(np.isnan(y).all())
            )
            rings += [charts.ring(ax, x[ignited > 0], y[ignited > 0])] if (ignited > 0).any() else []
        is_silencing = design.action == "silence"
        charts.legend(
            ax,
            lines + rings[:1],
            names + ["ignited"] * bool(rings),
            "silenced" if is_silencing else "activated",
        )
        ax.set(
            xlabel=f"{'stimulus' if is_silencing else 'activation'} (Hz)" if along else "gain", ylim=(0, None)
        )
        ax.set_ylabel(charts.text(f"{charts.label(self._readouts[place], 34)} (Hz)", 40))
        where = ""
        if held is not None and design.n_levels > len(x):
            where = f"gain {held:g}; " if along else f"{held:g} Hz; "
        charts.note(ax, f"{where}{intervals(self._alpha)} of {design.request.trials:,} trials")
        return ax

    def _relative_margin(self, condition: int, readout: int) -> float:
        """Half the interval of a condition's rate, as a share of that rate."""
        spikes = statistics.paired(self._records.read(condition)["counts"][..., readout])
        return float(statistics.interval(spikes, self._alpha)[1][0] / (spikes.mean[0] or np.nan) - 1)

    def heatmap(
        self, readout: str | None = None, *, top: int = 30, share: bool = False, ax: Axes | None = None
    ) -> Axes:
        """Draw the effects on one read-out as a heat map of candidates by levels.

        Args:
            readout: The read-out.
            top: The most candidates. Those with the largest effect at any level are kept.
            share: Whether to give effects in percent of the control, and not in Hz.
            ax: Where to draw.

        Returns:
            The axes. Crosses mark ignition, and grey means mute, or a share of a silent control.

        Raises:
            Error: The read-out is unknown, or a share is asked of a control that is always silent.
        """
        design, place = self._design, self._chosen(readout, None, None)[0]
        rows = pd.concat([self._ranked(place, level).sort_index() for level in range(design.n_levels)])
        (scale, unit), hz = scale_of(rows, share), rows["effect_hz"].to_numpy()
        sizes, values, ignited = (
            x.reshape(design.n_levels, -1).T for x in (np.abs(hz), hz * scale, has_ignited(rows))
        )
        kept = np.argsort(-np.nan_to_num(sizes, nan=-1).max(axis=1), kind="stable")[
            : whole_number(top, "top", 1, _MAX_ROWS)
        ]
        names = [self._candidates[at] for at in kept]
        quantity = f"change in {charts.label(self._readouts[place])} ({unit})"
        levels = [self._about(level).partition(", ")[2] for level in range(design.n_levels)]
        ax = effect_charts.grid(ax, values[kept], ignited[kept], names, levels, quantity, signed=True)
        charts.note(ax, f"{self._about(0).partition(',')[0]}; top {kept.size:,} of {len(sizes):,}")
        return ax

    def _matrix(self, level: int) -> tuple[np.ndarray, np.ndarray]:
        """The effects as [candidate, read-out], and which candidates ignited."""
        rows, values = self._rows[:, level], np.empty(self._rows[:, 0].shape)
        candidates = self._effects["condition"].to_numpy()[rows] - self._design.control(0, level) - 1
        np.put_along_axis(values, candidates, self._effects["effect_hz"].to_numpy()[rows], axis=1)
        values[_are_own(self._design)] = np.nan
        return values.T, has_ignited(self._ranked(0, level).sort_index())

    def atlas(
        self, *, hz: float | None = None, gain: float | None = None, top: int = 5_000,
        ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw every candidate's effect on every read-out as one heat map, with like beside like.

        Rows and columns are clustered by average linkage, on the cosine distance of arcsinh(effect / 1 Hz).
        Those without any effect are left out, and so are mute candidates. Ignited ones are marked in pink,
        and do not set the scale. An activated candidate's effect on its own cells is blank.

        Args:
            hz: The level's rate, in Hz.
            gain: The level's gain.
            top: The most candidates, and the most read-outs, up to 5,000. The largest effects are kept.
            ax: Where to draw.

        Returns:
            The axes. Where names do not all fit, the strongest are given; `atlas_table` has them all.

        Raises:
            Error: The level is unknown.
        """
        level, top = self._chosen(None, hz, gain)[1], whole_number(top, "top", 1, atlas.MAX_SIZE)
        values, ignited = self._matrix(level)
        axes = atlas.draw(ax, values, ignited, self._candidates, self._readouts, top)
        keys = "; pink: ignited" * bool(ignited.any())
        keys += f"; {mute:,} mute" if (mute := self._design.all_mute.sum()) else ""
        keys += "; grey: a candidate's own cells" * bool(_are_own(self._design).any())
        charts.note(axes.child_axes[-1] if axes.child_axes else axes, self._about(level) + keys)
        return axes

    def atlas_table(
        self, *, hz: float | None = None, gain: float | None = None, top: int = 5_000
    ) -> pd.DataFrame:
        """Give the numbers that `atlas` draws, in its order.

        Args:
            hz: The level's rate, in Hz.
            gain: The level's gain.
            top: The most candidates, and the most read-outs, up to 5,000.

        Returns:
            `effect_hz`, with a row for each candidate and a column for each read-out.

        Raises:
            Error: The level is unknown.
        """
        values, ignited = self._matrix(self._chosen(None, hz, gain)[1])
        rows, columns = atlas.ordered(values, ignited, whole_number(top, "top", 1, atlas.MAX_SIZE))
        table = pd.DataFrame(values, list(self._design.candidates.names), list(self._design.readouts.names))
        return table.iloc[rows.places, columns.places].rename_axis(index="candidate", columns="readout")

    def latencies(
        self, readout: str | None = None, *, hz: float | None = None, gain: float | None = None,
        top: int = 20, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw the largest shifts of a read-out's first spike; or its latencies, if the control has none.

        Args:
            readout: The read-out.
            hz: The level's rate, in Hz.
            gain: The level's gain.
            top: The most candidates.
            ax: Where to draw.

        Returns:
            The axes. Shifts pair the trials in which both the condition and its control fired.

        Raises:
            Error: The screen has no latencies, the read-out never fired, or a name or the level is unknown.
        """
        place, level = self._chosen(readout, hz, gain)
        rows, top = self._ranked(place, level), whole_number(top, "top", 1, _MAX_ROWS)
        if not self._design.latencies or rows["latency_ms"].isna().all():
            raise Error("There is no latency to draw. It takes latencies = true, and a read-out that fires.")
        if rows["shift_ms"].notna().any():
            rows = rows.dropna(subset="shift_ms").sort_values(
                "shift_ms", key=abs, ascending=False, kind="stable"
            )[:top]
            shifts: list[Any] = [rows[name] for name in ("shift_ms", "shift_low_ms", "shift_high_ms")]
            colours = colours_of(rows, rows["shift_q"] <= self._alpha, shifts[0])
            quantity = "shift in the latency"
            about = f"; control {rows['control_latency_ms'].iloc[0]:.3g} ms; {intervals(self._alpha)}"
        else:
            rows = rows.dropna(subset="latency_ms").sort_values("latency_ms", kind="stable")[:top]
            shifts, about, quantity = [rows["latency_ms"]] * 3, "", "median latency"
            colours = np.where(has_ignited(rows), effect_charts.IGNITED, charts.INK)
        axes = effect_charts.forest(ax, self._names(rows), shifts[0], shifts[1], shifts[2], colours)
        axes.set_xlabel(charts.text(f"{quantity} of {charts.label(self._readouts[place])} (ms)", 80))
        charts.note(axes, self._about(level) + about)
        return axes

    def __repr__(self) -> str:
        return "<the plots of a screen: effects, ranks, dose_response, heatmap, atlas, latencies>"
