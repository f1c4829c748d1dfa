"""A run's spikes in the forms of Neo and NWB."""

import datetime
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit import __version__
from bitforbit.brain.connectome import labels
from bitforbit.brain.results import stimulus_times
from bitforbit.brain.results.recording import Recording
from bitforbit.core.errors import Error
from bitforbit.core.extras import optional
from bitforbit.core.files import atomic_file, unwritable, user_path
from bitforbit.report import label

MAX_TRAINS = 200_000  # Neo takes about 2 kB for each.


def _cells(recording: Recording, ids: Any) -> np.ndarray:
    return recording.active() if ids is None else recording.cells(ids)


def _by_cell(recording: Recording, cells: np.ndarray) -> np.ndarray:
    """[3, spike]: trial, step and place in `cells`, in order of cell, trial and step."""
    blocks = recording.spikes(recording.marked(cells), range(recording.request.steps))
    spikes = np.concatenate([np.zeros((3, 0), np.int64), *(np.stack(block[:3]) for block in blocks)], axis=1)
    spikes[2] = np.searchsorted(cells, spikes[2])
    return spikes[:, np.argsort(spikes[2], kind="stable")]


def _origin(recording: Recording) -> dict[str, str]:
    cns, request = recording.connectome, recording.request
    return {
        "simulator": f"bitforbit {__version__}",
        "connectome": label(cns.name, 200),
        "connectome_digest": cns.digest,
        "model": request.model,
        "seed": str(request.seed),  # It may not fit a signed integer.
    }


def to_neo(recording: Recording, ids: Any) -> Any:
    neo, units = (optional(module, "to_neo", "neo") for module in ("neo", "quantities"))
    request, cells = recording.request, _cells(recording, ids)
    if cells.size * request.trials > MAX_TRAINS:
        raise Error(
            f"{cells.size:,} cells in {request.trials:,} trials make over {MAX_TRAINS:,} spike trains. "
            "Choose fewer cells, with ids=."
        )
    trial, step, place = _by_cell(recording, cells)
    starts = np.searchsorted(place * request.trials + trial, np.arange(cells.size * request.trials + 1))
    times_ms, neurons = request.parameters.time_ms(step), labels.described(recording.neurons.iloc[cells])
    about = [
        {"name": name} | {"cell_name" if k == "name" else k: v for k, v in cell.items() if pd.notna(v)}
        for name, cell in zip(labels.cells(neurons), neurons.to_dict("records"), strict=True)
    ]
    block, periods = neo.Block(name="simulation", **_origin(recording)), stimulus_times.periods(recording)
    rate = 1000 / request.parameters.dt_ms * units.Hz
    for number in range(request.trials):
        segment = neo.Segment(name=f"trial {number}", index=number)
        bounds = zip(starts[number :: request.trials], starts[number + 1 :: request.trials], strict=False)
        segment.spiketrains = [
            neo.SpikeTrain(
                times_ms[start:stop].copy(), request.duration_ms, units.ms, sampling_rate=rate, **cell
            )
            for cell, (start, stop) in zip(about, bounds, strict=True)
        ]
        for name, _, times in periods:
            onsets, lengths = times[:, 0] * units.ms, (times[:, 1] - times[:, 0]) * units.ms
            segment.epochs.append(neo.Epoch(onsets, lengths, np.full(len(times), name), name=name))
        block.segments.append(segment)
    return block


def to_nwb(recording: Recording, path: str | os.PathLike[str], ids: Any, overwrite: bool) -> Path:
    pynwb = optional("pynwb", "to_nwb", "nwb")
    file = user_path(path, "Name a file such as run.nwb.")
    if file.suffix != ".nwb":
        raise Error(f"{file} does not end in .nwb. Name a file such as run.nwb.")
    if os.path.lexists(file) and not overwrite:
        raise Error(f"{file} exists. Choose another name, or give overwrite=True.")
    request, seconds = recording.request, recording.request.duration_ms / 1000
    nwb = pynwb.NWBFile(
        "A simulation. Its trials are independent, each starts from rest, and they are laid end to end.",
        str(uuid.uuid4()),
        datetime.datetime.now(datetime.UTC),
        notes="; ".join(f"{name}: {value}" for name, value in _origin(recording).items()),
        units=_units(recording, _cells(recording, ids)),
    )
    onsets = np.arange(request.trials + 1) * seconds
    nwb.trials = _intervals("trials", "The simulated trials.", onsets[:-1], onsets[1:])
    if periods := stimulus_times.periods(recording):
        times = np.concatenate([period.times_ms for period in periods]) / 1000 + onsets[:-1, None, None]
        names = [period.name for period in periods for _ in period.times_ms] * request.trials
        order = np.argsort(times[..., 0].ravel(), kind="stable")
        stimuli = _intervals("stimuli", "When each stimulus was on.", *times.reshape(-1, 2)[order].T)
        stimuli.add_column("stimulus", "Its cells and its strength.", [names[row] for row in order])
        nwb.add_time_intervals(stimuli)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            atomic_file(file) as partial,
            optional("h5py", "to_nwb", "nwb").File(partial, "w") as hdf5,  # PyNWB warns about its ending.
            pynwb.NWBHDF5IO(file=hdf5, mode="w") as writer,
        ):
            writer.write(nwb)
    except OSError as error:
        raise unwritable(file, error) from error
    return file


def _intervals(name: str, description: str, starts: np.ndarray, stops: np.ndarray) -> Any:
    from pynwb import core, epoch

    columns = [
        core.VectorData(name=f"{end}_time", description=f"The {end}, in seconds.", data=times)
        for end, times in (("start", starts), ("stop", stops))
    ]
    return epoch.TimeIntervals(name=name, description=description, columns=columns)


def _units(recording: Recording, cells: np.ndarray) -> Any:
    """Built from whole columns: adding a unit at a time is far slower."""
    from pynwb import core, misc

    request, (trial, step, place) = recording.request, _by_cell(recording, cells)
    times_s = trial * (request.duration_ms / 1000) + request.parameters.time_ms(step) / 1000
    times = core.VectorData(name="spike_times", description="Spike times, in seconds.", data=times_s)
    ends = np.searchsorted(place, np.arange(cells.size), "right").astype(np.uint64)
    columns = [times, core.VectorIndex(name="spike_times_index", data=ends, target=times)]
    neurons = labels.described(recording.neurons.iloc[cells])
    for name, values in neurons.drop(columns="id").dropna(axis=1, how="all").items():
        data = values.to_numpy() if name == "sign" else list(map(str, values.astype(object).fillna("")))
        columns.append(core.VectorData(name=f"cell_{name}", description=f"The cell's {name}.", data=data))
    return misc.Units(
        name="units",
        description="Simulated cells, by their ids in the connectome.",
        id=neurons["id"].to_numpy(),
        columns=columns,
        resolution=request.parameters.dt_ms / 1000,
    )
