"""What can be asked of a run: rates, causes, plots and exports."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import labels
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.batch import Batch
from bitforbit.brain.request import Request
from bitforbit.brain.results import drivers, exports, neuroglancer
from bitforbit.brain.results.plots.run_plots import RunPlots
from bitforbit.brain.results.recording import Recording


class Analyses:
    """The methods of `Run` that work on what it recorded."""

    connectome: Connectome
    request: Request
    _batches: tuple[Batch, ...]

    @property
    def _recording(self) -> Recording:
        return Recording(self.connectome, self.request, self._batches)

    @property
    def plot(self) -> RunPlots:
        """Its plots, as in `run.plot.raster(ids)`."""
        return RunPlots(self._recording)

    def rates(
        self,
        by: labels.By | None = None,
        *,
        ids: Any = None,
        start_ms: float = 0,
        stop_ms: float | None = None,
    ) -> pd.DataFrame:
        """Work out mean firing rates over all trials.

        Args:
            by: An annotation such as "type", or several. None gives a row for each cell.
            ids: The cells: ids, or a selection as for `Connectome.select`. None is all of them.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. A spike at that time no longer counts. None is the end of the trial.

        Returns:
            Without `by`, the cells' rows of `neurons` with `spikes` and `rate_hz`. With it, a row for each
            group: `cells`, `active`, `spikes`, and `rate_hz`, whose mean includes the silent cells.

        Raises:
            Error: A cell or an annotation is unknown, the window is empty or outside the trial, or it needs
                spike times that were not recorded.
        """
        recording, neurons = self._recording, self.connectome.neurons
        window, names = (
            recording.window(start_ms, stop_ms),
            None if by is None else labels.columns_of(neurons, by),
        )
        members = np.ones(len(neurons), bool) if ids is None else self.connectome._members(ids)
        spikes, neurons = (
            recording.totals(members, window)[members],
            neurons if ids is None else neurons[members],
        )
        seconds = recording.total_seconds(window)
        if names is None:
            return neurons.assign(spikes=spikes, rate_hz=spikes / seconds)
        cells = pd.DataFrame({"cells": 1, "active": spikes > 0, "spikes": spikes}, neurons.index)
        groups = cells.groupby([neurons[name] for name in names], dropna=False, observed=True).sum()
        groups["rate_hz"] = groups["spikes"] / (groups["cells"] * seconds)
        return groups.reset_index(allow_duplicates=True)

    def drivers(
        self, ids: Any, by: labels.By | None = None, *, start_ms: float = 0, stop_ms: float | None = None
    ) -> pd.DataFrame:
        """Rank the cells whose spikes excited and inhibited a cell.

        A cell's drive is its sign x its synapses onto `ids` x the rate at which its spikes arrived. Silenced
        spikes never arrive, and a depressed one counts by its efficacy. Spikes that find their target
        refractory count too. A stimulus of `ids` itself is no synaptic input, and is not listed.

        Args:
            ids: The cell, or several taken together: ids, or a selection as for `Connectome.select`.
            by: An annotation such as "type", or several, by which to sum. None gives a row for each cell.
            start_ms: The start of the window in which the spikes arrived, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.

        Returns:
            A row for each cell that sent any, or each group and sign, the largest drive first: `synapses`,
            the `spikes` that arrived in all trials, `drive` in synapses x Hz (negative if it inhibits), and
            its `share` of all excitation or of all inhibition.

        Raises:
            Error: A cell or an annotation is unknown, the window is empty, or an input was not recorded.

        Examples:
            >>> from bitforbit import brain
            >>> cns = brain.Connectome.from_frames(
            ...     {"id": [1, 2, 3], "sign": [1, -1, 1]}, {"pre": [1, 2], "post": [3, 3], "weight": [30, 10]}
            ... )
            >>> run = brain.simulate(cns, brain.Events([1, 1, 2], [0, 500, 0]), 1000, device="reference")
            >>> run.drivers(3)[["id", "spikes", "drive"]]
               id  spikes  drive
            0   1       2   60.0
            1   2       1  -10.0
        """
        return drivers.drivers(self._recording, ids, by, self._recording.window(start_ms, stop_ms))

    def route(
        self,
        readout: Any,
        *,
        sources: Any = None,
        by: labels.By | None = None,
        max_hops: int = 4,
        top: int = 10,
        inhibitors: int = 3,
        start_ms: float = 0,
        stop_ms: float | None = None,
    ) -> pd.DataFrame:
        """Trace the excitation that a read-out received back to the stimuli. `plot.route` draws this.

        An edge's weight is its share of its target's excitatory drive, as in `drivers`, and a path's strength
        is the product of its weights. The read-out is one node, and so is each stimulus (or all, if there are
        over four). A path that runs against the direction of stronger ones is left out.

        Args:
            readout: Where the route ends: ids, or a selection as for `Connectome.select`.
            sources: Where it starts. None is the stimulated cells.
            by: Annotations such as ["type", "side"], by which to merge the active cells in between.
            max_hops: The most edges in a path, up to 10.
            top: The number of strongest paths.
            inhibitors: How many of the read-out's strongest inhibitors to add.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.

        Returns:
            A row for each edge, the strongest path's first; none if no path was active. `pre` and `post` are
            labels, each with its `_ids`, mean rate `_hz` and column `_hop`. `drive` is as in `drivers`, and
            `share` is the drive over all of the target's excitation, so it is negative for an inhibitor.

        Raises:
            Error: A cell is unknown, there is no source, the window is empty, or spikes were not recorded.
        """
        window = self._recording.window(start_ms, stop_ms)
        return drivers.route(self._recording, readout, sources, by, window, max_hops, top, inhibitors)

    def neuroglancer(
        self,
        ids: Any = None,
        *,
        top: int = 200,
        start_ms: float = 0,
        stop_ms: float | None = None,
        source: str | None = None,
        viewer: str = neuroglancer.VIEWER,
    ) -> str:
        """Write a Neuroglancer link that colours cells by their rates. Nothing is sent anywhere.

        Args:
            ids: The cells: ids, or a selection as for `Connectome.select`. None is those that fired.
            top: The most cells to show, up to 5,000. The most active are kept.
            start_ms: The start of the window, in ms.
            stop_ms: Its end, in ms. None is the end of the trial.
            source: The segmentation, as "precomputed://...". None is the public one of FlyWire or MaleCNS,
                and for other connectomes a point at each soma.
            viewer: The address of the Neuroglancer to open.

        Returns:
            The link. Colours run from yellow to purple on a logarithmic scale, and silent cells are grey.

        Raises:
            Error: No cell fired, or there is neither a segmentation nor a position to show.
        """
        window = self._recording.window(start_ms, stop_ms)
        return neuroglancer.link(self._recording, ids, window, top, source, viewer)

    def to_neo(self, ids: Any = None) -> Any:
        """Export spikes to Neo, as Elephant takes them. This needs the extra `neo`.

        Args:
            ids: The cells: ids, or a selection. None is the recorded cells that fired.

        Returns:
            A `neo.Block` with a segment for each trial. Each has a spike train for each cell, in order of id
            and with its id and main annotations, and an epoch for each stimulus. Times are in ms.

        Raises:
            Error: A cell was not recorded, there would be over 200,000 trains, or Neo is missing.
        """
        return exports.to_neo(self._recording, ids)

    def to_nwb(self, path: str | os.PathLike[str], ids: Any = None, *, overwrite: bool = False) -> Path:
        """Write spikes to an NWB file, whole or not at all. This needs the extra `nwb`.

        Trials are laid end to end. The table `units` has each cell's id, spike times and main annotations,
        and `trials` and `stimuli` have the intervals.

        Args:
            path: The file, ending in .nwb.
            ids: The cells: ids, or a selection. None is the recorded cells that fired.
            overwrite: Whether to replace a file of that name.

        Returns:
            The file.

        Raises:
            Error: A cell was not recorded, the file exists or cannot be written, or PyNWB is missing.
        """
        return exports.to_nwb(self._recording, path, ids, overwrite)
