"""The plots that `run.plot` offers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bitforbit.brain.connectome.labels import By
from bitforbit.brain.results import drivers
from bitforbit.brain.results.plots import anatomy, raster, rates, route, traces
from bitforbit.brain.results.recording import Recording
from bitforbit.core.errors import Error

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes


class RunPlots:
    """The plots of a run, as `run.plot` gives them.

    Each draws on `ax` or a new figure, and returns the axes, so `ax.figure.savefig("figure.pdf")` saves it.
    `ids` are ids or a selection as for `Connectome.select`. `raster`, `psth` and `rates` also take a dict of
    those by name. Otherwise they group cells by type and side, or by a coarser annotation if those groups
    would be too many.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def raster(
        self, ids: Any = None, *, by: By | None = None, trial: int | None = None, start_ms: float = 0,
        stop_ms: float | None = None, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw each spike as a tick. Within a group, cells are in order of id, whenever they fired.

        Args:
            ids: The cells. None is those that fired, or an even sample of 300 from each of their groups.
            by: The annotations by which to group them. Beyond 24 groups, the least active are merged.
            trial: The trial. None is all of them if that makes up to 300 rows, else the first with a spike.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            ax: Where to draw.

        Returns:
            The axes. Over 100,000 spikes are drawn as an image of their density.

        Raises:
            Error: A cell, annotation or trial is unknown, the window is empty, or spikes were not recorded.

        Examples:
            >>> from bitforbit import brain
            >>> cns = brain.synthetic(2000, 40_000)
            >>> run = brain.simulate(cns, brain.Poisson(cns.select("class=gustatory"), hz=100), 100)
            >>> run.plot.raster("class=gustatory").figure.savefig("raster.pdf")
        """
        return raster.draw(self._recording, ids, by, trial, self._recording.window(start_ms, stop_ms), ax)

    def psth(
        self, ids: Any = None, *, by: By | None = None, bin_ms: float | None = None, start_ms: float = 0,
        stop_ms: float | None = None, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw each group's mean rate over time, with its standard error over the trials.

        Args:
            ids: The cells, silent ones included. None is the recorded cells that fired.
            by: The annotations by which to group them. Beyond 20 groups, the least active are merged.
            bin_ms: The width of a bin, in ms. None is a round number that gives 20 to 50 bins.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            ax: Where to draw.

        Returns:
            The axes.

        Raises:
            Error: A cell or an annotation is unknown, the window is empty, or spikes were not recorded.
        """
        return rates.psth(self._recording, ids, by, bin_ms, self._recording.window(start_ms, stop_ms), ax)

    def rates(
        self, ids: Any = None, *, by: By | None = None, top: int = 20, start_ms: float = 0,
        stop_ms: float | None = None, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw the fastest groups' rates as bars, with their standard errors and up to 30 trials as dots.

        Args:
            ids: The cells. None is all of them. Means include silent cells. Stimulated groups are orange.
            by: The annotations by which to group them; "id" for single cells.
            top: The most bars.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            ax: Where to draw.

        Returns:
            The axes.

        Raises:
            Error: A cell or an annotation is unknown, the window is empty, or it needs spike times that were
                not recorded.
        """
        return rates.bars(self._recording, ids, by, top, self._recording.window(start_ms, stop_ms), ax)

    def traces(
        self, ids: Any = None, *, variable: str | None = None, trial: int | None = 0, start_ms: float = 0,
        stop_ms: float | None = None, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw traced cells one above another, on one scale, with their spikes as ticks.

        Args:
            ids: Up to 50 traced cells. None is the six that moved most.
            variable: One of the run's `trace_variables`. None is the first.
            trial: The trial. None draws the mean of all, with its standard error.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            ax: Where to draw.

        Returns:
            The axes.

        Raises:
            Error: A cell or the variable was not traced, the trial is unknown, or the window is empty.
        """
        return traces.draw(
            self._recording, ids, variable, trial, self._recording.window(start_ms, stop_ms), ax
        )

    def route(
        self, readout: Any, *, sources: Any = None, by: By | None = None, max_hops: int = 4, top: int = 10,
        inhibitors: int = 3, start_ms: float = 0, stop_ms: float | None = None, ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Draw the paths by which the stimuli excited a read-out, as `Run.route` finds them.

        Args:
            readout: Where the route ends: ids, or a selection.
            sources: Where it starts. None is the stimulated cells.
            by: Annotations such as ["type", "side"], by which to merge the active cells in between.
            max_hops: The most edges in a path, up to 10.
            top: The number of strongest paths.
            inhibitors: How many of the read-out's strongest inhibitors to add, in blue.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            ax: Where to draw.

        Returns:
            The axes. An edge's width and number give its drive, in percent of its target's excitation.

        Raises:
            Error: No path was active, or `Run.route` fails.
        """
        recording, window = self._recording, self._recording.window(start_ms, stop_ms)
        edges = drivers.route(recording, readout, sources, by, window, max_hops, top, inhibitors)
        if edges.empty:
            raise Error(
                f"No excitation reached the read-out from the sources within {max_hops} hops, from "
                f"{recording.in_words(window)}. Raise max_hops, or see run.drivers for what did reach it."
            )
        stimulated = set(recording.connectome.ids[recording.stimulated].tolist())
        return route.draw(edges, stimulated, recording.in_words(window), ax)

    def brain(
        self, ids: Any = None, *, view: str | None = None, start_ms: float = 0, stop_ms: float | None = None,
        ax: Axes | None = None,
    ) -> Axes:  # fmt: skip
        """Colour the somata of active cells by their mean rates, on a silhouette of all somata.

        Args:
            ids: The cells to colour. None is all of them.
            view: The axes that run right and down, such as "xy" or "zy". None is the two widest.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            ax: Where to draw.

        Returns:
            The axes.

        Raises:
            Error: The connectome has no positions, the window is empty, or it needs unrecorded spike times.
        """
        return anatomy.still(self._recording, ids, view, self._recording.window(start_ms, stop_ms), ax)

    def animation(
        self, ids: Any = None, *, view: str | None = None, frame_ms: float | None = None,
        trial: int | None = None, start_ms: float = 0, stop_ms: float | None = None, ax: Axes | None = None,
    ) -> FuncAnimation:  # fmt: skip
        """Animate `brain` over time, on one colour scale.

        Args:
            ids: The cells to colour. None is all of them.
            view: The axes that run right and down, such as "xy" or "zy". None is the two widest.
            frame_ms: The simulated time in a frame, in ms. None gives 20 to 50 frames; the most is 2,000.
            trial: The trial. None is the mean of all.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            ax: Where to draw.

        Returns:
            Matplotlib's animation. It plays in a notebook, and `save("brain.gif")` writes it.

        Raises:
            Error: The connectome has no positions, the window is empty, or spikes were not recorded.
        """
        window = self._recording.window(start_ms, stop_ms)
        return anatomy.animation(self._recording, ids, view, frame_ms, trial, window, ax)

    def __repr__(self) -> str:
        return "<the plots of a run: raster, psth, rates, traces, route, brain, animation>"
